//! `rundelay` and `offcpu`.

use perfscope_testkit::{Doubt, Output, Value, undisturbed};

use crate::in_kernel::both::{agree, both, columns, gated};
use crate::in_kernel::{json, number, sum, workload};

/// Some kernels give no events while certain tasks run, and then neither engine has the whole truth.
fn saw_every_switch(outputs: &[Output]) -> Result<(), Doubt> {
    let coverage: Vec<_> = outputs.iter().flat_map(|output| output.table("coverage")).collect();
    let missed = ["missed_switches", "missed_wakeups", "inferred_switches"];
    let is_whole = missed.iter().all(|column| sum(&coverage, column) == 0);
    is_whole.then_some(()).ok_or(Doubt::MissedSwitches(format!("{coverage:?}")))
}

fn of_turns(output: &Output, table: &str) -> Vec<Value> {
    let mut rows = output.table(table);
    rows.retain(|row| row["comm"] == "turns");
    rows.sort_by_key(|row| row["tid"].as_u64());
    rows
}

#[test]
fn live_waits_for_a_cpu_count_the_same_and_take_as_long_in_both_engines() {
    require_ebpf!();
    undisturbed(|| {
        let outputs =
            both(["rundelay --perins", "rundelay --perins --engine ring"], gated(["turns"]));
        assert!(outputs[0].stderr.contains("engine: bpf"), "{}", outputs[0]);
        saw_every_switch(&outputs)?;
        let [bpf, ring] = outputs.each_ref().map(|output| of_turns(output, "rundelay"));
        assert!(bpf.len() == 3 && sum(&bpf, "count") >= 33, "{bpf:?}");
        assert_eq!(columns(&bpf, "pid tid count"), columns(&ring, "pid tid count"));
        assert_eq!(outputs[0].row_where("rundelay_cause", "cause", "new task")["count"], 3);
        let times = "total_ns spent_ns p50_ns p95_ns p99_ns max_ns";
        bpf.iter().zip(&ring).try_for_each(|(bpf, ring)| agree(bpf, ring, times))
    });
}

#[test]
fn live_sleeps_have_the_same_stacks_counts_and_times_in_both_engines() {
    require_ebpf!();
    undisturbed(|| {
        let line = "offcpu --call-graph fp --filter turns";
        let outputs = both([line, &format!("{line} --engine ring")], gated(["turns"]));
        assert!(outputs[0].stderr.contains("engine: bpf"), "{}", outputs[0]);
        saw_every_switch(&outputs)?;
        let [mut bpf, mut ring] = outputs.each_ref().map(|output| of_turns(output, "offcpu"));
        // A thread that exits loses its own events, so the rings have no stack for its last waits.
        bpf.retain(|row| !row["stack"].to_string().contains("do_exit"));
        ring.retain(|row| {
            row["stack"].as_array().is_some_and(|frames| frames.len() > 1)
                && !row["stack"].to_string().contains("do_exit")
        });
        // While a tracepoint has two users, a sample's stack begins in the loop that calls them.
        let [ours, theirs] =
            [&bpf, &ring].map(|rows| columns(rows, "state count stack").join("\n"));
        assert_eq!(ours, theirs.replace("\"__traceiter_sched_switch\",", ""));
        let [bpf, ring] = [bpf, ring].map(|rows| {
            rows.into_iter().find(|row| row["stack"].to_string().contains("take_turns")).unwrap()
        });
        assert!((20..=30).contains(&number(&bpf, "count")), "{bpf}");
        agree(&bpf, &ring, "total_ns max_ns")
    });
}

#[test]
fn host_a_sleep_is_divided_among_the_intervals_that_it_spans() {
    require_ebpf!();
    for than in ["", "--than 250ms"] {
        let run = json("offcpu --engine bpf --call-graph fp -S -i 100ms").words(than);
        let output = run.arg("--").arg(workload()).arg("nap").success();
        let mut parts = output.table("offcpu");
        parts.retain(|row| row["stack"].to_string().contains("nanosleep"));
        let whole_ns = parts.iter().map(|row| number(row, "max_ns")).max().unwrap();
        assert!(whole_ns >= 400_000_000 && parts.len() >= 2, "{output}");
        // An interval ends a nanosecond before the next begins.
        assert!(sum(&parts, "total_ns").abs_diff(whole_ns) <= parts.len() as u64, "{output}");
        assert_eq!(sum(&parts, "count"), 1);
        let shared = if than.is_empty() { &parts[..] } else { &parts[1..] };
        assert!(shared.iter().all(|row| number(row, "total_ns") <= 100_000_000), "{output}");
    }
}

#[test]
fn host_slow_waits_add_up_to_the_table_and_to_the_time_spent() {
    require_ebpf!();
    undisturbed(|| {
        let run =
            json("rundelay --engine bpf --than 0 --filter turns -i 20ms").arg("--").arg(workload());
        let output = run.arg("turns").success().says("does not say who held the CPU");
        saw_every_switch(std::slice::from_ref(&output))?;
        let (rows, waits) = (output.table("rundelay"), output.table("slow_wait"));
        assert!(waits.len() >= 30 && waits.iter().all(|wait| wait["comm"] == "turns"), "{output}");
        assert_eq!([sum(&rows, "count"), sum(&rows, "slow")], [waits.len() as u64; 2]);
        assert_eq!(sum(&rows, "total_ns"), sum(&waits, "wait_ns"));
        assert!(sum(&rows, "spent_ns").abs_diff(sum(&rows, "total_ns")) < 1000, "{output}");
        Ok(())
    });
}
