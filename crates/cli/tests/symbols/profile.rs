//! From the kernel's samples to names, through `perfscope profile -g`.

use std::path::PathBuf;

use perfscope_testkit::{Output, Run, Workload, perfscope, require, scratch};

use crate::symbols::programs::copy_to;

/// Spins for some milliseconds of CPU: `plain`, in a `signal` handler, `deep` in the stack, or with its file `deleted`.
const SPIN: &str = r#"#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
static volatile long sink, milliseconds;
static inline __attribute__((always_inline)) void inlined(void) { for (int i = 0; i < 50000; i++) sink += i; }
__attribute__((noinline, noclone)) void spin(int unused) {
    for (struct timespec now; clock() < milliseconds * 1000;) {
        inlined();
        for (int i = 0; i < 500; i++) clock_gettime(CLOCK_MONOTONIC, &now);
    }
}
__attribute__((noinline, noclone)) void deep(void) { volatile char room[100000]; room[0] = 0; spin(0); sink += room[0]; }
int main(int count, char **words) {
    milliseconds = atoi(words[2]);
    signal(SIGUSR1, spin);
    if (!strcmp(words[1], "deleted")) usleep(500000), unlink(words[0]);
    if (!strcmp(words[1], "signal")) raise(SIGUSR1); else if (!strcmp(words[1], "deep")) deep(); else spin(0);
    return sink == 1;
}
"#;

fn spin() -> PathBuf {
    Workload::c("spin", SPIN).flags(["-O2", "-fomit-frame-pointer"]).build()
}

fn profile(options: &str) -> Run {
    perfscope!("profile", "-g", "-F", "999", "--exclude-kernel", "--format", "json")
        .words(options)
        .arg("--")
}

/// The share of samples that have a function like `name` on their stack.
fn share(output: &Output, name: impl Fn(&str) -> bool) -> f64 {
    let rows = output.table("function");
    let samples: u64 = rows.iter().map(|row| row["self"].as_u64().unwrap()).sum();
    let named = rows.iter().filter(|row| row["symbol"].as_str().is_some_and(&name));
    named.map(|row| row["total"].as_u64().unwrap()).sum::<u64>() as f64 / samples as f64
}

#[test]
fn main_is_on_99_percent_of_stacks_without_frame_pointers() {
    require!(perf_events());
    for mode in ["plain", "signal"] {
        let output = profile("").arg(spin()).args([mode, "700"]).success();
        let main = share(&output, |name| name == "main");
        println!("{mode}: main is on {:.2}% of stacks", 100.0 * main);
        assert!(main >= 0.99, "{output}");
    }
}

#[test]
fn a_process_of_50_ms_is_named_with_or_without_inlines() {
    require!(perf_events());
    for (option, has_inlines) in [("--inline", true), ("--no-inline", false)] {
        let output = profile(option).arg(spin()).words("plain 50").success();
        assert!(share(&output, |name| name == "spin") > 0.8, "{output}");
        assert_eq!(
            share(&output, |name| name.starts_with("inlined")) > 0.0,
            has_inlines,
            "{output}"
        );
    }
}

#[test]
fn a_program_that_deletes_itself_is_named() {
    require!(perf_events());
    let folder = scratch();
    let output =
        profile("").arg(copy_to(&spin(), folder.path(), "spin")).words("deleted 200").success();
    assert!(share(&output, |name| name == "spin") > 0.9, "{output}");
}

#[test]
fn cut_stacks_are_reported() {
    require!(perf_events());
    let output = profile("--call-graph dwarf,4096").arg(spin()).words("deep 200").success();
    assert!(
        share(&output, |name| name == "deep") > 0.9 && share(&output, |name| name == "main") < 0.1,
        "{output}"
    );
    assert!(output.stderr.contains("cut") || output.stdout.contains("cut"), "{output}");
}

#[test]
fn javascript_functions_are_named_and_lead_to_node_s_start() {
    require!(perf_events(), program("node"));
    let script =
        "function hot() { let s = 0; for (let i = 0; i < 1e6; i++) s += Math.sqrt(i); return s; }
        while (process.cpuUsage().user < 6e5) hot();
        console.error('pid', process.pid);";
    let folder = scratch();
    let node = profile("--call-graph dwarf,32768").words("node --perf-basic-prof -e").arg(script);
    let output = node.current_dir(folder.path()).success();
    let pid = output.stderr.lines().find_map(|line| line.strip_prefix("pid ")).unwrap();
    std::fs::remove_file(format!("/tmp/perf-{pid}.map")).unwrap();
    assert!(share(&output, |name| name.contains("hot ")) > 0.5, "{output}");
    assert!(share(&output, |name| name == "node::Start") > 0.8, "{output}");
}
