//! Return probes leave a program as it is, and see each of its returns.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use perfscope_symbols::Binary;
use perfscope_testkit::{Output, Run, Value, Workload, perfscope, require, scratch};

use crate::probes::{field, trace};

/// Each function of the workload, with the number of its calls and of those that return.
const CALLS: [(&str, u64, u64); 19] = [
    ("main", 1, 1),
    ("descend", 501, 501),
    ("parse", 60, 54),
    ("relay", 10, 8),
    ("guarded", 20, 20),
    ("bail", 20, 10),
    ("attempt", 20, 20),
    ("wait_io", 22, 20),
    ("first", 1, 0),
    ("second", 1, 0),
    ("complain", 2, 2),
    ("triple", 23, 23),
    ("choose", 20, 20),
    ("is_even", 6, 6),
    ("is_odd", 5, 5),
    ("dispatch", 20, 18),
    ("convert", 1, 1),
    ("measure", 1, 1),
    ("_start", 1, 0),
];

fn turbulent(compiler: &str, flags: &[&str]) -> PathBuf {
    let workload = Workload::cpp("turbulent", include_str!("workloads/turbulent.cpp"));
    workload.compiler(compiler).flag("-fomit-frame-pointer").flags(flags).build()
}

fn optimized() -> PathBuf {
    turbulent("g++", &["-O2"])
}

/// Asserts that the program printed what it prints when it runs alone.
fn assert_undisturbed(program: &Path, output: &Output) {
    let alone = Run::new(program).success().stderr;
    assert!(
        alone.starts_with("sum=") && output.stderr.contains(&alone),
        "expected {alone}: {output}"
    );
}

/// The entry and the return of a function, as one event list.
fn pair(program: &Path, function: &str) -> String {
    format!("uprobe:{function}@{0},uretprobe:{function}@{0}", program.display())
}

fn check_every_function(program: &Path) {
    let output = trace(program, &["uprobe:*()", "uretprobe:*(retval:s64)"]).success();
    assert_undisturbed(program, &output);
    assert_eq!(output.row("summary")["lost"], 0, "{}", output.stderr);
    let mut binary = Binary::open(program).unwrap();
    let mut count = |event| {
        let mut counts = BTreeMap::new();
        for address in field(&output, event, "__func") {
            let function = binary.function_at(address.as_u64().unwrap());
            *counts.entry(function.map(|it| it.name).unwrap_or_default()).or_insert(0) += 1;
        }
        counts
    };
    let (entries, returns) = (count("uprobe"), count("uretprobe"));
    let seen = CALLS.map(|(name, ..)| {
        (name, entries.get(name).copied().unwrap_or(0), returns.get(name).copied().unwrap_or(0))
    });
    assert_eq!(seen, CALLS, "{}: {}", program.display(), output.stderr);
}

#[test]
fn host_a_program_runs_the_same_with_every_entry_and_return_probed() {
    require!(tracepoints(), program("g++"), since("6.12"));
    check_every_function(&optimized());
}

#[test]
fn every_return_is_seen_in_the_code_of_other_compilers_and_options() {
    require!(tracepoints(), program("g++"), program("clang++"));
    check_every_function(&turbulent(
        "g++",
        &["-O2", "-no-pie", "-fno-pie", "-fcf-protection", "-fno-plt"],
    ));
    check_every_function(&turbulent("g++", &["-O0"]));
    check_every_function(&turbulent("clang++", &["-O2"]));
}

#[test]
fn results_are_right_after_tail_calls_jump_tables_and_cold_code() {
    require!(tracepoints(), program("g++"));
    let program = optimized();
    assert!(!Binary::open(&program).unwrap().functions_named("guarded.cold").is_empty());
    let chosen = |n: i64| [10, 11, 3 * n, 13, 14, 15, 16, 17][n as usize % 8];
    let expected: [(&str, Vec<i64>); 9] = [
        ("descend", (0..=500).collect()),
        ("guarded", (0..20).map(|n| if n % 10 == 9 { -1 } else { 2 * n }).collect()),
        ("attempt", (0..20).map(|n| if n % 2 == 1 { -1 } else { n }).collect()),
        ("choose", (0..20).map(chosen).collect()),
        // The other calls of `parse`, which it jumps to, are not its own.
        ("relay", (1..20).step_by(2).filter(|n| n % 10 != 9).map(|n| 2 * n + 200).collect()),
        ("wait_io", [1, 1000].repeat(10)),
        ("is_odd", vec![1; 5]),
        // These two jump into the C library, the second to a function that is chosen at run time.
        ("convert", vec![4711]),
        ("measure", vec![4]),
    ];
    let probes = expected.each_ref().map(|(name, _)| format!("uretprobe:{name}(retval:s64)"));
    let output = trace(&program, &probes.each_ref().map(String::as_str)).success();
    assert_undisturbed(&program, &output);
    for (probe, (_, values)) in probes.iter().zip(expected) {
        assert_eq!(field(&output, probe, "retval"), values, "{probe}");
    }
}

#[test]
fn a_stripped_program_has_its_cold_code_found_by_its_unwind_table() {
    require!(tracepoints(), program("g++"), program("strip"));
    let (whole, folder) = (optimized(), scratch());
    let stripped = folder.path().join("turbulent");
    Run::new("strip").arg(&whole).arg("-o").arg(&stripped).success();
    let mut binary = Binary::open(&whole).unwrap();
    let probes = ["guarded", "choose"]
        .map(|name| format!("uretprobe:{:#x}(retval:s64)", binary.symbol_address(name).unwrap()));
    let output = trace(&stripped, &probes.each_ref().map(String::as_str)).success();
    assert_undisturbed(&whole, &output);
    assert_eq!(probes.map(|probe| field(&output, &probe, "retval").len()), [20, 20]);
}

#[test]
fn a_pattern_does_not_take_cold_code_for_a_call() {
    require!(tracepoints(), program("g++"));
    let source = r#"
        __attribute__((noipa)) int halve(int n) { if (n % 2) throw n; return n / 2; }
        int main() { for (int n = 0; n < 10; n++) try { halve(n); } catch (int) {} }"#;
    let program = Workload::cpp("halves", source).flag("-O2").build();
    assert_eq!(
        Binary::open(&program)
            .unwrap()
            .functions()
            .iter()
            .filter(|it| it.raw_name == "_Z5halvei.cold")
            .count(),
        1
    );
    let output = trace(&program, &["uprobe:hal*()", "uretprobe:hal*(retval:s32)"]).success();
    assert_eq!(output.table("event").len(), 15, "{output}");
    assert!(!output.stderr.contains("left out"), "{output}");
}

#[test]
fn a_rust_panic_unwinds_through_a_probed_function() {
    require!(tracepoints(), program("rustc"));
    let source = r#"
        #[inline(never)] #[no_mangle] pub fn parse(n: u32) -> u32 { assert!(n % 10 != 9); std::hint::black_box(n) }
        fn main() {
            std::panic::set_hook(Box::new(|_| {}));
            let caught = (0..30).filter(|&n| std::panic::catch_unwind(|| parse(std::hint::black_box(n))).is_err());
            println!("caught={}", caught.count());
        }"#;
    let workload = Workload::new("panics", "rustc", "rs", source).no_default_flags();
    let output = trace(&workload.flag("-O").build(), &["uretprobe:parse(retval:u32)"]).success();
    assert!(output.stdout.contains("caught=3\n"), "{output}");
    let returned: Vec<_> = (0..30).filter(|n| n % 10 != 9).collect();
    assert_eq!(field(&output, "uretprobe", "retval"), returned);
}

#[test]
fn a_function_whose_returns_cannot_be_listed_is_refused_before_the_run() {
    require!(tracepoints(), program("g++"));
    let program = optimized();
    let output = trace(&program, &["uretprobe:dispatch"]).exits(1).says("through a pointer");
    assert!(!output.stderr.contains("sum="), "{output}");
    trace(&program, &["uretprobe:guarded.cold"]).exits(2).says("not a function's start");
    trace(&program, &["uretprobe:first"]).success().says("never returns");
}

#[test]
fn a_return_that_a_pattern_cannot_follow_is_counted_as_lost() {
    require!(tracepoints(), program("g++"));
    // It jumps through a pointer to `parse`, which the pattern does not match.
    let output =
        trace(&optimized(), &["uretprobe:disp*"]).success().says("20 calls ended in a jump");
    assert_eq!((output.table("event").len(), &output.row("summary")["lost"]), (0, &20.into()));
}

#[test]
fn each_entry_pairs_with_its_own_return_live_and_from_a_recording() {
    require!(tracepoints(), program("g++"));
    let (program, folder) = (optimized(), scratch());
    let recording = folder.path().join("calls.data");
    for (function, pairs) in [("descend", 501), ("wait_io", 20), ("relay", 8), ("bail", 10)] {
        let run = || {
            let events = pair(&program, function);
            let (entry, exit) = events.split_once(',').unwrap();
            perfscope!(
                "multi-trace",
                "--format",
                "json",
                "-k",
                "common_pid",
                "-e",
                entry,
                "-e",
                exit
            )
        };
        let live = run().arg("--record").arg(&recording).arg("--").arg(&program).success();
        assert_eq!(live.row("latency")["count"], pairs, "{live}");
        let replayed = run().arg("--input").arg(&recording).success();
        assert_eq!(replayed.row("latency"), live.row("latency"));
    }
}

#[test]
fn calls_nest_500_deep_and_around_those_that_were_unwound() {
    require!(tracepoints(), program("g++"));
    let program = optimized();
    let functions = ["descend", "guarded", "parse", "attempt", "bail"];
    let events = functions.iter().flat_map(|name| ["-e".into(), pair(&program, name)]);
    let run = perfscope!("nested-trace", "--format", "json").args(events);
    let output = run.arg("--").arg(&program).success();
    let describe = |row: &Value| {
        let calls = row["path"].as_str().unwrap().split(';');
        let names = calls.map(|call| call["uprobe:".len()..].split('@').next().unwrap());
        (names.collect::<Vec<_>>().join(";"), row["count"].as_u64().unwrap())
    };
    let mut rows: BTreeMap<_, _> = output.table("call").iter().map(describe).collect();
    for depth in 1..=501 {
        assert_eq!(rows.remove(&vec!["descend"; depth].join(";")), Some(1), "at depth {depth}");
    }
    let rest: Vec<_> = rows.iter().map(|(path, &count)| (path.as_str(), count)).collect();
    assert_eq!(
        rest,
        [
            ("attempt", 20),
            ("attempt;bail", 10),
            ("guarded", 20),
            ("guarded;parse", 18),
            ("parse", 36)
        ]
    );
}

#[test]
fn counts_filters_and_stacks_see_returns_and_not_the_jumps_before_them() {
    require!(tracepoints(), program("g++"));
    let program = optimized();
    let relay = format!("uretprobe:\"relay(retval:s64)@{}\"", program.display());
    let run = |command: &str, event: &str| {
        perfscope!()
            .words(command)
            .args(["--format", "json", "-e", event, "--"])
            .arg(&program)
            .success()
    };
    assert_eq!(run("stat", &relay).row("counter")["count"], 8);
    let filtered = run("trace", &format!("{relay}/retval>230/"));
    assert_eq!(field(&filtered, "uretprobe", "retval"), [234]);
    let stack = &run("trace -g", &format!("uretprobe:bail@{}", program.display())).table("event")
        [0]["stack"];
    assert_eq!(stack.as_array().unwrap()[..2], ["bail", "attempt"]);
}

#[test]
fn a_lasting_probe_is_on_return_instructions_or_is_refused() {
    require!(program("g++"));
    let program = optimized();
    let define = |probe| perfscope!("probe", "-x", &program, "-D", probe);
    let definitions = define("descend%return").success().stdout;
    let code = std::fs::read(&program).unwrap();
    assert!(!definitions.is_empty());
    for line in definitions.lines() {
        let offset = line.split(' ').nth(1).unwrap().rsplit(":0x").next().unwrap();
        assert!(line.starts_with("p:probe_turbulent/descend__return "), "{line}");
        assert_eq!(code[usize::from_str_radix(offset, 16).unwrap()], 0xc3, "{line}");
    }
    define("relay%return").exits(1).says("uretprobe:FUNCTION@PATH");
}

#[test]
fn guest_a_lasting_return_probe_is_listed_and_serves_later_runs() {
    require!(kernel("6.1"), tracepoints());
    let program = optimized();
    perfscope!("probe", "-x", &program, "parse%return").success();
    let listed = perfscope!("probe", "--list").success();
    let event = "probe_turbulent:parse__return";
    let output = perfscope!("trace", "--format", "json", "-e", event, "--", &program).run();
    perfscope!("probe", "--del", "probe_turbulent:*").success();
    assert!(listed.stdout.contains(event), "{listed}");
    assert_undisturbed(&program, &output);
    assert_eq!(output.table("event").len(), 54);
}
