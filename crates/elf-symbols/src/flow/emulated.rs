//! Places for breakpoints that cost one trap, in x86-64 code.
//!
//! After a breakpoint the kernel runs the displaced instruction by itself and traps again, which costs several times
//! more than the breakpoint did. It emulates a push and a direct jump instead. So an entry is better seen at the
//! function's first of those, and a return at the last.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use rustc_hash::{FxHashMap, FxHashSet};

use super::step::{Isa, Kind};
use super::walk::Walk;
use super::x86;
use crate::Binary;

/// The most instructions that are passed over, on the way from an entry and from a return.
const MAX_FORWARDS: usize = 16;
const MAX_BACKWARDS: usize = 128;
/// More of these traps on one path would cost what they save.
const MAX_ON_A_PATH: usize = 3;
/// DWARF's numbers.
const RESULT: u16 = 0;
const FRAME_POINTER: u16 = 6;
const STACK_POINTER: u16 = 7;

/// A jump after which a function only returns, with a result that it has already.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct LastJump {
    /// Its address.
    pub address: u64,
    /// The condition on which it leads to the return, as the low four bits of a jump's opcode give it.
    pub condition: Option<u8>,
    /// The DWARF number of the register that holds the result.
    pub result: u16,
    /// Whether a walk by frame pointers finds the same callers here as at the return.
    pub keeps_frame_chain: bool,
    /// The stack pointer at the return: the stack or frame pointer here, by its DWARF number, plus an offset.
    pub stack_pointer: (u16, u32),
}

impl Binary {
    /// An instruction that the kernel emulates, and that runs once each time that the one at `entry` does, with the
    /// same stack. It also gives the registers that by then hold what `registers` did, all by their DWARF numbers. It
    /// needs the `disassemble` feature.
    pub fn emulated_entry(&mut self, entry: u64, registers: &[u16]) -> Option<(u64, Vec<u16>)> {
        let mut walk = Walk::entered_at(self, entry).ok().filter(is_plain)?;
        // The register whose first value each one has.
        let mut origins: [Option<u16>; 16] = std::array::from_fn(|number| Some(number as u16));
        let mut address = entry;
        for _ in 0..MAX_FORWARDS {
            let instruction = decode(&walk, address)?;
            if is_emulated(&instruction) {
                walk.check(address).ok()?;
                let holder = |&wanted: &u16| origins.iter().position(|it| *it == Some(wanted));
                let holders = registers.iter().map(|wanted| Some(holder(wanted)? as u16));
                return Some((address, holders.collect::<Option<_>>()?));
            }
            let register = written(&instruction)?;
            let moves_stack = instruction.mnemonic() == Mnemonic::Pop
                || matches!(register, Some(FRAME_POINTER | STACK_POINTER));
            address = instruction.next_ip();
            if moves_stack || walk.targets.contains(&address) {
                return None;
            }
            if let Some(register) = register {
                let source = copied(&instruction).and_then(|source| origins[usize::from(source)]);
                origins[usize::from(register)] = source;
            }
        }
        None
    }

    /// Each return of the code that [`endings_after_jump`](Self::endings_after_jump) reads at `start`, with the jumps
    /// of which exactly one leads to it each time. A return that has no such jumps is left out. It needs the
    /// `disassemble` feature.
    pub fn last_jumps(&mut self, start: u64) -> Vec<(u64, Vec<LastJump>)> {
        let Some(mut walk) = Walk::jumped_to(self, start).ok().filter(is_plain) else {
            return Vec::new();
        };
        let mut sources = FxHashMap::<u64, Vec<u64>>::default();
        for step in walk.steps.values() {
            if let Kind::Jump(target) | Kind::Branch(target) = step.kind {
                sources.entry(target).or_default().push(step.address);
            }
        }
        let has_tables = walk.steps.values().any(|step| step.kind == Kind::Indirect);
        let returns = walk.steps.values().filter(|step| step.kind == Kind::Return);
        let returns: Vec<_> = returns.map(|step| step.address).collect();
        let mut search = Search { walk: &mut walk, start, sources, has_tables };
        returns.into_iter().filter_map(|at| Some((at, search.before(at)?))).collect()
    }
}

struct Search<'a, 'b> {
    walk: &'a mut Walk<'b>,
    start: u64,
    /// The jumps that lead to each address.
    sources: FxHashMap<u64, Vec<u64>>,
    /// Whether some jump leads to addresses that are not among those.
    has_tables: bool,
}

impl Search<'_, '_> {
    /// Goes back through the straight code before a return, and takes every jump that leads into it.
    fn before(&mut self, end: u64) -> Option<Vec<LastJump>> {
        let (mut address, mut result, mut jumps) = (end, RESULT, Vec::new());
        let mut is_restored = true;
        for _ in 0..MAX_BACKWARDS {
            let sources = self.sources.get(&address).cloned().unwrap_or_default();
            let is_target = self.walk.targets.contains(&address);
            if address == self.start || is_target && (self.has_tables || sources.is_empty()) {
                return None;
            }
            for source in sources {
                jumps.push(self.last_jump(source, true, result, is_restored)?);
            }
            let earlier = self.walk.steps.range(..address).next_back().map(|(_, step)| *step);
            match earlier.filter(|step| step.end() == address).map(|it| (it.address, it.kind)) {
                Some((source, Kind::Branch(_))) => {
                    jumps.push(self.last_jump(source, false, result, is_restored)?)
                }
                Some((earlier, Kind::Next | Kind::Padding)) => {
                    let instruction = decode(self.walk, earlier)?;
                    let register = written(&instruction)?;
                    is_restored &= register != Some(FRAME_POINTER);
                    if register == Some(result) {
                        result = copied(&instruction)?;
                    }
                    address = earlier;
                    continue;
                }
                Some((_, Kind::Call(_))) => return None,
                _ => {}
            }
            let are_few = jumps.iter().all(|jump| self.is_passed_once(jump, &jumps));
            return Some(jumps).filter(|jumps| are_few && !jumps.is_empty());
        }
        None
    }

    /// `is_restored` says that the frame pointer is the caller's.
    fn last_jump(
        &mut self,
        address: u64,
        is_taken: bool,
        result: u16,
        is_restored: bool,
    ) -> Option<LastJump> {
        let instruction = decode(self.walk, address).filter(is_emulated)?;
        self.walk.check(address).ok()?;
        let (base, offset) = self.walk.binary.frame_address(address)?;
        [FRAME_POINTER, STACK_POINTER].contains(&base).then_some(())?;
        let condition = condition(&instruction).map(|code| code ^ u8::from(!is_taken));
        let stack_pointer = (base, u32::try_from(offset.checked_sub(8)?).ok()?);
        let keeps_frame_chain = is_restored || stack_pointer == (FRAME_POINTER, 8);
        Some(LastJump { address, condition, result, keeps_frame_chain, stack_pointer })
    }

    /// Whether a jump is in no loop, and few of `all` can follow it. A path through a call is slow anyway, and
    /// the call may never come back.
    fn is_passed_once(&self, jump: &LastJump, all: &[LastJump]) -> bool {
        let (mut pending, mut reached) = (vec![jump.address], FxHashSet::default());
        while let Some(address) = pending.pop() {
            let Some(step) = self.walk.steps.get(&address) else { continue };
            let next = match step.kind {
                Kind::Next | Kind::Padding => [Some(step.end()), None],
                Kind::Branch(target) => [Some(step.end()), Some(target)],
                Kind::Jump(target) => [Some(target), None],
                _ => [None; 2],
            };
            pending.extend(next.into_iter().flatten().filter(|&next| reached.insert(next)));
        }
        let later = all.iter().filter(|other| reached.contains(&other.address)).count();
        let uses = all.iter().filter(|other| other.address == jump.address).count();
        !reached.contains(&jump.address) && later < MAX_ON_A_PATH && uses == 1
    }
}

fn is_plain(walk: &Walk<'_>) -> bool {
    walk.isa == Isa::X86(64) && !walk.is_in_doubt && walk.trouble.is_none()
}

fn decode(walk: &Walk<'_>, address: u64) -> Option<Instruction> {
    let part = walk.part(address).filter(|_| walk.steps.contains_key(&address))?;
    x86::decode(64, part.code.get((address - part.start) as usize..)?, address)
}

/// A call is emulated too, but not on a shadow stack.
fn is_emulated(instruction: &Instruction) -> bool {
    match instruction.mnemonic() {
        Mnemonic::Push => {
            (Register::RAX..=Register::R15).contains(&instruction.op0_register())
                && instruction.len() <= 2
        }
        Mnemonic::Jmp => instruction.op0_kind() == OpKind::NearBranch64,
        _ => condition(instruction).is_some(),
    }
}

fn condition(instruction: &Instruction) -> Option<u8> {
    use Mnemonic as M;
    let codes = [
        [M::Jo, M::Jno, M::Jb, M::Jae, M::Je, M::Jne, M::Jbe, M::Ja],
        [M::Js, M::Jns, M::Jp, M::Jnp, M::Jl, M::Jge, M::Jle, M::Jg],
    ];
    codes.as_flattened().iter().position(|it| *it == instruction.mnemonic()).map(|code| code as u8)
}

/// The general register that an instruction sets, if any, but for the stack pointer of a pop. `None` for an instruction
/// that may do more.
fn written(instruction: &Instruction) -> Option<Option<u16>> {
    use Mnemonic as M;
    match instruction.mnemonic() {
        M::Nop | M::Endbr64 | M::Cmp | M::Test | M::Prefetcht0 | M::Prefetchnta => Some(None),
        M::Leave => Some(Some(FRAME_POINTER)),
        M::Mov
        | M::Movzx
        | M::Movsx
        | M::Movsxd
        | M::Lea
        | M::Pop
        | M::Add
        | M::Sub
        | M::And
        | M::Or
        | M::Xor
        | M::Shl
        | M::Shr
        | M::Sar
        | M::Inc
        | M::Dec
        | M::Neg
        | M::Not
        | M::Cmove
        | M::Cmovne
        | M::Cmova
        | M::Cmovae
        | M::Cmovb
        | M::Cmovbe
        | M::Sete
        | M::Setne
        | M::Movd
        | M::Movq
        | M::Movups
        | M::Movaps
        | M::Movdqa
        | M::Movdqu
        | M::Pxor
        | M::Xorps => Some(dwarf_number(instruction.op0_register())),
        _ => None,
    }
}

/// The register that an instruction copies whole into another.
fn copied(instruction: &Instruction) -> Option<u16> {
    let source = instruction.op1_register();
    let is_copy = instruction.mnemonic() == Mnemonic::Mov
        && (Register::RAX..=Register::R15).contains(&source);
    dwarf_number(source).filter(|&number| is_copy && number != STACK_POINTER)
}

/// Of the general register that this one is all or part of.
fn dwarf_number(register: Register) -> Option<u16> {
    // The bytes are listed as AL to BL, AH to BH and the other twelve. Each wider size has its sixteen in order.
    let encoded = match (register as usize).checked_sub(Register::AL as usize)? {
        low @ 0..4 => low,
        byte @ 4..20 => byte - 4,
        wider @ 20..68 => (wider - 20) % 16,
        _ => return None,
    };
    Some([0, 2, 1, 3, 7, 6, 4, 5].get(encoded).copied().unwrap_or(encoded as u16))
}
