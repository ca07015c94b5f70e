//! Walking a copy of a stack by call frame information, and by frame pointers where there is none.

mod call_frames;
#[cfg(feature = "disassemble")]
mod derive;
mod go;
mod plain;
mod registers;
mod rule;

use rustc_hash::FxHashMap;

pub(crate) use self::call_frames::CallFrames;
pub use self::plain::FrameRule;
pub use self::registers::Registers;
use self::registers::Roles;
pub(crate) use self::rule::Rule;
use self::rule::{FrameKind, Stack};
use crate::process::address_space::{AddressSpace, Region};
use crate::{Arch, Binary, Location};

/// A 64 KiB copy, the most that the kernel makes, holds no more frames than this.
const MAX_FRAMES: usize = 8192;
const MAX_CACHED_LOCATIONS: usize = 400_000;
/// Pointer authentication signs a return address in the bits above these.
const AARCH64_ADDRESS_BITS: u64 = (1 << 48) - 1;

/// Whether a stack was followed to its thread's first function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unwound {
    /// It was.
    Complete,
    /// Outer frames are missing: the copy of the stack was too short, or some code had neither
    /// call frame information nor a frame pointer.
    Cut,
}

/// One frame of an unwound stack, with the registers that a walk by other rules needs to go on from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NativeFrame {
    /// The program counter in the first frame, and a return address in the others.
    pub address: u64,
    /// The stack pointer there: the lowest address of this frame's part of the stack.
    pub stack_pointer: Option<u64>,
    /// The frame pointer register there, whatever it is used for.
    pub frame_pointer: Option<u64>,
}

impl NativeFrame {
    /// A frame of which only the address is known.
    pub fn at(address: u64) -> Self {
        Self { address, stack_pointer: None, frame_pointer: None }
    }
}

/// What a module can say about one of its addresses.
#[derive(Clone, Copy)]
pub(crate) enum Guidance<R = ()> {
    Rule(R),
    /// The code has no table.
    NoRule,
    /// We do not have the code.
    NoFile,
}

/// The code of a process.
pub(crate) trait Guide {
    /// Fills `rule` for an instruction, or unless `is_exact` for the last byte of a call.
    fn rule(&mut self, location: Location, is_exact: bool, rule: &mut Rule) -> Guidance;

    /// The call that would return to `location`, if that is in a file.
    fn call_before(&mut self, location: Location) -> Option<Call>;
}

/// A call instruction of x86-64.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    Direct,
    ThroughPointer,
}

impl Call {
    /// The one whose bytes end at `location`, a place in `binary`.
    pub(crate) fn before(binary: &Binary, location: Location) -> Option<Self> {
        match binary.bytes().get(..usize::try_from(location.offset).ok()?)? {
            // `ff /2`, at each length that its operand can have.
            [.., 0xff, 0x10..=0x13 | 0x16 | 0x17 | 0xd0..=0xd7]
            | [.., 0xff, 0x14 | 0x50..=0x53 | 0x55..=0x57, _]
            | [.., 0xff, 0x54, _, _]
            | [.., 0xff, 0x15 | 0x90..=0x93 | 0x95..=0x97, _, _, _, _]
            | [.., 0xff, 0x14 | 0x94, _, _, _, _, _] => Some(Self::ThroughPointer),
            [.., 0xe8, _, _, _, _] => Some(Self::Direct),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(crate) struct Unwinder {
    by_location: FxHashMap<Location, Guidance<u32>>,
    /// Even a large program has only some hundreds of different rules.
    rules: Vec<Rule>,
    rule_numbers: FxHashMap<Rule, u32>,
    scratch: Rule,
    /// The lowest address that the last stack's outermost frame can have.
    pub(crate) last_floor: u64,
    /// While it is set, it gets the stack and frame pointers of each caller.
    pub(crate) trail: Option<Vec<[Option<u64>; 2]>>,
}

impl Unwinder {
    pub(crate) fn forget(&mut self) {
        self.by_location.clear();
        self.rules.clear();
        self.rule_numbers.clear();
    }

    pub(crate) fn forget_generated(&mut self) {
        self.by_location.retain(|location, _| location.module.jit_index().is_none());
    }

    #[inline]
    fn guidance(
        &mut self,
        location: Location,
        find: &mut impl FnMut(Location, &mut Rule) -> Guidance,
    ) -> Guidance<u32> {
        if let Some(&known) = self.by_location.get(&location) {
            return known;
        }
        if self.by_location.len() >= MAX_CACHED_LOCATIONS {
            self.forget();
        }
        let found = match find(location, &mut self.scratch) {
            Guidance::Rule(()) => {
                Guidance::Rule(self.rule_numbers.get(&self.scratch).copied().unwrap_or_else(|| {
                    let number = self.rules.len() as u32;
                    self.rules.push(self.scratch.clone());
                    self.rule_numbers.insert(self.scratch.clone(), number);
                    number
                }))
            }
            Guidance::NoRule => Guidance::NoRule,
            Guidance::NoFile => Guidance::NoFile,
        };
        self.by_location.insert(location, found);
        found
    }

    pub(crate) fn unwind(
        &mut self,
        space: &AddressSpace,
        sampled: &Registers,
        stack: &[u8],
        out: &mut Vec<u64>,
        guide: &mut impl Guide,
    ) -> Option<Unwound> {
        let (arch, roles) = (sampled.arch, Roles::of(sampled.arch));
        let mut address = sampled.program_counter()?;
        out.push(address);
        let stack = Stack { start: sampled.stack_pointer()?, bytes: stack };
        let (mut registers, mut floor) = (sampled.clone(), stack.start);
        // Whether `address` is where the code stopped, and not a return address.
        let (mut is_exact, mut came_by_frame_pointer) = (true, false);
        let mut region: Option<&Region> = None;
        for depth in 0..MAX_FRAMES {
            self.last_floor = floor;
            let inside = address.wrapping_sub(u64::from(!is_exact));
            region = region
                .filter(|region| (region.start..region.end).contains(&inside))
                .or_else(|| space.region(inside));
            let mut find =
                |location: Location, rule: &mut Rule| guide.rule(location, is_exact, rule);
            let mut guidance = region
                .map_or(Guidance::NoFile, |region| self.guidance(region.locate(inside), &mut find));
            if let Guidance::Rule(number) = guidance
                && let rule @ Rule { kind: FrameKind::Derived, .. } = &self.rules[number as usize]
            {
                let mut caller = registers.clone();
                let next = rule
                    .apply(&registers, &mut caller, roles, &stack)
                    .and(caller.program_counter());
                if next.and_then(|next| space.region(next)).is_none() {
                    guidance = Guidance::NoRule;
                }
            }
            let is_generated = region.is_some_and(|region| region.module.jit_index().is_some());
            let (mut is_signal, mut is_bare) = (false, false);
            if let Guidance::Rule(number) = guidance {
                let rule = &self.rules[number as usize];
                if rule.kind == FrameKind::Outermost {
                    return Some(Unwound::Complete);
                }
                (rule.kind != FrameKind::Switch).then_some(())?;
                is_signal = rule.kind == FrameKind::Signal;
                if (is_signal || rule.kind == FrameKind::Resumed) && !is_exact {
                    // Nothing called the trampoline: the handler returns to its first byte.
                    *out.last_mut()? = address.wrapping_add(1);
                }
                let callee = registers.clone();
                rule.apply(&callee, &mut registers, roles, &stack)?;
            } else if is_generated
                && !came_by_frame_pointer
                && let Some(slot) = bare_return(space, &registers, &stack, is_exact, guide)
            {
                registers.set(roles.program_counter, stack.read(slot));
                registers.set(roles.stack_pointer, slot.checked_add(8));
                is_bare = true;
            } else if registers.get(roles.frame_pointer)? == 0 {
                // Zero ends a chain of frame pointers, but other code may keep anything there.
                let is_chain =
                    came_by_frame_pointer || (depth > 0 && matches!(guidance, Guidance::NoRule));
                return is_chain.then_some(Unwound::Complete);
            } else {
                floor = follow_frame_pointer(&mut registers, roles, &stack, floor)?;
            }
            came_by_frame_pointer = !is_bare && !matches!(guidance, Guidance::Rule(_));
            let next = registers.program_counter()?
                & if arch == Arch::Aarch64 { AARCH64_ADDRESS_BITS } else { u64::MAX };
            if next == 0 && !came_by_frame_pointer && !is_signal {
                return Some(Unwound::Complete);
            }
            if let Some(top) = registers.stack_pointer().filter(|_| !came_by_frame_pointer) {
                // Only a function that has called nothing can have an empty frame.
                (top > floor || (top == floor && is_exact) || is_signal).then_some(())?;
                floor = top;
            }
            if came_by_frame_pointer {
                space.region(next)?;
            }
            (address, is_exact) = (next, is_signal);
            out.push(address.wrapping_add(u64::from(is_signal)));
            if let Some(trail) = &mut self.trail {
                trail.push([registers.stack_pointer(), registers.frame_pointer()]);
            }
        }
        None
    }
}

/// Where generated code that has made no frame has its return address: on top of the stack, or under the one word
/// that aligns it for a call. Files reach such code through a pointer, or by a function that ends in a jump through one.
fn bare_return(
    space: &AddressSpace,
    registers: &Registers,
    stack: &Stack,
    is_exact: bool,
    guide: &mut impl Guide,
) -> Option<u64> {
    let top = registers.stack_pointer().filter(|_| registers.arch == Arch::X86_64)?;
    let record = registers.get(Roles::of(Arch::X86_64).frame_pointer).filter(|&it| it >= top);
    let chained = record.and_then(|record| space.region(stack.read(record.checked_add(8)?)?));
    // In a frame these words may be left over from earlier calls, so a chain that holds is hardly doubted.
    let slots = if chained.is_some() { u64::from(is_exact) } else { 2 };
    (0..slots).map(|slot| top.wrapping_add(8 * slot)).find(|&slot| {
        let caller = stack.read(slot).and_then(|address| space.locate(address));
        let call = caller.and_then(|caller| guide.call_before(caller));
        call.is_some_and(|call| call == Call::ThroughPointer || chained.is_none())
    })
}

/// Returns the address above the frame record, below which no later frame can be.
fn follow_frame_pointer(
    registers: &mut Registers,
    roles: Roles,
    stack: &Stack,
    floor: u64,
) -> Option<u64> {
    let record =
        registers.get(roles.frame_pointer).filter(|&record| record >= floor && record % 8 == 0)?;
    let above = record.checked_add(16)?;
    registers.set(roles.frame_pointer, stack.read(record));
    registers.set(roles.program_counter, stack.read(record + 8));
    // On aarch64 the record may be anywhere in its frame.
    registers.set(roles.stack_pointer, Some(above).filter(|_| registers.arch == Arch::X86_64));
    Some(above)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_of_rules_starts_again_at_its_cap() {
        let (mut unwinder, mut searches) = (Unwinder::default(), 0);
        let addresses = (0..400_000).chain([0, 400_000, 0]);
        for address in addresses {
            unwinder.guidance(Location::unknown(address), &mut |_, _| {
                searches += 1;
                Guidance::NoRule
            });
        }
        assert_eq!((searches, unwinder.by_location.len()), (400_002, 2));
    }
}
