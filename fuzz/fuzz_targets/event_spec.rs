//! An `-e` list, and the other small grammars of the command line.
#![no_main]

use perfscope_analyzers::pairing::DetailOptions;
use perfscope_core::{CpuSet, EventRequest, EventSpec, TimeUnit, parse_duration_ns};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for spec in EventSpec::parse_list(text).unwrap_or_default() {
        let _ = EventRequest::from_spec(&spec);
        let again = EventSpec::parse_list(&spec.to_string()).expect("an event's own text parses");
        assert_eq!(again, [spec]);
    }
    if let Ok(cpus) = text.parse::<CpuSet>() {
        assert_eq!(cpus.to_string().parse::<CpuSet>().ok(), Some(cpus));
    }
    let _ = parse_duration_ns(text, TimeUnit::Seconds);
    let _ = text.parse::<DetailOptions>();
});
