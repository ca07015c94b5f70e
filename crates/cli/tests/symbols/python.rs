//! Python's frames, in unmodified interpreters.
//!
//! `PERFSCOPE_TEST_PYTHONS` names more interpreters to check, with colons between them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use perfscope_testkit::{Output, Run, Value, Workload, need, perfscope, require, scratch};

const PLANTED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/symbols/planted.py");
/// It is stripped.
const DEBIAN: &str = "/usr/bin/python3";
const CONDA: [&str; 3] = ["python=3.9", "python=3.14", "python-freethreading=3.14"];
/// One standard deviation of a 75% share is then 0.7 points.
const SAMPLES: &str = "-F 3989 -N 4000";

fn interpreters() -> Vec<PathBuf> {
    let conda = CONDA.map(|spec| need::runtime_programs(spec).join("python3"));
    let more = std::env::var("PERFSCOPE_TEST_PYTHONS").unwrap_or_default();
    let more = more.split_terminator(':').map(PathBuf::from);
    [DEBIAN.into()].into_iter().chain(conda).chain(more).collect()
}

fn planted(run: Run, python: impl AsRef<Path>, arguments: &str) -> Run {
    run.arg("--").arg(python.as_ref()).args(["-S", "-E", PLANTED]).words(arguments)
}

fn tracing_marks(option: &str) -> Run {
    perfscope!("trace", "-e", "syscalls:sys_enter_getpgid", "--format", "json", option)
}

/// Each marked call's stack by its number, leaf first.
fn marks(output: &Output) -> BTreeMap<i32, Vec<String>> {
    let mark = |row: Value| {
        let names =
            row["stack"].as_array().unwrap().iter().map(|name| name.as_str().unwrap().into());
        (-(row["fields"]["pid"].as_i64().unwrap() as i32), names.collect())
    };
    output.table("event").into_iter().map(mark).collect()
}

/// The functions of `planted.py` in a stack. Names are qualified from 3.11.
fn own_functions(stack: &[String]) -> Vec<&str> {
    let source = include_str!("planted.py");
    let plain = stack.iter().map(|name| name.rsplit('.').next().unwrap());
    plain.filter(|name| *name == "<module>" || source.contains(&format!("def {name}("))).collect()
}

fn check_calls(output: &Output) {
    let main = ["calls", "<module>"];
    let under_main = |callers: &[&'static str]| [&["mark"], callers, &main].concat();
    let expected = [
        under_main(&[]),
        under_main(&["sell"]),
        under_main(&["größe"]),
        under_main(&["task"]),
        under_main(&[]),
        under_main(&["descend"; 41]),
        vec!["mark", "in_thread"],
        under_main(&[]),
    ];
    let marks = marks(output);
    assert_eq!(
        Vec::from_iter(marks.values().map(|stack| own_functions(stack))),
        expected,
        "{output}"
    );
    assert!(
        !marks.values().flatten().any(|name| name.starts_with("_PyEval_EvalFrame")),
        "{output}"
    );
}

/// The weight of the folded stacks that have all of `parts`, as a share of all.
pub(crate) fn share(folded: &Path, parts: &[&str]) -> f64 {
    let text = std::fs::read_to_string(folded).unwrap();
    let weight = |parts: &[&str]| -> f64 {
        let lines = text.lines().filter(|line| parts.iter().all(|part| line.contains(part)));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    };
    weight(parts) / weight(&[])
}

fn check_split(what: &str, folded: &Path) {
    let [heavy, light] = [";split;heavy", ";split;light"].map(|name| share(folded, &[name]));
    let whole = share(folded, &[";_start;", ";<module>;split"]);
    println!("{what}: heavy {heavy:.3}, light {light:.3}, whole {whole:.4}");
    // The loop that calls them has a little time of its own.
    let both = heavy + light;
    assert!((heavy / both - 0.75).abs() <= 0.03 && both >= 0.95 && whole >= 0.99);
}

#[test]
fn host_python_stacks_are_exact_in_each_version() {
    require!(tracepoints(), path(DEBIAN), runtime(CONDA[0]), runtime(CONDA[1]), runtime(CONDA[2]));
    for python in interpreters() {
        println!("{}", python.display());
        let output = planted(tracing_marks("--call-graph=dwarf"), &python, "calls").success();
        check_calls(&output);
        for (number, stack) in marks(&output) {
            let place = |name| stack.iter().position(|it| it.contains(name));
            assert!(place("getpgid").is_some() && place("getpgid") < place("mark"), "{stack:?}");
            assert_eq!(place("[cut]"), None, "{stack:?}");
            // A built-in function that calls back stands between the two Python functions.
            if number == 5 && place("PyList_Sort").or(place("list_sort")).is_some() {
                assert!(
                    (place("mark")..place("calls")).contains(&place("_sort").or(place("_Sort")))
                );
            }
        }
    }
}

#[test]
fn host_a_freed_python_function_never_lends_its_name() {
    require!(tracepoints(), path(DEBIAN), runtime(CONDA[0]), runtime(CONDA[1]), runtime(CONDA[2]));
    for python in interpreters() {
        let marks = marks(&planted(tracing_marks("-g"), &python, "churn").success());
        assert_eq!(marks.len(), 300);
        for (number, stack) in marks {
            let made = Vec::from_iter(stack.iter().filter(|name| name.starts_with("made_")));
            assert_eq!(made, [&format!("made_{number}")], "{}", python.display());
        }
    }
}

#[test]
fn host_a_warm_python_has_its_planted_split_live_and_recorded() {
    require!(root(), path(DEBIAN), runtime(CONDA[0]), runtime(CONDA[1]), runtime(CONDA[2]));
    let folder = scratch();
    let [live, data, later] =
        ["live.folded", "a.data", "later.folded"].map(|it| folder.path().join(it));
    // The other tests cover those two.
    let is_left_out = |python: &PathBuf| {
        python == Path::new(DEBIAN) || python.starts_with(need::runtime_programs(CONDA[2]))
    };
    for python in interpreters().into_iter().filter(|python| !is_left_out(python)) {
        let server = Run::new(&python).args(["-S", "-E", PLANTED, "split", "600"]).spawn();
        server.wait_for_stdout("warm");
        perfscope!(
            "profile",
            "--call-graph=dwarf,16384",
            "-p",
            server.pid().to_string(),
            "--export",
            live,
            "--record",
            data
        )
        .words(SAMPLES)
        .success();
        drop(server);
        check_split(&python.display().to_string(), &live);
    }
    perfscope!("report", "-i", data, "--export", later).success();
    check_split("recorded", &later);
}

#[test]
fn host_python_waits_have_their_planted_split() {
    require!(tracepoints(), path(DEBIAN));
    let folder = scratch();
    let folded = folder.path().join("waits.folded");
    let output = planted(
        perfscope!("offcpu", "--call-graph=fp", "--format", "json", "--export", folded),
        DEBIAN,
        "waits",
    )
    .success();
    let [long, short] =
        [";waits;long_wait;", ";waits;short_wait;"].map(|name| share(&folded, &[name]));
    let expected = output.row("planted")["share"].as_f64().unwrap();
    assert!((long / (long + short) - expected).abs() <= 0.03, "{long} and {short}, not {expected}");
}

#[test]
fn host_a_recording_keeps_python_lines_and_perf_reads_it() {
    require!(tracepoints(), path(DEBIAN), program("perf"));
    let folder = scratch();
    let data = folder.path().join("a.data");
    planted(
        perfscope!("record", "-g", "-e", "syscalls:sys_enter_getpgid", "-o", data),
        DEBIAN,
        "calls",
    )
    .success();
    check_calls(&perfscope!("script", "--format", "json", "-i", data).success());
    let line =
        include_str!("planted.py").lines().position(|it| it.ends_with("the marked line")).unwrap();
    let text = perfscope!("trace", "--input", data, "-g", "-e", "syscalls:sys_enter_getpgid")
        .success()
        .stdout;
    assert_eq!(text.matches(&format!("planted.py:{}", line + 1)).count(), 8, "{text}");
    let by_perf = Run::new("perf").words("script -F event -i").arg(&data).success();
    assert_eq!(by_perf.stdout.matches("sys_enter_getpgid").count(), 8, "{by_perf}");
}

#[test]
fn live_python_frames_come_with_samples_and_tracepoints() {
    require!(tracepoints(), path(DEBIAN));
    check_calls(&planted(tracing_marks("-g"), DEBIAN, "calls").success());
    let profile = perfscope!("profile", "-g", "--exclude-kernel", "--format", "json");
    let output = planted(profile, DEBIAN, "split 0.1").success();
    let rows = output.stdout.lines().filter_map(|line| line.parse::<Value>().ok());
    let names: Vec<_> = rows.filter_map(|row| row["symbol"].as_str().map(String::from)).collect();
    assert!(
        ["split", "heavy", "spin"].iter().all(|name| names.iter().any(|it| it == name)),
        "{output}"
    );
    assert!(!output.stdout.contains("language_frames"), "{output}");
}

pub(crate) fn codes(output: &Output) -> Vec<String> {
    let code = |row: Value| row["code"].as_str().map(String::from);
    let about_runtimes =
        |code: &String| code.starts_with("language_") || code.starts_with("runtime_");
    output.table("note").into_iter().filter_map(code).filter(about_runtimes).collect()
}

#[test]
fn without_privilege_python_has_native_frames_and_one_notice() {
    require!(root(), perf_events(), path(DEBIAN));
    let script = "for _ in range(3_000_000): pass";
    let output = perfscope!("profile", "-g", "--format", "json", "--", DEBIAN, "-c", script)
        .unprivileged()
        .success();
    assert_eq!(codes(&output), ["language_frames_unavailable"], "{output}");
    output.row_where("function", "symbol", "_PyEval_EvalFrameDefault");
}

#[test]
fn an_unknown_python_has_native_frames_and_one_notice() {
    require!(perf_events(), program("cc"));
    let source = "#include <time.h>\nconst unsigned long Py_Version = 0x036300f0;\n\
        __attribute__((noinline)) void _PyEval_EvalFrameDefault(void) { while (clock() < 100000); }\n\
        int main(void) { _PyEval_EvalFrameDefault(); }";
    let python = Workload::c("python3.99", source).flag("-rdynamic").build();
    let output = perfscope!("profile", "-g", "--format", "json", "--", python).success();
    assert_eq!(codes(&output), ["runtime_unknown"], "{output}");
    output.row_where("function", "symbol", "_PyEval_EvalFrameDefault");
}
