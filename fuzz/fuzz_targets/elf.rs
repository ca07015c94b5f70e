//! ELF files: symbols, notes, PLT entries, DWARF, and unwinding by their tables.
#![no_main]

use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use perfscope_symbols::{Binary, DebugSearch, Mapping, Registers, Symbolizer};

/// `O_TMPFILE`, whose value differs by architecture.
const UNNAMED: i32 = 0o20000000 | if cfg!(target_arch = "aarch64") { 0o40000 } else { 0o200000 };

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(mut binary) = Binary::from_bytes(data.to_vec(), DebugSearch::beside_binary()) else {
        return;
    };
    binary.sdt_probes();
    binary.dependencies();
    binary.defines(<[u8]>::is_empty);
    let functions = binary.functions();
    for function in functions.iter().take(16) {
        for frame in &binary.resolve(function.address.wrapping_add(function.size / 2)) {
            frame.full_name();
        }
    }

    let mut file = std::fs::File::options()
        .write(true)
        .custom_flags(UNNAMED)
        .open(std::env::temp_dir())
        .unwrap();
    file.write_all(data).unwrap();
    let mut symbolizer = Symbolizer::builder().search(DebugSearch::beside_binary()).build();
    symbolizer.map(
        1,
        &Mapping::new(0, 1 << 32, 0, format!("/proc/self/fd/{}", file.as_raw_fd()).as_bytes()),
    );
    let arch = binary.arch();
    for offset in functions.iter().take(16).filter_map(|function| function.file_offset) {
        let registers =
            Registers::from_perf(arch, Registers::perf_mask(arch), [offset.wrapping_add(4); 33]);
        symbolizer.unwind(1, &registers, data, &mut Vec::new());
    }
});
