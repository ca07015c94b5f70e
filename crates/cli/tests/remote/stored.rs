//! A store and a spool that the first release wrote. Both are of one small program, in `hot` and `cold`.

use std::fs;

use perfscope_testkit::{Output, Run, require};

use crate::remote::grpc::{number, zstd};
use crate::remote::rig::{Place, curl, id, samples, total, uploads};

const FOR_EVER: &str = "--retain 36500d";
const ALL: &str = "--since 2020-01-01T00:00Z";

fn counts(report: &Output) -> [u64; 3] {
    [samples(report), total(report, "hot"), total(report, "cold")]
}

#[test]
fn the_first_store_gives_its_profiles_files_and_tasks() {
    require!(program("curl"), program("promtool"));
    let place = Place::new();
    place.take_stored("store");
    let collector = place.collector(FOR_EVER);
    let url = &collector.url;
    assert_eq!(counts(&place.report(url, ALL)), [183, 137, 46]);
    assert_eq!(counts(&place.report(url, &format!("{ALL} --host db"))), [64, 45, 19]);
    let listing = place.ask("annotate", url, ALL).arg("hot").success();
    assert!(listing.stdout.contains("0x5ca1ab1e"), "{listing}");
    let file = curl(&format!("{url}/buildid/{}/debuginfo", id(5))).success().stdout_bytes;
    let stored = place.path(&format!("store/v1/files/{}/code-symbols-dwarf", id(5)));
    assert!(file.strip_suffix(b"\n200") == Some(&fs::read(stored).unwrap()));

    // The agent was killed while it ran the task.
    let tasks = place.ask("task list", url, "").success();
    let task = tasks.row("task");
    assert!(task["rate"] == "199 Hz" && task["running"] == 0 && task["failed"] == 1, "{tasks}");
    assert!(tasks.stdout.contains("failed on web: its agent was last seen at 20"), "{tasks}");
    let of_task = format!("--task {}", task["id"].as_str().unwrap());
    assert_eq!(counts(&place.report(url, &of_task)), [70, 54, 16]);
    assert_eq!(place.ask("task hosts", url, "").success().table("host").len(), 3);

    let page = curl(&format!("{url}/metrics")).success().stdout;
    Run::new("promtool").words("check metrics").stdin(page.strip_suffix("200").unwrap()).success();
}

#[test]
fn a_stored_profile_that_is_damaged_or_newer_is_named_and_left_out() {
    let place = Place::new();
    place.take_stored("store");
    let collector = place.collector(FOR_EVER);
    let whole = samples(&place.report(&collector.url, ALL));
    let mut names = place.files("store/v1/profiles");
    names.sort_by_key(|name| name.rsplit('/').next().map(str::to_owned));
    let oldest = place.path("store/v1/profiles").join(&names[0]);
    let mut damaged = fs::read(&oldest).unwrap();
    *damaged.iter_mut().nth_back(9).unwrap() ^= 1;
    for (bytes, text) in [(damaged, "is damaged"), (zstd(&number(1, 2)), "has version 2")] {
        fs::write(&oldest, bytes).unwrap();
        let report = place.report(&collector.url, ALL);
        assert!(report.stdout.contains(text) && report.stdout.contains(&names[0]), "{report}");
        assert!(samples(&report) < whole);
    }
}

#[test]
fn the_first_spool_is_sent_and_a_newer_one_is_left_alone() {
    let place = Place::new();
    place.take_stored("spool");
    fs::create_dir(place.path("spool/v2")).unwrap();
    fs::write(place.path("spool/v2/other"), "").unwrap();
    let collector = place.collector(FOR_EVER);
    let agent = place.agent(&collector.url, "--on-demand --duration 1ms --spool spool").success();
    assert_eq!(uploads(&agent.says("spool/v2 is left alone")), [id(5)]);
    assert_eq!(counts(&place.report(&collector.url, ALL)), [126, 88, 38]);
    assert_eq!(place.files("spool"), ["v2/other"]);
}
