//! `--malloc`.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use perfscope_testkit::{Output, Run, Value, Workload, perfscope, require, scratch, wait_until};

const JEMALLOC: &str = "libjemalloc.so.2";

fn leaker() -> Workload {
    Workload::c("leaks", include_str!("workloads/leaks.c")).flags(["-O2", "-fomit-frame-pointer"])
}

/// A run of `analyzer`, to which the command is yet to be added.
fn heap(analyzer: &str) -> Run {
    perfscope!(analyzer, "--malloc", "--format", "json")
}

/// A library of this machine's, by its file name.
fn library(name: &str) -> PathBuf {
    PathBuf::from(format!("/usr/lib/{}-linux-gnu/{name}", std::env::consts::ARCH))
}

fn is_partial(output: &Output) -> bool {
    output.row_where("flow", "change", "allocated")["partial"].as_bool().unwrap()
}

fn check_leaks(program: &Path) {
    check_123(&heap("kmemleak").arg("--").arg(program).success());
}

fn check_123(output: &Output) {
    assert!(!is_partial(output), "{output}");
    let mut leaks = Vec::new();
    for row in output.table("leak") {
        let frame = |depth: usize| row["stack"][depth].as_str().unwrap_or_default().to_owned();
        // A shell keeps blocks of its own, and so does a static C library from before `main`.
        if frame(0).starts_with("leak_") || frame(0) == "allocate" {
            let number = |name: &str| row[name].as_u64().unwrap();
            leaks.push((frame(0) + " " + &frame(1), number("objects"), number("bytes")));
        }
    }
    leaks.sort();
    let expected = [
        ("leak_aligned main", 3, 3 * 128),
        ("leak_calloc main", 11, 11 * 200),
        ("leak_malloc main", 100, 100 * 100),
        ("leak_posix main", 2, 2 * 70),
        ("leak_realloc main", 7, 7 * 3000),
    ];
    assert_eq!(
        leaks,
        expected.map(|(stack, objects, bytes)| (stack.to_owned(), objects, bytes)),
        "{output}"
    );
    assert_eq!(output.row("summary")["lost"], 0);
}

#[test]
fn guest_123_leaked_blocks_are_found_among_1230_freed() {
    require!(guest(), tracepoints());
    check_leaks(&leaker().build());
}

#[test]
fn a_static_program_has_the_same_leaks() {
    require!(tracepoints(), program("cc"));
    check_leaks(&leaker().flag("-static").build());
}

#[test]
fn host_musl_has_the_same_leaks_shared_and_static() {
    require!(tracepoints(), program("musl-gcc"));
    check_leaks(&leaker().compiler("musl-gcc").build());
    check_leaks(&leaker().compiler("musl-gcc").flag("-static").build());
}

#[test]
fn host_a_stack_by_frame_pointers_begins_with_the_caller_too() {
    require!(tracepoints(), program("cc"));
    let program = leaker().flags(["-O0", "-fno-omit-frame-pointer"]).build();
    check_123(&heap("kmemleak").words("--call-graph fp --").arg(program).success());
}

fn every_entry_point() -> Workload {
    let flags = ["-O1", "-std=c++17", "-fno-builtin", "-fsized-deallocation", "-w"];
    Workload::cpp("allocators", include_str!("workloads/allocators.cc"))
        .compiler("g++")
        .flags(flags)
}

/// Checks each case that the program tells of, and gives their number.
fn check_cases(output: &Output) -> usize {
    let through = |table: &str, function: &str| {
        let is_own = |row: &Value| {
            let stack = row["stack"].as_array().unwrap();
            // An exception is a block too, and a static program's unwinder makes some.
            let throws = |frame: &Value| {
                ["__cxa_", "_Unwind_"].iter().any(|it| frame.as_str().unwrap().starts_with(it))
            };
            stack.iter().any(|frame| frame == function) && !stack.iter().any(throws)
        };
        let rows: Vec<_> = output.table(table).into_iter().filter(is_own).collect();
        ["objects", "bytes"]
            .map(|column| rows.iter().map(|row| row[column].as_u64().unwrap()).sum::<u64>())
    };
    let cases: Vec<_> = output
        .stderr
        .lines()
        .filter_map(|line| line.strip_prefix("case ")?.split_once(' '))
        .collect();
    for (function, bytes) in &cases {
        let bytes: u64 = bytes.parse().unwrap();
        let seen = [through("allocation", function), through("leak", function)];
        assert_eq!(seen, [[5, 5 * bytes], [3, 3 * bytes]], "{function}: {output}");
    }
    assert_eq!(through("leak", "renew_old"), [0, 0], "{output}");
    assert!(!is_partial(output), "{output}");
    cases.len()
}

#[test]
fn host_each_entry_point_of_a_preloaded_allocator_counts_once() {
    require!(tracepoints(), program("g++"));
    let program = every_entry_point().build();
    for (name, cases) in [
        ("libc.so.6", 18),
        (JEMALLOC, 21),
        ("libtcmalloc_minimal.so.4", 21),
        ("libmimalloc.so.2", 24),
    ] {
        require!(path(library(name)));
        let preload = format!("LD_PRELOAD={}", library(name).display());
        let output = heap("kmemprof").args(["--", "env", &preload]).arg(&program).success();
        assert_eq!(check_cases(&output), cases, "{name}");
    }
    let preload = format!("LD_PRELOAD={}", library("libmimalloc.so.2").display());
    let by_rings = heap("kmemprof").args(["--engine", "ring", "--", "env", &preload]);
    assert_eq!(check_cases(&by_rings.arg(&program).success()), 24);
}

#[test]
fn host_each_entry_point_of_a_built_in_allocator_counts_once() {
    require!(
        tracepoints(),
        program("g++"),
        path(library("libjemalloc_pic.a")),
        path(library("libtcmalloc_minimal.a"))
    );
    for (flags, cases) in
        [("-static", 18), ("-l:libjemalloc_pic.a -lm", 21), ("-static -ltcmalloc_minimal", 21)]
    {
        let program = every_entry_point().flags(flags.split(' ')).build();
        assert_eq!(
            check_cases(&heap("kmemprof").arg("--").arg(program).success()),
            cases,
            "{flags}"
        );
    }
}

#[test]
fn host_a_short_program_is_whole_behind_scripts_that_compute_its_path() {
    require!(tracepoints(), program("cc"), path(library(JEMALLOC)));
    let folder = scratch();
    let script = |name: &str, text: &str| {
        fs::write(folder.path().join(name), format!("#!/bin/sh\n{text}\n")).unwrap();
        fs::set_permissions(folder.path().join(name), fs::Permissions::from_mode(0o755)).unwrap();
        folder.path().join(name)
    };
    fs::copy(leaker().flag("-static").build(), folder.path().join("app-static")).unwrap();
    fs::copy(leaker().build(), folder.path().join("app")).unwrap();
    script("inner", r#"kind=static; "$(dirname "$0")/app-$kind"; true"#);
    check_leaks(&script("outer", r#"exec nice "${0%/*}/inner""#));
    check_leaks(&script("preload", r#"a=jem; LD_PRELOAD=lib${a}alloc.so.2 exec "${0%/*}/app""#));
}

/// Leaks 7 blocks for each line that it reads, and answers.
const ON_REQUEST: &str = r#"
    #include <stdlib.h>
    #include <unistd.h>
    void *volatile kept;
    __attribute__((noipa)) void leak(void) { for (int i = 0; i < 7; i++) kept = malloc(100); }
    int main(void) { char c; while (write(2, "ready\n", 6) && read(0, &c, 1) == 1) leak(); }"#;

#[test]
fn host_an_allocator_that_nothing_foretold_is_probed_late_and_marked_partial_in_its_recording_too()
{
    require!(tracepoints(), program("cc"));
    let (program, folder) = (Workload::c("late", ON_REQUEST).flag("-static").build(), scratch());
    let recording = folder.path().join("heap.data");
    let run = heap("kmemleak").words("-i 50 --record").arg(&recording);
    let mut running = run.words("-- sh").pipe_stdin().spawn();
    let mut input = running.take_stdin();
    writeln!(input, "exec {}", program.display()).unwrap();
    running.wait_for_stderr("ran before it could be probed");
    // Reports come between batches, and the probes go in after the batch that tells of the file.
    let reports = || running.stdout().matches(r#""change":"allocated""#).count();
    let before = reports();
    wait_until("the probes are in", || {
        reports() > before + 1 && running.stdout().contains("began before")
    });
    let before = running.stdout().matches(r#""partial":false"#).count();
    wait_until("an interval is whole", || {
        running.stdout().matches(r#""partial":false"#).count() > before
    });
    input.write_all(b"..").unwrap();
    drop(input);
    let replay = || heap("kmemleak").arg("--input").arg(&recording).success();
    for output in [running.wait().success(), replay()] {
        let leak = output.table("leak").into_iter().rfind(|row| row["caller"] == "leak").unwrap();
        assert_eq!((&leak["objects"], &leak["partial"]), (&14.into(), &true.into()), "{output}");
    }
}

#[test]
fn host_an_allocator_with_no_symbols_is_refused_or_leaves_the_total_unknown() {
    require!(tracepoints(), program("cc"));
    let program = leaker().flags(["-static", "-s"]).build();
    heap("kmemleak").arg("--").arg(&program).exits(1).says("no symbols to find it by");
    let output = perfscope!("kmemleak", "--malloc", "--", "env", program).success();
    assert!(output.stdout.contains("not freed: unknown"), "{output}");
}

#[test]
fn host_blocks_of_a_destroyed_heap_are_doubtful() {
    require!(tracepoints(), program("cc"), path(library("libmimalloc.so")));
    let source = "#include <mimalloc.h>\nvoid *volatile kept;\n\
        int main(void) { mi_heap_t *heap = mi_heap_new(); kept = mi_heap_malloc(heap, 4321); mi_heap_destroy(heap); }";
    let program = Workload::c("destroyer", source).flag("-lmimalloc").build();
    let output = heap("kmemleak").arg("--").arg(program).success();
    assert_eq!(output.row_where("leak", "bytes", 4321)["doubtful"], true);
}

#[test]
fn host_throws_coroutines_and_deep_recursion_in_operator_new_are_unharmed() {
    require!(tracepoints(), program("g++"), path(library("libtcmalloc_minimal.so")));
    let source = include_str!("workloads/new_handler.cc");
    let program = Workload::cpp("new_handler", source).compiler("g++");
    let program = program.flags(["-O1", "-w", "-ltcmalloc_minimal"]).build();
    let output = heap("kmemleak").arg("--").arg(program).success().says("caught 3, deepest 500");
    for (caller, objects) in [("in_handler", 500), ("in_coroutine", 2), ("afterwards", 3)] {
        let rows = output.table("leak").into_iter().filter(|row| row["caller"] == caller);
        let seen: u64 = rows.map(|row| row["objects"].as_u64().unwrap()).sum();
        assert_eq!(seen, objects, "{caller}: {output}");
    }
    assert!(!is_partial(&output), "{output}");
}
