//! Static probes, whose notes give each argument in the assembler's words.

use perfscope_core::{Error, Result};
use perfscope_symbols::{Binary, SdtProbe};

use super::fetch::{Fetch, near_uprobe};
use super::fields::{Field, Need};
use super::machine::Machine;
use super::spec::{number, split_outside_brackets};
use super::value_spec::{Root, ValueSpec};

/// An instruction's operand.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Operand<'a> {
    Register(u16),
    Memory(u16, i64),
    Constant(i64),
    /// The memory at an offset from a symbol.
    Global(&'a str, i64),
}

impl<'a> Operand<'a> {
    pub(super) fn parse(text: &'a str, machine: Machine) -> Option<Self> {
        let text = text.trim();
        if let Some(register) = machine.register_named(text) {
            return Some(Self::Register(register));
        }
        if let Some(inside) = text.strip_prefix('[') {
            let inside = inside.strip_suffix(']')?;
            let (base, offset) = inside.split_once(',').unwrap_or((inside, "0"));
            return Some(Self::Memory(machine.register_named(base.trim())?, signed(offset)?));
        }
        if !matches!(machine, Machine::X86_64 | Machine::X86) {
            return signed(text).map(Self::Constant);
        }
        if let Some(constant) = text.strip_prefix('$') {
            return signed(constant).map(Self::Constant);
        }
        match text.strip_suffix(')').and_then(|text| text.split_once('(')).unwrap_or((text, "%rip"))
        {
            (sum, "%rip") => {
                let (left, right) = sum.split_once('+').unwrap_or((sum, "0"));
                let by_left = signed(left).map(|offset| Self::Global(right, offset));
                by_left.or_else(|| Some(Self::Global(left, signed(right)?)))
            }
            ("", base) => Some(Self::Memory(machine.register_named(base)?, 0)),
            (offset, base) => Some(Self::Memory(machine.register_named(base)?, signed(offset)?)),
        }
    }
}

fn signed(text: &str) -> Option<i64> {
    let text = text.trim().trim_start_matches('#');
    match text.strip_prefix('-') {
        Some(digits) => Some((number(digits)? as i64).wrapping_neg()),
        None => Some(number(text)? as i64),
    }
}

/// The sites of one static probe.
pub(super) fn sites(binary: &Binary, provider: Option<&str>, name: &str) -> Result<Vec<SdtProbe>> {
    let all = binary.sdt_probes();
    // DTrace writes `function-entry` for `function__entry`.
    let is_it = |site: &&SdtProbe| {
        provider.is_none_or(|provider| provider == site.provider)
            && (site.name == name || site.name == name.replace('-', "__"))
    };
    let mut sites: Vec<_> = all.iter().filter(is_it).cloned().collect();
    sites.sort_by_key(|site| site.file_offset);
    sites.dedup_by_key(|site| site.file_offset);
    let path = binary.path().display();
    let nearest = all.iter().min_by_key(|site| strsim::osa_distance(&site.name, name));
    match (sites.first(), nearest) {
        (Some(first), _) => match sites.iter().find(|site| site.provider != first.provider) {
            Some(other) => Err(Error::usage(format!(
                "both {} and {} have a probe '{name}'; name the provider",
                first.provider, other.provider
            ))),
            None => Ok(sites),
        },
        (None, Some(near)) => Err(Error::usage(format!(
            "{path} has no such static probe; the nearest is {}:{}, and `perfscope usdt list` shows them all",
            near.provider, near.name
        ))),
        (None, None) => Err(Error::usage(format!(
            "{path} has no static probes; they are built in with <sys/sdt.h>, often by --with-dtrace"
        ))),
    }
}

fn arguments(site: &SdtProbe) -> impl Iterator<Item = &str> {
    split_outside_brackets(&site.arguments, char::is_whitespace).filter(|word| !word.is_empty())
}

/// The fields for `values`, or else for all arguments. In a raw value, each `%s` is the next argument.
pub(super) fn fields(
    binary: &mut Binary,
    sites: &[SdtProbe],
    values: Option<&[ValueSpec]>,
) -> Vec<Field> {
    let count = sites.iter().map(|site| arguments(site).count()).max().unwrap_or(0);
    let all: Vec<_> = (0..count).map(|index| ValueSpec::of(Root::Argument(index))).collect();
    let need = if values.is_some() { Need::Error } else { Need::Notice };
    let machine = Machine::of_elf(binary.bytes());
    let mut next = 0;
    let field = |(position, value): (usize, &ValueSpec)| {
        let as_type = value.as_type.as_deref();
        let fetch = |site| {
            let mut argument = |index| argument(binary, machine, site, index);
            let (expression, bytes) = match &value.root {
                Root::Argument(index) if value.steps.is_empty() => argument(*index)?,
                Root::Raw(raw) if raw == "%s" => argument(next)?,
                Root::Raw(raw) if has_placeholder(raw) => {
                    let inner = format!("({})", argument(next)?.0);
                    return Ok(Fetch::raw(raw.replacen("(%s)", &inner, 1), as_type, machine));
                }
                Root::Raw(raw) => return Ok(Fetch::raw(raw.clone(), as_type, machine)),
                _ => {
                    return Err(
                        "a static probe has only arg1, arg2...; name one with NAME=arg1".into()
                    );
                }
            };
            let letter = if bytes < 0 { "s" } else { "u" };
            Ok(Fetch::typed(
                expression,
                as_type.unwrap_or(letter),
                u32::from(bytes.unsigned_abs()) * 8,
            ))
        };
        let fetches = sites.iter().map(fetch).collect();
        next += usize::from(matches!(&value.root, Root::Raw(raw) if has_placeholder(raw)));
        Field { name: value.field_name(position), need, fetches }
    };
    values.unwrap_or(&all).iter().enumerate().map(field).collect()
}

fn has_placeholder(raw: &str) -> bool {
    raw == "%s" || raw.contains("(%s)")
}

/// The way to an argument, and its size, which is negative if it has a sign.
fn argument(
    binary: &mut Binary,
    machine: Machine,
    site: &SdtProbe,
    index: usize,
) -> Result<(String, i8), String> {
    let text = arguments(site)
        .nth(index)
        .ok_or_else(|| format!("the probe has {} arguments", arguments(site).count()))?;
    let unreadable = || format!("the kernel cannot fetch the operand '{text}'");
    let (bytes, operand) = match text.split_once('@') {
        Some((bytes, operand)) => (bytes.parse::<i8>().map_err(|_| unreadable())?, operand),
        None => (machine.word_bytes() as i8, text),
    };
    let register = |number| machine.register(number).ok_or_else(unreadable);
    let expression = match Operand::parse(operand, machine).ok_or_else(unreadable)? {
        _ if !matches!(bytes.unsigned_abs(), 1 | 2 | 4 | 8) => return Err(unreadable()),
        Operand::Register(_) if bytes.unsigned_abs() > machine.word_bytes() => {
            return Err(unreadable());
        }
        Operand::Register(number) => register(number)?,
        Operand::Memory(number, offset) => format!("{offset:+}({})", register(number)?),
        Operand::Constant(constant) => format!("\\{constant}"),
        Operand::Global(symbol, offset) => {
            let address = binary.symbol_address(symbol).ok_or_else(unreadable)?;
            near_uprobe(address.wrapping_add_signed(offset), site.address, site.file_offset)
        }
    };
    Ok((expression, bytes))
}

#[cfg(test)]
mod tests {
    use super::Operand::{Constant, Global, Memory, Register};
    use super::*;

    #[test]
    fn operands_of_each_assembler_are_read() {
        for (machine, text, expected) in [
            (Machine::X86_64, "%r12d", Some(Register(12))),
            (Machine::X86_64, "%dil", Some(Register(5))),
            (Machine::X86_64, "%dl", Some(Register(1))),
            (Machine::X86_64, "-20(%rbp)", Some(Memory(6, -20))),
            (Machine::X86_64, "$-7", Some(Constant(-7))),
            (Machine::X86_64, "8+table(%rip)", Some(Global("table", 8))),
            (Machine::X86_64, "(%rax,%rdx,8)", None),
            (Machine::X86, "4(%esp)", Some(Memory(4, 4))),
            (Machine::Aarch64, "[sp, 12]", Some(Memory(31, 12))),
            (Machine::Aarch64, "w3", Some(Register(3))),
            (Machine::Aarch64, "[x0, x1]", None),
            (Machine::Arm, "[fp, #-8]", Some(Memory(11, -8))),
            (Machine::Arm, "#5", Some(Constant(5))),
        ] {
            assert_eq!(Operand::parse(text, machine), expected, "{text}");
        }
    }
}
