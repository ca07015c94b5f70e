//! An address, then an ELF core file to read it from.
#![no_main]

use perfscope_analyzers::system::KernelMemory;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((address, file)) = data.split_first_chunk() else { return };
    if let Ok(mut memory) = KernelMemory::new(std::io::Cursor::new(file)) {
        let _ = memory.read(u64::from_le_bytes(*address), &mut [0; 16]);
    }
});
