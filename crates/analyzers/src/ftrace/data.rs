//! A trace's events and gaps as rows of JSON or CSV.

use std::io::{self, Write};
use std::sync::Arc;

use perfscope_tracefs::recording::{Describer, Event, Metadata, Missed};
use perfscope_tracefs::{EventFormat, Value};

use crate::render::{Format, Renderer};
use crate::report::{Cell, Column, EventRow, FieldSink, StackFrame, Table};

pub(super) struct DataReport<'a> {
    pub(super) renderer: Renderer<Box<dyn Write>>,
    metadata: &'a Metadata,
    describer: Describer,
    names: Vec<String>,
    gaps: Table,
    message: Vec<u8>,
}

fn typed_fields(format: &EventFormat, payload: &[u8], sink: &mut dyn FieldSink) {
    for field in format.fields() {
        let name = field.name();
        match field.value(payload) {
            Value::Signed(_) | Value::Unsigned(_)
                if field.offset() + field.size() > payload.len() =>
            {
                sink.field(name, Cell::Null)
            }
            Value::Signed(value) => sink.field(name, Cell::Int(value)),
            Value::Unsigned(value) if field.is_pointer() => sink.field(name, Cell::Address(value)),
            Value::Unsigned(value) => sink.field(name, Cell::UInt(value)),
            Value::Float(value) => sink.field(name, Cell::Float(value.get())),
            Value::Text(text) => sink.field(name, Cell::Text(text.into())),
            Value::Bytes(bytes) => {
                sink.list(name, &mut bytes.iter().map(|&byte| Cell::UInt(byte.into())))
            }
            Value::Array(array) if array.is_signed() => {
                sink.list(name, &mut array.iter().map(Cell::Int))
            }
            Value::Array(array) => {
                sink.list(name, &mut array.iter().map(|value| Cell::UInt(value as u64)))
            }
            _ => sink.field(name, Cell::Null),
        }
    }
}

impl<'a> DataReport<'a> {
    pub(super) fn new(out: Box<dyn Write>, format: Format, metadata: &'a Arc<Metadata>) -> Self {
        Self {
            renderer: Renderer::new(out, format),
            metadata,
            describer: Describer::new(metadata),
            names: metadata.formats().iter().map(EventFormat::to_string).collect(),
            gaps: Table::new("gap").with_columns(["time_ns", "cpu", "lost"].map(Column::key)),
            message: Vec::new(),
        }
    }

    pub(super) fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        let metadata = self.metadata;
        let format = &metadata.formats()[event.format];
        self.message.clear();
        // The fields of ftrace's own events are addresses and packed arguments, which mean little by themselves.
        let frames = self.describer.stack(event);
        if format.system() == "ftrace" && frames.is_none() {
            self.describer.describe(event, &mut self.message);
        }
        let fields = |sink: &mut dyn FieldSink| {
            typed_fields(format, event.payload, sink);
            if !self.message.is_empty() {
                sink.field("message", Cell::Text(self.message.as_slice().into()));
            }
        };
        let stack = |take: &mut dyn FnMut(StackFrame<'_>)| {
            for address in frames.clone().into_iter().flatten() {
                let (name, offset) = metadata.kernel_symbol(address).unwrap_or_default();
                take(StackFrame {
                    address,
                    name: name.as_bytes(),
                    offset,
                    ..StackFrame::default()
                });
            }
        };
        let instance = [("instance", Cell::from(metadata.buffers()[event.buffer].name.as_str()))];
        self.renderer.event(&EventRow {
            time_ns: event.time_ns,
            cpu: Some(event.cpu),
            pid: metadata.process_of(event.tid).map(|pid| pid as u32),
            tid: event.tid as u32,
            comm: event.comm.or_else(|| metadata.task_name(event.tid)).unwrap_or_default(),
            event: &self.names[event.format],
            fields: Some(&fields),
            stack: frames.is_some().then_some(&stack),
            extra: if metadata.buffers().len() > 1 { &instance } else { &[] },
            ..EventRow::default()
        })
    }

    pub(super) fn missed(&mut self, gap: &Missed) -> io::Result<()> {
        self.renderer.row(
            &self.gaps,
            &[Cell::Time(gap.time_ns), u64::from(gap.cpu).into(), gap.count.into()],
        )
    }
}
