//! A signal as a row of output: `SIGUSR1 from process 7 is handled`.

use std::io::Write;

use perfscope_core::system_calls::{CallRecord, Stage};

use super::constants::Constants;
use crate::report::{Cell, EventRow, FieldSink};
use crate::{Context, StackId};

const SIGCHLD: i32 = 17;
/// `SIGILL`, `SIGTRAP`, `SIGBUS`, `SIGFPE` and `SIGSEGV`.
const FAULTS: [i32; 5] = [4, 5, 7, 8, 11];
/// `SI_USER`, `SI_QUEUE`, `SI_MESGQ` and `SI_TKILL`.
const SENT: [i32; 4] = [0, -1, -3, -6];
/// The codes that belong to one signal end below `SI_KERNEL`.
const OWN_CODES: std::ops::Range<i32> = 1..0x80;

pub(super) fn print_signal(record: &CallRecord<'_>, stack: Option<StackId>, cx: &mut Context<'_>) {
    let (number, [code, source, status, handler, ..]) = (record.number, record.arguments);
    // Of a signal that kills at once, the kernel keeps only the number.
    let code = (record.stage == Stage::Signalled).then_some(code as i32);
    let has_own_code = code.is_some_and(|code| OWN_CODES.contains(&code));
    let is_of_child = has_own_code && number == SIGCHLD;
    let is_sent = is_of_child || code.is_some_and(|code| SENT.contains(&code));
    let sender = is_sent.then_some(source as u32).filter(|&pid| pid != 0);
    let address = (has_own_code && FAULTS.contains(&number)).then_some(source);
    let (action, words) = match (code, handler) {
        (None, _) => ("killed", " has killed the process"),
        (_, 0) => ("default", " has its default effect"),
        (_, 1) => ("ignored", " is ignored"),
        _ => ("handled", " is handled"),
    };
    let fields = |sink: &mut dyn FieldSink| {
        sink.field("action", action.into());
        sink.field("code", code.into());
        sink.field("sender", sender.into());
        sink.field("address", address.map_or(Cell::Null, Cell::Address));
        sink.field("status", is_of_child.then_some(status).into());
    };
    let text = |out: &mut Vec<u8>| {
        let _ = match (sender, address) {
            (Some(pid), _) => write!(out, " from process {pid}{words}"),
            (_, Some(address)) => write!(out, " at {address:#x}{words}"),
            _ => write!(out, "{words}"),
        };
    };
    // Outside the reader's pid namespace, a thread has no id.
    let tid = if record.thread >> 31 == 0 { record.thread } else { 0 };
    let (task, names) = (cx.task_name(tid), Constants::find("signal"));
    let row = EventRow {
        table: "signal",
        time_ns: record.start_ns,
        wall_clock: cx.wall_clock(record.start_ns),
        cpu: Some(record.cpu),
        pid: Some(record.pid),
        tid,
        comm: &task,
        event: names.and_then(|names| names.name(number as u64)).unwrap_or("a signal"),
        fields: Some(&fields),
        text: Some(&text),
        is_call: true,
        ..EventRow::default()
    };
    cx.print_made(row, stack);
}
