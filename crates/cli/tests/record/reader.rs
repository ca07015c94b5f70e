//! The reader, on synthetic files whose answers are known.

use std::io::Write;

use perfscope_core::recording::{self, Recording};
use perfscope_core::{Event, Loss, Source};
use perfscope_testkit::{perfscope, scratch};

use crate::record::rig::Log;
use crate::record::synthetic::Synthetic;

const PAYLOAD: &[u8] = b"abcd";

/// Two rings, read in turn. The second round holds a sample earlier than the first round's last.
fn two_rounds(big_endian: bool) -> Synthetic {
    let mut file = Synthetic::new(big_endian);
    file.side_band(5).sample(10, 0, PAYLOAD).sample(40, 0, PAYLOAD).sample(20, 1, PAYLOAD).round();
    file.sample(60, 0, PAYLOAD).sample(30, 1, PAYLOAD).sample(50, 1, PAYLOAD).round();
    file
}

#[test]
fn either_byte_order_word_size_and_mode_gives_the_same_sorted_events() {
    let expected = Log::of_bytes(&two_rounds(false).file(8));
    assert_eq!(expected.times, [10, 20, 30, 40, 50, 60]);
    assert_eq!(
        expected.lines[1],
        "5 Map (40, 4096, 8192, 12288, true) /bin/sh Some((8, 1, 99)) None"
    );
    assert_eq!(
        expected.lines[4],
        "20 event 0 on 1 by 40/41 at 1234 User 1000 [61, 62, 63, 64] [fffffffffffffe00, 1234]"
    );
    for big_endian in [false, true] {
        for long_size in [4, 8] {
            let mut file =
                Recording::from_bytes(&two_rounds(big_endian).file(long_size), "test").unwrap();
            assert_eq!(file.catalog().origin.hostname, "mars");
            assert_eq!(file.catalog().events[0].name, "cpu-clock");
            assert_eq!(Log::of(&mut file).lines, expected.lines);
        }
        assert_eq!(Log::of_bytes(&two_rounds(big_endian).pipe()).lines, expected.lines);
    }
}

#[test]
fn a_gap_is_told_at_its_start_and_counted_once() {
    let mut file = Synthetic::new(false);
    file.sample(10, 0, PAYLOAD).sample(20, 1, PAYLOAD).round();
    file.lost(50, 0, 7).sample(50, 0, PAYLOAD).sample(30, 1, PAYLOAD).round().lost_total(9);
    let log = Log::of_bytes(&file.file(8));
    assert_eq!(
        log.losses,
        [(1, Loss::new(10, 50, 0, 7)), (4, Loss::new(50, 50, Event::UNKNOWN, 2))]
    );
}

#[test]
fn unknown_records_and_hardware_traces_are_stepped_over_and_told() {
    let mut file = Synthetic::new(false);
    file.sample(10, 0, PAYLOAD).record(60, 0, &[&[0; 32]]).record(99, 0, &[]).record(99, 0, &[]);
    file.record(71, 0, &[&300_000u64.to_le_bytes(), &[0; 32]]).records.extend([0xff; 300_000]);
    file.sample(20, 0, PAYLOAD);
    for bytes in [file.file(8), file.pipe()] {
        let log = Log::of_bytes(&bytes);
        assert_eq!(log.times, [10, 20]);
        assert!(log.notices[0].ends_with("1 of type 60, 2 of type 99"), "{log:?}");
        assert!(log.notices[1].starts_with("300000 bytes of hardware trace"), "{log:?}");
    }
}

#[test]
fn a_file_cut_anywhere_gives_its_whole_records_and_then_the_offset() {
    let mut file = Synthetic::new(false);
    (0..5).fold(&mut file, |file, time_ns| file.sample(100 - time_ns, 0, PAYLOAD));
    let (bytes, record_size) = (file.file(8), file.records.len() / 5);
    for len in 0..bytes.len() {
        let Ok(mut cut) = Recording::from_bytes(&bytes[..len], "test") else {
            assert!(len < Synthetic::DATA_OFFSET);
            continue;
        };
        let log = Log::of(&mut cut);
        assert_eq!(log.times.len(), ((len - Synthetic::DATA_OFFSET) / record_size).min(5));
        assert!(log.error.unwrap().to_string().contains(&format!("cut at offset {len}")));
    }
}

#[test]
fn damage_ends_the_output_with_its_offset_and_status_1() {
    let mut file = two_rounds(false);
    let offset = Synthetic::DATA_OFFSET + file.records.len();
    file.records.extend([0; 64]);
    let output = perfscope!("script", "-i", "-", "-F", "tid").stdin(file.file(8)).exits(1);
    assert_eq!(output.says(&format!("damaged at offset {offset}")).stdout, "   41 \n".repeat(6));

    let mut file = Synthetic::new(false);
    file.sample(10, 0, PAYLOAD).record(9, 2, &[&[0; 8]]).sample(20, 0, PAYLOAD);
    let log = Log::of_bytes(&file.file(8));
    assert_eq!(log.times, [10, 20]);
    assert!(log.error.unwrap().to_string().contains("offset 272"));
}

#[test]
fn no_changed_byte_makes_the_reader_panic() {
    for bytes in [
        two_rounds(false).file(8),
        two_rounds(true).pipe(),
        crate::record::round_trip::FIXTURE.to_vec(),
    ] {
        for at in (0..bytes.len().min(3000)).step_by(if bytes.len() > 3000 { 17 } else { 1 }) {
            let mut damaged = bytes.clone();
            damaged[at] ^= [0xff, 0x80, 1][at % 3];
            if let Ok(mut file) = Recording::from_bytes(&damaged, "test") {
                assert!(Log::of(&mut file).times.len() < 100);
            }
        }
    }
}

/// 96 MB with no rounds, as old perf wrote: all of one CPU's samples, then all of the other's.
fn without_rounds() -> (Synthetic, u64) {
    const EACH: u64 = 6000;
    let mut file = Synthetic::new(false);
    for cpu in 0..2 {
        (0..EACH)
            .fold(&mut file, |file, number| file.sample(1 + 2 * number + cpu, cpu, &[7; 8004]));
    }
    (file, 2 * EACH)
}

#[test]
fn a_file_or_pipe_larger_than_memory_is_sorted_within_64_mb() {
    let (folder, (file, count)) = (scratch(), without_rounds());
    let path = folder.path().join("large.data");
    std::fs::write(&path, file.file(8)).unwrap();
    let expected: String = (1..=count).map(|time_ns| format!("    0.{time_ns:09}: \n")).collect();
    for (input, stdin) in [(path.to_str().unwrap(), Vec::new()), ("-", file.pipe())] {
        // Memory that is allocated counts against this limit whether or not it is resident.
        let limited =
            perfscope_testkit::Run::new("sh").args(["-c", "ulimit -d 62500; exec \"$@\"", "sh"]);
        let script =
            limited.arg(env!("CARGO_BIN_EXE_perfscope")).words("script --ns -F time -i").arg(input);
        assert!(script.stdin(stdin).success().stdout == expected);
    }
}

#[test]
fn a_file_that_shrinks_while_it_is_read_is_an_error() {
    let (folder, mut file) = (scratch(), Synthetic::new(false));
    (1..200).fold(&mut file, |file, time_ns| file.sample(time_ns, 0, &[7; 8004]).round());
    let mut written = std::fs::File::create(folder.path().join("perf.data")).unwrap();
    written.write_all(&file.file(8)).unwrap();
    let mut recording = recording::open(folder.path().join("perf.data")).unwrap();
    written.set_len(0).unwrap();
    let log = Log::of(&mut recording);
    assert!((1..199).contains(&log.times.len()));
    assert!(log.error.unwrap().to_string().contains("cut at offset"));
}

#[test]
fn past_the_most_runs_that_may_wait_every_event_still_comes_with_a_notice() {
    const RUNS: u64 = 131_072;
    let (folder, mut file) = (scratch(), Synthetic::new(false));
    (0..RUNS + 10).rev().fold(&mut file, |file, time_ns| file.sample(1 + time_ns, 0, &[0; 4]));
    let path = folder.path().join("backwards.data");
    std::fs::write(&path, file.file(8)).unwrap();
    let report = perfscope_testkit::perfscope!("report", "--format", "json", "-i", path);
    let output = report.within(128, 60).success();
    let summary = output.row("summary");
    assert_eq!((&summary["events"], &summary["late"]), (&(RUNS + 10).into(), &10.into()));
    assert!(output.stderr.contains("too disordered"), "{output}");
}
