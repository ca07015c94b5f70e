//! Go's table of functions, with its lines and frame sizes, and what is captured of a Go thread.
#![no_main]
#![allow(dead_code)]

#[path = "../../crates/runtimes/src/go/capture.rs"]
mod capture;

use perfscope_symbols::GoTable;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let words: Vec<_> = data.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
    if let Some(capture::Capture { running, .. }) = capture::Capture::parse(&words) {
        running.word(running.frame_pointer);
        assert!(running.returns(running.frame_pointer).count() < words.len());
    }
    let Some(table) = GoTable::parse(data) else { return };
    for function in table.functions().take(64) {
        let address = function.address.wrapping_add(function.size / 2);
        if let Some(found) = table.function_at(address) {
            assert!(address - found.address < found.size);
        }
        table.frame_size(address);
        assert!(table.calls_at(address).count() <= 256);
    }
});
