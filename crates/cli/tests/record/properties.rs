//! What holds for any stream: the order of the merge, and reading what was written.

use std::fs::File;

use perfscope_core::perf_data::Writer;
use perfscope_core::recording::Recording;
use perfscope_core::{Event, Loss, Privilege, Sink, Words};
use perfscope_testkit::scratch;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::record::rig::Log;
use crate::record::round_trip::catalog;
use crate::record::synthetic::Synthetic;

/// `PERFSCOPE_SEED` picks other cases.
#[allow(clippy::print_stdout, reason = "a failure has to name its seed")]
fn check<S: Strategy>(strategy: S, test: impl Fn(S::Value) -> Result<(), TestCaseError>) {
    let seed = std::env::var("PERFSCOPE_SEED").map_or(1, |text| text.parse().unwrap());
    println!("PERFSCOPE_SEED={seed}");
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..ProptestConfig::with_cases(100)
    };
    TestRunner::new(config).run(&strategy, test).unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn rings_that_perf_read_in_rounds_merge_into_time_order() {
    // Each sample has a ring, a distance from the one before, and may come too late for its round.
    let samples = vec((any::<Index>(), 0..3u64, any::<bool>()), 0..400);
    let shape = (1..=256usize, 1..100usize, any::<[bool; 2]>());
    check((samples, shape), |(samples, (cpus, in_a_round, [is_big_endian, is_pipe]))| {
        let (mut time_ns, mut last_rounds, mut planted) = (1, vec![0; cpus], Vec::new());
        for (number, (cpu, step_ns, is_late)) in samples.into_iter().enumerate() {
            let cpu = cpu.index(cpus);
            time_ns += step_ns;
            last_rounds[cpu] = last_rounds[cpu].max(number / in_a_round + usize::from(is_late));
            planted.push((last_rounds[cpu], cpu as u32, time_ns, number as u32));
        }
        planted.sort_unstable();
        let mut file = Synthetic::new(is_big_endian);
        for round in planted.chunk_by(|one, next| one.0 == next.0) {
            for &(_, cpu, time_ns, number) in round {
                file.sample(time_ns, cpu.into(), &number.to_le_bytes());
            }
            file.round();
        }
        let bytes = if is_pipe || planted.is_empty() { file.pipe() } else { file.file(8) };
        let mut merged = Vec::new();
        Recording::from_bytes(&bytes, "test")?.for_each(|event| {
            let number = u32::from_le_bytes(event.payload.try_into().unwrap());
            merged.push((event.cpu, event.time_ns, number));
        })?;
        prop_assert!(merged.is_sorted_by_key(|sample| sample.1));
        // Each ring's samples are all there, and ties among them keep their order.
        let mut expected: Vec<_> = planted.iter().map(|it| (it.1, it.2, it.3)).collect();
        expected.sort_unstable();
        merged.sort_by_key(|sample| sample.0);
        prop_assert_eq!(merged, expected);
        Ok(())
    });
}

#[derive(Clone, Debug)]
enum Step {
    Sample { words: [u64; 3], ids: [u32; 3], payload_words: usize, stack: Option<Vec<u64>> },
    Gap { words: [u64; 3], cpu: u32 },
    Flush,
}

fn step() -> impl Strategy<Value = Step> {
    let word = || prop_oneof![Just(0), Just(u64::MAX), any::<u64>()];
    let words = move || [word(), word(), word()];
    let id = || word().prop_map(|word| word as u32);
    let size = prop_oneof![30 => 0..20usize, 1 => 0..8000usize];
    let sample = (words(), [id(), id(), id()], size, prop::option::of(vec(word(), 0..20)));
    prop_oneof![
        8 => sample.prop_map(|(words, ids, payload_words, stack)| {
            Step::Sample { words, ids, payload_words, stack }
        }),
        1 => (words(), id()).prop_map(|(words, cpu)| Step::Gap { words, cpu }),
        1 => Just(Step::Flush),
    ]
}

fn take(step: &Step, writer: &mut Writer, log: &mut Log) -> perfscope_core::Result<()> {
    match *step {
        Step::Sample { words, ids: [cpu, pid, tid], payload_words, ref stack } => {
            let payload = vec![words[1] as u8; 4 + 8 * payload_words];
            let chain: Vec<u8> = stack.iter().flatten().flat_map(|ip| ip.to_ne_bytes()).collect();
            let mut event = Event::new(stack.is_some().into(), words[0], cpu, pid, tid, &payload);
            (event.ip, event.period, event.privilege) = (words[1], words[2], Privilege::Kernel);
            event.callchain = Words::new(&chain);
            let _ = log.event(&event);
            writer.event(&event)
        }
        Step::Gap { words: [start_ns, end_ns, count], cpu } => {
            let loss = Loss::new(start_ns, end_ns, cpu, count);
            log.lost(&loss);
            writer.lost(&loss)
        }
        Step::Flush => writer.flush(0),
    }
}

#[test]
fn any_values_are_read_as_written_and_any_cut_gives_a_first_part_and_an_error() {
    let folder = scratch();
    let path = folder.path().join("perf.data");
    check(
        (vec(step(), 0..40), any::<[bool; 2]>(), any::<Index>()),
        |(steps, [zstd, pipe], cut)| {
            let options = Writer::builder().compress(zstd.then_some(1)).pipe_mode(pipe);
            let mut writer = options.create(File::create(&path)?, "test", &catalog())?;
            let mut written = Log::default();
            steps.iter().try_for_each(|step| take(step, &mut writer, &mut written))?;
            writer.finish(77)?;

            let bytes = std::fs::read(&path)?;
            let read = Log::of_bytes(&bytes);
            prop_assert!(read.lines == written.lines, "{:?}", read.error);
            prop_assert_eq!(read.end_ns, Some(77));
            if let Ok(mut part) = Recording::from_bytes(&bytes[..cut.index(bytes.len())], "test") {
                let part = Log::of(&mut part);
                prop_assert!(part.error.is_some() && written.lines.starts_with(&part.lines));
            }
            Ok(())
        },
    );
}
