//! What is read from a CPython process: its layout, its code objects, and the places of its frames.
//!
//! The readers are private to `perfscope-runtimes`, so their files are compiled here.
#![no_main]
#![allow(dead_code)]

#[path = "../../crates/runtimes/src/python/code.rs"]
mod code;
#[path = "../../crates/runtimes/src/python/layout.rs"]
mod layout;
#[path = "../../crates/runtimes/src/python/lines.rs"]
mod lines;
#[path = "../../crates/runtimes/src/memory.rs"]
mod memory;
#[path = "../../crates/runtimes/src/python/splice.rs"]
mod splice;

use layout::Layout;
use splice::Role;

/// Repeats its bytes at every address, so that each pointer leads somewhere.
struct Everywhere<'a>(&'a [u8]);

impl memory::Memory for Everywhere<'_> {
    fn read(&self, address: u64, out: &mut [u8]) -> Option<()> {
        self.0.read(address.checked_rem(self.0.len() as u64)?, out)
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let memory = Everywhere(data);
    let layouts = (9..=14).filter_map(|minor| Layout::of(minor, &memory, 0, 0));
    for layout in layouts.chain([Layout::V3_11]) {
        assert!(layout.settings().len() <= 63);
        let code = code::Code { layout: &layout, description: data, memory: &memory };
        let _ = (code.name(), code.file(), [i64::MIN, -2, 0, 40, i64::MAX].map(|at| code.line(at)));
    }
    for minor in 9..=11 {
        lines::line_at(minor, data, 1, data.len() as u64);
    }

    let (natives, anchors) = data[..data.len().min(64)].split_at(data.len().min(64) * 3 / 4);
    let role = |byte: u8| [Role::Loop, Role::Plumbing, Role::Work][usize::from(byte % 3)];
    let natives: Vec<_> =
        natives.iter().map(|&byte| (role(byte), (byte < 200).then_some(byte.into()))).collect();
    let (anchors, mut places) = (Vec::from_iter(anchors.iter().map(|&at| at.into())), Vec::new());
    for is_complete in [false, true] {
        // Every group of frames is shown, in order.
        let kept = splice::place(&natives, is_complete, &anchors, &mut places);
        assert!(kept <= natives.len() && places.len() == anchors.len());
        assert!(places.iter().all(|&place| place <= kept));
    }
});
