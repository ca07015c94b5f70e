//! Prints events as their `print fmt` says.

pub(crate) mod conversion;
pub(crate) mod digits;
mod message;
mod pointee;
mod tables;
pub(crate) mod template;

use self::digits::{decimal, hex_byte, prefixed_hex};
use self::message::Message;
use self::template::Template;
use crate::expr::lower::{Compiler, Dialect};
use crate::expr::machine::Machine;
use crate::expr::syntax::{Kind, Syntax, parse_list};
use crate::{Environment, EventFormat, Field, Input, Scope, Value};

/// Turns one kind of event into the text that the kernel would print for it.
///
/// A `print fmt` that needs the kernel's own functions or variables is replaced by `name=value` for each
/// field. If only a derived value is out of reach, as with a page's address, that value alone prints as `?`.
/// A `trace_printk` message is spelled out if [`Environment::kernel_string`] knows its format.
#[derive(Clone, Debug)]
pub struct Printer {
    template: Option<Template>,
    message: Option<Message>,
    fields: Vec<Field>,
}

impl Printer {
    /// Compiles the format's `print fmt`.
    pub fn new(format: &EventFormat) -> Self {
        let message = Message::of(format);
        let template = if message.is_some() { None } else { compile(format) };
        Self { template, message, fields: format.fields().to_vec() }
    }

    /// Whether `print fmt` is followed, rather than replaced by `name=value`.
    pub fn follows_print_fmt(&self) -> bool {
        self.template.is_some() || self.message.is_some()
    }

    /// Appends the event's text to `out`. Strings are copied as they are: they may hold control characters and
    /// need not be UTF-8.
    pub fn print(&self, payload: &[u8], environment: &mut dyn Environment, out: &mut Vec<u8>) {
        if let Some(template) = &self.template {
            let start = out.len();
            if template.write(&mut Machine::new(&Input::new(payload), environment), out).is_ok() {
                return;
            }
            out.truncate(start);
        } else if let Some(message) = &self.message {
            if message.write(payload, environment, out).is_some() {
                return;
            }
            out.extend_from_slice(b"[cannot expand the message] ");
        }
        self.print_fields(payload, out);
    }

    /// Appends `name=value` for each of the event's own fields. One that the payload lacks shows `?`.
    pub(crate) fn print_fields(&self, payload: &[u8], out: &mut Vec<u8>) {
        for (index, field) in self.fields.iter().enumerate() {
            out.extend((index > 0).then_some(b' '));
            out.extend_from_slice(field.name().as_bytes());
            out.push(b'=');
            match field.value(payload) {
                Value::Signed(_) | Value::Unsigned(_)
                    if field.offset() + field.size() > payload.len() =>
                {
                    out.push(b'?')
                }
                Value::Signed(value) => decimal(value, out),
                Value::Unsigned(value) if field.is_pointer() => prefixed_hex(value, out),
                Value::Unsigned(value) => decimal(value, out),
                Value::Float(value) => _ = std::io::Write::write_fmt(out, format_args!("{value}")),
                Value::Text(text) => out.extend_from_slice(text),
                Value::Bytes(bytes) => bytes.iter().for_each(|&byte| hex_byte(byte, out)),
                Value::Array(array) => {
                    out.push(b'{');
                    for (index, value) in array.iter().enumerate() {
                        out.extend((index > 0).then_some(b','));
                        if array.is_signed() {
                            decimal(value, out)
                        } else {
                            prefixed_hex(value as u64, out)
                        }
                    }
                    out.push(b'}');
                }
            }
        }
    }
}

fn compile(format: &EventFormat) -> Option<Template> {
    let list = parse_list(format.print_fmt()).ok()?;
    let (Syntax { kind: Kind::Text(text), .. }, arguments) = list.split_first()? else {
        return None;
    };
    let scope = Scope::of(format);
    let mut lost = Vec::new();
    let mut rescue = |argument: &Syntax, _| {
        lost.push(argument.at);
        Ok(())
    };
    let template = Template::compile(
        &mut Compiler::new(&scope, Dialect::Kernel),
        text,
        0,
        arguments,
        &mut rescue,
    )
    .ok()?;

    // A `?` must hide nothing: each field that it draws on has to be printed elsewhere.
    let (lost, kept): (Vec<_>, Vec<_>) =
        arguments.iter().partition(|argument| lost.contains(&argument.at));
    let mut opaque = false;
    lost.iter().for_each(|argument| {
        argument.walk(&mut |node| opaque |= matches!(node.kind, Kind::Opaque))
    });
    let hidden = |field: &Field| {
        let within = |arguments: &[&Syntax]| {
            arguments.iter().any(|argument| argument.mentions(field.name()))
        };
        (opaque || within(&lost)) && !within(&kept)
    };
    (!format.fields().iter().any(hidden)).then_some(template)
}
