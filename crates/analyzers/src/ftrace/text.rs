//! The lines of `ftrace report`, laid out as trace-cmd's are.

use std::io::{self, Write};
use std::sync::Arc;

use perfscope_tracefs::recording::{Describer, Event, Metadata, Missed, Reader};
use perfscope_tracefs::{EventFormat, IntField};

use crate::render::push_printable;

const FLUSH_SIZE: usize = 64 << 10;
const MAX_INDENT: usize = 128;

/// The layout of text.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Style {
    /// Print function_graph's events one by one, not as a tree.
    pub flat: bool,
    /// Print fields as name=value, ignoring the event's own format.
    pub raw: bool,
    /// Show whether interrupts and preemption were off.
    pub latency: bool,
    /// Give times to the nanosecond.
    pub nanoseconds: bool,
}

/// The fields of `funcgraph_entry`, or with `times` of `funcgraph_exit`.
#[derive(Clone, Copy)]
struct GraphFields {
    function: IntField,
    depth: IntField,
    times: Option<[IntField; 2]>,
}

impl GraphFields {
    fn of(format: &EventFormat) -> Option<Self> {
        let int = |name| format.find_field(name)?.as_int();
        let times = match format.name() {
            "funcgraph_entry" | "fgraph_retaddr_entry" => None,
            "funcgraph_exit" => Some([int("calltime")?, int("rettime")?]),
            _ => return None,
        };
        Some(Self { function: int("func")?, depth: int("depth")?, times })
    }

    fn call(&self, event: &Event<'_>) -> Call {
        Call {
            function: self.function.read(event.payload) as u64,
            depth: self.depth.read(event.payload),
            tid: event.tid,
        }
    }

    fn duration(&self, event: &Event<'_>) -> Option<u64> {
        self.times.map(|[start, end]| {
            (end.read(event.payload) as u64).saturating_sub(start.read(event.payload) as u64)
        })
    }
}

/// A call whose line waits to learn whether it is a leaf.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Call {
    function: u64,
    depth: i64,
    tid: i32,
}

struct Kind {
    label: Vec<u8>,
    graph: Option<GraphFields>,
    /// The kernel, not a traced program, chose the line breaks.
    multiline: bool,
    flags: Option<[IntField; 2]>,
}

pub(super) struct TextReport<'a> {
    writer: Box<dyn Write>,
    out: Vec<u8>,
    body: Vec<u8>,
    metadata: &'a Metadata,
    describer: Describer,
    kinds: Vec<Kind>,
    /// By buffer.
    margins: Vec<Vec<u8>>,
    in_ticks: Vec<bool>,
    style: Style,
    joins_leaves: bool,
}

fn pad_to(out: &mut Vec<u8>, length: usize) {
    out.resize(out.len().max(length), b' ');
}

/// At least `width` characters, filled on the left.
#[inline]
fn number(out: &mut Vec<u8>, mut value: u64, width: usize, fill: u8) {
    let mut digits = [fill; 20];
    let mut at = digits.len();
    while value > 0 || at == digits.len() {
        at -= 1;
        digits[at] = b'0' + (value % 10) as u8;
        value /= 10;
    }
    out.extend_from_slice(&digits[at.min(digits.len() - width)..]);
}

fn latency_flags(flags: i64, depth: i64) -> [u8; 5] {
    let letter = |choices: &[(i64, u8)]| {
        choices.iter().find(|(mask, _)| flags & mask == *mask).map_or(b'.', |choice| choice.1)
    };
    let digit = |value: i64| b".123456789abcdef"[value as usize & 15];
    [
        letter(&[(0x81, b'D'), (0x01, b'd'), (0x80, b'b')]),
        letter(&[(0x24, b'N'), (0x04, b'n'), (0x20, b'p')]),
        letter(&[(0x48, b'Z'), (0x40, b'z'), (0x18, b'H'), (0x08, b'h'), (0x10, b's')]),
        digit(depth),
        digit(depth >> 4),
    ]
}

impl<'a> TextReport<'a> {
    pub(super) fn new(
        writer: Box<dyn Write>,
        metadata: &'a Arc<Metadata>,
        style: Style,
        joins_leaves: bool,
    ) -> Self {
        let label = |name: &str, width: usize| {
            let mut label = Vec::new();
            push_printable(&mut label, name.as_bytes(), false);
            label.extend_from_slice(if name.is_empty() { b"" } else { b": " });
            pad_to(&mut label, width);
            label
        };
        let kind = |format: &EventFormat| Kind {
            label: label(format.name(), 22),
            graph: GraphFields::of(format).filter(|_| !style.flat && !style.raw),
            multiline: format.system() == "ftrace" && format.name() != "print",
            flags: format
                .int_field("common_flags")
                .ok()
                .zip(format.int_field("common_preempt_count").ok())
                .map(Into::into),
        };
        let buffers = metadata.buffers();
        let margin = buffers
            .iter()
            .filter(|buffer| !buffer.name.is_empty())
            .map(|buffer| buffer.name.len() + 2)
            .max();
        Self {
            writer,
            out: format!("cpus={}\n", metadata.cpus()).into_bytes(),
            body: Vec::new(),
            metadata,
            describer: Describer::new(metadata),
            kinds: metadata.formats().iter().map(kind).collect(),
            margins: buffers
                .iter()
                .map(|buffer| label(&buffer.name, margin.unwrap_or(0)))
                .collect(),
            in_ticks: buffers.iter().map(|buffer| !buffer.counts_nanoseconds()).collect(),
            style,
            joins_leaves,
        }
    }

    /// Prints the event. The line of a function's entry is left for [`Self::finish_call`].
    pub(super) fn event(&mut self, event: &Event<'_>) -> io::Result<Option<Call>> {
        self.heading(event);
        let kind = &self.kinds[event.format];
        if let Some(graph) = kind.graph {
            let Some(duration) = graph.duration(event) else { return Ok(Some(graph.call(event))) };
            self.branch(Some(duration), graph.call(event).depth)?;
            self.out.push(b'}');
        } else {
            self.body.clear();
            if self.style.raw {
                self.describer.describe_fields(event, &mut self.body);
            } else {
                self.describer.describe(event, &mut self.body);
            }
            push_printable(&mut self.out, &self.body, kind.multiline);
        }
        self.end_line().map(|()| None)
    }

    pub(super) fn finish_call(&mut self, call: Call, reader: &mut Reader) -> io::Result<()> {
        let duration = reader.take_following(|next| {
            let graph = self.kinds[next.format]
                .graph
                .filter(|graph| self.joins_leaves && graph.call(next) == call)?;
            graph.duration(next)
        });
        self.branch(duration, call.depth)?;
        match self.metadata.kernel_symbol(call.function) {
            Some((name, _)) => push_printable(&mut self.out, name.as_bytes(), false),
            None => write!(self.out, "{:#x}", call.function)?,
        }
        self.out.extend_from_slice(if duration.is_some() { b"();" } else { b"() {" });
        self.end_line()
    }

    /// The duration, marked as the kernel marks slow calls, and the indentation.
    fn branch(&mut self, duration: Option<u64>, depth: i64) -> io::Result<()> {
        let start = self.out.len();
        if let Some(nanoseconds) = duration {
            let marks = [
                (1_000_000_000, '$'),
                (100_000_000, '@'),
                (10_000_000, '*'),
                (1_000_000, '#'),
                (100_000, '!'),
                (10_000, '+'),
            ];
            let mark =
                marks.into_iter().find(|mark| nanoseconds > mark.0).map_or(' ', |mark| mark.1);
            write!(self.out, "{mark} {}.{:03} us ", nanoseconds / 1000, nanoseconds % 1000)?;
        }
        pad_to(&mut self.out, start + 13);
        write!(self.out, "|  {:1$}", "", 2 * usize::try_from(depth).unwrap_or(0).min(MAX_INDENT))
    }

    fn heading(&mut self, event: &Event<'_>) {
        let (out, kind) = (&mut self.out, &self.kinds[event.format]);
        out.extend_from_slice(&self.margins[event.buffer]);
        let comm = event.comm.or_else(|| self.metadata.task_name(event.tid)).unwrap_or(b"<...>");
        let (comm, width) =
            if self.style.latency { (&comm[..comm.len().min(8)], 8usize) } else { (comm, 16) };
        pad_to(out, out.len() + width.saturating_sub(comm.len()));
        push_printable(out, comm, false);
        out.push(b'-');
        let start = out.len();
        out.extend((event.tid < 0).then_some(b'-'));
        number(out, event.tid.unsigned_abs().into(), 0, b' ');
        pad_to(out, start + 5);
        if self.style.latency {
            out.push(b' ');
            number(out, event.cpu.into(), 3, b' ');
            let [flags, depth] =
                kind.flags.map_or([0; 2], |fields| fields.map(|field| field.read(event.payload)));
            out.extend(latency_flags(flags, depth));
        } else {
            out.extend_from_slice(b" [");
            number(out, event.cpu.into(), 3, b'0');
            out.push(b']');
        }
        out.push(b' ');
        if self.in_ticks[event.buffer] {
            number(out, event.time_ns, 12, b' ');
        } else if self.style.nanoseconds {
            number(out, event.time_ns / 1_000_000_000, 5, b' ');
            out.push(b'.');
            number(out, event.time_ns % 1_000_000_000, 9, b'0');
        } else {
            let microseconds = event.time_ns.saturating_add(500) / 1000;
            number(out, microseconds / 1_000_000, 5, b' ');
            out.push(b'.');
            number(out, microseconds % 1_000_000, 6, b'0');
        }
        out.extend_from_slice(b": ");
        out.extend_from_slice(&kind.label);
    }

    pub(super) fn missed(&mut self, gap: &Missed) -> io::Result<()> {
        self.out.extend_from_slice(&self.margins[gap.buffer]);
        let count = gap.count.map(|count| format!("{count} ")).unwrap_or_default();
        write!(self.out, "CPU:{} [{count}EVENTS DROPPED]", gap.cpu)?;
        self.end_line()
    }

    fn end_line(&mut self) -> io::Result<()> {
        self.out.push(b'\n');
        if self.out.len() < FLUSH_SIZE { Ok(()) } else { self.flush() }
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        let written = self.writer.write_all(&self.out);
        self.out.clear();
        written.and_then(|()| self.writer.flush())
    }
}
