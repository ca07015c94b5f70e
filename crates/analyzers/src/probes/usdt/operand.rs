//! An instruction's operand, in the words of the GNU and LLVM assemblers.

use super::Machine;

/// The sum of a number and perhaps a symbol.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct Sum<'a> {
    pub(crate) number: i64,
    /// With any modifier, as in `counter@tpoff` and `:lo12:counter`.
    pub(crate) symbol: Option<&'a str>,
}

/// How much of an index register counts.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Extension {
    Whole,
    UnsignedHalf,
    SignedHalf,
}

/// A register that is shifted and added to an address. Registers have their DWARF numbers.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Index {
    pub(crate) register: u16,
    pub(crate) shift: u8,
    pub(crate) extension: Extension,
}

/// With no register, its symbol's own address.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct Address<'a> {
    pub(crate) base: Option<u16>,
    pub(crate) index: Option<Index>,
    pub(crate) offset: Sum<'a>,
    /// Whether it counts from the thread's own data.
    pub(crate) is_thread_local: bool,
    /// Whether it wraps at 32 bits.
    pub(crate) is_narrow: bool,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Operand<'a> {
    Register(u16),
    /// The second byte of one, as `%ah`.
    HighByte(u16),
    /// A floating-point or vector register.
    Vector,
    Constant(Sum<'a>),
    Memory(Address<'a>),
}

impl<'a> Operand<'a> {
    pub(crate) fn parse(text: &'a str, machine: Machine) -> Option<Self> {
        let text = text.trim();
        match (machine.register_named(text), machine) {
            (Some(register), _) => Some(Self::Register(register)),
            (None, Machine::X86_64 | Machine::X86) => Self::of_x86(text, machine),
            (None, _) => Self::of_arm(text, machine),
        }
    }

    fn of_x86(text: &'a str, machine: Machine) -> Option<Self> {
        if let Some(constant) = text.strip_prefix('$') {
            return sum(constant).map(Self::Constant);
        } else if let Some(letter @ ("a" | "b" | "c" | "d")) =
            text.strip_prefix('%').and_then(|name| name.strip_suffix('h'))
        {
            return machine.register_named(&format!("%{letter}x")).map(Self::HighByte);
        } else if ["%xmm", "%ymm", "%zmm", "%mm", "%st"].iter().any(|it| text.starts_with(it)) {
            return Some(Self::Vector);
        }
        let local = text.strip_prefix("%fs:").filter(|_| machine == Machine::X86_64);
        let text = local.unwrap_or(text);
        let (offset, registers) = match text.strip_suffix(')') {
            Some(text) => text.split_once('(')?,
            None if text.is_empty() => return None,
            None => (text, ""),
        };
        let offset = if offset.is_empty() { Sum::default() } else { sum(offset)? };
        let mut address =
            Address { offset, is_thread_local: local.is_some(), ..Address::default() };
        let mut parts = registers.split(',').map(str::trim);
        let [base, index, scale] = [(); 3].map(|()| parts.next().filter(|part| !part.is_empty()));
        parts.next().is_none().then_some(())?;
        if base == Some("%rip") {
            return (offset.symbol.is_some() && index.is_none()).then_some(Self::Memory(address));
        }
        let is_half = |name: &&str| name.starts_with("%e") || name.ends_with('d');
        address.is_narrow = base.iter().chain(&index).any(is_half);
        if let Some(base) = base {
            address.base = Some(machine.register_named(base)?);
        }
        if let Some(index) = index {
            let shift = ["1", "2", "4", "8"].iter().position(|it| *it == scale.unwrap_or("1"))?;
            let register = machine.register_named(index)?;
            address.index =
                Some(Index { register, shift: shift as u8, extension: Extension::Whole });
        }
        Some(Self::Memory(address))
    }

    fn of_arm(text: &'a str, machine: Machine) -> Option<Self> {
        let is_numbered =
            |rest: &str| rest.split('.').next().is_some_and(|it| number(it).is_some());
        if matches!(text, "xzr" | "wzr") {
            return Some(Self::Constant(Sum::default()));
        } else if text.strip_prefix(['v', 'q', 'd', 's', 'h', 'b']).is_some_and(is_numbered) {
            return Some(Self::Vector);
        }
        let Some(inside) = text.strip_prefix('[') else {
            return sum(text).filter(|sum| sum.symbol.is_none()).map(Self::Constant);
        };
        let mut parts = inside.strip_suffix(']')?.split(',').map(str::trim);
        let [base, second, change] = [(); 3].map(|()| parts.next());
        parts.next().is_none().then_some(())?;
        let base = Some(machine.register_named(base?)?);
        let mut address =
            Address { base, is_narrow: machine == Machine::Arm, ..Address::default() };
        match (second, second.and_then(|name| machine.register_named(name))) {
            (_, Some(register)) => {
                let (operation, shift) = change.unwrap_or("lsl").split_at_checked(3)?;
                let shift = shift.trim_start_matches(['w', 'x', ' ', '#']);
                let shift =
                    if shift.is_empty() { 0 } else { number(shift).filter(|it| *it < 8)? };
                let extension = match (operation, second?.starts_with('w')) {
                    ("lsl" | "sxt" | "uxt", false) => Extension::Whole,
                    ("uxt", true) => Extension::UnsignedHalf,
                    ("sxt", true) => Extension::SignedHalf,
                    _ => return None,
                };
                address.index = Some(Index { register, shift: shift as u8, extension });
            }
            _ if change.is_some() => return None,
            (Some(offset), None) => address.offset = sum(offset)?,
            (None, None) => {}
        }
        Some(Self::Memory(address))
    }
}

/// Terms with `+` and `-` between them, of which one may be a symbol.
fn sum(text: &str) -> Option<Sum<'_>> {
    let (mut rest, mut sum) = (text.trim().trim_start_matches('#'), Sum::default());
    loop {
        let unsigned = rest.trim_start_matches(['+', '-', ' ']);
        let is_negative = rest[..rest.len() - unsigned.len()].matches('-').count() % 2 == 1;
        let (term, later) = unsigned.split_at(unsigned.find(['+', '-']).unwrap_or(unsigned.len()));
        let term = term.trim_end();
        let is_name = term.starts_with(|c: char| !c.is_ascii_digit())
            && term.chars().all(|c| c.is_alphanumeric() || "_.$@:".contains(c));
        match number(term) {
            Some(number) if is_negative => sum.number = sum.number.wrapping_sub(number as i64),
            Some(number) => sum.number = sum.number.wrapping_add(number as i64),
            None if is_name && !is_negative && sum.symbol.is_none() => sum.symbol = Some(term),
            None => return None,
        }
        if later.is_empty() {
            return Some(sum);
        }
        rest = later;
    }
}

fn number(text: &str) -> Option<u64> {
    let (digits, radix) = match text.strip_prefix('0') {
        Some(rest) if rest.starts_with(['x', 'X']) => (&rest[1..], 16),
        Some(_) => (text, 8),
        None => (text, 10),
    };
    u64::from_str_radix(digits, radix).ok()
}

#[cfg(test)]
mod tests {
    use super::Extension::{SignedHalf, UnsignedHalf, Whole};
    use super::Operand::{Constant, HighByte, Memory, Register, Vector};
    use super::*;

    fn at(base: Option<u16>, number: i64, symbol: Option<&str>) -> Address<'_> {
        Address { base, offset: Sum { number, symbol }, ..Address::default() }
    }

    fn by(address: Address<'_>, register: u16, shift: u8, extension: Extension) -> Operand<'_> {
        Memory(Address { index: Some(Index { register, shift, extension }), ..address })
    }

    #[test]
    fn operands_of_each_assembler_are_read() {
        let constant = |number| Constant(Sum { number, symbol: None });
        let narrow = |address| Memory(Address { is_narrow: true, ..address });
        let local = Address { is_thread_local: true, ..at(None, 4, Some("own@tpoff")) };
        for (machine, text, expected) in [
            (Machine::X86_64, "%r12d", Register(12)),
            (Machine::X86_64, "%dil", Register(5)),
            (Machine::X86_64, "%dl", Register(1)),
            (Machine::X86_64, "%bh", HighByte(3)),
            (Machine::X86_64, "%xmm0", Vector),
            (Machine::X86_64, "-20(%rbp)", Memory(at(Some(6), -20, None))),
            (Machine::X86_64, "$-7", constant(-7)),
            (Machine::X86_64, "$010", constant(8)),
            (Machine::X86_64, "8+table(%rip)", Memory(at(None, 8, Some("table")))),
            (Machine::X86_64, "-2+n.0-0x10(%rip)", Memory(at(None, -18, Some("n.0")))),
            (Machine::X86_64, "(%rax,%rdx)", by(at(Some(0), 0, None), 1, 0, Whole)),
            (Machine::X86_64, "table(, %r9, 8)", by(at(None, 0, Some("table")), 9, 3, Whole)),
            (Machine::X86_64, "%fs:4+own@tpoff", Memory(local)),
            (Machine::X86, "4(%esp)", narrow(at(Some(4), 4, None))),
            (Machine::Aarch64, "[sp, 12]", Memory(at(Some(31), 12, None))),
            (Machine::Aarch64, "w3", Register(3)),
            (Machine::Aarch64, "wzr", constant(0)),
            (Machine::Aarch64, "v0", Vector),
            (Machine::Aarch64, "[x0, x1]", by(at(Some(0), 0, None), 1, 0, Whole)),
            (Machine::Aarch64, "[x0, x1, lsl #3]", by(at(Some(0), 0, None), 1, 3, Whole)),
            (Machine::Aarch64, "[x0, w1, sxtw 2]", by(at(Some(0), 0, None), 1, 2, SignedHalf)),
            (Machine::Aarch64, "[x0, w1, uxtw]", by(at(Some(0), 0, None), 1, 0, UnsignedHalf)),
            (Machine::Aarch64, "[x2, #:lo12:n+4]", Memory(at(Some(2), 4, Some(":lo12:n")))),
            (Machine::Arm, "[fp, #-8]", narrow(at(Some(11), -8, None))),
            (Machine::Arm, "#5", constant(5)),
        ] {
            assert_eq!(Operand::parse(text, machine), Some(expected), "{text}");
        }
        for text in ["", "(%rax,%rdx,3)", "8(%rip)", "a+b(%rip)", "%gs:8", "%cr0", "$"] {
            assert_eq!(Operand::parse(text, Machine::X86_64), None, "{text}");
        }
    }
}
