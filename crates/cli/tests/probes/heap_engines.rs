//! `--malloc` in the kernel beside the rings, and sampling by bytes.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::Write;
use std::path::Path;

use perfscope_testkit::{Output, Run, Value, Workload, perfscope, require, scratch, wait_until};

const WARM_UPS: u64 = 4;
const ROUNDS: u64 = WARM_UPS * 20 + 300;

fn churn() -> Workload {
    Workload::c("churn", include_str!("workloads/churn.c")).flags(["-O2", "-w", "-pthread"])
}

/// Gives the kernel time to learn the stacks, by the run's own reports, and then asks for most of the rounds.
fn drive(options: &str, command: &[impl AsRef<OsStr>]) -> Output {
    let run = perfscope!("kmemprof", "--malloc", "--format", "json", "-i", "20").words(options);
    let mut running = run.arg("--").args(command).pipe_stdin().spawn();
    let mut input = running.take_stdin();
    let reports = || running.stdout().matches(r#""change":"allocated""#).count();
    for done in 1..=WARM_UPS as usize {
        input.write_all(b".").unwrap();
        wait_until("the rounds are over", || running.stderr().matches("ready").count() > done);
        let before = reports();
        wait_until("they have been read", || reports() > before + 1);
    }
    input.write_all(b"L").unwrap();
    drop(input);
    running.wait().success()
}

/// The objects and bytes of each stack, over all reports.
fn sums(output: &Output, table: &str) -> BTreeMap<String, [u64; 2]> {
    let mut sums = BTreeMap::<_, [u64; 2]>::new();
    for row in output.table(table) {
        let frames = row["stack"].as_array().unwrap().iter().filter_map(Value::as_str);
        let sum = sums.entry(frames.collect::<Vec<_>>().join(" ")).or_default();
        sum[0] += row["objects"].as_u64().unwrap();
        sum[1] += row["bytes"].as_u64().unwrap();
    }
    sums
}

fn through(sums: &BTreeMap<String, [u64; 2]>, function: &str) -> [u64; 2] {
    let own = sums.iter().filter(|(stack, _)| stack.split(' ').any(|frame| frame == function));
    own.fold([0; 2], |all, (_, sum)| [all[0] + sum[0], all[1] + sum[1]])
}

fn check_engines(options: &str, program: &Path) {
    let [bpf, ring] =
        ["bpf", "ring"].map(|it| drive(&format!("{options} --engine {it}"), &[program]));
    for table in ["allocation", "free", "leak"] {
        assert_eq!(sums(&bpf, table), sums(&ring, table), "{table}: {bpf}");
    }
    let (allocated, leaked) = (sums(&bpf, "allocation"), sums(&bpf, "leak"));
    for (function, bytes, leaks) in [
        ("left", 100, true),
        ("right", 200, true),
        ("grow", 3000, true),
        ("stuck", 40, true),
        ("brief", 30, false),
        ("seed", 8, false),
        ("pass", 50, false),
    ] {
        let all = [ROUNDS, ROUNDS * bytes];
        assert_eq!(through(&allocated, function), all, "{function}: {bpf}");
        assert_eq!(through(&leaked, function), if leaks { all } else { [0; 2] }, "{function}");
    }
    assert!(
        bpf.table("leak").iter().all(|row| row["partial"] == false && row["doubtful"] == false)
    );
    // The last 300 rounds stayed in the kernel.
    let samples = bpf.row("summary")["events"].as_u64().unwrap();
    assert!(samples < 300 * 7 / 2, "{samples} samples");
}

#[test]
fn host_the_kernel_keeps_the_same_blocks_under_the_same_stacks_as_the_rings() {
    require!(tracepoints(), program("cc"), path("/sys/kernel/btf/vmlinux"));
    check_engines("", &churn().flag("-fomit-frame-pointer").build());
}

#[test]
fn host_the_engines_agree_by_frame_pointers_too() {
    require!(tracepoints(), program("cc"), path("/sys/kernel/btf/vmlinux"));
    // Past `main` the chain leads into the C library, which keeps none.
    let program = churn().flags(["-O0", "-fno-omit-frame-pointer"]).build();
    check_engines("--call-graph fp,8", &program);
}

#[test]
fn host_python_functions_that_share_a_native_stack_are_told_apart() {
    require!(tracepoints(), path("/usr/bin/python3"), path("/sys/kernel/btf/vmlinux"));
    let script = "import os, sys\nkept = []\n\
        def one(): kept.append(bytes(5000))\n\
        def two(): kept.append(bytes(7000))\n\
        while sys.stdin.buffer.raw.read(1):\n\
        \x20for _ in range(20): one(); two()\n\
        \x20os.write(2, b'ready')\n\
        os._exit(0)";
    let script = format!("import os; os.write(2, b'ready')\n{script}");
    let output = drive("--engine bpf", &["/usr/bin/python3", "-I", "-S", "-c", &script]);
    let leaked = sums(&output, "leak");
    // The first rounds may come before the interpreter has been recognized.
    for function in ["one", "two"] {
        assert!((60..=105).contains(&through(&leaked, function)[0]), "{function}: {output}");
    }
}

#[test]
fn host_lost_stacks_leave_the_totals_exact() {
    require!(tracepoints(), program("cc"), path("/sys/kernel/btf/vmlinux"));
    // A ring has room for one sample.
    let program = Workload::c("many", MANY).build();
    let output = leaks("--engine bpf -m 16 --").arg(program).arg("20000").success();
    let leaked = sums(&output, "leak");
    assert_eq!(through(&leaked, "small"), [20_000, 2_000_000], "{output}");
    assert_eq!(through(&leaked, "brief"), [0, 0], "{output}");
}

const MANY: &str = r#"
    #include <stdlib.h>
    void *volatile kept;
    __attribute__((noipa)) void small(void) { kept = malloc(100); }
    __attribute__((noipa)) void large(void) { kept = malloc(5000); }
    __attribute__((noipa)) void brief(void) { kept = malloc(20); kept = realloc(kept, 30); free(kept); }
    int main(int count, char **words) {
        for (int i = 0; i < atoi(words[1]); i++) { small(); if (i < 50) large(); if (i % 10 == 0) brief(); }
    }"#;

fn leaks(options: &str) -> Run {
    perfscope!("kmemleak", "--malloc", "--format", "json").words(options)
}

/// Six standard deviations are allowed, which chance passes once in 500 million runs.
fn check_estimate(output: &Output, blocks: f64, period: f64) {
    let small = output.row_where("leak", "caller", "small");
    let deviation = (blocks * period / 100.0).sqrt();
    let objects = small["objects"].as_f64().unwrap();
    assert!((objects - blocks).abs() < 6.0 * deviation, "{output}");
    assert_eq!(
        (small["bytes"].as_f64(), &small["estimated"]),
        (Some(100.0 * objects), &true.into())
    );
    assert!(small["samples"].as_f64().unwrap() < 2.0 * blocks * 100.0 / period, "{output}");
    let large = output.row_where("leak", "caller", "large");
    assert_eq!((&large["objects"], &large["bytes"]), (&50.into(), &250_000.into()));
    assert!(output.table("leak").iter().all(|row| row["caller"] != "brief"), "{output}");
}

#[test]
fn host_sampled_blocks_give_estimates_that_are_marked_and_the_same_from_the_recording() {
    require!(tracepoints(), program("cc"), path("/sys/kernel/btf/vmlinux"));
    let (program, folder) = (Workload::c("many", MANY).build(), scratch());
    let recording = folder.path().join("heap.data");
    let record = |options: &str, blocks: &str| {
        leaks(options).arg("--record").arg(&recording).arg("--").arg(&program).arg(blocks).success()
    };
    let replay = |options: &str| leaks(options).arg("--input").arg(&recording).success();

    let live = record("--sample-bytes 4K --engine bpf --call-graph dwarf,1024", "50000");
    check_estimate(&live, 50_000.0, 4096.0);
    assert_eq!(replay("").table("leak"), live.table("leak"));

    let live = record("--sample-bytes 300 --engine ring --call-graph dwarf,1024", "2500");
    check_estimate(&live, 2500.0, 300.0);
    assert_eq!(replay("--sample-bytes 300").table("leak"), live.table("leak"));
    let exact = replay("").row_where("leak", "caller", "small");
    assert_eq!((&exact["objects"], &exact["estimated"]), (&2500.into(), &false.into()));
}

#[test]
fn host_another_tracer_of_the_same_allocator_sees_every_call() {
    require!(tracepoints(), program("cc"), path("/sys/kernel/btf/vmlinux"));
    let (program, folder) = (Workload::c("many", MANY).flag("-static").build(), scratch());
    let (probe, results) = (
        format!("uprobe:\"malloc(size=arg1:u64)@{}\"", program.display()),
        folder.path().join("leaks"),
    );
    let outer =
        perfscope!("trace", "--format", "json", "-e", probe, "--", env!("CARGO_BIN_EXE_perfscope"));
    let inner = outer.words("kmemleak --malloc --engine bpf --sample-bytes 4K -o").arg(&results);
    let output = inner.arg("--").arg(&program).arg("500").success();
    let sizes = crate::probes::field(&output, "uprobe", "size");
    assert_eq!(sizes.iter().filter(|size| **size == 100).count(), 500);
    assert!(std::fs::read_to_string(results).unwrap().contains("not freed: about"));
}
