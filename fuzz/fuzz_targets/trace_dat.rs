//! A trace.dat, read and printed to its end.
#![no_main]

use perfscope_tracefs::recording::{Describer, Entry, Reader};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if !Reader::is_trace_dat(data) {
        return;
    }
    let Ok(mut reader) = Reader::from_bytes(data.to_vec()) else { return };
    let mut describer = Describer::new(reader.metadata());
    // A few bytes can unpack to millions of events.
    for _ in 0..10_000 {
        match reader.next_entry() {
            Ok(Some(Entry::Event(event))) => describer.describe(&event, &mut Vec::new()),
            Ok(Some(_)) => drop(reader.take_following(|next| next.payload.first().copied())),
            Ok(None) | Err(_) => break,
        }
    }
});
