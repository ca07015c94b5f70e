//! What is read from a Node.js process: its layout, a capture, a function with its source, and what code has inlined.
//!
//! The readers are private to `perfscope-runtimes`, so their files are compiled here.
#![no_main]
#![allow(dead_code)]

#[path = "../../crates/runtimes/src/v8/capture.rs"]
mod capture;
#[path = "../../crates/runtimes/src/v8/function.rs"]
mod function;
#[path = "../../crates/runtimes/src/v8/inlines.rs"]
mod inlines;
#[path = "../../crates/runtimes/src/v8/layout.rs"]
mod layout;
#[path = "../../crates/runtimes/src/v8/maglev.rs"]
mod maglev;
#[path = "../../crates/runtimes/src/memory.rs"]
mod memory;

use capture::{Capture, Step};
use layout::Layout;
use memory::Memory;

/// Repeats its bytes at every address, so that each pointer leads somewhere.
struct Everywhere<'a>(&'a [u8]);

impl Memory for Everywhere<'_> {
    fn read(&self, address: u64, out: &mut [u8]) -> Option<()> {
        self.0.read(address.checked_rem(self.0.len() as u64)?, out)
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for is_told in [false, true] {
        let constant = |name: &str| match name {
            "TaggedSizeLog2" => Some(3),
            _ => data.u32(name.len() as u64).filter(|_| is_told),
        };
        let layout = Layout::of([11, 3], [0; 2], constant).expect("the version is known");
        assert!(layout.settings().len() <= 63);
        if let Some(function) = function::Function::parse(data) {
            function.line(&function.line_ends(&layout, &Everywhere(data)).unwrap_or_default());
        }
    }

    // The head of the description, its first table and its second.
    let part = |key: u64| match key {
        1 => data.get(..80),
        ..35 => data.get(80..),
        _ => data.get(160..),
    };
    if let Some(inlines) = inlines::Inlines::parse(1, part) {
        for address in (0..64).chain([u64::MAX]) {
            // No chain of inlined calls goes in a circle.
            assert!(inlines.at(address).count() <= inlines.len() + 1);
        }
    }

    let words = Vec::from_iter(data.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
    for step in Capture::parse(&words).iter().flat_map(Capture::steps) {
        if let Step::Natives(natives) = step {
            assert!(natives.returns(0).count() <= words.len());
        }
    }
});
