//! The places of the three heap events in one file. Closing an event takes the kernel a long while, so they are few.

use std::collections::{BTreeMap, BTreeSet};

use perfscope_core::{Error, ErrorKind, Result};
use perfscope_symbols::{Binary, DebugSearch, Destination, Function, Instruction, LastJump};
use perfscope_tracefs::{Probe, ProbeKind};

use super::entry_points::{Families, Role};
use super::{EVENTS, Layout, NARROW_WORD, place_word, shape};
use crate::probes::ResolvedProbe;
use crate::probes::file::{CodeFile, KernelPath};
use crate::probes::machine::Machine;
use crate::probes::usdt::{Address, Operand};

/// Text that these allocators print, which outlasts their symbols.
const SIGNATURES: [(&str, &str); 3] =
    [("jemalloc", ">: Error in "), ("mimalloc", ": error: "), ("tcmalloc", ": allocation failed")];
/// These return their first argument. `calloc` ends in a jump to one, and the whole program calls them.
const FILLERS: [&str; 3] = ["memset", "memcpy", "memmove"];
/// The most functions that one entry point's tail calls lead through.
const MAX_TAIL_CALLS: usize = 64;

/// The probes for the allocators in `file`, in the order of [`EVENTS`]. It fails if there is one that cannot be
/// followed.
pub(in crate::probes) fn resolve(
    file: &CodeFile,
    layout: Layout,
) -> Result<Option<Vec<ResolvedProbe>>> {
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
    let (events, entries, last_jumps) = Default::default();
    let mut places =
        Places { binary, machine, layout, functions: &functions, events, entries, last_jumps };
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
        false => places.moved().into_probes(KernelPath::new(&file.path)?).map(Some),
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

/// What is read at one address.
#[derive(Clone, Default)]
struct Reading {
    shape: u64,
    /// In the words of the kernel's fetches: a return's result, a free's block, or a call's three numbers.
    numbers: Vec<String>,
    /// Set if it stands in for a return.
    jump: Option<LastJump>,
}

struct Places<'a> {
    binary: Binary,
    machine: Machine,
    layout: Layout,
    functions: &'a [Function],
    events: [BTreeMap<u64, Reading>; 3],
    /// The event and address of each place that is a function's first instruction.
    entries: Vec<(usize, u64)>,
    /// The jumps that can stand in for each return. There are none if two ways into its code disagree.
    last_jumps: BTreeMap<u64, Vec<LastJump>>,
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
                let numbers = vec![argument(0)?];
                self.events[1].insert(entry, Reading { numbers, ..Reading::default() });
                self.entries.extend(self.layout.moves_frees.then_some((1, entry)));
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
        self.entries.push((2, entry));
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
            if self.layout.in_kernel {
                self.add_last_jumps(address, &endings.returns);
            }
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
            let reading = Reading { numbers: vec![result], ..Reading::default() };
            self.events[0].extend(places.into_iter().map(|address| (address, reading.clone())));
        }
        Ok(exits)
    }

    fn add_last_jumps(&mut self, start: u64, returns: &[u64]) {
        let mut found: BTreeMap<_, _> = self.binary.last_jumps(start).into_iter().collect();
        for &address in returns {
            let jumps = found.remove(&address).unwrap_or_default();
            let known = self.last_jumps.entry(address).or_insert_with(|| jumps.clone());
            if *known != jumps {
                known.clear();
            }
        }
    }

    /// Moves what it can to instructions that the kernel emulates. It keeps no order among the probes of one address,
    /// so none moves to where there is another.
    fn moved(mut self) -> Self {
        let machine = self.machine;
        let uses = |events: &[BTreeMap<u64, Reading>], address: u64| {
            events.iter().filter(|places| places.contains_key(&address)).count()
        };
        for (address, jumps) in std::mem::take(&mut self.last_jumps) {
            let stand_in = |jump: &LastJump| {
                (self.layout.by_dwarf || jump.keeps_frame_chain).then_some(())?;
                let numbers = vec![machine.register(jump.result)?];
                place_word::encode(machine, 0, &numbers, Some(jump))?;
                let reading = Reading { shape: 0, numbers, jump: Some(*jump) };
                (uses(&self.events, jump.address) == 0).then_some((jump.address, reading))
            };
            let readings: Option<Vec<_>> = jumps.iter().map(stand_in).collect();
            if let Some(readings) = readings.filter(|readings| !readings.is_empty())
                && self.events[0].remove(&address).is_some()
            {
                self.events[0].extend(readings);
            }
        }
        for (event, address) in std::mem::take(&mut self.entries) {
            let Some(mut reading) = self.events[event].get(&address).cloned() else { continue };
            let registers = reading.numbers.iter().filter_map(|it| machine.register_named(it));
            if let Some((to, holders)) =
                self.binary.emulated_entry(address, &registers.collect::<Vec<_>>())
                && (uses(&self.events, address), uses(&self.events, to)) == (1, 0)
            {
                let moved =
                    reading.numbers.iter_mut().filter(|it| machine.register_named(it).is_some());
                for (number, holder) in
                    moved.zip(holders.into_iter().filter_map(|it| machine.register(it)))
                {
                    *number = holder;
                }
                self.events[event].remove(&address);
                self.events[event].insert(to, reading);
            }
        }
        self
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
        self.events[2].insert(address, Reading { shape, numbers: numbers.into(), jump: None });
    }

    /// The fields of a place, in the kernel's words.
    fn arguments(&self, event: usize, reading: &Reading) -> Option<Vec<String>> {
        let Reading { shape, numbers, jump } = reading;
        let [first, second, third] =
            [0, 1, 2].map(|at| numbers.get(at).map_or("\\0", String::as_str));
        let frame = self.frame();
        let values = match (event, self.layout.in_kernel) {
            (0, false) => format!("retval={first} {frame}"),
            (1, false) => format!("address={first}"),
            (_, false) => {
                format!("shape=\\{shape} first={first} second={second} third={third} {frame}")
            }
            (0, true) => match jump.map(|jump| jump.stack_pointer) {
                Some((base, depth)) => format!("caller=+{depth}({})", self.machine.register(base)?),
                None => "caller=+0(%sp)".into(),
            },
            (_, true) => String::new(),
        };
        let word = if self.machine.word_bytes() == 8 { "u64" } else { NARROW_WORD };
        let mut arguments = Vec::new();
        if self.layout.in_kernel {
            let place = place_word::encode(self.machine, *shape, numbers, jump.as_ref())?;
            arguments.push(format!("place=\\{place:#x}:x64"));
        }
        arguments.extend(values.split_whitespace().map(|value| format!("{value}:{word}")));
        Some(arguments)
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
        let mut probes: Vec<_> =
            EVENTS.map(|name| ResolvedProbe::named(name.replace(':', "_"))).into();
        for (event, (probe, places)) in probes.iter_mut().zip(&self.events).enumerate() {
            for (&address, reading) in places {
                let offset = self.binary.offset_of_address(address);
                let offset = offset.ok_or_else(|| {
                    Error::input(format!("{} has no code at {address:#x}", path.text))
                })?;
                let place = Probe::new(ProbeKind::User, "", format!("{}:{offset:#x}", path.text));
                let arguments = self.arguments(event, reading).ok_or_else(|| {
                    let text = "the eBPF programs cannot read its registers; use --engine ring";
                    Error::new(ErrorKind::Unsupported, text)
                })?;
                probe.places.push(arguments.into_iter().fold(place, Probe::argument));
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
        ("mov" | "str", Operand::Register(value), Operand::Memory(to))
            if is_whole && to == (Address { base: to.base, ..Address::default() }) =>
        {
            Some(vec![machine.register(to.base?)?, machine.register(value)?])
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
