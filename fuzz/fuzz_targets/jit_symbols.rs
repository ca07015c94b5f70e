//! Perf maps, jitdump files and lines of `/proc/PID/maps`.
#![no_main]

use perfscope_symbols::{JitSymbols, Mapping};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    Mapping::from_maps_line(data);
    let mut symbols = JitSymbols::default();
    assert!(symbols.read_perf_map(data) <= data.len());
    // A file that is still being written arrives in parts.
    if let Some(used) = symbols.read_jitdump(&data[..data.len() / 2]) {
        assert!(symbols.read_jitdump(&data[used..]).is_none_or(|more| used + more <= data.len()));
    }
    for address in [0, 0x1000, 0x1008, 0x2000, u64::MAX] {
        assert!(symbols.find(address).is_none_or(|frame| frame.offset() <= address));
    }
});
