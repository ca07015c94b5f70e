use super::*;
use crate::attr::{flag, pmu};
use crate::{Attr, EventKind, Rate, Snapshot};

/// A synthetic hybrid CPU with two memory controllers.
fn hybrid() -> (tempfile::TempDir, Pmus) {
    with_cores(["cpu_core", "cpu_atom"])
}

fn with_cores([large, small]: [&str; 2]) -> (tempfile::TempDir, Pmus) {
    let root = tempfile::tempdir().unwrap();
    let write = |path: &str, text: &str| {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{text}\n")).unwrap();
    };
    for (name, number, cpus) in [(large, "4", "0-3"), (small, "10", "4-7")] {
        write(&format!("{name}/type"), number);
        write(&format!("{name}/cpus"), cpus);
        write(&format!("{name}/format/event"), "config:0-7,32-35");
        write(&format!("{name}/format/umask"), "config:8-15");
        write(&format!("{name}/format/inv"), "config:23");
        write(&format!("{name}/format/ldlat"), "config1:0-15");
        write(&format!("{name}/events/mem-loads"), "event=0xcd,umask=0x1,ldlat=3");
    }
    for (name, number) in [("uncore_imc_0", "20"), ("uncore_imc_1", "21")] {
        write(&format!("{name}/type"), number);
        write(&format!("{name}/cpumask"), "0");
        write(&format!("{name}/format/event"), "config:0-7");
        write(&format!("{name}/events/cas_count_read"), "event=0x04");
        write(&format!("{name}/events/cas_count_read.scale"), "6.103515625e-5");
        write(&format!("{name}/events/cas_count_read.unit"), "MiB");
    }
    let pmus = Pmus::at(root.path());
    (root, pmus)
}

fn attr_of(counter: &Counter) -> Attr {
    let EventKind::Pmu(attr) = &counter.request.kind else { panic!("{counter:?}") };
    **attr
}

/// Each part's type, config and CPUs.
fn parts(pmus: &Pmus, text: &str) -> Vec<String> {
    let describe = |part: counter::Part| {
        format!("{} {:x} on {}", part.attr.pmu, part.attr.config, part.cpus.unwrap())
    };
    pmus.parse(text).unwrap().remove(0).parts.into_iter().map(describe).collect()
}

#[test]
fn names_and_terms_become_the_kernels_numbers() {
    let (_root, pmus) = hybrid();
    for (text, expected) in [
        ("instructions", (pmu::HARDWARE, 1, 0)),
        ("cs", (pmu::SOFTWARE, 3, 0)),
        ("r412e", (pmu::RAW, 0x412e, 0)),
        ("L1-dcache-load-misses", (pmu::HW_CACHE, 0x10000, 0)),
        ("dTLB-stores", (pmu::HW_CACHE, 0x103, 0)),
        ("cpu_atom/event=0x1c2,umask=3,inv/", (10, 0x1_0080_03c2, 0)),
        ("cpu_core/mem-loads,ldlat=30/pp", (4, 0x1cd, 30)),
        ("cpu_core/instructions/", (pmu::HARDWARE, 4 << 32 | 1, 0)),
        ("cpu_core/r1a8/", (4, 0x1a8, 0)),
        ("mem:0x1000/8:w", (pmu::BREAKPOINT, 0, 0x1000)),
    ] {
        let counters = pmus.parse(text).unwrap();
        let attr = attr_of(&counters[0]);
        assert_eq!((attr.pmu, attr.config, attr.config1), expected, "{text}");
        assert_eq!((counters.len(), counters[0].name().as_str()), (1, text));
    }
}

#[test]
fn lists_groups_and_modifiers() {
    let (_root, pmus) = hybrid();
    let text =
        "cycles:kpp,{cs,cpu_core/event=1,name=one/}:u,a:b/x>1/cpus=0,2/,a:*,faults/period=7/";
    let counters = pmus.parse(text).unwrap();
    let names: Vec<_> = counters.iter().map(Counter::name).collect();
    assert_eq!(names, ["cycles:kpp", "cs:u", "one", "a:b", "a:*", "faults/period=7/"]);
    let joins: Vec<_> = counters.iter().map(|counter| counter.joins_group).collect();
    assert_eq!(joins, [false, false, true, false, false, false]);
    assert_eq!(attr_of(&counters[0]).flags, flag::EXCLUDE_USER | flag::EXCLUDE_HV | 2 << 15);
    assert_eq!(attr_of(&counters[2]).flags, flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV);
    assert_eq!(counters[3].request.filter.as_deref(), Some("x>1"));
    assert_eq!(counters[5].requests()[0].rate, Rate::Period(7));
}

#[test]
fn an_event_is_spread_over_the_pmus_that_have_it() {
    let (_root, pmus) = hybrid();
    let parts = |text| parts(&pmus, text);
    assert_eq!(parts("cycles"), ["0 a00000000 on 4-7", "0 400000000 on 0-3"]);
    assert_eq!(parts("r3c"), ["10 3c on 4-7", "4 3c on 0-3"]);
    assert_eq!(parts("imc/cas_count_read/"), ["20 4 on 0", "21 4 on 0"]);
    let reads = pmus.parse("cas_count_read").unwrap().remove(0);
    assert_eq!((reads.scale, reads.unit.as_str()), (1.0 / 16384.0, "MiB"));
}

#[test]
fn a_number_is_never_summed_over_pmus_that_read_it_differently() {
    let (_root, pmus) = hybrid();
    for text in [
        "cpu/event=0xc2,umask=1/",
        "cpu/config=0x1c2/",
        "cpu/r1c2/",
        "cpu/mem-loads,umask=2/",
        "cpu_*/event=0xc2/",
        "{cycles,r01c2}:u",
    ] {
        let message = pmus.parse(text).unwrap_err().to_string();
        assert!(
            message.contains("as in cpu_atom/") && message.contains(" or cpu_core/"),
            "{message}"
        );
    }
    assert!(pmus.parse("*/event=4/").is_err());
    assert_eq!(parts(&pmus, "cpu/event=0xc0/"), ["10 c0 on 4-7", "4 c0 on 0-3"]);
    assert_eq!(parts(&pmus, "cpu/mem-loads,ldlat=9/"), ["10 1cd on 4-7", "4 1cd on 0-3"]);
    assert_eq!(parts(&pmus, "imc/event=4/"), ["20 4 on 0", "21 4 on 0"]);
}

#[test]
fn on_big_little_a_generic_event_has_no_extended_type_and_keeps_to_its_cpus() {
    let (_root, pmus) = with_cores(["armv8_cortex_a72", "armv8_cortex_a53"]);
    assert_eq!(parts(&pmus, "instructions"), ["0 1 on 4-7", "0 1 on 0-3"]);
    assert_eq!(parts(&pmus, "L1-dcache-load-misses"), ["3 10000 on 4-7", "3 10000 on 0-3"]);
    assert_eq!(parts(&pmus, "r11"), ["10 11 on 4-7", "4 11 on 0-3"]);
    assert!(pmus.parse("rc2").is_err());
    let sampled = pmus.parse("armv8_cortex_a53/cycles/").unwrap()[0].requests();
    assert_eq!(
        sampled.iter().map(|one| one.cpus.clone()).collect::<Vec<_>>(),
        ["4-7".parse().ok()]
    );
}

#[test]
fn mistakes_are_named() {
    let (_root, pmus) = hybrid();
    for (text, expected) in [
        ("cylces", "did you mean 'cycles'"),
        ("cylces:u", "did you mean 'cycles'"),
        ("cycles:z", "'z' is not a supported modifier"),
        ("cycles:pppp", "ppp"),
        ("{cycles,cs", "never closed"),
        ("cycles}", "comma"),
        ("cycles,", "missing"),
        ("cpu_core/umask=0x100/", "8 bits"),
        ("cpu_core/umsk=1/", "did you mean 'umask'"),
        ("cpu_core/event=1", "closing /"),
        ("cpu_kore/event=1/", "did you mean 'cpu_core'"),
        ("iTLB-stores", "no event"),
        ("a:b//key=x/", "no meaning here"),
    ] {
        let message = pmus.parse(text).unwrap_err().to_string();
        assert!(message.contains(expected), "{text}: {message}");
    }
}

#[test]
fn multiplexed_counts_are_scaled_and_missing_ones_are_not_zero() {
    let count = |readings: &[&[u64]]| {
        let mut tally = Tally::default();
        for values in readings {
            tally.add(&Reading::of(&Snapshot::new(0, 0, &[], values)));
        }
        tally.count()
    };
    assert_eq!(count(&[&[9, 100, 40, 10], &[9, 7, 40, 40]]), Count::Value(407));
    assert_eq!(count(&[&[9, 100, 40, 40], &[9, 0, 40, 0]]), Count::Value(200));
    assert_eq!(count(&[&[9, 0, 0, 0]]), Count::Value(0));
    assert_eq!(count(&[&[9, 0, 40, 0]]), Count::NotCounted);
    assert_eq!(count(&[&[9]]), Count::NotSupported);
}
