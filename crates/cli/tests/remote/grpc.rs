//! The .proto as another program would speak it: messages encoded by hand, and sent by curl.

use std::fs;

use crate::remote::rig::{Place, curl};

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value > 127 {
        bytes.push(value as u8 | 128);
        value >>= 7;
    }
    [bytes, vec![value as u8]].concat()
}

pub(crate) fn field(number: u8, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let head = [u64::from(number) << 3 | 2, bytes.as_ref().len() as u64].map(varint).concat();
    [&head, bytes.as_ref()].concat()
}

pub(crate) fn number(field: u8, value: u64) -> Vec<u8> {
    [u64::from(field) << 3, value].map(varint).concat()
}

/// Gives the headers and trailers of the answer.
pub(crate) fn call(place: &Place, url: &str, method: &str, messages: &[Vec<u8>]) -> String {
    let frame =
        |message: &Vec<u8>| [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat();
    post(place, url, method, &messages.iter().map(frame).collect::<Vec<_>>().concat())
}

/// As `call`, with the messages framed already.
pub(crate) fn post(place: &Place, url: &str, method: &str, body: &[u8]) -> String {
    fs::write(place.path("request"), body).unwrap();
    let call =
        curl(&format!("{url}/perfscope.collector.v1.Ingest/{method}")).current_dir(place.path(""));
    let call = call.words("--http2-prior-knowledge -H content-type:application/grpc --data-binary @request -D - -o reply");
    call.run().stdout.replace("%20", " ")
}

/// The start of a zstd frame, whose blocks have 128 KiB at most.
pub(crate) const ZSTD: [u8; 6] = [0x28, 0xb5, 0x2f, 0xfd, 0, 0x38];

/// One zstd frame of raw blocks.
pub(crate) fn zstd(bytes: &[u8]) -> Vec<u8> {
    let mut frame = ZSTD.to_vec();
    for block in bytes.chunks(128 << 10) {
        frame.extend_from_slice(&((block.len() as u32) << 3).to_le_bytes()[..3]);
        frame.extend_from_slice(block);
    }
    [frame, vec![1, 0, 0]].concat()
}

pub(crate) fn now_ns() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64
}

/// A profile of the host `web` with one stack, whose module, location and thread the caller adds.
pub(crate) fn profile(run: u8, end_ns: u64, samples: u64, period: u64) -> Vec<u8> {
    [
        [number(1, 1), field(2, [run; 16]), field(4, "web"), field(6, "cycles")].concat(),
        [number(7, end_ns - 1000), number(8, end_ns), number(9, 1)].concat(),
        field(13, [field(2, [0]), number(3, samples), number(4, period)].concat()),
    ]
    .concat()
}

/// The rest of a `profile`: one function of the program `app`.
pub(crate) fn in_function(name: &str, container: &str) -> Vec<u8> {
    let thread = [field(3, "app"), field(6, container)].concat();
    [field(10, field(1, "app")), field(11, field(3, field(1, name))), field(12, thread)].concat()
}

pub(crate) fn put_profile(place: &Place, url: &str, parts: &[Vec<u8>]) -> String {
    call(place, url, "PutProfile", &[field(1, zstd(&parts.concat()))])
}

pub(crate) const TAKEN: &str = "grpc-status: 0";
