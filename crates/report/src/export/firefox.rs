//! The Firefox Profiler's processed format, version 49, which later profilers upgrade on loading.
//!
//! `fxprof-processed-profile` takes weights as 32-bit integers, and time weights in milliseconds,
//! so a wait of 300 microseconds would count as nothing. Hence this writer.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::pictures::{Pictures, timeline_notice};
use super::protobuf::Numbering;
use crate::Notice;
use crate::model::{Cell, EventRow, FrameId, FrameKind, Profile, Unit};
use crate::render::{json, text};
use flate2::{Compression, write::GzEncoder};

const MAX_EVENTS: usize = if cfg!(test) { 500 } else { 500_000 };

/// A frame's category is its place here.
const CATEGORIES: &str = r#"[{"name":"Other","color":"grey","subcategories":["Other"]},
{"name":"User","color":"yellow","subcategories":["Other"]},
{"name":"Kernel","color":"orange","subcategories":["Other"]},
{"name":"JIT","color":"green","subcategories":["Other"]},
{"name":"Python","color":"purple","subcategories":["Other"]},
{"name":"Java","color":"blue","subcategories":["Other"]},
{"name":"JavaScript","color":"magenta","subcategories":["Other"]},
{"name":"Go","color":"lightblue","subcategories":["Other"]}]"#;
const MARKER_SCHEMA: &str = r#"[{"name":"Event","tableLabel":"{marker.data.fields}",
"display":["marker-chart","marker-table","timeline-overview"],
"data":[{"key":"fields","label":"Fields","format":"string","searchable":true}]}]"#;

#[derive(Debug)]
struct Marker {
    name: Vec<u8>,
    start_ns: u64,
    end_ns: Option<u64>,
    fields: Vec<u8>,
}

#[derive(Debug, Default)]
struct Thread {
    name: Vec<u8>,
    markers: Vec<Marker>,
    /// The time if it is known, the stack's index and the weight.
    samples: Vec<(Option<u64>, usize, u64)>,
}

/// The streamed events, by process and thread. `None` holds the weight that has no thread.
#[derive(Debug, Default)]
pub(super) struct Markers {
    threads: BTreeMap<Option<(u32, u32)>, Thread>,
    events: usize,
}

impl Markers {
    fn thread(&mut self, pid: u32, tid: u32, name: &[u8]) -> &mut Thread {
        let thread = self.threads.entry(Some((pid, tid))).or_default();
        if !name.is_empty() {
            name.clone_into(&mut thread.name);
        }
        thread
    }

    pub(super) fn event(&mut self, event: &EventRow<'_>) {
        self.events += 1;
        if self.events <= MAX_EVENTS {
            let mut fields = Vec::new();
            text::event_fields(&mut fields, event);
            let marker =
                Marker { name: event.event.into(), start_ns: event.time_ns, end_ns: None, fields };
            self.thread(event.pid.unwrap_or(event.tid), event.tid, event.comm).markers.push(marker);
        }
    }

    fn add_samples(&mut self, profile: &Profile) {
        let mut untimed: Vec<_> = profile.stacks().iter().map(|stack| stack.weight).collect();
        for sample in profile.samples() {
            let stack = sample.stack.index();
            untimed[stack] = untimed[stack].saturating_sub(sample.weight);
            let thread = self.thread(sample.pid, sample.tid, profile.task_name(sample.stack));
            thread.samples.push((Some(sample.time_ns), stack, sample.weight));
        }
        for (stack, weight) in untimed.into_iter().enumerate().filter(|&(_, weight)| weight > 0) {
            let thread = self.threads.entry(None).or_default();
            b"samples without times"[..].clone_into(&mut thread.name);
            thread.samples.push((None, stack, weight));
        }
    }

    /// Returns whether there was anything to write.
    pub(super) fn write(
        mut self,
        out: &mut impl Write,
        title: Option<&str>,
        pictures: &Pictures,
        notices: &mut Vec<Notice>,
    ) -> io::Result<bool> {
        let none = Profile::new("", Unit::Samples);
        let profile = pictures.profiles().next().unwrap_or(&none);
        self.add_samples(profile);
        for timeline in &pictures.timelines {
            notices.extend(timeline_notice(timeline));
            for track in timeline.tracks() {
                let spans = track.spans.iter().map(|s| (s.label, s.start_ns, Some(s.end_ns)));
                let all = spans.chain(track.marks.iter().map(|m| (m.label, m.time_ns, None)));
                let markers = all.map(|(label, start_ns, end_ns)| {
                    let name = timeline.labels()[label].clone();
                    Marker { name, start_ns, end_ns, fields: Vec::new() }
                });
                self.thread(track.pid, track.tid, &track.name).markers.extend(markers);
            }
        }
        if self.threads.is_empty() {
            return Ok(false);
        }
        if self.events > MAX_EVENTS {
            let all = self.events;
            notices.push(Notice::new(
                "export_partial",
                format!("holds the first {MAX_EVENTS} of {all} events; .pftrace holds all"),
            ));
        }
        if profile.is_differential() {
            notices.push(Notice::new(
                "export_partial",
                "holds the second of the two runs; .svg shows the difference",
            ));
        }
        self.threads.values_mut().for_each(|thread| thread.samples.sort_by_key(|sample| sample.0));
        let times = self.threads.values().flat_map(|thread| {
            let samples = thread.samples.iter().filter_map(|sample| sample.0);
            samples.chain(thread.markers.iter().map(|marker| marker.start_ns))
        });
        let origin_ns = times.min().unwrap_or(0);

        let mut gzip = GzEncoder::new(out, Compression::fast());
        let mut text = b"{\"meta\":{".to_vec();
        json::member(&mut text, "product", &title.unwrap_or("perfscope").into());
        json::member(&mut text, "interval", &self.interval_ms().into());
        json::member(&mut text, "startTime", &milliseconds(pictures.start_unix_ns().unwrap_or(0)));
        // The profiler shows these in its panel of profile information.
        text.extend_from_slice(br#""extra":[{"label":"Notices","entries":"#);
        json::array(&mut text, pictures.notices.all(), |out, notice| {
            out.push(b'{');
            json::member(out, "label", &notice.code().into());
            json::member(out, "format", &"string".into());
            json::member(out, "value", &notice.as_str().into());
            json::close(out, b'}');
        });
        text.extend_from_slice(b"}],");
        write!(
            text,
            r#""version":24,"preprocessedProfileVersion":49,"processType":0,"symbolicated":true,
"usesOnlyOneStackType":true,"sourceCodeIsNotOnSearchfox":true,"categories":{CATEGORIES},
"markerSchema":{MARKER_SCHEMA}}},"libs":[],"pages":[],"counters":[],"threads":["#
        )?;
        for (index, (&id, thread)) in self.threads.iter().enumerate() {
            text.extend((index > 0).then_some(b','));
            let leader = id.and_then(|(pid, _)| self.threads.get(&Some((pid, pid))));
            thread.write(&mut text, id, &leader.unwrap_or(thread).name, profile, origin_ns);
            gzip.write_all(&text)?;
            text.clear();
        }
        gzip.write_all(b"]}")?;
        gzip.finish().map(|_| true)
    }

    /// The median time between a thread's samples, which the profiler draws as their width.
    fn interval_ms(&self) -> f64 {
        let pairs = self.threads.values().flat_map(|thread| thread.samples.windows(2));
        let mut gaps: Vec<_> = pairs.filter_map(|pair| Some(pair[1].0? - pair[0].0?)).collect();
        gaps.sort_unstable();
        gaps.get(gaps.len() / 2).map_or(1.0, |&gap| gap.max(1000) as f64 / 1e6)
    }
}

fn milliseconds(nanos: u64) -> Cell<'static> {
    Cell::Float(nanos as f64 / 1e6)
}

/// A table as the format has them: an array for each column, and a length.
fn table<'a, T, const COLUMNS: usize>(
    out: &mut Vec<u8>,
    name: &str,
    columns: [&str; COLUMNS],
    rows: &'a [T],
    mut cells: impl FnMut(usize, &'a T) -> [Cell<'a>; COLUMNS],
) {
    let mut arrays = [const { Vec::new() }; COLUMNS];
    for (index, row) in rows.iter().enumerate() {
        for (array, cell) in arrays.iter_mut().zip(cells(index, row)) {
            json::value(array, &cell);
            array.push(b',');
        }
    }
    json::key(out, name);
    out.push(b'{');
    for (column, array) in columns.into_iter().zip(arrays) {
        json::key(out, column);
        out.push(b'[');
        out.extend(array);
        json::close(out, b']');
        out.push(b',');
    }
    json::member(out, "length", &rows.len().into());
}

fn end_table(out: &mut Vec<u8>) {
    json::close(out, b'}');
    out.push(b',');
}

impl Thread {
    fn write<'a>(
        &'a self,
        out: &mut Vec<u8>,
        id: Option<(u32, u32)>,
        process: &[u8],
        profile: &'a Profile,
        origin_ns: u64,
    ) {
        let (pid, tid) = id.unwrap_or((u32::MAX, u32::MAX));
        out.extend_from_slice(
            br#"{"processType":"default","processStartupTime":0,"processShutdownTime":null,
"registerTime":0,"unregisterTime":null,"pausedRanges":[],
"nativeSymbols":{"length":0,"address":[],"functionSize":[],"libIndex":[],"name":[]},"#,
        );
        json::member(out, "name", &Cell::from(&self.name));
        json::member(out, "processName", &process.into());
        json::member(out, "isMainThread", &(pid == tid).into());
        json::member(out, "pid", &pid.to_string().into());
        json::member(out, "tid", &tid.into());

        let mut strings = Numbering::<&[u8]>::default();
        let mut frames = Numbering::<FrameId>::default();
        let mut stacks = Numbering::<(Option<u64>, FrameId)>::default();
        let mut leaves = rustc_hash::FxHashMap::default();
        let time = |time_ns: u64| milliseconds(time_ns - origin_ns);
        table(out, "samples", ["time", "stack", "weight"], &self.samples, |index, sample| {
            let &(time_ns, stack, weight) = sample;
            let leaf = *leaves.entry(stack).or_insert_with(|| {
                let path = profile.stacks()[stack].frames.iter().rev();
                path.fold(None, |prefix, &frame| Some(stacks.of((prefix, frame))))
            });
            let in_time = profile.unit() == Unit::Nanoseconds;
            let weight = if in_time { milliseconds(weight) } else { weight.into() };
            [time_ns.map_or(index.into(), time), leaf.into(), weight]
        });
        let weight_type = match profile.unit() {
            Unit::Nanoseconds => "tracing-ms",
            Unit::Bytes => "bytes",
            Unit::Samples | Unit::Count => "samples",
        };
        json::member(out, "weightType", &weight_type.into());
        end_table(out);

        let category = |frame: FrameId| match profile.resolve(frame).kind {
            FrameKind::Task => Cell::UInt(0),
            FrameKind::User | FrameKind::Inlined => Cell::UInt(1),
            FrameKind::Kernel => Cell::UInt(2),
            FrameKind::Jit => Cell::UInt(3),
            FrameKind::Python => Cell::UInt(4),
            FrameKind::Java => Cell::UInt(5),
            FrameKind::JavaScript => Cell::UInt(6),
            FrameKind::Go => Cell::UInt(7),
        };
        let columns = ["prefix", "frame", "category", "subcategory"];
        table(out, "stackTable", columns, &stacks.values, |_, &(prefix, frame)| {
            [prefix.into(), frames.of(frame).into(), category(frame), 0.into()]
        });
        end_table(out);

        let mut functions = Numbering::<[&[u8]; 3]>::default();
        let columns = [
            "func",
            "category",
            "line",
            "address",
            "inlineDepth",
            "subcategory",
            "innerWindowID",
            "nativeSymbol",
            "implementation",
            "column",
        ];
        table(out, "frameTable", columns, &frames.values, |_, &id| {
            let frame = profile.resolve(id);
            let function = functions.of([&frame.name, &frame.module, &frame.file]).into();
            let line = (frame.line > 0).then_some(frame.line).into();
            let (zero, null) = (|| Cell::UInt(0), || Cell::Null);
            [
                function,
                category(id),
                line,
                Cell::Int(-1),
                zero(),
                zero(),
                zero(),
                null(),
                null(),
                null(),
            ]
        });
        end_table(out);

        let mut modules = Numbering::<&[u8]>::default();
        let columns =
            ["name", "resource", "fileName", "isJS", "relevantForJS", "lineNumber", "columnNumber"];
        table(out, "funcTable", columns, &functions.values, |_, &[name, module, file]| {
            let resource =
                if module.is_empty() { Cell::Int(-1) } else { modules.of(module).into() };
            let file = (!file.is_empty()).then(|| strings.of(file)).into();
            [
                strings.of(name).into(),
                resource,
                file,
                false.into(),
                false.into(),
                Cell::Null,
                Cell::Null,
            ]
        });
        end_table(out);
        table(
            out,
            "resourceTable",
            ["name", "lib", "host", "type"],
            &modules.values,
            |_, module| [strings.of(module).into(), Cell::Null, Cell::Null, 0.into()],
        );
        end_table(out);

        let columns = ["name", "startTime", "endTime", "phase", "category", "data"];
        table(out, "markers", columns, &self.markers, |index, marker| {
            let name = strings.of(&self.markers[index].name).into();
            let (end, phase) = marker.end_ns.map_or((Cell::Null, 0), |end| (time(end), 1));
            let fields = marker.fields.trim_ascii_start().into();
            let data =
                Cell::Object(vec![("type".into(), "Event".into()), ("fields".into(), fields)]);
            [name, time(marker.start_ns), end, phase.into(), 0.into(), data]
        });
        end_table(out);
        json::key(out, "stringArray");
        json::array(out, strings.values, crate::render::escape::json);
        out.push(b'}');
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_events_are_kept_and_the_rest_are_told_of() {
        perfscope_testkit::within(64, 60, || {
            let (mut markers, mut file, mut notices) = (Markers::default(), Vec::new(), Vec::new());
            for time_ns in (0..700).map(|ms| ms * 1_000_000) {
                markers.event(&EventRow { time_ns, ..EventRow::default() });
            }
            markers.write(&mut file, None, &Pictures::new(true), &mut notices).unwrap();
            assert_eq!(notices, ["holds the first 500 of 700 events; .pftrace holds all"]);
            let profile: serde_json::Value =
                serde_json::from_reader(flate2::read::GzDecoder::new(&file[..])).unwrap();
            let kept = &profile["threads"][0]["markers"];
            assert!(kept["length"] == 500 && kept["startTime"][499] == 499.0, "{kept}");
        });
    }
}
