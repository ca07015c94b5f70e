//! Vendors' event names and metrics, on processors that are only pretended.

use std::fs;

use perfscope_core::EventKind;
use perfscope_core::counters::{Counter, EventClass, Pmus};
use perfscope_testkit::{Run, TempDir, Workload, perfscope, require, scratch};

const SKYLAKE: &str = "GenuineIntel-6-55-4";
const SAPPHIRE_RAPIDS: &str = "GenuineIntel-6-8F-8";
const ALDER_LAKE: &str = "GenuineIntel-6-97-2";
const ZEN_4: &str = "AuthenticAMD-25-11-1";
const NEOVERSE_V1: &str = "0x00000000411fd401";

/// Sysfs as the processor's drivers fill it. Its cores run two threads each.
fn machine(cpuid: &str) -> (TempDir, Pmus) {
    const INTEL: &str = "format/event=config:0-7 format/umask=config:8-15 format/edge=config:18 format/any=config:21 \
        format/inv=config:23 format/cmask=config:24-31 format/offcore_rsp=config1:0-63 format/ldlat=config1:0-15 \
        format/frontend=config1:0-23";
    const SHARES: &str = "events/slots=umask=0x4 events/topdown-retiring=umask=0x80 events/topdown-bad-spec=umask=0x81 \
        events/topdown-fe-bound=umask=0x82 events/topdown-be-bound=umask=0x83";
    const AMD: &str = "format/event=config:0-7,32-35 format/umask=config:8-15";
    let pmus = match cpuid {
        ALDER_LAKE => vec![
            ("cpu_core", format!("type=4 cpus=0-3 {INTEL} {SHARES}")),
            ("cpu_atom", format!("type=10 cpus=4-7 {INTEL}")),
        ],
        SAPPHIRE_RAPIDS => vec![("cpu", format!("type=4 {INTEL} {SHARES}"))],
        ZEN_4 => {
            vec![("cpu", format!("type=4 {AMD}")), ("amd_l3", format!("type=11 cpumask=0 {AMD}"))]
        }
        arm if arm.starts_with("0x") => {
            vec![("armv8_pmuv3_0", "type=8 cpus=0-7 format/event=config:0-15".into())]
        }
        _ => vec![("cpu", format!("type=4 {INTEL}"))],
    };
    let root = scratch();
    let write = |path: String, text: &str| {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    };
    write("devices/system/cpu/smt/active".into(), "1");
    for (name, files) in pmus {
        for (file, text) in files.split(' ').flat_map(|file| file.split_once('=')) {
            write(format!("bus/event_source/devices/{name}/{file}"), text);
        }
    }
    let pmus = Pmus::at(root.path().join("bus/event_source/devices")).with_cpuid(cpuid);
    (root, pmus)
}

/// The type, config and config1 that it is opened with on each PMU.
fn numbers(counter: &Counter) -> Vec<String> {
    let show = |request: perfscope_core::EventRequest| match request.kind {
        EventKind::Pmu(attr) => format!("{} {:x} {:x}", attr.pmu, attr.config, attr.config1),
        other => panic!("{other:?}"),
    };
    counter.requests().into_iter().map(show).collect()
}

/// The figures are those of perf 7.3 on the same sysfs: FNV-1a over the sorted lines `PMU/NAME/ TYPE CONFIG CONFIG1`.
/// Arm's is from perf's table generator, as a perf for x86 has no Arm tables. They change with `cargo xtask events`.
#[test]
fn every_core_event_of_five_processors_encodes_as_in_perf() {
    for (cpuid, count, digest) in [
        (SKYLAKE, 470, 0x5c22_6755_b556_1863),
        (SAPPHIRE_RAPIDS, 411, 0xa3c9_56b7_8712_4fd7),
        (ALDER_LAKE, 530, 0x6064_0364_496d_6764),
        (ZEN_4, 336, 0xd620_2b44_abd1_0786),
        (NEOVERSE_V1, 131, 0xb994_9910_3dc1_8b56),
    ] {
        let (_root, pmus) = machine(cpuid);
        let mut lines = Vec::new();
        for event in pmus
            .events()
            .iter()
            .filter(|it| it.class == EventClass::Vendor && it.pmu.starts_with("cpu"))
        {
            let typed = format!("{}/{}/", event.pmu, event.name);
            lines.push(format!("{typed} {}\n", numbers(&pmus.parse(&typed).unwrap()[0]).concat()));
        }
        lines.sort();
        let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let ours = lines.concat().bytes().fold(0xcbf2_9ce4_8422_2325, step);
        assert_eq!((lines.len(), ours), (count, digest), "{cpuid}");
    }
}

#[test]
fn a_name_is_opened_on_each_pmu_that_has_it_and_says_if_some_cores_lack_it() {
    for (cpuid, typed, name, expected) in [
        (SKYLAKE, "CYCLE_ACTIVITY.STALLS_L3_MISS:upp", "", &["4 60006a3 0"][..]),
        (SKYLAKE, "uops_issued.any/cmask=1,inv/", "", &["4 180010e 0"]),
        (SKYLAKE, "frontend_retired.l2_miss", "", &["4 1c6 13"]),
        (ALDER_LAKE, "uops_issued.any", "", &["10 e 0", "4 1ae 0"]),
        (ALDER_LAKE, "cpu_core/uops_issued.any/", "", &["4 1ae 0"]),
        (ALDER_LAKE, "topdown_fe_bound.all:u", "cpu_atom/topdown_fe_bound.all:u/", &["10 71 0"]),
        (ZEN_4, "de_no_dispatch_per_slot.backend_stalls", "", &["4 100001ea0 0"]),
        (ZEN_4, "l3_lookup_state.l3_miss", "", &["11 104 0"]),
        (NEOVERSE_V1, "stall_slot_backend", "", &["8 3d 0"]),
    ] {
        let counter = machine(cpuid).1.parse(typed).map(|mut all| all.remove(0));
        let counter = counter.unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(numbers(&counter), expected, "{typed}");
        assert_eq!(counter.name(), if name.is_empty() { typed } else { name });
    }
}

#[test]
fn a_mistake_names_the_nearest_event_or_what_is_missing() {
    for (cpuid, typed, expected) in [
        (
            SKYLAKE,
            "cycle_activty.stalls_l3_miss:ppp",
            "did you mean 'cycle_activity.stalls_l3_miss'",
        ),
        (SKYLAKE, "cpu/UOPS_ISUED.ANY/", "did you mean 'uops_issued.any'"),
        (SKYLAKE, "unc_m_cas_count.rd", "the PMU uncore_imc, which this machine lacks"),
        ("GenuineIntel-6-1-0", "uops_issued.any", "known for the processor GenuineIntel-6-1-0"),
    ] {
        let (_root, pmus) = machine(cpuid);
        let message = pmus.parse(typed).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let of = |cpuid, words| perfscope!().words(words).env("PERF_CPUID", cpuid);
    for command in [
        "stat -e ls_dispatch.ld_dispach true",
        "record -e ls_dispatch.ld_dispach true",
        "profile -e ls_dispatch.ld_dispach true",
    ] {
        of(ZEN_4, command).exits(2).says("did you mean 'ls_dispatch.ld_dispatch'");
    }
    of(ZEN_4, "list ls_dispatch.ld_dispach")
        .exits(1)
        .says("did you mean 'ls_dispatch.ld_dispatch'");
    of(ZEN_4, "stat -M branch_mis_rate true").exits(2).says("did you mean 'branch_miss_rate'");
    of("AuthenticAMD-25-1-1", "stat -M TopdownL1 true")
        .exits(1)
        .says("amdzen3 has no events for it");
}

#[test]
fn list_gives_the_encoding_of_the_processor_that_is_named() {
    for (cpuid, name, encoding) in [
        (SKYLAKE, "cycle_activity.stalls_l3_miss", "event=0xa3,umask=0x6,cmask=6"),
        // Only its stepping tells Cascade Lake from Skylake.
        ("GenuineIntel-6-55-7", "mem_load_retired.local_pmm", "event=0xd1,umask=0x80"),
        ("AuthenticAMD-23-31", "ls_dispatch.ld_dispatch", "event=0x29,umask=0x1"),
        ("0x413fd0c1", "l2d_cache_refill", "event=0x17"),
    ] {
        let output =
            perfscope!("list", name, "--format", "json").env("PERF_CPUID", cpuid).success();
        assert_eq!(output.row_where("event", "name", name)["encoding"], encoding);
    }
    perfscope!("list", "mem_load_retired.local_pmm").env("PERF_CPUID", SKYLAKE).exits(1);
}

/// The counters that `-M TopdownL1` opens, with `+` before each that joins a group, and the metrics from `counts`.
fn top_down(cpuid: &str, whole_cores: bool, counts: &str) -> (String, Vec<f64>) {
    let ((_root, pmus), mut counters) = (machine(cpuid), Vec::new());
    let metrics = pmus.add_metrics("TopdownL1", whole_cores, &mut counters).unwrap();
    let count = |counter: &Counter| {
        let name = counter.name();
        let mut planted = counts.split_whitespace().flat_map(|pair| pair.split_once('='));
        planted.find(|pair| pair.0 == name).unwrap_or_else(|| panic!("{name}")).1.parse().unwrap()
    };
    let counts: Vec<_> = counters.iter().map(|counter| (counter, count(counter))).collect();
    let show = |counter: &Counter| {
        format!("{}{}", if counter.joins_group { "+" } else { " " }, counter.name())
    };
    let values = metrics.iter().map(|metric| (metric.value(&counts).unwrap() * 1e6).round() / 1e6);
    (counters.iter().map(show).collect(), values.collect())
}

#[test]
fn each_vendors_top_down_shares_out_the_planted_slots() {
    let skylake = "idq_uops_not_delivered.core=400 uops_issued.any=1800 uops_retired.retire_slots=1600 \
        int_misc.recovery_cycles_any=300 cpu_clk_unhalted.thread_any=2000 cpu_clk_unhalted.thread=1600 \
        cpu_clk_unhalted.one_thread_active=10 cpu_clk_unhalted.ref_xclk=40";
    for whole_cores in [false, true] {
        let (opened, values) = top_down(SKYLAKE, whole_cores, skylake);
        assert_eq!(
            (opened.contains("thread_any"), values),
            (whole_cores, vec![10.0, 20.0, 30.0, 40.0])
        );
    }
    let shares = "slots=1000 topdown-retiring=400 topdown-bad-spec=150 topdown-fe-bound=150 topdown-be-bound=300 \
        int_misc.uop_dropping=50";
    let (opened, values) = top_down(SAPPHIRE_RAPIDS, false, shares);
    assert_eq!(values, [10.0, 20.0, 30.0, 40.0]);
    assert_eq!(
        opened,
        " slots+topdown-retiring+topdown-bad-spec+topdown-fe-bound+topdown-be-bound int_misc.uop_dropping"
    );

    let small = "cpu_clk_unhalted.core=200 topdown_fe_bound.all=400 topdown_be_bound.all=200 topdown_retiring.all=100";
    let on = |pmu: &str, counts: &str| {
        let pairs =
            counts.split_whitespace().map(|pair| format!("{pmu}/{} ", pair.replace('=', "/=")));
        pairs.collect::<Vec<_>>().concat()
    };
    let values =
        top_down(ALDER_LAKE, false, &(on("cpu_core", shares) + on("cpu_atom", small).as_str())).1;
    assert_eq!(values, [10.0, 20.0, 30.0, 40.0, 40.0, 30.0, 20.0, 10.0]);

    // Before r0p3, the N2 counts a stalled slot too many in each cycle.
    for (midr, excess) in [("0x410fd490", 1000), ("0x410fd493", 0)] {
        let counts = format!(
            "cpu_cycles=1000 br_mis_pred=25 op_spec=500 op_retired=400 stall_slot_backend=1875 \
             stall_slot_frontend={} stall_slot={}",
            625 + excess,
            2500 + excess
        );
        assert_eq!(top_down(midr, false, &counts).1, [10.0, 20.0, 30.0, 40.0]);
    }
    let (_root, without_shares) = machine("GenuineIntel-6-6A-6");
    let error = without_shares.add_metrics("tma_retiring", false, &mut Vec::new()).unwrap_err();
    assert!(error.to_string().contains("offers no event slots"), "{error}");
}

fn stat(counts: &str, words: &str) -> Run {
    let library = Workload::c("planted-pmu.so", include_str!("planted_pmu.c"))
        .flags(["-shared", "-fPIC"])
        .build();
    let run = perfscope!("stat").words(words).arg("true");
    run.env("LD_PRELOAD", library).env("COUNTS", counts).env("PERF_CPUID", ZEN_4)
}

#[test]
fn stat_counts_a_vendors_event_and_works_out_metrics() {
    let has_other_pmu = Pmus::this_machine().terms().iter().any(|(pmu, term, bits)| {
        (pmu.starts_with("cpu") || pmu.starts_with("armv"))
            && term == "event"
            && !bits.ends_with("32-35")
    });
    require!(program("cc"), that(!has_other_pmu, "this machine's PMU cannot take AMD's events"));
    let generic = "0:0=1000 0:1=2500 0:2=50 0:3=10 0:4=400 0:5=6 3:0=800 3:10000=40";
    let words = "-e instructions -M IPC,Cache -M branch_miss_rate";
    let output = stat(generic, &format!("--format json {words}")).success();
    for (name, value) in
        [("ipc", 2.5), ("cache_miss_rate", 20.0), ("l1d_miss_rate", 5.0), ("branch_miss_rate", 1.5)]
    {
        assert_eq!(output.row_where("metric", "name", name)["value"], value);
    }
    let lacked = output.row_where("metric", "name", "llc_miss_rate");
    assert!(lacked["value"].is_null() && lacked["status"] == "not supported", "{lacked}");
    assert_eq!(output.row_where("counter", "event", "instructions")["count"], 2500);
    assert!(stat(generic, words).success().stdout.contains("1.50 %    branch_miss_rate\n"));
    assert!(
        stat(generic, "-x, -M ipc")
            .success()
            .stdout
            .ends_with("\n,,,,,2.500,insn per cycle  ipc\n")
    );

    let zen =
        "4:129=77 4:76=1000 4:1000001a0=600 4:100001ea0=1800 4:1000060a0=300 4:7aa=3300 4:c1=2400";
    let output = stat(zen, "--format json -e ls_dispatch.ld_dispatch -M PipelineL1").success();
    assert_eq!(output.row_where("counter", "event", "ls_dispatch.ld_dispatch")["count"], 77);
    let percent = |row: &perfscope_testkit::Value| row["value"].as_f64().unwrap().round();
    assert_eq!(
        output.table("metric").iter().map(percent).collect::<Vec<_>>(),
        [10.0, 15.0, 30.0, 40.0, 5.0]
    );
}
