//! Against synthetic sysfs trees, with the formats that the kernel's driver declares.

use std::fs;

use perfscope_testkit::{TempDir, require, scratch};

use super::*;

const OLD_FABRIC: [(&str, &str); 2] =
    [("event", "config:0-7,32-35,59-60"), ("umask", "config:8-15")];
const NEW_FABRIC: [(&str, &str); 2] =
    [("event", "config:0-7,32-37"), ("umask", "config:8-15,24-27")];
const CONTROLLER: [(&str, &str); 2] = [("event", "config:0-7"), ("rdwrmask", "config:8-9")];

struct Machine(TempDir);

impl Machine {
    fn new(family: u32, model: u32) -> Self {
        let machine = Self(scratch());
        let cpuinfo = format!(
            "vendor_id\t: AuthenticAMD\ncpu family\t: {family}\nmodel name\t: x\nmodel\t\t: {model}"
        );
        machine.write("proc/cpuinfo", &cpuinfo);
        machine.write("sys/devices/system/cpu/cpu0/topology/physical_package_id", "0");
        machine.write("sys/devices/system/cpu/cpu64/topology/physical_package_id", "1");
        machine
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    fn pmu(self, name: &str, kind: u32, cpus: &str, format: [(&str, &str); 2]) -> Self {
        let folder = format!("sys/bus/event_source/devices/{name}");
        self.write(&format!("{folder}/type"), &kind.to_string());
        self.write(&format!("{folder}/cpumask"), cpus);
        format.iter().for_each(|(term, bits)| self.write(&format!("{folder}/format/{term}"), bits));
        self
    }

    fn configs(&self, package: u32) -> Vec<u64> {
        let (_, plan) = plan::plan(self.0.path(), Group::Memory).unwrap();
        plan.iter()
            .filter(|counter| counter.package == package)
            .map(|counter| counter.config[0])
            .collect()
    }

    fn refusal(&self, group: Group) -> String {
        plan::plan(self.0.path(), group).unwrap_err().to_string()
    }
}

#[test]
fn zen2_and_zen3_count_eight_channels() {
    for (family, model) in [(0x17, 0x31), (0x19, 0x01)] {
        let configs = Machine::new(family, model).pmu("amd_df", 11, "0,64", OLD_FABRIC).configs(1);
        assert_eq!(configs.len(), 16);
        assert_eq!(configs[..2], [0x3007, 0x0807]);
        assert_eq!(configs[14..], [0x1_0000_30c7, 0x1_0000_08c7]);
    }
}

#[test]
fn zen4_and_zen5_split_the_event_and_the_mask() {
    let zen4 = Machine::new(0x19, 0x11).pmu("amd_df", 11, "0,64", NEW_FABRIC).configs(0);
    assert_eq!(zen4.len(), 48);
    assert_eq!(zen4[..4], [0x0700_fe1f, 0x0700_ff1f, 0x0b00_fe1f, 0x0b00_ff1f]);
    assert_eq!(zen4[47], 0x2_0b00_ffdf);
    let zen5 = Machine::new(0x1a, 0x02).pmu("amd_df", 11, "0", NEW_FABRIC).configs(0);
    assert_eq!((zen5.len(), &zen5[..3]), (36, &[0x0f00_fe1f, 0x0700_ff1f, 0x0b00_ff1f][..]));
}

#[test]
fn zen4_and_zen5_without_the_fabric_use_the_controllers() {
    for family in [0x19, 0x1a] {
        let machine = Machine::new(family, 0x11).pmu("amd_umc_0", 12, "0", CONTROLLER);
        let machine = machine.pmu("amd_umc_12", 13, "64", CONTROLLER);
        assert_eq!([machine.configs(0), machine.configs(1)], [[0x10a, 0x20a]; 2]);
        let both = machine.pmu("amd_df", 11, "0,64", NEW_FABRIC);
        assert_eq!(plan::plan(both.0.path(), Group::Umc).unwrap().0, "UMC METRICS");
    }
}

#[test]
fn what_is_not_known_is_refused() {
    for (family, model) in [(0x17, 0x01), (0x19, 0x61), (0x1a, 0x50), (0x1b, 0x00)] {
        let refusal =
            Machine::new(family, model).pmu("amd_df", 11, "0", NEW_FABRIC).refusal(Group::Memory);
        assert!(refusal.contains(&format!("family {family:#x}, model {model:#x}")), "{refusal}");
    }
    assert!(Machine::new(0x19, 0x11).refusal(Group::Memory).contains("modprobe amd_uncore"));
    assert!(Machine::new(0x19, 0x11).refusal(Group::Umc).contains("no amd_umc PMU"));
    assert!(Machine::new(0x19, 0x01).refusal(Group::Umc).contains("from Zen 4 on"));
    assert!(
        Machine::new(0x19, 0x11)
            .pmu("amd_df", 11, "0", OLD_FABRIC)
            .refusal(Group::Memory)
            .contains("umask=0x7fe")
    );
}

#[test]
fn a_multiplexed_counter_is_scaled_and_a_starved_one_has_no_value() {
    let before = Reading { count: 5, running: Duration::from_secs(1) };
    let after = Reading { count: 250_000_005, running: Duration::from_millis(1250) };
    assert_eq!(after.gbps_since(before), Some(64.0));
    assert_eq!(before.gbps_since(before), None);
}

/// The software PMU's event 0 counts nanoseconds, so it stands in for a channel that moves 64 GB/s.
#[test]
fn counters_are_opened_read_and_summed() {
    require!(root, perf_events);
    let machine = Machine::new(0x17, 0x31).pmu(
        "amd_df",
        1,
        "0",
        [("event", "config1:0-15"), ("umask", "config2:0-7")],
    );
    let mut uncore = Uncore::open_under(machine.0.path(), Group::Memory).unwrap();
    uncore.sample().unwrap();
    std::thread::sleep(Duration::from_millis(500));
    let samples = uncore.sample().unwrap();
    assert_eq!(samples.len(), 6);
    for sample in samples {
        let expected = if sample.metric.name == "Total Mem Bw" { 16.0 * 64.0 } else { 8.0 * 64.0 };
        assert!((sample.value.unwrap() / expected - 1.0).abs() < 0.05, "{sample:?}");
    }
}
