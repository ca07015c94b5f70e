//! What is read from a Go process to find its waiting goroutines: code, the table of semaphores, and stacks.
//!
//! The reader is private to `perfscope-runtimes`, so its file is compiled here.
#![no_main]
#![allow(dead_code)]

#[path = "../../crates/runtimes/src/memory.rs"]
mod memory;
#[path = "../../crates/runtimes/src/go/parked.rs"]
mod parked;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for start in [0, u64::MAX - 8] {
        assert!(parked::addresses_taken(start, data).count() <= data.len());
    }
    let memory = Bytes(data);
    for [goroutine, _] in parked::waiters(&memory, 0).into_iter().take(8) {
        assert!(parked::returns(&memory, goroutine).is_none_or(|frames| frames.len() <= 128));
    }
});

struct Bytes<'a>(&'a [u8]);

impl memory::Memory for Bytes<'_> {
    fn read(&self, address: u64, out: &mut [u8]) -> Option<()> {
        self.0.read(address, out)
    }
}
