//! The text of recorded events, including those of ftrace's own that `print fmt` does not describe.

use std::sync::Arc;

use super::{Event, Metadata};
use crate::print::digits::prefixed_hex;
use crate::{EventFormat, IntField, Layout, Printer};

/// Prints the fields of a recording's events, as [`Printer`] does. It also gives stack traces at their true
/// depth.
#[derive(Debug)]
pub struct Describer {
    metadata: Arc<Metadata>,
    /// By format, compiled on first use.
    kinds: Vec<Option<(Printer, Kind)>>,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Ordinary,
    Stack { depth: Option<IntField>, frames: usize },
}

impl Kind {
    fn of(format: &EventFormat) -> Option<Self> {
        let int = |name| format.find_field(name)?.as_int();
        let offset = |name| Some(format.find_field(name)?.offset());
        match (format.system(), format.name()) {
            ("ftrace", "kernel_stack" | "user_stack") => {
                Some(Self::Stack { depth: int("size"), frames: offset("caller")? })
            }
            _ => None,
        }
    }
}

fn integer(size: usize, layout: Layout) -> IntField {
    IntField { offset: 0, size: size as u8, signed: false, big_endian: layout.is_big_endian() }
}

impl Describer {
    /// A describer for the recording that `metadata` belongs to.
    pub fn new(metadata: &Arc<Metadata>) -> Self {
        Self { metadata: metadata.clone(), kinds: vec![None; metadata.formats.len()] }
    }

    /// Appends the event's text, without a final line break. It may hold any bytes.
    pub fn describe(&mut self, event: &Event<'_>, out: &mut Vec<u8>) {
        if let Some(text) = event.text {
            return out.extend_from_slice(text);
        }
        let start = out.len();
        let mut metadata = &*self.metadata;
        let format = &metadata.formats[event.format];
        let (printer, kind) = compiled(&mut self.kinds[event.format], format);
        match *kind {
            Kind::Ordinary => printer.print(event.payload, &mut metadata, out),
            Kind::Stack { .. } => {
                for address in frames(*kind, event.payload, format.layout()) {
                    out.extend_from_slice(b"\t=> ");
                    symbol(metadata, address, out);
                    out.push(b'\n');
                }
            }
        }
        if out.len() > start && out.ends_with(b"\n") {
            out.pop();
        }
    }

    /// Appends `name=value` for each field.
    pub fn describe_fields(&mut self, event: &Event<'_>, out: &mut Vec<u8>) {
        compiled(&mut self.kinds[event.format], &self.metadata.formats[event.format])
            .0
            .print_fields(event.payload, out);
    }

    /// The addresses of a `kernel_stack` or `user_stack` event, leaf first. `None` for other events.
    pub fn stack<'a>(
        &mut self,
        event: &Event<'a>,
    ) -> Option<impl Iterator<Item = u64> + Clone + use<'a>> {
        let format = &self.metadata.formats[event.format];
        let kind = compiled(&mut self.kinds[event.format], format).1;
        matches!(kind, Kind::Stack { .. }).then(|| frames(kind, event.payload, format.layout()))
    }
}

fn compiled<'a>(
    slot: &'a mut Option<(Printer, Kind)>,
    format: &EventFormat,
) -> &'a (Printer, Kind) {
    slot.get_or_insert_with(|| (Printer::new(format), Kind::of(format).unwrap_or(Kind::Ordinary)))
}

fn frames(kind: Kind, payload: &[u8], layout: Layout) -> impl Iterator<Item = u64> + Clone {
    let (bytes, depth) = match kind {
        // The format declares eight frames, but the event is as long as the stack.
        Kind::Stack { depth, frames } => {
            (payload.get(frames..), depth.map(|depth| depth.read(payload) as usize))
        }
        _ => (None, None),
    };
    let size = layout.long_size();
    let end_mark = u64::MAX >> (64 - 8 * size);
    let addresses = bytes
        .unwrap_or_default()
        .chunks_exact(size)
        .map(move |bytes| integer(size, layout).read(bytes) as u64);
    addresses
        .take(depth.unwrap_or(usize::MAX))
        .take_while(move |&address| address != 0 && address != end_mark)
}

fn symbol(metadata: &Metadata, address: u64, out: &mut Vec<u8>) {
    match metadata.kernel_symbol(address) {
        Some((name, _)) => out.extend_from_slice(name.as_bytes()),
        None => prefixed_hex(address, out),
    }
}
