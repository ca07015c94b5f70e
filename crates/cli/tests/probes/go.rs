//! Probes on Go programs, whose stacks move and whose arguments are in registers of their own.

use std::path::PathBuf;

use perfscope_testkit::{Value, Workload, perfscope, require};

use crate::probes::{field, trace};

fn stacks(flags: &[&str]) -> PathBuf {
    Workload::go("stacks", include_str!("workloads/stacks.go")).flags(flags).build()
}

fn sorted(values: &[Value]) -> Vec<i64> {
    let mut numbers: Vec<_> = values.iter().map(|value| value.as_i64().unwrap()).collect();
    numbers.sort_unstable();
    numbers
}

#[test]
fn a_go_call_is_one_hit_with_its_arguments_and_its_result_stripped_or_not() {
    require!(tracepoints(), program("go"));
    let probes = [
        "uprobe:main.deep",
        "uretprobe:main.deep(retval:s64)",
        "uretprobe:main.recovers(retval:s64)",
    ];
    for flags in [&["-ldflags=-s -w"][..], &[]] {
        let output = trace(&stacks(flags), &probes).success();
        assert!(output.stdout.contains("2600 42\n"), "{output}");
        let four_of_each = |step: i64| (0..=50).flat_map(|n| [step * n; 4]).collect::<Vec<_>>();
        assert_eq!(sorted(&field(&output, "uprobe", "arg1")), four_of_each(1));
        assert_eq!(field(&output, "uprobe", "arg2"), [13; 204]);
        assert_eq!(sorted(&field(&output, "uretprobe:main.deep", "retval")), four_of_each(13));
        assert_eq!(field(&output, "uretprobe:main.recovers", "retval"), [42]);
    }
}

#[test]
fn named_go_arguments_are_read_after_the_stack_check() {
    require!(tracepoints(), program("go"));
    let output = trace(&stacks(&[]), &["uprobe:main.deep(n,step)"]).success();
    assert_eq!(field(&output, "uprobe", "step"), [13; 204]);
    assert_eq!(sorted(&field(&output, "uprobe", "n")).iter().sum::<i64>(), 4 * 1275);
}

#[test]
fn go_calls_pair_though_their_stack_has_moved() {
    require!(tracepoints(), program("go"));
    let program = stacks(&["-ldflags=-s -w"]);
    let [entry, exit] =
        ["uprobe", "uretprobe"].map(|kind| format!("{kind}:main.deep@{}", program.display()));
    let run =
        perfscope!("multi-trace", "--format", "json", "-k", "common_pid", "-e", entry, "-e", exit);
    assert_eq!(run.arg("--").arg(program).success().row("latency")["count"], 204);
}
