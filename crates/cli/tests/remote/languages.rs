//! The frames of languages, from an agent to a collector's report.

use perfscope_testkit::{Workload, require};

use crate::remote::rig::{Place, total};

#[test]
fn host_a_report_has_the_functions_of_python_and_of_go_s_system_stack() {
    require!(root(), path("/usr/bin/python3"), program("go"));
    let (place, source) = (Place::new(), include_str!("../symbols/split.go"));
    let go = Workload::go("split", source).compiler("go").flag("-ldflags=-s -w").build();
    let python = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/symbols/everywhere.py");
    let collector = place.collector("");
    let agent =
        || place.agent(&collector.url, "--once -F 997 --no-kernel-callchain --call-graph fp --");
    agent().args(["/usr/bin/python3", "-S", python, "compute", "0.1"]).success();
    agent().arg(go).arg("systemstack").success();
    let report = place.report(&collector.url, "");
    let [compute, three_parts, most, switched] =
        ["compute", "three_parts", "main.most", "runtime.callers.func1"]
            .map(|name| total(&report, name));
    assert!(compute > three_parts && three_parts * 2 > compute, "{report}");
    assert!(switched > 0 && (most * 2 > switched || !cfg!(target_arch = "x86_64")), "{report}");
}
