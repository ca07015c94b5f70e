//! Java's frames, in unmodified JVMs.
//!
//! `PERFSCOPE_TEST_JAVAS` names more `java` programs to check, with colons between them.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use perfscope_testkit::{Output, Run, Running, Value, Workload, need, perfscope, require, scratch};

use crate::symbols::python::{codes, share};

const JDK: &str = "/usr/lib/jvm/java-17-openjdk-amd64";
const DEBIAN: &str = "/usr/lib/jvm/java-17-openjdk-amd64/bin/java";
const CONDA: &str = "openjdk=25";
/// A fifth may fall in the JVM's own threads. One standard deviation of a 75% share is then 0.6 points.
const SAMPLES: &str = "-F 3989 -N 6000";
/// What the program marks until it is told to go on.
const READY: i64 = 1000;

fn machines() -> Vec<PathBuf> {
    let more = std::env::var("PERFSCOPE_TEST_JAVAS").unwrap_or_default();
    let more = more.split_terminator(':').map(PathBuf::from);
    [DEBIAN.into(), need::runtime_programs(CONDA).join("java")].into_iter().chain(more).collect()
}

/// A command that runs `Planted.java`. With `-Xbatch`, a method is compiled at a known call.
fn planted(java: impl AsRef<Path>, options: &str, mode: &str) -> Vec<PathBuf> {
    let compile = format!("{JDK}/bin/javac -encoding UTF-8 -d classes Planted.java");
    let classes = Workload::new("classes", "sh", "sh", &compile).no_default_flags();
    let classes = classes.file("Planted.java", include_str!("Planted.java")).build();
    let library = Workload::c("libplanted.so", include_str!("planted_jni.c")).flags([
        "-shared",
        "-fPIC",
        &format!("-I{JDK}/include"),
        &format!("-I{JDK}/include/linux"),
    ]);
    let options = format!(
        "-Xmx64m -XX:-UsePerfData -Dfile.encoding=UTF-8 -Dstderr.encoding=UTF-8 {options} -cp"
    );
    let options = options.split_whitespace().map(PathBuf::from);
    let rest = [classes, "Planted".into(), mode.into(), library.build()];
    [java.as_ref().into()].into_iter().chain(options).chain(rest).collect()
}

fn warm(command: &[PathBuf]) -> Running {
    let server = Run::new(&command[0]).args(&command[1..]).spawn();
    server.wait_for_stdout("warm");
    server
}

fn trace_marks(run: Run, command: &[PathBuf]) -> Output {
    run_when_ready(run.words("-e syscalls:sys_enter_getpgid"), command)
}

/// Lets the program go on once its frames are being read.
fn run_when_ready(run: Run, command: &[PathBuf]) -> Output {
    let mut running = run.words("--format json --").args(command).pipe_stdin().spawn();
    running.wait_for_stdout("Planted.ready");
    let mut input = running.take_stdin();
    input.write_all(b"\n").unwrap();
    running.wait().success()
}

fn names(row: &Value) -> Vec<String> {
    row["stack"].as_array().unwrap().iter().map(|name| name.as_str().unwrap().into()).collect()
}

/// Each marked call's number and its stack, leaf first.
fn marks(output: &Output) -> Vec<(i64, Vec<String>)> {
    let mark =
        |row: &Value| (-i64::from(row["fields"]["pid"].as_i64().unwrap() as i32), names(row));
    output.table("event").iter().map(mark).filter(|(number, _)| *number != READY).collect()
}

/// The same as the JVM has them: each method with its line.
fn reported(output: &Output) -> BTreeMap<i64, Vec<(String, i32)>> {
    let frame = |text: &String| {
        text.rsplit_once(' ').map(|(name, line)| (name.into(), line.parse().unwrap()))
    };
    let stack = |row: &Value| names(row)[1..].iter().map(|text| frame(text).unwrap()).collect();
    own_rows(&output.stderr).map(|row| (row["number"].as_i64().unwrap(), stack(&row))).collect()
}

/// The program prints to standard error.
fn own_rows(text: &str) -> impl Iterator<Item = Value> {
    text.lines().filter_map(|line| line.parse().ok())
}

fn is_java(name: &str) -> bool {
    ["Planted", "java.", "jdk."].iter().any(|start| name.starts_with(start))
}

fn check_calls(marks: Vec<(i64, Vec<String>)>, reported: &BTreeMap<i64, Vec<(String, i32)>>) {
    assert!(marks.len() >= 9 && marks.len() == reported.len(), "{marks:?}");
    for (number, stack) in marks {
        let ours = Vec::from_iter(stack.iter().filter(|name| is_java(name)));
        let theirs = Vec::from_iter(reported[&number].iter().map(|(name, _)| name));
        let place = |name: &str| stack.iter().position(|it| it.contains(name));
        match number {
            // The JVM leaves out the thread that carries a virtual one.
            10 => assert!(
                ours.starts_with(&theirs) && place("ForkJoinWorkerThread.run").is_some(),
                "{stack:?}"
            ),
            // Its outer frames may be on the heap.
            11 if place("[cut]").is_some() => {
                assert!(ours.len() >= 5 && theirs.starts_with(&ours), "{stack:?}")
            }
            11 => assert!(ours.starts_with(&theirs), "{stack:?}"),
            _ => assert_eq!(
                (&ours, stack.last()),
                (&theirs, theirs.last().copied()),
                "{number}: {stack:?}"
            ),
        }
        assert!(
            place("getpgid").is_some() && place("getpgid") < place("Planted.mark"),
            "{stack:?}"
        );
        if matches!(number, 2 | 4) {
            let order = [
                "Planted.calledBack",
                "JavaCalls::",
                "call_java",
                "Java_Planted_callBack",
                "Planted.callBack",
            ];
            assert!(order.map(|name| place(name).unwrap()).is_sorted(), "{stack:?}");
        }
    }
}

#[test]
fn host_java_stacks_are_those_that_the_jvm_reports() {
    require!(tracepoints(), path(DEBIAN), runtime(CONDA), program("cc"));
    for java in machines() {
        println!("{}", java.display());
        let run = perfscope!("trace", "--call-graph=dwarf");
        let output = trace_marks(run, &planted(&java, "-Xbatch", "calls"));
        check_calls(marks(&output), &reported(&output));
    }
}

#[test]
fn host_a_recording_keeps_java_frames_and_their_lines() {
    require!(tracepoints(), path(DEBIAN), runtime(CONDA), program("cc"));
    let folder = scratch();
    let data = folder.path().join("a.data");
    for java in machines() {
        let live = trace_marks(
            perfscope!("trace", "--call-graph=fp", "--record", data),
            &planted(&java, "-Xbatch", "calls"),
        );
        let reported = reported(&live);
        check_calls(marks(&live), &reported);
        check_calls(
            marks(&perfscope!("script", "--format", "json", "-i", data).success()),
            &reported,
        );
        let text = perfscope!("trace", "--input", data, "-g", "-e", "syscalls:sys_enter_getpgid")
            .success()
            .stdout;
        let ours = text.lines().filter(|line| !line.contains("Planted.ready"));
        let line_of = |line: &str| {
            line.split_once("Planted.java:")?.1.trim_end_matches(')').parse::<i32>().ok()
        };
        let ours = Vec::from_iter(ours.filter_map(line_of));
        let theirs = reported
            .values()
            .flatten()
            .filter(|(name, line)| name.starts_with("Planted") && *line > 0);
        let theirs = Vec::from_iter(theirs.map(|(_, line)| *line));
        assert!(theirs.len() > 400 && ours.ends_with(&theirs), "{ours:?}\n{theirs:?}");
    }
}

#[test]
fn host_an_unloaded_java_class_never_lends_its_name() {
    require!(tracepoints(), path(DEBIAN), runtime(CONDA), program("cc"));
    for java in machines() {
        let marks = marks(&trace_marks(
            perfscope!("trace", "-g"),
            &planted(&java, "-Xbatch -XX:+UseSerialGC", "churn"),
        ));
        assert_eq!(marks.len(), 120);
        for (number, stack) in marks {
            let made =
                Vec::from_iter(stack.iter().filter_map(|name| name.strip_prefix("Planted$Made")));
            assert_eq!(
                made,
                [format!("{number}.made{number}"), format!("{number}.accept")],
                "{stack:?}"
            );
        }
    }
}

fn check_split(what: &str, folded: &Path) {
    let [heavy, light] = [";Planted.heavy", ";Planted.light"].map(|name| share(folded, &[name]));
    let callers = format!(";Planted.main{};", ";Planted.descend".repeat(201));
    // The rest belongs to the JVM's own threads.
    let (whole, cut) = (share(folded, &[&callers, ";Planted.split"]), share(folded, &["[cut]"]));
    let both = heavy + light;
    let (heavy, light, unnamed) = (heavy / both, light / both, share(folded, &["[java]"]));
    println!(
        "{what}: heavy {heavy:.3}, light {light:.3}, whole {whole:.4}, cut {cut:.4}, unnamed {unnamed:.4}"
    );
    assert!((heavy - 0.75).abs() <= 0.03 && both >= 0.9 * whole);
    let own = share(folded, &["Planted."]);
    assert!(whole >= 0.5 && whole >= 0.99 * own && cut + unnamed <= 0.01);
}

#[test]
fn host_a_warm_java_has_its_planted_split_live_and_recorded() {
    require!(root(), path(DEBIAN), runtime(CONDA), program("cc"));
    let folder = scratch();
    let [live, data, later] =
        ["live.folded", "a.data", "later.folded"].map(|it| folder.path().join(it));
    let settings = [("G1", "fp"), ("Z", "dwarf"), ("Parallel", "dwarf"), ("Serial", "fp")];
    for (java, (collector, stacks)) in machines().iter().zip(settings.iter().cycle()) {
        let server = warm(&planted(java, &format!("-Xbatch -XX:+Use{collector}GC"), "split"));
        perfscope!("profile", "-p", server.pid().to_string(), "--export", live, "--record", data)
            .words(&format!("--call-graph={stacks} {SAMPLES}"))
            .success();
        drop(server);
        check_split(&format!("{} {collector} {stacks}", java.display()), &live);
    }
    perfscope!("report", "-i", data, "--export", later).success();
    check_split("recorded", &later);
}

#[test]
fn host_a_java_loop_without_a_safepoint_is_not_blamed_on_the_next_method() {
    require!(root(), path(DEBIAN), program("cc"));
    let server = warm(&planted(DEBIAN, "-Xbatch -XX:+UseSerialGC", "loops"));
    // A profile without stacks has the innermost method too.
    let output = perfscope!("profile", "-p", server.pid().to_string())
        .words("-F 3989 -N 500 --exclude-kernel --format json")
        .success();
    let samples = |names: &[&str]| -> u64 {
        let rows = output.table("function");
        let rows = rows.iter().filter(|row| names.iter().any(|&name| row["symbol"] == name));
        rows.map(|row| row["self"].as_u64().unwrap()).sum()
    };
    let callers = ["Planted.count", "Planted.countAndAllocate", "Planted.loops"];
    assert!(samples(&callers) >= 400 && samples(&["Planted.innocent"]) <= 50, "{output}");
}

#[test]
fn host_java_waits_have_their_planted_split() {
    require!(tracepoints(), path(DEBIAN), runtime(CONDA), program("cc"));
    let folder = scratch();
    let folded = folder.path().join("waits.folded");
    for (java, stacks) in
        machines().iter().zip(["--call-graph=fp", "--call-graph=dwarf"].iter().cycle())
    {
        let run = perfscope!("offcpu", stacks, "-i", "100ms", "--export", folded);
        let output = run_when_ready(run, &planted(java, "", "waits"));
        let [long, short] =
            [";Planted.waits;Planted.longWait;", ";Planted.waits;Planted.shortWait;"]
                .map(|name| share(&folded, &[name]));
        let expected = own_rows(&output.stderr).next().unwrap()["share"].as_f64().unwrap();
        assert!(
            (long / (long + short) - expected).abs() <= 0.03,
            "{long} and {short}, not {expected}"
        );
    }
}

#[test]
fn an_unknown_jvm_has_native_frames_and_one_notice() {
    require!(root(), perf_events(), program("cc"));
    let java = Workload::c("java", include_str!("future_jvm.c")).flag("-rdynamic").build();
    let mut running =
        perfscope!("profile", "-g", "--format", "json", "--", java).pipe_stdin().spawn();
    running.wait_for_stdout("HotSpot 99.0.1");
    drop(running.take_stdin());
    let output = running.wait().success();
    assert_eq!(codes(&output), ["runtime_unknown"], "{output}");
    output.row_where("function", "symbol", "interpret");
}
