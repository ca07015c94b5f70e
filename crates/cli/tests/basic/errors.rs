//! Each mistake and refusal names its cause and its fix.

use perfscope_testkit::{perfscope, require};

use crate::basic::workload::{GETPPID, program};

#[test]
fn host_a_typo_is_explained() {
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
fn host_the_command_s_fate_is_the_exit_status() {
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
