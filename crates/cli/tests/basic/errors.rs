//! Each mistake and refusal names its cause and its fix.

use perfscope_testkit::{perfscope, require, scratch};

use crate::workload::{GETPPID, program};

#[test]
fn live_a_typo_is_explained() {
    require!(tracepoints());
    perfscope!("trace", "-e", "sched:sched_swich")
        .exits(2)
        .says("did you mean `sched:sched_switch`");
    perfscope!("trace", "-e", "sched:sched_switch/next_pdi>1/").exits(2).says("next_pid");
}

#[test]
fn what_would_be_ignored_is_refused() {
    let pair = "multi-trace -e a:b -e c:d";
    for (line, expected) in [
        ("trace -e sched:sched_switch//stak/", "did you mean 'stack'"),
        ("trace -e sched:sched_switch//key=next_pid/", "no use for 'key'"),
        ("trace -e sched:sched_switch --exclude-user", "no privilege level"),
        ("trace -e cycles", "system:name"),
        ("trace", "name the events"),
        ("profile --duration 3d", "the units are"),
        ("profile -m 3 -- true", "power of two"),
        ("multi-trace -e a:b", "two stages"),
        (&format!("{pair} --detail"), "--than"),
        (&format!("{pair} --than 1ms --detail=samecpus"), "samecpu"),
    ] {
        perfscope!().words(line).exits(2).says(expected);
    }
}

#[test]
fn live_the_command_s_fate_is_the_exit_status() {
    require!(perf_events(), program("cc"));
    perfscope!("profile", "--", "no-such-program")
        .exits(127)
        .says("no-such-program: command not found");
    perfscope!("profile", "--", "/etc/passwd").exits(126).says("cannot run /etc/passwd");
    perfscope!("profile", "--", program(), "exit", "3").exits(3);
    perfscope!("profile", "-p", "4194303").exits(1).says("there is no process 4194303");
}

#[test]
fn live_an_ordinary_user_is_told_what_is_missing() {
    require!(root(), tracepoints());
    perfscope!("trace", "-e", GETPPID, "--", "true").unprivileged().exits(1).says("root");
    perfscope!("profile", "-a")
        .unprivileged()
        .exits(1)
        .says("sudo sysctl kernel.perf_event_paranoid=0");
}

#[test]
fn guest_an_ordinary_user_gets_what_the_kernel_permits() {
    require!(guest());
    let set = |name: &str, value: &str| {
        std::fs::write(format!("/proc/sys/kernel/{name}"), value).unwrap()
    };
    let get = |name: &str| std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap();
    let (paranoid, mlock) = (get("perf_event_paranoid"), get("perf_event_mlock_kb"));
    let folder = scratch();
    let profile = |limit: &str| {
        let run =
            perfscope_testkit::Run::new("prlimit").arg(limit).arg(env!("CARGO_BIN_EXE_perfscope"));
        run.words("profile --format json --")
            .arg(program())
            .words("split 200")
            .current_dir(folder.path())
    };
    set("perf_event_paranoid", "2");
    let user_only = perfscope!("profile", "--format", "json", "--", program(), "split", "200")
        .unprivileged()
        .run();
    set("perf_event_mlock_kb", "32");
    let shrunk = profile("--memlock=0").unprivileged().run();
    set("perf_event_mlock_kb", "0");
    let no_memory = profile("--memlock=0").unprivileged().run();
    set("perf_event_paranoid", "3");
    let forbidden = perfscope!("profile", "--", "true").unprivileged().run();
    set("perf_event_paranoid", &paranoid);
    set("perf_event_mlock_kb", &mlock);

    assert_eq!(
        user_only.success().says("only user code").table("function")[0]["symbol"],
        "three_quarters"
    );
    assert_eq!(shrunk.success().table("function")[0]["symbol"], "three_quarters");
    no_memory.exits(1).says("perf_event_mlock_kb").says("ulimit -l");
    forbidden.exits(1).says("kernel.perf_event_paranoid is 3");
}
