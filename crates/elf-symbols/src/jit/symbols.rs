//! The two formats in which runtimes name the code that they generate.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::history::{History, Piece};
use crate::elf::split_c_string;
use crate::frame::{Frame, Name};

const DUMP_MAGIC: u32 = 0x4a69_5444;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;
const CODE_DEBUG_INFO: u32 = 2;
const CODE_UNWINDING_INFO: u32 = 4;

/// The names of generated code, from perf maps and jitdump files. Later entries replace what they overlap.
///
/// A [`Symbolizer`](crate::Symbolizer) finds and reads these files by itself. Use this type for
/// files that come from elsewhere.
#[derive(Default)]
pub struct JitSymbols {
    by_start: BTreeMap<u64, Code>,
    /// A jitdump gives lines just before the code that they are for.
    pending_lines: Vec<Line>,
    /// And so an unwind table.
    pending_table: Option<Arc<[u8]>>,
    table_count: usize,
    /// Set once a jitdump's header has been read.
    is_big_endian: Option<bool>,
    /// Whether its times are of `CLOCK_MONOTONIC`.
    has_times: bool,
    /// That of the record in hand, or 0.
    time_ns: u64,
    history: History<Code>,
    /// The latest time for which a version has been given.
    asked_ns: u64,
    heap_bytes: usize,
}

#[derive(Clone)]
struct Code {
    /// The function's start, which stays when later code has covered its beginning.
    origin: u64,
    end: u64,
    name: Name,
    lines: Option<Arc<[Line]>>,
    /// Its `.eh_frame`.
    table: Option<Arc<[u8]>>,
    replaced_other: bool,
    /// When it was put there, or 0.
    since_ns: u64,
    /// Whether it replaced other code that is not in the history.
    has_forgotten: bool,
}

#[derive(Clone)]
struct Line {
    offset: u64,
    line: u32,
    file: Arc<str>,
}

impl JitSymbols {
    /// Reads the lines of a perf map, `START SIZE NAME` in hex, and skips any others.
    /// Returns the bytes used: a last line without its end is left for the next call.
    pub fn read_perf_map(&mut self, text: &[u8]) -> usize {
        let used = memchr::memrchr2(b'\n', b'\r', text).map_or(0, |end| end + 1);
        for line in text[..used].split(|byte| matches!(byte, b'\n' | b'\r')) {
            let mut rest = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
            let mut hex = || {
                let (field, after) = rest.split_at(rest.iter().position(u8::is_ascii_whitespace)?);
                rest = after.trim_ascii_start();
                u64::from_str_radix(
                    str::from_utf8(field.strip_prefix(b"0x").unwrap_or(field)).ok()?,
                    16,
                )
                .ok()
            };
            if let (Some(start), Some(size)) = (hex(), hex()) {
                self.insert(start, size, Name::new(rest), None, None);
            }
        }
        used
    }

    /// Reads a jitdump file, or the next part of it. Returns the bytes used, which leave out a last
    /// record that is not whole, or `None` if the bytes are not a jitdump or are damaged.
    pub fn read_jitdump(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut used = 0;
        while let Some(start) = bytes.get(used..).filter(|rest| rest.len() >= 16) {
            let is_header = self.is_big_endian.is_none();
            let is_big_endian =
                self.is_big_endian.unwrap_or(start.starts_with(&DUMP_MAGIC.to_be_bytes()));
            let mut fields = Fields { bytes: start, is_big_endian };
            let (kind, second, third) = (fields.u32()?, fields.u32()?, fields.u32()?);
            (!is_header || kind == DUMP_MAGIC).then_some(())?;
            let size =
                Some(if is_header { third } else { second } as usize).filter(|&size| size >= 16)?;
            let Some(body) = start.get(16..size) else { break };
            if is_header {
                // The flags follow the pid and the time. Their first bit says that the CPU's counter is the clock.
                let flags = Fields { bytes: body, is_big_endian }.words::<3>();
                self.has_times = flags.is_some_and(|[.., flags]| flags & 1 == 0);
            } else {
                let [_, time_ns] = Fields { bytes: start, is_big_endian }.words()?;
                self.time_ns = if self.has_times { time_ns } else { 0 };
                self.read_record(kind, Fields { bytes: body, is_big_endian });
                self.time_ns = 0;
            }
            (self.is_big_endian, used) = (Some(is_big_endian), used + size);
        }
        Some(used)
    }

    fn read_record(&mut self, kind: u32, mut fields: Fields) -> Option<()> {
        match kind {
            CODE_LOAD => {
                let [_pid_and_tid, _vma, start, size, _index] = fields.words()?;
                let lines = self.pending_lines.drain(..).filter_map(|line| {
                    Some(Line { offset: line.offset.checked_sub(start)?, ..line })
                });
                let lines: Arc<[Line]> = lines.collect();
                let table = self.pending_table.take();
                self.insert(
                    start,
                    size,
                    Name::new(fields.text()),
                    Some(lines).filter(|lines| !lines.is_empty()),
                    table,
                );
            }
            CODE_MOVE => {
                let [_pid_and_tid, _vma, from, to, size] = fields.words()?;
                let code = self.by_start.get(&from)?.clone();
                self.insert(to, size, code.name, code.lines, code.table);
            }
            CODE_UNWINDING_INFO => {
                // The table comes first, and then its `.eh_frame_hdr`.
                let [size, header_size, _mapped_size] = fields.words()?;
                let table = fields.bytes.get(..size.checked_sub(header_size)?.try_into().ok()?)?;
                self.pending_table = (!table.is_empty()).then(|| table.into());
            }
            CODE_DEBUG_INFO => {
                let [_start, count] = fields.words()?;
                self.pending_lines.clear();
                let mut lines = Vec::<Line>::new();
                for _ in 0..count {
                    let ([offset], line, _column, file) =
                        (fields.words()?, fields.u32()?, fields.u32()?, fields.text());
                    let same =
                        lines.last().filter(|last| file == b"\xff" || file == last.file.as_bytes());
                    let file = same.map_or_else(
                        || String::from_utf8_lossy(file).into(),
                        |last| last.file.clone(),
                    );
                    lines.push(Line { offset, line, file });
                }
                // V8 in Node.js 20 writes freed memory for file names. A NUL there shifts all
                // that follows, which shows as more than padding left over.
                if fields.bytes.len() < 8 {
                    self.pending_lines = lines;
                }
            }
            _ => {}
        }
        Some(())
    }

    fn insert(
        &mut self,
        start: u64,
        size: u64,
        name: Name,
        lines: Option<Arc<[Line]>>,
        table: Option<Arc<[u8]>>,
    ) {
        let Some(end) = start.checked_add(size).filter(|_| size != 0) else { return };
        self.table_count += usize::from(table.is_some());
        let (since_ns, replaced_other, has_forgotten) = (self.time_ns, false, false);
        let mut code = Code {
            origin: start,
            end,
            name,
            lines,
            table,
            replaced_other,
            since_ns,
            has_forgotten,
        };
        while let Some((&old_start, old)) =
            self.by_start.range_mut(..end).next_back().filter(|(_, old)| old.end > start)
        {
            code.replaced_other |= old.replaced_other || old.name != code.name;
            let is_kept = old.since_ns != 0
                && old.since_ns <= since_ns
                && self.history.add(Piece {
                    addresses: old_start.max(start)..old.end.min(end),
                    until_ns: since_ns,
                    came_late: since_ns <= self.asked_ns && old.name != code.name,
                    code: old.clone(),
                });
            self.heap_bytes += if is_kept { size_of::<Piece<Code>>() } else { 0 };
            code.has_forgotten |= old.has_forgotten || !is_kept && old.name != code.name;
            let tail = (old.end > end).then(|| old.clone());
            old.end = start;
            if old_start >= start {
                self.by_start.remove(&old_start);
            }
            self.by_start.extend(tail.map(|tail| (end, tail)));
        }
        self.heap_bytes += 2 * size_of::<Code>()
            + code.name.raw.len()
            + code.table.as_deref().map_or(0, size_of_val)
            + code.lines.as_deref().map_or(0, size_of_val);
        self.by_start.insert(start, code);
    }

    /// The function at an address, with its source line if a jitdump gave one.
    pub fn find(&self, address: u64) -> Option<Frame> {
        Some(Self::frame(self.code(address)?, address))
    }

    /// Which of an address's holders had it at a time, counted from 1, or 0 if that is not known.
    pub(super) fn version(&mut self, address: u64, time_ns: u64) -> u32 {
        self.asked_ns = self.asked_ns.max(time_ns);
        let earlier = self.history.at(address).take_while(|it| it.until_ns <= time_ns).count();
        let holder = self.history.at(address).nth(earlier).map(|piece| &piece.code);
        match holder.or_else(|| self.code(address)) {
            Some(code) if (1..=time_ns).contains(&code.since_ns) => earlier as u32 + 1,
            _ => 0,
        }
    }

    /// The function of a [`version`](Self::version), and whether no other can have been meant.
    pub(super) fn find_version(&self, address: u64, version: u32) -> Option<(Frame, bool)> {
        let latest = self.code(address)?;
        let (code, is_sure) = match version.checked_sub(1) {
            None => (latest, !latest.replaced_other),
            Some(earlier) => match self.history.at(address).nth(earlier as usize) {
                Some(piece) if piece.came_late => (latest, false),
                Some(piece) => (&piece.code, !piece.code.has_forgotten),
                None => (latest, !latest.has_forgotten),
            },
        };
        Some((Self::frame(code, address), is_sure))
    }

    fn frame(code: &Code, address: u64) -> Frame {
        let mut frame = Frame::named(code.name.clone(), address - code.origin);
        if let Some(line) = code
            .lines
            .iter()
            .flat_map(|lines| lines.iter())
            .take_while(|line| line.offset <= frame.offset)
            .last()
        {
            (frame.file, frame.line) = (Some(line.file.clone()), line.line);
        }
        frame
    }

    /// The `.eh_frame` of the function at an address, its size, and how far into it the address is.
    pub(super) fn unwind_table(&self, address: u64) -> Option<(&[u8], u64, u64)> {
        let code = self.code(address)?;
        Some((code.table.as_deref()?, code.end - code.origin, address - code.origin))
    }

    pub(super) fn table_count(&self) -> usize {
        self.table_count
    }

    fn code(&self, address: u64) -> Option<&Code> {
        self.by_start
            .range(..=address)
            .next_back()
            .map(|(_, code)| code)
            .filter(|code| address < code.end)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.heap_bytes
    }
}

struct Fields<'a> {
    bytes: &'a [u8],
    is_big_endian: bool,
}

impl<'a> Fields<'a> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (&(mut field), rest) = self.bytes.split_first_chunk::<N>()?;
        self.bytes = rest;
        if self.is_big_endian {
            field.reverse();
        }
        Some(field)
    }

    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn words<const N: usize>(&mut self) -> Option<[u64; N]> {
        let mut words = [0; N];
        for word in &mut words {
            *word = u64::from_le_bytes(self.take()?);
        }
        Some(words)
    }

    fn text(&mut self) -> &'a [u8] {
        let (text, rest) = split_c_string(self.bytes);
        self.bytes = rest;
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: u32, words: &[u64], rest: &[u8]) -> Vec<u8> {
        let body: Vec<u8> =
            words.iter().flat_map(|word| word.to_le_bytes()).chain(rest.iter().copied()).collect();
        [&kind.to_le_bytes()[..], &(16 + body.len() as u32).to_le_bytes(), &[0; 8], &body].concat()
    }

    #[test]
    fn a_synthetic_jitdump_gives_lines_that_move_with_the_code() {
        for (file, line) in [(&b"app.js\0"[..], Some(3)), (b"\x10\0 freed memory\0", None)] {
            let dump = [
                [DUMP_MAGIC, 1, 40, 62, 0, 7, 0, 0, 0, 0].map(u32::to_le_bytes).concat(),
                record(CODE_DEBUG_INFO, &[0x1000, 1, 0x1004, 3], file),
                record(CODE_LOAD, &[0, 0x1000, 0x1000, 16, 1], b"hot\0"),
                record(CODE_MOVE, &[0, 0x2000, 0x1000, 0x2000, 16, 1], b""),
            ]
            .concat();
            let mut symbols = JitSymbols::default();
            let used = symbols.read_jitdump(&dump[..100]).unwrap();
            assert_eq!(symbols.read_jitdump(&dump[used..]), Some(dump.len() - used));
            let frame = symbols.find(0x2008).unwrap();
            assert_eq!((frame.name(), frame.offset(), frame.line()), (Some("hot"), 8, line));
        }
    }

    #[test]
    fn later_lines_replace_what_they_overlap_and_half_a_line_waits() {
        let mut symbols = JitSymbols::default();
        let text = b"0x1000 100 JS:* old one\r\nnoise\n1040\t10  new\n2000 10 unfini";
        assert_eq!(symbols.read_perf_map(text), text.len() - 14);
        let at = |address| {
            symbols
                .find(address)
                .map(|frame| format!("{}+{:x}", frame.name().unwrap(), frame.offset()))
        };
        assert_eq!(
            [0x103f, 0x1040, 0x1050].map(|address| at(address).unwrap()),
            ["JS:* old one+3f", "new+0", "JS:* old one+50"]
        );
        assert_eq!([at(0x1100), at(0x2000)], [None, None]);
        let is_sure = |address| symbols.find_version(address, 0).unwrap().1;
        assert!(!is_sure(0x1040) && is_sure(0x1050));
    }
}
