//! perf's event syntax: no panic, and whatever is accepted names at least one event.
//! Two lines are a `PERF_CPUID`, and metrics or events of that processor.
#![no_main]

use std::sync::LazyLock;

use perfscope_core::counters::Pmus;

static PMUS: LazyLock<Pmus> =
    LazyLock::new(|| Pmus::this_machine().with_cpuid("AuthenticAMD-25-11-1"));

libfuzzer_sys::fuzz_target!(|text: &str| {
    let other = text.split_once('\n').map(|(id, rest)| (Pmus::this_machine().with_cpuid(id), rest));
    let (pmus, text) = other.as_ref().map_or((&*PMUS, text), |(pmus, rest)| (pmus, *rest));
    let _ = pmus.add_metrics(text, false, &mut Vec::new());
    // `:P` asks the kernel how precise an event can be.
    if let Ok(counters) = pmus.parse(&text.replace('P', "p")) {
        assert!(!counters[0].joins_group);
        assert!(counters.iter().all(|counter| !counter.requests().is_empty()));
    }
});
