//! Stacks, unwound as their samples arrive and stored once each.

use std::sync::Arc;

use perfscope_core::attr::{branch, flag, sample};
use perfscope_core::calls::CallFields;
use perfscope_core::{Attr, CatalogEvent, Event, MixedFrame, Privilege, UnderWay, Words};
use perfscope_symbols::{Location, Registers, Symbolizer, Unwound};
use perfscope_tracefs::EventFormat;
use rustc_hash::FxHashMap;

/// The most frames stored, over all distinct stacks.
const MAX_ENTRIES: usize = 16 << 20;
/// With fewer frames stored, it is not worth looking for stacks to free.
const FEW_ENTRIES: usize = 1 << 16;
/// The default of `kernel.perf_event_max_stack`.
const KERNEL_MAX_DEPTH: usize = 127;

/// A stack that a [`Context`](super::Context) has stored. Equal stacks have equal ids, until they are
/// [released](super::Analyzer::release_stacks).
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct StackId(u32);

impl StackId {
    /// Ids are small numbers from 0, so they can index a vector.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One frame of a stored stack.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct StackEntry {
    /// Where it is. For a caller this lies inside the call, one byte before the return address.
    pub location: Location,
    /// Whether it came as a return address.
    pub is_caller: bool,
}

impl std::hash::Hash for StackEntry {
    #[inline]
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.location.hash(state);
    }
}

/// What becomes of addresses that lie in no mapping.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Strays {
    Kept,
    /// See [`StackEntry::for_naming`].
    Merged,
}

impl StackEntry {
    /// The root of a stack whose outer frames are missing.
    pub const CUT: Self = Self { location: Location::unknown(u64::MAX), is_caller: false };

    /// No code lies at addresses with these top bits, so they can number the frames of languages.
    const LANGUAGE: u64 = 0x8000 << 48;

    fn language(number: u32) -> Self {
        Self::new(Location::unknown(Self::LANGUAGE | u64::from(number)), false)
    }

    pub(super) fn language_number(self) -> Option<u32> {
        // A stray return address can be any number.
        (self.location.offset() ^ Self::LANGUAGE).try_into().ok().filter(|_| !self.is_caller)
    }

    /// Code without frame pointers gives endless stray addresses, which all have one name.
    #[inline]
    pub(super) fn for_naming(self) -> Self {
        let is_stray =
            self.location.is_unknown() && self != Self::CUT && self.language_number().is_none();
        if is_stray { Self::new(Location::unknown(0), false) } else { self }
    }

    pub(crate) fn new(location: Location, is_caller: bool) -> Self {
        Self { location: if is_caller { location.caller() } else { location }, is_caller }
    }
}

#[derive(Default)]
pub(super) struct Stacks {
    ids: FxHashMap<Arc<[StackEntry]>, StackId>,
    stored: Vec<Option<Arc<[StackEntry]>>>,
    free: Vec<StackId>,
    entries: usize,
    /// The frames that the last sweep left.
    kept: usize,
    /// Stacks that were reduced to their leaf because the table was full.
    pub(super) overflowed: u64,
    /// Whether the analyzer has ever been given an id.
    pub(super) is_lent: bool,
    pub(super) options: super::StackOptions,
    building: Vec<StackEntry>,
    addresses: Vec<u64>,
    /// The fields of each event that is a return probe, by its place in the catalog.
    returns: FxHashMap<usize, Option<CallFields>>,
}

impl Stacks {
    pub(super) fn get(&self, id: StackId) -> &Arc<[StackEntry]> {
        self.stored[id.index()].as_ref().expect("`release_stacks` lists every stack still in use")
    }

    pub(super) fn len(&self) -> usize {
        self.ids.len()
    }

    /// Whether a sweep would cost little beside the work of storing what came since the last.
    pub(super) fn has_doubled(&self) -> bool {
        self.entries > FEW_ENTRIES.max(2 * self.kept)
    }

    /// Whether a sweep should not wait for the next report.
    pub(super) fn is_filling(&self) -> bool {
        self.entries > MAX_ENTRIES / 4
    }

    pub(super) fn is_full(&self) -> bool {
        self.entries > MAX_ENTRIES
    }

    /// Frees the stacks that are not `held`. With `None` all stay, if the analyzer can have any.
    pub(super) fn sweep(&mut self, held: Option<Vec<StackId>>) {
        if let Some(held) = held.or_else(|| (!self.is_lent).then(Vec::new)) {
            let mut is_held = vec![false; self.stored.len()];
            held.into_iter().for_each(|id| is_held[id.index()] = true);
            self.ids.retain(|_, id| is_held[id.index()]);
            for (id, place) in (0..).zip(&mut self.stored) {
                if let Some(stack) = place.take_if(|_| !is_held[id as usize]) {
                    self.entries -= stack.len();
                    self.free.push(StackId(id));
                }
            }
        }
        self.kept = self.entries;
    }

    /// The stack of the innermost function alone, if that is a language's.
    #[inline]
    pub(super) fn language_leaf(&mut self, event: &Event<'_>) -> Option<StackId> {
        if !self.is_mixed(event) || event.privilege != Privilege::User {
            return None;
        }
        let is_shown = |frame: &MixedFrame| {
            self.options.interpreter || !matches!(frame, MixedFrame::Native { folded: true, .. })
        };
        match event.mixed_stack.iter().map(MixedFrame::from_word).find(is_shown)? {
            MixedFrame::Language(number) => Some(self.intern(&[StackEntry::language(number)])),
            _ => None,
        }
    }

    pub(super) fn take(
        &mut self,
        event: &Event<'_>,
        described: &CatalogEvent,
        symbolizer: &mut Symbolizer,
        strays: Strays,
    ) -> Option<StackId> {
        let (attr, mut stack) = (&described.attr, std::mem::take(&mut self.building));
        stack.clear();
        let (mut level, mut is_caller) = (event.privilege, false);
        let frames = event.frames();
        for word in frames.iter() {
            match Privilege::from_callchain_marker(word) {
                Some(next) => (level, is_caller) = (next, false),
                // A chain of frame pointers ends in a zero.
                None if word == 0 => {}
                None => {
                    stack.push(StackEntry::new(
                        locate(symbolizer, event.pid, level, word),
                        is_caller,
                    ));
                    is_caller = true;
                }
            }
        }
        let limit = if attr.sample_max_stack == 0 {
            KERNEL_MAX_DEPTH
        } else {
            attr.sample_max_stack.into()
        };
        // A doubled leaf has counted towards the kernel's limit.
        let mut is_cut = stack.len() + usize::from(frames.len() < event.callchain.len()) == limit
            || event.callchain.iter().next_back() == Some(Event::USER_FRAMES_MISSING);
        // At a return the frame pointer is the caller's again, so the chain passes over the caller.
        if let Some(caller) =
            described.format.as_ref().and_then(|format| self.return_address(event, format))
            && let Some(leaf) = stack.iter().position(|entry| !entry.location.is_kernel())
        {
            stack.insert(leaf + 1, StackEntry::new(symbolizer.locate(event.pid, caller), true));
        }
        // A peer's stack has no other form.
        if self.is_mixed(event) || described.peer.is_some() {
            stack.retain(|entry| entry.location.is_kernel());
            let place = (event.pid, event.ip);
            is_cut = self.add_mixed_frames(event.mixed_stack, place, symbolizer, &mut stack);
        } else if attr.samples(sample::STACK_USER)
            || attr.branch_sample_type & branch::CALL_STACK != 0
        {
            is_cut |= self.find_user_frames(event, attr, symbolizer) == Unwound::Cut;
            if !self.addresses.is_empty() {
                stack.retain(|entry| entry.location.is_kernel());
            }
            let located =
                self.addresses.iter().map(|&address| symbolizer.locate(event.pid, address));
            stack.extend(
                located.enumerate().map(|(depth, location)| StackEntry::new(location, depth > 0)),
            );
        }
        if attr.sample_max_stack != 0 && stack.len() > limit {
            stack.truncate(limit);
            is_cut = true;
        }
        if is_dated(attr, symbolizer) {
            for entry in &mut stack {
                entry.location = symbolizer.as_of(entry.location, event.time_ns);
            }
        }
        if strays == Strays::Merged {
            stack.iter_mut().for_each(|entry| *entry = entry.for_naming());
        }
        stack.extend(is_cut.then_some(StackEntry::CUT));
        let id = (!stack.is_empty()).then(|| self.intern(&stack));
        self.building = stack;
        id
    }

    /// Where the function is about to return to, if the event is a return probe's.
    fn return_address(&mut self, event: &Event<'_>, format: &EventFormat) -> Option<u64> {
        let of_return = || CallFields::of(format).filter(CallFields::is_return);
        Some(self.returns.entry(event.index).or_insert_with(of_return).as_ref()?.read(event).caller)
    }

    pub(super) fn of_blocked(
        &mut self,
        thread: &UnderWay<'_>,
        is_32_bit: bool,
        symbolizer: &mut Symbolizer,
    ) -> Option<StackId> {
        let names = thread.kernel_frames.split(|&byte| byte == b'\n').filter(|it| !it.is_empty());
        let mut stack: Vec<_> = names
            .map(|name| StackEntry::new(symbolizer.locate_kernel_function(name), false))
            .collect();
        if !thread.mixed_stack.is_empty() && !self.options.native_only {
            let place = (thread.pid, thread.program_counter);
            let is_cut = self.add_mixed_frames(thread.mixed_stack, place, symbolizer, &mut stack);
            stack.extend(is_cut.then_some(StackEntry::CUT));
        } else if thread.program_counter != 0 {
            let registers = [thread.stack_pointer, thread.program_counter];
            let copy = if is_32_bit { &[] } else { thread.user_stack };
            self.addresses.clear();
            let unwound =
                symbolizer.unwind_blocked(thread.pid, registers, copy, &mut self.addresses);
            let located =
                self.addresses.iter().map(|&address| symbolizer.locate(thread.pid, address));
            stack.extend(
                located.enumerate().map(|(depth, place)| StackEntry::new(place, depth > 0)),
            );
            stack.extend((unwound == Unwound::Cut).then_some(StackEntry::CUT));
        }
        (!stack.is_empty()).then(|| self.intern(&stack))
    }

    #[inline]
    pub(super) fn is_mixed(&self, event: &Event<'_>) -> bool {
        !event.mixed_stack.is_empty() && !self.options.native_only
    }

    /// Appends the user frames that the source has put together, and says whether they are cut.
    fn add_mixed_frames(
        &self,
        mixed_stack: Words<'_>,
        (pid, ip): (u32, u64),
        symbolizer: &Symbolizer,
        stack: &mut Vec<StackEntry>,
    ) -> bool {
        let mut is_caller = false;
        for (depth, frame) in mixed_stack.iter().map(MixedFrame::from_word).enumerate() {
            match frame {
                MixedFrame::Native { address, folded } => {
                    // A loop's frame follows the language frames that it runs, even where the sample fell in it.
                    is_caller |= depth > 0 && address != ip;
                    if !folded || self.options.interpreter {
                        stack.push(StackEntry::new(symbolizer.locate(pid, address), is_caller));
                    }
                    is_caller = true;
                }
                MixedFrame::Language(number) => stack.push(StackEntry::language(number)),
                _ => return true,
            }
        }
        false
    }

    /// Fills `addresses` with the user program counter and return addresses, by DWARF or from branch records.
    fn find_user_frames(
        &mut self,
        event: &Event<'_>,
        attr: &Attr,
        symbolizer: &mut Symbolizer,
    ) -> Unwound {
        let details = event.details();
        self.addresses.clear();
        if !attr.samples(sample::STACK_USER) {
            // Each record is a call that has not returned. The newest one's target is the running function.
            self.addresses.extend(if event.privilege == Privilege::User {
                Some(event.ip)
            } else {
                details.branches.get(1)
            });
            self.addresses
                .extend(details.branches.iter().step_by(3).map(|call| call.wrapping_add(1)));
            // The hardware keeps 8, 16 or 32 calls, and forgets the outer ones.
            return if matches!(details.branches.len() / 3, 8 | 16 | 32..) {
                Unwound::Cut
            } else {
                Unwound::Complete
            };
        }
        if details.user_registers.is_empty() {
            return Unwound::Complete;
        }
        let registers = Registers::from_perf(
            symbolizer.arch(),
            attr.sample_regs_user,
            details.user_registers.iter(),
        );
        if details.user_is_32_bit {
            self.addresses.extend(registers.program_counter());
            return Unwound::Cut;
        }
        symbolizer.unwind(event.pid, &registers, details.user_stack, &mut self.addresses)
    }

    pub(super) fn intern(&mut self, stack: &[StackEntry]) -> StackId {
        self.is_lent = true;
        if let Some(&id) = self.ids.get(stack) {
            return id;
        }
        if self.is_full()
            && let Some(leaf) = stack.first().map(|leaf| leaf.for_naming())
        {
            let short = &[leaf, StackEntry::CUT][..stack.len().min(2)];
            if stack != short {
                self.overflowed += u64::from(stack.len() > 1);
                return self.intern(short);
            }
        }
        let id = self.free.pop().unwrap_or_else(|| {
            self.stored.push(None);
            StackId(self.stored.len() as u32 - 1)
        });
        let stack = Arc::<[StackEntry]>::from(stack);
        self.entries += stack.len();
        self.stored[id.index()] = Some(Arc::clone(&stack));
        self.ids.insert(stack, id);
        id
    }
}

/// Whether some generated code has times, and the event is stamped by the same clock.
#[inline]
pub(super) fn is_dated(attr: &Attr, symbolizer: &Symbolizer) -> bool {
    const CLOCK_MONOTONIC: i32 = 1;
    symbolizer.has_jitdump() && attr.has(flag::USE_CLOCKID) && attr.clockid == CLOCK_MONOTONIC
}

#[inline]
pub(super) fn locate(
    symbolizer: &Symbolizer,
    pid: u32,
    level: Privilege,
    address: u64,
) -> Location {
    match level {
        Privilege::User => symbolizer.locate(pid, address),
        Privilege::Kernel => symbolizer.locate_kernel(address),
        Privilege::Unknown if address >> 63 == 1 => symbolizer.locate_kernel(address),
        Privilege::Unknown => symbolizer.locate(pid, address),
        // A guest's addresses mean nothing in the host's files.
        _ => Location::unknown(address),
    }
}
