//! The places of the three heap events in one file. Closing an event takes the kernel a long while, so they are few.

use std::collections::{BTreeMap, BTreeSet};

use perfscope_core::{Error, ErrorKind, Result};
use perfscope_symbols::{Binary, DebugSearch, Destination, Function, Instruction};
use perfscope_tracefs::{Probe, ProbeKind};

use super::entry_points::{Families, Role};
use super::{EVENTS, NARROW_WORD, shape};
use crate::probes::ResolvedProbe;
use crate::probes::file::{CodeFile, KernelPath};
use crate::probes::machine::Machine;
use crate::probes::usdt::Operand;

/// Text that these allocators print, which outlasts their symbols.
const SIGNATURES: [(&str, &str); 3] =
    [("jemalloc", ">: Error in "), ("mimalloc", ": error: "), ("tcmalloc", ": allocation failed")];
/// These return their first argument. `calloc` ends in a jump to one, and the whole program calls them.
const FILLERS: [&str; 3] = ["memset", "memcpy", "memmove"];
/// The most functions that one entry point's tail calls lead through.
const MAX_TAIL_CALLS: usize = 64;

/// The probes for the allocators in `file`, in the order of [`EVENTS`]. It fails if there is one that cannot be
/// followed.
pub(in crate::probes) fn resolve(file: &CodeFile) -> Result<Option<Vec<ResolvedProbe>>> {
    let Ok(mut binary) = Binary::open_with(&file.path, DebugSearch::beside_binary()) else {
        return Ok(None);
    };
    let refuse =
        |why: &str| Error::new(ErrorKind::Unsupported, format!("{}: {why}", file.name.display()));
    if !binary.defines(Families::is_sign) {
        let Some(allocator) = hidden_allocator(&binary) else {
            return Ok(None);
        };
        binary = Binary::open(&file.path).map_err(Error::input)?;
        if binary.debug_file().is_none() {
            return Err(refuse(&format!(
                "it has {allocator} built in, and no symbols to find it by; install its debug file, or do not strip it"
            )));
        }
    }
    let mut functions = binary.functions();
    functions.retain(|function| !function.raw_name.ends_with("@plt"));
    // The dynamic loader has a small `malloc` for use until the real one is ready. musl's is its C library too.
    if file.file_name().starts_with(b"ld-")
        && functions.iter().all(|it| name(it) != "aligned_alloc")
    {
        return Ok(None);
    }
    let families = Families::among(functions.iter().map(name));
    let machine = Machine::of_elf(binary.bytes());
    let mut places = Places { binary, machine, functions: &functions, events: Default::default() };
    let mut starts = BTreeSet::new();
    for function in &functions {
        if let Some(role) =
            families.role(name(function)).filter(|_| starts.insert(function.address))
        {
            places
                .add(function, role)
                .map_err(|why| refuse(&format!("{}: {why}", function.name)))?;
        }
    }
    match places.events[0].is_empty() {
        true if starts.is_empty() => Ok(None),
        true => Err(refuse("no return of its allocator can be found")),
        false => places.into_probes(KernelPath::new(&file.path)?).map(Some),
    }
}

fn name(function: &Function) -> &str {
    function.raw_name.split('@').next().unwrap_or_default()
}

/// The allocator that a program has in it, if that can be told without symbols.
fn hidden_allocator(binary: &Binary) -> Option<&'static str> {
    let dependencies = binary.dependencies();
    let has = |text: &str| memchr::memmem::find(binary.bytes(), text.as_bytes()).is_some();
    if binary.has_symbol_table() || !dependencies.is_program {
        return None;
    } else if dependencies.interpreter.is_none() {
        // Go has no `malloc` unless it links C code.
        return (!has(" Go buildinf:") || has("runtime/cgo: ")).then_some("its C library");
    }
    SIGNATURES.into_iter().find(|(name, rest)| has(&format!("{name}{rest}"))).map(|(name, _)| name)
}

struct Places<'a> {
    binary: Binary,
    machine: Machine,
    functions: &'a [Function],
    /// The values to fetch at each address.
    events: [BTreeMap<u64, String>; 3],
}

impl Places<'_> {
    fn add(&mut self, function: &Function, role: Role) -> Result<(), String> {
        if function.is_indirect {
            return Err("it is chosen at run time, and cannot be probed".into());
        }
        let entry = self.binary.entry(function.address).map_err(|why| why.to_string())?.address;
        let machine = self.machine;
        let argument =
            |position| machine.argument(position).ok_or("this calling convention is not known");
        let (mut shape, positions) = match role {
            Role::Frees => {
                self.events[1].insert(entry, format!("address={}", argument(0)?));
                return Ok(());
            }
            Role::Discards => (shape::DISCARD, [None; 3]),
            Role::Allocates(shape, positions) => (shape, positions),
        };
        if role != Role::Discards {
            match self.add_returns(function.address) {
                Ok(exits) => {
                    shape |= if exits.contains(&entry) { shape::HAS_LEFT } else { 0 };
                    exits.into_iter().for_each(|exit| self.note(exit, shape::LEAVE, &[]));
                }
                Err(why) if name(function).ends_with("malloc") => return Err(why),
                // Its calls are counted as not followed, if there are any.
                Err(_) => shape |= shape::HAS_LEFT,
            }
            self.add_notes(function, shape & shape::KIND);
        }
        // An argument that it lacks sets no limit.
        let fetch = |position: Option<usize>| position.map_or(Ok("\\-1".into()), argument);
        let numbers = positions.into_iter().map(fetch).collect::<Result<Vec<_>, _>>()?;
        self.note(entry, shape, &numbers);
        Ok(())
    }

    /// Adds the returns of a function and of its tail calls. Gives the jumps that lead where it cannot see.
    fn add_returns(&mut self, start: u64) -> Result<Vec<u64>, String> {
        let (mut reached, mut returns, mut exits) = (vec![start], Vec::new(), Vec::new());
        let (mut next, mut filled) = (0, Vec::new());
        while let Some(&address) = reached.get(next) {
            next += 1;
            let endings = match address == start {
                true => self.binary.endings(address),
                false => self.binary.endings_after_jump(address),
            };
            let endings = endings.map_err(|why| why.to_string())?;
            returns.extend(endings.returns);
            for jump in endings.jumps {
                if jump.otherwise.is_none() && self.is_filler(&jump.to) {
                    filled.push(jump.address);
                    continue;
                }
                let target = match &jump.to {
                    Destination::Address(target) => Some(*target),
                    Destination::Import(import) => {
                        let own =
                            self.functions.iter().find(|it| name(it) == import && !it.is_indirect);
                        own.map(|function| function.address)
                    }
                    _ => None,
                };
                match target.filter(|_| reached.len() < MAX_TAIL_CALLS) {
                    Some(target) => reached.extend((!reached.contains(&target)).then_some(target)),
                    None => exits.push(jump.address),
                }
            }
        }
        for (places, result) in
            [(returns, self.machine.result()), (filled, self.machine.argument(0))]
        {
            let result = result.ok_or("this calling convention is not known")?;
            let values = format!("retval={result} {}", self.frame());
            self.events[0].extend(places.into_iter().map(|address| (address, values.clone())));
        }
        Ok(exits)
    }

    fn is_filler(&self, destination: &Destination) -> bool {
        match destination {
            Destination::Import(import) => FILLERS.contains(&import.as_str()),
            Destination::Address(start) | Destination::Chosen(start) => {
                self.functions.iter().any(|it| it.address == *start && FILLERS.contains(&name(it)))
            }
            _ => false,
        }
    }

    /// What tells calls apart. Both are the same at a function's entry and at its return.
    fn frame(&self) -> &'static str {
        match self.machine {
            Machine::Aarch64 => "sp=$stack caller=%x30",
            // A 64-bit kernel would read two of a 32-bit program's words for `$stack0`.
            _ => "sp=$stack caller=+0(%sp)",
        }
    }

    fn note(&mut self, address: u64, shape: u64, numbers: &[String]) {
        let [first, second, third] =
            [0, 1, 2].map(|at| numbers.get(at).map_or("\\0", String::as_str));
        let values =
            format!("shape=\\{shape} first={first} second={second} third={third} {}", self.frame());
        self.events[2].insert(address, values);
    }

    /// Probes what a function knows only while it runs: the block that it stores, or the length of its string.
    fn add_notes(&mut self, function: &Function, kind: u64) {
        if !matches!(kind, shape::STORED | shape::COPY) {
            return;
        }
        let code = self.binary.disassemble(function).unwrap_or_default();
        let (machine, mut notes) = (self.machine, Vec::new());
        for (position, instruction) in code.iter().enumerate() {
            if kind == shape::STORED {
                notes.extend(
                    store(instruction, machine).map(|it| (instruction.address, shape::STORE, it)),
                );
            } else if let Some((shape, next)) = measure(instruction).zip(code.get(position + 1)) {
                notes.push((next.address, shape, machine.result().into_iter().collect()));
            }
        }
        for (address, shape, numbers) in notes {
            if self.binary.check_instruction(address).is_ok() {
                self.note(address, shape, &numbers);
            }
        }
    }

    fn into_probes(self, path: KernelPath) -> Result<Vec<ResolvedProbe>> {
        let word = if self.machine.word_bytes() == 8 { "u64" } else { NARROW_WORD };
        let mut probes: Vec<_> =
            EVENTS.map(|name| ResolvedProbe::named(name.replace(':', "_"))).into();
        for (probe, places) in probes.iter_mut().zip(&self.events) {
            for (&address, values) in places {
                let offset = self.binary.offset_of_address(address);
                let offset = offset.ok_or_else(|| {
                    Error::input(format!("{} has no code at {address:#x}", path.text))
                })?;
                let place = Probe::new(ProbeKind::User, "", format!("{}:{offset:#x}", path.text));
                let typed = values.split(' ').map(|value| format!("{value}:{word}"));
                probe.places.push(typed.fold(place, Probe::argument));
            }
        }
        probes[0].paths.push(path);
        Ok(probes)
    }
}

/// For an instruction that stores one register where another points: the pointer, then the value.
fn store(instruction: &Instruction, machine: Machine) -> Option<Vec<String>> {
    let (operation, operands) = instruction.text.split_once(' ')?;
    let (value, to) = operands.trim().split_once(',')?;
    let is_whole = value.starts_with(['x', '%']) && !value.starts_with("%e");
    match (operation, Operand::parse(value, machine)?, Operand::parse(to, machine)?) {
        ("mov" | "str", Operand::Register(value), Operand::Memory(to, 0)) if is_whole => {
            Some(vec![machine.register(to)?, machine.register(value)?])
        }
        _ => None,
    }
}

/// For a call that measures a string, what its result is.
fn measure(instruction: &Instruction) -> Option<u64> {
    let (_, callee) = instruction.text.strip_suffix('>')?.rsplit_once('<')?;
    match callee.trim_end_matches("@plt").trim_start_matches("_mi_") {
        "strlen" | "strnlen" => Some(shape::LENGTH),
        "memchr" => Some(shape::END),
        _ => None,
    }
}
