//! The way from one frame to its caller's.

use gimli::{
    EndianSlice, Evaluation, EvaluationResult, EvaluationStorage, LittleEndian, Piece, Value,
};

use super::registers::{Registers, Roles};
use crate::Arch;
use crate::elf::Elf;

/// A sample's copy of the top of the stack.
pub(super) struct Stack<'a> {
    pub(super) start: u64,
    pub(super) bytes: &'a [u8],
}

impl Stack<'_> {
    #[inline]
    pub(super) fn read(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(self.start)?).ok()?;
        self.bytes.get(offset..)?.first_chunk().map(|word| u64::from_le_bytes(*word))
    }
}

/// How to find the canonical frame address: the stack pointer just before the call.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum FrameAddress {
    Register(u8, i64),
    Expression(Vec<u8>),
}

/// Where the caller's value of a register is. Offsets are from the canonical frame address.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Saved {
    Nowhere,
    AtOffset(i64),
    IsOffset(i64),
    InRegister(u8),
    AtExpression(Vec<u8>),
    IsExpression(Vec<u8>),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum FrameKind {
    Call,
    /// The kernel pushed it, and it returns to an interrupted instruction.
    Signal,
    /// The first of its thread.
    Outermost,
    /// Nothing called it: its callee returns to its first byte.
    Resumed,
    /// Its caller is on another stack.
    Switch,
    /// A call, by a rule that no file's table vouches for. It holds only if it leads to code.
    Derived,
}

/// A row of a call frame table. Registers that it does not name keep their values.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Rule {
    pub(super) kind: FrameKind,
    pub(super) frame_address: FrameAddress,
    pub(super) saved: Vec<(u8, Saved)>,
    pub(super) return_address: u8,
}

impl Default for Rule {
    fn default() -> Self {
        Self {
            kind: FrameKind::Outermost,
            frame_address: FrameAddress::Register(0, 0),
            saved: Vec::new(),
            return_address: 0,
        }
    }
}

impl Rule {
    /// Makes `caller`, a copy of `callee`, into the caller's registers. `None` if the stack's copy ends too soon.
    #[inline]
    pub(super) fn apply(
        &self,
        callee: &Registers,
        caller: &mut Registers,
        roles: Roles,
        stack: &Stack,
    ) -> Option<()> {
        let frame = match &self.frame_address {
            FrameAddress::Register(register, offset) => match callee.get(*register) {
                Some(base) => base.wrapping_add_signed(*offset),
                None => self
                    .frame_address_from_record(callee, roles)
                    .filter(|_| *register == roles.stack_pointer)?,
            },
            FrameAddress::Expression(code) => evaluate(code, None, callee, stack)?,
        };
        caller.set(roles.stack_pointer, Some(frame));
        for (register, saved) in &self.saved {
            // An epilogue pops registers without telling the table, so a slot below the stack
            // pointer means that the register has its old value back.
            let read = |address: u64| {
                if address < stack.start && *register != self.return_address {
                    callee.get(*register)
                } else {
                    stack.read(address)
                }
            };
            let value = match saved {
                Saved::AtOffset(offset) => read(frame.wrapping_add_signed(*offset)),
                Saved::Nowhere => None,
                Saved::IsOffset(offset) => Some(frame.wrapping_add_signed(*offset)),
                Saved::InRegister(other) => callee.get(*other),
                Saved::AtExpression(code) => {
                    evaluate(code, Some(frame), callee, stack).and_then(read)
                }
                Saved::IsExpression(code) => evaluate(code, Some(frame), callee, stack),
            };
            caller.set(*register, value);
        }
        caller.set(roles.program_counter, Some(caller.get(self.return_address)?));
        Some(())
    }

    /// A step by frame pointer on aarch64 loses the stack pointer. But the frame pointer points
    /// at its own saved value, and the table says how far that is from the frame address.
    fn frame_address_from_record(&self, callee: &Registers, roles: Roles) -> Option<u64> {
        match self.saved.iter().find(|(register, _)| *register == roles.frame_pointer)? {
            (_, Saved::AtOffset(offset)) => {
                Some(callee.get(roles.frame_pointer)?.wrapping_sub(*offset as u64))
            }
            _ => None,
        }
    }

    /// For code whose stack is as its call left it.
    pub(crate) fn set_frameless(&mut self, arch: Arch) {
        let roles = Roles::of(arch);
        self.saved.clear();
        self.frame_address = FrameAddress::Register(roles.stack_pointer, 0);
        if arch == Arch::X86_64 {
            self.frame_address = FrameAddress::Register(roles.stack_pointer, 8);
            self.saved.push((roles.return_address, Saved::AtOffset(-8)));
        }
        (self.kind, self.return_address) = (FrameKind::Call, roles.return_address);
    }

    /// Knows the code that often comes without a table: signal trampolines, PLT stubs, `_start`, and a
    /// return instruction, where probes are.
    pub(crate) fn recognize(&mut self, elf: &Elf, address: u64) -> bool {
        const ENTRY_CODE_BYTES: u64 = 0x50;
        let (arch, roles) = (elf.arch(), Roles::of(elf.arch()));
        let sigreturn: &[u8] = match arch {
            Arch::X86_64 => &[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05],
            Arch::Aarch64 => &[0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4],
            Arch::Other => return false,
        };
        let starts_sigreturn =
            |start: u64| elf.bytes_from(start).is_some_and(|code| code.starts_with(sigreturn));
        let in_section = |name: &&str| {
            elf.section(name).is_some_and(|section| section.addresses().contains(&address))
        };
        let ret: &[u8] = if arch == Arch::X86_64 { &[0xc3] } else { &[0xc0, 0x03, 0x5f, 0xd6] };
        let is_return = || elf.bytes_from(address).is_some_and(|code| code.starts_with(ret));
        self.saved.clear();
        self.frame_address = FrameAddress::Register(roles.stack_pointer, 0);
        // Callers are looked up a byte early, and a sample may be at the system call itself.
        if [address.wrapping_add(1), address, address.wrapping_sub(4), address.wrapping_sub(7)]
            .into_iter()
            .any(starts_sigreturn)
        {
            // The offsets are those of the registers in the kernel's `struct rt_sigframe`.
            if arch == Arch::X86_64 {
                let order = [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16];
                self.saved.extend(
                    order
                        .into_iter()
                        .zip(0..)
                        .map(|(register, slot)| (register, Saved::AtOffset(40 + 8 * slot))),
                );
            } else {
                self.saved
                    .extend((0..=32).map(|register| {
                        (register, Saved::AtOffset(312 + 8 * i64::from(register)))
                    }));
            }
            (self.kind, self.return_address) = (FrameKind::Signal, roles.program_counter);
        } else if crate::elf::plt::SECTIONS.iter().any(in_section) || is_return() {
            self.set_frameless(arch);
        } else if elf.entry != 0 && address.wrapping_sub(elf.entry) < ENTRY_CODE_BYTES {
            self.kind = FrameKind::Outermost;
        } else {
            return false;
        }
        true
    }
}

type Code<'a> = EndianSlice<'a, LittleEndian>;

/// Keeps the evaluator off the heap.
struct OnStack;

impl<'a> EvaluationStorage<Code<'a>> for OnStack {
    type Stack = [Value; 16];
    type ExpressionStack = [(Code<'a>, Code<'a>); 0];
    type Result = [Piece<Code<'a>>; 1];
}

fn evaluate(code: &[u8], frame: Option<u64>, registers: &Registers, stack: &Stack) -> Option<u64> {
    let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
    let mut evaluation =
        Evaluation::<_, OnStack>::new_in(EndianSlice::new(code, LittleEndian), encoding);
    evaluation.set_max_iterations(256);
    if let Some(frame) = frame {
        evaluation.set_initial_value(frame);
    }
    let mut state = evaluation.evaluate().ok()?;
    loop {
        state = match state {
            EvaluationResult::Complete => return evaluation.value_result()?.to_u64(u64::MAX).ok(),
            EvaluationResult::RequiresRegister { register, .. } => evaluation
                .resume_with_register(Value::Generic(
                    registers.get(u8::try_from(register.0).ok()?)?,
                ))
                .ok()?,
            EvaluationResult::RequiresMemory { address, size: size @ 1..=8, .. } => evaluation
                .resume_with_memory(Value::Generic(
                    stack.read(address)? & u64::MAX >> (64 - 8 * size),
                ))
                .ok()?,
            _ => return None,
        };
    }
}
