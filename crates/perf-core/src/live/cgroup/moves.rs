//! The moment at which a task enters or leaves the target's cgroups.
//!
//! A move fires a tracepoint that names where it goes. A birth into a cgroup does not say which, so a witness is
//! opened on the target's: a child that is no longer there to be looked up has left its exit record with that.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use perfscope_base::proc;
use perfscope_tracefs::{IntField, TextField, TraceFs};
use rustc_hash::FxHashMap;

use super::{Cgroup, CgroupNames};
use crate::attr::sample;
use crate::live::features::Features;
use crate::live::lane::RingLane;
use crate::{CatalogEvent, Decoder, Event, Record, SideBand};

const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// Two events stamp their records of one occurrence no further apart than this.
const SAME_MOMENT_NS: u64 = 100_000;

/// A task that has changed its cgroup.
pub(in crate::live) struct Move<'a> {
    pub(in crate::live) tid: u32,
    pub(in crate::live) name: &'a [u8],
    pub(in crate::live) is_inside: bool,
}

#[derive(Debug)]
struct Fields {
    tid: IntField,
    name: TextField,
    /// The hierarchy and the path that it goes to, unless it is being born.
    destination: Option<(IntField, TextField)>,
}

#[derive(Debug)]
pub(in crate::live) struct Moves {
    names: CgroupNames,
    pub(in crate::live) cgroups: Vec<Cgroup>,
    /// The number of the hierarchy, and whether our mount shows it from its root, as the tracepoint does.
    hierarchy: i64,
    has_whole_paths: bool,
    /// By the index of each tracepoint.
    fields: Vec<(usize, Fields)>,
    /// The rings of the witnesses. They are read ahead of the others.
    pub(in crate::live) lanes: Vec<RingLane>,
    decoder: Option<Arc<Decoder>>,
    /// When each task first and last left a record with a witness.
    witnessed: FxHashMap<u32, (u64, u64)>,
}

impl Moves {
    pub(in crate::live) fn new(names: CgroupNames, cgroups: Vec<Cgroup>) -> Self {
        let own = proc::cgroups(std::process::id()).unwrap_or_default();
        let ours = own.iter().find(|one| one.controllers.iter().any(|name| name == "perf_event"));
        Self {
            hierarchy: ours.map_or(0, |ours| ours.hierarchy.into()),
            has_whole_paths: names.root.metadata().is_ok_and(|about| about.ino() == 1),
            fields: Vec::new(),
            lanes: Vec::new(),
            decoder: None,
            witnessed: FxHashMap::default(),
            names,
            cgroups,
        }
    }

    /// The tracepoints, if this kernel has them and `can_open` both. The first will have the index `first`.
    pub(in crate::live) fn events(
        &mut self,
        first: usize,
        features: Features,
        mut can_open: impl FnMut(&mut CatalogEvent) -> bool,
    ) -> Option<[CatalogEvent; 2]> {
        let tracefs = TraceFs::find_or_mount().ok()?;
        let mut describe = |system, name| {
            let format = Arc::new(tracefs.format(system, name).ok()?);
            let (tid, name) = (format.int_field("pid").ok()?, format.text_field("comm").ok()?);
            let destination =
                format.int_field("dst_root").ok().zip(format.text_field("dst_path").ok());
            let mut event = CatalogEvent::tracepoint(format);
            (event.attr.sample_period, event.attr.sample_type) = (1, sample::RAW);
            features.complete(&mut event.attr);
            can_open(&mut event).then_some((event, Fields { tid, name, destination }))
        };
        let (moved, of_move) = describe("cgroup", "cgroup_attach_task")?;
        let (mut born, of_birth) = describe("task", "task_newtask")?;
        born.filter = Some(format!("clone_flags & {CLONE_INTO_CGROUP}"));
        self.fields = vec![(first, of_move), (first + 1, of_birth)];
        Some([moved, born])
    }

    pub(in crate::live) fn set_decoder(&mut self, decoder: Arc<Decoder>) {
        self.decoder = Some(decoder);
    }

    /// Whether the tracepoints are open. Without them the cgroups' lists must be read from time to time.
    pub(in crate::live) fn are_traced(&self) -> bool {
        !self.fields.is_empty()
    }

    /// What a sample of one of the tracepoints says.
    pub(in crate::live) fn read<'a>(&mut self, event: &Event<'a>) -> Option<Move<'a>> {
        let (_, fields) = self.fields.iter().find(|(index, _)| *index == event.index)?;
        let (tid, name) = (fields.tid.read(event.payload) as u32, fields.name.read(event.payload));
        let is_inside = match &fields.destination {
            Some((hierarchy, _)) if hierarchy.read(event.payload) != self.hierarchy => return None,
            Some((_, path)) if self.has_whole_paths => {
                let path = path.read(event.payload);
                let path = OsStr::from_bytes(path.strip_prefix(b"/").unwrap_or(path));
                self.names.root.join(path).ancestors().any(|path| self.names.matches(path))
            }
            _ => {
                self.cgroups.iter().any(|cgroup| cgroup.threads().contains(&tid)) || {
                    self.hear_witnesses();
                    self.witnessed.get(&tid).is_some_and(|&(_, last_ns)| last_ns >= event.time_ns)
                }
            }
        };
        Some(Move { tid, name, is_inside })
    }

    /// Whether a witness saw a task inside at that time.
    pub(in crate::live) fn was_inside(&self, tid: u32, time_ns: u64) -> bool {
        self.witnessed.get(&tid).is_some_and(|&(first_ns, last_ns)| {
            first_ns <= time_ns + SAME_MOMENT_NS && time_ns <= last_ns + SAME_MOMENT_NS
        })
    }

    pub(in crate::live) fn hear_witnesses(&mut self) {
        let Some(decoder) = &self.decoder else { return };
        for RingLane { ring, .. } in &mut self.lanes {
            ring.exchange();
            while let Some((header, record)) = ring.peek() {
                if let Ok(Record::SideBand(
                    SideBand::Name { tid, .. }
                    | SideBand::Exit { tid, .. }
                    | SideBand::Fork { parent_tid: tid, .. },
                )) = decoder.decode(record)
                    && let Some(time_ns) = decoder.time_ns(record)
                {
                    let (first, last) = self.witnessed.entry(tid).or_insert((time_ns, time_ns));
                    (*first, *last) = (time_ns.min(*first), time_ns.max(*last));
                }
                ring.consume(header.size);
            }
            ring.exchange();
        }
    }

    /// Forgets what the witnesses saw before `time_ns`.
    pub(in crate::live) fn forget(&mut self, time_ns: u64) {
        self.witnessed.retain(|_, &mut (_, last_ns)| last_ns + SAME_MOMENT_NS >= time_ns);
    }
}
