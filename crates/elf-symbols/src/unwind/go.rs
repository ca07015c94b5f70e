//! The way to a Go function's caller, by the frame sizes in Go's own table.

use super::Guidance;
use super::registers::Roles;
use super::rule::{FrameAddress, FrameKind, Rule, Saved};
use crate::elf::Elf;
use crate::{Arch, GoTable};

impl Rule {
    /// `None` if `address` is not in Go code.
    pub(crate) fn of_go(
        &mut self,
        elf: &Elf,
        table: GoTable<'_>,
        address: u64,
    ) -> Option<Guidance> {
        const STAND_IN: &[u8] = b"runtime.systemstack_switch";
        let (arch, roles) = (elf.arch(), Roles::of(elf.arch()));
        let next = address.wrapping_add(1);
        // It stands for the system stack under a callback from C. Before Go 1.21 that returns to its first byte.
        let stand_in =
            table.function_at(next).filter(|it| it.address == next && it.name == STAND_IN);
        let function = stand_in.or(table.function_at(address)).filter(|_| arch != Arch::Other)?;
        let size = i64::from(table.frame_size(address.max(function.address))?);
        self.kind = match function.name.strip_prefix(b"runtime.").filter(|_| function.is_assembly) {
            _ if stand_in.is_some() => FrameKind::Resumed,
            _ if function.is_outermost => FrameKind::Outermost,
            // The scheduler runs for no goroutine.
            Some(b"mcall") => FrameKind::Outermost,
            Some(b"systemstack" | b"asmcgocall" | b"morestack") => FrameKind::Switch,
            Some(b"asyncPreempt") => FrameKind::Signal,
            // The first makes its frame on both stacks, and the second's parent stays on its own.
            Some(b"cgocallback" | b"clone") => FrameKind::Call,
            _ if function.sets_stack_pointer && size > 0 => return Some(Guidance::NoRule),
            _ if function.sets_stack_pointer => FrameKind::Switch,
            _ => FrameKind::Call,
        };
        self.return_address = roles.return_address;
        self.saved.clear();
        if arch == Arch::Aarch64 {
            self.frame_address = FrameAddress::Register(roles.stack_pointer, size);
            let saved = [(roles.return_address, -size), (roles.frame_pointer, -size - 8)];
            let saved = saved.into_iter().filter(|_| size > 0);
            self.saved.extend(saved.map(|(register, offset)| (register, Saved::AtOffset(offset))));
        } else {
            self.frame_address = FrameAddress::Register(roles.stack_pointer, size + 8);
            self.saved.push((roles.return_address, Saved::AtOffset(-8)));
            // Before Go 1.21 a function takes its whole frame, and then saves rbp by `mov %rbp, N(%rsp)`.
            let code = elf.bytes_from(address).unwrap_or_default();
            if size > 0 && !matches!(*code, [0x48, 0x89, 0x6c | 0xac, 0x24, ..]) {
                self.saved.push((roles.frame_pointer, Saved::AtOffset(-16)));
            }
        }
        Some(Guidance::Rule(()))
    }
}
