//! Which files hold a runtime. Each is looked at once.

use std::rc::Rc;

use perfscope_core::Mapping;
use perfscope_symbols::{Binary, Symbolizer};
use rustc_hash::FxHashMap;

use crate::RUNTIMES;
use crate::image::Image;
use crate::runtime::Detected;

const MAX_FILES: usize = 1 << 14;

/// An inode and a path: an inode number alone is reused, and a device's differs between sources.
type FileKey = (u64, Box<[u8]>);

/// A file that holds a runtime.
pub(crate) struct Build {
    pub(crate) language: &'static str,
    /// Tells its captures from those that another build's settings made. It is never 0.
    pub(crate) tag: u32,
    pub(crate) runtime: Detected,
    binary: Binary,
}

impl Build {
    /// How far above the file's own addresses a process has mapped it.
    pub(crate) fn bias(&self, mapping: &Mapping<'_>) -> Option<u64> {
        // A mapping begins and ends at a page, where its segment need not.
        let mut inside =
            (0..(mapping.len >> 12).min(16)).rev().map(|page| page << 12).chain([0xfff]);
        inside.find_map(|at| {
            let address = self.binary.address_of_offset(mapping.file_offset + at)?;
            Some((mapping.start + at).wrapping_sub(address))
        })
    }
}

#[derive(Default)]
pub(crate) struct Files {
    known: FxHashMap<FileKey, Option<Rc<Build>>>,
    /// By build id, or else by size and inode.
    tags: FxHashMap<Vec<u8>, u32>,
}

impl Files {
    /// The runtime in a mapped file.
    pub(crate) fn mapped(
        &mut self,
        mapping: &Mapping<'_>,
        symbolizer: &mut Symbolizer,
    ) -> Option<Rc<Build>> {
        let (.., inode) = mapping.inode?;
        if is_library(mapping.path) && !is_wanted_library(file_name(mapping.path)) {
            return None;
        }
        let key = (inode, Box::from(mapping.path));
        if let Some(known) = self.known.get(&key) {
            return known.clone();
        }
        symbolizer.map(mapping.pid, &for_symbolizer(mapping));
        let binary = symbolizer.binary(symbolizer.locate(mapping.pid, mapping.start));
        // A file that could not be opened may be there for the next process.
        let build = binary.map(|binary| self.inspect(binary, inode));
        symbolizer.exec(mapping.pid);
        if self.known.len() >= MAX_FILES {
            self.known.clear();
        }
        self.known.entry(key).or_insert(build?).clone()
    }

    pub(crate) fn inspect(&mut self, binary: &mut Binary, inode: u64) -> Option<Rc<Build>> {
        let mut image = Image::new(binary)?;
        let (language, runtime) =
            RUNTIMES.iter().find_map(|kind| Some((kind.language, (kind.detect)(&mut image)?)))?;
        let identity = match binary.build_id() {
            Some(id) => id.as_bytes().to_vec(),
            None => [inode, binary.bytes().len() as u64].map(u64::to_le_bytes).concat(),
        };
        let next = self.tags.len() as u32 + 1;
        let tag = *self.tags.entry(identity).or_insert(next);
        Some(Rc::new(Build { language, tag, runtime, binary: binary.share() }))
    }
}

fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

pub(crate) fn is_library(path: &[u8]) -> bool {
    let mut extensions = file_name(path).split(|&byte| byte == b'.' || byte == b' ').skip(1);
    extensions.any(|extension| extension == b"so")
}

pub(crate) fn is_wanted_library(file_name: &[u8]) -> bool {
    RUNTIMES.iter().any(|kind| (kind.is_library)(file_name))
}

pub(crate) fn for_symbolizer(map: &Mapping<'_>) -> perfscope_symbols::Mapping {
    let (major, minor, inode) = map.inode.unwrap_or_default();
    let mapping = perfscope_symbols::Mapping::new(map.start, map.len, map.file_offset, map.path);
    let generation = map.inode_generation.into_iter();
    generation
        .fold(mapping.inode(major, minor, inode), perfscope_symbols::Mapping::inode_generation)
}
