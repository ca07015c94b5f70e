//! The way to the caller of x86-64 code that has no table, worked out from its pushes and pops.
//!
//! A step by frame pointer would pass over the caller of a function that keeps none.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashSet;

use super::Guidance;
use super::registers::Roles;
use super::rule::{FrameAddress, FrameKind, Rule, Saved};
use crate::elf::Elf;
use crate::{Arch, Function};

/// Samples are waiting.
const MAX_INSTRUCTIONS: usize = 8192;
/// Those that a function must give back, with their DWARF numbers.
const KEPT: [(Register, u8); 6] = [
    (Register::RBX, 3),
    (Register::RBP, 6),
    (Register::R12, 12),
    (Register::R13, 13),
    (Register::R14, 14),
    (Register::R15, 15),
];

/// The stack on one path through the code. Places count from the stack pointer where the path began.
#[derive(Clone, Copy, Default)]
struct Path {
    address: u64,
    top: i64,
    /// Where each of [`KEPT`] was first pushed, and where it was last popped from.
    pushed: [Option<i64>; 6],
    popped: [Option<i64>; 6],
}

#[allow(clippy::large_enum_variant, reason = "there is one at a time, on the stack")]
enum Outcome {
    Reached(Path),
    /// The function keeps a frame pointer.
    Framed,
}

impl Rule {
    /// `address` is that of an instruction if it `is_exact`, and otherwise the last byte of a call.
    /// `None` if the code does not show the way.
    pub(crate) fn derive(
        &mut self,
        elf: &Elf,
        function: Option<Function>,
        address: u64,
        is_exact: bool,
    ) -> Option<Guidance> {
        (elf.arch() == Arch::X86_64).then_some(())?;
        let (next, roles) = (address.checked_add((!is_exact).into())?, Roles::of(Arch::X86_64));
        let bounds = function
            .as_ref()
            .map_or(0..u64::MAX, |it| it.address..it.address.saturating_add(it.size));
        // The way out is the shorter, and needs no symbol. A function that never returns has only the way in.
        let is_return = |instruction: &Instruction| {
            let leaves = instruction.is_ip_rel_memory_operand()
                || instruction.op0_kind() == OpKind::NearBranch64
                    && !bounds.contains(&instruction.near_branch_target())
                    && function.is_some();
            instruction.mnemonic() == Mnemonic::Ret
                || instruction.mnemonic() == Mnemonic::Jmp && leaves
        };
        let entry =
            function.as_ref().filter(|it| !it.raw_name.contains(".cold")).map(|it| it.address);
        let holds = |instruction: &Instruction| {
            (instruction.ip()..instruction.next_ip()).contains(&address)
        };
        let (frame, slots) = match entry.and_then(|entry| follow(elf, entry, &bounds, holds)) {
            Some(Outcome::Framed) => return Some(Guidance::NoRule),
            Some(Outcome::Reached(path)) => (8 - path.top, path.pushed.map(|slot| Some(slot? - 8))),
            None => match follow(elf, next, &bounds, is_return)? {
                Outcome::Framed => return Some(Guidance::NoRule),
                Outcome::Reached(path) => {
                    let frame = path.top + 8;
                    (frame, path.popped.map(|slot| Some(slot.filter(|&slot| slot >= 0)? - frame)))
                }
            },
        };
        (self.kind, self.return_address) = (FrameKind::Derived, roles.return_address);
        self.frame_address = FrameAddress::Register(roles.stack_pointer, frame);
        self.saved.clear();
        self.saved.push((roles.return_address, Saved::AtOffset(-8)));
        let saved = KEPT
            .iter()
            .zip(slots)
            .filter_map(|(&(_, number), slot)| Some((number, Saved::AtOffset(slot?))));
        self.saved.extend(saved);
        (frame >= 8).then_some(Guidance::Rule(()))
    }
}

/// Follows jumps from `start` until an instruction `is_goal`.
fn follow(
    elf: &Elf,
    start: u64,
    bounds: &std::ops::Range<u64>,
    is_goal: impl Fn(&Instruction) -> bool,
) -> Option<Outcome> {
    use Mnemonic as M;
    let (mut paths, mut seen) =
        (vec![(Path { address: start, ..Path::default() }, false)], FxHashSet::default());
    while let Some((mut path, mut is_framed)) =
        paths.pop().filter(|_| seen.len() < MAX_INSTRUCTIONS)
    {
        let is_new = bounds.contains(&path.address) && seen.insert(path.address);
        let Some(code) = elf.bytes_from(path.address).filter(|_| is_new) else { continue };
        let instruction =
            Decoder::try_with_ip(64, &code, path.address, DecoderOptions::NONE).ok()?.decode();
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        if is_goal(&instruction) {
            return Some(if is_framed { Outcome::Framed } else { Outcome::Reached(path) });
        }
        let kept = KEPT.iter().position(|&(register, _)| register == first);
        let amount = instruction.try_immediate(1).ok().map(|amount| i64::from(amount as i32));
        path.address = instruction.next_ip();
        match (instruction.mnemonic(), first, amount) {
            (M::Ret | M::Hlt | M::Int3 | M::Ud2 | M::INVALID, ..) => continue,
            (M::Push | M::Pushfq, ..) => {
                path.top -= 8;
                kept.into_iter().for_each(|kept| _ = path.pushed[kept].get_or_insert(path.top));
            }
            (M::Leave, ..) | (M::Pop, Register::RBP, _) if is_framed => {
                (path.top, is_framed) = (0, false)
            }
            (M::Pop | M::Popfq, ..) => {
                kept.into_iter().for_each(|kept| path.popped[kept] = Some(path.top));
                path.top += 8;
            }
            (M::Add, Register::RSP, Some(amount)) => path.top += amount,
            (M::Sub, Register::RSP, Some(amount)) => path.top -= amount,
            (M::Lea, Register::RSP, _) if is_from_stack_pointer(&instruction) => {
                path.top += i64::from(instruction.memory_displacement32() as i32);
            }
            (M::Mov, Register::RBP, _)
                if second == Register::RSP
                    && path.pushed[1] == Some(path.top)
                    && path.top == -8 =>
            {
                is_framed = true;
            }
            (M::Cmp | M::Test, ..) => {}
            (M::Leave, ..) => return Some(Outcome::Framed),
            (_, Register::RSP, _) if is_framed => {}
            (_, Register::RSP, _)
                if second == Register::RBP || instruction.memory_base() == Register::RBP =>
            {
                return Some(Outcome::Framed);
            }
            (_, Register::RSP, _) => continue,
            // It may never return, so any other way to what follows is the surer.
            (M::Call, ..) => {
                paths.insert(0, (path, is_framed));
                continue;
            }
            (mnemonic, ..) => {
                if instruction.op0_kind() == OpKind::NearBranch64 {
                    paths.push((
                        Path { address: instruction.near_branch_target(), ..path },
                        is_framed,
                    ));
                }
                if mnemonic == M::Jmp {
                    continue;
                }
            }
        }
        paths.push((path, is_framed));
    }
    None
}

fn is_from_stack_pointer(instruction: &Instruction) -> bool {
    instruction.memory_base() == Register::RSP && instruction.memory_index() == Register::None
}
