//! The places where a goroutine sleeps on a mutex, and where another wakes it. No thread blocks there, so the kernel
//! knows nothing of it. A mutex that nobody waits for never reaches them.

use perfscope_core::{Error, Result};
use perfscope_symbols::{Binary, DebugSearch};
use perfscope_tracefs::{Probe, ProbeKind};

use super::ResolvedProbe;
use super::file::{CodeFile, KernelPath};
use super::machine::{Convention, Machine};

/// The names of the events, by which recordings have them too. Waits come last, so that none is seen while its end
/// would not be.
pub(crate) const EVENTS: [&str; 3] = ["go:lock_wait_end", "go:lock_release", "go:lock_wait"];

/// `sync` uses other functions to wait for a `WaitGroup` or a `Cond`.
const WAITS: [&[u8]; 3] = [b"SemacquireMutex", b"SemacquireRWMutex", b"SemacquireRWMutexR"];
const RELEASE: &[u8] = b"Semrelease";

/// The probes in `file`, in the order of [`EVENTS`], if it is a Go program with mutexes.
pub(super) fn resolve(file: &CodeFile) -> Result<Option<Vec<ResolvedProbe>>> {
    let Ok(mut binary) = Binary::open_with(&file.path, DebugSearch::beside_binary()) else {
        return Ok(None);
    };
    let machine = Machine::of_elf(binary.bytes());
    let argument = |position| machine.argument_by(Convention::Go, position);
    let (Some(table), Some(g), Some(address), Some(again)) =
        (binary.go_table(), machine.goroutine(Convention::Go), argument(0), argument(1))
    else {
        return Ok(None);
    };
    let functions = table.functions().filter_map(|function| {
        let name = function.name.strip_prefix(b"internal/").unwrap_or(function.name);
        let name = name.strip_prefix(b"sync.runtime_")?;
        (name == RELEASE || WAITS.contains(&name)).then_some((function.address, name == RELEASE))
    });
    let functions: Vec<_> = functions.collect();
    let (g, address) = (format!("g={g}:u64"), format!("address={address}:u64"));
    let fields =
        [vec![g.clone()], vec![address.clone()], vec![g, address, format!("again={again}:u8")]];
    let refuse =
        |why: &dyn std::fmt::Display| Error::input(format!("{}: {why}", file.name.display()));
    let mut places: [Vec<u64>; 3] = Default::default();
    for (start, is_release) in functions {
        let entry = binary.entry(start).map_err(|why| refuse(&why))?;
        places[if is_release { 1 } else { 2 }].push(entry.address);
        if !is_release {
            let endings = binary.endings(start).map_err(|why| refuse(&why))?;
            if endings.returns.is_empty() || !endings.jumps.is_empty() {
                return Err(refuse(&"the end of a wait for a mutex cannot be found"));
            }
            places[0].extend(endings.returns);
        }
    }
    if places.iter().any(Vec::is_empty) {
        return Ok(None);
    }
    let (path, mut probes) = (KernelPath::new(&file.path)?, Vec::new());
    for ((name, places), fields) in EVENTS.into_iter().zip(places).zip(fields) {
        let mut probe = ResolvedProbe::named(name.replace(':', "_"));
        for address in places {
            let offset = binary.offset_of_address(address);
            let offset = offset.ok_or_else(|| refuse(&"its table of functions is damaged"))?;
            let place = Probe::new(ProbeKind::User, "", format!("{}:{offset:#x}", path.text));
            probe.places.push(fields.iter().cloned().fold(place, Probe::argument));
        }
        probes.push(probe);
    }
    probes[0].paths.push(path);
    Ok(Some(probes))
}
