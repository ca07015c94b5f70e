//! Learns a guest's kvm-clock from what KVM publishes to it.

use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{
    Error, ErrorKind, Event, EventRequest, LiveSource, Progress, Result, Sink, Source, Target,
};
use perfscope_tracefs::EventFormat;

use super::GuestClock;

const DEBUGFS: &str = "/sys/kernel/debug/kvm";

impl GuestClock {
    /// Waits for KVM's next update of the clock of the guest that has this UUID or process id, which can take
    /// minutes. `waiting` is called as the wait begins, and `stop` ends it.
    pub fn learn(guest: &str, stop: &AtomicBool, waiting: impl FnOnce()) -> Result<Self> {
        learn(guest, stop, waiting)
    }
}

fn learn(guest: &str, stop: &AtomicBool, waiting: impl FnOnce()) -> Result<GuestClock> {
    let pid = process_of(guest)?;
    let folder = folder_of(pid)?;
    let request = EventRequest::tracepoint("kvm", "kvm_pvclock_update");
    let mut source = LiveSource::builder(Target::process(pid)).open(&[request])?;
    let mut first = FirstUpdate { format: source.catalog().events[0].format.clone(), found: None };
    source.start(&mut first)?;
    waiting();
    let (vcpu, mut clock) = loop {
        let progress = source.advance(&mut first, u64::MAX)?;
        if let Some(found) = first.found.take() {
            break found?;
        }
        if stop.load(Ordering::Relaxed) || matches!(progress, Progress::Ended(_)) {
            return Err(Error::new(ErrorKind::NoTarget, "the guest's clock was not updated"));
        }
    };
    let read = |name: &str| -> Option<i128> {
        fs::read_to_string(folder.join(format!("vcpu{vcpu}/{name}"))).ok()?.trim().parse().ok()
    };
    let unscaled = read("tsc-scaling-ratio-frac-bits").map(|bits| 1 << (bits & 63));
    if read("tsc-scaling-ratio") != unscaled {
        let why = "that guest's TSC runs at another rate than the host's, which --kvmclock does not follow";
        return Err(Error::new(ErrorKind::Unsupported, why));
    }
    clock.tsc_offset = read("tsc-offset").ok_or_else(|| {
        Error::new(ErrorKind::Unsupported, format!("{} gives no tsc-offset", folder.display()))
    })? as i64;
    Ok(clock)
}

struct FirstUpdate {
    format: Option<Arc<EventFormat>>,
    found: Option<Result<(i64, GuestClock)>>,
}

impl Sink for FirstUpdate {
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        let read = |format: &Arc<EventFormat>| {
            let field = |name| format.int_field(name).map(|field| field.read(event.payload));
            let clock = GuestClock {
                tsc_timestamp: field("tsc_timestamp")? as u64,
                system_time: field("system_time")? as u64,
                tsc_to_system_mul: field("tsc_to_system_mul")? as u32,
                tsc_shift: field("tsc_shift")? as i8,
                ..GuestClock::default()
            };
            Ok((field("vcpu_id")?, clock))
        };
        self.found = self.format.as_ref().map(read);
        ControlFlow::Break(())
    }
}

/// Debugfs has a folder `PID-DESCRIPTOR` for each virtual machine.
fn machines() -> impl Iterator<Item = (u32, PathBuf)> {
    fs::read_dir(DEBUGFS).into_iter().flatten().flatten().filter_map(|entry| {
        Some((entry.file_name().to_str()?.split_once('-')?.0.parse().ok()?, entry.path()))
    })
}

fn no_such_guest(guest: impl std::fmt::Display) -> Error {
    let fix = "give the -uuid or the process id of a running guest, as root, with debugfs mounted";
    Error::new(ErrorKind::NoTarget, format!("{DEBUGFS} shows no guest {guest}; {fix}"))
}

fn folder_of(pid: u32) -> Result<PathBuf> {
    let found = machines().find(|&(owner, _)| owner == pid);
    found.map(|(_, folder)| folder).ok_or_else(|| no_such_guest(pid))
}

fn process_of(guest: &str) -> Result<u32> {
    let has_uuid = |pid: &u32| {
        perfscope_base::proc::arguments(*pid).windows(2).any(|pair| {
            pair[0].ends_with(b"-uuid") && pair[1].eq_ignore_ascii_case(guest.as_bytes())
        })
    };
    let by_uuid = || machines().map(|(pid, _)| pid).find(has_uuid);
    guest.parse().ok().or_else(by_uuid).ok_or_else(|| no_such_guest(guest))
}
