//! What the shim is sent. Both ends come from one binary, so the format has no version.
//!
//! A message is a kind (one byte), the body's length (four) and the body, in this machine's byte order.
//!
//! | Kind | Body |
//! |---|---|
//! | `S` | The set-up, as JSON: each kind of event, with its handlers' names and its members |
//! | `B` | A batch: the counts of events and of kinds; each event's kind; then for each kind its number, three lengths, and that much of numbers, text and bytes |
//! | `C`, `F` | The next stack, as JSON; forget the stacks |
//! | `L` | The start and end of a loss |
//! | `I`, `P`, `X` | An interval is over; print the state; the end |
//!
//! A member has a code: `q` and `Q` are signed and unsigned 64-bit numbers, `s` is text ended by a NUL,
//! `b` is bytes with their length among the numbers, and `c` is the number of a stack.

use std::os::unix::ffi::OsStrExt;

use perfscope_core::{Event, Slot};
use perfscope_tracefs::{Field, Value};

use crate::render::escape::json;
use crate::{Context, StackEntry, StackId, TypedEvent};

/// Small enough for a batch's Python objects to stay in the cache.
const BATCH_EVENTS: usize = 1024;
const BATCH_BYTES: usize = 1 << 20;

pub(super) fn message(out: &mut Vec<u8>, kind: u8, body: impl FnOnce(&mut Vec<u8>)) {
    out.extend([kind, 0, 0, 0, 0]);
    let start = out.len();
    body(out);
    let length = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&length.to_ne_bytes());
}

fn list<T>(
    out: &mut Vec<u8>,
    items: impl IntoIterator<Item = T>,
    mut write: impl FnMut(&mut Vec<u8>, T),
) {
    out.push(b'[');
    for (index, item) in items.into_iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        write(out, item);
    }
    out.push(b']');
}

/// The function that handles an event, as `sched__sched_switch`.
pub(super) fn handler_name(event: &str, alias: Option<&str>) -> String {
    let name = match (event.split_once(':'), alias) {
        (Some((system, name)), _) => format!("{system}__{}", alias.unwrap_or(name)),
        (None, _) => alias.unwrap_or(event).to_owned(),
    };
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

pub(super) fn code(field: &Field) -> u8 {
    match field.value(&[]) {
        Value::Signed(_) => b'q',
        Value::Unsigned(_) => b'Q',
        Value::Float(_) => b'd',
        Value::Text(_) => b's',
        _ => b'b',
    }
}

/// One slot's members, and its part of the batch.
#[derive(Debug)]
pub(super) struct Kind {
    name: String,
    alias: Option<String>,
    /// `None` for a sample that is no tracepoint's.
    fields: Option<Vec<Field>>,
    pub(super) has_stack: bool,
    numbers: Vec<u8>,
    text: Vec<u8>,
    bytes: Vec<u8>,
}

impl Kind {
    pub(super) fn new(slot: &Slot, event: &TypedEvent) -> Self {
        Self {
            name: slot.name.clone(),
            alias: event.spec().value("alias").map(str::to_owned),
            fields: slot.format.as_ref().map(|f| [f.common_fields(), f.fields()].concat()),
            has_stack: event.request().stack.is_some(),
            numbers: Vec::new(),
            text: Vec::new(),
            bytes: Vec::new(),
        }
    }

    fn describe(&self, out: &mut Vec<u8>) {
        let mut own: Vec<(&str, u8)> = match &self.fields {
            Some(fields) => fields.iter().map(|field| (field.name(), code(field))).collect(),
            None => vec![("ip", b'Q'), ("addr", b'Q')],
        };
        let text = |out: &mut Vec<u8>, text: &str| json(out, text.as_bytes());
        out.extend(b"{\"name\":");
        text(out, &self.name);
        out.extend(b",\"label\":");
        text(out, self.alias.as_ref().unwrap_or(&self.name));
        out.extend(b",\"handlers\":");
        let handlers = [self.alias.as_deref(), None].map(|alias| handler_name(&self.name, alias));
        list(out, &handlers, |out, name| text(out, name));
        out.extend(b",\"fields\":");
        list(
            out,
            own.iter().map(|&(name, _)| name).filter(|name| !name.starts_with("common_")),
            text,
        );
        out.extend(b",\"members\":");
        own.extend(self.has_stack.then_some(("_callchain", b'c')));
        let first =
            [("_pid", b'q'), ("_tid", b'q'), ("_time", b'Q'), ("_cpu", b'q'), ("_period", b'Q')];
        list(out, first.into_iter().chain(own), |out, (name, code)| {
            list(out, [name.as_bytes(), &[code]], json);
        });
        out.push(b'}');
    }

    /// Returns the bytes added.
    #[inline]
    fn add(&mut self, event: &Event<'_>, stack: u32) -> usize {
        let before = self.numbers.len() + self.text.len() + self.bytes.len();
        let mut number = |value: u64| self.numbers.extend_from_slice(&value.to_ne_bytes());
        // What is not known is -1.
        let id = |id: u32| id as i32 as u64;
        for value in [id(event.pid), id(event.tid), event.time_ns, id(event.cpu), event.period] {
            number(value);
        }
        if self.fields.is_none() {
            number(event.ip);
            number(event.address);
        }
        for field in self.fields.iter().flatten() {
            match field.value(event.payload) {
                Value::Signed(value) => number(value as u64),
                Value::Unsigned(value) => number(value),
                Value::Float(value) => number(value.get().to_bits()),
                Value::Text(text) => {
                    self.text.extend_from_slice(text);
                    self.text.push(0);
                }
                _ => {
                    let bytes = field.bytes(event.payload);
                    number(bytes.len() as u64);
                    self.bytes.extend_from_slice(bytes);
                }
            }
        }
        if self.has_stack {
            number(stack.into());
        }
        self.numbers.len() + self.text.len() + self.bytes.len() - before
    }
}

#[derive(Debug, Default)]
pub(super) struct Batch {
    pub(super) kinds: Vec<Kind>,
    order: Vec<u32>,
    size: usize,
}

impl Batch {
    pub(super) fn write_setup(&self, out: &mut Vec<u8>, has_interval: bool, clock_offset_ns: i64) {
        message(out, b'S', |out| {
            let head =
                format!("{{\"has_interval\":{has_interval},\"clock_offset\":{clock_offset_ns}");
            out.extend(head.bytes().chain(*b",\"events\":"));
            list(out, &self.kinds, |out, kind| kind.describe(out));
            out.push(b'}');
        });
    }

    /// Returns whether the batch is full.
    #[inline]
    pub(super) fn add(&mut self, slot: usize, event: &Event<'_>, stack: u32) -> bool {
        self.size += self.kinds[slot].add(event, stack);
        self.order.push(slot as u32);
        self.order.len() >= BATCH_EVENTS || self.size >= BATCH_BYTES
    }

    /// Writes the events, if there are any, and forgets them.
    pub(super) fn drain_into(&mut self, out: &mut Vec<u8>) {
        if self.order.is_empty() {
            return;
        }
        out.reserve(std::mem::take(&mut self.size) + 4 * self.order.len() + 256);
        message(out, b'B', |out| {
            let word = |out: &mut Vec<u8>, value: usize| out.extend((value as u32).to_ne_bytes());
            word(out, self.order.len());
            word(out, self.kinds.iter().filter(|kind| !kind.numbers.is_empty()).count());
            out.extend(self.order.drain(..).flat_map(u32::to_ne_bytes));
            for (slot, kind) in
                self.kinds.iter_mut().enumerate().filter(|(_, k)| !k.numbers.is_empty())
            {
                let parts = [&mut kind.numbers, &mut kind.text, &mut kind.bytes];
                word(out, slot);
                parts.iter().for_each(|part| word(out, part.len()));
                parts.into_iter().for_each(|part| out.append(part));
            }
        });
    }
}

/// Writes a stack as a list of `[address, symbol, offset, kernel, file]`, and returns its depth.
pub(super) fn write_stack(
    out: &mut Vec<u8>,
    stack: Option<StackId>,
    cx: &mut Context<'_>,
) -> usize {
    let entries = stack.map(|stack| cx.stack_entries(stack)).unwrap_or_default();
    message(out, b'C', |out| {
        list(out, entries.iter().filter(|&&entry| entry != StackEntry::CUT), |out, entry| {
            if let Some(frame) = cx.language_frame(*entry) {
                out.extend(b"[0,");
                json(out, &frame.name);
                out.extend(b",0,false,");
                json(out, &frame.file);
                return out.push(b']');
            }
            let (location, symbolizer) = (entry.location, cx.symbolizer());
            let step_back = u64::from(entry.is_caller && !location.is_unknown());
            let address = symbolizer.virtual_address(location).unwrap_or(location.offset());
            let frames = symbolizer.resolve(location);
            let function = frames.function();
            let offset = function.name().map_or(0, |_| function.offset().wrapping_add(step_back));
            out.extend(format!("[{},", address.wrapping_add(step_back)).bytes());
            json(out, function.name().unwrap_or("Unknown").as_bytes());
            out.extend(format!(",{offset},{},", location.is_kernel()).bytes());
            let module = symbolizer.module(location);
            json(out, module.map_or(b"Unknown", |module| module.path().as_os_str().as_bytes()));
            out.push(b']');
        });
    });
    entries.len()
}
