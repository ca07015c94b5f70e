//! A perf.data, read to its end with every sample decoded whole.
#![no_main]

use std::ops::ControlFlow;

use perfscope_core::recording::Recording;
use perfscope_core::{Event, Progress, Sink, Source, perf_data};

struct Decoding;

impl Sink for Decoding {
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        std::hint::black_box(event.details());
        ControlFlow::Continue(())
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if !perf_data::is_perf_data(data) {
        return;
    }
    let Ok(mut recording) = Recording::from_bytes(data, "input") else { return };
    // A few bytes can unpack to millions of events.
    for _ in 0..10 {
        let Ok(Progress::Until(_)) = recording.advance(&mut Decoding, u64::MAX) else { break };
    }
});
