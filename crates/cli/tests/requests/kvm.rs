//! `kvm-exit` and `kvmmmu`: scripted VMX and arm64, and real SVM in the guests.

use std::path::PathBuf;

use perfscope_analyzers::requests::{KvmExits, KvmMmu};
use perfscope_core::{Loss, Script, SideBand};
use perfscope_testkit::{Run, Workload, require};

use crate::requests::played::Played;
use crate::requests::{json, number};

/// Exits of thread 7, 1000 ns apart, each with two fields and the time until its entry.
fn exits(fields: [&str; 2], entry_fields: &[&str], exits: &[(i64, i64, u64)]) -> Script {
    let mut script = Script::default();
    script.define("kvm:kvm_exit", &fields).expect("a format");
    script.define("kvm:kvm_entry", entry_fields).expect("a format");
    let entry: Vec<_> = entry_fields.iter().map(|&field| (field, 3.into())).collect();
    for (time_ns, &(first, second, latency_ns)) in (0..).step_by(1000).zip(exits) {
        let values = [(fields[0], first.into()), (fields[1], second.into())];
        script.event("kvm:kvm_exit", time_ns, 0, 7, &values).expect("an event");
        script.event("kvm:kvm_entry", time_ns + latency_ns, 1, 7, &entry).expect("an event");
    }
    script
}

#[test]
fn vmx_reasons_lose_their_flags_and_halts_are_never_slow() {
    let seen =
        [(1, 12, 900), (1, 48, 300), (1, 1 << 26 | 48, 100), (1, 1 << 31 | 33, 20), (1, 999, 10)];
    let script = exits(["isa", "exit_reason"], &["vcpu_id"], &seen);
    let played = Played::new(script, KvmExits::new().per_vcpu(true).slower_than_ns(200));
    assert_eq!(
        played.rows("exit", "vcpu reason count total_ns than"),
        [
            "3 HLT 1 900 0",
            "3 EPT_VIOLATION 2 400 1",
            "3 INVALID_STATE FAILED_VMENTRY 1 20 0",
            "3 0x3e7 1 10 0"
        ]
    );
    assert_eq!(played.rows("slow", "tid vcpu reason latency_ns"), ["7 3 EPT_VIOLATION 300"]);
}

#[test]
fn arm64_names_traps_by_class_and_interrupts_by_kind() {
    let script =
        exits(["ret", "esr_ec"], &[], &[(2, 0x24, 50), (2, 1, 40), (0, 0, 30), (2, 0, 20)]);
    let rows = Played::new(script, KvmExits::new()).rows("exit", "reason total_ns");
    assert_eq!(rows, ["DABT_LOW 50", "WFx 40", "IRQ 30", "UNKNOWN 20"]);
}

#[test]
fn an_exit_has_no_time_across_a_gap_or_a_death() {
    let mut script = exits(["isa", "exit_reason"], &[], &[(2, 0x72, 10)]);
    let cpuid = [("isa", 2.into()), ("exit_reason", 0x72.into())];
    script.event("kvm:kvm_exit", 100, 0, 7, &cpuid).expect("an event");
    script.lost(Loss::new(200, 300, 0, 2));
    script.event("kvm:kvm_entry", 400, 0, 7, &[]).expect("an event");
    script.event("kvm:kvm_exit", 500, 0, 7, &cpuid).expect("an event");
    script.side_band(600, SideBand::Exit { pid: 7, tid: 7 });
    script.event("kvm:kvm_entry", 700, 0, 7, &[]).expect("an event");
    let played = Played::new(script, KvmExits::new());
    assert_eq!(played.rows("exit", "reason count untimed total_ns"), ["cpuid 2 1 10"]);
    played.assert_note("events were lost while they were open");
}

#[test]
fn page_tables_are_counted_by_level_and_frame() {
    let mut script = Script::default();
    let (get, zap) = ("kvmmmu:kvm_mmu_get_page", "kvmmmu:kvm_mmu_prepare_zap_page");
    script.define(get, &["gfn", "role", "created"]).expect("a format");
    script.define(zap, &["gfn", "role"]).expect("a format");
    for (gfn, role, created) in [(0, 0x84, 1), (0, 0x84, 0), (0, 0x81, 1), (512, 0x81, 1)] {
        let fields = [("gfn", gfn.into()), ("role", role.into()), ("created", created.into())];
        script.event(get, 0, 0, 7, &fields).expect("an event");
    }
    script.event(zap, 1, 0, 7, &[("gfn", 512.into()), ("role", 0x881.into())]).expect("an event");
    let played = Played::new(script, KvmMmu::new().by_frame(true));
    assert_eq!(played.rows("mmu", "level created reused zapped"), ["1 2 0 1", "4 1 1 0"]);
    assert_eq!(
        played.rows("mmu_frame", "level gfn created zapped"),
        ["1 0x200 1 1", "4 0x0 1 0", "1 0x0 1 0"]
    );
}

fn machine() -> PathBuf {
    Run::new("modprobe").arg("kvm_amd").success();
    Workload::c("machine", include_str!("machine.c")).build()
}

#[test]
fn guest_exits_count_exactly() {
    require!(guest(), program("cc"));
    let output =
        json("kvm-exit --engine ring --perins --than 19ms").arg("--").arg(machine()).success();
    let rows = output.table("exit");
    let row = |vcpu: u64, reason: &str| {
        let found = rows.iter().find(|row| row["vcpu"] == vcpu && row["reason"] == reason);
        found.unwrap_or_else(|| panic!("no {reason} on {vcpu}\n{output}"))
    };
    for (vcpu, rounds) in [(0, 100), (1, 11)] {
        let counts = ["io", "cpuid", "hlt"].map(|reason| number(row(vcpu, reason), "count"));
        assert_eq!(counts, [2 * rounds, rounds, 1], "{output}");
        // The first CPU also faults the code in.
        assert_eq!(number(row(vcpu, "npf"), "count"), rounds + u64::from(vcpu == 0), "{output}");
        assert!(number(row(vcpu, "io"), "max_ns") >= 20_000_000, "{output}");
        assert!(row(vcpu, "hlt")["max_ns"].is_null(), "{output}");
    }
    assert!(
        output.table("slow").iter().filter(|row| row["reason"] == "io").count() >= 2,
        "{output}"
    );
}

#[test]
fn guest_one_page_of_code_takes_a_table_at_each_level() {
    require!(guest(), program("cc"));
    let output = json("kvmmmu --spte --mmio --detail").arg("--").arg(machine()).success();
    let frames = output.table("mmu_frame");
    let counted = |column: &str| -> Vec<_> {
        let rows = frames.iter().filter(|row| row[column] != 0);
        rows.map(|row| format!("{} {}", row["gfn"], row[column])).collect()
    };
    let [code, device] = [r#""0x0" 1"#, r#""0x9" 1"#];
    // Linux 5.10 also traces the entry that marks a device's page.
    let is_old = perfscope_testkit::guest_kernel().as_deref() == Some("5.10");
    assert_eq!(counted("sptes"), if is_old { vec![code, device] } else { vec![code] }, "{output}");
    assert_eq!(counted("mmio"), [device], "{output}");
    for level in 1..=4 {
        assert_eq!(output.row_where("mmu", "level", level)["created"], 1, "{output}");
    }
}
