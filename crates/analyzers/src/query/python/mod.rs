//! `python`: a script's functions, called for each event in a child process.

mod child;
mod template;
mod wire;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use perfscope_core::{Error, ErrorKind, Event, Loss, Notice, Result, Slot, Target};
use perfscope_tracefs::EventFormat;
use rustc_hash::FxHashMap;

use self::child::{BOOTSTRAP, Interpreter};
use self::wire::{Batch, Kind, message};
use super::needs_of;
use crate::report::Report;
use crate::{Analyzer, Context, Needs, StackId, TypedEvent};

/// Past this, events are dropped until the script has caught up with half of it.
const MAX_BACKLOG_BYTES: usize = 32 << 20;
/// Past this, the script is told to forget its stacks.
const MAX_SENT_FRAMES: usize = 250_000;

/// Feeds events to a Python script, whose output goes to [`Output::raw`](crate::Output::raw)
/// and whose tracebacks go to standard error.
///
/// A recording waits for the script. The kernel cannot, so what a slow script misses is counted as lost.
#[derive(Debug)]
pub struct Python {
    events: Vec<TypedEvent>,
    script: OsString,
    arguments: Vec<OsString>,
    program: OsString,
    has_interval: bool,
    interpreter: Option<Interpreter>,
    batch: Batch,
    outbox: Vec<u8>,
    /// For each slot, the process whose events are an echo of the script's own work.
    echoes: Vec<Option<u32>>,
    sent_stacks: FxHashMap<Option<StackId>, u32>,
    sent_frames: usize,
    /// The times of the first and last event dropped since one was sent.
    gap: Option<(u64, u64)>,
}

impl Python {
    /// Runs `script`, which is a file or a module's name, with `arguments` in `sys.argv`.
    pub fn new(
        events: Vec<TypedEvent>,
        script: impl Into<OsString>,
        arguments: Vec<OsString>,
    ) -> Self {
        Self {
            events,
            script: script.into(),
            arguments,
            program: "python3".into(),
            has_interval: false,
            interpreter: None,
            batch: Batch::default(),
            outbox: Vec::new(),
            echoes: Vec::new(),
            sent_stacks: FxHashMap::default(),
            sent_frames: 0,
            gap: None,
        }
    }

    /// The interpreter, in place of `python3`.
    #[must_use]
    pub fn interpreter(self, program: impl Into<OsString>) -> Self {
        Self { program: program.into(), ..self }
    }

    /// Says that the run has an interval, so that `__interval__` is called for the last partial one.
    /// Otherwise it is called at the end only if the script has no `__exit__`.
    #[must_use]
    pub fn has_interval(self, has_interval: bool) -> Self {
        Self { has_interval, ..self }
    }

    /// A working script with a function for each format. `formats` lists those that each event matches.
    pub fn template(events: &[TypedEvent], formats: &[Vec<EventFormat>]) -> String {
        template::write(events, formats)
    }

    fn flush(&mut self) {
        self.batch.drain_into(&mut self.outbox);
        match &mut self.interpreter {
            Some(interpreter) => interpreter.send(&mut self.outbox),
            None => self.outbox.clear(),
        }
    }

    /// Sends a message, after the events that came before it.
    fn tell(&mut self, kind: u8, numbers: &[u64]) {
        self.batch.drain_into(&mut self.outbox);
        message(&mut self.outbox, kind, |out| {
            out.extend(numbers.iter().flat_map(|n| n.to_ne_bytes()))
        });
        self.flush();
    }

    fn close_gap(&mut self) {
        if let Some((start_ns, end_ns)) = self.gap.take() {
            self.tell(b'L', &[start_ns, end_ns]);
        }
    }

    fn forget_stacks(&mut self) {
        self.tell(b'F', &[]);
        self.sent_stacks.clear();
        self.sent_frames = 0;
    }

    fn stack_number(&mut self, stack: Option<StackId>, cx: &mut Context<'_>) -> u32 {
        if let Some(&number) = self.sent_stacks.get(&stack) {
            return number;
        }
        if self.sent_frames > MAX_SENT_FRAMES {
            self.forget_stacks();
        }
        self.sent_frames += wire::write_stack(&mut self.outbox, stack, cx);
        let number = self.sent_stacks.len() as u32;
        self.sent_stacks.insert(stack, number);
        number
    }

    /// Waits for the script to end, and says whether it went well.
    fn reap(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let Some(interpreter) = self.interpreter.take() else { return Ok(()) };
        let (status, skipped) = interpreter.wait(cx)?;
        cx.stop();
        if skipped > 0 {
            note_dropped(skipped, cx);
        }
        let failed =
            |how: String| Error::new(ErrorKind::Io, format!("{} {how}", self.script.display()));
        match (status.code(), status.signal()) {
            (Some(0), _) => Ok(()),
            (Some(code), _) => Err(failed(format!("failed with status {code}"))),
            (_, signal) => Err(failed(format!("was ended by signal {}", signal.unwrap_or(0)))),
        }
    }
}

fn note_dropped(events: u64, cx: &mut Context<'_>) {
    cx.count_lost(events);
    cx.notice(Notice::new(
        "script_too_slow",
        "the script is too slow for these events; filter them, or --record them and use --input",
    ));
}

impl Analyzer for Python {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES
    }

    fn needs(&self, _target: &Target) -> Needs {
        needs_of(&self.events)
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        let mut command = Command::new(&self.program);
        command.args(["-c", BOOTSTRAP]).arg(&self.script).args(&self.arguments);
        let mut interpreter = Interpreter::spawn(command)?;
        let echo = |slot: &Slot| {
            let is_syscall = slot.format.as_ref()?.system().ends_with("syscalls");
            (is_syscall && cx.origin().live).then(|| interpreter.pid())
        };
        self.echoes = slots.iter().map(echo).collect();
        self.batch.kinds = slots.iter().map(|s| Kind::new(s, &self.events[s.request])).collect();
        let clock_offset_ns = cx.origin().wall_clock_offset_ns.unwrap_or(0);
        self.batch.write_setup(&mut self.outbox, self.has_interval, clock_offset_ns);
        interpreter.send(&mut self.outbox);
        let is_ready = interpreter.wait_until_ready(cx);
        self.interpreter = Some(interpreter);
        if is_ready { Ok(()) } else { self.reap(cx) }
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let Some(interpreter) = &self.interpreter else { return };
        if self.echoes[slot.number] == Some(event.pid) {
            return;
        }
        if interpreter.backlog() > MAX_BACKLOG_BYTES >> u8::from(self.gap.is_some())
            && cx.origin().live
        {
            match &mut self.gap {
                Some((_, end_ns)) => {
                    *end_ns = event.time_ns;
                    cx.count_lost(1);
                }
                None => {
                    self.gap = Some((event.time_ns, event.time_ns));
                    note_dropped(1, cx);
                }
            }
            return;
        }
        self.close_gap();
        let mut stack = 0;
        if self.batch.kinds[slot.number].has_stack {
            stack = self.stack_number(cx.stack(event), cx);
        }
        if self.batch.add(slot.number, event, stack) {
            self.flush();
            if let Some(interpreter) = &mut self.interpreter {
                interpreter.keep_pace(cx);
            }
        }
    }

    fn lost(&mut self, loss: &Loss, _cx: &mut Context<'_>) {
        match &mut self.gap {
            Some((_, end_ns)) => *end_ns = loss.end_ns.max(*end_ns),
            None => self.tell(b'L', &[loss.start_ns, loss.end_ns]),
        }
    }

    fn idle(&mut self, cx: &mut Context<'_>) {
        self.flush();
        let Some(interpreter) = &mut self.interpreter else { return };
        interpreter.keep_pace(cx);
        if interpreter.has_exited()
            && let Err(error) = self.reap(cx)
        {
            cx.fail(error);
        }
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        self.forget_stacks();
        Some(Vec::new())
    }

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        self.close_gap();
        self.tell(b'I', &[]);
        Report::new()
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.close_gap();
        self.tell(b'X', &[]);
        if let Err(error) = self.reap(cx) {
            cx.fail(error);
        }
        Report::new()
    }

    fn describe_state(&mut self, _cx: &mut Context<'_>) -> Option<String> {
        self.tell(b'P', &[]);
        Some(format!("{} bytes wait for the script", self.interpreter.as_ref()?.backlog()))
    }
}
