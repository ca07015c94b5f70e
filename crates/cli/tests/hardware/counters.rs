//! What is asked of PMUs that no test machine has, against the vendors' encodings, and what is made of their answers.

use std::fs;

use perfscope_analyzers::hardware::{MemoryAccess, Processor, SplitLock};
use perfscope_analyzers::system::CountTable;
use perfscope_analyzers::{Analyzer, Collected, Run};
use perfscope_core::attr::{flag, pmu, sample, software};
use perfscope_core::counters::Pmus;
use perfscope_core::{
    Attr, Catalog, CatalogEvent, Decoder, EventKind, EventRequest, LiveSource, Origin, Progress,
    Rate, Record, Result, Sink, Snapshot, Source, Target,
};
use perfscope_testkit::{TempDir, perfscope, require, scratch};

use crate::hardware::{json, number};

const SKYLAKE: Processor = Processor::Intel { family: 6, model: 0x55 };

/// Sysfs as Intel's core driver and AMD's uncore driver fill it.
fn pmus() -> (TempDir, Pmus) {
    let root = scratch();
    for (path, text) in [
        ("cpu/type", "4"),
        ("cpu/format/event", "config:0-7"),
        ("cpu/format/umask", "config:8-15"),
        ("cpu/format/ldlat", "config1:0-15"),
        ("cpu/events/mem-loads", "event=0xcd,umask=0x1,ldlat=3"),
        ("cpu/events/mem-stores", "event=0xd0,umask=0x82"),
        ("amd_l3/type", "11"),
        ("amd_l3/cpumask", "0,8"),
        ("amd_l3/format/event", "config:0-7"),
        ("amd_l3/format/umask", "config:8-15"),
    ] {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let pmus = Pmus::at(root.path());
    (root, pmus)
}

fn requests(analyzer: &dyn Analyzer) -> Vec<EventRequest> {
    analyzer.needs(&Target::machine()).requests
}

fn attr(request: &EventRequest) -> Attr {
    let EventKind::Pmu(attr) = &request.kind else { panic!("{request:?}") };
    **attr
}

#[track_caller]
fn asks(analyzer: Result<impl Analyzer>, pmu: u32, configs: &[u64]) {
    let asked = requests(&analyzer.unwrap());
    assert!(asked.iter().all(|request| attr(request).pmu == pmu), "{asked:?}");
    assert_eq!(asked.iter().map(|request| attr(request).config).collect::<Vec<_>>(), configs);
}

#[test]
fn each_processor_is_asked_for_its_own_events() {
    let (root, pmus) = pmus();
    let amd = |family, model| Processor::Amd { family, model };
    asks(CountTable::hwstat(&pmus), pmu::HARDWARE, &[0, 1]);
    asks(CountTable::tlbstat(&pmus, SKYLAKE), pmu::HW_CACHE, &[0x3, 0x10003, 0x103, 0x10103]);
    asks(CountTable::llcstat(&pmus, SKYLAKE), pmu::HARDWARE, &[2, 3]);
    asks(CountTable::llcstat(&pmus, Processor::Other), pmu::HW_CACHE, &[0x2, 0x10002]);
    asks(CountTable::llcstat(&pmus, amd(0x17, 0x31)), 11, &[0xff04, 0x104, 0x90, 0x3f9a]);
    asks(CountTable::llcstat(&pmus, amd(0x19, 0x01)), 11, &[0xff04, 0x104, 0x90, 0xff9a]);
    let from_zen_4 = [0xff04, 0x104, 0x0303_c000_0000_3fac, 0x0303_c000_0000_3fad];
    asks(CountTable::llcstat(&pmus, amd(0x19, 0x11)), 11, &from_zen_4);
    asks(CountTable::llcstat(&pmus, amd(0x1a, 0x02)), 11, &from_zen_4);
    let sapphire_rapids = Processor::Intel { family: 6, model: 0x8f };
    for (processor, config) in [(SKYLAKE, 0x10f4), (sapphire_rapids, 0x102c), (amd(0x19, 1), 0x125)]
    {
        asks(SplitLock::new(Some(processor), 1, false), pmu::RAW, &[config]);
    }
    let nova_lake = Processor::Intel { family: 18, model: 1 };
    asks(SplitLock::new(Some(nova_lake), 1, false), pmu::RAW, &[0x102c]);
    // Core 2, Bonnell, Knights Landing, Sierra Forest, Grand Ridge, Alder Lake-N, Clearwater Forest, and none yet.
    let lacking = [0x17, 0x1c, 0x57, 0xaf, 0xb6, 0xbe, 0xdd, 0xfe];
    let lacking = lacking.map(|model| Processor::Intel { family: 6, model });
    let diamond_rapids = Processor::Intel { family: 19, model: 1 };
    for processor in lacking.into_iter().chain([diamond_rapids, amd(0x30, 0), Processor::Other]) {
        let error = SplitLock::new(Some(processor), 1, false).unwrap_err();
        assert!(error.to_string().starts_with("no PMU event for split locks"), "{processor:?}");
    }
    asks(MemoryAccess::stores(&pmus, 1), 4, &[0x82d0]);

    let loads = &requests(&MemoryAccess::loads(&pmus, 50, 1009).unwrap())[0];
    let (asked, taken) = (attr(loads), sample::ADDR | sample::WEIGHT | sample::DATA_SRC);
    assert_eq!((asked.config, asked.config1, loads.rate), (0x1cd, 50, Rate::Period(1009)));
    assert_eq!((asked.flags & flag::PRECISE_IP, asked.sample_type), (2 << 15, taken));
    fs::write(root.path().join("cpu/events/mem-loads-aux"), "event=0x03,umask=0x82").unwrap();
    asks(MemoryAccess::loads(&pmus, 50, 1009), 4, &[0x8203, 0x1cd]);
    assert_eq!(
        requests(&MemoryAccess::loads(&pmus, 50, 1009).unwrap())[1],
        loads.clone().grouped()
    );
    let cpuinfo = "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 85\nmodel name\t: Xeon\n";
    assert_eq!(Processor::from_cpuinfo(cpuinfo), SKYLAKE);
}

#[test]
fn an_event_that_is_sampled_in_anothers_group_gives_all_its_samples() {
    require!(root());
    let faults = |name| EventRequest::pmu(name, Attr::new(pmu::SOFTWARE, software::PAGE_FAULTS));
    let requests = [faults("leader"), faults("member").grouped()];
    let mut source = LiveSource::builder(Target::command(["true"])).open(&requests).unwrap();
    let mut samples = [0; 2];
    source.for_each(|event| samples[event.index] += 1).unwrap();
    assert!(samples[0] > 10 && samples[0] == samples[1], "{samples:?}");
}

/// A source that does its one thing and ends.
struct Played<F>(Catalog, F);

impl<F: FnMut(&Decoder, &mut dyn Sink)> Source for Played<F> {
    fn catalog(&self) -> &Catalog {
        &self.0
    }

    fn advance(&mut self, sink: &mut dyn Sink, _wanted_ns: u64) -> Result<Progress> {
        self.1(&Decoder::new(&self.0)?, sink);
        Ok(Progress::Ended(1))
    }

    fn stop(&mut self) {}
}

/// The reports, when the analyzer's own events are what `play` makes them.
fn reports(mut analyzer: impl Analyzer, play: impl FnMut(&Decoder, &mut dyn Sink)) -> Collected {
    let event = |(request, id): (&EventRequest, u64)| {
        let mut event = CatalogEvent::new(request.name(), attr(request));
        event.attr.sample_type |= sample::IDENTIFIER;
        if let Rate::Period(period @ 2..) = request.rate {
            event.attr.sample_period = period;
        }
        event.ids.push(id);
        event
    };
    let events = requests(&analyzer).iter().zip(0..).map(event).collect();
    let (mut source, mut output) =
        (Played(Catalog::new(events, Origin::default()), play), Collected::default());
    Run::new(Target::machine()).source(&mut source, &mut analyzer, &mut output).unwrap();
    output
}

fn rows(
    analyzer: impl Analyzer,
    table: &str,
    columns: &str,
    play: impl FnMut(&Decoder, &mut dyn Sink),
) -> Vec<String> {
    let output = reports(analyzer, play);
    let table = output.table(table).unwrap();
    let show = |row, column| {
        let cell = table.get(row, column).unwrap();
        cell.as_str()
            .map(String::from)
            .or(cell.as_f64().map(|n| n.to_string()))
            .unwrap_or("-".into())
    };
    let line =
        |row| columns.split(' ').map(|column| show(row, column)).collect::<Vec<_>>().join(",");
    (0..table.rows().len()).map(line).collect()
}

fn deliver(words: &[u64], decoder: &Decoder, sink: &mut dyn Sink) {
    let header =
        [&9u32.to_ne_bytes()[..], &2u16.to_ne_bytes(), &(8 + 8 * words.len() as u16).to_ne_bytes()];
    let record: Vec<u8> = header
        .concat()
        .into_iter()
        .chain(words.iter().flat_map(|word| word.to_ne_bytes()))
        .collect();
    let Ok(Record::Event(event)) = decoder.decode(&record) else { panic!("{words:?}") };
    let _ = sink.event(&event);
}

#[test]
fn counts_are_scaled_by_their_running_time_and_the_missing_are_null() {
    let table = CountTable::tlbstat(&pmus().1, SKYLAKE).unwrap();
    let shown = rows(
        table,
        "tlbstat",
        "cpu loads load_hit_share stores store_hit_share running_share",
        |_, sink| {
            for (index, cpu, count, running_ns) in
                [(0, 0, 400, 50), (1, 0, 100, 50), (0, 1, 800, 100), (1, 1, 0, 100)]
            {
                sink.snapshot(&Snapshot::new(
                    index,
                    0,
                    &[cpu, u64::MAX],
                    &[100, count, 100, running_ns],
                ));
            }
            sink.snapshot(&Snapshot::new(2, 0, &[u64::MAX; 2], &[100]));
        },
    );
    assert_eq!(shown, ["0,800,0.75,-,-,0.5", "1,800,1,-,-,1", "all,1600,0.875,-,-,0.75"]);
}

#[test]
fn zen_gives_a_miss_in_whole_nanoseconds_and_owns_up_to_what_its_tlb_counts() {
    let ((_root, pmus), zen_4) = (pmus(), Processor::Amd { family: 0x19, model: 0x11 });
    let count = |_: &Decoder, sink: &mut dyn Sink| {
        for (index, count) in [400, 100, 290, 30].into_iter().enumerate() {
            sink.snapshot(&Snapshot::new(index, 0, &[u64::MAX; 2], &[100, count, 100, 100]));
        }
    };
    let cache = CountTable::llcstat(&pmus, zen_4).unwrap();
    assert_eq!(rows(cache, "llcstat", "hit_share miss_ns", count), ["0.75,97"]);
    for (processor, notes) in [(zen_4, 1), (SKYLAKE, 0)] {
        let output = reports(CountTable::tlbstat(&pmus, processor).unwrap(), count);
        assert_eq!(output.table("tlbstat").unwrap().notes().len(), notes);
    }
}

#[test]
fn loads_are_summed_by_the_level_in_their_data_source() {
    // `PERF_MEM_S(LVL, ...)`, `SNOOP`, `TLB`, `LVLNUM` and `REMOTE` of linux/perf_event.h.
    let l1 = 0x0a << 5 | 0x02 << 19 | 0x0a << 26;
    let remote = 0x02 << 5 | 0x10 << 19 | 0x24 << 26 | 0x0b << 33 | 1 << 37;
    let loads = MemoryAccess::loads(&pmus().1, 3, 100).unwrap();
    let shown =
        rows(loads, "access", "level snoop tlb samples min_cycles max_cycles", |decoder, sink| {
            for (cycles, source) in
                [(5, l1), (9, l1), (7, l1), (400, remote), (60, remote), (33, 1)]
            {
                deliver(&[0, 0x1000, cycles, source], decoder, sink);
            }
        });
    assert_eq!(
        shown,
        [
            "L1 hit,none,hit,3,5,9",
            "remote cache hit,hit modified,miss,2,60,400",
            "unknown,,,1,33,33"
        ]
    );
}

#[test]
fn each_sample_stands_for_its_period_of_split_locks() {
    let locks = SplitLock::new(Some(SKYLAKE), 50, false).unwrap();
    let shown = rows(locks, "split_lock_site", "locks", |decoder, sink| {
        (0..3).for_each(|_| deliver(&[0], decoder, sink))
    });
    assert_eq!(shown, ["150"]);
}

#[test]
fn without_a_pmu_each_command_says_so_and_with_one_hwstat_counts() {
    require!(root());
    let cycles = json("stat -e cycles").words("-- true").success().row("counter");
    if !cycles["count"].is_null() {
        let output = json("hwstat").words("-- true").success();
        return assert!(number(&output.row("hwstat"), "instructions") > 10_000);
    }
    for command in ["hwstat", "llcstat", "tlbstat", "ldlat-loads", "ldlat-stores", "split-lock"] {
        let output = perfscope!(command, "--", "echo", "ran").exits(1).says("PMU");
        assert_eq!(output.stdout, "");
    }
}
