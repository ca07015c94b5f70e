//! A thread's registers, under their DWARF numbers.

use std::borrow::Borrow;

use crate::Arch;

/// x0 to x30, sp and pc on aarch64; x86-64 needs fewer.
pub(super) const COUNT: usize = 33;

/// The registers that have a part in a call.
#[derive(Clone, Copy)]
pub(super) struct Roles {
    pub(super) frame_pointer: u8,
    pub(super) stack_pointer: u8,
    pub(super) return_address: u8,
    pub(super) program_counter: u8,
}

impl Roles {
    pub(super) fn of(arch: Arch) -> Self {
        match arch {
            Arch::Aarch64 => Self {
                frame_pointer: 29,
                stack_pointer: 31,
                return_address: 30,
                program_counter: 32,
            },
            _ => {
                Self { frame_pointer: 6, stack_pointer: 7, return_address: 16, program_counter: 16 }
            }
        }
    }
}

/// The user registers of a sample.
#[derive(Clone, Debug)]
pub struct Registers {
    pub(super) arch: Arch,
    values: [u64; COUNT],
    known: u64,
}

impl Registers {
    /// The `sample_regs_user` mask to ask the kernel for. It has every general register, as
    /// hand-written code may find its frame through any of them.
    pub const fn perf_mask(arch: Arch) -> u64 {
        match arch {
            Arch::X86_64 => 0x00ff_01ff,
            Arch::Aarch64 => (1 << COUNT) - 1,
            Arch::Other => 0,
        }
    }

    /// From a sample: one value for each bit of `mask`, lowest bit first.
    pub fn from_perf(
        arch: Arch,
        mask: u64,
        values: impl IntoIterator<Item = impl Borrow<u64>>,
    ) -> Self {
        let mut registers = Self { arch, values: [0; COUNT], known: 0 };
        for (bit, value) in (0..64u8).filter(|bit| mask >> bit & 1 != 0).zip(values) {
            let number = match (arch, bit) {
                (Arch::X86_64, 0..=8) => [0, 3, 2, 1, 4, 5, 6, 7, 16][usize::from(bit)],
                (Arch::X86_64, 16..=23) => bit - 8,
                (Arch::Aarch64, 0..=32) => bit,
                _ => continue,
            };
            registers.set(number, Some(*value.borrow()));
        }
        registers
    }

    /// The two that `/proc/PID/syscall` gives of a blocked thread.
    pub(crate) fn of_blocked(arch: Arch, stack_pointer: u64, program_counter: u64) -> Self {
        let (mut registers, roles) = (Self { arch, values: [0; COUNT], known: 0 }, Roles::of(arch));
        registers.set(roles.stack_pointer, Some(stack_pointer));
        registers.set(roles.program_counter, Some(program_counter));
        registers
    }

    pub(crate) fn set_frame_pointer(&mut self, value: u64) {
        self.set(Roles::of(self.arch).frame_pointer, Some(value));
    }

    /// The address of the next instruction.
    pub fn program_counter(&self) -> Option<u64> {
        self.get(Roles::of(self.arch).program_counter)
    }

    /// The address that a sample's copy of the stack starts at.
    pub fn stack_pointer(&self) -> Option<u64> {
        self.get(Roles::of(self.arch).stack_pointer)
    }

    /// The frame pointer register, whatever the code uses it for.
    pub fn frame_pointer(&self) -> Option<u64> {
        self.get(Roles::of(self.arch).frame_pointer)
    }

    #[inline]
    pub(super) fn get(&self, number: u8) -> Option<u64> {
        self.values.get(usize::from(number)).copied().filter(|_| self.known >> number & 1 != 0)
    }

    #[inline]
    pub(super) fn set(&mut self, number: u8, value: Option<u64>) {
        self.values[usize::from(number)] = value.unwrap_or_default();
        self.known = self.known & !(1 << number) | u64::from(value.is_some()) << number;
    }
}
