//! What a stream's events are. It travels with the data, so no layout is ever assumed.

use std::sync::Arc;

use perfscope_tracefs::EventFormat;

use crate::forward::Peer;
use crate::{Attr, CpuSet, Scope};

/// The events of a [`Source`](crate::Source), and the machine that they come from.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Catalog {
    /// [`Event::index`](crate::Event::index) points into this.
    pub events: Vec<CatalogEvent>,
    /// The machine and the run.
    pub origin: Origin,
}

impl Catalog {
    /// A catalog.
    pub fn new(events: Vec<CatalogEvent>, origin: Origin) -> Self {
        Self { events, origin }
    }
}

/// One event as it was opened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CatalogEvent {
    /// `sched:sched_switch`, `cycles` and the like.
    pub name: String,
    /// What the kernel was asked for. It gives the layout of the samples.
    pub attr: Attr,
    /// A tracepoint's fields.
    pub format: Option<Arc<EventFormat>>,
    /// The filter that every sample has already passed.
    pub filter: Option<String>,
    /// The only CPUs that it was opened on, if the request named some.
    pub cpus: Option<CpuSet>,
    /// [`Scope::Target`] if every sample was fired by the [`Origin`]'s target.
    pub scope: Scope,
    /// The ids that its samples carry, one for each descriptor.
    pub ids: Vec<u64>,
    /// The host that it is pulled from, if that is not the [`Origin`].
    pub peer: Option<Arc<Peer>>,
    pub(crate) feeder: Option<crate::live::gate::Feeder>,
}

impl CatalogEvent {
    /// An event with no format, filter or ids yet.
    pub fn new(name: impl Into<String>, attr: Attr) -> Self {
        Self {
            name: name.into(),
            attr,
            format: None,
            filter: None,
            cpus: None,
            scope: Scope::Target,
            ids: Vec::new(),
            peer: None,
            feeder: None,
        }
    }

    /// A tracepoint, named and numbered by its format.
    pub fn tracepoint(format: Arc<EventFormat>) -> Self {
        let attr = Attr::new(crate::attr::pmu::TRACEPOINT, format.id().into());
        Self {
            format: Some(Arc::clone(&format)),
            ..Self::new(format!("{}:{}", format.system(), format.name()), attr)
        }
    }
}

/// Facts about the machine and the run that analysis needs. What is not known is empty.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Origin {
    /// Whether the events come from this machine as they happen, so that `/proc` describes them.
    pub live: bool,
    /// The machine as `uname -m` names it.
    pub arch: String,
    /// The kernel as `uname -r` names it.
    pub kernel_release: String,
    /// The host's name.
    pub hostname: String,
    /// The CPUs that were online.
    pub online_cpus: CpuSet,
    /// Unix time minus event time.
    pub wall_clock_offset_ns: Option<i64>,
    /// The target's threads at the start, if it was tasks and not the machine.
    pub target_tids: Option<Vec<u32>>,
    /// The one of them that is a launched command. Until its exec it is a copy of the reader, and not the target's.
    pub awaited_exec: Option<u32>,
    /// The target's CPUs, if it was not all.
    pub target_cpus: Option<CpuSet>,
    /// The process that read the rings. Its system calls are an echo of the tracing, and are left out.
    pub reader_pid: Option<u32>,
    /// Whether the reader was in a pid namespace, where tracepoint fields hold other pids than samples do.
    pub in_pid_namespace: bool,
    /// The build id of each path that a recording names.
    pub build_ids: Vec<(Vec<u8>, Vec<u8>)>,
    /// The text of `/proc/kallsyms`, if a recording carries it.
    pub kallsyms: Option<Arc<[u8]>>,
    /// Whether the source does not say which process a thread is of, so that each passes for one, as in most of ftrace's.
    pub lacks_processes: bool,
}

impl Origin {
    /// This machine, now, for events stamped with `CLOCK_MONOTONIC`.
    pub fn this_machine() -> crate::Result<Self> {
        /// `PROC_PID_INIT_INO`: the kernel gives the first pid namespace this fixed inode.
        const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
        let uname = rustix::system::uname();
        let namespace = rustix::fs::stat("/proc/self/ns/pid");
        Ok(Self {
            live: true,
            arch: uname.machine().to_string_lossy().into_owned(),
            kernel_release: uname.release().to_string_lossy().into_owned(),
            hostname: uname.nodename().to_string_lossy().into_owned(),
            online_cpus: CpuSet::online()?,
            wall_clock_offset_ns: Some(
                crate::time::realtime_ns().wrapping_sub(crate::monotonic_ns()) as i64,
            ),
            reader_pid: Some(std::process::id()),
            in_pid_namespace: namespace.is_ok_and(|stat| stat.st_ino != FIRST_PID_NAMESPACE),
            ..Self::default()
        })
    }
}
