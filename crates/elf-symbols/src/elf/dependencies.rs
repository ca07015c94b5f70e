//! What a file asks of the dynamic loader.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use goblin::elf::Sym;

use super::symbols::RawTable;
use super::{Elf, consts, split_c_string};
use crate::Binary;

/// No loader copes with more entries, and each can point at one huge string.
const MAX_ENTRIES: usize = 4096;
const MAX_PATH: usize = 4096;

/// The files that are loaded with a program or library.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dependencies {
    /// The dynamic loader. A static program has none, and nor do most libraries.
    pub interpreter: Option<PathBuf>,
    /// The libraries that it needs, by name or by path.
    pub needed: Vec<PathBuf>,
    /// The folders of its `RPATH` and `RUNPATH`, with `$ORIGIN` as it is written.
    pub search_paths: Vec<PathBuf>,
    /// Whether it is a program, and not a library or an object file.
    pub is_program: bool,
}

impl Binary {
    /// What is loaded with it.
    pub fn dependencies(&self) -> Dependencies {
        let elf = &self.elf;
        let text = |bytes: &[u8]| split_c_string(&bytes[..bytes.len().min(MAX_PATH)]).0.to_vec();
        let path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
        let tags = elf.dynamic_tags();
        let values = |wanted: u64| {
            tags.iter().filter(move |(tag, _)| *tag == wanted).map(|(_, value)| *value)
        };
        let strings = values(consts::DT_STRTAB).next().and_then(|address| elf.bytes_from(address));
        let string = |offset: u64| Some(text(strings.as_ref()?.get(offset.try_into().ok()?..)?));
        let lists = values(consts::DT_RPATH).take(1).chain(values(consts::DT_RUNPATH).take(1));
        let folders =
            |list: Vec<u8>| list.split(|&byte| byte == b':').map(path).collect::<Vec<_>>();
        let interpreter = elf.segments.iter().find(|segment| segment.kind == consts::PT_INTERP);
        let interpreter = interpreter.and_then(|it| elf.bytes.slice(it.offset, it.file_size));
        let is_pie = values(consts::DT_FLAGS_1).any(|bits| bits & consts::DF_1_PIE != 0);
        let has_name = values(consts::DT_SONAME).next().is_some();
        Dependencies {
            is_program: !elf.is_relocatable
                && (is_pie || tags.is_empty() || interpreter.is_some() && !has_name),
            interpreter: interpreter.map(|bytes| path(&text(&bytes))),
            needed: values(consts::DT_NEEDED).filter_map(string).map(|name| path(&name)).collect(),
            search_paths: lists.filter_map(string).flat_map(folders).collect(),
        }
    }

    /// Whether this file itself has a function whose raw name is `wanted`. It builds no table.
    pub fn defines(&self, wanted: impl Fn(&[u8]) -> bool) -> bool {
        self.elf.has_symbol(is_function, &wanted)
    }

    /// Whether it takes a symbol whose raw name is `wanted` from another file.
    pub fn imports(&self, wanted: impl Fn(&[u8]) -> bool) -> bool {
        self.elf.has_symbol(is_import, &wanted)
    }
}

impl Elf {
    /// The tags and values of the dynamic segment.
    pub(crate) fn dynamic_tags(&self) -> Vec<(u64, u64)> {
        let segment = self.segments.iter().find(|segment| segment.kind == consts::PT_DYNAMIC);
        let Some(dynamic) = segment.and_then(|it| self.bytes.slice(it.offset, it.file_size)) else {
            return Vec::new();
        };
        let entries = dynamic.chunks_exact(2 * self.word_size()).take(MAX_ENTRIES);
        entries
            .filter_map(|entry| Some((self.word(entry)?, self.word(&entry[self.word_size()..])?)))
            .collect()
    }

    /// Whether the instruction at `address` is a direct jump to the start of a function.
    pub(crate) fn is_tail_call(&self, address: u64) -> bool {
        let distance = match (self.machine, self.bytes_from(address).as_deref()) {
            (consts::EM_X86_64, Some(&[0xe9, a, b, c, d, ..])) => {
                i64::from(i32::from_le_bytes([a, b, c, d])) + 5
            }
            (consts::EM_AARCH64, Some(&[a, b, c, d, ..])) if d >> 2 == 5 && address & 3 == 0 => {
                i64::from(i32::from_le_bytes([a, b, c, d]) << 6 >> 4)
            }
            _ => return false,
        };
        let target = address.wrapping_add_signed(distance);
        let is_whole = |name: &[u8]| memchr::memmem::find(name, b".cold").is_none();
        self.has_symbol(|entry| is_function(entry) && entry.st_value == target, &is_whole)
    }

    fn has_symbol(&self, is_it: impl Fn(&Sym) -> bool, wanted: &dyn Fn(&[u8]) -> bool) -> bool {
        let tables = [consts::SHT_DYNSYM, consts::SHT_SYMTAB].map(|kind| RawTable::new(self, kind));
        tables.iter().flatten().any(|table| {
            let entries = table.entries();
            entries
                .iter()
                .filter(&is_it)
                .filter_map(|entry| table.strings.get(entry.st_name..))
                .any(|name| wanted(split_c_string(&name[..name.len().min(MAX_PATH)]).0))
        })
    }
}

fn is_import(entry: &Sym) -> bool {
    entry.st_shndx == consts::SHN_UNDEF as usize
}

fn is_function(entry: &Sym) -> bool {
    !is_import(entry) && matches!(entry.st_type(), consts::STT_FUNC | consts::STT_GNU_IFUNC)
}
