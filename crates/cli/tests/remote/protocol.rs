//! The .proto as another program would speak it: messages encoded by hand, and sent by curl.

use std::fs;

use perfscope_testkit::require;

use crate::rig::{Place, busy, curl, id};

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value > 127 {
        bytes.push(value as u8 | 128);
        value >>= 7;
    }
    [bytes, vec![value as u8]].concat()
}

fn field(number: u8, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&[number << 3 | 2], &varint(bytes.as_ref().len() as u64)[..], bytes.as_ref()].concat()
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

fn number(field: u8, value: u64) -> Vec<u8> {
    [vec![field << 3], varint(value)].concat()
}

/// One zstd frame of one raw block.
fn packed(bytes: &[u8]) -> Vec<u8> {
    let block = ((bytes.len() as u32) << 3 | 1).to_le_bytes();
    field(1, [&[0x28, 0xb5, 0x2f, 0xfd, 0, 0], &block[..3], bytes].concat())
}

#[test]
fn profiles_add_up_exactly_and_keep_what_qualifies_them() {
    require!(program("curl"));
    let place = Place::new();
    let collector = place.collector("");
    let now_ns = std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let put = |run: u8, name: &str, samples, period, more: &[u8]| {
        let profile = [
            [number(1, 1), field(2, [run; 16]), field(4, "web"), field(6, "cycles")].concat(),
            [number(7, now_ns - 1000), number(8, now_ns), number(9, 1)].concat(),
            [
                field(10, field(1, "app")),
                field(11, field(3, field(1, name))),
                field(12, field(3, "app")),
            ]
            .concat(),
            field(13, [field(2, [0]), number(3, samples), number(4, period)].concat()),
            more.into(),
        ];
        call(&place, &collector.url, "PutProfile", &[packed(&profile.concat())])
    };
    for answer in [
        put(1, "rare", 10, 3000, &[]),
        put(1, "rare", 10, 3000, &[]),
        put(2, "often", 90, 1000, &number(14, 5)),
    ] {
        assert!(answer.contains("grpc-status: 0"), "{answer}");
    }
    for (more, text) in [
        (number(1, 2), "has version 2"),
        (field(13, field(2, [1])), "does not hold"),
        (field(4, "a\nb"), "no control character"),
        (number(8, now_ns * 2), "check the clocks"),
    ] {
        assert!(put(3, "refused", 1, 1, &more).contains(text), "{text}");
    }

    let report = place.report(&collector.url, "");
    let (rare, summary) = (report.row_where("function", "symbol", "rare"), report.row("summary"));
    assert!(rare["self"] == 10 && rare["self_share"] == 0.75, "shares go by period: {rare}");
    assert!(summary["events"] == 100 && summary["lost"] == 5, "{summary}");
    for note in ["lost 5 samples", "on web, two agents sampled at once"] {
        assert!(report.stdout.contains(note), "{}", report.stdout);
    }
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
    let size = number(5, whole.len() as u64);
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
