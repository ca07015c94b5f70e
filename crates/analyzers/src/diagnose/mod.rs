//! From "it is slow" to the cause: where the wall-clock time went, as ranked findings.
//!
//! ```no_run
//! use perfscope_analyzers::diagnose::Diagnose;
//! use perfscope_analyzers::{Collected, Run};
//! use perfscope_core::Target;
//!
//! let mut output = Collected::default();
//! Run::new(Target::command(["sleep", "0.1"])).live(&mut Diagnose::new(), &mut output)?;
//! let findings = output.table("finding").expect("every report has it");
//! assert_eq!(findings.get(0, "kind").and_then(|kind| kind.as_str()), Some("sleep"));
//! # Ok::<(), perfscope_core::Error>(())
//! ```

mod account;
mod blocked;
mod budget;
mod cause;
mod conclude;
mod culprit;
mod events;
mod findings;
mod intake;
mod pauses;
mod quota;
mod registers;
mod shape;
mod signs;
mod switch_records;
mod trail;
mod twins;
mod waits;

use perfscope_core::{Event, Loss, Result, SideBand, Slot, Target};

use self::conclude::Setting;
use self::intake::Intake;
use self::trail::Trail;
use crate::report::{Report, Timeline};
use crate::requests::BlockDevice;
use crate::{Analyzer, Context, Needs, StackId};

/// Other threads may outlast the main one by this, or by a twentieth of the run, as a process is torn down.
const TEARDOWN_NS: u64 = 50_000_000;

/// Reports the tables `finding`, `thread`, `blocked` and `cause`, with profiles and a timeline.
///
/// If the target began as one thread and ended with it, shares are of that thread's critical path.
/// Otherwise they are of the time in which threads had work, and of the pauses in which none had.
#[derive(Debug, Default)]
pub struct Diagnose {
    intake: Intake,
    target_words: Option<String>,
    disks: Vec<(u32, String)>,
    disks_host: String,
    has_begun: bool,
    /// When the only thread that the target began with exited.
    root_exit_ns: Option<u64>,
}

impl Diagnose {
    /// A diagnosis with whatever events the user may open, or the recording holds.
    pub fn new() -> Self {
        Self::default()
    }

    /// What follows each suggested command to give it the same target, such as `-p 1234`.
    #[must_use]
    pub fn target_words(self, words: impl Into<String>) -> Self {
        Self { target_words: Some(words.into()), ..self }
    }

    /// Calls disks by these names, if the events come from this host. Otherwise they go by number.
    #[must_use]
    pub fn disk_names(self, hostname: impl Into<String>, disks: Vec<BlockDevice>) -> Self {
        let disks = disks.into_iter().map(|device| (device.disk, device.name)).collect();
        Self { disks, disks_host: hostname.into(), ..self }
    }

    /// The start of the run is not known before its first event.
    #[inline]
    fn begin(&mut self, cx: &Context<'_>) {
        if !self.has_begun && cx.span().end > 0 {
            let (account, start_ns) = (&mut self.intake.account, cx.span().start);
            (self.has_begun, account.started_ns, account.sighted_ns) = (true, start_ns, start_ns);
            account.pauses.skip(0, start_ns);
        }
    }

    fn report(&mut self, is_last: bool, cx: &mut Context<'_>) -> Report {
        self.begin(cx);
        let span = cx.span();
        let exit_ns =
            self.root_exit_ns.filter(|_| is_last && span.start <= self.intake.account.started_ns);
        let path = |intake: &mut Intake| -> Option<Trail> {
            let teardown_ns = TEARDOWN_NS.max((span.end - span.start) / 20);
            let account = &mut intake.account;
            exit_ns
                .filter(|exit_ns| account.last_busy_ns.saturating_sub(*exit_ns) <= teardown_ns)?;
            (0..account.tasks.len()).for_each(|place| account.keep_if_root(place));
            account.root_trail.take()
        };
        let is_here = cx.origin().hostname == self.disks_host;
        let setting = Setting {
            target: self.target_words.as_deref().unwrap_or("TARGET"),
            disks: if is_here { &self.disks } else { &[] },
        };
        self.intake.twins.reported();
        conclude::report(&mut self.intake, path, &setting, cx)
    }
}

impl Analyzer for Diagnose {
    fn needs(&self, target: &Target) -> Needs {
        Needs::events(events::requests(target)).with_under_way()
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.intake.bind(slots, cx)?;
        // With only some CPUs watched, or no wakers, a thread's trail is not the whole story.
        let is_whole = self.intake.account.sees_wakers && cx.origin().target_cpus.is_none();
        let account = &mut self.intake.account;
        account.timeline = cx.wants().timeline.then(|| Timeline::new("Threads"));
        let is_own = |tid| cx.target().has_thread(tid) || cx.target().awaited_exec() == Some(tid);
        account.root_tid = match cx.origin().target_tids.as_deref() {
            Some(&[only]) if is_whole && is_own(only) => Some(only),
            _ => None,
        };
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        self.begin(cx);
        self.intake.event(slot, event, cx);
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        self.begin(cx);
        if matches!(*record, SideBand::Exit { tid, .. } if Some(tid) == self.intake.account.root_tid)
        {
            self.root_exit_ns.get_or_insert(time_ns);
        }
        // A recording's clock starts with its first sample, and nothing can be booked before that.
        if self.has_begun {
            self.intake.side_band(time_ns, record, cx);
        }
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        self.begin(cx);
        self.intake.lost(loss, cx);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        Some(self.intake.release_stacks())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        self.report(false, cx)
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.report(true, cx)
    }

    fn describe_state(&mut self, _cx: &mut Context<'_>) -> Option<String> {
        let account = &self.intake.account;
        let pieces: usize = account.tasks.iter().map(|task| task.trail.len()).sum();
        Some(format!("{} causes, {pieces} pieces of history", account.causes.iter().count()))
    }
}
