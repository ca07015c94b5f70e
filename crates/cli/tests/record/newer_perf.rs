//! What newer perfs put in their files, laid out by hand as perf 7.3 does; and what older ones need of ours.

use std::fs::File;

use perfscope_core::attr::{flag, read, sample, software};
use perfscope_core::perf_data::Writer;
use perfscope_core::recording::{self, Recording};
use perfscope_core::{Attr, Catalog, CatalogEvent, Event, Origin, Source};
use perfscope_testkit::{perfscope, scratch};

use crate::record::rig::Log;
use crate::record::synthetic::Synthetic;

const KERNEL: u64 = -128i64 as u64;
const USER: u64 = -512i64 as u64;
const DEFERRED: u64 = Event::USER_FRAMES_MISSING;
const FIELDS: u64 = sample::IDENTIFIER | sample::TID | sample::TIME;

/// A file in pipe mode. All its threads are of process 40.
struct Pipe(Synthetic);

fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn task(tid: u64) -> u64 {
    tid << 32 | 40
}

impl Pipe {
    fn new() -> Self {
        Self(Synthetic::new(false))
    }

    fn record(&mut self, kind: u64, misc: u64, words: &[u64]) -> &mut Self {
        self.0.record(kind, misc, &[&bytes(words)]);
        self
    }

    /// A software event.
    fn event(
        &mut self,
        id: u64,
        config: u64,
        fields: u64,
        read_format: u64,
        flags: u64,
    ) -> &mut Self {
        let flags = flags | flag::SAMPLE_ID_ALL;
        self.record(64, 0, &[64 << 32 | 1, config, 1, fields, read_format, flags, 0, 0, id])
    }

    fn sample(&mut self, tid: u64, time_ns: u64, rest: &[u64]) -> &mut Self {
        self.record(9, 1, &[&[1, task(tid), time_ns], rest].concat())
    }

    fn other(&mut self, kind: u64, tid: u64, time_ns: u64, body: &[u64]) -> &mut Self {
        self.record(kind, 0, &[body, &[task(tid), time_ns, 1]].concat())
    }

    /// With kind 7 a thread is made, and with 4 it ends.
    fn thread(&mut self, kind: u64, tid: u64, time_ns: u64) -> &mut Self {
        self.other(kind, tid, time_ns, &[40 << 32 | 40, 40 << 32 | tid, time_ns])
    }

    fn bytes(&self) -> Vec<u8> {
        [&b"PERFILE2"[..], &16u64.to_le_bytes(), &self.0.records].concat()
    }

    fn each<T>(&self, describe: impl Fn(&Event<'_>) -> T) -> Vec<T> {
        let mut all = Vec::new();
        let mut file = Recording::from_bytes(&self.bytes(), "test").unwrap();
        assert_eq!(file.for_each(|event| all.push(describe(event))).unwrap().late, 0);
        all
    }
}

#[test]
fn an_inherited_groups_counts_are_each_threads_own() {
    let periods = |flags, opened_on: u64| {
        let mut file = Pipe::new();
        for (id, config) in [(1, software::CPU_CLOCK), (2, software::PAGE_FAULTS)] {
            file.event(id, config, FIELDS | sample::READ, read::GROUP | read::ID, flags);
        }
        file.record(73, 0, &[1, opened_on, 0, 0]);
        for (time_ns, tid, clock, faults) in
            [(1, 41, 10, 1), (2, 42, 15, 1), (3, 41, 20, 4), (5, 42, 30, 4)]
        {
            file.sample(tid, time_ns, &[2, clock, 1, faults, 2]);
        }
        file.thread(4, 42, 4).each(|event| (event.index, event.period))
    };
    let per_thread = [(0, 10), (1, 1), (0, 15), (1, 1), (0, 10), (1, 3), (0, 30), (1, 4)];
    assert_eq!(periods(flag::INHERIT, 40), per_thread);
    let shared = [(0, 10), (1, 1), (0, 5), (0, 5), (1, 3), (0, 10)];
    assert_eq!([periods(0, 40), periods(flag::INHERIT, u64::MAX)], [shared; 2]);
}

#[test]
fn deferred_user_frames_join_their_samples_which_keep_their_order() {
    let mut file = Pipe::new();
    file.event(
        1,
        software::CPU_CLOCK,
        FIELDS | sample::CALLCHAIN | sample::RAW,
        0,
        flag::DEFER_CALLCHAIN,
    );
    let payload = 0xabcd << 32 | 4;
    // 41 sleeps in the kernel, 42 returns at once and is sampled again on its way, 43 never returns.
    for (tid, time_ns, cookie) in [(41, 1, 7), (42, 2, 8), (42, 4, 8), (43, 5, 9), (41, 6, 7)] {
        file.sample(tid, time_ns, &[4, KERNEL, time_ns, DEFERRED, cookie, payload]);
    }
    file.other(22, 42, 3, &[8, 1, 0x20]).other(22, 41, 8, &[7, 2, 0x10, 0x11]).other(
        2,
        41,
        7,
        &[1, 5],
    );
    let stacks = file.each(|event| {
        assert_eq!(event.payload, [0xcd, 0xab, 0, 0]);
        event.callchain.iter().skip(1).collect::<Vec<_>>()
    });
    let expected: [&[u64]; 5] = [
        &[1, USER, 0x10, 0x11],
        &[2, USER, 0x20],
        &[4, USER, 0x20],
        &[5, DEFERRED],
        &[6, USER, 0x10, 0x11],
    ];
    assert_eq!(stacks, expected);
    let log = Log::of_bytes(&file.bytes());
    assert!(log.losses.len() == 1 && log.notices.len() == 1, "{log:?}");
    let report = perfscope!("report", "-i", "-").stdin(file.bytes()).success();
    assert!(report.says("of 1 samples never came").stdout.contains("1 stacks are cut"));
}

#[test]
fn off_cpu_samples_take_their_task_time_and_stack_from_the_raw_data() {
    let mut file = Pipe::new();
    file.event(1, software::BPF_OUTPUT, FIELDS | sample::PERIOD | sample::RAW, 0, 0);
    file.0.record(78, 0, &[&bytes(&[2, 1]), b"offcpu-time\0\0\0\0\0"]);
    file.thread(7, 41, 1);
    // One that the BPF program made on waking, and one of the sums that perf adds at the end.
    for (time_ns, ids, slept_ns) in [(900, 40 << 32 | 41, 700), (u64::MAX << 32, task(41), 50)] {
        let raw = bytes(&[ids, slept_ns, 3, USER, 0x10, 0x11, 0]);
        file.0.record(9, 1, &[&bytes(&[1, 0, time_ns, 0]), &60u32.to_le_bytes(), &raw, &[0; 4]]);
    }
    let describe = |event: &Event<'_>| {
        (event.pid, event.tid, event.time_ns, event.period, event.ip, event.callchain.len())
    };
    let expected = [(40, 41, 900, 700, 0x10, 3), (40, 41, 900, 50, 0x10, 3)];
    assert_eq!(file.each(describe), expected);

    let folder = scratch();
    let copy = folder.path().join("copy.data");
    let mut source = Recording::from_bytes(&file.bytes(), "test").unwrap();
    let mut writer =
        Writer::builder().create(File::create(&copy).unwrap(), "copy", source.catalog()).unwrap();
    source.for_each(|event| writer.event(event).unwrap()).unwrap();
    writer.finish(900).unwrap();
    let mut copied = Vec::new();
    recording::open(&copy).unwrap().for_each(|event| copied.push(describe(event))).unwrap();
    assert_eq!(copied, expected);
    let report = perfscope!("report", "-i", "-", "--format", "json").stdin(file.bytes()).success();
    assert_eq!(report.row("function")["self_period"], 750);
}

#[test]
fn samples_that_a_bpf_filter_dropped_are_not_lost_with_or_without_times() {
    for (fields, trailer) in [(FIELDS, &[0, 0, 1][..]), (sample::TID, &[0])] {
        let mut file = Pipe::new();
        file.event(1, software::CPU_CLOCK, fields, 0, 0);
        file.record(13, 1 << 15, &[&[900], trailer].concat()).record(
            13,
            0,
            &[&[4], trailer].concat(),
        );
        let totals =
            Recording::from_bytes(&file.bytes(), "test").unwrap().for_each(|_| {}).unwrap();
        assert_eq!(totals.lost, 4);
    }
}

/// perf refuses an attr larger than its own, which in 5.10 has 120 bytes.
#[test]
fn an_attr_is_written_in_the_smallest_size_that_holds_it() {
    type Change = fn(&mut Attr);
    let changes: [(Change, u8); 5] = [
        (|_| {}, 64),
        (|attr| attr.config2 = 8, 72),
        (|attr| attr.clockid = 1, 96),
        (|attr| attr.sample_max_stack = 9, 112),
        (|attr| attr.config3 = 1, 136),
    ];
    let folder = scratch();
    let path = folder.path().join("perf.data");
    for ((change, size), is_pipe) in
        changes.into_iter().flat_map(|case| [(case, false), (case, true)])
    {
        let mut attr = Attr::new(1, 0);
        change(&mut attr);
        let catalog = Catalog::new(vec![CatalogEvent::new("clock", attr)], Origin::default());
        let options = Writer::builder().pipe_mode(is_pipe);
        options.create(File::create(&path).unwrap(), "test", &catalog).unwrap().finish(1).unwrap();
        // In a pipe, perf 5.10 takes the ids from behind 120 bytes.
        let (size_at, size) = if is_pipe { (28, size.max(120)) } else { (116, size) };
        assert_eq!(std::fs::read(&path).unwrap()[size_at], size);
        let read = recording::open(&path).unwrap().catalog().events[0].clone();
        let kept = |attr: Attr| (attr.config2, attr.clockid, attr.sample_max_stack, attr.config3);
        assert_eq!((kept(read.attr), read.ids), (kept(attr), vec![1]));
    }
}
