//! What was under way before the attach.

use std::fs;
use std::io::Write;

use perfscope_testkit::{
    Output, Run, Running, Value, Workload, perfscope, require, scratch, wait_until,
};

use crate::sched::sum;

const FRAME_POINTERS: [&str; 2] = ["-fno-omit-frame-pointer", "-fomit-frame-pointer"];

/// Starts the workload, and waits until these threads' `stat` files begin so.
fn start(flag: &str, mode: &str, states: &[&str]) -> Running {
    let workload = Workload::c("waiting", include_str!("hung.c")).flags(["-pthread", "-O1", flag]);
    let running = Run::new(workload.build()).words(mode).pipe_stdin().spawn();
    wait_until("the threads are in place", || {
        let threads = fs::read_dir(format!("/proc/{}/task", running.pid())).unwrap().flatten();
        let stats: String =
            threads.flat_map(|it| fs::read_to_string(it.path().join("stat"))).collect();
        states.iter().all(|state| stats.contains(state))
    });
    running
}

fn blocked(flag: &str) -> Running {
    let running = start(flag, "", &["(hung) S", "(locked) S", "(late) S"]);
    wait_until("the first thread pauses", || {
        fs::read_to_string(format!("/proc/{}/stat", running.pid())).unwrap().contains(") S")
    });
    running
}

fn attach(line: &str, running: &Running) -> Run {
    perfscope!().words(line).words(&format!("--format json -p {}", running.pid()))
}

fn rows_of(output: &Output, table: &str, comm: &str) -> Vec<Value> {
    output.table(table).into_iter().filter(|row| row["comm"] == comm).collect()
}

/// The machine's switches can overflow a ring, and the time in that gap is nobody's.
#[track_caller]
fn assert_lasts_the_run(output: &Output, rows: &[Value], column: &str) {
    let summary = output.row("summary");
    if summary["lost"] == 0 {
        assert_eq!(sum(rows, column), sum([&summary], "duration_ns"), "{output}");
    }
}

#[track_caller]
fn assert_awaits_reply(row: &Value) {
    let frames: Vec<_> =
        row["stack"].as_array().unwrap().iter().map(|it| it.as_str().unwrap()).collect();
    assert!(frames.windows(2).any(|two| two == ["await_reply", "serve"]), "{row}");
    assert!(
        frames.iter().any(|name| name.contains("pipe_read")) && !frames.contains(&"[cut]"),
        "{row}"
    );
}

#[test]
fn live_a_hung_thread_has_its_state_and_stack_in_both_engines() {
    require!(tracepoint("sched:sched_switch"), program("cc"), path("/proc/self/stack"));
    for (flag, options) in FRAME_POINTERS.into_iter().zip(["--call-graph fp", "--engine ring"]) {
        let running = blocked(flag);
        let output = attach("offcpu --duration 1", &running).words(options).success();
        let rows = rows_of(&output, "offcpu", "hung");
        assert!(matches!(&rows[..], [row] if row["state"] == "S"), "{output}");
        assert_awaits_reply(&rows[0]);
        assert_lasts_the_run(&output, &rows, "total_ns");
    }
}

#[test]
fn host_a_hung_thread_is_in_every_analyzer_and_in_its_recording() {
    require!(tracepoint("sched:sched_switch"), program("cc"), path("/proc/self/stack"));
    let (running, folder) = (blocked(FRAME_POINTERS[0]), scratch());
    for (analyzer, table, column) in [
        ("offcpu", "offcpu", "total_ns"),
        ("task-state -g", "wait_stack", "total_ns"),
        ("syscalls -g", "unfinished", "at_least_ns"),
        ("diagnose", "blocked", "at_least_ns"),
    ] {
        let recording = attach(analyzer, &running).words("--duration 0.3 --record hung.data");
        let live = recording.current_dir(&folder).success();
        let rows = rows_of(&live, table, "hung");
        assert_awaits_reply(&rows[0]);
        assert_lasts_the_run(&live, &rows, column);
        let again = perfscope!().words(analyzer).words("--format json --input hung.data");
        assert_eq!(rows_of(&again.current_dir(&folder).success(), table, "hung"), rows);
        let bytes = fs::read(folder.path().join("hung.data")).unwrap();
        assert!(!bytes.windows(8).any(|part| part == b"a secret"));
        if analyzer == "diagnose" {
            let (first, finding) = (&live.table("blocked")[0], &live.table("finding")[0]);
            assert_eq!(
                [&first["comm"], &first["call"], &first["function"]],
                ["locked", "futex", "take_lock"]
            );
            assert_eq!([&finding["kind"], &finding["function"]], ["lock", "take_lock"], "{live}");
        }
    }
    require!(program("perf"));
    Run::new("perf").words("script -i hung.data").current_dir(&folder).success();
}

#[test]
fn host_a_wait_from_before_the_attach_ends_with_its_wakeup() {
    require!(tracepoint("sched:sched_switch"), program("cc"));
    for line in ["offcpu --engine ring", "offcpu --call-graph fp"] {
        let mut running = blocked(FRAME_POINTERS[0]);
        let tracer = attach(line, &running).words("-i 50ms").spawn();
        tracer.wait_for_stdout("await_line");
        writeln!(running.take_stdin()).unwrap();
        running.wait_for_stdout("released");
        let reports = || tracer.stdout().matches("\"coverage\"").count();
        let released = reports();
        wait_until("more reports come", || reports() >= released + 4);
        let output = tracer.interrupt().success();
        let [hung, late] = ["hung", "late"].map(|name| rows_of(&output, "offcpu", name));
        assert_lasts_the_run(&output, &hung, "total_ns");
        let late_ns = sum(&late, "total_ns");
        assert!((50e6..=sum(&hung, "total_ns") - 50e6).contains(&late_ns), "{output}");
    }
}

#[test]
fn host_calls_from_before_the_attach_are_listed_in_both_engines() {
    require!(tracepoint("raw_syscalls:sys_enter"), program("cc"));
    for engine in ["ring", "auto"] {
        let mut running = blocked(FRAME_POINTERS[0]);
        let line = format!("syscalls -i 50ms --engine {engine} -p {}", running.pid());
        let tracer = perfscope!().words(&line).spawn();
        tracer.wait_for_stdout("errors");
        writeln!(running.take_stdin()).unwrap();
        let text = tracer.wait_for_stdout("already under way");
        let output = tracer.interrupt().success();
        let (before, unfinished) = output.stdout.split_once("had not returned").expect(&text);
        let has = |text: &str, comm, name| {
            text.lines().any(|line| line.split_whitespace().skip(1).take(2).eq([comm, name]))
        };
        assert!(has(before, "late", "read") && !has(unfinished, "late", "read"), "{output}");
        assert!(has(unfinished, "hung", "read") && has(unfinished, "locked", "futex"), "{output}");
    }
}

#[test]
fn host_the_text_of_offcpu_fits_a_screen_and_names_the_program_s_calls() {
    require!(tracepoint("sched:sched_switch"), program("cc"));
    let (running, folder) = (blocked(FRAME_POINTERS[0]), scratch());
    let data = folder.path().join("waits.data");
    attach("offcpu --engine ring --duration 50ms", &running).arg("--record").arg(&data).success();
    let text = |options| perfscope!("offcpu", "--input", data).words(options).success().stdout;
    let (short, whole) = (text(""), text("-g"));
    let is_row = |line: &&str| line.contains("pipe_read <- ");
    assert!(short.lines().filter(is_row).any(|it| it.contains("await_reply <- serve")), "{short}");
    assert!(short.lines().count() <= 22 && short.lines().all(|line| line.len() <= 80), "{short}");
    assert!(
        whole.contains("    await_reply\n    serve\n") && whole.contains("vfs_read"),
        "{whole}"
    );
}

#[test]
fn host_a_thread_that_starves_from_before_the_attach_waits_all_the_while() {
    require!(tracepoint("sched:sched_switch"), program("cc"));
    let running = start(FRAME_POINTERS[0], "starve", &["(starved) R"]);
    for engine in ["ring", "auto"] {
        let output = attach("rundelay --perins --duration 0.3", &running)
            .args(["--engine", engine])
            .success();
        let waited_ns = sum(&rows_of(&output, "rundelay", "starved"), "spent_ns");
        assert!((250e6..=300e6).contains(&waited_ns), "{output}");
    }
}

#[test]
fn host_a_hung_thread_is_found_in_a_pid_namespace() {
    require!(tracepoint("sched:sched_switch"), program("cc"), program("unshare"));
    let script = r#"sleep 100 & until grep -q '(sleep) S' /proc/$!/stat; do :; done
        "$0" task-state --perins --format json --duration 0.3 -p $!"#;
    let inside = Run::new("unshare").words("--pid --fork --mount-proc sh -c").arg(script);
    let output = inside.arg(env!("CARGO_BIN_EXE_perfscope")).success();
    let row = output.row_where("state", "comm", "sleep");
    assert_eq!([&row["state"], &row["host_tid"]], [&"S".into(), &Value::Null]);
    assert_lasts_the_run(&output, &[row], "spent_ns");
}

#[test]
fn host_each_rotated_file_has_the_hung_thread() {
    require!(tracepoint("raw_syscalls:sys_enter"), program("cc"));
    let (running, folder) = (blocked(FRAME_POINTERS[0]), scratch());
    let busy = Run::new("sh").args(["-c", "while sleep 0.01; do :; done"]).spawn();
    let line = format!("syscalls --record-time 100ms --record calls.data -p {}", busy.pid());
    let tracer = perfscope!().words(&format!("{line},{}", running.pid())).current_dir(&folder);
    let tracer = tracer.spawn();
    wait_until("there are four files", || folder.path().join("calls.data.3").exists());
    tracer.interrupt().success();
    let later = perfscope!().words("syscalls --format json --input calls.data.2");
    let output = later.current_dir(&folder).success();
    assert_eq!(output.row_where("unfinished", "comm", "hung")["name"], "read");
}

#[test]
fn host_a_command_counts_from_its_exec() {
    require!(tracepoint("sched:sched_switch"));
    let folder = scratch();
    let names = |output: Output| -> Vec<_> {
        output.table("slow_wait").iter().map(|wait| wait["comm"].clone()).collect()
    };
    let analyzer = "rundelay --than 1ns --format json";
    let live = perfscope!().words(analyzer).words("--record sleep.data -- sleep 0.01");
    let live = names(live.current_dir(&folder).success());
    assert!(!live.is_empty() && live.iter().all(|name| name == "sleep"), "{live:?}");
    let again = perfscope!().words(analyzer).words("--input sleep.data").current_dir(&folder);
    assert_eq!(names(again.success()), live);
}
