//! From eBPF's records, or from the entries and exits in the rings, to whole calls.

use perfscope_core::attr::software;
use perfscope_core::system_calls::{self, Abi, CallRecord, Conduct, Pieces, Stage};
use perfscope_core::{
    Error, Event, EventRequest, Loss, Notice, Result, Scope, SideBand, Slot, StackRequest, Target,
    UnderWay,
};
use perfscope_tracefs::{Field, IntField};
use rustc_hash::FxHashMap;

use super::CallList;
use super::call::{Call, Length, Outcome};
use super::signal::print_signal;
use super::table::{CallTable, Family};
use crate::engine::{CallAbi, abi_registers};
use crate::pairing::OpenPairs;
use crate::{Context, Needs, StackId, TaskName};

/// What the rings lack, for a notice.
pub(crate) const UNDECODED: &str = "paths, socket addresses and the names of descriptors are not known, as only eBPF can read them in time";
const ERESTART_RESTARTBLOCK: i64 = 516;
/// Only threads that died unseen can fill the table.
const MAX_RESUMABLE: usize = 1 << 16;

/// What has been seen of a call that has not returned.
#[derive(Debug, Default)]
struct Entry {
    abi: Abi,
    number: i64,
    resumed: Option<i64>,
    pid: u32,
    tid: u32,
    cpu: u32,
    task: TaskName,
    registers: [u64; 6],
    pieces: Vec<u8>,
    stack: Option<StackId>,
    start_ns: u64,
    /// It was found under way, so its start is not known.
    is_earlier: bool,
    /// It is a command's try at starting, and is shown only if that succeeds.
    is_tried: bool,
}

impl Entry {
    fn call<'a>(&'a self, table: &'a CallTable) -> Call<'a> {
        Call {
            pid: self.pid,
            tid: self.tid,
            cpu: self.cpu,
            task: self.task,
            start_ns: self.start_ns,
            length: Length::Unknown,
            outcome: Outcome::Unseen,
            stack: self.stack,
            number: self.number,
            signature: table.get(self.abi, self.number),
            resumed: self.resumed.map(|number| table.get(self.abi, number)),
            family: table.family,
            registers: Some(self.registers),
            pieces: [Pieces::new(&self.pieces), Pieces::default()],
        }
    }
}

#[derive(Debug)]
enum Role {
    Record,
    Enter { kernel_tid: IntField, number: IntField, arguments: Option<Field>, abi: CallAbi },
    Exit { kernel_tid: IntField, number: IntField, result: IntField },
    Unused,
}

/// Which calls are handed out, besides by their names.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tests {
    pub(crate) than_ns: Option<u64>,
    pub(crate) only_failed: bool,
}

impl Tests {
    #[inline]
    fn admit(self, call: &Call<'_>, cx: &Context<'_>) -> bool {
        let is_slow = |than_ns| match call.length {
            Length::Exact(length_ns) | Length::AtLeast(length_ns) => length_ns > than_ns,
            Length::Unknown => call.outcome == Outcome::UnderWay,
        };
        (call.signature.is_wanted || call.resumed.is_some_and(|resumed| resumed.is_wanted))
            && self.than_ns.is_none_or(is_slow)
            && (!self.only_failed || call.has_failed())
            && is_watched(call.tid, call.cpu, cx)
    }
}

/// A live source has seen to the target.
#[inline]
fn is_watched(tid: u32, cpu: u32, cx: &Context<'_>) -> bool {
    cx.origin().live || cx.target().has_thread(tid) && cx.target().has_cpu(cpu)
}

/// The part of an analyzer that asks for calls and puts them together. Each method hands those that are complete, and
/// that pass the list and the tests, to `each`.
#[derive(Debug, Default)]
pub(crate) struct CallReader {
    pub(crate) list: CallList,
    pub(crate) tests: Tests,
    pub(crate) takes_stacks: bool,
    /// How much is wanted of what is read and written.
    pub(crate) data_bytes: u16,
    table: Option<CallTable>,
    /// By the slot's number.
    roles: Vec<Role>,
    is_probed: bool,
    open: OpenPairs<Entry>,
    /// For rings, the call that each thread's `restart_syscall` would carry on.
    resumable: FxHashMap<u64, i64>,
}

impl CallReader {
    /// Signals are printed among all calls, and not among a choice of them.
    fn prints_signals(&self) -> bool {
        self.list.is_all() && self.tests.than_ns.is_none() && !self.tests.only_failed
    }

    /// Adds its events. A live run opens either the first or the other two.
    pub(crate) fn ask(&self, target: &Target, needs: &mut Needs) {
        let mut capture = CallTable::new("", &self.list).capture(self.data_bytes);
        let Tests { than_ns, only_failed } = self.tests;
        (capture.than_ns, capture.only_failed) = (than_ns.unwrap_or(0), only_failed);
        capture.signals = self.prints_signals();
        let limits = [
            (!self.list.is_all()).then(|| format!("the call is in {}", self.list)),
            than_ns.map(|than_ns| format!("it takes more than {than_ns} ns")),
            only_failed.then(|| "it fails".to_owned()),
        ];
        let limits = limits.into_iter().flatten().collect::<Vec<_>>().join(" and ");

        // The kernel's part of the stack is the tracer's own.
        let mut stack = StackRequest::default();
        stack.kernel = false;
        let stack = self.takes_stacks.then_some(stack);
        let mut records = system_calls::request().with_stack(stack);
        records.filter = Some(limits).filter(|limits| !limits.is_empty());
        let enter = EventRequest::tracepoint("raw_syscalls", "sys_enter").with_stack(stack);
        let mut exit = EventRequest::tracepoint("raw_syscalls", "sys_exit");
        // A call that began on a watched CPU can end on any.
        if target.cpus.is_some() || !target.is_tasks() {
            (records.scope, exit.scope) = (Scope::Machine, Scope::Machine);
        }
        needs.calls = Some((needs.requests.len(), capture));
        let requests = [records, enter.with_user_registers(abi_registers()), exit];
        needs.requests.extend(requests.map(EventRequest::optional));
        needs.under_way = true;
    }

    pub(crate) fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        let is_record = |slot: &Slot| {
            slot.name == system_calls::EVENT && slot.attr.config == software::BPF_OUTPUT
        };
        self.is_probed = slots.iter().any(is_record);
        for slot in slots {
            let format =
                slot.format.as_ref().filter(|it| it.system() == "raw_syscalls" && !self.is_probed);
            self.roles.push(match format {
                Some(format) if format.name() == "sys_enter" => Role::Enter {
                    kernel_tid: format.int_field("common_pid")?,
                    number: format.int_field("id")?,
                    arguments: format.find_field("args").cloned(),
                    abi: CallAbi::new(slot, cx.origin()),
                },
                Some(format) => Role::Exit {
                    kernel_tid: format.int_field("common_pid")?,
                    number: format.int_field("id")?,
                    result: format.int_field("ret")?,
                },
                None if is_record(slot) => Role::Record,
                None => Role::Unused,
            });
        }
        let has_rings = self.roles.iter().any(|role| matches!(role, Role::Enter { .. }))
            && self.roles.iter().any(|role| matches!(role, Role::Exit { .. }));
        if !self.is_probed && !has_rings {
            return Err(Error::input(
                "the recording holds no system calls. This would record them:\n    \
                 perfscope trace --record FILE -- COMMAND",
            ));
        }
        if !self.is_probed && !cx.origin().live {
            cx.notice(Notice::new(
                "calls_undecoded",
                format!("{UNDECODED}, and it did not make this recording"),
            ));
        }
        self.table = Some(CallTable::new(&cx.origin().arch, &self.list));
        Ok(())
    }

    #[inline]
    pub(crate) fn event(
        &mut self,
        slot: &Slot,
        event: &Event<'_>,
        cx: &mut Context<'_>,
        each: &mut impl FnMut(&Call<'_>, &mut Context<'_>),
    ) {
        let key = |kernel_tid: &IntField| match event.tid {
            0 | Event::UNKNOWN => u64::from(kernel_tid.read(event.payload) as u32 | 1 << 31),
            tid => tid.into(),
        };
        match self.roles.get(slot.number) {
            Some(Role::Record) => match CallRecord::parse(event.payload) {
                Some(record) => self.take_record(&record, slot, event, cx, each),
                None => cx.fail(Error::input(
                    "a record of a system call is damaged, or of a later release",
                )),
            },
            Some(Role::Enter { kernel_tid, number, arguments, abi }) => {
                let bytes = arguments.as_ref().map(|field| field.value(event.payload));
                let mut registers = [0; 6];
                if let Some(perfscope_tracefs::Value::Array(values)) = bytes {
                    registers
                        .iter_mut()
                        .zip(values.iter())
                        .for_each(|(to, value)| *to = value as u64);
                }
                let abi = if abi.is_narrow(event, cx) { Abi::Narrow } else { Abi::Native };
                let (key, number) = (key(kernel_tid), number.read(event.payload));
                self.abandon(key, Outcome::Unseen, cx, each);
                self.enter(key, (abi, number, registers), slot, event, cx, each);
            }
            Some(Role::Exit { kernel_tid, number, result }) => {
                let (number, result) = (number.read(event.payload), result.read(event.payload));
                let key = key(kernel_tid);
                self.exit(key, (number, result), event, cx, each);
            }
            _ => {}
        }
    }

    fn take_record(
        &mut self,
        record: &CallRecord<'_>,
        slot: &Slot,
        event: &Event<'_>,
        cx: &mut Context<'_>,
        each: &mut impl FnMut(&Call<'_>, &mut Context<'_>),
    ) {
        let Some(table) = &self.table else { return };
        let (key, number) = (u64::from(record.thread), i64::from(record.number));
        let resumed = record.resumed.map(i64::from);
        match record.stage {
            Stage::Signalled | Stage::Killed => {
                if self.prints_signals() && is_watched(event.tid, record.cpu, cx) {
                    let stack = cx.slot_stack(slot, event);
                    print_signal(record, stack, cx);
                }
                return;
            }
            Stage::MovedOn => {
                if self.open.get(key).is_some_and(|(_, entry)| entry.is_earlier) {
                    self.open.close(key);
                }
                return;
            }
            Stage::Entered | Stage::Tried => {
                let Some(entry) = self.open.open(key, event.time_ns) else { return };
                let mut pieces = std::mem::take(&mut entry.pieces);
                pieces.clear();
                pieces.extend_from_slice(record.pieces.as_bytes());
                *entry = Entry {
                    abi: record.abi,
                    number,
                    resumed,
                    pid: event.pid,
                    tid: event.tid,
                    cpu: record.cpu,
                    task: cx.task_name(event.tid),
                    registers: record.arguments,
                    pieces,
                    stack: cx.slot_stack(slot, event),
                    start_ns: record.start_ns,
                    is_earlier: false,
                    is_tried: record.stage == Stage::Tried,
                };
                return;
            }
            _ => {}
        }
        let entry = self.open.close(key).map(|(_, entry)| &*entry);
        let mut call = Call {
            pid: event.pid,
            tid: event.tid,
            cpu: record.cpu,
            task: cx.task_name(event.tid),
            start_ns: record.start_ns,
            length: Length::Exact(record.end_ns.saturating_sub(record.start_ns)),
            outcome: Outcome::Returned(record.result),
            stack: None,
            number,
            signature: table.get(record.abi, number),
            resumed: resumed.map(|number| table.get(record.abi, number)),
            family: table.family,
            registers: Some(record.arguments),
            pieces: [Pieces::default(), record.pieces],
        };
        match (record.stage, entry) {
            (Stage::ReturnedApart, Some(entry)) if entry.start_ns == record.start_ns => {
                (call.pieces[0], call.stack) = (Pieces::new(&entry.pieces), entry.stack);
            }
            (Stage::BegunEarlier, Some(entry)) if entry.is_earlier => {
                let length_ns = record.end_ns.saturating_sub(entry.start_ns);
                (call.start_ns, call.length) = (entry.start_ns, Length::AtLeast(length_ns));
            }
            (Stage::BegunEarlier | Stage::Refused, _) => {
                (call.start_ns, call.length) = (record.end_ns, Length::Unknown);
                // On x86, a call that is trapped has its own number for a result.
                if record.stage == Stage::Refused
                    && record.result == number
                    && table.family == Family::X86
                {
                    call.outcome = Outcome::Trapped;
                }
            }
            _ => {}
        }
        if record.stage == Stage::NeverReturned {
            (call.outcome, call.length) = (Outcome::NeverReturned, Length::Unknown);
        } else if record.is_killed {
            call.outcome = Outcome::NeverReturned;
        }
        if self.tests.admit(&call, cx) {
            call.stack = call.stack.or_else(|| cx.slot_stack(slot, event));
            each(&call, cx);
        }
    }

    fn enter(
        &mut self,
        key: u64,
        (abi, number, registers): (Abi, i64, [u64; 6]),
        slot: &Slot,
        event: &Event<'_>,
        cx: &mut Context<'_>,
        each: &mut impl FnMut(&Call<'_>, &mut Context<'_>),
    ) {
        let Some(signature) = self.table.as_ref().map(|table| table.get(abi, number)) else {
            return;
        };
        let Some(entry) = self.open.open(key, event.time_ns) else { return };
        let resumes = signature.conduct == Conduct::Resumes;
        *entry = Entry {
            abi,
            number,
            resumed: resumes.then(|| self.resumable.remove(&key)).flatten(),
            pid: event.pid,
            tid: event.tid,
            cpu: event.cpu,
            task: cx.task_name(event.tid),
            registers,
            stack: (signature.is_wanted || resumes).then(|| cx.slot_stack(slot, event)).flatten(),
            start_ns: event.time_ns,
            ..Entry::default()
        };
        if signature.conduct == Conduct::NeverReturns {
            self.abandon(key, Outcome::NeverReturned, cx, each);
        }
    }

    fn exit(
        &mut self,
        mut key: u64,
        (number, result): (i64, i64),
        event: &Event<'_>,
        cx: &mut Context<'_>,
        each: &mut impl FnMut(&Call<'_>, &mut Context<'_>),
    ) {
        /// The number that the exit of `sigreturn` carries.
        const NO_CALL: i64 = -1;
        let Some(table) = &self.table else { return };
        let executes = |abi, number| table.get(abi, number).conduct == Conduct::Executes;
        let abi = if cx.is_32_bit(event.pid) { Abi::Narrow } else { Abi::Native };
        let has_executed = result == 0 && executes(abi, number);
        if has_executed && self.open.get(key).is_none() {
            // A thread that succeeds in an exec comes back with its process's id for its own.
            let mut open = self.open.iter();
            let found = open.find(|(.., it)| it.pid == event.pid && executes(it.abi, it.number));
            key = found.map_or(key, |(key, ..)| key);
        }
        let is_its_own = |entry: &Entry| {
            entry.number == number
                || number == NO_CALL
                || result == 0 && executes(entry.abi, entry.number)
        };
        let unentered;
        let mut call = match self.open.close(key).filter(|(_, entry)| is_its_own(entry)) {
            Some((_, entry)) => {
                if result == -ERESTART_RESTARTBLOCK && self.resumable.len() < MAX_RESUMABLE {
                    self.resumable.insert(key, entry.resumed.unwrap_or(entry.number));
                }
                let length_ns = event.time_ns.saturating_sub(entry.start_ns);
                let length = if entry.is_earlier { Length::AtLeast } else { Length::Exact };
                Call {
                    length: length(length_ns),
                    outcome: Outcome::Returned(result),
                    ..entry.call(table)
                }
            }
            // A new thread begins with a return. With -C, the entry may have been on a CPU that is not watched.
            None if number == NO_CALL
                || result == 0 && table.get(abi, number).conduct == Conduct::Clones
                || !cx.target().has_thread(event.tid)
                || !cx.target().has_cpu(Event::UNKNOWN) =>
            {
                return;
            }
            None => {
                let (pid, cpu, start_ns) = (event.pid, event.cpu, event.time_ns);
                unentered = Entry { abi, number, pid, cpu, start_ns, ..Entry::default() };
                // It may be seccomp's trap, which leaves the call's number there.
                let outcome =
                    if result == number { Outcome::Unseen } else { Outcome::Returned(result) };
                Call { registers: None, outcome, ..unentered.call(table) }
            }
        };
        (call.tid, call.task) = (event.tid, cx.task_name(event.tid));
        if self.tests.admit(&call, cx) {
            each(&call, cx);
        }
    }

    /// Hands out a thread's open call, whose exit will not come.
    #[inline]
    fn abandon(
        &mut self,
        key: u64,
        outcome: Outcome,
        cx: &mut Context<'_>,
        each: &mut impl FnMut(&Call<'_>, &mut Context<'_>),
    ) {
        if let (Some(table), Some((_, entry))) = (&self.table, self.open.close(key))
            // eBPF tells of the end of a call that was under way, if it is wanted.
            && !(entry.is_tried || entry.is_earlier && self.is_probed)
        {
            let call = Call { outcome, ..entry.call(table) };
            if self.tests.admit(&call, cx) {
                each(&call, cx);
            }
        }
    }

    pub(crate) fn side_band(
        &mut self,
        time_ns: u64,
        record: &SideBand<'_>,
        cx: &mut Context<'_>,
        each: &mut impl FnMut(&Call<'_>, &mut Context<'_>),
    ) {
        match *record {
            SideBand::UnderWay(thread) => self.found(time_ns, &thread, cx, each),
            SideBand::Exit { tid, .. } => {
                self.resumable.remove(&tid.into());
                self.abandon(tid.into(), Outcome::NeverReturned, cx, each);
            }
            _ => {}
        }
    }

    fn found(
        &mut self,
        start_ns: u64,
        thread: &UnderWay<'_>,
        cx: &mut Context<'_>,
        each: &mut impl FnMut(&Call<'_>, &mut Context<'_>),
    ) {
        let &UnderWay { pid, tid, cpu, call: Some((number, registers)), .. } = thread else {
            return;
        };
        if let Some((_, entry)) = self.open.get(tid.into()) {
            // eBPF has no stack for a call that outlasts the run, so its thread is looked at.
            let is_same = (entry.number, entry.registers) == (number, registers);
            if self.takes_stacks && is_same && entry.stack.is_none() {
                entry.stack = cx.stack_under_way(thread);
            }
            return;
        }
        if !(cx.target().has_thread(tid) && cx.target().has_cpu(cpu)) {
            return;
        }
        let (Some(table), Some(entry)) = (&self.table, self.open.open(tid.into(), start_ns)) else {
            return;
        };
        *entry = Entry {
            abi: if cx.is_32_bit(pid) { Abi::Narrow } else { Abi::Native },
            number,
            pid,
            tid,
            cpu,
            task: cx.task_name(tid),
            registers,
            stack: self.takes_stacks.then(|| cx.stack_under_way(thread)).flatten(),
            start_ns,
            is_earlier: true,
            ..Entry::default()
        };
        let call = Call { outcome: Outcome::UnderWay, ..entry.call(table) };
        if self.tests.admit(&call, cx) {
            each(&call, cx);
        }
    }

    pub(crate) fn lost(&mut self, loss: &Loss) {
        self.open.lost(loss);
        self.resumable.clear();
    }

    /// Hands out the calls that have not returned, oldest first.
    pub(crate) fn finish(
        &self,
        cx: &mut Context<'_>,
        each: &mut impl FnMut(&Call<'_>, &mut Context<'_>),
    ) {
        let Some(table) = &self.table else { return };
        let mut open: Vec<_> =
            self.open.iter().map(|(.., entry)| entry).filter(|it| !it.is_tried).collect();
        open.sort_by_key(|entry| (entry.start_ns, entry.tid));
        for entry in open {
            let length = Length::AtLeast(cx.span().end.saturating_sub(entry.start_ns));
            let call = Call { length, outcome: Outcome::Unfinished, ..entry.call(table) };
            if self.tests.admit(&call, cx) {
                each(&call, cx);
            }
        }
    }

    /// The stacks that it holds.
    pub(crate) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.open.iter().filter_map(|(.., entry)| entry.stack)
    }
}
