//! The places that allocate and free, and their names in a report.

use std::hash::BuildHasher;

use perfscope_core::{Event, Slot};
use perfscope_symbols::Location;
use perfscope_tracefs::IntField;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::report::{Cell, Column};
use crate::{Context, StackEntry, StackId};

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
struct Site {
    slot: usize,
    stack: StackId,
    /// The kernel's own word on who called the allocator, or 0.
    call_site: u64,
    /// Where an allocator that is about to return will return to.
    caller: Option<Location>,
}

/// What is known of where a change was made.
#[derive(Clone, Copy)]
pub(super) enum Origin<'a> {
    Event(&'a Slot, &'a Event<'a>),
    /// The site with this number.
    Known(u32),
    /// Only the process, and an address in the allocator.
    Function(u32, u64),
    /// Only the process, and the address that the allocator returns to.
    Caller(u32, u64),
}

/// A site as a report shows it. Sites that differ only within their functions are one.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct SiteName {
    caller: Vec<u8>,
    event: String,
    functions: Vec<Vec<u8>>,
}

#[derive(Debug, Default)]
pub(super) struct Sites {
    /// The label of each slot, its field `call_site`, and its field with a return address.
    slots: Vec<(String, Option<IntField>, Option<IntField>)>,
    numbers: FxHashMap<Site, u32>,
    sites: Vec<Site>,
    /// Numbers to give out again.
    free: Vec<u32>,
}

impl Sites {
    pub(super) fn bind(&mut self, slot: &Slot, label: &str, caller: Option<IntField>) {
        let call_site = slot.format.as_ref().and_then(|format| format.int_field("call_site").ok());
        self.slots.push((label.into(), call_site, caller));
    }

    /// The number of a site.
    #[inline]
    pub(super) fn of(&mut self, origin: Origin<'_>, cx: &mut Context<'_>) -> u32 {
        let stack = match origin {
            Origin::Event(slot, event) => return self.of_event(slot, event, cx),
            Origin::Known(number) => return number,
            Origin::Function(pid, address) => {
                let entry = StackEntry::new(cx.symbolizer().locate(pid, address), false);
                cx.store_stack(&[entry])
            }
            Origin::Caller(pid, address) => {
                let entry = StackEntry::new(cx.symbolizer().locate(pid, address), true);
                cx.store_stack(&[entry, StackEntry::CUT])
            }
        };
        self.number(Site { slot: 0, stack, call_site: 0, caller: None }, cx)
    }

    #[inline]
    fn of_event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) -> u32 {
        /// aarch64 signs a return address in the bits above these.
        const ADDRESS_BITS: u64 = (1 << 48) - 1;
        let caller =
            self.slots[slot.number].2.map(|at| at.read(event.payload) as u64 & ADDRESS_BITS);
        let site = Site {
            caller: caller.map(|address| cx.symbolizer().locate(event.pid, address)),
            slot: slot.number,
            stack: cx.slot_stack(slot, event).unwrap_or_else(|| cx.leaf(event)),
            call_site: self.slots[slot.number].1.map_or(0, |at| at.read(event.payload) as u64),
        };
        self.number(site, cx)
    }

    #[inline]
    fn number(&mut self, site: Site, cx: &mut Context<'_>) -> u32 {
        *self.numbers.entry(site).or_insert_with(|| {
            let stack =
                site.caller.map_or(site.stack, |caller| from_caller(site.stack, caller, cx));
            let number = self.free.pop().unwrap_or(self.sites.len() as u32);
            match self.sites.get_mut(number as usize) {
                Some(old) => *old = Site { stack, ..site },
                None => self.sites.push(Site { stack, ..site }),
            }
            number
        })
    }

    /// Forgets all sites but these, and gives the stacks that are still needed.
    pub(super) fn keep_only(&mut self, used: impl Iterator<Item = u32>) -> Vec<StackId> {
        let mut is_used = vec![false; self.sites.len()];
        used.for_each(|number| is_used[number as usize] = true);
        let unused = self.numbers.extract_if(|_, number| !is_used[*number as usize]);
        self.free.extend(unused.map(|(_, number)| number));
        let kept = self.numbers.iter();
        kept.flat_map(|(site, &number)| [site.stack, self.sites[number as usize].stack]).collect()
    }

    pub(super) fn stack(&self, site: u32) -> StackId {
        self.sites[site as usize].stack
    }

    pub(super) fn name(&self, site: u32, cx: &mut Context<'_>) -> SiteName {
        let Site { slot, stack, call_site, .. } = self.sites[site as usize];
        let functions: Vec<Vec<u8>> =
            cx.frames(stack).into_iter().map(|frame| frame.name[..].to_vec()).collect();
        let told = (call_site != 0).then(|| {
            let symbolizer = cx.symbolizer();
            // It is a return address, which may lie past the end of the function that made the call.
            let found = symbolizer.resolve(symbolizer.locate_kernel(call_site - 1));
            found.iter().find_map(|frame| Some(frame.name()?.as_bytes().to_vec()))
        });
        let caller = told.flatten().or_else(|| functions.first().cloned()).unwrap_or_default();
        SiteName { caller, event: self.slots[slot].0.clone(), functions }
    }
}

/// A stack that was taken at a return instruction, as it is after that. By frame pointers, it lacks the caller.
fn from_caller(stack: StackId, caller: Location, cx: &mut Context<'_>) -> StackId {
    let (caller, entries) = (StackEntry::new(caller, true), cx.stack_entries(stack));
    let outer = entries.get(1..).unwrap_or_default();
    let outer = outer.strip_prefix(&[caller]).unwrap_or(outer);
    cx.store_stack(&[&[caller], outer].concat())
}

impl SiteName {
    /// `site` tells apart the metrics of stacks with one caller, and is the same in every run.
    pub(super) fn columns() -> [Column; 4] {
        [
            Column::key("event"),
            Column::key("caller"),
            Column::key("site").hidden_in_text(),
            Column::detail("stack"),
        ]
    }

    pub(super) fn cells(&self) -> [Cell<'_>; 4] {
        [
            (&self.event).into(),
            (&self.caller).into(),
            format!("{:016x}", FxBuildHasher.hash_one(self)).into(),
            Cell::stack(&self.functions),
        ]
    }
}
