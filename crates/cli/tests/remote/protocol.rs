//! The .proto as another program would speak it: messages encoded by hand, and sent by curl.

use std::fs;

use perfscope_testkit::require;

use crate::rig::{Place, busy, curl, id};

fn varint(mut value: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value > 127 {
        bytes.push(value as u8 | 128);
        value >>= 7;
    }
    [bytes, vec![value as u8]].concat()
}

fn field(number: u8, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&[number << 3 | 2], &varint(bytes.as_ref().len())[..], bytes.as_ref()].concat()
}

/// Gives the headers and trailers of the answer.
fn call(place: &Place, url: &str, method: &str, messages: &[Vec<u8>]) -> String {
    let frame =
        |message: &Vec<u8>| [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat();
    fs::write(place.path("request"), messages.iter().flat_map(frame).collect::<Vec<_>>()).unwrap();
    let call =
        curl(&format!("{url}/perfscope.collector.v1.Ingest/{method}")).current_dir(place.path(""));
    let call = call.words("--http2-prior-knowledge -H content-type:application/grpc --data-binary @request -D - -o reply");
    call.run().stdout.replace("%20", " ")
}

#[test]
fn an_upload_is_checked_against_its_bytes() {
    require!(program("cc"), program("curl"));
    let place = Place::new();
    let collector = place.collector("");
    let whole = fs::read(busy(1)).unwrap();
    let upload = |build_id: &str, arch: &str, bytes: &[u8], more: &[u8]| {
        let (first, rest) = bytes.split_at(bytes.len() / 2);
        let head = [
            field(1, "../../name"),
            field(2, build_id),
            field(3, arch),
            field(4, first),
            more.into(),
        ];
        call(&place, &collector.url, "Upload", &[head.concat(), field(4, rest)])
    };
    let size = [&[5 << 3], &varint(whole.len())[..]].concat();
    for (answer, text) in [
        (upload(&id(2), "", &whole, &[]), "its build id is 0101"),
        (upload(&format!("sha256-{}", "ab".repeat(32)), "", &whole, &[]), "its build id is 0101"),
        (upload("../../etc", "", b"..", &[]), "in hexadecimal"),
        (upload(&id(1), "", b"some text", &[]), "not an ELF file"),
        (upload(&id(1), "s390x", &whole, &[]), "its architecture is"),
        (upload(&id(1), "", &whole[..whole.len() - 100], &[]), "damaged or cut off"),
        (upload(&id(1), "", &whole[..5000], &size), "5000 bytes came"),
        (call(&place, &collector.url, "PutProfile", &[field(1, "no profile")]), "not zstd"),
    ] {
        assert!(answer.contains(text) && !answer.contains("grpc-status: 0"), "{text}: {answer}");
    }
    assert_eq!(place.files("store"), ["layout"]);

    assert!(upload(&id(1), std::env::consts::ARCH, &whole, &[]).contains("grpc-status: 0"));
    assert!(
        fs::read(place.path(&format!("store/v1/files/{}/code-symbols-dwarf", id(1)))).unwrap()
            == whole
    );
}
