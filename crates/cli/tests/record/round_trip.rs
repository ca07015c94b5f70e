//! What is written is what is read.

use std::fs::File;
use std::path::Path;

use perfscope_core::attr::sample;
use perfscope_core::perf_data::{Writer, WriterBuilder};
use perfscope_core::recording::{self, Recording};
use perfscope_core::{
    Catalog, Event, Loss, Mapping, Privilege, Scope, Script, SideBand, Sink, Snapshot, Source,
    Words,
};
use perfscope_testkit::{require, scratch};

use crate::record::rig::{Log, assert_same_text, ours, perf};

/// Synthetic: what `write` gave for seed 1 and 40 steps, compressed, in version 1 of the format.
pub(crate) const FIXTURE: &[u8] = include_bytes!("../stored/0.1/every-record.zstd.data");

struct Random(u64);

impl Random {
    fn below(&mut self, limit: u64) -> u64 {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) % limit
    }
}

pub(crate) fn catalog() -> Catalog {
    let mut script = Script::default();
    script.define("app:begin", &["id"]).unwrap();
    script.define("app:end", &["id"]).unwrap();
    let mut catalog = script.catalog().clone();
    let (events, origin) = (&mut catalog.events, &mut catalog.origin);
    (events[0].filter, events[0].scope) = (Some("id > 3".into()), Scope::Target);
    events[1].cpus = "1-2".parse().ok();
    events[1].attr.sample_type |= sample::CALLCHAIN;
    (origin.arch, origin.kernel_release) = ("x86_64".into(), "6.1.0".into());
    (origin.hostname, origin.online_cpus) = ("mars".into(), "0-2,7".parse().unwrap());
    (origin.target_tids, origin.target_cpus) = (Some(vec![40, 41]), "0-2".parse().ok());
    (origin.reader_pid, origin.wall_clock_offset_ns) = (Some(9), Some(-5));
    catalog
}

/// Writes a random stream, and gives what a reader should make of it.
fn write(options: WriterBuilder, path: &Path, seed: u64, steps: u64) -> Log {
    let mut writer = options.create(File::create(path).unwrap(), "test", &catalog()).unwrap();
    let (mut random, mut log, mut time_ns) = (Random(seed), Log::default(), 1000);
    writer.started(time_ns).unwrap();
    log.start_ns = Some(time_ns);
    for _ in 0..steps {
        time_ns += random.below(3000);
        let (pid, cpu, flag) =
            (40 + random.below(3) as u32, random.below(3) as u32, random.below(2) == 0);
        let text = &b"/a/name\xff of any length"[..1 + random.below(21) as usize];
        let mut map = Mapping::default();
        (map.pid, map.tid, map.start, map.len, map.path, map.executable) =
            (pid, pid, time_ns << 12, 4096, text, flag);
        (map.inode, map.build_id) =
            if cpu == 0 { (Some((8, 1, 99)), None) } else { (None, text.get(..8)) };
        let record = match random.below(20) {
            0 => SideBand::Name {
                pid,
                tid: pid,
                name: if flag { b"worker" } else { b"8 bytes!" },
                exec: flag,
            },
            1 => SideBand::Map(map),
            2 => SideBand::Fork { pid: pid + 10, tid: pid + 10, parent_pid: pid, parent_tid: pid },
            3 => SideBand::Exit { pid: pid + 10, tid: pid + 10 },
            4 => SideBand::Switch {
                pid,
                tid: pid,
                cpu,
                out: flag,
                preempted: cpu == 1,
                other_tid: (cpu > 0).then_some(7),
            },
            5 => SideBand::KernelSymbol { address: !0 << 20, len: 64, name: text, removed: flag },
            6 => SideBand::Throttle { started: flag },
            7 => SideBand::Membership { tid: pid, member: flag },
            8 => {
                let mut loss = Loss::new(time_ns, time_ns + random.below(99), cpu, random.below(3));
                loss.side_band = flag;
                log.lost(&loss);
                writer.lost(&loss).unwrap();
                continue;
            }
            9 => {
                let values = [random.below(99), time_ns];
                let snapshot = Snapshot::new(1, time_ns, &values[..cpu as usize], &values);
                log.snapshot(&snapshot);
                writer.snapshot(&snapshot).and_then(|()| writer.flush(time_ns)).unwrap();
                continue;
            }
            _ => {
                let index = usize::from(flag);
                let mut payload = vec![0; 20 + 8 * random.below(200) as usize];
                payload[8..].fill_with(|| random.below(256) as u8);
                payload[..2].copy_from_slice(&(index as u16 + 1).to_ne_bytes());
                let callchain = [-512i64 as u64, time_ns, 77].map(u64::to_ne_bytes);
                let mut event = Event::new(index, time_ns, cpu, pid, pid, &payload);
                (event.ip, event.privilege, event.period) =
                    (time_ns, Privilege::User, 1 + random.below(9));
                event.callchain = Words::new(if flag { callchain.as_flattened() } else { &[] });
                let _ = log.event(&event);
                writer.event(&event).unwrap();
                continue;
            }
        };
        log.side_band(time_ns, &record);
        writer.side_band(time_ns, &record).unwrap();
    }
    log.end_ns = Some(time_ns + 5);
    assert_eq!(writer.finish(time_ns + 5).unwrap(), path.metadata().unwrap().len());
    log
}

#[track_caller]
fn assert_reads_as(mut recording: Recording, expected: &Log) {
    let (mut read, written) = (recording.catalog().clone(), catalog());
    read.origin.build_ids.clear();
    assert_eq!(read.origin, written.origin);
    let facts = |catalog: Catalog| -> Vec<_> {
        let events = catalog.events.into_iter();
        events
            .map(|event| (event.name, event.format, event.filter, event.cpus, event.scope))
            .collect()
    };
    assert_eq!(facts(read), facts(written));
    let log = Log::of(&mut recording);
    assert_eq!(log.lines.iter().zip(&expected.lines).find(|(read, written)| read != written), None);
    assert_eq!(
        (log.lines.len(), log.start_ns, log.end_ns),
        (expected.lines.len(), expected.start_ns, expected.end_ns)
    );
}

fn options(seed: u64) -> WriterBuilder {
    Writer::builder().compress((seed & 1 == 1).then_some(1)).pipe_mode(seed & 2 == 2)
}

#[test]
fn any_stream_is_read_back_as_it_was_written() {
    let folder = scratch();
    let path = folder.path().join("perf.data");
    for seed in 0..64 {
        // The long ones pass several blocks.
        let expected = write(options(seed), &path, seed, if seed < 60 { seed } else { 2000 });
        assert_reads_as(recording::open(&path).unwrap(), &expected);
    }
}

#[test]
fn perf_reads_events_that_never_were_perf_records() {
    require!(program("perf"));
    let folder = scratch();
    for seed in 0..4 {
        let expected = write(options(seed), &folder.path().join("perf.data"), seed, 2000);
        let words = "script -i perf.data --ns -F pid,cpu,time,period,event,trace";
        let text = ours(folder.path(), words).success();
        assert_same_text(&text, &perf(folder.path(), words).success());
        assert_eq!(text.stdout.lines().count(), expected.times.len());
    }
}

#[test]
fn a_recording_of_the_first_version_still_opens() {
    let folder = scratch();
    let expected = write(options(1), &folder.path().join("perf.data"), 1, 40);

    assert_reads_as(Recording::from_bytes(FIXTURE, "the fixture").unwrap(), &expected);
}

#[test]
fn a_recording_of_a_later_version_is_refused() {
    let mut bytes = FIXTURE.to_vec();
    let note = bytes.windows(8).position(|window| window == b"perfscop").unwrap();
    bytes[note + 8] = 2;
    let error = Recording::from_bytes(&bytes, "the fixture").unwrap_err();
    assert!(error.to_string().contains("upgrade perfscope"), "{error}");
}
