//! What an agent sends, and a typed moment: no panic, and no sample is lost on the way to a report.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Some((sent, reported)) = perfscope_remote::fuzzing::merge(data) {
        assert_eq!(sent, reported);
    }
    let _ = perfscope_remote::parse_moment(
        &String::from_utf8_lossy(data),
        std::time::SystemTime::now(),
    );
});
