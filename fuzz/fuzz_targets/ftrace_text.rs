//! A text trace. Its events must come in order, each with a payload that fills its made-up format.
#![no_main]

use perfscope_tracefs::recording::{Entry, Reader};
use perfscope_tracefs::{NoEnvironment, Printer};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if Reader::is_trace_dat(data) {
        return;
    }
    let Ok(mut reader) = Reader::from_bytes(data.to_vec()) else { return };
    let metadata = reader.metadata().clone();
    let printers: Vec<_> = metadata.formats().iter().map(Printer::new).collect();
    let mut last = 0;
    while let Some(entry) = reader.next_entry().expect("text is checked when it is opened") {
        if let Entry::Event(event) = entry {
            assert!(event.time_ns >= last && event.buffer < metadata.buffers().len());
            assert!(event.payload.len() >= metadata.formats()[event.format].min_payload_size());
            printers[event.format].print(event.payload, &mut NoEnvironment, &mut Vec::new());
            last = event.time_ns;
        }
    }
});
