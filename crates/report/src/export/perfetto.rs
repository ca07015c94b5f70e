//! Perfetto's trace format: a stream of `TracePacket`s. Comments name the fields behind the numbers.

use std::io::{self, Write};

use crate::Notice;
use rustc_hash::FxHashMap;

use super::pictures::{Pictures, timeline_notice};
use super::protobuf::{Message, Numbering};
use crate::model::{Cell, EventRow, FieldSink, FrameKind, Profile, Timeline, Unit};
use crate::render::text;

const SLICE_BEGIN: u64 = 1;
const SLICE_END: u64 = 2;
const INSTANT: u64 = 3;
/// Tracks that are not a thread's own have ids above any thread's.
const PROCESS_TRACKS: u64 = 1 << 33;
const LANE_TRACKS: u64 = 1 << 34;
const NOTICE_TRACK: u64 = 1 << 35;

/// Events go to the file as they come, so memory does not grow with them.
#[derive(Debug, Default)]
pub(super) struct Trace {
    packets: Message,
    /// The name last announced for each thread.
    threads: FxHashMap<u32, Vec<u8>>,
    lanes: u64,
}

impl Trace {
    fn packet(&mut self, fill: impl FnOnce(&mut Message)) {
        // packet: trusted_packet_sequence_id
        self.packets.nested(1, |packet| fill(packet.number(10, 1u64)));
    }

    fn drain(&mut self, out: &mut impl Write) -> io::Result<()> {
        let written = out.write_all(&self.packets.0);
        self.packets.0.clear();
        written
    }

    /// The id of a thread's track, which is described first if it is new or renamed.
    fn thread(&mut self, pid: u32, tid: u32, name: &[u8]) -> u64 {
        let track = u64::from(tid) + 1;
        // Every CPU's idle task is thread 0, under a name of its own.
        let name = if tid == 0 { b"swapper" } else { name };
        if self.threads.get(&tid).is_some_and(|known| name.is_empty() || known == name) {
            return track;
        }
        self.threads.insert(tid, name.to_vec());
        // Both descriptors take signed ids.
        let (pid, tid) = (i64::from(pid as i32) as u64, i64::from(tid as i32) as u64);
        if pid == tid {
            // track_descriptor: uuid, process (pid, process_name)
            self.describe(PROCESS_TRACKS + track, |m| {
                m.nested(3, |m| _ = m.number(1, pid).text(6, name));
            });
        }
        // thread (pid, tid, thread_name)
        self.describe(track, |m| {
            _ = m.nested(4, |m| _ = m.number(1, pid).number(2, tid).text(5, name))
        });
        track
    }

    fn describe(&mut self, track: u64, fill: impl FnOnce(&mut Message)) {
        self.packet(|packet| _ = packet.nested(60, |m| fill(m.number(1, track))));
    }

    fn track_event(
        &mut self,
        time_ns: u64,
        track: u64,
        kind: u64,
        fill: impl FnOnce(&mut Message),
    ) {
        // timestamp, track_event (type, track_uuid)
        self.packet(|packet| {
            packet.number(8, time_ns).nested(11, |m| fill(m.number(9, kind).number(11, track)));
        });
    }

    pub(super) fn event(&mut self, out: &mut impl Write, event: &EventRow<'_>) -> io::Result<()> {
        let track = self.thread(event.pid.unwrap_or(event.tid), event.tid, event.comm);
        self.track_event(event.time_ns, track, INSTANT, |m| {
            // name
            let mut annotations = Annotations(m.text(23, event.event));
            annotations.field("common_cpu", event.cpu.into());
            if let Some(fields) = event.fields {
                fields(&mut annotations);
            }
            event.extra.iter().for_each(|(name, cell)| annotations.add(name, cell));
            if let Some(stack) = event.stack {
                m.nested(4, |m| {
                    m.text(10, "stack");
                    stack(&mut |frame| {
                        _ = m.nested(12, |m| _ = m.text(6, frame.name_or_unknown()))
                    });
                });
            }
        });
        self.drain(out)
    }

    /// Returns whether the trace holds anything.
    pub(super) fn finish(
        mut self,
        out: &mut impl Write,
        pictures: &Pictures,
        notices: &mut Vec<Notice>,
    ) -> io::Result<bool> {
        for timeline in &pictures.timelines {
            self.timeline(timeline);
            notices.extend(timeline_notice(timeline));
        }
        if let Some(profile) = pictures.profiles().next() {
            self.samples(out, profile)?;
            let timed = profile.samples().iter().fold(0u64, |sum, s| sum.saturating_add(s.weight));
            if timed < profile.total() {
                let share = 100.0 * (profile.total() - timed) as f64 / profile.total() as f64;
                notices.push(Notice::new(
                    "export_partial",
                    format!("{share:.2}% of the profile has no times and is left out"),
                ));
            }
        }
        self.notices(&pictures.notices.all(), pictures.span.as_ref().map_or(0, |span| span.end));
        self.drain(out)?;
        Ok(!self.threads.is_empty())
    }

    /// They stand at the end of the run, on a track of their own.
    fn notices(&mut self, notices: &[Notice], end_ns: u64) {
        if !notices.is_empty() {
            // name
            self.describe(NOTICE_TRACK, |m| _ = m.text(2, "Notices"));
        }
        for notice in notices {
            self.track_event(end_ns, NOTICE_TRACK, INSTANT, |m| {
                Annotations(m.text(23, notice.as_str())).field("code", notice.code().into());
            });
        }
    }

    fn timeline(&mut self, timeline: &Timeline) {
        for thread in timeline.tracks() {
            let parent = self.thread(thread.pid, thread.tid, &thread.name);
            let mut spans = thread.spans.clone();
            spans.sort_by_key(|span| span.start_ns);
            // Slices on one track must nest, so spans that overlap get tracks of their own.
            let mut lanes: Vec<(u64, u64)> = Vec::new();
            for span in spans {
                let free = lanes.iter().position(|&(_, busy_until)| busy_until <= span.start_ns);
                let lane = free.unwrap_or_else(|| {
                    self.lanes += 1;
                    let track = LANE_TRACKS + self.lanes;
                    // name, parent_uuid
                    self.describe(track, |m| _ = m.text(2, timeline.name()).number(5, parent));
                    lanes.push((track, 0));
                    lanes.len() - 1
                });
                lanes[lane].1 = span.end_ns;
                self.track_event(span.start_ns, lanes[lane].0, SLICE_BEGIN, |m| {
                    m.text(23, &timeline.labels()[span.label]);
                    Annotations(m).field("merged", span.merged.then_some(true).into());
                });
                self.track_event(span.end_ns, lanes[lane].0, SLICE_END, |_| {});
            }
            for mark in &thread.marks {
                let label = &timeline.labels()[mark.label];
                self.track_event(mark.time_ns, parent, INSTANT, |m| _ = m.text(23, label));
            }
        }
    }

    fn samples(&mut self, out: &mut impl Write, profile: &Profile) -> io::Result<()> {
        // A PerfSample has no weight. Weighted samples become instants, which can state theirs.
        let plain = profile.samples().iter().all(|sample| sample.weight == 1)
            && matches!(profile.unit(), Unit::Samples | Unit::Count);
        if plain && !profile.samples().is_empty() {
            // sequence_flags: state cleared, interned_data
            self.packet(|packet| _ = packet.number(13, 1u64).nested(12, |m| intern(m, profile)));
        }
        for sample in profile.samples() {
            let frames = &profile.stacks()[sample.stack.index()].frames;
            let track = self.thread(sample.pid, sample.tid, profile.task_name(sample.stack));
            if plain {
                // timestamp, sequence_flags: needs state, perf_sample (pid, tid, callstack_iid)
                self.packet(|packet| {
                    packet.number(8, sample.time_ns).number(13, 2u64).nested(66, |m| {
                        m.number(2, sample.pid).number(3, sample.tid);
                        m.number(4, sample.stack.index() as u64 + 1);
                    });
                });
            } else {
                self.track_event(sample.time_ns, track, INSTANT, |m| {
                    let mut annotations = Annotations(m.text(23, profile.name()));
                    annotations.field("weight", sample.weight.into());
                    let mut names = frames.iter().map(|&id| Cell::from(&profile.resolve(id).name));
                    annotations.list("stack", &mut names);
                });
            }
            self.drain(out)?;
        }
        Ok(())
    }
}

/// Fills an `InternedData`. Ids start at 1.
fn intern(m: &mut Message, profile: &Profile) {
    let mut modules = Numbering::<&[u8]>::default();
    for (id, frame) in (1u64..).zip(profile.frames()) {
        // function_names (iid, str), frames (iid, function_name_id, mapping_id, rel_pc)
        m.nested(5, |m| _ = m.number(1, id).text(2, &frame.name));
        let module = modules.of(&frame.module) + 1;
        m.nested(6, |m| _ = m.number(1, id).number(2, id).number(3, module).number(4, id));
    }
    // build_ids (iid, str): readers want one, even if it is empty.
    m.nested(16, |m| _ = m.number(1, 1u64).text(2, ""));
    for (id, module) in (1u64..).zip(&modules.values) {
        // mapping_paths (iid, str), mappings (iid, build_id, path_string_ids)
        m.nested(17, |m| _ = m.number(1, id).text(2, module.strip_prefix(b"/").unwrap_or(module)));
        m.nested(19, |m| _ = m.number(1, id).number(2, 1u64).number(7, id));
    }
    for (id, stack) in (1u64..).zip(profile.stacks()) {
        let is_task =
            |&&frame: &&_| stack.frames.len() > 1 && profile.resolve(frame).kind == FrameKind::Task;
        // callstacks (iid, frame_ids from the root)
        m.nested(7, |m| {
            m.number(1, id);
            for frame in stack.frames.iter().rev().skip_while(is_task) {
                m.number(2, frame.index() as u64 + 1);
            }
        });
    }
}

/// The `debug_annotations` of a track event.
struct Annotations<'a>(&'a mut Message);

impl Annotations<'_> {
    fn add(&mut self, name: &str, cell: &Cell<'_>) {
        if *cell != Cell::Null {
            self.0.nested(4, |m| value(m.text(10, name), cell));
        }
    }
}

impl FieldSink for Annotations<'_> {
    fn field(&mut self, name: &str, value: Cell<'_>) {
        self.add(name, &value);
    }

    fn list(&mut self, name: &str, values: &mut dyn Iterator<Item = Cell<'_>>) {
        self.0.nested(4, |m| {
            m.text(10, name);
            // array_values
            values.for_each(|cell| _ = m.nested(12, |m| value(m, &cell)));
        });
    }
}

fn value(m: &mut Message, cell: &Cell<'_>) {
    // bool_value, uint_value, int_value, double_value, pointer_value, string_value
    match *cell {
        Cell::Bool(value) => m.number(2, value),
        Cell::UInt(value) | Cell::Nanos(value) | Cell::Time(value) => m.number(3, value),
        Cell::Int(value) => m.number(4, value as u64),
        Cell::Float(value) | Cell::Share(value) => m.double(5, value),
        Cell::Address(value) => m.number(7, value),
        _ => m.nested(6, |m| text::cell(&mut m.0, "", cell)),
    };
}
