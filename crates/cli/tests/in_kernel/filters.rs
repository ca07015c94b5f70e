//! The sample filters, and a user's own program.

use std::path::PathBuf;

use perfscope_testkit::{Output, Workload, perfscope, require, scratch};

use crate::in_kernel::{json, number, sum, workload};

fn profile(options: &str, work: &str) -> Output {
    json("profile").words(options).arg("--").arg(workload()).arg(work).success()
}

fn samples_in(output: &Output, function: &str) -> u64 {
    sum(output.table("function").iter().filter(|row| row["symbol"] == function), "self")
}

fn compiled(name: &str, source: &str) -> PathBuf {
    let program = Workload::c(name, source).compiler("clang").no_default_flags();
    program.flags(["-target", "bpf", "-O2", "-g", "-c"]).build()
}

#[test]
fn live_all_the_tests_together_keep_only_the_task_that_passes_them() {
    require!(root(), since("5.10"), program("cc"), path("/sys/kernel/btf/vmlinux"));
    let tests = "--sched_policy 3 --prio 0-99,125 --nr_running_min 2 --nr_running_max 999 \
                 --irqs_disabled=0 --tif_need_resched=0 --exclude_pid 1";
    let output = profile(tests, "classes");
    assert!(samples_in(&output, "batch_work") >= 10, "{output}");
    assert_eq!(samples_in(&output, "plain_work") + samples_in(&output, "main"), 0, "{output}");
    assert_eq!(output.row("summary")["lost"], 0);
}

#[test]
fn live_a_task_that_has_to_give_way_is_found_on_its_way_out_of_the_kernel() {
    require!(root(), since("5.10"), program("cc"), path("/sys/kernel/btf/vmlinux"));
    let tests = "--tif_need_resched --sched_policy fifo --prio 98 --nr_running_min 2 --nr_running_max 999 \
                 --irqs_disabled=0 --exclude_pid 1";
    let output = profile(&format!("-F 4999 {tests}"), "preempted");
    let functions = output.table("function");
    let (in_kernel, outside): (Vec<_>, Vec<_>) =
        functions.iter().partition(|row| row["module"].as_str().unwrap().starts_with('['));
    assert!(sum(in_kernel, "self") >= 10, "{output}");
    // A sample in the program passes only if its own interrupt has woken a more urgent task.
    assert!(sum(outside, "self") <= number(&output.row("preempted"), "by_others"), "{output}");
}

#[test]
fn host_each_test_drops_what_fails_it() {
    require_ebpf!();
    for (test, keeps_plain, keeps_batch) in [
        ("--sched_policy normal", true, false),
        ("--prio 125", false, true),
        ("--nr_running_min 9999", false, false),
        ("--nr_running_max 0", false, false),
    ] {
        let output = profile(test, "classes");
        let kept = ["plain_work", "batch_work"].map(|name| samples_in(&output, name) > 0);
        assert_eq!(kept, [keeps_plain, keeps_batch], "{test}\n{output}");
    }
    let [asked, left_alone] = ["--tif_need_resched", "--tif_need_resched=0"]
        .map(|test| samples_in(&profile(test, "classes"), "plain_work"));
    assert!(left_alone > 4 * asked, "a busy loop is seldom asked to yield: {asked}, {left_alone}");
    let output = profile("--irqs_disabled", "classes").says("NMI");
    assert_eq!(samples_in(&output, "plain_work"), 0, "a program cannot turn interrupts off");

    let work = crate::in_kernel::both::gated(["classes"]);
    let line = format!("profile -v -p {0} --exclude_pid {0}", work.pid());
    let run = crate::in_kernel::both::started(json(&line).spawn());
    work.wait().success();
    assert_eq!(run.wait().success().row("summary")["events"], 0);
}

#[test]
fn host_the_examples_filter_samples_and_a_tracepoint() {
    require_ebpf!(program("clang"));
    let niced = compiled("niced", include_str!("../../../../examples/bpf/niced.c"));
    let output = profile(&format!("--bpf-filter {}", niced.display()), "classes");
    assert!(samples_in(&output, "batch_work") >= 10 && samples_in(&output, "plain_work") == 0);

    let long = compiled("long_writes", include_str!("../../../../examples/bpf/long_writes.c"));
    perfscope!("profile", "--bpf-filter", &long, "--", "true").exits(2).says("sys_enter_write");
    perfscope!("rundelay", "--bpf-filter", &niced, "--", "true").exits(2).says("do not apply");
}

/// In a guest, because the program hides events from other tests too.
#[test]
fn guest_a_tracepoint_keeps_what_its_filter_passes() {
    require_ebpf!(kernel("6.12"), program("clang"));
    let long = compiled("long_writes", include_str!("../../../../examples/bpf/long_writes.c"));
    let run = json("trace -e syscalls:sys_enter_write,syscalls:sys_enter_exit_group");
    let copy = "dd if=/dev/zero of=/dev/null status=none count=1 ibs=2500 obs=1000";
    let output =
        run.arg("--bpf-filter").arg(long).arg("--").words(copy).success().says("everybody");
    let (writes, others): (Vec<_>, Vec<_>) = output
        .table("event")
        .into_iter()
        .partition(|row| row["event"] == "syscalls:sys_enter_write");
    let sizes: Vec<_> = writes.iter().map(|row| number(&row["fields"], "count")).collect();
    assert_eq!((sizes, others.len()), (vec![1000, 1000], 1), "{output}");
}

#[test]
fn host_a_bad_object_is_named_with_its_fault() {
    require_ebpf!(program("clang"));
    let folder = scratch();
    let wild =
        r#"__attribute__((section("perf_event"))) int wild(long *c) { return *(int *)c[0]; }"#;
    let wild = compiled("wild", wild);
    let other =
        compiled("other", r#"__attribute__((section("xdp"))) int other(void) { return 1; }"#);
    let (bytes, cut) = (std::fs::read(&wild).unwrap(), folder.path().join("cut.o"));
    std::fs::write(&cut, &bytes[..bytes.len() / 2]).unwrap();
    // The header of the last BTF section is followed by its first list, whose length is made too great.
    let header = bytes.windows(5).rposition(|start| start == b"\x9f\xeb\x01\x00\x20").unwrap();
    let (mut bytes, damaged) = (bytes, folder.path().join("damaged.o"));
    bytes[header + 32 + 4 + 4 + 2] = 0x7f;
    std::fs::write(&damaged, bytes).unwrap();
    for (object, status, fault) in [
        (damaged, 1, "compile it again"),
        (wild, 1, "invalid mem access"),
        (other, 2, "perf_event or tracepoint"),
        (cut, 1, "cut.o: cannot load"),
        (workload(), 2, "clang -target bpf"),
        ("/dev/zero".into(), 2, "not an eBPF object"),
        (folder.path().join("none.o"), 1, "No such file"),
    ] {
        perfscope!("profile", "--bpf-filter", object, "--", "true").exits(status).says(fault);
    }
    perfscope!().words("trace -e sched:sched_switch --prio 1 -- true").exits(2).says("timer");
}

#[test]
fn filters_that_cannot_apply_are_refused() {
    for (line, cause) in [
        ("profile --nr_running_min 3 --nr_running_max 2", "above"),
        ("profile --sched_policy 4", "policies"),
        ("profile --prio 140", "139"),
        ("profile --irqs_disabled=2", "0 or 1"),
        ("profile --prio 1 --bpf-filter x.o", "one program"),
        ("offcpu --wall-clock --prio 1", "do not apply"),
    ] {
        perfscope!().words(line).words("-- true").exits(2).says(cause);
    }
}

#[test]
fn an_object_past_the_cap_is_refused_unread() {
    let folder = scratch();
    let object = folder.path().join("large.o");
    std::fs::File::create(&object).unwrap().set_len((64 << 20) + 1).unwrap();
    let run = perfscope!("profile", "--bpf-filter", object, "--", "true").within(48, 120);
    run.exits(2).says("large.o: a filter's object has 64 MiB at most");
}
