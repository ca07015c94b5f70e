//! From a value that was asked for to the kernel's words for fetching it.

use perfscope_symbols::variables::{Base, Scope, Storage, Value, ValueKind};

use super::image::Image;
use super::machine::{Convention, Machine};
use super::spots::Spot;
use super::value_spec::{Root, ValueSpec};

/// `EXPRESSION:TYPE` in a probe's definition.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) struct Fetch {
    pub(super) expression: String,
    pub(super) as_type: String,
    /// Completes "NAME ...", where the number shown may not be the one in the source.
    pub(super) caveat: Option<&'static str>,
}

const UNTYPED: &str = "has no known type, so the whole register is shown; for an int, add :s32";
const UNSIGNED: &str = "is a signed bit field, which the kernel shows without its sign";

impl Fetch {
    /// `expression` gives a number, which for a string or an array is its address.
    pub(super) fn typed(expression: String, as_type: &str, default_bits: u32) -> Self {
        let expression =
            if is_in_memory(as_type) { format!("+0({expression})") } else { expression };
        let bits = if as_type.len() == 1 { default_bits.to_string() } else { String::new() };
        Self { expression, as_type: format!("{as_type}{bits}"), caveat: None }
    }

    /// `expression` is in the kernel's own syntax, where `+0(%di):string` has its `+0` already.
    pub(super) fn raw(expression: String, as_type: Option<&str>, machine: Machine) -> Self {
        let bits = u32::from(machine.word_bytes()) * 8;
        let is_text = expression == "$comm" || expression.starts_with("\\\"");
        let as_type = as_type.unwrap_or(if is_text { "string" } else { "x" });
        if is_in_memory(as_type) && (is_text || expression.starts_with(['+', '-', '@'])) {
            return Self { expression, as_type: as_type.into(), caveat: None };
        }
        Self::typed(expression, as_type, bits)
    }
}

fn is_in_memory(as_type: &str) -> bool {
    as_type.ends_with("string") || as_type.ends_with(']')
}

/// A uprobe's way to the memory at `address`: it counts from the probed instruction's file offset.
pub(super) fn near_uprobe(address: u64, probe_address: u64, probe_offset: u64) -> String {
    format!("@+{}", address.wrapping_sub(probe_address).wrapping_add(probe_offset) as i64)
}

/// Turns the `@+OFFSET` in an argument of the uprobe at `location` into a distance from the instruction pointer.
/// Linux adds such an offset twice from 4.20 on, unless it has commit 9a667b7750dd, and so reads other memory.
pub(super) fn from_breakpoint(argument: String, location: &str, machine: Machine) -> String {
    let rewritten = || {
        let (before, rest) = argument.split_once("@+").filter(|_| !argument.contains('"'))?;
        let (target, after) = rest.split_at(rest.find([')', ':']).unwrap_or(rest.len()));
        let target = match target.strip_prefix("0x") {
            Some(digits) => i64::from_str_radix(digits, 16).ok()?,
            None => target.parse::<i64>().ok()?,
        };
        let breakpoint = location.rsplit_once(":0x")?.1.split('(').next()?;
        let distance = target.checked_sub(i64::from_str_radix(breakpoint, 16).ok()?)?;
        let register = match machine {
            Machine::X86_64 | Machine::X86 => "%ip",
            Machine::Aarch64 | Machine::Arm => "%pc",
            Machine::Other(_) => return None,
        };
        Some(format!("{before}{distance:+}({register}){after}"))
    };
    rewritten().unwrap_or(argument)
}

pub(super) struct Fetcher<'a> {
    pub(super) image: &'a Image,
    pub(super) spot: &'a Spot,
    pub(super) scope: Option<&'a Scope<'a>>,
    pub(super) on_return: bool,

    pub(super) symbols: &'a Symbols,
}

/// The addresses of the symbols that fetches refer to, looked up beforehand.
#[derive(Default)]
pub(super) struct Symbols {
    pub(super) addresses: Vec<(String, u64)>,
}

impl Symbols {
    fn address(&self, name: &str) -> Option<u64> {
        self.addresses.iter().find(|(known, _)| known == name).map(|&(_, address)| address)
    }
}

impl Fetcher<'_> {
    pub(super) fn fetch(&self, value: &ValueSpec) -> Result<Fetch, String> {
        let (as_type, steps) = (value.as_type.as_deref(), &value.steps[..]);
        let is_sized = steps.is_empty() && as_type.is_some_and(|as_type| as_type.len() > 1);
        let found = match (&value.root, self.scope) {
            (Root::Raw(raw), _) => return self.raw(raw, as_type),
            (Root::Returned, Some(scope))
                if !self.on_return && scope.variables().any(|v| v.name == "retval") =>
            {
                scope.variable("retval", steps)
            }
            (Root::Returned, _) if !self.on_return => {
                return Err(
                    "only a return probe has it: use uretprobe, kretprobe or %return".into()
                );
            }
            (Root::Returned, scope) => {
                match scope.filter(|_| !is_sized).and_then(|scope| scope.returned(steps)) {
                    Some(found) => found,
                    None => return self.untyped(self.result()?, value, "s"),
                }
            }
            (&Root::Argument(index), scope) if self.spot.is_call() => {
                match scope
                    .filter(|_| !is_sized)
                    .and_then(|scope| scope.read_argument(index, steps))
                {
                    Some(found) => found,
                    None => return self.untyped(self.argument(index)?, value, "x"),
                }
            }
            (&Root::Argument(index), scope) => {
                let parameter = scope.and_then(|scope| Some((scope, scope.argument(index)?)));
                let (scope, parameter) = parameter
                    .ok_or("the calling convention holds only at a real function's entry")?;
                scope.read(parameter, steps)
            }
            (Root::Variable(name), Some(scope)) => scope.variable(name, steps),
            _ => return Err(self.no_names()),
        };
        self.typed(found.map_err(|why| why.to_string())?, as_type)
    }

    pub(super) fn no_names(&self) -> String {
        let sources = if self.image.is_user() { "DWARF" } else { "BTF for the function, or DWARF" };
        format!(
            "names need {sources}, and {}. Meanwhile arg1, arg2... work",
            self.image.how_to_get_dwarf()
        )
    }

    fn untyped(
        &self,
        expression: String,
        value: &ValueSpec,
        letter: &str,
    ) -> Result<Fetch, String> {
        if !value.steps.is_empty() {
            return Err(format!(
                "its type is not known; fetch by offset, as in +8({expression}):s32"
            ));
        }
        let bits = u32::from(self.image.machine.word_bytes()) * 8;
        let fetch = Fetch::typed(expression, value.as_type.as_deref().unwrap_or(letter), bits);
        Ok(Fetch { caveat: value.as_type.is_none().then_some(UNTYPED), ..fetch })
    }

    fn raw(&self, raw: &str, as_type: Option<&str>) -> Result<Fetch, String> {
        let mut expression = raw.to_owned();
        if self.on_return && raw.contains("$retval") {
            expression = raw.replace("$retval", &self.result()?);
        }
        // A uprobe knows no symbols.
        if let Some(name) = symbol_in(raw).filter(|_| self.image.is_user()) {
            let address = self.symbols.address(name).ok_or("the file has no such symbol")?;
            expression = raw.replacen(&format!("@{name}"), &self.memory_at(address)?, 1);
        }
        Ok(Fetch::raw(expression, as_type, self.image.machine))
    }

    fn typed(&self, value: Value, as_type: Option<&str>) -> Result<Fetch, String> {
        let Value { mut storage, kind, type_name, .. } = value;
        let word_bytes = self.image.machine.word_bytes();
        let (letter, bytes) = match kind {
            ValueKind::Integer { bytes, signed } => (if signed { "s" } else { "u" }, bytes),
            ValueKind::Pointer { bytes } => ("x", bytes),
            _ => ("", word_bytes),
        };
        let mut caveat = None;
        let as_type = match (kind, as_type) {
            (ValueKind::BitField { bytes, shift, width, signed }, None) => {
                caveat = signed.then_some(UNSIGNED);
                format!("b{width}@{shift}/{}", bytes * 8)
            }
            (ValueKind::BitField { .. }, Some(_)) => return Err("a bit field takes no type".into()),
            (ValueKind::Float, _) if storage.loads.is_empty() => {
                return Err("the kernel cannot read floating-point registers".into());
            }
            (ValueKind::Array, Some(as_type)) if is_in_memory(as_type) => as_type.into(),
            (_, Some(as_type)) if is_in_memory(as_type) && !letter.is_empty() => {
                storage = storage.load();
                as_type.into()
            }
            (_, Some(as_type)) if as_type.len() == 1 => format!("{as_type}{}", bytes * 8),
            (_, Some(as_type)) if !is_in_memory(as_type) || as_type.ends_with(']') => {
                as_type.into()
            }
            (ValueKind::Float, _) => {
                return Err(
                    "the kernel has no floating-point types; :x32 or :x64 gives its bits".into()
                );
            }
            (ValueKind::Array, None) => {
                return Err(format!(
                    "it is a {type_name}: add [INDEX], :string, or a type such as :u8[4]"
                ));
            }
            _ if letter.is_empty() => return Err(format!("it is a {type_name}: name a member")),
            _ => format!("{letter}{}", bytes * 8),
        };
        if storage.loads.is_empty() && bytes > word_bytes {
            return Err("it is wider than a register".into());
        }
        Ok(Fetch { expression: self.expression(&storage)?, as_type, caveat })
    }

    fn expression(&self, storage: &Storage) -> Result<String, String> {
        let mut loads = storage.loads.iter().copied();
        let computed = || "it is not stored here, only computed from other values".to_owned();
        let start = match storage.base {
            Base::Constant(number) if storage.loads.is_empty() => {
                return Ok(format!("\\{}", number.wrapping_add(storage.plus)));
            }
            _ if storage.plus != 0 => return Err(computed()),
            Base::Constant(number) => format!("\\{number}"),
            Base::Returned => self.result()?,
            Base::Argument(index) => self.argument(index)?,
            Base::Register(_) if self.on_return => return Err(GONE.into()),
            Base::Register(number) => self
                .image
                .machine
                .register(number)
                .ok_or("it is in a register that the kernel cannot read")?,
            Base::Address(address) => {
                self.memory_at(address.wrapping_add_signed(loads.next().ok_or_else(computed)?))?
            }
            _ => return Err(computed()),
        };
        Ok(loads.fold(start, |inner, offset| format!("{offset:+}({inner})")))
    }

    fn result(&self) -> Result<String, String> {
        match self.spot.convention {
            _ if !self.image.is_user() => Ok("$retval".into()),
            Convention::GoOnStack => Err("Go leaves this function's results on the stack".into()),
            _ => self.image.machine.result().ok_or("its register is not known".into()),
        }
    }

    fn argument(&self, index: usize) -> Result<String, String> {
        let machine = self.image.machine;
        match (self.image.is_user(), self.on_return) {
            (true, true) => Err(GONE.into()),
            (true, false) => machine.argument_by(self.spot.convention, index).ok_or_else(|| {
                "the calling convention does not say where it is; name a register, as in %a0".into()
            }),
            // Not every kernel has `$argN`, but it alone knows the kernel's own convention on 32-bit
            // x86, and from Linux 6.9 keeps the value until the return.
            (false, false) if index < machine.argument_registers().len() => {
                Ok(machine.argument(index).unwrap_or_default())
            }
            (false, _) => Ok(format!("$arg{}", index + 1)),
        }
    }

    fn memory_at(&self, address: u64) -> Result<String, String> {
        let Image { binary, program, module, .. } = self.image;
        let way = match (module, self.spot.address) {
            (_, Some(probe)) if self.image.is_user() => binary.as_ref().and_then(|binary| {
                Some(near_uprobe(address, probe, binary.offset_of_address(probe)?))
            }),
            (Some(module), _) => program.as_ref().and_then(|program| {
                let (name, offset) = program.module_symbol_at(address)?;
                let found = self.image.loaded_kallsyms()?.named(name, Some(module));
                let [only] = &found[..] else { return None };
                Some(format!("@{:#x}", only.address + offset))
            }),
            // Per-CPU variables have addresses below the kernel's, and are not at them.
            _ => self
                .symbols
                .address("_text")
                .and_then(|text| Some(format!("@_text+{}", address.checked_sub(text)?))),
        };
        way.ok_or_else(|| "its address in memory cannot be found".into())
    }
}

const GONE: &str = "it is gone when the function returns; fetch it with a probe at the entry";

/// The `counter` of `+8(@counter)`.
pub(super) fn symbol_in(raw: &str) -> Option<&str> {
    let name = raw.split_once('@')?.1.trim_end_matches(')');
    name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_').then_some(name)
}
