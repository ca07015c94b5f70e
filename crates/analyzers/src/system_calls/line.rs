//! A call as a row of output: `openat(AT_FDCWD, "a", O_RDONLY) = 3</tmp/a> <4.210 us>`.

use std::cell::RefCell;
use std::io::Write;

use perfscope_core::Event;
use perfscope_core::system_calls::RESULT;

use super::call::{Call, Length, Outcome};
use super::decode::{AT_FDCWD, Value, decode, is_used, write_hex, write_mode, write_number};
use super::kind::{Kind, Way};
use super::table::{Argument, DUPLICATES, Gives};
use crate::Context;
use crate::descriptors::Descriptor;
use crate::report::{Cell, EventRow, FieldSink};

/// Prints calls. It keeps its buffers, and so allocates nothing.
#[derive(Debug, Default)]
pub(crate) struct CallPrinter {
    name: String,
    error: String,
    result: Vec<u8>,
    field: Vec<u8>,
}

impl CallPrinter {
    pub(crate) fn print(&mut self, call: &Call<'_>, cx: &mut Context<'_>) {
        let name = numbered(call.signature.name, "syscall_", call.number, &mut self.name);
        if call.outcome == Outcome::UnderWay {
            let line = &mut self.field;
            line.clear();
            line.extend_from_slice(call.task.or_unknown());
            let _ = write!(line, " {} is already in {name}", call.tid);
            write_arguments(call, line);
            return cx.print_line(line);
        }
        let error = match call.errno() {
            Some(errno) => {
                let known = syscalls::Errno::new(errno).name();
                Some(numbered(known, "errno_", errno.into(), &mut self.error))
            }
            None => (call.outcome == Outcome::Trapped).then_some("SIGSYS"),
        };
        self.result.clear();
        new_descriptor(call).iter().for_each(|made| made.write_name(&mut self.result));
        let (duration, at_least) = match call.length {
            Length::Exact(length_ns) => (Cell::Nanos(length_ns), Cell::Null),
            Length::AtLeast(length_ns) => (Cell::Null, Cell::Nanos(length_ns)),
            Length::Unknown => (Cell::Null, Cell::Null),
        };
        let extra = [
            ("ret", call.result().filter(|_| !call.is_interrupted()).into()),
            ("ret_name", Some(&self.result).filter(|name| !name.is_empty()).into()),
            ("error", error.into()),
            ("duration_ns", duration),
            ("at_least_ns", at_least),
        ];
        let field = RefCell::new(&mut self.field);
        let fields = |sink: &mut dyn FieldSink| give_fields(call, &mut field.borrow_mut(), sink);
        let text = |out: &mut Vec<u8>| {
            write_arguments(call, out);
            write_end(call, error, out);
        };
        let known = |id: u32| Some(id).filter(|&id| id != Event::UNKNOWN);
        let row = EventRow {
            time_ns: call.start_ns,
            wall_clock: cx.wall_clock(call.start_ns),
            cpu: known(call.cpu),
            pid: known(call.pid),
            tid: call.tid,
            comm: &call.task,
            event: name,
            fields: Some(&fields),
            text: Some(&text),
            extra: &extra,
            is_call: true,
            ..EventRow::default()
        };
        cx.print_made(row, call.stack);
    }
}

fn numbered<'a>(
    name: Option<&'a str>,
    prefix: &str,
    number: i64,
    spare: &'a mut String,
) -> &'a str {
    if let Some(name) = name {
        return name;
    }
    spare.clear();
    spare.extend([prefix, itoa::Buffer::new().format(number)]);
    spare
}

fn used<'a>(call: &'a Call<'_>) -> impl Iterator<Item = &'a Argument> {
    call.signature.arguments.iter().filter(move |argument| is_used(call, argument))
}

fn gives(call: &Call<'_>) -> Gives {
    match (call.signature.gives, call.register(1).map(|command| command as u32)) {
        (Gives::Fcntl, Some(command)) if DUPLICATES.contains(&command) => Gives::Descriptor,
        // `F_GETFD` and `F_GETFL`.
        (Gives::Fcntl, Some(1 | 3)) => Gives::Hex,
        (gives, _) => gives,
    }
}

fn new_descriptor<'a>(call: &Call<'a>) -> Option<Descriptor<'a>> {
    (gives(call) == Gives::Descriptor).then(|| call.descriptor(RESULT, Way::Out))?
}

/// Each string, with whether it is whole.
fn each_string(strings: &[u8]) -> impl Iterator<Item = (&[u8], bool)> {
    let pieces = strings.split_inclusive(|&byte| byte == 0);
    pieces.map(|piece| piece.strip_suffix(b"\0").map_or((piece, false), |whole| (whole, true)))
}

fn give_fields(call: &Call<'_>, buffer: &mut Vec<u8>, sink: &mut dyn FieldSink) {
    if call.signature.stem == "restart_syscall" {
        sink.field("resumes", call.resumed.and_then(|resumed| resumed.name).into());
    }
    for argument in used(call) {
        buffer.clear();
        let name = argument.name;
        match decode(call, argument, buffer) {
            Value::Unknown => sink.field(name, Cell::Null),
            Value::Signed(number) => sink.field(name, number.into()),
            Value::Unsigned(number) | Value::Mode(number) => sink.field(name, number.into()),
            Value::Hex(number) | Value::Pointer(number) => sink.field(name, Cell::Address(number)),
            Value::Descriptor(number, descriptor) => {
                descriptor.iter().for_each(|descriptor| descriptor.write_name(buffer));
                sink.field(name, number.into());
                sink.field(
                    &argument.name_field,
                    Some(&buffer[..]).filter(|it| !it.is_empty()).into(),
                );
            }
            Value::Text(text, _) => sink.field(name, text.into()),
            Value::Strings(strings, is_cut) => {
                let cells = each_string(strings).map(|(text, _)| Cell::from(text));
                sink.list(name, &mut cells.chain(is_cut.then_some(Cell::Null)));
            }
            Value::Written => sink.field(name, Cell::from(&buffer[..])),
        }
    }
}

/// Puts a backslash before what would end the text from `start` on. The renderer sees to control characters.
fn escape(start: usize, end: u8, out: &mut Vec<u8>) {
    let mut at = start;
    while let Some(found) = memchr::memchr2(end, b'\\', &out[at..]) {
        out.insert(at + found, b'\\');
        at += found + 2;
    }
}

fn write_quoted(text: &[u8], is_cut: bool, out: &mut Vec<u8>) {
    out.push(b'"');
    out.extend_from_slice(text);
    escape(out.len() - text.len(), b'"', out);
    out.extend_from_slice(if is_cut { b"\"..." } else { b"\"" });
}

fn write_descriptor(number: i32, descriptor: Option<Descriptor<'_>>, out: &mut Vec<u8>) {
    write_number(number, out);
    if let Some(descriptor) = descriptor.filter(|it| !matches!(it, Descriptor::Closed)) {
        out.push(b'<');
        let start = out.len();
        descriptor.write_name(out);
        if matches!(descriptor, Descriptor::File { .. }) {
            escape(start, b'>', out);
        }
        out.push(b'>');
    }
}

fn write_arguments(call: &Call<'_>, out: &mut Vec<u8>) {
    out.push(b'(');
    if let Some(name) = call.resumed.and_then(|resumed| resumed.name) {
        let _ = write!(out, "<resuming {name}>");
    }
    for (index, argument) in used(call).enumerate() {
        out.extend_from_slice(if index == 0 { b"" } else { b", " });
        match decode(call, argument, out) {
            Value::Unknown => out.push(b'?'),
            Value::Signed(number) => write_number(number, out),
            Value::Unsigned(number) => write_number(number, out),
            Value::Pointer(0) => out.extend_from_slice(b"NULL"),
            Value::Hex(number) | Value::Pointer(number) => write_hex(number, out),
            Value::Mode(mode) => write_mode(mode, out),
            Value::Descriptor(AT_FDCWD, _) if matches!(argument.kind, Kind::Folder) => {
                out.extend_from_slice(b"AT_FDCWD");
            }
            Value::Descriptor(number, descriptor) => write_descriptor(number, descriptor, out),
            Value::Text(text, is_cut) => write_quoted(text, is_cut, out),
            Value::Strings(strings, is_cut) => {
                out.push(b'[');
                for (text, is_whole) in each_string(strings) {
                    write_quoted(text, !is_whole, out);
                    out.extend_from_slice(b", ");
                }
                match is_cut {
                    true => out.extend_from_slice(b"..."),
                    false => out.truncate(out.len() - if strings.is_empty() { 0 } else { 2 }),
                }
                out.push(b']');
            }
            Value::Written => {}
        }
    }
    out.push(b')');
}

fn write_end(call: &Call<'_>, error: Option<&str>, out: &mut Vec<u8>) {
    out.extend_from_slice(b" = ");
    match (call.result().filter(|_| !call.is_interrupted()), gives(call)) {
        (None, _) => out.push(b'?'),
        (Some(_), _) if error.is_some() => out.extend_from_slice(b"-1"),
        (Some(result), Gives::Hex) => write_hex(result as u64, out),
        (Some(result), Gives::Mode) => write_mode(result as u64, out),
        (Some(result), Gives::Descriptor) => {
            write_descriptor(result as i32, new_descriptor(call), out)
        }
        (Some(result), _) => write_number(result, out),
    }
    if let Some(error) = error {
        out.push(b' ');
        out.extend_from_slice(error.as_bytes());
    }
    let (words, length_ns) = match (call.length, call.outcome) {
        (Length::Exact(length_ns), _) => (" <", length_ns),
        (Length::AtLeast(length_ns), Outcome::Unfinished) => (" <unfinished after ", length_ns),
        (Length::AtLeast(length_ns), _) => (" <at least ", length_ns),
        (Length::Unknown, _) => return,
    };
    let (thousandths, unit) = match length_ns {
        ..1_000_000 => (length_ns, " us>"),
        1_000_000..1_000_000_000 => (length_ns / 1000, " ms>"),
        _ => (length_ns / 1_000_000, " s>"),
    };
    out.extend_from_slice(words.as_bytes());
    write_number(thousandths / 1000, out);
    out.push(b'.');
    out.extend([100, 10, 1].map(|place| b'0' + (thousandths / place % 10) as u8));
    out.extend_from_slice(unit.as_bytes());
}
