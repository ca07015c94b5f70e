//! perf's event syntax: no panic, and whatever is accepted names at least one event.
#![no_main]

use std::sync::LazyLock;

use perfscope_core::counters::Pmus;

static PMUS: LazyLock<Pmus> =
    LazyLock::new(|| Pmus::this_machine().with_cpuid("AuthenticAMD-25-11-1"));

libfuzzer_sys::fuzz_target!(|text: &str| {
    // `:P` asks the kernel how precise an event can be.
    if let Ok(counters) = PMUS.parse(&text.replace('P', "p")) {
        assert!(!counters[0].joins_group);
        assert!(counters.iter().all(|counter| !counter.requests().is_empty()));
    }
});
