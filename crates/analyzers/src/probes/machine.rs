//! Registers and calling conventions, in the words of the kernel's probes.

/// An instruction set. Only x86-64 can be run by the tests; the others follow their ABI documents.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Machine {
    X86_64,
    X86,
    Aarch64,
    Arm,
    /// Any other, with the bytes in its pointers.
    Other(u8),
}

/// How a function takes its arguments and gives its result.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) enum Convention {
    #[default]
    C,
    Go,
    /// Go's assembly, and all of its 32-bit code.
    GoOnStack,
}

/// In the order of their DWARF numbers.
const X86_64_REGISTERS: [&str; 8] = ["ax", "dx", "cx", "bx", "si", "di", "bp", "sp"];
const X86_REGISTERS: [&str; 8] = ["ax", "cx", "dx", "bx", "sp", "bp", "si", "di"];
const ARM_HIGH_REGISTERS: [&str; 5] = ["fp", "ip", "sp", "lr", "pc"];

impl Machine {
    pub(super) fn of_elf(image: &[u8]) -> Self {
        let is_64 = image.get(4) == Some(&2);
        match (image.get(18..20), is_64) {
            (Some([62, 0]), true) => Self::X86_64,
            (Some([3, 0]), false) => Self::X86,
            (Some([183, 0]), true) => Self::Aarch64,
            (Some([40, 0]), false) => Self::Arm,
            _ => Self::Other(if is_64 { 8 } else { 4 }),
        }
    }

    /// The kernel's, which may be wider than this program's.
    pub(super) fn of_kernel() -> Self {
        let system = rustix::system::uname();
        match &*system.machine().to_string_lossy() {
            "x86_64" => Self::X86_64,
            "aarch64" => Self::Aarch64,
            name if name.starts_with("armv") && name != "armv8l" => Self::Arm,
            name if name.starts_with('i') && name.ends_with("86") => Self::X86,
            name if name.contains("64") || matches!(name, "s390x" | "armv8l") => Self::Other(8),
            _ => Self::Other(4),
        }
    }

    pub(super) fn word_bytes(self) -> u8 {
        match self {
            Self::X86_64 | Self::Aarch64 => 8,
            Self::X86 | Self::Arm => 4,
            Self::Other(bytes) => bytes,
        }
    }

    /// A general register, by its DWARF number.
    pub(super) fn register(self, number: u16) -> Option<String> {
        let index = usize::from(number);
        Some(match (self, number) {
            (Self::X86_64, 0..8) => format!("%{}", X86_64_REGISTERS[index]),
            (Self::X86, 0..8) => format!("%{}", X86_REGISTERS[index]),
            (Self::X86_64, 8..16) | (Self::Arm, 0..11) => format!("%r{number}"),
            (Self::Arm, 11..16) => format!("%{}", ARM_HIGH_REGISTERS[index - 11]),
            (Self::Aarch64, 0..31) => format!("%x{number}"),
            (Self::Aarch64, 31) => "%sp".into(),
            _ => return None,
        })
    }

    /// Where a 64-bit kernel saves the register with this DWARF number, in words from the start of `struct pt_regs`.
    pub(super) fn saved_register(self, number: u16) -> Option<u64> {
        const X86_64_SAVED: [&str; 20] = [
            "%r15", "%r14", "%r13", "%r12", "%bp", "%bx", "%r11", "%r10", "%r9", "%r8", "%ax",
            "%cx", "%dx", "%si", "%di", "", "", "", "", "%sp",
        ];
        let name = self.register(number)?;
        match self {
            Self::X86_64 | Self::X86 => {
                X86_64_SAVED.iter().position(|it| *it == name).map(|it| it as u64)
            }
            Self::Aarch64 => Some(number.into()),
            Self::Arm | Self::Other(_) => None,
        }
    }

    /// The same for the program counter.
    pub(super) fn saved_program_counter(self) -> Option<u64> {
        match self {
            Self::X86_64 | Self::X86 => Some(16),
            Self::Aarch64 => Some(32),
            Self::Arm | Self::Other(_) => None,
        }
    }

    /// The DWARF number of a register as the assembler spells it, at any width.
    pub(super) fn register_named(self, name: &str) -> Option<u16> {
        let position = |names: &[&str], name| {
            names.iter().position(|other| *other == name).map(|index| index as u16)
        };
        let numbered = |prefixes: &[char], name: &str| name.strip_prefix(prefixes)?.parse().ok();
        let number = match self {
            Self::X86_64 | Self::X86 => {
                let name = name.strip_prefix('%')?;
                let short = match name.strip_prefix(['r', 'e']).unwrap_or(name) {
                    "al" => "ax",
                    "bl" => "bx",
                    "cl" => "cx",
                    "dl" => "dx",
                    other => other.strip_suffix('l').unwrap_or(other),
                };
                let names = if self == Self::X86 { &X86_REGISTERS } else { &X86_64_REGISTERS };
                position(names, short)
                    .or_else(|| numbered(&['r'], name.trim_end_matches(['d', 'w', 'b'])))
            }
            Self::Aarch64 if name == "sp" => Some(31),
            Self::Aarch64 if name == "fp" => Some(29),
            Self::Aarch64 if name == "lr" => Some(30),
            Self::Aarch64 => numbered(&['x', 'w'], name),
            Self::Arm => position(&ARM_HIGH_REGISTERS, name)
                .map(|index| index + 11)
                .or_else(|| numbered(&['r'], name)),
            Self::Other(_) => None,
        };
        number.filter(|&number| self.register(number).is_some())
    }

    /// The registers that carry a user function's integer arguments.
    pub(super) fn argument_registers(self) -> &'static [u16] {
        match self {
            Self::X86_64 => &[5, 4, 1, 2, 8, 9],
            Self::Aarch64 => &[0, 1, 2, 3, 4, 5, 6, 7],
            Self::Arm => &[0, 1, 2, 3],
            Self::X86 | Self::Other(_) => &[],
        }
    }

    /// The register that holds an integer or pointer as a user function returns it.
    pub(super) fn result(self) -> Option<String> {
        self.register(0).filter(|_| self != Self::Arm)
    }

    /// What a call leaves on the stack.
    pub(super) fn return_address_bytes(self) -> i64 {
        if matches!(self, Self::X86_64 | Self::X86) { self.word_bytes().into() } else { 0 }
    }

    /// The register that points at the running goroutine.
    pub(super) fn goroutine(self, convention: Convention) -> Option<String> {
        let number = if self == Self::Aarch64 { 28 } else { 14 };
        self.register(number).filter(|_| convention == Convention::Go)
    }

    /// As [`argument`](Self::argument), by any convention. In Go, a string, slice or interface is several.
    pub(super) fn argument_by(self, convention: Convention, index: usize) -> Option<String> {
        match (convention, self) {
            (Convention::C, _) => self.argument(index),
            (Convention::Go, Self::X86_64) => {
                self.register(*[0, 3, 2, 5, 4, 8, 9, 10, 11].get(index)?)
            }
            (Convention::Go, Self::Aarch64) if index < 16 => self.register(index as u16),
            (Convention::Go, _) | (_, Self::Other(_)) => None,
            (Convention::GoOnStack, _) => {
                Some(format!("+{}(%sp)", (index + 1) * usize::from(self.word_bytes())))
            }
        }
    }

    /// The integer argument at `index`, from 0, at a user function's first instruction.
    pub(super) fn argument(self, index: usize) -> Option<String> {
        let registers = self.argument_registers();
        if let Some(&register) = registers.get(index) {
            return self.register(register);
        }
        let return_address = match self {
            Self::X86_64 | Self::X86 => 1,
            Self::Aarch64 | Self::Arm => 0,
            Self::Other(_) => return None,
        };
        let slot = index - registers.len() + return_address;
        Some(format!("+{}(%sp)", slot * usize::from(self.word_bytes())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_follow_each_calling_convention() {
        for (machine, index, expected) in [
            (Machine::X86_64, 3, "%cx"),
            (Machine::X86_64, 6, "+8(%sp)"),
            (Machine::X86, 1, "+8(%sp)"),
            (Machine::Aarch64, 9, "+8(%sp)"),
            (Machine::Arm, 3, "%r3"),
            (Machine::Arm, 5, "+4(%sp)"),
        ] {
            assert_eq!(machine.argument(index).as_deref(), Some(expected));
        }
    }
}
