//! What reports say of an agent that was killed, and of one whose clock is wrong.

use perfscope_testkit::{Output, Run, Running, Signal, Workload, require, wait_until};

use crate::remote::outages::dead_end;
use crate::remote::rig::{Place, busy, number, samples};

/// Those of an interval without samples, whose names end in a count of 0, are left out.
pub(crate) fn spooled(place: &Place) -> u64 {
    let names = place.files("spool/v1/profiles");
    names.iter().filter(|name| !name.starts_with('.') && !name.ends_with("-0")).count() as u64
}

fn watch(place: &Place, url: &str, interval: &str, work: &Running) -> Running {
    let options = format!("-i {interval} --no-kernel-callchain --spool spool -p {}", work.pid());
    place.agent(url, &options).spawn()
}

fn kill(agent: Running) {
    agent.signal(Signal::KILL);
    agent.wait();
}

/// The one note that has these words.
fn note(report: &Output, words: &str) -> serde_json::Value {
    let mut notes = report.table("note");
    notes.retain(|note| note["text"].as_str().unwrap().contains(words));
    assert_eq!(notes.len(), 1, "{report}");
    notes.remove(0)
}

fn send_spool(place: &Place, url: &str) -> Run {
    place.agent(url, "--on-demand --duration 1ms --spool spool")
}

#[test]
fn host_an_agent_that_is_killed_while_the_collector_hangs_has_spooled_all_it_took() {
    require!(perf_events(), program("cc"));
    let (place, work) = (Place::new(), Run::new(busy(1)).arg("600000").spawn());
    let collector = place.collector("");
    let agent = watch(&place, &collector.url, "100ms", &work);
    agent.wait_for_stdout("upload");
    collector.process.signal(Signal::STOP);
    // More than the courier takes in hand.
    wait_until("profiles are spooled", || spooled(&place) >= 20);
    kill(agent);
    let waiting = spooled(&place);
    collector.process.signal(Signal::CONT);
    let sent = number(&send_spool(&place, &collector.url).success().row("summary"), "profiles");
    let report = place.report(&collector.url, "");
    assert!(sent > 1 && sent <= waiting + 1 && !report.stdout.contains("missing"), "{report}");
    assert!(report.stdout.contains("an agent was killed, and lost what"), "{report}");
    assert_eq!(place.files("spool/v1/profiles"), [""; 0]);
}

#[test]
fn host_a_kill_in_the_first_interval_is_told_and_a_living_agent_is_not_taken_for_dead() {
    require!(perf_events(), program("cc"));
    let (place, work) = (Place::new(), Run::new(busy(1)).arg("600000").spawn());
    let collector = place.collector("");
    let agent = watch(&place, &collector.url, "1h", &work);
    wait_until("it samples", || place.files("spool/v1/runs").iter().any(|name| name.len() == 32));
    place.once(&collector.url, "--spool spool", &busy(2)).success();
    assert!(!place.report(&collector.url, "").stdout.contains("killed"));
    kill(agent);
    send_spool(&place, &collector.url).success();
    let report = place.report(&collector.url, "");
    assert!(report.stdout.contains("agents dropped 1 profiles"), "{report}");
    assert!(report.stdout.contains("an agent was killed"), "{report}");
    assert_eq!(report.row("summary")["profiles"], 1);
    assert_eq!(note(&report, "an agent was killed")["code"], "agent_killed");
    assert_eq!(note(&report, "agents dropped")["code"], "profile_dropped");
}

#[test]
fn host_an_agent_that_never_comes_back_is_missed_and_one_that_ends_is_not() {
    require!(perf_events(), program("cc"));
    let (place, work) = (Place::new(), Run::new(busy(1)).arg("600000").spawn());
    let collector = place.collector("");
    let start = |host: &str| {
        let options =
            format!("-i 500ms --no-kernel-callchain --host-name {host} -p {}", work.pid());
        let agent = place.agent(&collector.url, &options).spawn();
        let report = || place.ask("report", &collector.url, "--host").arg(host).run();
        wait_until("a profile is stored", || report().code() == 0);
        agent
    };
    start("ended").interrupt().success();
    kill(start("doomed"));
    let told = || place.report(&collector.url, "").stdout;
    wait_until("the report tells", || told().contains("killed or cut off in mid-run"));
    assert!(told().contains("on doomed, an agent was killed"), "{}", told());
}

#[test]
fn host_a_host_with_a_wrong_clock_is_in_the_report() {
    require!(perf_events(), program("cc"));
    let source = r#"
        #include <stdlib.h>
        #include <sys/syscall.h>
        #include <time.h>
        #include <unistd.h>
        int clock_gettime(clockid_t clock, struct timespec *time) {
            int outcome = syscall(SYS_clock_gettime, clock, time);
            if (clock == CLOCK_REALTIME) time->tv_sec += atol(getenv("CLOCK_ERROR"));
            return outcome;
        }"#;
    let shim = Workload::c("wrong-clock", source).flags(["-shared", "-fPIC"]).build();
    for (seconds, side) in [("-7200", "behind"), ("-31536000", "behind"), ("7200", "ahead of")] {
        let place = Place::new();
        let collector = place.collector("");
        let agent = |url: &str| {
            let run = place.once(url, "--spool spool", &busy(1));
            run.env("LD_PRELOAD", &shim).env("CLOCK_ERROR", seconds)
        };
        // The first is taken before the collector's clock is known.
        let taken =
            samples(&agent(&dead_end()).exits(1)) + samples(&agent(&collector.url).success());
        let report = place.report(&collector.url, "--since 10m");
        assert_eq!(samples(&report), taken);
        let told = note(&report, &format!("the clock is {side} the collector's"));
        assert_eq!(told["code"], "host_clock");
    }
}
