//! A breakpoint as it is typed: no panic, and a length that the kernel takes.
#![no_main]

use perfscope_analyzers::hardware::Watchpoint;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(point) = text.parse::<Watchpoint>() {
        assert!(matches!(point.len, 1 | 2 | 4 | 8) && text.starts_with(&point.place));
    }
});
