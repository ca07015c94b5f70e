//! Clocks, losses and broken links, with a pusher that the test drives.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Mutex};

use perfscope_core::forward::LinkOptions;
use perfscope_core::{Loss, Notice, Sink};
use perfscope_testkit::{Output, Run, Signal, perfscope, require, scratch};

use crate::forward::rig::{ANSWER, Planted};

const HOUR_NS: u64 = 3_600_000_000_000;

fn waiting() -> LinkOptions {
    LinkOptions::default().wait(true)
}

fn socket_in(folder: &Path, name: &str) -> String {
    format!("unix:{}", folder.join(name).display())
}

fn puller(analyzer: &str, endpoint: &str) -> Run {
    perfscope!(analyzer, "-e", format!("app:tick//pull=\"{endpoint}\"/"), "--forward-wait")
}

fn json_puller(analyzer: &str, endpoint: &str) -> Run {
    puller(analyzer, endpoint).words("--format json --forward-lag 60s")
}

#[track_caller]
fn counts(output: &Output) -> (u64, u64) {
    let (summary, peer) = (output.row("summary"), output.row("peer"));
    assert_eq!((&summary["events"], &summary["lost"]), (&peer["events"], &peer["lost"]));
    let count = |name: &str| summary[name].as_u64().expect("a count");
    (count("events"), count("lost"))
}

#[test]
fn a_clock_an_hour_ahead_is_found_within_the_error_shown() {
    let folder = scratch();
    let socket = socket_in(folder.path(), "s");
    let running = json_puller("trace", &socket).spawn();
    let mut planted = Planted::open(&socket, HOUR_NS, &waiting());
    let times: Vec<u64> = (0..10).map(|_| planted.ticks(1, 0, 0)).collect();
    planted.finish();
    let output = running.wait().success().says("give or take");

    let peer = output.row("peer");
    // The planted clock is itself made from two readings of the calendar.
    let error_ns = peer["clock_error_ns"].as_u64().unwrap() + 1_000_000;
    assert!(peer["clock_offset_ns"].as_u64().unwrap().abs_diff(HOUR_NS) <= error_ns, "{output}");
    assert!(error_ns < 1_000_000_000, "{output}");
    let events = output.table("event");
    assert_eq!(events.len(), 10, "{output}");
    for (n, (event, time_ns)) in events.iter().zip(times).enumerate() {
        assert_eq!((&event["fields"]["n"], &event["host"]), (&n.into(), &"elsewhere".into()));
        assert!(event["time_ns"].as_u64().unwrap().abs_diff(time_ns) <= error_ns, "{output}");
    }
}

#[test]
fn a_stopped_puller_stalls_nobody_and_counts_what_it_missed() {
    let folder = scratch();
    let socket = socket_in(folder.path(), "s");
    let running = json_puller("top", &socket).within(256, 120).spawn();
    let mut planted = Planted::open(&socket, 0, &waiting());
    planted.ticks(1, 0, 0);
    running.signal(Signal::STOP);
    planted.ticks(1000, 24 << 10, 0);
    planted.hear("too slow");
    running.signal(Signal::CONT);
    let now_ns = planted.ticks(0, 0, 0);
    planted.pusher.lost(&Loss::new(now_ns, now_ns, 0, 7));
    planted.finish();

    let output = running.wait().success().says("which these results lack");
    let (events, lost) = counts(&output);
    assert!(events + lost == 1008 && events > 600 && lost > 7, "{output}");
}

/// Passes connections on, one at a time, and lets the test cut them.
struct Relay(Arc<Mutex<Vec<UnixStream>>>);

impl Relay {
    /// `noise` is what each connection finds left over from an earlier writer.
    fn new(from: &Path, to: &Path, noise: &'static [u8]) -> Self {
        let (listener, to) = (UnixListener::bind(from).expect("a socket"), to.to_owned());
        let ends = Arc::<Mutex<Vec<UnixStream>>>::default();
        let shared = Arc::clone(&ends);
        std::thread::spawn(move || {
            for mut near in listener.incoming().flatten() {
                let mut ends = shared.lock().expect("no holder panics");
                let Ok(mut far) = UnixStream::connect(&to) else { continue };
                let _ = (near.write_all(noise), far.write_all(noise));
                for (source, sink) in [(&near, &far), (&far, &near)] {
                    let [mut source, mut sink] =
                        [source, sink].map(|end| end.try_clone().expect("a copy"));
                    std::thread::spawn(move || {
                        let _ = std::io::copy(&mut source, &mut sink);
                        sink.shutdown(Shutdown::Both)
                    });
                }
                ends.extend([near, far]);
            }
        });
        Self(ends)
    }

    fn cut_during(&self, meanwhile: impl FnOnce()) {
        let mut ends = self.0.lock().expect("no holder panics");
        ends.drain(..).for_each(|end| drop(end.shutdown(Shutdown::Both)));
        meanwhile();
    }
}

#[test]
fn a_cut_link_comes_back_through_noise_and_counts_the_events_between() {
    let folder = scratch();
    let half_a_frame = b"tail of a frame\xf5PSE\x01\x08\0\0\x20\0\0\0\x01\x02\x03\x04cut";
    let relay = Relay::new(&folder.path().join("near"), &folder.path().join("far"), half_a_frame);
    let running = json_puller("trace", &socket_in(folder.path(), "near")).spawn();
    let mut planted = Planted::open(&socket_in(folder.path(), "far"), HOUR_NS, &waiting());
    planted.ticks(10, 0, 0);
    planted.idle_until("the first events", || running.stdout().lines().count() >= 10);
    relay.cut_during(|| {
        planted.hear("went away");
        planted.ticks(25, 0, 0);
        planted.idle_until("the puller to notice", || running.stderr().contains("link is down"));
    });
    planted.idle_until("the link", || running.stderr().contains("up again"));
    // The gap was announced a little way ahead.
    std::thread::sleep(std::time::Duration::from_millis(200));
    planted.ticks(10, 0, 0);
    planted.finish();

    let output = running.wait().success();
    assert_eq!(counts(&output), (20, 25), "{output}");
    assert_eq!(output.row("peer")["reconnections"], 1);
    let numbers: Vec<_> =
        output.table("event").iter().map(|event| event["fields"]["n"].clone()).collect();
    assert_eq!(numbers, (0..10).chain(35..45).collect::<Vec<u64>>());
}

#[test]
fn a_new_run_of_the_pusher_is_followed_and_the_gap_is_told() {
    let folder = scratch();
    let socket = socket_in(folder.path(), "s");
    let running = json_puller("trace", &socket).spawn();
    let mut first = Planted::open(&socket, 0, &waiting());
    first.ticks(3, 0, 0);
    first.idle_until("the first events", || running.stdout().lines().count() >= 3);
    drop(first);
    running.wait_for_stderr("link is down");
    perfscope_testkit::wait_until("the socket to go", || !folder.path().join("s").exists());
    let mut second = Planted::open(&socket, HOUR_NS, &waiting());
    second.idle_until("the link", || running.stderr().contains("a new run"));
    std::thread::sleep(std::time::Duration::from_millis(200));
    second.ticks(4, 0, 0);
    second.finish();
    assert_eq!(counts(&running.wait().success().says("is not counted")), (7, 0));
}

#[test]
fn host_a_silent_peer_does_not_hold_local_events_and_its_late_ones_are_counted() {
    require!(tracepoint(ANSWER), program("python3"));
    let folder = scratch();
    let socket = socket_in(folder.path(), "s");
    let script = "import os, sys\nfor line in sys.stdin: os.getsid(0)";
    let run = puller("trace", &socket).words("--format json --forward-lag 200ms -e").arg(ANSWER);
    let mut running = run.args(["--", "python3", "-c", script]).pipe_stdin().spawn();
    let mut planted = Planted::open(&socket, 0, &waiting());
    let before_ns = planted.ticks(0, 0, 0);
    let mut input = running.take_stdin();
    input.write_all(b"\n").unwrap();
    running.wait_for_stdout(ANSWER);
    running.wait_for_stderr("silent or too far behind");
    for _ in 0..5 {
        let _ = planted.pusher.event(&perfscope_core::Event::new(
            0,
            before_ns + 1000,
            0,
            1,
            1,
            &[0; 24],
        ));
    }
    planted.finish();
    running.wait_for_stderr("the stream has ended");
    drop(input);
    let output = running.wait().success();
    assert_eq!(counts_of_run(&output), (1, 5), "{output}");
}

fn counts_of_run(output: &Output) -> (usize, u64) {
    (output.table("event").len(), output.row("summary")["lost"].as_u64().expect("a count"))
}

#[test]
fn host_a_peers_tasks_and_addresses_never_get_this_machines_names() {
    require!(tracepoint(ANSWER), path("/proc/kallsyms"));
    let mut symbols = String::new();
    std::fs::File::open("/proc/kallsyms").unwrap().read_to_string(&mut symbols).unwrap();
    let line = symbols.lines().find(|line| line.ends_with(" T schedule")).expect("schedule");
    let address = u64::from_str_radix(&line[..line.find(' ').unwrap()], 16).unwrap();
    let folder = scratch();
    let socket = socket_in(folder.path(), "s");
    let run = puller("trace", &socket).words("--forward-lag 60s -a -e");
    let running = run.arg(format!("{ANSWER}/pid==7777777/")).spawn();
    let mut planted = Planted::open(&socket, 0, &waiting());
    planted.ticks(1, 0, address);
    planted.finish();
    let told = running.wait_for_stdout("host=elsewhere");
    assert!(told.contains("<...>") && told.contains(&format!("{address:x}")), "{told}");
    assert!(!running.interrupt().success().stdout.contains("schedule"));
}

#[test]
fn another_version_and_another_event_are_named() {
    let folder = scratch();
    let listener = UnixListener::bind(folder.path().join("v2")).unwrap();
    let running = puller("trace", &socket_in(folder.path(), "v2")).spawn();
    let (mut connection, _) = listener.accept().unwrap();
    connection.write_all(b"\xf5PSE\x02\x02\0\0\0\0\0\0\0\0\0\0").unwrap();
    running.wait().exits(1).says("version 2 of the wire format");

    let socket = socket_in(folder.path(), "s");
    let _planted = Planted::open(&socket, 0, &LinkOptions::default());
    let event = format!("sched:sched_switch//pull=\"{socket}\"/");
    let output = perfscope!("trace", "-e", event).exits(1).says("which has app:tick");
    assert_eq!(output.stdout, "");
}

#[test]
fn a_puller_gets_the_notices_from_before_it_came_and_from_after() {
    let folder = scratch();
    let socket = socket_in(folder.path(), "s");
    let mut planted = Planted::open(&socket, 0, &LinkOptions::default());
    planted.pusher.notice(&Notice::new("early", "said first"));
    planted.pusher.notice(&Notice::progress("wrote", "not about the events"));
    let running = json_puller("trace", &socket).spawn();
    planted.hear("has connected");
    planted.pusher.notice(&Notice::loss("late", "said last"));
    planted.finish();
    let output = running.wait().success();
    let notes = output.table("note");
    let codes: Vec<_> = notes.iter().map(|note| note["code"].as_str().unwrap()).collect();
    assert_eq!(codes, ["peer_clock", "early", "late"], "{output}");
    assert_eq!(notes[2]["text"], format!("pull={socket}: said last"));
}

#[test]
fn events_from_before_the_run_are_left_out_with_a_notice() {
    let (folder, before_ns) = (scratch(), perfscope_core::monotonic_ns());
    let socket = socket_in(folder.path(), "s");
    let running = json_puller("trace", &socket).spawn();
    let mut planted = Planted::open(&socket, 0, &waiting());
    let _ = planted.pusher.event(&perfscope_core::Event::new(0, before_ns / 2, 0, 1, 1, &[0; 24]));
    planted.ticks(3, 0, 0);
    planted.finish();
    let output = running.wait().success().says("1 events from before the run's start");
    assert_eq!(counts(&output), (3, 0), "{output}");
    assert!(output.table("note").iter().any(|note| note["code"] == "peer_began_earlier"));
}
