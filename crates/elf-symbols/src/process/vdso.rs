//! The vDSO, which the kernel maps into every process and which has no file.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::OnceLock;

use perfscope_base::proc;

use crate::elf::Elf;

pub(crate) const NAME: &str = "[vdso]";

/// A copy of our own, which is also that of every 64-bit process on this kernel.
pub(crate) fn own() -> Option<&'static Elf> {
    static OWN: OnceLock<Option<Elf>> = OnceLock::new();
    let read = || {
        let mapping =
            proc::own_regions().into_iter().find(|region| region.path == NAME.as_bytes())?;
        let mut image = vec![0; usize::try_from(mapping.len).ok()?];
        File::open("/proc/self/mem").ok()?.read_exact_at(&mut image, mapping.start).ok()?;
        Elf::parse(image.into(), Path::new(NAME)).ok()
    };
    OWN.get_or_init(read).as_ref()
}
