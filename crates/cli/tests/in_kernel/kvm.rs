//! `kvm-exit` and `bpf:kvm_exit`, on SVM in the guests.

use perfscope_testkit::{Run, Value, Workload, undisturbed};

use crate::in_kernel::both::{agree, both, columns, gated};
use crate::in_kernel::number;

#[test]
fn guest_exits_count_the_same_in_both_engines_and_a_slow_one_shows_its_sleep() {
    require_ebpf!(guest());
    Run::new("modprobe").arg("kvm_amd").success();
    let machine = Workload::c("machine", include_str!("../requests/machine.c")).build();
    undisturbed(|| {
        let lines = ["bpf:kvm_exit --detail --threshold 19ms", "kvm-exit --perins --engine ring"];
        let [bpf, ring] = both(lines, gated(["exec".as_ref(), machine.as_os_str()]));
        let counted = "tid vcpu reason count untimed";
        assert_eq!(columns(&bpf.table("exit"), counted), columns(&ring.table("exit"), counted));

        let slow = bpf.table("slow");
        for vcpu in [0, 1] {
            let first =
                slow.iter().find(|row| row["vcpu"] == vcpu && row["reason"] == "io").unwrap();
            let away_ns = number(first, "wait_ns") + number(first, "run_delay_ns");
            assert!((15_000_000..=number(first, "latency_ns")).contains(&away_ns), "{first}");
            assert!(first["exit_reason"] == 0x7b && number(first, "switches") >= 1, "{first}");
        }
        let is_io = |row: &Value| row["vcpu"] == 0 && row["reason"] == "io";
        let [bpf, ring] = [bpf, ring].map(|all| all.table("exit").into_iter().find(is_io).unwrap());
        assert_eq!(bpf["count"], 200);
        agree(&bpf, &ring, "p50_ns p95_ns max_ns")
    });
}
