//! The DWARF sections of a binary, and of the files that they refer to: dwz, `.dwo` and `.dwp`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use gimli::{Dwarf, DwarfPackage, DwarfPackageSections, DwarfSections, RunTimeEndian, SectionId};

use rustc_hash::FxHashSet;

use super::Reader;
use crate::bytes::Bytes;
use crate::elf::compressed::unpacking_cap;
use crate::elf::{Elf, split_c_string};
use crate::notices::Notices;
use crate::{BuildId, DebugSearch, Error, Notice};

pub(super) struct Sections {
    /// The file that holds the DWARF.
    pub(super) path: PathBuf,
    binary_path: PathBuf,
    search: DebugSearch,
    endian: RunTimeEndian,
    /// A linker gives the code that it discards addresses near 0, which are below this.
    pub(super) lowest_code: u64,
    main: DwarfSections<Bytes>,
    supplement: Option<DwarfSections<Bytes>>,
    package: OnceLock<Option<DwarfPackageSections<Bytes>>>,
    /// One for each unit.
    objects: Vec<OnceLock<Option<Box<DwarfSections<Bytes>>>>>,
    unpacked_bytes: AtomicUsize,
    object_files: Mutex<ObjectFiles>,
}

/// The `.dwo` files that have been read. They share one cap, as any number of units can name the same file.
#[derive(Default)]
struct ObjectFiles {
    fingerprints: FxHashSet<u64>,
    bytes: u64,
    unpacked_bytes: u64,
}

impl ObjectFiles {
    fn admit(&mut self, file: &Elf) -> bool {
        if self.fingerprints.insert(file.fingerprint) {
            self.bytes += file.bytes.len() as u64;
        }
        let wanted = self.unpacked_bytes.saturating_add(file.unpacked_size());
        let fits = wanted <= unpacking_cap(self.bytes);
        if fits {
            self.unpacked_bytes = wanted;
        }
        fits
    }
}

impl Sections {
    pub(super) fn load(
        elf: &Elf,
        binary_path: &Path,
        search: &DebugSearch,
        notices: &mut Notices,
    ) -> Result<Self, Error> {
        let code = elf.sections.iter().filter(|section| section.is_code() && section.size != 0);
        let mut sections = Self {
            path: elf.path.clone(),
            binary_path: binary_path.to_owned(),
            search: search.clone(),
            endian: elf.endian,
            lowest_code: code.map(|section| section.address).min().unwrap_or(1),
            main: DwarfSections::default(),
            supplement: None,
            package: OnceLock::new(),
            objects: Vec::new(),
            unpacked_bytes: AtomicUsize::new(0),
            object_files: Mutex::default(),
        };
        sections.main = DwarfSections::load(|id| sections.read(elf, id, false))?;
        if let Some(file) = find_supplement(elf, search, notices) {
            sections.supplement = Some(DwarfSections::load(|id| sections.read(&file, id, false))?);
        }
        let count = sections.dwarf().units().map_while(Result::ok).count();
        sections.objects.resize_with(count, OnceLock::new);
        Ok(sections)
    }

    fn read(&self, elf: &Elf, id: SectionId, is_split: bool) -> Result<Bytes, Error> {
        use SectionId::{
            DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugNames, DebugTypes,
        };
        // Unpacking what names and lines do not need would double the time. A package's index
        // has offsets into all its sections, though.
        let is_needed = is_split
            || !matches!(
                id,
                DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames | DebugTypes
            );
        let Some(name) =
            if is_split { id.dwo_name() } else { Some(id.name()) }.filter(|_| is_needed)
        else {
            return Ok(Bytes::default());
        };
        let (bytes, unpacked) = elf.debug_section(name)?;
        self.unpacked_bytes.fetch_add(unpacked, Relaxed);
        Ok(bytes)
    }

    pub(super) fn dwarf(&self) -> Dwarf<Reader<'_>> {
        self.main.borrow_with_sup(self.supplement.as_ref(), |bytes| Reader::new(bytes, self.endian))
    }

    /// The `.dwp` file beside the binary or its debug file.
    pub(super) fn package(&self) -> Option<DwarfPackage<Reader<'_>>> {
        let load = || {
            let real_path = self.binary_path.canonicalize().unwrap_or_default();
            let paths = [&self.binary_path, &real_path, &self.path]
                .map(|path| path.with_added_extension("dwp"));
            let elf = paths
                .iter()
                .flat_map(|path| self.search.places(path))
                .find_map(|path| Elf::open(&path).ok())?;
            DwarfPackageSections::load(|id| self.read(&elf, id, true).map_err(|_| gimli::Error::Io))
                .ok()
        };
        let sections = self.package.get_or_init(load).as_ref()?;
        sections.borrow(|bytes| Reader::new(bytes, self.endian), Reader::new(&[], self.endian)).ok()
    }

    /// The `.dwo` file of a unit: where it was built, or else beside the binary.
    pub(super) fn object(
        &self,
        unit: usize,
        build_folder: &[u8],
        name: &[u8],
    ) -> Option<Dwarf<Reader<'_>>> {
        let load = || {
            let (name, beside) = (path_of(name), self.binary_path.parent()?);
            let paths = [
                path_of(build_folder).join(name),
                beside.join(name),
                beside.join(name.file_name()?),
            ];
            let elf = paths
                .iter()
                .flat_map(|path| self.search.places(path))
                .find_map(|path| Elf::open(&path).ok())?;
            self.object_files.lock().ok()?.admit(&elf).then_some(())?;
            DwarfSections::load(|id| self.read(&elf, id, true)).ok().map(Box::new)
        };
        Some(
            self.objects
                .get(unit)?
                .get_or_init(load)
                .as_deref()?
                .borrow(|bytes| Reader::new(bytes, self.endian)),
        )
    }

    pub(super) fn unpacked_bytes(&self) -> usize {
        self.unpacked_bytes.load(Relaxed)
    }
}

fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// The file to which dwz has moved what several binaries share.
pub(crate) fn find_supplement(
    elf: &Elf,
    search: &DebugSearch,
    notices: &mut Notices,
) -> Option<Elf> {
    // `.gnu_debugaltlink` is a path and a build id. DWARF 5's `.debug_sup` has three bytes before
    // the path, and after it a length and a checksum, which the other file repeats.
    let link_of = |elf: &Elf| {
        let section = |name| elf.stored(elf.section(name)?);
        let (link, skipped) = section(".gnu_debugaltlink")
            .map(|link| (link, (0, 0)))
            .or_else(|| Some((section(".debug_sup")?, (3, 1))))?;
        let (name, rest) = split_c_string(link.get(skipped.0..)?);
        Some((path_of(name).to_owned(), BuildId::new(rest.get(skipped.1..)?)?))
    };
    let (name, id) = link_of(elf)?;
    let real_path = elf.path.canonicalize().unwrap_or_default();
    let paths =
        [&elf.path, &real_path].into_iter().filter_map(|path| Some(path.parent()?.join(&name)));
    let is_right = |file: &Elf| {
        file.has_build_id(&id)
            || (file.build_id.is_none() && link_of(file).is_some_and(|(_, own)| own == id))
    };
    let by_path = paths
        .flat_map(|path| search.places(&path))
        .filter_map(|path| Elf::open(&path).ok())
        .find(is_right);
    let found = by_path.or_else(|| search.debug_file_by_id(id, notices));
    if found.is_none() {
        notices.add(Notice::new("debug_file_missing", format!("{} needs {} (build id {id}), which is missing, so some inlined functions have no names", elf.path.display(), name.display())));
    }
    found
}
