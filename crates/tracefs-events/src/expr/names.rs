//! The variables, constants and functions on offer.

use super::code::{Int, Lookup, Place, Table, Text, Width};
use super::lower::{Compiler, Dialect, Lowered, Typed, convert};
use super::syntax::{Kind, Syntax};
use super::{Fault, command};
use crate::EventFormat;
use crate::error::nearest;
use crate::format::handle::Extent;
use crate::print::template::Template;

const FUNCTIONS: [&str; 9] = [
    "printf(format, ...)",
    "system(format, ...)",
    "ksymbol(address)",
    "ntohl(x)",
    "ntohs(x)",
    "strncmp(a, b, n)",
    "comm_get(pid)",
    "syscall_name(number)",
    "exit_reason_str(isa, code)",
];

/// Enumerations that some kernels leave unexpanded in `print fmt`, and whose values are fixed. Each counts from 0.
const ENUMERATIONS: [&str; 4] = [
    "HI_SOFTIRQ TIMER_SOFTIRQ NET_TX_SOFTIRQ NET_RX_SOFTIRQ BLOCK_SOFTIRQ BLOCK_IOPOLL_SOFTIRQ/IRQ_POLL_SOFTIRQ \
     TASKLET_SOFTIRQ SCHED_SOFTIRQ HRTIMER_SOFTIRQ RCU_SOFTIRQ",
    "IOPRIO_CLASS_NONE IOPRIO_CLASS_RT IOPRIO_CLASS_BE IOPRIO_CLASS_IDLE",
    "HRTIMER_NORESTART HRTIMER_RESTART",
    "false/NULL true",
];

/// The name of the task that an event fired in.
pub(super) fn current_task(format: &EventFormat) -> Option<Text> {
    let tid = format.find_field("common_pid")?.as_int()?;
    Some(Text::Lookup(Lookup::TaskName, Box::new(Int::Field(tid))))
}

impl Compiler<'_> {
    pub(super) fn kernel_constant(&self, name: &str, at: usize) -> Lowered {
        let position = |list: &&str| {
            list.split(' ').position(|names| names.split('/').any(|known| known == name))
        };
        let value = ENUMERATIONS
            .iter()
            .find_map(position)
            .ok_or_else(|| Fault::new(at, "unknown constant"))?;
        Ok(Typed::Int(Int::Const(value as i64), Width::INT))
    }

    pub(super) fn variable(&self, name: &str, at: usize) -> Lowered {
        if let Some(slot) = self.slots.iter().position(|slot| slot.0 == name) {
            return Ok(Typed::Int(Int::Slot(slot), self.slots[slot].1));
        }
        if let Some(index) = self.scope.variables.iter().position(|variable| variable == name) {
            return Ok(Typed::Int(Int::Variable(index), Width::I64));
        }
        let dynamic =
            |suffix| Some(self.scope.format?.find_field(name.strip_suffix(suffix)?)?.extent());
        let number = |code| Some(Typed::Int(code, Width::INT));
        let found = self.field(name).or_else(|| match name {
            "_cpu" | "cpu" | "CPU" | "common_cpu" => number(Int::Cpu),
            "_pid" => number(Int::Pid),
            "comm" | "COMM" | "common_comm" => current_task(self.scope.format?).map(Typed::Text),
            _ => number(
                dynamic("_len").map(Int::LengthOf).or(dynamic("_offset").map(Int::OffsetOf))?,
            ),
        });
        found.ok_or_else(|| self.unknown_variable(name, at))
    }

    fn unknown_variable(&self, name: &str, at: usize) -> Fault {
        if self.dialect == Dialect::Kernel {
            return Fault::new(at, "unknown field");
        }
        if self.scope.format.is_some_and(|format| format.find_field(name).is_some()) {
            let text =
                format!("`{name}` is a floating-point number, and expressions have only integers");
            return Fault::new(at, text);
        }
        let mut offered: Vec<(String, &str)> =
            self.scope.variables.iter().map(|name| (name.clone(), "long")).collect();
        for field in self
            .scope
            .format
            .iter()
            .flat_map(|format| format.fields().iter().chain(format.common_fields()))
        {
            offered.push((field.name().to_owned(), field.type_name()));
            if matches!(field.extent(), Extent::Located { .. }) {
                offered.extend(
                    ["offset", "len"].map(|suffix| (format!("{}_{suffix}", field.name()), "int")),
                );
            }
        }
        offered.extend(["_cpu", "_pid"].map(|name| (name.to_owned(), "int")));
        let hint = nearest(name, offered.iter().map(|variable| variable.0.as_str()));
        let hint = hint.map(|name| format!("; did you mean `{name}`?")).unwrap_or_default();
        let width = offered.iter().map(|variable| variable.0.len()).max().unwrap_or(0).min(40);
        let list: String = offered
            .iter()
            .map(|(name, type_name)| format!("\n    {name:width$}  {type_name}"))
            .collect();
        let owner = self.scope.format.map(|format| format!(" of {format}")).unwrap_or_default();
        Fault::new(at, format!("unknown name `{name}`{hint}"))
            .with_help(format!("the variables{owner} are:{list}"))
    }

    pub(super) fn call(&mut self, name: &str, arguments: &[Syntax], at: usize) -> Lowered {
        let mut look_up =
            |kind, key| Ok(Typed::Text(Text::Lookup(kind, Box::new(self.int(key)?.0))));
        match (name, arguments) {
            ("ksymbol", [address]) => look_up(Lookup::KernelSymbol, address),
            ("comm_get", [pid]) => look_up(Lookup::TaskName, pid),
            ("syscall_name", [number]) => look_up(Lookup::SyscallName, number),
            ("exit_reason_str", [isa, code]) => {
                Ok(Typed::Text(Text::ExitReason(Box::new([self.int(isa)?.0, self.int(code)?.0]))))
            }
            ("ntohs", [value]) => self.swap(value, 2, !self.layout.is_big_endian()),
            ("ntohl", [value]) => self.swap(value, 4, !self.layout.is_big_endian()),
            ("strncmp", [a, b, most]) => {
                let both = Box::new([self.text(a)?, self.text(b)?]);
                Ok(Typed::Int(Int::Compare(both, Box::new(self.int(most)?.0)), Width::INT))
            }
            // A format file comes from a recording, and must not be able to print or run anything.
            ("printf" | "system", [format, values @ ..]) if self.dialect == Dialect::User => {
                let Kind::Text(text) = &format.kind else {
                    return Err(Fault::new(format.at, "the format must be a quoted string"));
                };
                let template =
                    Template::compile(self, text, format.at, values, &mut |_, fault| Err(fault))?;
                let code = match name {
                    "printf" => Int::Printf(template),
                    _ => Int::System(
                        command::split(template).map_err(|reason| Fault::new(format.at, reason))?,
                    ),
                };
                Ok(Typed::Int(code, Width::INT))
            }
            _ => self.kernel_call(name, arguments, at),
        }
    }

    fn kernel_call(&mut self, name: &str, arguments: &[Syntax], at: usize) -> Lowered {
        let text = match (name, arguments) {
            (
                "__get_str"
                | "__get_rel_str"
                | "__get_dynamic_array"
                | "__get_rel_dynamic_array"
                | "__get_sockaddr"
                | "__get_rel_sockaddr",
                [field],
            ) => {
                return Ok(Typed::Pointer(
                    Place::start_of(self.extent(field)?),
                    Width { size: 1, signed: false },
                ));
            }
            ("__get_dynamic_array_len" | "__get_rel_dynamic_array_len", [field]) => {
                return Ok(Typed::Int(Int::LengthOf(self.extent(field)?), Width::INT));
            }
            ("__builtin_constant_p", [_]) => return Ok(Typed::Int(Int::Const(0), Width::INT)),
            ("__builtin_expect", [value, _]) => return self.lower(value),
            ("__fswab16" | "__builtin_bswap16", [value]) => return self.swap(value, 2, true),
            ("__fswab32" | "__builtin_bswap32", [value]) => return self.swap(value, 4, true),
            ("__fswab64" | "__builtin_bswap64", [value]) => return self.swap(value, 8, true),
            (
                "__get_bitmask" | "__get_rel_bitmask" | "__get_cpumask" | "__get_rel_cpumask",
                [field],
            ) => Text::Bitmask(self.extent(field)?, self.element(self.long(false))),
            (
                "__print_flags" | "__print_flags_u64",
                [value, Syntax { kind: Kind::Text(separator), .. }, entries @ ..],
            ) => {
                let (value, table) = self.with_table(name, value, entries)?;
                Text::Flags(value, separator.clone(), table)
            }
            ("__print_symbolic" | "__print_symbolic_u64", [value, entries @ ..]) => {
                let (value, table) = self.with_table(name, value, entries)?;
                Text::Symbolic(value, table)
            }
            ("__print_hex" | "__print_hex_str", [bytes, count]) => {
                Text::Hex(self.place(bytes)?, Box::new(self.int(count)?.0), name == "__print_hex")
            }
            ("__print_array", [bytes, count, size]) => Text::Array(
                self.place(bytes)?,
                Box::new(self.int(count)?.0),
                self.array_element(size)?,
            ),
            ("__print_dynamic_array", [field, size]) => {
                let extent = self.extent(field)?;
                Text::Array(
                    Place::start_of(extent),
                    Box::new(Int::LengthOf(extent)),
                    self.array_element(size)?,
                )
            }
            _ => {
                let usage = FUNCTIONS.iter().find(|usage| usage.split('(').next() == Some(name));
                return Err(match usage {
                    Some(usage) => {
                        Fault::new(at, format!("wrong number of arguments: write `{usage}`"))
                    }
                    None => Fault::new(at, format!("unknown function `{name}`"))
                        .with_help(format!("the functions are: {}", FUNCTIONS.join(", "))),
                });
            }
        };
        Ok(Typed::Text(text))
    }

    fn extent(&self, argument: &Syntax) -> Lowered<Extent> {
        let field = match (&argument.kind, self.scope.format) {
            (Kind::Name(name) | Kind::Field(name), Some(format)) => format.find_field(name),
            _ => None,
        };
        field
            .map(crate::Field::extent)
            .ok_or_else(|| Fault::new(argument.at, "the name of a field is needed here"))
    }

    fn array_element(&mut self, size: &Syntax) -> Lowered<crate::IntField> {
        match self.constant(size) {
            Some(size @ (1 | 2 | 4 | 8)) => {
                Ok(self.element(Width { size: size as u8, signed: false }))
            }
            _ => Err(Fault::new(size.at, "an element has 1, 2, 4 or 8 bytes")),
        }
    }

    fn swap(&mut self, value: &Syntax, size: u8, needed: bool) -> Lowered {
        let (code, from) = self.int(value)?;
        let width = Width { size, signed: false };
        Ok(Typed::Int(
            if needed { Int::SwapBytes(size, Box::new(code)) } else { convert(code, from, width) },
            width,
        ))
    }

    fn with_table(
        &mut self,
        function: &str,
        value: &Syntax,
        entries: &[Syntax],
    ) -> Lowered<(Box<Int>, Table)> {
        let width = if function.ends_with("u64") { Width::I64 } else { self.long(false) };
        let (code, from) = self.int(value)?;
        let table = self
            .table(entries)
            .into_iter()
            .map(|(value, name)| (width.wrap(value), name))
            .collect();
        Ok((Box::new(convert(code, from, width)), table))
    }

    /// The `{ value, "name" }` entries. Those whose value is an unexpanded name are left out, and print as numbers.
    pub(crate) fn table(&mut self, entries: &[Syntax]) -> Table {
        let entry = |entry: &Syntax| {
            let Kind::Braces(pair) = &entry.kind else { return None };
            let [value, Syntax { kind: Kind::Text(name), .. }] = &pair[..] else { return None };
            Some((self.constant(value)?, String::from_utf8_lossy(name).into_owned()))
        };
        entries.iter().filter_map(entry).collect()
    }
}
