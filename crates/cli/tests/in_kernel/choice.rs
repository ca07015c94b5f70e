//! Which engine is taken, and what is refused.

use perfscope_testkit::{perfscope, require, scratch};

use crate::in_kernel::json;

#[test]
fn host_rings_are_taken_where_ebpf_would_answer_otherwise() {
    require_ebpf!();
    let folder = scratch();
    for (line, why, is_refused) in [
        ("syscalls --than 1s --detail", "--detail", true),
        ("syscalls --record calls.data", "recording", true),
        ("syscalls --heatmap heat", "heat map", true),
        ("syscalls -e raw_syscalls:sys_exit/ret<0/", "filter", true),
        ("syscalls -g", "stack", true),
        ("syscalls -m 64", "-m", true),
        ("rundelay --than 1s", "who held the CPU", false),
        ("offcpu", "DWARF", false),
        ("offcpu --call-graph dwarf", "DWARF", true),
        ("offcpu --call-graph fp --wakers", "--wakers", true),
    ] {
        let run = |more| json(line).words(more).words("-- true").current_dir(&folder);
        let told = run("-v").success().stderr;
        let choice = told.lines().find(|line| line.contains("engine: ring, because"));
        assert!(choice.is_some_and(|choice| choice.contains(why)), "{line}: {told}");
        run("--engine bpf").exits(if is_refused { 2 } else { 0 }).says(why);
    }
}

#[test]
fn what_ebpf_cannot_do_is_refused() {
    perfscope!().words("syscalls --engine bpf --input perf.data").exits(2).says("live kernel");
    perfscope!().words("rundelay --engine ring --bpf-entries 9").exits(2).says("-m");
    perfscope!().words("offcpu --engine bpf -- true").unprivileged().exits(1).says("CAP_BPF");
}

#[test]
fn guest_a_kernel_that_is_too_old_for_ebpf_says_so_and_gets_rings() {
    require!(kernel("5.10"));
    json("syscalls --engine bpf")
        .words("-- true")
        .exits(1)
        .says("need Linux 5.18")
        .says("--engine ring");
    let output = json("syscalls -v").words("-- true").success().says("because this kernel");
    assert_eq!(output.row_where("syscall", "name", "exit_group")["count"], 1);
}
