//! What a collector makes of messages that another program wrote.

use std::fs;

use perfscope_testkit::require;

use crate::remote::grpc::{TAKEN, call, field, in_function, now_ns, number, profile, put_profile};
use crate::remote::rig::{Place, busy, id, samples};

#[test]
fn profiles_add_up_exactly_and_keep_what_qualifies_them() {
    require!(program("curl"));
    let place = Place::new();
    let collector = place.collector("");
    let now_ns = now_ns();
    let put = |run: u8, name: &str, samples, period, more: &[u8]| {
        let parts = [profile(run, now_ns, samples, period), in_function(name, ""), more.into()];
        put_profile(&place, &collector.url, &parts)
    };
    for answer in [
        put(1, "rare", 10, 3000, &[]),
        put(1, "rare", 10, 3000, &[]),
        put(2, "often", 90, 1000, &number(14, 5)),
    ] {
        assert!(answer.contains(TAKEN), "{answer}");
    }
    for (more, text) in [
        (number(1, 2), "has version 2"),
        (field(13, field(2, [1])), "does not hold"),
        (field(4, "a\nb"), "no control character"),
        (field(5, "t".repeat(256)), "1 to 255 bytes"),
        (number(8, now_ns + 3_900_000_000_000), "over an hour from now"),
        ([number(7, 1), number(8, now_ns - 15 * 86_400_000_000_000)].concat(), "--retain"),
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
fn a_report_tells_of_the_profiles_that_are_missing_between_others() {
    require!(program("curl"));
    let place = Place::new();
    let (collector, start_ns) = (place.collector(""), now_ns());
    let put = |sequence: u64| {
        let parts =
            [profile(1, start_ns + sequence, 10, 10), in_function("f", ""), number(3, sequence)];
        assert!(put_profile(&place, &collector.url, &parts).contains(TAKEN));
    };
    [4, 5, 9].into_iter().for_each(put);
    let report = place.report(&collector.url, "");
    assert!(report.stdout.contains("on web, 3 profiles from within this time"), "{report}");
    [6, 7, 8].into_iter().for_each(put);
    let report = place.report(&collector.url, "");
    assert!(samples(&report) == 60 && !report.stdout.contains("missing"), "{report}");
}

#[test]
fn a_container_is_chosen_by_the_start_of_its_id_but_not_of_its_name() {
    require!(program("curl"));
    let place = Place::new();
    let collector = place.collector("");
    for (count, container) in [(1, "web"), (2, "web-db"), (4, &"c0ffee00".repeat(8))] {
        let parts = [profile(count, now_ns(), count.into(), 9), in_function("f", container)];
        assert!(put_profile(&place, &collector.url, &parts).contains(TAKEN));
    }
    for (selector, count) in [("web", 1), ("web*", 3), ("c0f", 4)] {
        assert_eq!(
            samples(&place.report(&collector.url, &format!("--container {selector}"))),
            count
        );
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
        assert!(answer.contains(text) && !answer.contains(TAKEN), "{text}: {answer}");
    }
    assert_eq!(place.files("store"), ["layout"]);

    assert!(upload(&id(1), std::env::consts::ARCH, &whole, &[]).contains(TAKEN));
    assert!(
        fs::read(place.path(&format!("store/v1/files/{}/code-symbols-dwarf", id(1)))).unwrap()
            == whole
    );
}
