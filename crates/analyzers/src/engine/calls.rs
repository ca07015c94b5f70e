//! Which system call a number means, for a machine's own programs and for its 32-bit ones.

use perfscope_core::{Event, Origin, SideBand, Slot};
use perfscope_tracefs::Field;
use rustc_hash::FxHashSet;

use super::Context;

/// The calls of Linux 7.3 that the `syscalls` crate lacks. New calls have one number on all these machines.
const NEWEST: [(usize, &str); 3] = [(470, "listns"), (471, "rseq_slice_yield"), (472, "fchroot")];

/// A system call's name on a machine, as `uname -m` names it, or in a 32-bit program there.
pub(crate) fn syscall_name(arch: &str, is_32_bit: bool, number: i64) -> Option<&'static str> {
    let number = usize::try_from(number).ok()?;
    macro_rules! on {
        ($table:ident) => {
            syscalls::$table::Sysno::new(number).map(|call| call.name())
        };
    }
    let listed = match (if arch.is_empty() { std::env::consts::ARCH } else { arch }, is_32_bit) {
        ("x86_64", false) => on!(x86_64),
        ("x86_64" | "x86" | "i386" | "i486" | "i586" | "i686", _) => on!(x86),
        ("aarch64" | "arm64", false) => on!(aarch64),
        ("riscv64", _) => on!(riscv64),
        ("ppc64" | "ppc64le" | "powerpc64", _) => on!(powerpc64),
        ("s390x", _) => on!(s390x),
        ("loongarch64", _) => on!(loongarch64),
        (arm, _) if arm == "aarch64" || arm.starts_with("arm") => on!(arm),
        _ => return None,
    };
    match listed {
        Some("fstatat") => Some("newfstatat"),
        // The crate spells `break` as Rust must.
        Some(name) => Some(name.trim_start_matches("r#")),
        None => NEWEST.iter().find(|&&(newest, _)| newest == number).map(|&(_, name)| name),
    }
}

/// `bx`, `cx`, `si` and `di` in `sample_regs_user`.
const X86_REGISTERS: u64 = 0b11_0110;

/// The user registers that [`CallAbi`] needs on this machine.
pub(crate) fn abi_registers() -> u64 {
    if cfg!(target_arch = "x86_64") { X86_REGISTERS } else { 0 }
}

/// Tells which table the number in a `raw_syscalls:sys_enter` is from.
///
/// On x86-64 that goes by the instruction and not by the program: `int 0x80` takes the 32-bit table, and its arguments
/// from other registers. So a sample that has those registers shows which it was.
#[derive(Clone, Debug, Default)]
pub(crate) struct CallAbi {
    /// With the event's `sample_regs_user`.
    arguments: Option<(Field, u64)>,
}

impl CallAbi {
    pub(crate) fn new(slot: &Slot, origin: &Origin) -> Self {
        let mask = slot.attr.sample_regs_user;
        let tells = origin.arch == "x86_64" && mask & X86_REGISTERS == X86_REGISTERS;
        let field = slot.format.as_ref().filter(|_| tells).and_then(|it| it.find_field("args"));
        Self { arguments: field.map(|field| (field.clone(), mask)) }
    }

    #[inline]
    pub(crate) fn is_narrow(&self, event: &Event<'_>, cx: &Context<'_>) -> bool {
        let Some((field, mask)) = &self.arguments else { return cx.is_32_bit(event.pid) };
        let (arguments, details) = (field.bytes(event.payload).as_chunks::<8>().0, event.details());
        // `syscall` puts its return address in `cx`, where `int 0x80` has the second argument.
        let is_argument = |(bit, index): (u32, usize)| {
            let register =
                details.user_registers.get((*mask & ((1u64 << bit) - 1)).count_ones() as usize);
            let argument = arguments.get(index).map(|&bytes| u64::from_le_bytes(bytes));
            register.zip(argument).is_some_and(|(register, value)| register as u32 == value as u32)
        };
        details.user_is_32_bit || [(2, 1), (1, 0), (4, 3), (5, 4)].into_iter().all(is_argument)
    }
}

/// The processes that run 32-bit programs.
///
/// Events do not say which table a call's number is from. But the kernel maps its own code into every
/// process, near the top of the address space, which is below 4 GiB only for a 32-bit program.
#[derive(Debug, Default)]
pub(super) struct NarrowProcesses(FxHashSet<u32>);

impl NarrowProcesses {
    #[inline]
    pub(super) fn has(&self, pid: u32) -> bool {
        !self.0.is_empty() && self.0.contains(&pid)
    }

    pub(super) fn observe(&mut self, record: &SideBand<'_>) {
        let (pid, is_narrow) = match *record {
            SideBand::Map(map) if matches!(map.path, b"[vdso]" | b"[sigpage]") => {
                (map.pid, map.start >> 32 == 0)
            }
            SideBand::Name { pid, exec: true, .. } => (pid, false),
            SideBand::Fork { pid, parent_pid, .. } => (pid, self.has(parent_pid)),
            _ => return,
        };
        if is_narrow {
            self.0.insert(pid);
        } else {
            self.0.remove(&pid);
        }
    }
}
