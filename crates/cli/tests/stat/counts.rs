//! Known numbers of events come out exactly.

use std::collections::BTreeSet;
use std::io::Write;

use perfscope_testkit::{Run, Value, perfscope, require, wait_until};

use crate::stat::{GETPPID, planted};

#[test]
fn live_groups_patterns_and_filters_count_what_was_planted() {
    require!(tracepoint(GETPPID), program("cc"));
    let events =
        "{syscalls:sys_enter_getpp*,faults:u},syscalls:sys_enter_close/fd>=1003/,task-clock";
    let output = perfscope!("stat", "-e", events, "--format", "json", "--", planted()).success();
    let count =
        |event: &str| output.row_where("counter", "event", event)["count"].as_u64().unwrap();
    assert_eq!((count(GETPPID), count("syscalls:sys_enter_close")), (75, 7));
    assert!((500..800).contains(&count("faults:u")), "{}", output.stdout);
    let clock = output.row_where("counter", "event", "task-clock");
    let used = count("task-clock") as f64 / output.row("time")["elapsed_ns"].as_f64().unwrap();
    assert!((clock["metric"].as_f64().unwrap() - used).abs() < 1e-6);
    assert_eq!(output.json().last().unwrap()["table"], "summary");
}

#[test]
fn live_counts_on_each_cpu_are_not_mistaken_for_multiplexing() {
    require!(tracepoint(GETPPID), program("cc"));
    let output = perfscope!("stat", "-A", "-e", GETPPID, "--format", "json", planted()).success();
    let rows = output.table("counter");
    assert_eq!(rows.iter().map(|row| row["count"].as_u64().unwrap()).sum::<u64>(), 75);
    assert!(rows.iter().all(|row| row["cpu"].is_u64() && row["running_share"] == 1.0), "{rows:?}");
}

#[test]
fn a_core_and_a_socket_sum_their_cpus() {
    require!(tracepoint(GETPPID), program("cc"));
    let cpus = perfscope_core::CpuSet::online().unwrap();
    let stat =
        |words: String| perfscope!("stat", "-e", GETPPID).words(&words).arg(planted()).success();
    let sum = |rows: &[Value], column: &str| -> u64 {
        rows.iter().filter_map(|row| row[column].as_u64()).sum()
    };
    for (option, siblings) in
        [("--per-core", "thread_siblings_list"), ("--per-socket", "core_siblings_list")]
    {
        let list = |cpu| format!("/sys/devices/system/cpu/cpu{cpu}/topology/{siblings}");
        let groups: BTreeSet<_> =
            cpus.iter().map(|cpu| std::fs::read(list(cpu)).unwrap()).collect();
        let rows = stat(format!("{option} --format json")).table("counter");
        assert_eq!(rows.len(), groups.len());
        assert_eq!((sum(&rows, "count"), sum(&rows, "cpus")), (75, cpus.len() as u64));
        assert!(rows.iter().all(|row| row["core"].is_u64() == (option == "--per-core")));
    }
    let text = stat("--per-core -x,".into()).stdout;
    let counts = text.lines().map(|line| line.split(',').nth(2).unwrap().parse::<u64>().unwrap());
    assert!(text.starts_with("S0-D0-C") && counts.sum::<u64>() == 75, "{text}");
}

#[test]
fn children_can_be_left_out() {
    require!(tracepoint(GETPPID), program("cc"));
    let output = perfscope!("stat", "--no-inherit", "-x,", "-e", GETPPID, planted()).success();
    assert!(output.stdout.starts_with(&format!("50,,{GETPPID},")), "{}", output.stdout);
}

#[test]
fn a_running_process_is_counted_by_thread_and_slice_until_it_ends() {
    require!(tracepoint(GETPPID), program("cc"));
    let mut workload = Run::new(planted()).arg("wait").pipe_stdin().spawn();
    workload.wait_for_stdout("ready");
    let pid = workload.pid();
    let options = format!("-p {pid} --perins -i 100 --period 20ms --format json");
    let stat = perfscope!("stat", "-e", GETPPID).words(&options).spawn();
    wait_until("an interval", || stat.stdout().contains("counter"));
    workload.take_stdin().write_all(b"x").unwrap();
    let rows = stat.wait().success().table("counter");
    assert!(rows.iter().all(|row| row["tid"] == pid && row["comm"] == "planted"), "{rows:?}");
    assert_eq!((&rows[0]["count"], rows[0]["slices"].as_array().unwrap().len()), (&0.into(), 5));
    let slices = rows.iter().flat_map(|row| row["slices"].as_array().unwrap());
    assert_eq!(slices.filter_map(|slice| slice.as_u64()).sum::<u64>(), 75);
    assert_eq!(rows.iter().map(|row| row["count"].as_u64().unwrap()).sum::<u64>(), 75);
}

#[test]
fn fields_and_counts_are_those_of_perf() {
    require!(tracepoint(GETPPID), program("cc"), program("perf"));
    let options = format!("stat -x, -r 2 -e {GETPPID},page-faults,cycles,L1-dcache-loads");
    let ours = perfscope!().words(&options).arg(planted()).success().stdout;
    let theirs =
        Run::new("perf").env("LC_ALL", "C").words(&options).arg(planted()).success().stderr;
    let fields = |text: &str| -> Vec<Vec<String>> {
        text.lines().map(|line| line.split(',').map(String::from).collect()).collect()
    };
    let (ours, theirs) = (fields(&ours), fields(&theirs));
    assert_eq!(ours[0][..4], ["75", "", GETPPID, "0.00%"]);
    assert_eq!((&ours[0][..4], &ours[0][5..]), (&theirs[0][..4], &theirs[0][5..]));
    let faults = |lines: &[Vec<String>]| lines[1][0].parse::<u64>().unwrap();
    assert!(faults(&ours).abs_diff(faults(&theirs)) < 20, "{ours:?} {theirs:?}");
    for at in [2, 3] {
        assert_eq!(ours[at][0] == "<not supported>", theirs[at][0] == "<not supported>");
    }
}

#[test]
fn live_an_event_that_the_machine_lacks_has_no_number() {
    require!(perf_events());
    let lacking = "software/config=999/";
    let output = perfscope!("stat", "-e", lacking, "--format", "json", "true").success();
    let row = output.row("counter");
    assert!(row["count"].is_null() && row["status"] == "not supported", "{row}");
    assert!(perfscope!("stat", "-e", lacking, "true").success().stdout.contains("<not supported>"));
}

#[test]
fn an_ordinary_user_gets_no_false_zero() {
    let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    if level.trim() != "2" {
        return assert!(perfscope!("stat", "-e", "cs", "true").unprivileged().run().code() <= 1);
    }
    let run = perfscope!("stat", "-e", "cs,faults", "--format", "json", "sleep", "0.01");
    let output = run.unprivileged().success().says("only user code");
    assert!(output.row_where("counter", "event", "cs")["count"].is_null());
    assert!(output.row_where("counter", "event", "faults:u")["count"].as_u64() > Some(10));
}

#[test]
fn guest_a_cgroup_counts_only_its_own_tasks() {
    require!(guest(), tracepoint(GETPPID), program("cc"));
    // The perf_event controller reaches new cgroups only once some controller has been enabled.
    let script =
        "mkdir -p /tmp/cg && { grep -q cgroup2 /proc/mounts || mount -t cgroup2 none /tmp/cg; } &&
        root=$(awk '$3 == \"cgroup2\" { print $2; exit }' /proc/mounts) &&
        echo +pids > $root/cgroup.subtree_control && mkdir -p $root/counted && echo $root";
    let root = Run::new("sh").args(["-c", script]).success().stdout;
    let work = format!("\"$0\"; echo $$ > {}/counted/cgroup.procs; exec \"$0\"", root.trim());
    let run = perfscope!(
        "stat",
        "-e",
        GETPPID,
        "-G",
        "counted",
        "--format",
        "json",
        "sh",
        "-c",
        work,
        planted()
    );
    let row = run.success().row("counter");
    assert!(row["count"] == 75 && row["cgroup"] == "counted", "{row}");
}
