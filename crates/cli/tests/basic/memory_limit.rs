//! Under a limit on address space, a command works or says why not.

use perfscope_testkit::{Output, Run, Workload, perfscope, require, scratch};

fn limited(kib: u64, words: &str) -> Run {
    let prlimit = Run::new("prlimit").arg(format!("--as={}", kib << 10));
    prlimit.arg(env!("CARGO_BIN_EXE_perfscope")).words(words)
}

/// The limit under which the program is loaded and reaches its own code.
fn least_kib() -> u64 {
    let limits: Vec<u64> = (0..4096).map(|step| step * 128).collect();
    let starts = |output: Output| output.status.success() || output.stderr.contains("`ulimit -v`");
    limits[limits.partition_point(|&kib| !starts(limited(kib, "--version").run()))]
}

/// Raises the limit until the command works. Every failure on the way has to name the limit.
fn raise_until_it_works(run: impl Fn(u64) -> Run) {
    let mut limits = (0..).map(|step: u64| 1024 * step * step);
    let least = least_kib() + 128;
    let failures = limits.position(|more| {
        let output = run(least + more).run();
        let works = output.status.success();
        if !works {
            output.exits(1).says("`ulimit -v`");
        }
        works
    });
    assert!(failures > Some(0));
}

#[test]
fn an_input_that_needs_more_than_the_limit_is_an_error() {
    require!(program("prlimit"));
    let stacks: String = (0..20_000).map(|n| format!("main;f{n};g{n} 1\n")).collect();
    raise_until_it_works(|kib| limited(kib, "report -i - --format json").stdin(stacks.clone()));
}

#[test]
fn host_rings_threads_and_tables_that_do_not_fit_are_an_error() {
    require!(tracepoints(), program("prlimit"));
    let folder = scratch();
    for words in ["profile -g -- true", "record -z -o perf.data -- true", "stat -- true"] {
        raise_until_it_works(|kib| limited(kib, words).current_dir(folder.path()));
    }
}

#[test]
fn host_the_probes_of_a_run_that_ran_out_are_swept_by_the_next() {
    require!(tracepoints(), program("prlimit"), program("cc"));
    let source = "#include <stdio.h>
        __attribute__((noinline)) void starved(long n) { asm volatile(\"\" :: \"r\"(n)); }
        int main(void) { puts(\"ready\"); fflush(stdout); getchar(); for (long n = 0; n < 100000; n++) starved(n); }";
    let program = Workload::c("starved", source).build();
    let probe = format!("uprobe:starved@\"{}\"", program.display());
    let is_probed = || {
        let probes = std::fs::read_to_string("/sys/kernel/tracing/uprobe_events").unwrap();
        probes.contains(program.to_str().unwrap())
    };
    let mut running = perfscope!("trace", "-g", "-e", probe, "--", program).pipe_stdin().spawn();
    running.wait_for_stdout("ready");
    assert!(is_probed());
    Run::new("prlimit").arg(format!("--pid={}", running.pid())).arg("--as=1048576").success();
    drop(running.take_stdin());
    running.wait().exits(1).says("out of memory");
    perfscope!("trace", "-e", probe, "--", program)
        .with(|command| command.stdout(std::process::Stdio::null()))
        .success();
    assert!(!is_probed());
}
