//! A collector that is away, or dies.

use std::io::{self, Read};
use std::net::{Shutdown, TcpListener, TcpStream};

use perfscope_testkit::{Signal, require, wait_until};

use crate::remote::rig::{Collector, Place, busy, busy_with, id, number, samples, total, uploads};

/// Forwards connections to `address`, and of each only the first `limit` bytes. Gives its URL.
fn choke(address: &str, limit: u64) -> String {
    let (listener, address) = (TcpListener::bind("127.0.0.1:0").unwrap(), address.to_owned());
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&address) else { continue };
            let (from, mut to) = (near.try_clone().unwrap(), far.try_clone().unwrap());
            std::thread::spawn(move || io::copy(&mut from.take(limit), &mut to));
            std::thread::spawn(move || {
                let _ = io::copy(&mut &far, &mut &near);
                near.shutdown(Shutdown::Both)
            });
        }
    });
    url
}

/// A URL whose every connection is closed unanswered.
pub(crate) fn dead_end() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    url
}

/// Kills the collector while build 2 is half sent. Gives the samples taken, by then or since spooled.
pub(crate) fn kill_mid_upload(place: &Place, collector: Collector) -> u64 {
    let before = collector.metric("file_bytes_total");
    let program = place.copy(&busy(2), "doomed");
    assert!(program.metadata().unwrap().len() > 600_000);
    let agent = place.once(&choke(collector.address(), 400_000), "--spool spool", &program).spawn();
    wait_until("a part has arrived", || collector.metric("file_bytes_total") > before);
    collector.process.signal(Signal::KILL);
    let output = agent.wait().exits(1).says("1 files are unsent");
    assert!(uploads(&output).is_empty());
    std::fs::remove_file(program).unwrap();
    samples(&output)
}

#[test]
fn host_a_collector_killed_mid_upload_loses_nothing() {
    require!(perf_events(), program("cc"), program("curl"));
    let place = Place::new();
    let collector = place.collector("");
    let mut taken = samples(&place.once(&collector.url, "", &busy(1)).success());
    taken += kill_mid_upload(&place, collector);

    let left = place.files("store");
    let of_files: Vec<_> = left.iter().filter_map(|path| path.strip_prefix("v1/files/")).collect();
    assert_eq!(
        of_files,
        [format!("{}/code-symbols-dwarf", id(1)), format!("{}/claim.code-symbols-dwarf.0", id(2))]
    );
    assert!(left.iter().all(|path| path == "layout" || path.starts_with("v1/")), "{left:?}");

    let collector = place.collector("--upload-lease 1s");
    let next = place.once(&collector.url, "--spool spool", &busy(1)).success();
    assert_eq!(uploads(&next), [id(2)]);
    let report = place.report(&collector.url, "");
    assert_eq!(samples(&report), taken + samples(&next));
    assert!(total(&report, "hot") > 0 && total(&report, "hotter") > 0);
    assert_eq!(place.files("spool"), [""; 0]);
}

#[test]
fn host_a_spool_that_is_sent_twice_counts_once() {
    require!(perf_events(), program("cc"));
    let place = Place::new();
    let away = place
        .once(&dead_end(), "--spool spool", &busy(2))
        .exits(1)
        .says("1 profiles and 1 files are unsent");
    perfscope_testkit::Run::new("cp")
        .arg("-r")
        .arg(place.path("spool"))
        .arg(place.path("twin"))
        .success();
    let (collector, mut taken) = (place.collector(""), samples(&away));
    for spool in ["--spool spool", "--spool twin"] {
        let output = place.once(&collector.url, spool, &busy(1)).success();
        assert_eq!(output.row("summary")["profiles"], 2);
        taken += samples(&output);
    }
    let report = place.report(&collector.url, "");
    assert!(samples(&report) == taken && total(&report, "hotter") > 0);
}

#[test]
fn host_an_agent_rides_out_a_restart_and_tells_what_it_dropped() {
    require!(perf_events(), program("cc"));
    let place = Place::new();
    let collector = place.collector("");
    let (url, address) = (collector.url.clone(), collector.address().to_owned());
    let agent = place
        .agent(&url, "-i 100ms -F 499 --no-kernel-callchain --spool spool --spool-size 2K --")
        .arg(busy(1))
        .arg("600000")
        .spawn();
    agent.wait_for_stdout("upload");
    collector.process.interrupt().success();
    agent.wait_for_stderr("the spool is full");
    let size = |name: &String| {
        place.path("spool/v1/profiles").join(name).metadata().map_or(0, |about| about.len())
    };
    agent.signal(Signal::STOP);
    assert!(place.files("spool/v1/profiles").iter().map(size).sum::<u64>() <= 2048);
    agent.signal(Signal::CONT);

    let _collector = Collector::start(place.run("collector --store store --listen").arg(address));
    agent.wait_for_stderr("takes profiles again");
    wait_until("the spool is empty", || place.files("spool/v1/profiles").is_empty());
    let stored = place.files("store/v1/profiles").len();
    wait_until("a fresh profile follows", || place.files("store/v1/profiles").len() > stored + 1);
    let summary = agent.interrupt().row("summary");
    let report = place.report(&url, "");
    assert!(number(&summary, "dropped") > 0 && samples(&report) < number(&summary, "events"));
    assert!(
        report.stdout.contains(&format!("agents dropped {} profiles", summary["dropped"])),
        "{summary}{}",
        report.stdout
    );
}

/// A build with so many bytes of padding.
pub(crate) fn padded(place: &Place, bytes: usize) -> std::path::PathBuf {
    let noise: Vec<u8> = (0..251).cycle().take(bytes).collect();
    std::fs::write(place.path("noise"), noise).unwrap();
    let add = perfscope_testkit::Run::new("objcopy").words("--add-section .noise=noise");
    add.arg(busy_with(&[&format!("-Wl,--build-id=0x{}", id(9))]))
        .arg("padded")
        .current_dir(place.path(""))
        .success();
    place.path("padded")
}

/// Starts agents together, spread over `urls`, and gives how many of them sent the file.
pub(crate) fn race(place: &Place, urls: &[&str], file: &std::path::Path) -> usize {
    let start = |(number, url): (usize, &&str)| {
        place.agent(url, &format!("--spool s{number} --upload")).arg(file).spawn()
    };
    let agents: Vec<_> = urls.iter().cycle().take(6).enumerate().map(start).collect();
    agents.into_iter().map(|agent| uploads(&agent.wait().success()).len()).sum()
}

#[test]
fn host_one_agent_of_many_uploads_a_file() {
    require!(program("cc"), program("curl"), program("objcopy"));
    let place = Place::new();
    let (file, one, other) = (padded(&place, 4 << 20), place.collector(""), place.collector(""));
    assert_eq!(race(&place, &[&one.url, &other.url], &file), 1);
    assert_eq!(
        one.metric("file_bytes_total") + other.metric("file_bytes_total"),
        file.metadata().unwrap().len()
    );
}
