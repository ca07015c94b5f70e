//! Random filters, run by the kernel and in user space on the same events.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use perfscope_testkit::{require, scratch};
use perfscope_tracefs::ftrace::{Destination, EventChoice, FileVersion, Settings, extract};
use perfscope_tracefs::recording::{Entry, Reader};
use perfscope_tracefs::{Environment, Expression, Input, Probe, ProbeKind, TemporaryProbes};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// Each is a field that reads the event's number as the type that it is named for.
const TYPES: [&str; 8] = ["s8", "u8", "s16", "u16", "s32", "u32", "s64", "u64"];
/// A number, and a text that is the task's name too.
const EVENTS: [(i64, &str); 12] = [
    (0, "a"),
    (1, "ab"),
    (-1, "ba"),
    (127, "aab"),
    (128, "1a"),
    (-129, "a*"),
    (0x8000, "!a"),
    (0xffff, "a b"),
    (0x8000_0000, "[a"),
    (0x1_0000_0001, "a\\"),
    (i64::MAX, "bbbbbbbbbbbbbba"),
    (i64::MIN, ""),
];
/// An event's `size` is this and its place in `EVENTS`.
const LEAST_SIZE: usize = 5000;

fn filters() -> impl Strategy<Value = String> {
    let near =
        (select(&EVENTS[..]), -1..=1i64).prop_map(|((number, _), by)| number.wrapping_add(by));
    let constant = (near, 0..3).prop_map(|(number, style)| match style {
        0 => format!("{number:#x}"),
        1 if number > 0 => format!("0{number:o}"),
        _ => number.to_string(),
    });
    let comparison = select(&["==", "!=", "<", "<=", ">", ">=", "&"][..]);
    let number = (select(&TYPES[..]), comparison, constant)
        .prop_map(|(field, comparison, constant)| format!("{field} {comparison} {constant}"));
    let pieces = [
        "a", "a", "b", "1", "*", "*", "*", "?", "!", " ", "[", "[ab]", "[!a]", "[0-a]", "\\*", "\\",
    ];
    let pattern = vec(select(pieces.to_vec()), 0..4).prop_map(|pieces| pieces.concat());
    let text = (select(&["text", "comm"][..]), select(&["~", "~", "~", "==", "!="][..]), pattern)
        .prop_map(|(field, comparison, pattern)| format!("{field} {comparison} '{pattern}'"));
    prop_oneof![number, text].prop_recursive(3, 6, 2, |inner| {
        prop_oneof![
            3 => (inner.clone(), select(&["&&", "||"][..]), inner.clone())
                .prop_map(|(left, join, right)| format!("{left} {join} {right}")),
            2 => (select(&["", "!"][..]), inner.clone()).prop_map(|(not, inner)| format!("{not}({inner})")),
            1 => inner.prop_map(|inner| format!("!{inner}")),
        ]
    })
}

struct Task(&'static str);

impl Environment for Task {
    fn task_name(&mut self, _: i32) -> Option<&[u8]> {
        Some(self.0.as_bytes())
    }
}

fn fire(mut sink: &File) {
    for (place, (number, text)) in EVENTS.into_iter().enumerate() {
        rustix::thread::set_name(&CString::new(text).expect("no NUL")).expect("a thread may");
        let mut bytes = [&number.to_le_bytes(), text.as_bytes()].concat();
        bytes.resize(LEAST_SIZE + place, 0);
        sink.write_all(&bytes).expect("written");
    }
}

fn places_in(trace: &str) -> BTreeSet<usize> {
    let size = |rest: &str| rest.split(' ').next()?.parse::<usize>().ok();
    trace.split(" size=").filter_map(|rest| size(rest)?.checked_sub(LEAST_SIZE)).collect()
}

#[test]
fn guest_random_filters_keep_what_the_kernel_keeps() {
    require!(kernel("6.12"));
    let ((_turn, tracefs), folder) = (crate::ftrace::ftrace(), scratch());
    let probe = Probe::new(ProbeKind::Kernel, "write", "vfs_write");
    let probe = probe.argument("size=$arg3:u32").argument("text=+8($arg2):ustring");
    let probe = TYPES
        .map(|name| format!("{name}=+u0($arg2):{name}"))
        .into_iter()
        .fold(probe, Probe::argument);
    let mut probes = TemporaryProbes::new(&tracefs).unwrap();
    let format = probes.add(probe).unwrap();
    let (instance, file) =
        (tracefs.create_instance("random").unwrap(), folder.path().join("all.dat"));
    let us = rustix::thread::gettid().as_raw_nonzero().get() as u32;
    let planted = EventChoice::new(format.to_string()).filter(format!("size >= {LEAST_SIZE}"));
    instance.apply(&Settings::new().event(planted).thread(us)).unwrap();
    let sink = File::create("/dev/null").unwrap();
    fire(&sink);
    extract(std::slice::from_ref(&instance), Destination::file(&file, FileVersion::V6)).unwrap();
    let (mut reader, mut payloads) = (Reader::open(&file).unwrap(), Vec::new());
    while let Some(Entry::Event(event)) = reader.next_entry().unwrap() {
        payloads.push(event.payload.to_vec());
    }
    assert_eq!(payloads.len(), EVENTS.len());
    // Saving them made long writes too.
    instance.clear().unwrap();

    let pipe = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(instance.path().join("trace_pipe"))
        .unwrap();
    let control = instance.path().join("events").join(probes.group()).join("write/filter");
    let traced_with = |filter: &str| {
        // This write is an event too, whose text runs on into whatever follows it in memory.
        std::fs::write(&control, format!("size>={LEAST_SIZE}&&({filter})"))?;
        fire(&sink);
        let mut text = Vec::new();
        // It ends by finding the pipe empty.
        let _ = (&pipe).read_to_end(&mut text);
        std::io::Result::Ok(String::from_utf8_lossy(&text).into_owned())
    };

    let seed = if let RngSeed::Fixed(seed) = Config::default().rng_seed { seed } else { 1 };
    println!("PROPTEST_RNG_SEED={seed}");
    let cases = std::env::var("PROPTEST_CASES").map_or(64, |_| Config::default().cases);
    let rng_seed = RngSeed::Fixed(seed);
    let config = Config { cases, rng_seed, failure_persistence: None, ..Config::default() };
    let telling = Cell::new(0);
    let outcome = TestRunner::new(config).run(&filters(), |source| {
        let filter = Expression::filter(&source, &format).ok();
        let Some((filter, spelling)) =
            filter.as_ref().and_then(|filter| Some((filter, filter.kernel_filter()?)))
        else {
            return Err(TestCaseError::reject("it runs only in user space"));
        };
        let mut ours = BTreeSet::new();
        for (place, payload) in payloads.iter().enumerate() {
            let value = filter.eval(&Input::new(payload), &mut Task(EVENTS[place].1))?;
            ours.extend((value != 0).then_some(place));
        }
        telling.set(telling.get() + u32::from((1..EVENTS.len()).contains(&ours.len())));
        let trace = traced_with(spelling)?;
        prop_assert_eq!(ours, places_in(&trace), "as {}:\n{}", spelling, trace);
        Ok(())
    });
    drop(pipe);
    instance.remove().unwrap();
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    assert!(telling.get() > cases / 3, "only {} filters told events apart", telling.get());
}
