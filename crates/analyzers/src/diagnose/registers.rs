//! The few user registers that say what a system call was given, and where it was made.

use perfscope_core::Event;

/// The bits in `sample_regs_user` of a call's first three arguments and of the stack pointer.
fn bits(arch: &str) -> Option<[u32; 4]> {
    match if arch.is_empty() { std::env::consts::ARCH } else { arch } {
        "x86_64" => Some([5, 4, 3, 7]),
        "aarch64" | "arm64" => Some([0, 1, 2, 31]),
        _ => None,
    }
}

/// Those registers on this machine, or 0.
pub(super) fn mask() -> u64 {
    bits("").iter().flatten().map(|bit| 1 << bit).sum()
}

#[derive(Clone, Copy, Debug)]
pub(super) struct CallRegisters {
    pub(super) arguments: [u64; 3],
    pub(super) stack_pointer: u64,
}

impl CallRegisters {
    /// `mask` is the event's `sample_regs_user`.
    pub(super) fn read(event: &Event<'_>, mask: u64, arch: &str) -> Option<Self> {
        let details = event.details();
        let register = |bit: u32| {
            let place = (mask & ((1 << bit) - 1)).count_ones() as usize;
            details.user_registers.get(place).filter(|_| mask >> bit & 1 != 0)
        };
        let [a, b, c, stack_pointer] =
            bits(arch).filter(|_| !details.user_is_32_bit)?.map(register);
        Some(Self { arguments: [a?, b?, c?], stack_pointer: stack_pointer? })
    }
}
