//! The vDSO, which the kernel maps into every process and which has no file.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::OnceLock;

use super::mapping::parse_maps;
use crate::elf::Elf;

pub(crate) const NAME: &str = "[vdso]";

/// A copy of our own, which is also that of every 64-bit process on this kernel.
pub(crate) fn own() -> Option<&'static Elf> {
    static OWN: OnceLock<Option<Elf>> = OnceLock::new();
    let read = || {
        let maps = fs::read("/proc/self/maps").ok()?;
        let mapping = parse_maps(&maps).find(|mapping| mapping.path() == Path::new(NAME))?;
        let mut image = vec![0; usize::try_from(mapping.size()).ok()?];
        File::open("/proc/self/mem").ok()?.read_exact_at(&mut image, mapping.start()).ok()?;
        Elf::parse(image.into(), Path::new(NAME)).ok()
    };
    OWN.get_or_init(read).as_ref()
}
