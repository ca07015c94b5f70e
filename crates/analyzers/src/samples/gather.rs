//! `report`: gathers the samples of every event that a source has.

use perfscope_core::attr::{branch, sample};
use perfscope_core::{
    Event, EventKind, EventRequest, Notice, Privilege, Result, Slot, StackRequest, Target,
};
use rustc_hash::FxHashMap;

use super::set::{MAX_TIMED, Origin, Row, Timed};
use super::{Filter, Samples, SortKey, View, Weigh, Weight};
use crate::report::{Frame, Report};
use crate::{Analyzer, Context, Needs, StackEntry, StackId, TaskName};

/// Ranks the samples of a recording, each event apart.
#[derive(Debug)]
pub struct SampleReport {
    filter: Filter,
    view: View,
    by_cpu: bool,
    reports: bool,
    /// By slot; `None` for an event that is not wanted.
    tallies: Vec<Option<Tally>>,
    gathered: Vec<Samples>,
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
struct Key {
    stack: StackId,
    /// Where the sample was taken, if the stack may not begin there.
    leaf: Option<StackId>,
    task: TaskName,
    origin: Origin,
}

#[derive(Debug, Default)]
struct Tally {
    event: String,
    numbers: FxHashMap<Key, u32>,
    rows: Vec<(Key, Weight)>,
    timed: Vec<Timed>,
    first_period: Option<u64>,
    periods_vary: bool,
}

impl SampleReport {
    /// Reports on the samples that pass `filter`.
    pub fn new(filter: Filter, view: View) -> Self {
        let by_cpu = view.sort.contains(&SortKey::Cpu);
        Self { filter, view, by_cpu, reports: true, tallies: Vec::new(), gathered: Vec::new() }
    }

    /// Only gathers, for [`into_samples`](Self::into_samples).
    #[must_use]
    pub(super) fn silent(self) -> Self {
        Self { reports: false, ..self }
    }

    /// The samples of each event, as of the last report.
    pub fn into_samples(self) -> Vec<Samples> {
        self.gathered
    }
}

/// Whatever a recording holds.
pub(super) fn all_recorded(stack: Option<StackRequest>) -> Needs {
    let mut needs = Needs::events([EventRequest::new(EventKind::Recorded).with_stack(stack)]);
    needs.mappings = true;
    needs
}

/// Checks that the filter can be applied, and says for each slot whether it is wanted.
pub(super) fn choose_slots(filter: &Filter, slots: &[Slot]) -> Result<Vec<bool>> {
    filter.check_events(&slots.iter().map(|slot| slot.name.as_str()).collect::<Vec<_>>())?;
    let choose = |slot: &Slot| match filter.wants_event(&slot.name) {
        true => filter.check_slot(slot).map(|()| true),
        false => Ok(false),
    };
    slots.iter().map(choose).collect()
}

impl Analyzer for SampleReport {
    fn needs(&self, _target: &Target) -> Needs {
        all_recorded(Some(StackRequest::default()))
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        for Slot { name, attr, .. } in slots {
            if attr.samples(sample::BRANCH_STACK)
                && attr.branch_sample_type & branch::CALL_STACK == 0
            {
                cx.notice(Notice::new(
                    "not_decoded",
                    format!("{name} is ranked by where it was sampled, not by its branches"),
                ));
            }
        }
        let tally = |(slot, wanted): (&Slot, bool)| {
            wanted.then(|| Tally { event: slot.name.clone(), ..Tally::default() })
        };
        self.tallies = slots.iter().zip(choose_slots(&self.filter, slots)?).map(tally).collect();
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let Some(tally) = &mut self.tallies[slot.number] else { return };
        if !self.filter.spans(event.cpu, event.time_ns) {
            return;
        }
        let (stack, leaf) = match cx.stack_for_naming(slot, event) {
            // A sample in an interpreter's loop belongs to the function that the loop runs.
            Some(stack)
                if starts_at_sample(event)
                    || event.privilege == Privilege::User && cx.is_mixed(event) =>
            {
                (stack, None)
            }
            Some(stack) => (stack, Some(cx.leaf(event))),
            None => (cx.leaf(event), None),
        };
        let cpu = if self.by_cpu { event.cpu } else { Event::UNKNOWN };
        let origin = Origin { pid: event.pid, tid: event.tid, cpu };
        let key = Key { stack, leaf, task: cx.task_name(event.tid), origin };
        let row = *tally.numbers.entry(key).or_insert_with(|| {
            tally.rows.push((key, Weight::default()));
            tally.rows.len() as u32 - 1
        });
        tally.rows[row as usize].1 += Weight { samples: 1, period: event.period };
        tally.periods_vary |= *tally.first_period.get_or_insert(event.period) != event.period;
        if cx.wants().sample_times && tally.timed.len() < MAX_TIMED {
            tally.timed.push(Timed { row, time_ns: event.time_ns, period: event.period });
        }
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        self.gathered.clear();
        for tally in self.tallies.iter_mut().flatten() {
            let fresh = Tally { event: tally.event.clone(), ..Tally::default() };
            let mut samples = std::mem::replace(tally, fresh).name(cx);
            samples.hide(&self.filter);
            self.gathered.push(samples);
        }
        if self.reports { self.view.report(&self.gathered) } else { Report::new() }
    }
}

/// A precise sample's stack is taken a little later, and one without kernel frames starts in the program.
#[inline]
fn starts_at_sample(event: &Event<'_>) -> bool {
    let is_address = |&word: &u64| Privilege::from_callchain_marker(word).is_none();
    event.ip == 0 || event.callchain.iter().find(is_address) == Some(event.ip)
}

impl Tally {
    fn name(self, cx: &mut Context<'_>) -> Samples {
        let weigh = if self.periods_vary { Weigh::Period } else { Weigh::Samples };
        let mut samples = Samples::new(&self.event, weigh);
        let stacks: Vec<_> =
            self.rows.iter().map(|(key, _)| (None, key.whole_stack(cx), 0)).collect();
        let stacks = cx.add_stacks(&mut samples.names, stacks);
        let mut tasks = FxHashMap::default();
        for ((key, weight), stack) in self.rows.into_iter().zip(stacks) {
            // A task that no record names goes by its number, as in perf.
            let unnamed = key.task.is_empty().then_some(key.origin.tid);
            let task = *tasks.entry((key.task, unnamed)).or_insert_with(|| {
                samples.names.frame(match unnamed {
                    Some(tid) => Frame::task(format!(":{}", tid as i32)),
                    None => Frame::task(&*key.task),
                })
            });
            samples.rows.push(Row { stack, task: Some(task), origin: key.origin, weight });
        }
        samples.timed = self.timed;
        samples
    }
}

impl Key {
    fn whole_stack(&self, cx: &mut Context<'_>) -> StackId {
        let Some(leaf) = self.leaf else { return self.stack };
        let (leaf, stack) = (cx.stack_entries(leaf)[0], cx.stack_entries(self.stack));
        if stack[0] == leaf {
            return self.stack;
        }
        let mut function =
            |entry: StackEntry| cx.frames_at(entry).pop().map(|f| (f.name, f.module));
        let same_function = function(leaf) == function(stack[0]);
        cx.store_stack(&[&[leaf], &stack[usize::from(same_function)..]].concat())
    }
}
