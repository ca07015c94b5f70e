//! The first level of top-down analysis: what became of the slots in which a core can start an operation.
//!
//! The formulas are those of Intel's TMA, AMD's pipeline utilization and Arm's telemetry specifications, as each vendor
//! has given them to Linux. A processor for which its vendor has given none has none here.

use crate::counters::vendor::{CORE, Vendor, cpuid};

/// Only AMD's cores tell the last apart.
pub(super) const NAMES: [&str; 5] =
    ["frontend_bound", "bad_speculation", "backend_bound", "retiring", "smt_contention"];
/// From Ice Lake on, the core itself shares out the slots, and the kernel names these.
pub(super) const SLOT_SHARES: [&str; 5] =
    ["slots", "topdown-retiring", "topdown-bad-spec", "topdown-fe-bound", "topdown-be-bound"];
pub(super) const SLOT_SHARE_TERMS: [&str; 5] =
    ["umask=0x4", "umask=0x80", "umask=0x81", "umask=0x82", "umask=0x83"];

/// Whether the threads of a core share its slots, and how many of them are counted.
#[derive(Clone, Copy, Debug)]
pub(super) enum Sharing {
    None,
    OneThread,
    AllThreads,
}

/// For each kind of core, its PMU and a formula for each of [`NAMES`]. They give fractions.
pub(super) fn of(vendor: &Vendor, sharing: Sharing) -> Vec<(&'static str, Vec<String>)> {
    let hybrid = |large, small| vec![("cpu_core", large), ("cpu_atom", small)];
    let formulas = match vendor.model.as_str() {
        "sandybridge" | "jaketown" | "ivybridge" | "ivytown" | "haswell" | "haswellx"
        | "broadwell" | "broadwellde" | "broadwellx" | "skylake" | "skylakex" | "cascadelakex" => {
            sandy_bridge(sharing)
        }
        "icelake" | "icelakex" | "rocketlake" | "tigerlake" => {
            ice_lake(" + 5 * int_misc.clears_count / slots")
        }
        "sapphirerapids" | "emeraldrapids" | "graniterapids" => ice_lake(""),
        "alderlaken" => gracemont(),
        "sierraforest" | "grandridge" => crestmont(6),
        "alderlake" => return hybrid(ice_lake(""), gracemont()),
        "meteorlake" => return hybrid(ice_lake(""), crestmont(6)),
        "lunarlake" => return hybrid(lion_cove(), crestmont(8)),
        // Its low-power cores are the small ones of Meteor Lake.
        "arrowlake" => {
            return [hybrid(lion_cove(), crestmont(8)), vec![("cpu_lowpower", crestmont(6))]]
                .concat();
        }
        "amdzen4" => zen(6),
        "amdzen5" | "amdzen6" => zen(8),
        "neoverse-v1" => neoverse(8, "", ("4 * br_mis_pred", ""), "4 * br_mis_pred"),
        "neoverse-n2-v2" => neoverse_2(vendor.id.as_deref().and_then(cpuid::midr).unwrap_or(0)),
        "neoverse-n3" => neoverse(5, "", ("stall_frontend_flush", ""), "stall_frontend_flush"),
        "neoverse-v3" => neoverse(10, "", ("stall_frontend_flush", ""), "stall_frontend_flush"),
        _ => return Vec::new(),
    };
    vec![(CORE, formulas)]
}

fn sandy_bridge(sharing: Sharing) -> Vec<String> {
    let (cycles, recovery) = match sharing {
        Sharing::None => ("cpu_clk_unhalted.thread", "int_misc.recovery_cycles"),
        Sharing::OneThread => (
            "cpu_clk_unhalted.thread / 2 * (1 + cpu_clk_unhalted.one_thread_active / cpu_clk_unhalted.ref_xclk)",
            "int_misc.recovery_cycles_any / 2",
        ),
        Sharing::AllThreads => {
            ("cpu_clk_unhalted.thread_any / 2", "int_misc.recovery_cycles_any / 2")
        }
    };
    let slots = format!("(4 * {cycles})");
    vec![
        format!("idq_uops_not_delivered.core / {slots}"),
        format!("(uops_issued.any - uops_retired.retire_slots + 4 * {recovery}) / {slots}"),
        format!("1 - (idq_uops_not_delivered.core + uops_issued.any + 4 * {recovery}) / {slots}"),
        format!("uops_retired.retire_slots / {slots}"),
    ]
}

fn lion_cove() -> Vec<String> {
    let all = SLOT_SHARES[1..].join(" + ");
    ["fe-bound", "bad-spec", "be-bound", "retiring"]
        .map(|share| format!("topdown-{share} / ({all})"))
        .into()
}

/// The shares need corrections, and bad speculation is what is left.
fn ice_lake(backend_correction: &str) -> Vec<String> {
    let mut shares = lion_cove();
    shares[0] += " - int_misc.uop_dropping / slots";
    shares[2] += backend_correction;
    shares[1] = format!("max(1 - ({} + {} + {}), 0)", shares[0], shares[2], shares[3]);
    shares
}

fn gracemont() -> Vec<String> {
    let slots = "(5 * cpu_clk_unhalted.core)";
    let [front, back, retiring] =
        ["fe_bound", "be_bound", "retiring"].map(|it| format!("topdown_{it}.all"));
    vec![
        format!("{front} / {slots}"),
        format!("1 - ({front} + {back} + {retiring}) / {slots}"),
        format!("{back} / {slots}"),
        format!("{retiring} / {slots}"),
    ]
}

fn crestmont(width: u32) -> Vec<String> {
    let share = |name| format!("topdown_{name}.all_p / ({width} * cpu_clk_unhalted.core)");
    ["fe_bound", "bad_speculation", "be_bound", "retiring"].map(share).into()
}

fn zen(width: u32) -> Vec<String> {
    let slots = [
        "de_no_dispatch_per_slot.no_ops_from_frontend",
        "(de_src_op_disp.all - ex_ret_ops)",
        "de_no_dispatch_per_slot.backend_stalls",
        "ex_ret_ops",
        "de_no_dispatch_per_slot.smt_contention",
    ];
    slots.map(|slots| format!("{slots} / ({width} * ls_not_halted_cyc)")).into()
}

fn neoverse_2(midr: u64) -> Vec<String> {
    const N2: u64 = 0xd49;
    let (is_n2, version) = (midr >> 4 & 0xfff == N2, midr & 0x00f0_000f);
    // Before r0p3, the N2 counts one stalled slot too many in each cycle.
    let excess = if is_n2 && version < 3 { " - cpu_cycles" } else { "" };
    neoverse(
        if is_n2 { 5 } else { 8 },
        excess,
        ("br_mis_pred", "3 * br_mis_pred"),
        "4 * br_mis_pred",
    )
}

/// After a wrong guess the front and back end stall for some cycles, `flushed` in all. Those are bad speculation.
fn neoverse(width: u32, excess: &str, (front, back): (&str, &str), flushed: &str) -> Vec<String> {
    let slots = format!("({width} * cpu_cycles)");
    let used = format!("(1 - (stall_slot{excess}) / {slots})");
    let back = if back.is_empty() { String::new() } else { format!(" - {back} / cpu_cycles") };
    vec![
        format!("(stall_slot_frontend{excess}) / {slots} - {front} / cpu_cycles"),
        format!("(1 - op_retired / op_spec) * {used} + {flushed} / cpu_cycles"),
        format!("stall_slot_backend / {slots}{back}"),
        format!("op_retired / op_spec * {used}"),
    ]
}
