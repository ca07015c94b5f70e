//! What is read from a HotSpot process: its tables, its code cache's layout, its methods, and the walker's captures.
//!
//! The readers are private to `perfscope-runtimes`, so their files are compiled here.
#![no_main]
#![allow(dead_code)]

#[path = "../../crates/runtimes/src/hotspot/capture.rs"]
mod capture;
#[path = "../../crates/runtimes/src/hotspot/layout.rs"]
mod layout;
#[path = "../../crates/runtimes/src/memory.rs"]
mod memory;
#[path = "../../crates/runtimes/src/hotspot/method.rs"]
mod method;
#[path = "../../crates/runtimes/src/hotspot/tables.rs"]
mod tables;

use layout::{Layout, Vm};
use memory::Memory;
use tables::Tables;

/// Repeats its bytes at every address, so that each pointer leads somewhere.
struct Everywhere<'a>(&'a [u8]);

impl Memory for Everywhere<'_> {
    fn read(&self, address: u64, out: &mut [u8]) -> Option<()> {
        self.0.read(address.checked_rem(self.0.len() as u64)?, out)
    }
}

/// Every name that the readers look up stands between quotes in their source.
fn names() -> impl Iterator<Item = &'static str> {
    let sources = [
        include_str!("../../crates/runtimes/src/hotspot/layout.rs"),
        include_str!("../../crates/runtimes/src/hotspot/method.rs"),
    ];
    let quoted = sources.into_iter().flat_map(|source| source.split('"').skip(1).step_by(2));
    quoted.flat_map(|names| names.split(' '))
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let memory = Everywhere(data);
    if let Some(tables) = Tables::read(&memory, std::array::from_fn(|index| 8 * index as u64)) {
        let _ = (layout::release(&tables, &memory), Layout::of(&tables, "17"));
    }

    // Random tables never have all the names, so the input's last bytes give each its value.
    let values = data.iter().rev().map(|&byte| if byte == 0xff { u64::MAX } else { byte.into() });
    let tables =
        Tables(names().map(String::from).zip(values.chain(std::iter::repeat(0))).collect());
    for layout in ["17.0.1", "25"].into_iter().filter_map(|release| Layout::of(&tables, release)) {
        if let Some(method) = method::Method::of(data, &layout.methods, &memory) {
            let _ =
                (method.name(), method.file(), [0, 9, 65_535, u32::MAX].map(|at| method.line(at)));
        }
        assert!(Vm::of(layout, &tables, &memory).is_none_or(|vm| vm.settings().len() <= 63));
    }

    let words = Vec::from_iter(data.chunks(8).filter_map(|word| word.u64(0)));
    assert!(capture::steps(&words).count() <= words.len() / 2);
});
