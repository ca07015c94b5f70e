use perfscope_testkit::{Run, perfscope, require, scratch};
use perfscope_tracefs::{Probe, ProbeKind, TemporaryProbes};

use crate::ftrace::{events, ftrace, machine_state, trace_cmd_report};

fn run(line: &str) -> Run {
    perfscope!("ftrace").words(line)
}

#[test]
fn guest_a_marker_is_extracted_for_trace_cmd_and_reset_undoes_start() {
    require!(guest, program("trace-cmd"));
    let ((_turn, tracefs), folder) = (ftrace(), scratch());
    let (before, file) = (machine_state(&tracefs), folder.path().join("trace.dat"));
    run("start -e printk:console -C mono -e sched_switch -f next_pid==99999 -R stacktrace:1")
        .success();
    let status = run("status --format json").success();
    assert_eq!(status.row("instance")["clock"], "mono");
    let switch = status.row_where("tracepoint", "name", "sched:sched_switch");
    assert_eq!(
        (&switch["filter"], switch["triggers"].as_array().map(Vec::len)),
        (&"next_pid==99999".into(), Some(1))
    );

    run("mark hello from the test").success();
    // Linux 5.10 traces only what is urgent enough for the console.
    std::fs::write("/dev/kmsg", "<3>said to printk\n").unwrap();
    run("stop").success();
    run("mark too late").exits(1).says("tracing is off");
    assert!(run("show").success().stdout.contains("tracing_mark_write: hello from the test"));
    run("extract -o").arg(&file).success();
    let report = trace_cmd_report(&file);
    assert!(
        report.contains("tracing_mark_write: hello from the test")
            && report.contains("said to printk"),
        "{report}"
    );

    run("reset").success();
    assert_eq!(machine_state(&tracefs), before);
}

#[test]
fn guest_instances_and_overruns_are_saved_in_every_version() {
    require!(guest, program("trace-cmd"));
    let ((_turn, tracefs), folder) = (ftrace(), scratch());
    let file = folder.path().join("trace.dat");
    run("start -B small -b 8 -e syscalls:sys_enter_getppid -f")
        .arg(format!("common_pid=={}", rustix::thread::gettid().as_raw_nonzero()))
        .success();
    for kind in ["--file-version 6", "--file-version 7", "--compression zstd"] {
        for _ in 0..5000 {
            std::hint::black_box(std::os::unix::process::parent_id());
        }
        run("extract -B small -o").arg(&file).words(kind).success().says("the kernel lost");
        let summary = run("report --format json --cpu 99").arg(&file).success().row("summary");
        assert_eq!(
            summary["events"].as_u64().unwrap() + summary["lost"].as_u64().unwrap(),
            5000,
            "{kind}"
        );
        // trace-cmd leaves the instance's name off the line after a gap.
        let words = |report: String| {
            Vec::from_iter(report.replace("small:", "").split_whitespace().map(String::from))
        };
        let ours = words(run("report -N").arg(&file).success().stdout);
        let theirs = words(trace_cmd_report(&file));
        let same = ours.iter().zip(&theirs).take_while(|(our, their)| our == their).count();
        let near =
            |all: &[String]| all[same.saturating_sub(20)..all.len().min(same + 20)].join(" ");
        assert!(ours == theirs, "{kind}\nours: {}\ntheirs: {}", near(&ours), near(&theirs));
    }
    assert_eq!(events(&file.with_extension("dat.old"))[0]["instance"], "small");
    run("reset -B small -d").success();
    assert!(tracefs.instances().unwrap().is_empty());
}

#[test]
fn guest_a_refused_start_changes_nothing() {
    require!(guest);
    let (_turn, tracefs) = ftrace();
    let before = machine_state(&tracefs);
    run("start -B made -e sched:sched_swich").exits(2).says("did you mean `sched:sched_switch`?");
    run("start -e sched_switch -f next_pid<prev_pid").exits(1).says("the kernel cannot run");
    run("start -C mono -e sched_switch -f next_pid==1 -R nonsense")
        .exits(1)
        .says("refused `nonsense`");
    run("start -p functoin").exits(1).says("did you mean `function`?");
    run("start -e sched").unprivileged().exits(1).says("root");
    assert_eq!(machine_state(&tracefs), before);
}

#[test]
fn guest_only_our_own_stale_probes_are_swept() {
    require!(guest);
    let (_turn, tracefs) = ftrace();
    let probe = Probe::new(ProbeKind::Kernel, "entry", "vfs_statfs").argument("depth=$stack");
    let mut ours = TemporaryProbes::new(&tracefs).unwrap();
    assert!(ours.add(probe.clone()).unwrap().find_field("depth").is_some());
    let refusal = ours
        .add(Probe::new(ProbeKind::Kernel, "bad", "vfs_statfs").argument("x=%nonsense"))
        .unwrap_err();
    assert!(refusal.to_string().contains("Invalid register name"), "{refusal}");

    // The same namespace and pid with another start time is a process that has gone.
    let mut tag: Vec<_> = ours.group().split('_').collect();
    tag[3] = "0";
    let (stale, foreign) = (
        probe.clone().group(tag.join("_")),
        probe.group("somebody").on_return(true).max_active(20),
    );
    [&stale, &foreign].into_iter().for_each(|probe| tracefs.add_probe(probe).unwrap());
    assert_eq!(tracefs.sweep_probes().unwrap(), 1);
    assert_eq!(tracefs.probes().unwrap().len(), 2);
    drop(ours);
    assert_eq!(tracefs.probes().unwrap(), std::slice::from_ref(&foreign));
    tracefs.remove_probe(&foreign).unwrap();
}
