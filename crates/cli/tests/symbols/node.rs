//! JavaScript's frames, in unmodified Node.js.
//!
//! `PERFSCOPE_TEST_NODES` names more builds to check, with colons between them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use perfscope_testkit::{Output, Run, Running, Value, Workload, need, perfscope, require, scratch};

const PLANTED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/symbols/planted.js");
const SOURCE: &str = include_str!("planted.js");
const CONDA: [&str; 2] = ["nodejs=20", "nodejs=24"];
const MARK: &str = "syscalls:sys_enter_getpriority";
/// One standard deviation of a 75% share is then 0.7 points.
const SAMPLES: &str = "-F 3989 -N 4000";

fn nodes() -> Vec<PathBuf> {
    let more = std::env::var("PERFSCOPE_TEST_NODES").unwrap_or_default();
    let more = more.split_terminator(':').map(PathBuf::from);
    CONDA.map(conda).into_iter().chain(more).collect()
}

fn conda(spec: &str) -> PathBuf {
    need::runtime_programs(spec).join("node")
}

/// With V8's functions for its own tests, which choose a compiler at once.
fn planted(run: Run, node: &Path, flags: &str, program: &str) -> Run {
    run.arg("--").arg(node).arg("--allow-natives-syntax").words(flags).args([PLANTED, program])
}

fn warm(node: &Path, flags: &str, program: &str) -> Running {
    let server = Run::new(node).words(flags).args([PLANTED, program]).spawn();
    server.wait_for_stdout("warm\n");
    server
}

fn tracing_marks(option: &str) -> Run {
    perfscope!("trace", "-e", MARK, "--format", "json", option)
}

/// Each marked call's stack by its number, leaf first. Calls that only warm code up have 0 or 99.
fn marks(output: &Output) -> BTreeMap<i64, Vec<String>> {
    let mark = |row: Value| {
        let names =
            row["stack"].as_array().unwrap().iter().map(|name| name.as_str().unwrap().into());
        (row["fields"]["who"].as_i64().unwrap() - 5_000_000, names.collect())
    };
    let marks = output.table("event").into_iter().map(mark);
    marks.filter(|(number, _)| *number > 0 && *number != 99).collect()
}

fn line_of(ending: &str) -> usize {
    1 + SOURCE.lines().position(|line| line.ends_with(ending)).unwrap()
}

fn check_calls(output: &Output) {
    let under_calls = |callers: &[&str]| format!("mark {} calls", callers.join(" "));
    let mut expected = vec![under_calls(&["inner middle outer"]); 4];
    expected.extend(["sell", "größe", "compare", "toJSON"].map(|name| under_calls(&[name])));
    expected.push(under_calls(&["descend"; 501]));
    expected.extend(["spoil passes spoiled", "named.later"].map(|names| under_calls(&[names])));
    expected.extend(["mark resumed", "mark inWorker"].map(String::from));
    let is_own = |name: &&str| {
        ["sell", "[javascript]", "named.later"].contains(name)
            || SOURCE.contains(&format!("function {name}("))
    };
    let own =
        |stack: &Vec<String>| Vec::from_iter(stack.iter().map(|it| &**it).filter(is_own)).join(" ");
    assert_eq!(Vec::from_iter(marks(output).values().map(own)), expected, "{output}");
}

/// Each folded stack, outermost first, with its share of all.
fn stacks(folded: &Path) -> Vec<(String, f64)> {
    let text = std::fs::read_to_string(folded).unwrap();
    let lines = text.lines().map(|line| line.rsplit_once(' ').unwrap());
    let weighed =
        Vec::from_iter(lines.map(|(stack, weight)| (stack, weight.parse::<f64>().unwrap())));
    let total: f64 = weighed.iter().map(|(_, weight)| weight).sum();
    weighed.into_iter().map(|(stack, weight)| (format!("{stack};"), weight / total)).collect()
}

fn share(stacks: &[(String, f64)], parts: &[&str]) -> f64 {
    let matching = stacks.iter().filter(|(stack, _)| parts.iter().all(|it| stack.contains(it)));
    matching.map(|(_, share)| share).sum()
}

fn check_split(what: &str, folded: &Path, root: &str) {
    let stacks = stacks(folded);
    let callers = format!(";split;(anonymous planted.js:{});both;", line_of("the anonymous line"));
    let [heavy, light] =
        ["heavy", "light"].map(|name| share(&stacks, &[&format!("{callers}{name};")]));
    let whole = share(&stacks, &[root, ";split;"]);
    println!("{what}: heavy {heavy:.3}, light {light:.3}, whole {whole:.4}");
    // The loop that calls them has a little time of its own.
    let both = heavy + light;
    assert!((heavy / both - 0.75).abs() <= 0.03 && both >= 0.95 && whole >= 0.99);
}

#[test]
fn host_javascript_stacks_are_exact_in_each_version_and_compiler() {
    require!(tracepoints(), runtime(CONDA[0]), runtime(CONDA[1]));
    for node in nodes() {
        println!("{}", node.display());
        let output = planted(tracing_marks("--call-graph=dwarf"), &node, "", "calls").success();
        check_calls(&output);
        for (number, stack) in marks(&output) {
            let place = |name: &str| stack.iter().position(|it| it.contains(name));
            let order = match number {
                7 => &["compare", "ArrayTimSort", "calls", "node::Start"][..],
                8 => &["toJSON", "JsonStringif", "calls", "node::Start"],
                13 => &["inWorker", "Worker::Run"],
                _ => &["getpriority", "GetPriority", "mark", "node::Start"],
            };
            let places = Vec::from_iter(order.iter().map(|name| place(name)));
            assert!(places.is_sorted() && places[0].is_some(), "{number}: {stack:?}");
            assert_eq!([place("[cut]"), place("Interpreter")], [None; 2], "{number}: {stack:?}");
        }
    }
}

#[test]
fn host_moved_or_freed_javascript_never_lends_its_name() {
    require!(tracepoints(), runtime(CONDA[0]), runtime(CONDA[1]));
    for node in nodes() {
        let flags = "--expose-gc --compact-on-every-full-gc";
        let marks = marks(&planted(tracing_marks("-g"), &node, flags, "churn").success());
        assert_eq!(marks.len(), 120);
        for (number, stack) in marks {
            let callers = stack.iter().skip_while(|name| *name != "mark").skip(1).take(3);
            let expected = [&format!("inlined_{number}"), &format!("made_{number}"), "churn"];
            assert_eq!(Vec::from_iter(callers), expected, "{}", node.display());
        }
    }
}

#[test]
fn host_a_warm_node_has_its_planted_split_live_and_recorded() {
    require!(root(), runtime(CONDA[0]), runtime(CONDA[1]));
    let folder = scratch();
    let [live, data, later] =
        ["live.folded", "a.data", "later.folded"].map(|it| folder.path().join(it));
    for node in nodes() {
        // The flag only makes V8 say what it does.
        let server = warm(&node, "--trace-turbo-inlining", "split");
        for name in ["heavy", "light"] {
            server.wait_for_stdout(&format!("<SharedFunctionInfo {name}>}} into"));
        }
        let pid = server.pid().to_string();
        perfscope!("profile", "--call-graph=dwarf,16384", "-p", pid, "--export", live)
            .arg("--record")
            .arg(&data)
            .words(SAMPLES)
            .success();
        drop(server);
        check_split(&node.display().to_string(), &live, ";_start;");
    }
    perfscope!("report", "-i", data, "--export", later).success();
    check_split("recorded", &later, ";_start;");
}

#[test]
fn host_what_maglev_has_inlined_has_its_planted_split() {
    require!(root(), runtime(CONDA[1]));
    let folder = scratch();
    let folded = folder.path().join("split.folded");
    let flags = "--no-turbofan --trace-maglev-graph-building --maglev-print-filter=both";
    let server = warm(&conda(CONDA[1]), flags, "split");
    server.wait_for_stdout("== Finished inlining");
    perfscope!("profile", "--call-graph=fp", "-p", server.pid().to_string(), "--export", folded)
        .words(SAMPLES)
        .success();
    check_split("Maglev", &folded, ";node::Start;");
}

#[test]
fn host_samples_in_prologues_builtins_and_patterns_have_their_true_callers() {
    require!(root(), runtime(CONDA[0]), runtime(CONDA[1]));
    let folder = scratch();
    let folded = folder.path().join("mixed.folded");
    for (node, method) in nodes().into_iter().zip(["fp", "dwarf"].into_iter().cycle()) {
        let server = warm(&node, "", "mixed");
        let thread = server.pid().to_string();
        perfscope!("profile", "--call-graph", method, "-t", thread, "--export", folded)
            .words("-F 1999 -N 2000")
            .success();
        drop(server);
        let stacks = stacks(&folded);
        let mut whole = 0.0;
        for (stack, share) in &stacks {
            let own =
                Vec::from_iter(stack.split(';').filter(|it| *it == "a" || it.starts_with("a_")));
            let mut calls = own.windows(2).filter(|pair| *pair != ["a_k_l", "a_k"]);
            // A caller may be missing, but no function may stand under one that never calls it.
            assert!(
                calls.clone().all(|pair| pair[1].starts_with(pair[0]) || pair == ["a_k_l"; 2]),
                "{stack}"
            );
            let is_whole = calls.all(|pair| pair[1].len() == pair[0].len() + 2)
                && own.first().is_none_or(|it| *it == "a")
                && stack.contains(";mixed;")
                && !stack.contains(";[");
            whole += if is_whole { *share } else { 0.0 };
        }
        let pattern = share(&stacks, &[";a;a_f;", r"(regexp /(?:\w+ )*item \d+7$/)"]);
        println!("{}: whole {whole:.4}, in the pattern {pattern:.3}", node.display());
        assert!(whole >= 0.99 && pattern > 0.003);
    }
}

#[test]
fn host_javascript_waits_have_their_planted_split() {
    require!(tracepoints(), runtime(CONDA[1]));
    let folder = scratch();
    let folded = folder.path().join("waits.folded");
    let offcpu = perfscope!("offcpu", "--format", "json", "--export", folded);
    let output = planted(offcpu, &conda(CONDA[1]), "", "waits").success();
    let stacks = stacks(&folded);
    let [long, short] =
        [";waits;longWait;wait;", ";waits;shortWait;wait;"].map(|name| share(&stacks, &[name]));
    let expected = output.row("planted")["share"].as_f64().unwrap();
    println!("{:.3} of the waits, and {expected:.3} planted", long / (long + short));
    assert!((long / (long + short) - expected).abs() <= 0.03);
}

#[test]
fn host_a_recording_keeps_javascript_s_frames_and_scripts() {
    require!(tracepoints(), runtime(CONDA[1]));
    let folder = scratch();
    let data = folder.path().join("a.data");
    planted(perfscope!("record", "-g", "-e", MARK, "-o", data), &conda(CONDA[1]), "", "calls")
        .success();
    check_calls(&perfscope!("script", "--format", "json", "-i", data).success());
    let text = perfscope!("trace", "--input", data, "-g", "-e", MARK).success().stdout;
    assert!(text.lines().any(|line| line.contains("inner") && line.contains(PLANTED)), "{text}");
}

#[test]
fn an_unknown_v8_has_native_frames_and_one_notice() {
    require!(perf_events(), program("cc"));
    let source = "#include <time.h>\n\
        int _ZN2v88internal7Version6major_E = 99, _ZN2v88internal7Version6minor_E = 1;\n\
        __attribute__((noinline)) void spin(void) { while (clock() < 100000); }\n\
        int main(void) { spin(); }";
    let node = Workload::c("node99", source).flag("-rdynamic").build();
    let output = perfscope!("profile", "-g", "--format", "json", "--", node).success();
    let notes = output.table("note");
    let unknown = Vec::from_iter(notes.iter().filter(|row| row["code"] == "runtime_unknown"));
    assert!(unknown.len() == 1 && unknown[0].to_string().contains("V8 99.1"), "{output}");
    output.row_where("function", "symbol", "spin");
}
