//! Stalls and writes that a module plants in a guest's kernel.

use std::fs;
use std::path::Path;

use perfscope_testkit::{Doubt, Output, Run, kernel_module, require, undisturbed};

use crate::hardware::{calls, json, number};

const MILLISECOND_NS: u64 = 1_000_000;

/// Runs `line` while a shell sets the module's parameters.
fn while_planting(line: &str, script: &str) -> Output {
    if !Path::new("/sys/module/culprit").exists() {
        Run::new("insmod").arg(kernel_module("culprit", include_str!("culprit.c"))).success();
    }
    json(line)
        .args(["--", "sh", "-c", script])
        .current_dir("/sys/module/culprit/parameters")
        .success()
}

/// How long the module's last stall lasted, by its own clock.
fn waited_ns() -> u64 {
    fs::read_to_string("/sys/module/culprit/parameters/waited_ns").unwrap().trim().parse().unwrap()
}

#[test]
fn guest_300_ms_with_interrupts_off_are_laid_at_the_function_that_held_them() {
    require!(kernel("6.1"));
    undisturbed(|| {
        let output =
            while_planting("irq-off --period 2ms --than 200ms --exclude-user", "echo 300 >hold");
        let stall = output.row_where("irq_off", "function", "holds_interrupts");
        assert!(stall["count"] == 1 && stall["comm"] == "sh" && calls(&stall, "param_attr_store"));
        let event = output.row_where("event", "function", "holds_interrupts");
        assert_eq!(event["gap_ns"], stall["max_ns"]);
        // The gap runs from the tick before, so it is up to a period longer, and emulation may add one.
        let (gap_ns, held_ns) = (number(&stall, "max_ns"), waited_ns());
        assert!(gap_ns + MILLISECOND_NS >= held_ns, "{stall} against {held_ns}");
        match gap_ns.saturating_sub(held_ns + 4 * MILLISECOND_NS) {
            0 => Ok(()),
            off_ns => Err(Doubt::Stall(off_ns, format!("{stall} against {held_ns}"))),
        }
    });
}

#[test]
fn guest_a_soft_and_a_hard_lockup_are_each_laid_at_their_function() {
    require!(kernel("6.12"));
    const THRESHOLD: &str = "/proc/sys/kernel/watchdog_thresh";
    let usual = fs::read(THRESHOLD).unwrap();
    fs::write(THRESHOLD, "1").unwrap();
    let output = while_planting("watchdog", "echo 1600 >hog; echo 700 >hold");
    fs::write(THRESHOLD, usual).unwrap();
    let hard_ns = waited_ns() - MILLISECOND_NS;
    for (function, kind, least_ns) in
        [("hogs_the_cpu", "soft", 1000 * MILLISECOND_NS), ("holds_interrupts", "hard", hard_ns)]
    {
        let lockup = output.row_where("lockup", "function", function);
        assert!(lockup["kind"] == kind && number(&lockup, "max_ns") >= least_ns, "{output}");
        // The kernel's unwinder may stop short in any one sample, but this stack is made of them all.
        assert!(calls(&lockup, function) && calls(&lockup, "param_attr_store"), "{lockup}");
        let events = output.table("event");
        let printed = events.iter().find(|row| row["function"] == function);
        assert!(printed.is_some_and(|row| row["lockup"] == kind), "{output}");
    }
    // A hard lockup's one sample is taken at a fixed place, where interrupts come on again.
    let released = output.row_where("event", "function", "holds_interrupts");
    assert!(calls(&released, "holds_interrupts"), "{released}");
}

#[test]
fn guest_the_kernels_writes_hit_with_their_values() {
    require!(kernel("6.1"));
    let output = while_planting("breakpoint culprit_word/8 -a", "echo 500 >store");
    let hits = output.table("event");
    assert_eq!(hits.len(), 500, "{output}");
    let is_right = |(hit, value): (&perfscope_testkit::Value, u64)| {
        hit["symbol"] == "writes_the_word" && hit["data"] == value
    };
    assert!(hits.iter().zip(0..).all(is_right), "{output}");
}
