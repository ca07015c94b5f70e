//! Addresses as `perf script` names them: a sample's own, its stack's and its branches'.

use std::os::unix::ffi::OsStrExt;

use perfscope_core::attr::{branch, sample};
use perfscope_core::{Attr, Event, Privilege};
use perfscope_symbols::{Location, Symbolizer};
use rustc_hash::FxHashMap;

use super::digits::{decimal, hex};
use super::fields::{MODULE, OFFSET, SYMBOL};
use crate::render::escape;
use crate::report::Frame;
use crate::{Context, StackEntry};

const MAX_CACHED_BYTES: usize = 16 << 20;
/// `PERF_BR_*`.
const BRANCH_TYPES: [&str; 16] = [
    "",
    "COND",
    "UNCOND",
    "IND",
    "CALL",
    "IND_CALL",
    "RET",
    "SYSCALL",
    "SYSRET",
    "COND_CALL",
    "COND_RET",
    "ERET",
    "IRQ",
    "SERROR",
    "NO_TX",
    "",
];

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
enum Role {
    /// What follows a sample's own address.
    Sample,
    /// The lines of a frame.
    Frame,
    /// The same, for a return address.
    Return,
}

#[derive(Debug, Default)]
pub(super) struct Places {
    /// Where in `texts` each is.
    known: FxHashMap<(Location, Role, u32), (u32, u32)>,
    texts: Vec<u8>,
}

impl Places {
    pub(super) fn sample(
        &mut self,
        event: &Event<'_>,
        fields: u32,
        cx: &mut Context<'_>,
        out: &mut Vec<u8>,
    ) {
        out.push(b' ');
        hex(out, event.ip, 16);
        if fields & (SYMBOL | MODULE) != 0 {
            let location = locate(cx.symbolizer(), event.pid, event.privilege, event.ip);
            let location = cx.dated(event, location);
            self.put(location, Role::Sample, fields, cx.symbolizer(), out);
        }
    }

    /// One line a frame, with at most `depth` addresses.
    pub(super) fn stack(
        &mut self,
        (event, attr): (&Event<'_>, &Attr),
        (fields, depth): (u32, usize),
        cx: &mut Context<'_>,
        out: &mut Vec<u8>,
    ) {
        out.push(b'\n');
        let unwinds = cx.is_mixed(event)
            || attr.samples(sample::STACK_USER)
            || attr.branch_sample_type & branch::CALL_STACK != 0;
        let (mut level, mut role, mut left) = (event.privilege, Role::Frame, depth);
        for word in event.frames().iter() {
            if let Some(next) = Privilege::from_callchain_marker(word) {
                (level, role) = (next, Role::Frame);
            } else if left > 0 && !(unwinds && level == Privilege::User) {
                let location = locate(cx.symbolizer(), event.pid, level, word);
                let location = cx.dated(event, location);
                self.put(location, role, fields, cx.symbolizer(), out);
                (role, left) = (Role::Return, left - 1);
            }
        }
        if unwinds && let Some(stack) = cx.stack(event) {
            // perf shows an address that it unwound as inside the call, which is how these are stored.
            let entries = cx.stack_entries(stack);
            let user = entries
                .iter()
                .filter(|&&entry| entry != StackEntry::CUT && !entry.location.is_kernel());
            for entry in user.take(left) {
                match cx.language_frame(*entry) {
                    Some(frame) => put_language_frame(frame, fields, out),
                    None => self.put(entry.location, Role::Frame, fields, cx.symbolizer(), out),
                }
            }
        }
    }

    #[inline]
    fn put(
        &mut self,
        location: Location,
        role: Role,
        fields: u32,
        symbolizer: &mut Symbolizer,
        out: &mut Vec<u8>,
    ) {
        if self.texts.len() > MAX_CACHED_BYTES {
            self.texts.clear();
            self.known.clear();
        }
        let &mut (start, end) = self.known.entry((location, role, fields)).or_insert_with(|| {
            let start = self.texts.len() as u32;
            describe(location, role, fields, symbolizer, &mut self.texts);
            (start, self.texts.len() as u32)
        });
        out.extend_from_slice(&self.texts[start as usize..end as usize]);
    }
}

fn locate(symbolizer: &Symbolizer, pid: u32, level: Privilege, address: u64) -> Location {
    match level {
        Privilege::Kernel => symbolizer.locate_kernel(address),
        Privilege::Unknown if address >> 63 == 1 => symbolizer.locate_kernel(address),
        Privilege::User | Privilege::Unknown => symbolizer.locate(pid, address),
        _ => Location::unknown(address),
    }
}

/// It has no address, and its source file stands for the module.
fn put_language_frame(frame: &Frame, fields: u32, out: &mut Vec<u8>) {
    out.push(b'\t');
    hex(out, 0, 16);
    if fields & SYMBOL != 0 {
        out.push(b' ');
        escape::terminal(out, &frame.name);
    }
    if fields & MODULE != 0 {
        out.extend_from_slice(b" (");
        escape::terminal(out, &frame.file);
        out.push(b')');
    }
    out.push(b'\n');
}

fn put_module(location: Location, symbolizer: &mut Symbolizer, out: &mut Vec<u8>) {
    let module = symbolizer.module_as_in_perf(location);
    out.push(b'(');
    escape::terminal(
        out,
        module.map_or(b"[unknown]", |module| module.path().as_os_str().as_bytes()),
    );
    out.push(b')');
}

#[cold]
fn describe(
    location: Location,
    role: Role,
    fields: u32,
    symbolizer: &mut Symbolizer,
    out: &mut Vec<u8>,
) {
    let mut frames = (fields & SYMBOL != 0).then(|| symbolizer.resolve(location));
    // Inlines are those of the call, just before a return address. The function is the address's own, as in perf.
    let past = u64::from(
        role == Role::Return
            && frames.as_ref().is_some_and(|frames| frames.function().offset() > 0),
    );
    if past == 1 {
        frames = Some(symbolizer.resolve(location.caller()));
    }
    let frames = frames.as_deref().unwrap_or_default();
    let first = if role == Role::Sample { frames.len().saturating_sub(1) } else { 0 };
    // A user address is shown as its offset in the file.
    let address = location.is_kernel().then(|| symbolizer.virtual_address(location)).flatten();
    let address = address.unwrap_or(location.offset());
    for frame in (first..frames.len().max(1)).map(|index| frames.get(index)) {
        if role != Role::Sample {
            out.push(b'\t');
            hex(out, address, 16);
        }
        if let Some(frame) = frame {
            out.push(b' ');
            escape::terminal(out, frame.name().unwrap_or("[unknown]").as_bytes());
            if fields & OFFSET != 0 && frame.name().is_some() {
                out.extend_from_slice(b"+0x");
                hex(out, frame.offset().wrapping_add(past), 0);
            }
        }
        if frame.is_some_and(|frame| frame.is_inlined()) {
            out.extend_from_slice(b" (inlined)");
        } else if fields & MODULE != 0 {
            out.push(b' ');
            put_module(location, symbolizer, out);
        }
        out.extend((role != Role::Sample).then_some(b'\n'));
    }
}

/// Each as from, to, predicted or missed, in a transaction, aborted, cycles and type.
pub(super) fn branches(
    event: &Event<'_>,
    fields: u32,
    symbolizer: &mut Symbolizer,
    out: &mut Vec<u8>,
) {
    let mut words = event.details().branches.iter();
    while let (Some(from), Some(to), Some(flags)) = (words.next(), words.next(), words.next()) {
        for (before, address) in [(b" 0x", from), (b"/0x", to)] {
            out.extend_from_slice(before);
            hex(out, address, 0);
            if fields & MODULE != 0 {
                put_module(
                    locate(symbolizer, event.pid, Privilege::Unknown, address),
                    symbolizer,
                    out,
                );
            }
        }
        let mark = |bit: u64, letter: u8| if flags >> bit & 1 != 0 { letter } else { b'-' };
        let guess = if flags & 1 != 0 { b'M' } else { mark(1, b'P') };
        out.extend([b'/', guess, b'/', mark(2, b'X'), b'/', mark(3, b'A'), b'/']);
        decimal(out, flags >> 4 & 0xffff, 0);
        out.push(b'/');
        out.extend_from_slice(BRANCH_TYPES[(flags >> 20 & 15) as usize].as_bytes());
        out.push(b' ');
    }
}
