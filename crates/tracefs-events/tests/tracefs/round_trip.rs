//! Random recordings, written as trace.dat and read again. They reach the writer as a sender's frames.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;

use perfscope_testkit::scratch;
use perfscope_tracefs::ftrace::{FileVersion, receive};
use perfscope_tracefs::recording::{Entry, Reader};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::machine::{MACHINES, Machine};

const CLOCKS: [&str; 3] = ["local", "mono", "counter"];
const NAMES: [&str; 3] = ["", "first", "the second"];

#[derive(Clone, Copy, Debug)]
enum Item {
    Event { delay: u64, words: usize },
    Discarded { delay: u64 },
    Stamp { delay: u64 },
}

/// The events lost before it, and what it holds.
type Page = (Option<u64>, Vec<Item>);
/// By buffer and CPU: each entry's time, with its payload or the count of a gap.
type Lanes = BTreeMap<(usize, u32), Vec<(u64, Result<Vec<u8>, Option<u64>>)>>;

fn pages() -> impl Strategy<Value = Vec<Page>> {
    let delay = || prop_oneof![0..3u64, 0..1u64 << 28, 0..1u64 << 45];
    // A length of up to 28 words is in an event's header, and a longer one follows it.
    let words = prop_oneof![2..100usize, 27..31usize];
    let item = prop_oneof![
        6 => (delay(), words).prop_map(|(delay, words)| Item::Event { delay, words }),
        1 => (1..1u64 << 27).prop_map(|delay| Item::Discarded { delay }),
        1 => delay().prop_map(|delay| Item::Stamp { delay }),
    ];
    let page = (proptest::option::weighted(0.1, 1..1u64 << 32), vec(item, 0..8));
    // 32 pages are compressed together.
    prop_oneof![7 => vec(page.clone(), 1..4), 1 => vec(page, 31..35)]
}

fn frame(kind: u32, argument: u32, bytes: &[u8]) -> Vec<u8> {
    [[kind, argument, bytes.len() as u32].map(u32::to_le_bytes).as_flattened(), bytes].concat()
}

/// The frames of a recording, and what it should read as.
fn lay_out(machine: &Machine, buffers: &[BTreeMap<u32, Vec<Page>>]) -> (Vec<u8>, Lanes) {
    let (mut frames, mut lanes, mut serial) = (Vec::new(), Lanes::new(), 0);
    let wide = |kind, value: u64| {
        [machine.header(kind, value % (1 << 27)), machine.int(value >> 27, 4)].concat()
    };
    for (buffer, cpus) in buffers.iter().enumerate() {
        frames.extend(frame(1, 4096, format!("{} {}", NAMES[buffer], CLOCKS[buffer]).as_bytes()));
        for (&cpu, pages) in cpus {
            let (lane, mut time) = (lanes.entry((buffer, cpu)).or_default(), 1000);
            for (missed, items) in pages {
                let start = time;
                lane.extend(missed.map(|count| (time, Err(Some(count)))));
                let encode = |item: &Item| match *item {
                    Item::Event { delay, words } => {
                        (time, serial) = (time + delay, serial + 1);
                        let mut payload = [machine.int(7, 2), machine.int(serial, 6)].concat();
                        payload.resize(4 * words, serial as u8);
                        lane.push((time, Ok(payload.clone())));
                        match delay >> 27 {
                            0 => machine.event(delay, payload),
                            _ => [wide(30, delay), machine.event(0, payload)].concat(),
                        }
                    }
                    Item::Discarded { delay } => {
                        time += delay;
                        [machine.header(29, delay), machine.int(8, 4), vec![7; 4]].concat()
                    }
                    Item::Stamp { delay } => {
                        time += delay;
                        wide(31, time)
                    }
                };
                let items: Vec<_> = items.iter().map(encode).collect();
                frames.extend(frame(2, cpu, &machine.page(start, *missed, &items)));
            }
        }
    }
    (0..).zip(machine.sections()).for_each(|(place, body)| frames.extend(frame(3, place, &body)));
    frames.extend(frame(4, 2, b"CPU: 0\noverrun: 5\ndropped events: 2\n\0"));
    frames.extend(frame(5, 6, &[machine.big_endian.into(), machine.long as u8]));
    lanes.retain(|_, entries| !entries.is_empty());
    (frames, lanes)
}

fn write(frames: &[u8], version: FileVersion, path: &Path) {
    let (sender, listener) = UnixStream::pair().expect("a connection");
    std::thread::scope(|scope| {
        scope.spawn(|| (&sender).write_all(frames).expect("sent"));
        receive(&listener, path, version, u64::MAX).expect("saved");
    });
}

fn read(mut reader: Reader) -> perfscope_tracefs::Result<Lanes> {
    let (mut lanes, mut latest) = (Lanes::new(), 0);
    while let Some(entry) = reader.next_entry()? {
        let (lane, time, what) = match entry {
            Entry::Event(event) => {
                ((event.buffer, event.cpu), event.time_ns, Ok(event.payload.to_vec()))
            }
            Entry::Missed(gap) => ((gap.buffer, gap.cpu), gap.time_ns, Err(gap.count)),
            _ => continue,
        };
        assert!(std::mem::replace(&mut latest, time) <= time, "out of order");
        lanes.entry(lane).or_default().push((time, what));
    }
    Ok(lanes)
}

#[test]
fn what_is_written_is_read_back_in_order_and_a_cut_file_never_passes_for_whole() {
    let seed = if let RngSeed::Fixed(seed) = Config::default().rng_seed { seed } else { 1 };
    println!("PROPTEST_RNG_SEED={seed}");
    let rng_seed = RngSeed::Fixed(seed);
    let config = Config { cases: 96, rng_seed, failure_persistence: None, ..Config::default() };
    let versions = select(vec![FileVersion::V6, FileVersion::V7, FileVersion::V7Zstd]);
    let buffers = vec(btree_map(0..6u32, pages(), 0..4), 1..4);
    let (cases, folder) = ((0..MACHINES.len(), versions, buffers, any::<Index>()), scratch());
    let path = folder.path().join("trace.dat");
    let outcome = TestRunner::new(config).run(&cases, |(machine, version, buffers, cut)| {
        let (frames, expected) = lay_out(&MACHINES[machine], &buffers);
        write(&frames, version, &path);
        let reader = Reader::open(&path)?;
        let metadata = reader.metadata().clone();
        let named = metadata.buffers().iter().map(|buffer| (&*buffer.name, &*buffer.clock));
        prop_assert!(named.eq(NAMES.into_iter().zip(CLOCKS).take(buffers.len())));
        prop_assert_eq!((metadata.cpus(), metadata.lost()), (6, Some(7)));
        prop_assert_eq!(metadata.task_name(42), Some(&b"waker"[..]));
        prop_assert_eq!(&read(reader)?, &expected);

        let mut bytes = std::fs::read(&path)?;
        bytes.truncate(cut.index(bytes.len()));
        if let Ok(lanes) = Reader::from_bytes(bytes).and_then(read) {
            prop_assert_eq!(lanes, expected);
        }
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}
