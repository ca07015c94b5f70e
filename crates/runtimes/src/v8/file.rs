//! Recognizes V8 in a file, and takes from it what it tells of itself.

use std::collections::BTreeMap;
use std::ops::Bound;

use goblin::elf::section_header::{SHT_DYNSYM, SHT_SYMTAB};
use perfscope_core::Notice;
use perfscope_symbols::Arch;

use super::layout::{Layout, VERSIONS};
use super::natives::Builtins;
use crate::image::Image;
use crate::memory::Memory;

const VERSION: [&str; 2] = ["_ZN2v88internal7Version6major_E", "_ZN2v88internal7Version6minor_E"];
const THREAD_DATA: &str = "_ZN2v88internal34g_current_per_isolate_thread_data_E";
const BUILTINS: &str = "v8_Default_embedded_blob_code_";
/// Functions that give the address of the builtins: of those in the file, and of those that an isolate runs.
const GET_BUILTINS: &str = "_ZN2v88internal23DefaultEmbeddedBlobCodeEv";
const GET_OWN_BUILTINS: &str = "_ZNK2v88internal7Isolate18embedded_blob_codeEv";

struct Symbols<'a> {
    image: &'a Image<'a>,
    values: BTreeMap<&'a [u8], u64>,
}

/// `None` for a file without V8.
pub(super) fn read(image: &Image<'_>) -> Option<Result<(Layout, Builtins), Notice>> {
    let wanted = ["v8dbg_", VERSION[0], VERSION[1], THREAD_DATA, GET_BUILTINS, GET_OWN_BUILTINS];
    let mut symbols = Symbols { image, values: image.symbols(SHT_DYNSYM, &wanted).collect() };
    let version = [image.u32(symbols.get(VERSION[0])?)?, image.u32(symbols.get(VERSION[1])?)?];
    let is_known = VERSIONS.contains(&version) && Arch::host() == Arch::X86_64;
    // Node.js 24 exports few of V8's own symbols.
    if is_known && symbols.get(THREAD_DATA).is_none() {
        symbols
            .values
            .extend(image.symbols(SHT_SYMTAB, &[THREAD_DATA, BUILTINS, GET_OWN_BUILTINS]));
    }
    let found = symbols.layout(version).zip(symbols.builtins()).filter(|_| is_known);
    Some(found.ok_or_else(|| {
        let ([major, minor], path) = (version, image.binary.path().display());
        let cure = match is_known && symbols.get(THREAD_DATA).is_none() {
            true => "it has been stripped of its symbols, which the builds from nodejs.org keep",
            false => "it reads Node.js 20, 22 and 24 on x86-64",
        };
        let text = format!(
            "stacks have no JavaScript frames: {path} is a build of V8 {major}.{minor} that perfscope cannot read; \
             {cure}, and `node --perf-basic-prof` names compiled functions in any build"
        );
        Notice::new("runtime_unknown", text)
    }))
}

impl Symbols<'_> {
    fn get(&self, name: &str) -> Option<u64> {
        self.values.get(name.as_bytes()).copied()
    }

    fn layout(&self, version: [u32; 2]) -> Option<Layout> {
        let constant = |start: &str| {
            let start = format!("v8dbg_{start}").into_bytes();
            let later = (Bound::Included(&*start), Bound::Unbounded);
            let (name, &address) = self.values.range::<[u8], _>(later).next()?;
            self.image.u32(address).filter(|_| name.starts_with(&start))
        };
        // `mov N(%rdi), %rax`
        let (builtins, _) = self.operand(GET_OWN_BUILTINS, &[0x48, 0x8b, 0x87])?;
        Layout::of(version, [self.get(THREAD_DATA)?, builtins as u64], constant)
    }

    fn builtins(&self) -> Option<Builtins> {
        // `lea N(%rip), %rax`, or else `mov $N, %eax`
        let address = self.get(BUILTINS).or_else(|| {
            match self.operand(GET_BUILTINS, &[0x48, 0x8d, 0x05]) {
                Some((distance, end)) => end.checked_add_signed(distance),
                None => Some(self.operand(GET_BUILTINS, &[0xb8])?.0 as u64),
            }
        })?;
        Some(Builtins { address, offset: self.image.binary.offset_of_address(address)? })
    }

    /// The four bytes that follow an opcode near the start of a tiny function, and the address after them.
    fn operand(&self, function: &str, opcode: &[u8]) -> Option<(i64, u64)> {
        let (start, mut code) = (self.get(function)?, [0u8; 16]);
        self.image.read(start, &mut code)?;
        let at = code.windows(opcode.len()).position(|bytes| bytes == opcode)? + opcode.len();
        let operand = code.u32(at as u64)?.cast_signed();
        Some((operand.into(), start.checked_add(at as u64 + 4)?))
    }
}
