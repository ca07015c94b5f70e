//! The ledger's entries for what the eBPF engine tells.

use perfscope_core::{Event, Slot};
use rustc_hash::{FxHashMap, FxHashSet};

use super::allocator::Change;
use super::ledger::{Amount, Entry, Ledger};
use super::sites::{Origin, Sites};
use crate::probes::{Step, Told};
use crate::{Context, TaskName};

/// One hit tells of its site, of a `realloc`'s old block and of the new.
const MAX_AWAITING: usize = 3;
/// Far more than a machine has threads, and than the kernel is taught.
const MAX_REMEMBERED: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Telling {
    /// Those whose sample is the next event.
    awaiting: Vec<Told>,
    /// The address space, the site and the task name of each key.
    pub(super) learnt: FxHashMap<u64, (u64, u32, TaskName)>,
    /// The process and old address of each `realloc` in progress.
    resizing: FxHashSet<(u32, u64)>,
    /// The calls whose blocks could not be seen.
    pub(super) unseen: u64,
    /// The blocks whose samples were lost.
    pub(super) stackless: u64,
}

impl Ledger {
    pub(super) fn take_told(
        &mut self,
        told: Told,
        cx: &mut Context<'_>,
        each: &mut impl FnMut(Entry<'_>, &mut Sites, &mut Context<'_>),
    ) {
        if !told.awaits_sample {
            return self.enter_told(&told, None, cx, each);
        }
        let awaiting = &mut self.telling.awaiting;
        // A sample that is not the target's never comes.
        awaiting.retain(|earlier| earlier.tid == told.tid);
        awaiting.extend((awaiting.len() < MAX_AWAITING).then_some(told));
    }

    pub(super) fn take_sample(
        &mut self,
        slot: &Slot,
        event: &Event<'_>,
        cx: &mut Context<'_>,
        each: &mut impl FnMut(Entry<'_>, &mut Sites, &mut Context<'_>),
    ) {
        let mut awaiting = std::mem::take(&mut self.telling.awaiting);
        let mut site = None;
        for told in awaiting.drain(..).filter(|told| told.tid == event.tid) {
            let site = *site.get_or_insert_with(|| self.sites.of(Origin::Event(slot, event), cx));
            self.enter_told(&told, Some(site), cx, each);
        }
        self.telling.awaiting = awaiting;
    }

    /// `sampled` is the site of its sample.
    fn enter_told(
        &mut self,
        told: &Told,
        sampled: Option<u32>,
        cx: &mut Context<'_>,
        each: &mut impl FnMut(Entry<'_>, &mut Sites, &mut Context<'_>),
    ) {
        let &Told { pid, tid, time_ns, address, size, count, at, .. } = told;
        let (process, telling) = (Some(pid), &mut self.telling);
        let learnt = telling.learnt.get(&at).map(|&(_, site, name)| (site, name));
        let origin = match (sampled.or(learnt.map(|it| it.0)), told.step) {
            (Some(site), _) => Origin::Known(site),
            (None, Step::Allocated | Step::Resized) => Origin::Caller(pid, at),
            (None, _) => Origin::Function(pid, at),
        };
        let free = Change::Free { process, address };
        let is_of_target = told.has_site() || cx.target().has_thread(tid);
        let changes = match told.step {
            Step::Allocated if is_of_target => {
                telling.stackless += u64::from(matches!(origin, Origin::Caller(..)));
                let name = learnt.map_or_else(|| cx.task_name(tid), |it| it.1);
                let taken = u32::try_from(count).unwrap_or(u32::MAX);
                let block = Change::Allocate { process, address, size, time_ns, name, taken };
                [telling.resizing.remove(&(pid, address)).then_some(free), Some(block)]
            }
            Step::Freed => {
                telling.resizing.remove(&(pid, address));
                [Some(free), None]
            }
            Step::Resized => [telling.resizing.remove(&(pid, address)).then_some(free), None],
            Step::Discarded => [Some(Change::Discard { process, time_ns }), None],
            Step::Paired => {
                let known = telling.learnt.get(&address).map(|&(_, site, name)| (site, name));
                let unknown = || (self.sites.of(Origin::Caller(pid, 0), cx), TaskName::default());
                let (site, name) = known.unwrap_or_else(unknown);
                let amount = Amount { bytes: size, objects: count, samples: count };
                self.flows[..2].iter_mut().for_each(|flow| flow.add(amount));
                each(Entry::Allocated { name, site, amount }, &mut self.sites, cx);
                return each(Entry::Freed(origin, amount), &mut self.sites, cx);
            }
            Step::Resizing if telling.resizing.len() < MAX_REMEMBERED => {
                telling.resizing.insert((pid, address));
                return;
            }
            Step::Unresized => {
                telling.resizing.remove(&(pid, address));
                return;
            }
            Step::Learnt if telling.learnt.len() < MAX_REMEMBERED => {
                return telling
                    .learnt
                    .extend(sampled.map(|it| (at, (address, it, cx.task_name(tid)))));
            }
            Step::Forgotten => return telling.learnt.retain(|_, learnt| learnt.0 != address),
            Step::Unseen => {
                telling.unseen = telling.unseen.saturating_add(count);
                return;
            }
            Step::Sampling => return self.note_sampling(u32::try_from(count).unwrap_or(u32::MAX)),
            Step::Allocated | Step::Resizing | Step::Learnt => return,
        };
        changes.into_iter().flatten().for_each(|change| self.enter(change, origin, cx, each));
    }
}
