//! The `demo` command: perfscope on a workload of its own.

use std::ffi::OsString;
use std::hint::black_box;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use perfscope_analyzers::CpuProfile;
use perfscope_analyzers::pairing::MultiTrace;

use crate::analyze::Shared;
use crate::failure::{Outcome, notice};

const FLAME_GRAPH: &str = "perfscope-demo";
const SLEEPS: [&str; 2] =
    ["syscalls:sys_enter_clock_nanosleep", "syscalls:sys_exit_clock_nanosleep"];

#[derive(clap::Args)]
pub(crate) struct DemoArgs {
    /// Be the workload
    #[arg(long, hide = true)]
    workload: bool,
}

impl DemoArgs {
    pub(super) fn run(self) -> Outcome {
        if self.workload {
            serve_requests();
            return Ok(ExitCode::SUCCESS);
        }
        let words: Vec<OsString> =
            vec![std::env::current_exe()?.into(), "demo".into(), "--workload".into()];
        let mut out = std::io::stdout();
        writeln!(
            out,
            "The workload serves 50 requests. Each parses for 6 ms, renders for 2 ms and sleeps for 10 ms."
        )?;

        writeln!(
            out,
            "\nWhere does its CPU time go?\n$ perfscope profile -g --flame-graph {FLAME_GRAPH} -- WORKLOAD\n"
        )?;
        let mut shared = Shared::launching(words.clone());
        shared.output.flame_graph = Some(FLAME_GRAPH.into());
        let profiled = shared.run(CpuProfile::new(CpuProfile::DEFAULT_HZ).stacks(true));
        let profiled =
            profiled.map_err(|failure| notice(format!("the profile needs more: {failure}")));

        writeln!(
            out,
            "\nHow long does it sleep?\n$ perfscope multi-trace -e {} -e {} -- WORKLOAD\n",
            SLEEPS[0], SLEEPS[1]
        )?;
        let paired = Shared::launching(words).run(MultiTrace::parse(&SLEEPS, false)?);
        let paired =
            paired.map_err(|failure| notice(format!("the latency table needs more: {failure}")));

        if profiled.is_ok() {
            writeln!(
                out,
                "\nOpen {FLAME_GRAPH}.svg in a browser. `perfscope --help` lists the other commands."
            )?;
        }
        Ok(if profiled.or(paired).is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

#[inline(never)]
fn serve_requests() {
    for _ in 0..50 {
        black_box(parse_request());
        black_box(render_reply());
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[inline(never)]
fn parse_request() -> u64 {
    compute_for(6_000_000)
}

#[inline(never)]
fn render_reply() -> u64 {
    compute_for(2_000_000)
}

/// Counts CPU time, so that the shares hold on a busy machine.
#[inline(always)]
fn compute_for(length_ns: i64) -> u64 {
    let used_ns = || {
        let used = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
        Duration::try_from(used).map_or(i64::MAX, |used| used.as_nanos() as i64)
    };
    let (start_ns, mut state) = (used_ns(), 1u64);
    while used_ns() - start_ns < length_ns {
        let mut round = 0;
        while round < 50_000 {
            state = (state ^ state >> 7 ^ state << 9) & 0xffff_ffff_ffff;
            round += 1;
        }
        black_box(state);
    }
    state
}
