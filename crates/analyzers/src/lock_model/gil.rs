//! Finds CPython's global lock by its address, as a stripped interpreter has no names for the functions that take it.
//!
//! It is the only part of the exported `_PyRuntime` that is waited on.

use std::ops::Range;

use perfscope_core::SideBand;
use perfscope_symbols::Location;
use rustc_hash::FxHashMap;

use crate::Context;

const MAX_FILES: usize = 1 << 14;

#[derive(Clone, Debug, Default)]
struct Process {
    /// An address in the code of its program, and one in that of its libpython.
    code: [Option<u64>; 2],
    /// Found when first asked for, and empty if it has no interpreter.
    runtime: Option<Range<u64>>,
}

#[derive(Debug, Default)]
pub(super) struct Interpreters {
    processes: FxHashMap<u32, Process>,
    /// How far from a place in a file the variable is, and its size.
    files: FxHashMap<Location, Option<(u64, u64)>>,
}

impl Interpreters {
    pub(super) fn observe(&mut self, record: &SideBand<'_>) {
        match *record {
            SideBand::Map(map) if map.executable && map.path.starts_with(b"/") => {
                let name = map.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
                let is_library = memchr::memmem::find(name, b".so").is_some();
                if !map.path.starts_with(b"//") && (!is_library || name.starts_with(b"libpython")) {
                    let process = self.processes.entry(map.pid).or_default();
                    process.code[usize::from(is_library)]
                        .get_or_insert(map.start.wrapping_add(map.len / 2));
                    process.runtime = None;
                }
            }
            SideBand::Fork { pid, parent_pid, .. } if pid != parent_pid => {
                let parent = self.processes.get(&parent_pid).cloned();
                self.processes.insert(pid, parent.unwrap_or_default());
            }
            SideBand::Name { pid, exec: true, .. } => _ = self.processes.remove(&pid),
            SideBand::Exit { pid, tid } if pid == tid => _ = self.processes.remove(&pid),
            _ => {}
        }
    }

    pub(super) fn is_gil(&mut self, pid: u32, address: u64, cx: &mut Context<'_>) -> bool {
        let Some(Process { code, runtime }) = self.processes.get_mut(&pid) else { return false };
        let find = |code: u64| {
            let symbolizer = cx.symbolizer();
            let place = symbolizer.locate(pid, code);
            if self.files.len() >= MAX_FILES {
                self.files.clear();
            }
            let (distance, size) = (*self.files.entry(place).or_insert_with(|| {
                let variable = symbolizer.binary(place)?.symbol_range("_PyRuntime")?;
                let distance = variable.start.wrapping_sub(symbolizer.virtual_address(place)?);
                Some((distance, variable.end - variable.start))
            }))?;
            let start = code.wrapping_add(distance);
            Some(start..start.saturating_add(size))
        };
        let search = || code.iter().flatten().copied().find_map(find).unwrap_or_default();
        runtime.get_or_insert_with(search).contains(&address)
    }
}
