//! `trace` with no events: every system call, one line each.

use perfscope_core::system_calls::Step;
use perfscope_core::{Event, Loss, Result, SideBand, Slot, Target};

use crate::report::Report;
use crate::system_calls::{Call, CallList, CallPrinter, CallReader, Length, Outcome};
use crate::{Analyzer, Context, Gives, Needs, StackId};

/// Prints each system call as it ends, with its arguments decoded, its result and its time.
///
/// A live run reads paths and names descriptors with eBPF, which needs the feature `bpf`. Without it they are unknown.
///
/// ```no_run
/// use perfscope_analyzers::render::{Format, Renderer};
/// use perfscope_analyzers::{CallTrace, Run};
/// use perfscope_core::Target;
///
/// let mut calls = CallTrace::new().calls("%file".parse()?).only_failed(true);
/// let mut output = Renderer::new(std::io::stdout(), Format::Text);
/// Run::new(Target::command(["ls", "/nowhere"])).live(&mut calls, &mut output)?;
/// # Ok::<(), perfscope_core::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct CallTrace {
    reader: CallReader,
    lines: Lines,
}

#[derive(Debug, Default)]
struct Lines {
    printer: CallPrinter,
    left: Option<u64>,
    marks_slow: bool,
}

impl Lines {
    fn print(&mut self, call: &Call<'_>, cx: &mut Context<'_>) {
        // On a whole machine, nearly every thread is waiting in some call.
        let is_found = call.outcome == Outcome::UnderWay;
        if self.left == Some(0) || is_found && !cx.target().is_tasks() {
            return;
        }
        self.printer.print(call, cx);
        if let (true, Length::Exact(length_ns) | Length::AtLeast(length_ns)) =
            (self.marks_slow, call.length)
        {
            cx.mark_slow(call.start_ns..call.start_ns.saturating_add(length_ns));
        }
        self.left = self.left.map(|left| left - u64::from(!is_found));
        if self.left == Some(0) {
            cx.stop();
        }
    }
}

impl CallTrace {
    /// The most that [`data_bytes`](Self::data_bytes) takes.
    pub const MAX_DATA_BYTES: u16 = Step::MAX_BYTES;

    /// Every call.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only these calls.
    #[must_use]
    pub fn calls(mut self, list: CallList) -> Self {
        self.reader.list = list;
        self
    }

    /// Only calls that take longer.
    #[must_use]
    pub fn slower_than_ns(mut self, than_ns: impl Into<Option<u64>>) -> Self {
        self.reader.tests.than_ns = than_ns.into();
        self.lines.marks_slow = self.reader.tests.than_ns.is_some();
        self
    }

    /// Only calls that fail, or that a signal breaks off.
    #[must_use]
    pub fn only_failed(mut self, only_failed: bool) -> Self {
        self.reader.tests.only_failed = only_failed;
        self
    }

    /// Prints the stack that made each call.
    #[must_use]
    pub fn stacks(mut self, wanted: bool) -> Self {
        self.reader.takes_stacks = wanted;
        self
    }

    /// Shows so much of what is read and written. By default none of it leaves the program.
    #[must_use]
    pub fn data_bytes(mut self, bytes: u16) -> Self {
        self.reader.data_bytes = bytes;
        self
    }

    /// Ends the run after so many calls.
    #[must_use]
    pub fn max_calls(mut self, calls: impl Into<Option<u64>>) -> Self {
        self.lines.left = calls.into().filter(|&calls| calls > 0);
        self
    }
}

impl Analyzer for CallTrace {
    fn gives(&self) -> Gives {
        Gives::TABLES.events(true)
    }

    fn marks_slow(&self) -> bool {
        self.lines.marks_slow
    }

    fn needs(&self, target: &Target) -> Needs {
        let mut needs = Needs::default();
        self.reader.ask(target, &mut needs);
        // Calls are made by C libraries, which keep no frame pointers.
        (needs.prefers_dwarf, needs.copies_in_bursts) = (true, true);
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.reader.bind(slots, cx)
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        self.reader.event(slot, event, cx, &mut |call, cx| self.lines.print(call, cx));
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        self.reader.side_band(time_ns, record, cx, &mut |call, cx| self.lines.print(call, cx));
    }

    fn lost(&mut self, loss: &Loss, _cx: &mut Context<'_>) {
        self.reader.lost(loss);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        Some(self.reader.stacks().collect())
    }

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        Report::new()
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.reader.finish(cx, &mut |call, cx| self.lines.print(call, cx));
        Report::new()
    }
}
