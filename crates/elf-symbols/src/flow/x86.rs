//! The instructions of x86 that change the flow, and those that the kernel's uprobes cannot step over.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashSet;

use super::Destination;
use super::step::{Computed, Kind, MISHANDLED, REFUSED, Step, Table};

/// More instructions than a compiler puts between a switch's comparison and its jump.
const LONGEST_SWITCH: usize = 16;

pub(super) fn decode(bits: u32, code: &[u8], address: u64) -> Option<Instruction> {
    let mut decoder = Decoder::try_with_ip(bits, code, address, DecoderOptions::NONE).ok()?;
    Some(decoder.decode()).filter(|instruction| !instruction.is_invalid())
}

pub(super) fn step(bits: u32, code: &[u8], address: u64) -> Option<Step> {
    use Mnemonic as M;
    let instruction = decode(bits, code, address)?;
    let is_direct = instruction.op_count() > 0
        && matches!(
            instruction.op0_kind(),
            OpKind::NearBranch16 | OpKind::NearBranch32 | OpKind::NearBranch64
        );
    let target = is_direct.then(|| instruction.near_branch_target());
    let kind = match (instruction.mnemonic(), target) {
        (M::Ret, _) => Kind::Return,
        // This is how 32-bit code learns its own address.
        (M::Call, Some(target)) if target == instruction.next_ip() => Kind::Next,
        (M::Call | M::Syscall | M::Sysenter | M::Int, _) => Kind::Call(target),
        (M::Jmp, _) => target.map_or(Kind::Indirect, Kind::Jump),
        (_, Some(target)) => Kind::Branch(target),
        (M::Hlt | M::Int3 | M::Ud0 | M::Ud1 | M::Ud2 | M::Retf | M::Iretd | M::Iretq, _) => {
            Kind::Stop
        }
        (M::Nop, _) => Kind::Padding,
        _ => Kind::Next,
    };
    let encoding = Encoding::of(bits, &code[..instruction.len()]);
    let keeps_registers = match instruction.mnemonic() {
        M::Nop => true,
        M::Xadd | M::Cmpxchg | M::Cmpxchg8b | M::Cmpxchg16b | M::Xchg => false,
        M::Vpcmpestri | M::Vpcmpestri64 | M::Vpcmpistri => false,
        _ => {
            (encoding.is_vector || instruction.has_lock_prefix())
                && number(instruction.op0_register()).is_none()
        }
    };
    Some(Step {
        address,
        len: instruction.len() as u8,
        kind,
        reference: fixed_address(&instruction),
        hazard: encoding.hazard(&instruction),
        keeps_registers,
    })
}

/// An instruction as the kernel's uprobes see it.
struct Encoding<'a> {
    prefixes: &'a [u8],
    /// The byte after the prefixes. The kernel takes that of a VEX or EVEX instruction for a plain one.
    opcode: u8,
    is_vector: bool,
}

impl<'a> Encoding<'a> {
    fn of(bits: u32, bytes: &'a [u8]) -> Self {
        let is_prefix = |byte: &&u8| {
            matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3)
                || bits == 64 && matches!(byte, 0x40..=0x4f)
        };
        let (prefixes, rest) = bytes.split_at(bytes.iter().take_while(is_prefix).count());
        let skipped = match *rest {
            [_, second, ..] if bits == 32 && second < 0xc0 => 0,
            [0xc5, ..] => 2,
            [0xc4, ..] => 3,
            [0x62, ..] => 4,
            _ => 0,
        };
        Self { prefixes, opcode: rest.get(skipped).copied().unwrap_or(0), is_vector: skipped > 0 }
    }

    fn hazard(&self, instruction: &Instruction) -> Option<&'static str> {
        use Mnemonic as M;
        let has = |prefixes: &[u8]| self.prefixes.iter().any(|byte| prefixes.contains(byte));
        let mnemonic = instruction.mnemonic();
        let is_branch = instruction.near_branch_target() != 0;
        let is_refused = has(&[0x26, 0x2e, 0x36, 0x3e, 0xf0])
            || is_branch && has(&[0x66])
            || mnemonic == M::Mov && instruction.op0_register() == Register::SS
            || matches!(self.opcode, 0x07 | 0x17 | 0x1f | 0x6c..=0x6f | 0xcc..=0xcf | 0xe4..=0xe7)
            || matches!(self.opcode, 0xec..=0xef | 0xf1 | 0xf4 | 0xfa | 0xfb);
        let is_mishandled = match self.opcode {
            // It would be run as a jump, a call, a return or a `nop`, or else be refused.
            0x70..=0x7f
            | 0x90
            | 0x9a
            | 0x9d
            | 0xc2
            | 0xc3
            | 0xca
            | 0xcb
            | 0xe8..=0xeb
            | 0xff
            | 0x06
            | 0x0e
            | 0x0f
            | 0x16
            | 0x1e
            | 0x27
            | 0x2f
            | 0x37
            | 0x3f
            | 0x60..=0x62
            | 0x82
            | 0xd4..=0xd6
                if self.is_vector =>
            {
                true
            }
            // `xchg %rax, %r8` would be skipped as a `nop`.
            0x90 => mnemonic == M::Xchg,
            // Each round of a repeated string instruction would hit the breakpoint.
            0xa4..=0xa7 | 0xaa..=0xaf => has(&[0xf2, 0xf3]),
            // The trap flag of the single step would be saved, inherited, or end a transaction.
            _ => matches!(
                mnemonic,
                M::Pushf | M::Pushfd | M::Pushfq | M::Syscall | M::Sysenter | M::Xbegin | M::Xend
            ),
        };
        is_refused.then_some(REFUSED).or(is_mishandled.then_some(MISHANDLED))
    }
}

fn has_memory(instruction: &Instruction) -> bool {
    instruction.op_kinds().any(|kind| kind == OpKind::Memory)
}

/// The address of a memory operand that has no base but the instruction pointer.
fn fixed_address(instruction: &Instruction) -> Option<u64> {
    let is_fixed = matches!(instruction.memory_base(), Register::RIP | Register::None)
        && !matches!(instruction.segment_prefix(), Register::FS | Register::GS);
    (has_memory(instruction) && is_fixed).then(|| instruction.memory_displacement64())
}

/// A general register's number in the encoding, at 32 or 64 bits.
fn number(register: Register) -> Option<usize> {
    let from =
        |first: Register| (register as usize).checked_sub(first as usize).filter(|&n| n < 16);
    from(Register::EAX).or_else(|| from(Register::RAX))
}

fn dwarf_number(bits: u32, register: Register) -> Option<u16> {
    let number = number(register)?;
    let renumbered = [0, 2, 1, 3, 7, 6, 4, 5].get(number).filter(|_| bits == 64);
    Some(renumbered.copied().unwrap_or(number as u16))
}

fn writes(instruction: &Instruction, register: Register) -> bool {
    use Mnemonic as M;
    let written = number(instruction.op0_register());
    written.is_some()
        && written == number(register)
        && !matches!(instruction.mnemonic(), M::Cmp | M::Test | M::Push | M::Bt)
}

/// The known instructions of a function, in order of address.
pub(super) struct Listing {
    pub(super) bits: u32,
    pub(super) instructions: Vec<Instruction>,
    /// Those that are jumped to.
    pub(super) targets: FxHashSet<u64>,
    /// What the tables of 32-bit position-independent code count from.
    pub(super) global_offset_table: Option<u64>,
}

impl Listing {
    pub(super) fn computed(&self, address: u64) -> Option<Computed> {
        use Mnemonic as M;
        let index = self.instructions.binary_search_by_key(&address, Instruction::ip).ok()?;
        let jump = &self.instructions[index];
        let pairs = self.instructions[..=index].windows(2).rev().take(LONGEST_SWITCH);
        let falls_into = |pair: &&[Instruction]| {
            pair[0].next_ip() == pair[1].ip() && !matches!(pair[0].mnemonic(), M::Jmp | M::Ret)
        };
        let before: Vec<_> = pairs.take_while(falls_into).map(|pair| &pair[0]).collect();
        let count = before.windows(2).find(|pair| pair[0].mnemonic() == M::Ja).and_then(|pair| {
            let limit = pair[1].try_immediate(1).ok().filter(|_| pair[1].mnemonic() == M::Cmp)?;
            limit.checked_add(1)
        });
        let table = |address, base| Table { address, base, count };
        let in_register = jump.op0_register();
        let source = match in_register {
            Register::None => Some(jump),
            _ => before.iter().copied().find(|earlier| writes(earlier, in_register)),
        };
        let frees_stack = |earlier: &&Instruction| {
            matches!(earlier.mnemonic(), M::Pop | M::Leave)
                || earlier.mnemonic() == M::Add && writes(earlier, Register::RSP)
        };
        let mut computed = Computed {
            tables: Vec::new(),
            slot: None,
            is_sum: false,
            follows_epilogue: before.iter().take(2).any(frees_stack),
            to: self.destination(jump),
        };
        let Some(source) = source else { return Some(computed) };
        let is_indexed = source.memory_index() != Register::None;
        let displacement = source.memory_displacement64();
        match source.mnemonic() {
            M::Jmp | M::Mov if has_memory(source) && !is_indexed => {
                let since = before.iter().take_while(|later| later.ip() > source.ip());
                let mut since = since.map(|later| later.ip()).chain([address]);
                // On another path, the register may have had another source.
                let is_only_path =
                    source.ip() == address || !since.any(|at| self.targets.contains(&at));
                computed.slot = fixed_address(source).filter(|_| is_only_path);
            }
            M::Jmp | M::Mov if has_memory(source) => {
                let bases = match source.memory_base() {
                    Register::None => vec![0],
                    base => self.values_of(&[base, source.memory_index()], &before),
                };
                let starts = bases.into_iter().map(|base| base.wrapping_add(displacement));
                computed.tables.extend(starts.map(|start| table(start, None)));
            }
            M::Add | M::Lea if is_indexed || source.op1_kind() == OpKind::Register => {
                computed.is_sum = true;
                if let (32, Some(base)) = (self.bits, self.global_offset_table) {
                    let load = before.iter().find(|load| load.memory_index() != Register::None);
                    let start =
                        load.map(|load| (base as u32).wrapping_add(load.memory_displacement32()));
                    computed.tables.extend(start.map(|start| table(start.into(), Some(base))));
                }
                let terms = [
                    in_register,
                    source.op1_register(),
                    source.memory_base(),
                    source.memory_index(),
                ];
                let starts = self.values_of(&terms, &before).into_iter();
                computed.tables.extend(starts.map(|start| table(start, Some(start))));
            }
            _ => {}
        }
        Some(computed)
    }

    /// Every address that the function names, as a table of either form.
    pub(super) fn possible_tables(&self) -> Vec<Table> {
        let named = |instruction: &Instruction| {
            fixed_address(instruction).or_else(|| instruction.try_immediate(1).ok())
        };
        let forms =
            |address| [None, Some(address)].map(|base| Table { address, base, count: None });
        self.instructions.iter().filter_map(named).flat_map(forms).collect()
    }

    /// The addresses that one of `registers` may hold. A loop loads its table's address once, outside.
    fn values_of(&self, registers: &[Register], before: &[&Instruction]) -> Vec<u64> {
        let loaded = |instruction: &Instruction| {
            let is_address = instruction.mnemonic() == Mnemonic::Lea
                && instruction.memory_base() == Register::RIP
                && registers.iter().any(|&register| writes(instruction, register));
            is_address.then(|| instruction.memory_displacement64())
        };
        match before.iter().copied().find_map(loaded) {
            Some(nearest) => vec![nearest],
            None => self.instructions.iter().filter_map(loaded).collect(),
        }
    }

    fn destination(&self, jump: &Instruction) -> Destination {
        let is_plain =
            jump.memory_index() == Register::None && jump.segment_prefix() == Register::None;
        let offset = i64::from(jump.memory_displacement32() as i32);
        let in_memory = || {
            let base = dwarf_number(self.bits, jump.memory_base()).filter(|_| is_plain)?;
            Some(Destination::Memory(base, offset))
        };
        let in_register = dwarf_number(self.bits, jump.op0_register()).map(Destination::Register);
        in_register.or_else(in_memory).unwrap_or(Destination::Unknown)
    }
}
