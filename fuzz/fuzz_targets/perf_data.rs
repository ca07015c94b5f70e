//! A perf.data, read to its end with every sample decoded whole.
//! With `PART` in it, it is the files of a folder of `perf record --threads`.
#![no_main]

use std::ops::ControlFlow;

use perfscope_core::recording::{self, Recording};
use perfscope_core::{Event, Progress, Sink, Source, perf_data};

struct Decoding;

impl Sink for Decoding {
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        std::hint::black_box(event.details());
        ControlFlow::Continue(())
    }
}

const PART: &[u8] = b"PART";

fn open(data: &[u8]) -> perfscope_core::Result<Recording> {
    let find = |bytes: &[u8]| bytes.windows(PART.len()).position(|window| window == PART);
    if find(data).is_none() {
        return Recording::from_bytes(data, "input");
    }
    let folder = std::env::temp_dir().join(format!("perfscope-parts-{}", std::process::id()));
    std::fs::create_dir_all(&folder).expect("the temporary folder has room");
    let mut rest = data;
    for name in ["data", "data.0", "data.1", "data.2"] {
        let (file, after) = rest.split_at(find(rest).unwrap_or(rest.len()));
        std::fs::write(folder.join(name), file).expect("the temporary folder has room");
        rest = after.strip_prefix(PART).unwrap_or_default();
    }
    let opened = recording::open(&folder);
    let _ = std::fs::remove_dir_all(folder);
    opened
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if !perf_data::is_perf_data(data) {
        return;
    }
    let Ok(mut recording) = open(data) else { return };
    // A few bytes can unpack to millions of events.
    for _ in 0..10 {
        let Ok(Progress::Until(_)) = recording.advance(&mut Decoding, u64::MAX) else { break };
    }
});
