//! `syscalls`.

use perfscope_testkit::{Run, Value, need};

use crate::in_kernel::both::{both_and_own, columns, gated, started};
use crate::in_kernel::{json, number, sum, workload};

#[test]
fn live_calls_count_the_same_and_take_as_long_in_both_engines() {
    require_ebpf!();
    let lines = ["syscalls --than 95ms", "syscalls --engine ring"];
    let ([bpf, ring], own) = both_and_own(lines, gated(["timed-calls"]));
    let bpf = bpf.says("engine: bpf");
    let counted = "name count errors restarts untimed";
    assert_eq!(columns(&bpf.table("syscall"), counted), columns(&ring.table("syscall"), counted));
    assert_eq!(
        columns(&bpf.table("error"), "name error count"),
        columns(&ring.table("error"), "name error count")
    );
    assert_eq!(ring.row_where("syscall", "name", "getppid")["count"], 1000);
    assert_eq!(bpf.row_where("error", "name", "fchdir")["count"], 777);

    let naps = [&bpf, &ring].map(|output| output.row_where("syscall", "name", "nanosleep"));
    let slow = bpf.table("slow").into_iter().filter(|row| row["name"] == "nanosleep").count();
    assert!(slow >= 11 && naps[0]["than"] == slow, "{bpf}");

    // Each nap takes no less than was asked for, and no more than the program saw. So does the nth shortest.
    let [least, most] = ["asked_ns", "wall_ns"].map(|column| {
        let mut times: Vec<_> = own.table("nap").iter().map(|nap| number(nap, column)).collect();
        times.sort_unstable();
        [times.iter().sum(), times[0], times[19], times[9], times[18], times[19]]
    });
    for (row, percent) in naps.iter().zip([4, 1]) {
        for (at, name) in "total_ns min_ns max_ns p50_ns p95_ns p99_ns".split(' ').enumerate() {
            let error = if name.starts_with('p') { percent } else { 0 };
            let bounds = least[at] * (100 - error) / 100..=most[at] * (100 + error) / 100;
            assert!(bounds.contains(&number(row, name)), "{name} in {bounds:?}: {row}");
        }
    }
}

#[test]
fn host_percentiles_are_within_4_percent_of_the_pairs_that_they_sum() {
    require_ebpf!();
    let output =
        json("syscalls --engine bpf --than 0").arg("--").arg(workload()).arg("calls").success();
    assert_eq!(output.row("summary")["lost"], 0);
    let pairs = output.table("slow");
    for row in output.table("syscall").iter().filter(|row| row["untimed"] == 0) {
        let own = pairs.iter().filter(|pair| pair["name"] == row["name"]);
        let mut times: Vec<_> = own.map(|pair| number(pair, "latency_ns")).collect();
        times.sort_unstable();
        let exact = [times.len() as u64, times.iter().sum(), times[0], times[times.len() - 1]];
        assert_eq!(["count", "total_ns", "min_ns", "max_ns"].map(|name| number(row, name)), exact);
        for percent in [50, 95, 99] {
            let known = times[(times.len() * percent).div_ceil(100) - 1];
            assert!(number(row, &format!("p{percent}_ns")).abs_diff(known) <= known / 25, "{row}");
        }
    }
    let failed = output.table("event").into_iter().filter(|row| row["fields"]["ret"] == -9);
    assert_eq!(failed.count(), 777);
}

#[test]
fn host_intervals_threads_and_namespaces_divide_the_same_calls() {
    require_ebpf!(program("unshare"));
    let inside = Run::new("unshare").words("--pid --fork --mount-proc");
    let run = inside.arg(env!("CARGO_BIN_EXE_perfscope")).words("syscalls --engine bpf --perins");
    let output = run.words("-i 30ms --format json --").arg(workload()).arg("calls").success();
    let rows = output.table("syscall");
    let named = |name: &'static str| rows.iter().filter(move |row| row["name"] == name);
    let mut tids: Vec<_> = named("fchdir").map(|row| number(row, "tid")).collect();
    tids.sort_unstable();
    tids.dedup();
    let by_thread = |tid: &u64| sum(named("fchdir").filter(|row| row["tid"] == *tid), "errors");
    assert_eq!(tids.iter().map(by_thread).collect::<Vec<_>>(), [200, 400, 177]);
    assert!(tids[2] < 20 && rows.iter().all(|row| row["comm"] == "in-kernel"), "{output}");
    assert_eq!(sum(named("nanosleep"), "count"), 20);
}

#[test]
fn host_a_call_under_way_at_the_end_is_unfinished() {
    require_ebpf!();
    for end in ["--duration 0.5", ""] {
        let run =
            started(json("syscalls -v --engine bpf").words(end).words("-- sleep 100").spawn());
        let output = if end.is_empty() {
            std::thread::sleep(std::time::Duration::from_millis(500));
            run.signal(perfscope_testkit::Signal::TERM);
            run.wait()
        } else {
            run.wait()
        };
        let call = output.row("unfinished");
        assert!(call["name"] == "clock_nanosleep" && call["comm"] == "sleep", "{output}");
        assert!(number(&call, "at_least_ns") <= number(&output.row("summary"), "duration_ns"));
    }
}

#[test]
fn host_what_a_full_map_had_no_room_for_is_counted_as_lost() {
    require_ebpf!();
    let run = |room: &str| {
        json("syscalls").args(["--bpf-entries", room]).arg("--").arg(workload()).within(512, 120)
    };
    let output = run("24").arg("calls").success().says("raise --bpf-entries");
    let summary = output.row("summary");
    let seen = number(&summary, "events") + number(&summary, "lost");
    assert!(number(&summary, "lost") > 0 && seen > 2 * 1797, "{output}");
    assert!(sum(&output.table("syscall"), "count") * 2 <= number(&summary, "events") + 24);
    run("4").arg("calls").success().says("Some threads are missing");
}

#[test]
fn host_slow_pairs_past_the_ring_are_lost_and_still_in_the_table() {
    require_ebpf!();
    let copy = "exec /bin/dd if=/dev/zero of=/dev/null bs=1 count=14000 status=none";
    let work = gated(copy.split(' '));
    let run = json(&format!("syscalls -v --engine bpf --than 0 -p {}", work.pid()));
    let run = started(run.within(512, 120).spawn());
    run.signal(perfscope_testkit::Signal::STOP);
    work.wait().success();
    run.signal(perfscope_testkit::Signal::CONT);
    let mut output = run.wait().success().says("ring was full");

    let printed = output.stdout.matches(r#"{"table":"slow""#).count() as u64;
    let is_kept =
        |line: &&str| ["syscall", "summary"].iter().any(|name| line[10..].starts_with(name));
    output.stdout = output.stdout.split_inclusive('\n').filter(is_kept).collect();
    assert_eq!(output.row_where("syscall", "name", "write")["count"], 14_000);
    let (lost, slow) =
        (number(&output.row("summary"), "lost"), sum(&output.table("syscall"), "than"));
    assert!(lost > 0 && printed + lost == slow, "{printed}\n{output}");
}

#[test]
fn guest_a_cgroup_and_the_machine_have_the_same_calls() {
    require_ebpf!(kernel("6.1"));
    let group = "/sys/fs/cgroup/in-kernel";
    if need::path("/sys/fs/cgroup/cgroup.procs").is_err() {
        Run::new("mount").words("-t cgroup2 none /sys/fs/cgroup").success();
    }
    // Until some controller is enabled, new cgroups share their parent's perf_event state.
    std::fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+pids").unwrap();
    // The search goes up through 32 cgroups, the task's own included.
    let inner = format!("{group}{}", "/inner".repeat(31));
    std::fs::create_dir_all(format!("{inner}/deeper")).unwrap();
    let [work, too_deep, outsider] = [(); 3].map(|()| gated(["calls"]));
    let lines = ["syscalls -v --engine bpf --cgroups in-kernel", "syscalls -v --engine bpf -a"];
    let runs = lines.map(|line| json(line).spawn()).map(started);
    std::fs::write(format!("{inner}/cgroup.procs"), work.pid().to_string()).unwrap();
    std::fs::write(format!("{inner}/deeper/cgroup.procs"), too_deep.pid().to_string()).unwrap();
    [work, too_deep, outsider].into_iter().for_each(|work| drop(work.wait().success()));
    let outputs = runs.map(|run| run.interrupt().success());
    let failures = outputs
        .each_ref()
        .map(|output| output.row_where("syscall", "name", "fchdir")["errors"].clone());
    assert_eq!(failures, [777, 3 * 777].map(Value::from));
}
