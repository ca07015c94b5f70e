//! Reads ftrace's text: the `trace` file, `trace-cmd report`, and systrace.
//!
//! A first pass learns each event's fields and sorts the lines by time; the second encodes them.

mod body;
mod letters;
mod line;
mod schema;

use std::io::Read;
use std::ops::Range;

use flate2::read::ZlibDecoder;
use perfscope_base::text::Decoded;
use rustc_hash::FxHashMap;

use self::body::{Body, Item};
use self::letters::Letters;
use self::line::{Line, number, split_once};
use self::schema::Schema;
use super::dat::MAX_CPUS;
use super::{Buffer, Entry, Event, MAX_IN_MEMORY, Metadata, Missed};
use crate::{Error, Result};

const MAX_LINE: usize = 32 << 10;
const MAX_KINDS: usize = u16::MAX as usize;
const MAX_INSTANCES: usize = 256;

#[derive(Debug)]
pub(super) struct TextTrace {
    text: Vec<u8>,
    schemas: Vec<Schema>,
    letters: Letters,
    lines: std::vec::IntoIter<Indexed>,
    payload: Vec<u8>,
    /// Empty: it only carries an allocation from one line to the next.
    spare_fields: Vec<(&'static [u8], Item<'static>)>,
}

#[derive(Debug)]
struct Indexed {
    time: u64,
    line: Range<u32>,
    /// `None` for a gap.
    format: Option<u16>,
    buffer: u16,
}

fn malformed(offset: usize, reason: &str) -> Error {
    Error::Malformed { kind: "ftrace input", offset: offset as u64, reason: reason.to_owned() }
}

/// What follows the banner of `atrace -z`.
fn deflated(text: &[u8]) -> Option<&[u8]> {
    let banner = memchr::memmem::find(&text[..text.len().min(256)], b"TRACE:\n\x78")?;
    Some(&text[banner + 7..])
        .filter(|rest| rest.get(1).is_some_and(|level| [0x01, 0x5e, 0x9c, 0xda].contains(level)))
}

/// Judges by the start of a file, so that a large one of the wrong kind is not read first.
pub(super) fn refuse_binary(start: &[u8]) -> Result<()> {
    let mut head = Vec::new();
    // Reading from memory cannot fail.
    let _ = Decoded::new(start).take(64).read_to_end(&mut head);
    match memchr::memchr(0, &head) {
        Some(_) if start.starts_with(b"PERFILE") => {
            Err(malformed(0, "this is a perf.data file; read it with `perfscope script`"))
        }
        Some(at) if deflated(start).is_none() => Err(malformed(
            at,
            "this is neither a trace.dat nor text; if it is compressed, unpack it first",
        )),
        _ => Ok(()),
    }
}

/// Undoes what shells on Windows, editors and `atrace -z` do to a trace.
fn decode(text: Vec<u8>) -> Result<Vec<u8>> {
    refuse_binary(&text)?;
    let mut plain = Vec::with_capacity(text.len());
    let read = match deflated(&text) {
        Some(packed) => ZlibDecoder::new(packed).take(MAX_IN_MEMORY).read_to_end(&mut plain),
        None => Decoded::new(&text[..]).read_to_end(&mut plain),
    };
    read.map_err(|cause| malformed(0, &format!("cannot unpack atrace's output: {cause}")))?;
    if plain.len() as u64 >= MAX_IN_MEMORY {
        Err(malformed(0, "the text is 2 GiB or more; split it"))
    } else {
        Ok(plain)
    }
}

#[derive(Default)]
struct Survey {
    metadata: Metadata,
    schemas: Vec<Schema>,
    by_name: FxHashMap<Vec<u8>, u16>,
    lines: Vec<Indexed>,
    /// Gaps that wait for the time of the next event.
    open_gaps: usize,
    guessed_state: bool,
    letters: Letters,
    is_trace: bool,
}

pub(super) fn read(text: Vec<u8>) -> Result<(Metadata, TextTrace)> {
    let text = decode(text)?;
    let is_html = text.trim_ascii_start().get(..5).is_some_and(|tag| {
        tag.eq_ignore_ascii_case(b"<!doc") || tag.eq_ignore_ascii_case(b"<html")
    });
    let mut survey = Survey::default();
    let mut body = Body::default();
    let (mut skipped, mut first_skipped) = (0u64, None);
    let mut in_data = !is_html;
    let mut start = 0;
    let line_end = if memchr::memchr(b'\n', &text).is_some() { b'\n' } else { b'\r' };
    for (number, end) in (1u64..).zip(memchr::memchr_iter(line_end, &text).chain([text.len()])) {
        let mut line = text[start..end].trim_ascii_end();
        if is_html {
            // Old systrace keeps the trace in a JavaScript string.
            line = [&b"\\n\\"[..], b"\\n\";"]
                .iter()
                .find_map(|end| line.strip_suffix(*end))
                .unwrap_or(line);
            in_data = (in_data || line.starts_with(b"# tracer:")) && !line.ends_with(b"</script>");
        }
        let place = start as u32..(start + line.len()) as u32;
        let understood = line.len() <= MAX_LINE
            && survey.line(line, place, end == text.len(), &mut body).is_some();
        if !understood && in_data {
            skipped += 1;
            first_skipped.get_or_insert((number, start));
        }
        start = end + 1;
    }
    let Survey { mut metadata, schemas, mut lines, guessed_state, letters, is_trace, .. } = survey;
    if lines.is_empty() && (skipped > 0 || !is_trace) {
        let reason = "no events found; expected a trace.dat, or lines such as `bash-42 [001] 5.000123: event: fields`. \
                      For function_graph and the latency formats, save a trace.dat with `perfscope ftrace extract`";
        return Err(malformed(first_skipped.map_or(0, |first| first.1), reason));
    }
    if let Some((number, _)) = first_skipped {
        metadata.warnings.push(format!(
            "skipped {skipped} line(s) that are not whole events, the first being line {number}"
        ));
    }
    if guessed_state {
        metadata.warnings.push(
            "prev_state is printed as a number, so states other than R, S, D, T and t are inferred"
                .to_owned(),
        );
    }
    metadata.formats = schemas
        .iter()
        .enumerate()
        .map(|(index, schema)| schema.format(index + 1))
        .collect::<Result<_>>()?;
    lines.sort_by_key(|line| line.time);
    Ok((
        metadata,
        TextTrace {
            text,
            schemas,
            letters,
            lines: lines.into_iter(),
            payload: Vec::new(),
            spare_fields: Vec::new(),
        },
    ))
}

impl Survey {
    fn line<'a>(
        &mut self,
        text: &'a [u8],
        place: Range<u32>,
        unterminated: bool,
        body: &mut Body<'a>,
    ) -> Option<()> {
        let Some(line) = Line::parse(text).filter(|line| line.cpu < MAX_CPUS) else {
            return self.other_line(text.trim_ascii_start(), place);
        };
        body.parse(line.rest)?;
        let format = match self.by_name.get(&*body.name) {
            // A last line that was cut short must not take fields away from all the others.
            Some(&index) if unterminated && !self.schemas[usize::from(index)].fits(body) => {
                return None;
            }
            Some(&index) => index,
            None if self.schemas.len() == MAX_KINDS => return None,
            None => {
                self.schemas.push(Schema::new(body));
                *self.by_name.entry(body.name.to_vec()).or_insert(self.schemas.len() as u16 - 1)
            }
        };
        self.schemas[usize::from(format)].narrow(body);
        self.guessed_state |= body.guessed_state;
        self.letters.learn(body);
        let buffer = self.buffer(&line)?;
        self.learn_tasks(&line, body);
        for gap in self.lines.iter_mut().rev().take(std::mem::take(&mut self.open_gaps)) {
            (gap.time, gap.buffer) = (line.time, buffer);
        }
        self.metadata.cpus = self.metadata.cpus.max(line.cpu + 1);
        self.lines.push(Indexed { time: line.time, line: place, format: Some(format), buffer });
        Some(())
    }

    fn buffer(&mut self, line: &Line<'_>) -> Option<u16> {
        let buffers = &mut self.metadata.buffers;
        let name = String::from_utf8_lossy(line.instance);
        let index = buffers.iter().position(|buffer| buffer.name == name).unwrap_or(buffers.len());
        if index == buffers.len() && index < MAX_INSTANCES {
            buffers.push(Buffer {
                name: name.into_owned(),
                clock: if line.in_ticks { "counter" } else { "" }.to_owned(),
            });
        }
        (index < MAX_INSTANCES).then_some(index as u16)
    }

    fn learn_tasks(&mut self, line: &Line<'_>, body: &Body<'_>) {
        let mut learn = |tid: i32, name: &[u8]| {
            name.clone_into(self.metadata.task_names.entry(tid).or_default())
        };
        if let Some(comm) = line.comm {
            learn(line.tid, comm);
        }
        for pair in body.fields.windows(2).filter(|_| body.name.starts_with(b"sched_")) {
            if let [(comm, Item::Text(name)), (pid, Item::Int(tid, _))] = pair
                && comm
                    .strip_suffix(b"comm")
                    .is_some_and(|prefix| pid.strip_suffix(b"pid") == Some(prefix))
            {
                learn(*tid as i32, name);
            }
        }
        self.metadata.processes.extend(line.pid.map(|pid| (line.tid, pid)));
    }

    fn other_line(&mut self, text: &[u8], place: Range<u32>) -> Option<()> {
        if line::gap(text).is_some() {
            let time = self.lines.last().map_or(0, |line| line.time);
            self.lines.push(Indexed { time, line: place, format: None, buffer: 0 });
            self.open_gaps += 1;
            if self.metadata.buffers.is_empty() {
                self.metadata.buffers.push(Buffer::default());
            }
        } else if let Some(cpus) = text.strip_prefix(b"cpus=") {
            self.metadata.cpus = self.metadata.cpus.max(number::<u32>(cpus)?.min(MAX_CPUS));
            self.is_trace = true;
        } else if let Some(counts) = text.strip_prefix(b"# entries-in-buffer/entries-written:") {
            let (kept, rest) = split_once(counts, "/")?;
            let (written, cpus) = split_once(rest, "#P:")?;
            self.metadata.lost = Some(number::<u64>(written)?.saturating_sub(number(kept)?));
            self.metadata.cpus = self.metadata.cpus.max(number::<u32>(cpus)?.min(MAX_CPUS));
        } else {
            self.is_trace |= text.starts_with(b"# tracer:");
            let is_banner = ["#", "version = ", "TRACE:", "capturing trace"]
                .iter()
                .any(|start| text.starts_with(start.as_bytes()));
            return (text.is_empty() || is_banner || text.ends_with(b" is empty")).then_some(());
        }
        Some(())
    }
}

/// Keeps a list's allocation while its elements change lifetime.
fn recycle<'a, 'b>(mut fields: Vec<(&'a [u8], Item<'a>)>) -> Vec<(&'b [u8], Item<'b>)> {
    fields.clear();
    fields.into_iter().map(|_| (&[][..], Item::Text(&[]))).collect()
}

impl TextTrace {
    pub(super) fn next_entry(&mut self) -> Option<Entry<'_>> {
        let Indexed { time: time_ns, line, format, buffer } = self.lines.next()?;
        let (text, buffer) = (&self.text[line.start as usize..line.end as usize], buffer.into());
        let Some(format) = format.map(usize::from) else {
            return line::gap(text)
                .map(|(cpu, count)| Entry::Missed(Missed { time_ns, cpu, buffer, count }));
        };
        let line = Line::parse(text)?;
        let mut body =
            Body { fields: recycle(std::mem::take(&mut self.spare_fields)), ..Body::default() };
        body.parse(line.rest)?;
        self.letters.correct(&mut body);
        self.schemas[format].encode(format + 1, &line, &body, &mut self.payload);
        self.spare_fields = recycle(body.fields);
        let Line { cpu, tid, comm, .. } = line;
        Some(Entry::Event(Event {
            time_ns,
            cpu,
            tid,
            format,
            buffer,
            payload: &self.payload,
            comm,
            text: Some(body.text),
        }))
    }
}
