//! Real programs, in which `wait_NAME` waits for a lock that `hold_NAME` keeps, while a pool idles. See contend.c.

use std::io::Write;
use std::path::PathBuf;

use perfscope_testkit::{Output, Run, Value, Workload, need, perfscope, require, scratch};

const FUTEX: &str = "syscalls:sys_enter_futex";
const ROUNDS: u64 = 5;
const HOLD_NS: u64 = 4_000_000;
const JDK: &str = "/usr/lib/jvm/java-17-openjdk-amd64";
const PYTHON: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/locks/contend.py");

/// The program's names for its locks, each with our kind.
type Locks<'a> = &'a [(&'a str, &'a str)];

const C_LOCKS: Locks<'_> = &[
    ("mutex", "mutex"),
    ("pi", "pi-mutex"),
    ("shared", "mutex"),
    ("reader", "rwlock"),
    ("writer", "rwlock"),
    ("flock", "flock"),
    ("posix", "fcntl"),
    ("ofd", "fcntl"),
];
const GO_LOCKS: Locks<'_> = &[("mutex", "go"), ("reader", "go"), ("writer", "go")];
const PYTHON_LOCKS: Locks<'_> = &[("lock", "python"), ("rlock", "python")];

fn c() -> Workload {
    Workload::c("contend", include_str!("contend.c")).flag("-fomit-frame-pointer")
}

fn go() -> Workload {
    Workload::go("contend", include_str!("contend.go")).flag("-ldflags=-s -w")
}

fn has(row: &Value, stack: &str, function: &str) -> bool {
    row[stack].as_array().unwrap().iter().any(|frame| frame.as_str().unwrap().contains(function))
}

fn sum(rows: &[Value], column: &str) -> u64 {
    rows.iter().map(|row| row[column].as_u64().unwrap()).sum()
}

fn rows_of(output: &Output, waiter: &str, kind: &str) -> Vec<Value> {
    let is_meant = |row: &Value| row["kind"] == kind && has(row, "waiter", waiter);
    output.table("lock").into_iter().filter(is_meant).collect()
}

/// On its way to sleep, a thread may well meet the GIL or a lock of the kernel's, and in a library a real lock for a moment.
#[track_caller]
fn assert_idlers_are_left_out(output: &Output) {
    const LIBRARIES: [&str; 5] =
        ["Queue.", "CountDownLatch", "Semaphore.", "Event.wait", "_worker"];
    let is_idle = |row: &Value| {
        let (kind, is_long) =
            (row["kind"].as_str().unwrap(), row["max_ns"].as_u64() > Some(ROUNDS * HOLD_NS));
        let is_in_library = LIBRARIES.iter().any(|name| has(row, "waiter", name));
        kind != "gil"
            && !kind.starts_with("kernel")
            && (has(row, "waiter", "idle_on_") || is_in_library && is_long)
    };
    assert_eq!(output.table("lock").into_iter().find(is_idle), None);
}

/// Each wait is no shorter than the holder's sleep, and no longer than the waiter's own clock says.
#[track_caller]
fn assert_turns(output: &Output, locks: Locks<'_>) {
    for (name, kind) in locks {
        let rows = rows_of(output, &format!("wait_{name}"), kind);
        let waited_ns = output.row_where("planted", "name", *name)["waited_ns"].as_u64().unwrap();
        assert_eq!(sum(&rows, "count"), ROUNDS, "{name} in {output}");
        assert!(
            (ROUNDS * HOLD_NS..=waited_ns).contains(&sum(&rows, "total_ns")),
            "{name} in {output}"
        );
        assert!(rows.iter().all(|row| has(row, "holder", &format!("hold_{name}"))), "{rows:?}");
    }
    assert_idlers_are_left_out(output);
}

fn turns(options: &str, command: &[PathBuf]) -> Output {
    perfscope!("locks", "--format", "json")
        .words(options)
        .arg("--")
        .args(command)
        .arg("turns")
        .success()
}

/// Attaches while the first wait is under way, and lets each end only once it has been reported.
#[track_caller]
fn assert_stuck(family: &str, program: Run, locks: Locks<'_>) {
    let names: Vec<_> = locks.iter().map(|(name, _)| *name).collect();
    let mut program = program.arg("stuck").arg(names.join(",")).pipe_stdin().spawn();
    program.wait_for_stdout("ready");
    let watching = perfscope!()
        .words(&format!("locks --only {family} -i 20ms --format json -p {}", program.pid()))
        .spawn();
    let mut lines = program.take_stdin();
    for (name, kind) in locks {
        let is_reported = |line: &str| {
            line.contains(&format!("wait_{name}")) && line.contains(&format!("\"{kind}\""))
        };
        perfscope_testkit::wait_until(name, || watching.stdout().lines().any(is_reported));
        lines.write_all(b"\n").unwrap();
    }
    program.wait().success();
    let output = watching.wait().success();
    for (name, kind) in locks {
        let rows = rows_of(&output, &format!("wait_{name}"), kind);
        assert_eq!(
            (sum(&rows, "count"), &rows[0]["waiting"]),
            (1, &1.into()),
            "{name} in {output}"
        );
        assert!(rows.iter().any(|row| has(row, "holder", &format!("hold_{name}"))), "{rows:?}");
    }
    assert_idlers_are_left_out(&output);
}

#[test]
fn live_each_lock_of_c_is_found_and_a_recording_gives_the_same() {
    require!(tracepoint(FUTEX), program("cc"));
    let folder = scratch();
    let file = folder.path().join("locks.data");
    let live = turns(&format!("--record {}", file.display()), &[c().build()]);
    assert_turns(&live, C_LOCKS);
    let again = perfscope!("locks", "--format", "json", "--input", file).success();
    for table in ["lock", "lock_total"] {
        assert_eq!(live.table(table), again.table(table));
    }
}

#[test]
fn host_the_locks_of_musl_and_of_rust_are_found() {
    require!(tracepoint(FUTEX), program("musl-gcc"), program("rustc"));
    assert_turns(
        &turns("--only futex", &[c().compiler("musl-gcc").flag("-static").build()]),
        &C_LOCKS[..5],
    );
    let rust = Workload::new("contend", "rustc", "rs", include_str!("contend_rust.rs"));
    let rust = rust.no_default_flags().flags(["--edition=2021", "-Copt-level=1"]).build();
    let locks = [("mutex", "mutex"), ("reader", "rwlock"), ("writer", "rwlock")];
    assert_turns(&turns("--only futex", &[rust]), &locks);
}

#[test]
fn host_a_wait_from_before_the_attach_counts() {
    require!(tracepoint(FUTEX), program("cc"));
    assert_stuck("futex", Run::new(c().build()), &C_LOCKS[..2]);
    assert_stuck("file", Run::new(c().build()), &C_LOCKS[5..6]);
}

#[test]
fn host_goroutines_count_though_they_block_no_thread() {
    const NEWEST: &str = "go-nocgo=1.26";
    require!(tracepoint(FUTEX), program("go"), runtime(NEWEST));
    let newest = go().compiler(&need::runtime_programs(NEWEST).join("go").display().to_string());
    assert_turns(&turns("", &[newest.build()]), GO_LOCKS);
    for program in [go().compiler("go"), newest] {
        assert_stuck("go", Run::new(program.build()), GO_LOCKS);
    }
}

#[test]
fn host_pythons_locks_and_its_gil_are_found() {
    const NEWEST: &str = "python=3.14";
    require!(tracepoint(FUTEX), path("/usr/bin/python3"), runtime(NEWEST));
    let output = turns("--only futex", &["/usr/bin/python3".into(), PYTHON.into()]);
    assert_turns(&output, PYTHON_LOCKS);
    let mut hogged = rows_of(&output, "wait_in_turns", "gil");
    hogged.retain(|row| has(row, "holder", "hog_gil") || has(row, "holder", "main"));
    assert!(sum(&hogged, "total_ns") >= HOLD_NS, "{output}");
    assert_stuck(
        "futex",
        Run::new(need::runtime_programs(NEWEST).join("python3")).arg(PYTHON),
        PYTHON_LOCKS,
    );
}

#[test]
fn host_javas_monitors_and_locks_are_found() {
    const NEWEST: &str = "openjdk=25";
    require!(tracepoint(FUTEX), path(JDK), runtime(NEWEST));
    let compile = format!("{JDK}/bin/javac -d classes Contend.java");
    let classes = Workload::new("classes", "sh", "sh", &compile).no_default_flags();
    let classes = classes.file("Contend.java", include_str!("Contend.java")).build();
    for programs in [PathBuf::from(JDK).join("bin"), need::runtime_programs(NEWEST)] {
        let java =
            Run::new(programs.join("java")).words("-Xmx32m -XX:-UsePerfData -cp").arg(&classes);
        assert_stuck(
            "futex",
            java.arg("Contend"),
            &[("monitor", "monitor"), ("lock", "java"), ("reader", "java")],
        );
    }
}

#[test]
fn wrong_options_and_inputs_are_refused_with_the_reason() {
    require!(perf_events());
    perfscope!().words("locks --only mutex -- true").exits(2).says("futex");
    let folder = scratch();
    let run = |words: &str| perfscope!().words(words).current_dir(folder.path());
    run("record -e page-faults:u -- true").success();
    assert!(run("locks --input perf.data").run().says("locks --record").code() != 0);
}
