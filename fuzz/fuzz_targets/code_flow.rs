//! The walk through a function's code that finds its returns and the places where a probe is safe.
#![no_main]

use perfscope_symbols::{Binary, DebugSearch};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(mut binary) = Binary::from_bytes(data.to_vec(), DebugSearch::beside_binary()) else {
        return;
    };
    for function in binary.functions().iter().take(16) {
        let middle = function.address.wrapping_add(function.size / 2);
        binary.is_function_start(function.address);
        binary.versions(function.address);
        binary.frame_address(middle);
        let _ = (binary.entry(function.address), binary.endings(function.address));
        binary.emulated_entry(function.address, &[5, 4]);
        binary.last_jumps(function.address);
        let _ = (binary.check_instruction(middle), binary.breakpoint_for(middle));
    }
});
