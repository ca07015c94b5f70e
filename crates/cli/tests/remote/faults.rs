//! Kills, full disks and closed pipes. A limit on the size of files stands in for a full disk.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use perfscope_testkit::{Run, Signal, require, wait_until};

use crate::remote::outages::{dead_end, padded};
use crate::remote::rig::{Collector, Place, busy, id, number, samples, total, uploads};

/// A command line whose writes fail past so many bytes of a file.
fn with_room(place: &Place, bytes: u64, line: &str) -> Run {
    let run =
        Run::new("env").words("--ignore-signal=XFSZ prlimit").arg(format!("--fsize={bytes}:"));
    let run = run.arg(env!("CARGO_BIN_EXE_perfscope")).words(line);
    run.current_dir(place.path("")).env("PERFSCOPE_TOKEN", "")
}

#[test]
fn host_a_collector_killed_again_and_again_counts_each_sample_once() {
    require!(perf_events(), program("cc"));
    let place = Place::new();
    let mut collector = place.collector("--upload-lease 1s");
    let (url, address) = (collector.url.clone(), collector.address().to_owned());
    let agent = place.agent(&url, "-i 100ms -F 499 --no-kernel-callchain --spool spool --");
    let agent = agent.arg(busy(1)).arg("600000").spawn();
    let stored = || place.files("store/v1/profiles").len();
    for pause_ms in [0, 47, 98] {
        let before = stored();
        wait_until("another profile is stored", || stored() > before);
        std::thread::sleep(Duration::from_millis(pause_ms));
        collector.process.signal(Signal::KILL);
        collector.process.wait();
        let again = place.run("collector --store store --upload-lease 1s --listen").arg(&address);
        collector = Collector::start(again);
    }
    let taken = samples(&agent.interrupt());
    place.agent(&url, "--on-demand --duration 1ms --spool spool").success();
    let report = place.report(&url, "");
    assert!(samples(&report) == taken && total(&report, "hot") > 0, "{taken}\n{report}");
    assert!(!report.stdout.contains("missing") && place.files("spool").is_empty(), "{report}");
}

#[test]
fn host_what_killed_agents_spooled_is_sent_and_what_they_had_begun_is_removed() {
    require!(perf_events(), program("cc"));
    let (place, work) = (Place::new(), Run::new(busy(1)).arg("600000").spawn());
    let spooled = || crate::remote::kills::spooled(&place);
    for more in [1, 3] {
        let options = format!("-i 100ms --no-kernel-callchain --spool spool -p {}", work.pid());
        let (before, agent) = (spooled(), place.agent(&dead_end(), &options).spawn());
        wait_until("profiles are spooled", || spooled() >= before + more);
        agent.signal(Signal::KILL);
        agent.wait();
    }
    drop(work);
    for name in ["profiles/.tmpA", "files/.tmpB", "files/.tmpHeld", "files/0a.code.origin"] {
        fs::write(place.path("spool/v1").join(name), "half").unwrap();
    }
    for name in place.files("spool") {
        let earlier = SystemTime::now() - Duration::from_secs(60);
        File::open(place.path("spool").join(name)).unwrap().set_modified(earlier).unwrap();
    }
    let of_a_living_agent = File::open(place.path("spool/v1/files/.tmpHeld")).unwrap();
    of_a_living_agent.lock().unwrap();

    let (count, collector) = (spooled(), place.collector(""));
    place.agent(&collector.url, "--on-demand --duration 1ms --spool spool").success();
    // One of them is the second agent's word that the first was killed.
    let report = place.report(&collector.url, "");
    assert_eq!(number(&report.row("summary"), "profiles"), count - 1);
    assert!(report.stdout.contains("agents dropped 2 profiles"), "{report}");
    assert_eq!(place.files("spool"), ["v1/files/.tmpHeld"]);
}

#[test]
fn host_a_full_store_acknowledges_nothing_and_takes_all_once_there_is_room() {
    require!(perf_events(), program("cc"), program("objcopy"), program("prlimit"));
    let place = Place::new();
    drop(place.collector(""));
    let collector =
        Collector::start(with_room(&place, 10, "collector --listen 127.0.0.1:0 --store store"));
    let url = &collector.url;
    let make_room = |bytes: &str| {
        let pid = collector.process.pid();
        Run::new("prlimit").words(&format!("--pid {pid} --fsize={bytes}:")).success();
    };
    let refused = place.once(url, "--spool spool", &busy(10)).exits(1);
    let taken = samples(&refused.says("1 profiles and 1 files are unsent").says("File too large"));
    assert_eq!(place.files("store"), ["layout"]);

    // The file that does not fit has the lower id.
    make_room("2000000");
    let sent = place.agent(url, "--spool spool --upload").arg(padded(&place, 2 << 20)).exits(1);
    assert_eq!(uploads(&sent), [id(10)]);
    make_room("unlimited");
    let sent = place.agent(url, "--spool spool --on-demand --duration 1ms").success();
    assert_eq!(uploads(&sent), [id(9)]);
    let report = place.report(url, "");
    assert!(samples(&report) == taken && total(&report, "hotter") > 0, "{report}");
}

#[test]
fn host_a_full_spool_tells_what_it_drops_and_keeps_no_part_of_it() {
    require!(perf_events(), program("cc"), program("prlimit"));
    let place = Place::new();
    let agent = |room| {
        let line =
            "agent --once -F 997 --no-kernel-callchain --format json --spool spool --collector";
        with_room(&place, room, line).arg(dead_end()).arg("--").arg(busy(1)).arg("100").exits(1)
    };
    assert_eq!(agent(10).says("1 profiles were dropped").row("summary")["dropped"], 1);
    assert_eq!(place.files("spool"), [""; 0]);
    assert_eq!(agent(100_000).says("the spool cannot take").row("summary")["spooled"], 1);
    assert_eq!(place.files("spool/v1/files"), [""; 0]);
}

#[test]
fn host_a_closed_pipe_does_not_hide_what_is_unsent() {
    require!(perf_events(), program("cc"));
    let place = Place::new();
    let collector = place.collector("--max-rate 1");
    place.once(&collector.url, "", &busy(1)).success();
    let (_, closed) = std::io::pipe().unwrap();
    // The row of the upload finds the pipe closed, well before the summary is due.
    let agent = place.agent(&collector.url, "--once -i 100ms --no-kernel-callchain --");
    let agent = agent.arg(busy(2)).arg("500").with(|command| command.stdout(closed));
    agent.exits(1).says("are unsent");
}

#[test]
fn an_export_to_a_full_disk_fails_and_spares_the_old_file() {
    require!(program("prlimit"));
    let place = Place::new();
    let sample = |n: u64| {
        let name = n.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        format!("app 7 [000] 1.{n:06}: 1 cycles:\n\t{n:x} f{name:x}+0x1 (/bin/app)\n\n")
    };
    fs::write(place.path("in"), (1..100).map(sample).collect::<String>()).unwrap();
    for end in ["folded", "svg", "html", "pb.gz", "json.gz", "pftrace", "parquet"] {
        let name = format!("out.{end}");
        fs::write(place.path(&name), "old").unwrap();
        let export = with_room(&place, 500, "report -i in --export").arg(&name);
        export.exits(1).says(&format!("cannot write {name}")).says("File too large");
        assert_eq!(fs::read_to_string(place.path(&name)).unwrap(), "old");
        assert_eq!(place.files(""), ["in", &name]);
        fs::remove_file(place.path(&name)).unwrap();
    }
}
