//! Names for generated code that is no method: intrinsics, dispatch, and the ways into the JVM's own code.

use std::ops::Range;

use perfscope_core::Language;
use perfscope_symbols::Binary;
use rustc_hash::FxHashMap;

use super::tables::text;
use crate::frames::{FrameNumber, MixedStack};
use crate::memory::Memory;
use crate::runtime::Process;

const MAX_STUBS: usize = 4096;
/// Stands for their source file.
const MODULE: &str = "[stub]";

/// The JVM's library.
pub(super) struct Library {
    binary: Binary,
    /// Where its list of routines begins, once that has been looked for. Only its symbol table says.
    list: Option<Option<u64>>,
}

impl Library {
    pub(super) fn new(binary: Binary) -> Self {
        Self { binary, list: None }
    }
}

/// Those of one process.
#[derive(Clone, Default)]
pub(super) struct Stubs {
    /// By the address of a blob's name: its frame, and whether it holds many routines.
    blobs: FxHashMap<u64, (FrameNumber, bool)>,
    /// They are never freed.
    routines: Vec<(Range<u64>, FrameNumber)>,
    newest: u64,
}

impl Stubs {
    pub(super) fn number(
        &mut self,
        [name, address]: [u64; 2],
        library: &mut Library,
        process: Process<'_>,
        out: &mut MixedStack<'_>,
    ) -> FrameNumber {
        if self.blobs.len() >= MAX_STUBS {
            self.blobs.clear();
        }
        let (blob, has_routines) = *self.blobs.entry(name).or_insert_with(|| {
            // A name that is not in the file may have been freed.
            let offset = library.binary.offset_of_address(name.wrapping_sub(process.bias));
            let name = offset.and_then(|offset| text(library.binary.bytes(), offset));
            let name = name.as_deref().unwrap_or("stub");
            (out.number(Language::Java, name, MODULE, 0), name.starts_with("StubRoutines"))
        });
        if !has_routines {
            return blob;
        }
        if self.routine(address).is_none() {
            self.read_routines(library, process, out);
        }
        self.routine(address).unwrap_or(blob)
    }

    fn routine(&self, address: u64) -> Option<FrameNumber> {
        self.routines.iter().find(|(code, _)| code.contains(&address)).map(|&(_, number)| number)
    }

    /// A `StubCodeDesc` begins with the one made before it, its group, its name, and the start and end of its code.
    fn read_routines(
        &mut self,
        library: &mut Library,
        Process { memory, bias }: Process<'_>,
        out: &mut MixedStack<'_>,
    ) -> Option<()> {
        let Library { binary, list } = library;
        let list =
            (*list.get_or_insert_with(|| binary.symbol_address("_ZN12StubCodeDesc5_listE")))?;
        let mut next = memory.u64(list.wrapping_add(bias)).filter(|&it| it != self.newest)?;
        self.newest = next;
        self.routines.clear();
        while next != 0 && self.routines.len() < MAX_STUBS {
            let mut bytes = [0; 40];
            memory.read(next, &mut bytes)?;
            let field = |index: u64| bytes.as_slice().u64(8 * index);
            let number = out.number(Language::Java, &text(memory, field(2)?)?, MODULE, 0);
            self.routines.push((field(3)?..field(4)?, number));
            next = field(0)?;
        }
        Some(())
    }
}
