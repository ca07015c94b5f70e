//! Names and instructions from stored files, with the builds used last kept at hand.

use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use perfscope_core::{Error, ErrorKind, Result};
use perfscope_symbols::{Binary, DebugSearch, Frame};

use super::Service;
use super::store::path_of;
use crate::file_key::{FileId, Kinds};
use crate::wire::{Function, Instruction, Location};

/// Each holds two descriptors.
const MAX_BUILDS: usize = 128;

/// Least recently used first.
#[derive(Default)]
pub(super) struct Cache(Mutex<Vec<Arc<Symbols>>>);

pub(super) struct Symbols {
    /// The build, and which of its files these are. When a better file comes, this no longer matches.
    source: (FileId, Kinds, Option<Kinds>),
    bytes: u64,
    binary: Mutex<Binary>,
    /// They may have no name but their descriptor's.
    _files: Vec<File>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Service {
    /// `None` if the store lacks the build.
    pub(super) async fn symbols(&self, id: &FileId) -> Result<Option<Arc<Symbols>>> {
        let build = self.store.build(id).await?;
        let Some(main) = build.file_with(Kinds::CODE).or(build.debug_file()) else {
            return Ok(None);
        };
        let debug = build.debug_file().filter(|&debug| debug != main && !main.covers(Kinds::DWARF));
        let source = (id.clone(), main, debug);
        let known = lock(&self.symbols.0).iter().find(|known| known.source == source).cloned();
        let symbols = match known {
            Some(symbols) => symbols,
            None => {
                let mut files = vec![self.store.fetch(id, main).await?];
                if let Some(debug) = debug {
                    files.push(self.store.fetch(id, debug).await?);
                }
                let search = DebugSearch::only(files[1..].iter().map(path_of));
                let binary = Binary::open_with(path_of(&files[0]), search).map_err(|cause| {
                    Error::new(
                        ErrorKind::Input,
                        format!("files/{id}/{main} in the store is damaged: {cause}"),
                    )
                })?;
                self.metrics.symbol_loads.add(1);
                let used =
                    build.files.iter().filter(|file| file.0 == main || Some(file.0) == debug);
                let bytes = used.map(|file| file.1).sum();
                Arc::new(Symbols { source, bytes, binary: Mutex::new(binary), _files: files })
            }
        };
        let mut cached = lock(&self.symbols.0);
        cached.retain(|known| known.source.0 != *id);
        cached.push(Arc::clone(&symbols));
        while cached.len() > MAX_BUILDS
            || cached.iter().map(|known| known.bytes).sum::<u64>() > self.options.cache_bytes
        {
            cached.remove(0);
        }
        Ok(Some(symbols))
    }
}

impl Symbols {
    /// Fills in a location's functions, where the file knows them.
    pub(super) fn name(&self, location: &mut Location, inlines: bool, lines: bool) {
        let mut binary = lock(&self.binary);
        let real = binary.function_at(location.address);
        location.function_address = real.as_ref().map_or(0, |function| function.address);
        let is_go = binary.go_table().is_some_and(|go| go.function_at(location.address).is_some());
        let inlines = inlines || is_go;
        if !inlines && !lines {
            let named =
                real.map(|function| Function { name: function.name.into(), ..Function::default() });
            location.functions = named.into_iter().collect();
            return;
        }
        let describe = |function: &Frame, place: &Frame| {
            let (file, line) = place.file().zip(place.line()).filter(|_| lines).unwrap_or_default();
            Function { name: function.name().unwrap_or_default().into(), file: file.into(), line }
        };
        let frames = binary.resolve(location.address);
        location.functions = match inlines {
            true => frames.iter().map(|frame| describe(frame, frame)).collect(),
            false => vec![describe(frames.function(), frames.innermost())],
        };
    }

    pub(super) fn disassemble(&self, address: u64) -> Result<Vec<Instruction>, String> {
        const MAX_FUNCTION_BYTES: u64 = 4 << 20;
        let mut binary = lock(&self.binary);
        let function = binary.function_at(address).ok_or("the symbol table lacks the function")?;
        if function.size > MAX_FUNCTION_BYTES {
            return Err(format!("the function has more than {MAX_FUNCTION_BYTES} bytes"));
        }
        let instructions = binary.disassemble(&function).map_err(|error| match error {
            perfscope_symbols::Error::Disassembly { reason, .. } => reason,
            other => other.to_string(),
        })?;
        let describe = |perfscope_symbols::Instruction { address, bytes, text, frames, .. }| {
            let (file, line) =
                frames.innermost().file().zip(frames.innermost().line()).unwrap_or_default();
            Instruction { address, size: bytes.len() as u32, text, file: file.into(), line }
        };
        Ok(instructions.into_iter().map(describe).collect())
    }
}
