//! Measuring one run of a program.
//!
//! This happens in a fresh process, because a child's peak memory starts at that of whoever forked it.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Instant;
use std::{fmt, fs, io};

use anyhow::{Result, ensure};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::median;
use crate::process::Checked;

/// What a run used.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Seconds from start to exit.
    pub wall: f64,
    /// Seconds of CPU, user and system, with the children it waited for.
    pub cpu: f64,
    /// Seconds of CPU of the process's own threads: a tool's cost without the workload it launched.
    pub own_cpu: f64,
    /// Peak resident memory of the largest process, in millions of bytes.
    pub peak_mb: f64,
}

impl Usage {
    /// The median of each figure.
    pub fn median(runs: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> f64| median(runs.iter().map(figure));
        Self {
            wall: of(|run| run.wall),
            cpu: of(|run| run.cpu),
            own_cpu: of(|run| run.own_cpu),
            peak_mb: of(|run| run.peak_mb),
        }
    }

    pub(super) fn read(report: &Path) -> Result<Self> {
        let [wall, cpu, own_cpu, peak_mb] = serde_json::from_slice(&fs::read(report)?)?;
        Ok(Self { wall, cpu, own_cpu, peak_mb })
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { wall, cpu, own_cpu, peak_mb } = self;
        write!(f, "{wall:7.3} s wall {cpu:7.3} s CPU ({own_cpu:.3} own) {peak_mb:6.1} MB")
    }
}

#[derive(clap::Args)]
pub(crate) struct Options {
    report: PathBuf,
    #[arg(long)]
    cpu: Option<usize>,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if let Some(cpu) = options.cpu {
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only)?;
    }
    let start = Instant::now();
    let child = Command::new(&options.command[0]).args(&options.command[1..]).start()?;
    let pid = Pid::from_child(&child.0);
    waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)?;
    let wall = start.elapsed().as_secs_f64();
    let own_cpu = own_cpu_seconds(pid)?;
    // It is reaped below, after which its id must not be signalled.
    std::mem::forget(child);

    let mut status = 0;
    // SAFETY: `rusage` is plain integers, for which zero is valid.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to live locals of the right types.
    let reaped = unsafe { libc::wait4(pid.as_raw_pid(), &mut status, 0, &mut usage) };
    ensure!(reaped > 0, io::Error::last_os_error());
    ensure!(status == 0, "ended with {}", ExitStatus::from_raw(status));

    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    let figures = [
        wall,
        seconds(usage.ru_utime) + seconds(usage.ru_stime),
        own_cpu,
        usage.ru_maxrss as f64 * 1024.0 / 1e6,
    ];
    Ok(fs::write(&options.report, serde_json::to_vec(&figures)?)?)
}

/// A process's CPU clock can be read until it is reaped.
fn own_cpu_seconds(pid: Pid) -> Result<f64> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: both pointers are to live locals of the right types.
    let read = unsafe {
        libc::clock_getcpuclockid(pid.as_raw_pid(), &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    ensure!(read, "cannot read the CPU clock of process {pid}");
    Ok(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}
