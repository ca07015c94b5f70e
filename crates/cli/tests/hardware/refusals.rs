//! Stepping down from what a PMU refuses, with a pretended one behind the open call.

use perfscope_core::attr::{flag, sample};
use perfscope_core::{CatalogEvent, Source, recording};
use perfscope_testkit::{Output, Run, Workload, perfscope, require, scratch};

use crate::hardware::number;

fn with_pmu(precision: u64) -> Run {
    let shim = Workload::c("pretend_pmu", include_str!("pretend_pmu.c"));
    let shim = shim.flags(["-shared", "-fPIC"]).build();
    perfscope!().env("LD_PRELOAD", shim).env("PRECISION", precision.to_string())
}

/// Runs a command line that ends in the option for a recording, and gives the event in that.
fn recorded(run: Run, line: &str) -> (CatalogEvent, Output) {
    let folder = scratch();
    let path = folder.path().join("perf.data");
    let output = run.words(line).arg(&path).words("-- true").success();
    (recording::open(path).unwrap().catalog().events[0].clone(), output)
}

fn precision(event: &CatalogEvent) -> u64 {
    (event.attr.flags & flag::PRECISE_IP) >> flag::PRECISE_IP.trailing_zeros()
}

#[test]
fn cycles_are_sampled_as_precisely_as_the_pmu_can() {
    require!(perf_events(), program("cc"));
    // With guests left out, it makes no difference whether this machine runs any.
    for highest in 0..=3 {
        let (event, _) = recorded(with_pmu(highest), "profile --exclude-guest --record");
        assert_eq!((event.name.as_str(), precision(&event)), ("cycles", highest));
    }
    for imprecise in ["profile --exclude-host --record", "record -e cycles -o"] {
        assert_eq!(precision(&recorded(with_pmu(3), imprecise).0), 0, "{imprecise}");
    }
}

#[test]
fn a_pmu_that_cannot_leave_guests_out_is_used_all_the_same() {
    require!(perf_events(), program("cc"));
    let refusing = || with_pmu(0).env("REFUSES_EXCLUDE_GUEST", "1");
    for line in ["profile --exclude-guest --record", "record -e cycles:H -o"] {
        let (event, output) = recorded(refusing(), line);
        assert!(event.name.starts_with("cycles") && !event.attr.has(flag::EXCLUDE_GUEST));
        output.says("counts both");
    }
    let counted = refusing().words("stat --format json -e cycles:H -- true").success();
    assert!(number(&counted.says("counts both").row("counter"), "count") > 0);
    let (event, output) = recorded(with_pmu(0), "record -q -e cycles:H -o");
    assert!(event.attr.has(flag::EXCLUDE_GUEST) && !output.stderr.contains("counts both"));
}

#[test]
fn the_data_address_comes_with_its_source() {
    require!(perf_events());
    let (event, _) = recorded(perfscope!(), "record -d -e page-faults -o");
    assert!(event.attr.samples(sample::ADDR) && event.attr.samples(sample::DATA_SRC));
}
