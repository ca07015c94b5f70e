//! A source that plays events written by hand, for tests where the answer is exact.

use std::collections::VecDeque;
use std::fmt::Write;
use std::sync::Arc;

use perfscope_tracefs::{EventFormat, Layout};

use crate::{
    Catalog, CatalogEvent, Error, Event, Loss, Origin, Progress, Result, Scope, SideBand, Sink,
    Source,
};

/// The value of one field of a scripted event.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum ScriptValue<'a> {
    /// For a field of any integer type.
    Int(i64),
    /// For a `char` array, fixed or dynamic.
    Text(&'a str),
}

impl From<i64> for ScriptValue<'_> {
    fn from(value: i64) -> Self {
        Self::Int(value)
    }
}

impl<'a> From<&'a str> for ScriptValue<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text)
    }
}

#[derive(Clone, Debug)]
enum Step {
    Event { event: Event<'static>, payload: Vec<u8> },
    SideBand(u64, SideBand<'static>),
    Lost(Loss),
}

/// Events, losses and side-band records, delivered in the order that they were added.
///
/// ```
/// let mut script = perfscope_core::Script::default();
/// script.define("app:request", &["id"])?;
/// script.event("app:request", 1_000, 0, 42, &[("id", 7.into())])?;
/// # Ok::<(), perfscope_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Script {
    catalog: Catalog,
    steps: VecDeque<Step>,
    time_ns: u64,
}

impl Script {
    /// Adds a tracepoint with a real kernel's format.
    pub fn add_format(&mut self, format: EventFormat) {
        self.catalog.events.push(CatalogEvent {
            scope: Scope::Machine,
            ..CatalogEvent::tracepoint(Arc::new(format))
        });
    }

    /// Adds a tracepoint `system:name`. A field is text if its name ends in `comm`, a `pid_t` if it ends
    /// in `pid`, and otherwise a signed 64-bit number.
    pub fn define(&mut self, event: &str, fields: &[&str]) -> Result<()> {
        let (system, name) = event
            .split_once(':')
            .ok_or_else(|| Error::usage(format!("'{event}' is not system:name")))?;
        let mut text = format!("name: {name}\nID: {}\nformat:\n", self.catalog.events.len() + 1);
        text += "\tfield:unsigned short common_type;\toffset:0;\tsize:2;\tsigned:0;\n";
        text += "\tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;\n\n";
        let (mut conversions, mut arguments) = (Vec::new(), String::new());
        for (field, offset) in fields.iter().zip((8..).step_by(16)) {
            let (declaration, size, conversion) = match field {
                _ if field.ends_with("comm") => (format!("char {field}[16]"), 16, "s"),
                _ if field.ends_with("pid") => (format!("pid_t {field}"), 4, "d"),
                _ => (format!("long long {field}"), 8, "lld"),
            };
            let _ =
                writeln!(text, "\tfield:{declaration};\toffset:{offset};\tsize:{size};\tsigned:1;");
            conversions.push(format!("{field}=%{conversion}"));
            let _ = write!(arguments, ", REC->{field}");
        }
        let _ = writeln!(text, "\nprint fmt: \"{}\"{arguments}", conversions.join(" "));
        self.add_format(EventFormat::parse(system, text.as_bytes(), Layout::NATIVE)?);
        Ok(())
    }

    /// The machine and target that the events claim to come from.
    pub fn origin_mut(&mut self) -> &mut Origin {
        &mut self.catalog.origin
    }

    /// Adds an occurrence, fired by the single-threaded process `tid`. Fields that are not given are zero.
    pub fn event(
        &mut self,
        name: &str,
        time_ns: u64,
        cpu: u32,
        tid: u32,
        fields: &[(&str, ScriptValue<'_>)],
    ) -> Result<()> {
        let mut events = self.catalog.events.iter().enumerate();
        let known = events.find_map(|(index, event)| {
            Some((index, event.format.as_ref().filter(|_| event.name == name)?))
        });
        let (index, format) =
            known.ok_or_else(|| Error::usage(format!("the script does not define {name}")))?;
        let mut payload = vec![0; format.min_payload_size()];
        let common =
            [("common_type", i64::from(format.id()).into()), ("common_pid", i64::from(tid).into())];
        for &(field, value) in common.iter().chain(fields) {
            let field = format.field(field)?;
            let as_field = |number: i64| {
                let mut bytes = number.to_le_bytes()[..field.size().min(8)].to_vec();
                if format.layout().is_big_endian() {
                    bytes.reverse();
                }
                bytes
            };
            let bytes = match value {
                ScriptValue::Int(number) => as_field(number),
                ScriptValue::Text(text) if field.type_name().starts_with("__data_loc") => {
                    let location = as_field(((text.len() + 1) << 16 | payload.len()) as i64);
                    payload.extend(text.bytes().chain([0]));
                    location
                }
                ScriptValue::Text(text) => text.bytes().take(field.size()).collect(),
            };
            payload[field.offset()..][..bytes.len()].copy_from_slice(&bytes);
        }
        self.steps.push_back(Step::Event {
            event: Event::new(index, time_ns, cpu, tid, tid, &[]),
            payload,
        });
        Ok(())
    }

    /// Adds a side-band record.
    pub fn side_band(&mut self, time_ns: u64, record: SideBand<'static>) {
        self.steps.push_back(Step::SideBand(time_ns, record));
    }

    /// Adds a gap.
    pub fn lost(&mut self, loss: Loss) {
        self.steps.push_back(Step::Lost(loss));
    }
}

impl Source for Script {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn advance(&mut self, sink: &mut dyn Sink, _wanted_ns: u64) -> Result<Progress> {
        while let Some(step) = self.steps.pop_front() {
            match step {
                Step::Event { event, payload } => {
                    self.time_ns = self.time_ns.max(event.time_ns);
                    if sink.event(&Event { payload: &payload, ..event }).is_break() {
                        return Ok(Progress::Until(self.time_ns));
                    }
                }
                Step::SideBand(time_ns, record) => {
                    self.time_ns = self.time_ns.max(time_ns);
                    sink.side_band(time_ns, &record);
                }
                Step::Lost(loss) => sink.lost(&loss),
            }
        }
        Ok(Progress::Ended(self.time_ns))
    }

    fn stop(&mut self) {
        self.steps.clear();
    }
}
