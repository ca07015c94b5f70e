//! What a peer sends over a link of `push=` and `pull=`.
#![no_main]

use perfscope_core::forward::count_messages;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    count_messages(data);
    // The same bytes as the body of a frame without a checksum, which the fuzzer would be slow to guess.
    let Some((&kind, body)) = data.split_first() else { return };
    let len = (body.len() as u32).to_le_bytes();
    let frame = |body: &[u8], len: [u8; 4]| {
        [b"\xf5PSE\x01", &[kind, 0, 0][..], &len, &[0; 4], body].concat()
    };
    count_messages(&frame(body, len));
    // And as the list of events in a welcome, or the items of a batch.
    let inside = [&[0; 28][..if kind == 8 { 28 } else { 8 }], &len, body].concat();
    count_messages(&frame(&inside, (inside.len() as u32).to_le_bytes()));
});
