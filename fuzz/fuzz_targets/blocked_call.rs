//! A thread's `/proc/PID/syscall`.
#![no_main]

use perfscope_core::UnderWay;

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    if let Some(thread) = UnderWay::from_syscall_file(text) {
        assert!(thread.call.is_none() || thread.program_counter != 0);
    }
});
