//! `offcpu` from the kernel's sums.

use perfscope_core::bpf::{Pairs, Reading, Subject, What};
use perfscope_core::{Event, SideBand, Snapshot, Words};

use super::OffCpu;
use crate::in_kernel::{
    Earlier, EarlierWait, Missed, Plan, Sealed, Subjects, Summable, count_events,
};
use crate::sched::stack_totals::{Place, Spent};
use crate::task_model::{State, matches_any};
use crate::{Context, StackId};

#[derive(Debug, Default)]
pub(super) struct Summed {
    pub(super) missed: Missed,
    /// The threads of the target that have done nothing, once the kernel has said.
    pub(super) unseen: Option<usize>,
    subjects: Subjects,
    pub(super) earlier: Earlier<Place>,
}

impl Summed {
    pub(super) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.subjects.stacks().chain(self.earlier.waits().filter_map(|wait| wait.value.stack))
    }
}

impl Summable for OffCpu {}

impl Sealed for OffCpu {
    fn plan(&self) -> Plan {
        let counted =
            State::TIMED.into_iter().filter(|&state| state.is_blocked() && self.counts(state));
        let pairs = Pairs::Sleeps {
            states: counted.map(State::letter).collect(),
            longer_than_ns: self.than_ns,
            kernel_frames: true,
            user_frames: true,
        };
        let mut plan = Plan::new(pairs, None, false);
        plan.summary.by_name = true;
        plan.unless(self.model.watch.wakers, "--wakers")
            .unless(self.sample_period_ns.is_some(), "--wall-clock")
    }
}

impl OffCpu {
    pub(super) fn take_reading(&mut self, snapshot: &Snapshot<'_>, cx: &mut Context<'_>) {
        match Reading::of(snapshot) {
            Some(Reading::Subject(subject)) => {
                let is_wanted = matches_any(&self.names, subject.name());
                let stack = is_wanted.then(|| stack_of(&subject, snapshot, cx)).flatten();
                self.summed.subjects.learn(&subject, stack);
            }
            Some(Reading::Sum(sum)) => {
                count_events(&sum, cx);
                let name = self.summed.subjects.get(sum.subject).name;
                if matches_any(&self.names, &name) && !self.summed.missed.takes(&sum) {
                    let total_ns = sum.total_ns.saturating_sub(sum.told_ns);
                    let spent = Spent { count: sum.count, total_ns, max_ns: sum.max_ns };
                    self.add_spent(sum.subject, sum.what, spent);
                }
            }
            Some(Reading::Open(pair)) => {
                let counted = |end_ns: u64| {
                    let length_ns = end_ns.saturating_sub(pair.start_ns);
                    Some(length_ns).filter(|&length_ns| length_ns > self.than_ns.unwrap_or(0))
                };
                // Its subject has to be kept even if it does not count yet.
                self.summed.subjects.get(pair.subject);
                if let Some(max_ns) = counted(snapshot.time_ns) {
                    let total_ns = max_ns.saturating_sub(counted(cx.span().start).unwrap_or(0));
                    self.add_spent(pair.subject, pair.what, Spent { count: 0, total_ns, max_ns });
                }
            }
            Some(Reading::Unseen(threads)) => {
                let unseen = (threads as usize).saturating_sub(self.summed.earlier.waits().len());
                self.summed.unseen = Some(if cx.target().is_tasks() { unseen } else { 0 });
                self.summed.subjects.end_interval();
            }
            Some(Reading::Stirred(thread, _)) => {
                if let Some(wait) = self.summed.earlier.stirred(thread.tid) {
                    self.add_earlier(&wait, cx);
                }
            }
            _ => {}
        }
    }

    pub(super) fn take_found(&mut self, record: &SideBand<'_>, cx: &mut Context<'_>) {
        let Some(thread) = self.summed.earlier.unseen(record, cx) else { return };
        let (name, state) = (cx.task_name(thread.tid), State::from_letter(thread.state));
        let place = Place { name, state, stack: cx.stack_under_way(&thread), woken_by: None };
        self.summed.earlier.begin(thread.tid, place, cx);
    }

    /// Counts the waits from before the run that are still under way.
    pub(super) fn count_earlier(&mut self, cx: &Context<'_>) {
        let waits: Vec<_> = self.summed.earlier.waits().copied().collect();
        waits.iter().for_each(|wait| self.add_earlier(wait, cx));
    }

    fn add_earlier(&mut self, wait: &EarlierWait<Place>, cx: &Context<'_>) {
        let counted = |length_ns| Some(length_ns).filter(|&ns| ns > self.than_ns.unwrap_or(0));
        let ([told_ns, length_ns], place) = (wait.lengths_ns(cx.span()).map(counted), wait.value);
        if let Some(max_ns) = length_ns
            && self.counts(place.state)
            && matches_any(&self.names, &place.name)
        {
            let total_ns = max_ns - told_ns.unwrap_or(0);
            self.totals.add(place, Spent { count: 0, total_ns, max_ns });
        }
    }

    fn add_spent(&mut self, subject: u64, what: What, spent: Spent) {
        let (known, What::Sleep(letter)) = (self.summed.subjects.get(subject), what) else {
            return;
        };
        let state = State::TIMED.into_iter().find(|state| state.letter().as_bytes() == [letter]);
        if matches_any(&self.names, &known.name) {
            let state = state.unwrap_or(State::Other);
            let place = Place { name: known.name, state, stack: known.stack, woken_by: None };
            self.totals.add(place, spent);
        }
    }
}

/// The stack as a sample of `sched_switch` would have had it.
fn stack_of(
    subject: &Subject<'_>,
    snapshot: &Snapshot<'_>,
    cx: &mut Context<'_>,
) -> Option<StackId> {
    /// `PERF_CONTEXT_KERNEL` and `PERF_CONTEXT_USER`.
    const MARKERS: [[u64; 1]; 2] = [[-128i64 as u64], [-512i64 as u64]];
    /// No more frames than this lie between the tracepoint and the helper that takes the stack.
    const TRACING_FRAMES: usize = 8;
    let parts = [&MARKERS[0], subject.kernel_frames, &MARKERS[1], subject.user_frames];
    let chain: Vec<u8> = parts.into_iter().flatten().flat_map(|word| word.to_ne_bytes()).collect();
    let mut event = Event::new(snapshot.index, snapshot.time_ns, 0, subject.pid, subject.tid, &[]);
    let mixed: Vec<u8> = subject.mixed_stack.iter().flat_map(|word| word.to_ne_bytes()).collect();
    (event.callchain, event.mixed_stack) = (Words::new(&chain), Words::new(&mixed));
    let whole = cx.stack(&event)?;
    let entries = cx.stack_entries(whole);
    let leaves = &entries[..subject.kernel_frames.len().min(TRACING_FRAMES).min(entries.len())];
    let last_of_tracing = leaves.iter().rposition(|&entry| {
        let prefixes = [&b"bpf_"[..], b"__bpf_", b"__traceiter_"];
        let frames = cx.frames_at(entry);
        frames.iter().any(|frame| prefixes.iter().any(|prefix| frame.name.starts_with(prefix)))
    });
    Some(cx.store_stack(&entries[last_of_tracing.map_or(0, |last| last + 1)..]))
}
