//! The systemd unit.

use perfscope_testkit::{Run, require};

const PARANOID: &str = "/proc/sys/kernel/perf_event_paranoid";
const UNIT: &str = include_str!("../../../../deploy/amd-pcm/perfscope-amd-pcm.service");

/// Counts on a whole CPU, as the exporter does, with only these capabilities.
fn count_with<'a>(capabilities: impl Iterator<Item = &'a str>) -> Run {
    let kept: String = capabilities.map(|name| format!(",+{}", name[4..].to_lowercase())).collect();
    let limited = Run::new("setpriv").arg(format!("--bounding-set=-all{kept}"));
    limited.arg(env!("CARGO_BIN_EXE_perfscope")).words("stat -C 0 -e cpu-clock --duration 10ms")
}

#[test]
fn guest_the_units_capabilities_open_counters_on_debian() {
    require!(kernel("6.12"), program("setpriv"));
    let before = std::fs::read(PARANOID).unwrap();
    std::fs::write(PARANOID, "3").unwrap();
    let listed = UNIT.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet=")).unwrap();
    let with_all = count_with(listed.split(' ')).run();
    let with_fewer = count_with(listed.split(' ').filter(|&name| name != "CAP_SYS_ADMIN")).run();
    std::fs::write(PARANOID, before).unwrap();
    with_all.success();
    with_fewer.exits(1).says("cannot open");
}
