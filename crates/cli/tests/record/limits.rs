//! The caps on perf.data and on copied stacks.

use std::fs::File;
use std::os::unix::fs::FileExt;

use perfscope_core::perf_data::Writer;
use perfscope_core::{Event, recording};
use perfscope_testkit::{Run, Workload, perfscope, require, scratch, within};

use crate::record::rig::{CALLS, Log, ours};
use crate::record::round_trip::catalog;
use crate::record::synthetic::Synthetic;

const MIB: u64 = 1 << 20;
/// The one line that `script` prints for `one_sample`.
const PRINTED: &str = "   41 \n";

fn one_sample() -> Synthetic {
    let mut file = Synthetic::new(false);
    file.sample(10, 0, b"abcd");
    file
}

fn script(input: &str) -> Run {
    perfscope!("script", "-F", "tid", "-i", input).within(192, 60)
}

/// Reads a file of `one_sample` in which the words at `at` are changed, and which goes on in a hole.
fn script_changed(at: usize, words: &[u64]) -> perfscope_testkit::Output {
    let folder = scratch();
    let file = File::create(folder.path().join("perf.data")).unwrap();
    file.write_all_at(&one_sample().file(8), 0).unwrap();
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    file.write_all_at(&bytes, at as u64).and_then(|()| file.set_len(128 * MIB)).unwrap();
    script("perf.data").current_dir(&folder).run()
}

#[test]
fn a_feature_section_ends_at_64_mib() {
    let size_at = Synthetic::DATA_OFFSET + one_sample().records.len() + 8;
    assert_eq!(script_changed(size_at, &[64 * MIB]).success().stdout, PRINTED);
    for size in [64 * MIB + 1, u64::MAX] {
        let refused = script_changed(size_at, &[size]).exits(1).says("damaged");
        assert_eq!(refused.says(&format!("cannot take {size} bytes")).stdout, PRINTED);
    }
}

#[test]
fn a_pipe_s_header_ends_at_64_mib() {
    let mut file = Synthetic::new(false);
    let hostname = 3u64.to_le_bytes();
    (0..1025).fold(&mut file, |file, _| file.record(80, 0, &[&hostname, &[0; 65_512]]));
    script("-").stdin(file.pipe()).exits(1).says("its header is larger than 64 MiB");
}

#[test]
fn events_end_at_65536_and_their_ids_at_4194304() {
    const REFUSAL: &str = "more than 65536 events or 4194304 ids";
    let pipe = Synthetic::new(false).pipe();
    let (header, event) = pipe.split_at(16);
    script("-").stdin([header, &event.repeat(65_537)].concat()).exits(1).says(REFUSAL);
    script_changed(Synthetic::DATA_OFFSET - 16, &[MIB, 8 * 4_194_305]).exits(1).says(REFUSAL);
}

#[test]
fn a_zstd_window_ends_at_128_mib() {
    let with_window = |log: u8| {
        // A frame with no stated size, and one block that is stored as it is.
        let (records, frame) = (one_sample().records, [0x28, 0xb5, 0x2f, 0xfd, 0, (log - 10) << 3]);
        let block = &(records.len() << 3).to_le_bytes()[..3];
        script("-").stdin(Synthetic::new(false).record(81, 0, &[&frame, block, &records]).pipe())
    };
    assert_eq!(with_window(27).success().stdout, PRINTED);
    with_window(28).exits(1).says("damaged").says("cannot decompress");
}

#[test]
fn a_record_past_64_kib_is_an_error_and_spoils_no_other() {
    within(64, 60, || {
        let folder = scratch();
        let path = folder.path().join("perf.data");
        let file = File::create(&path).unwrap();
        let mut writer = Writer::builder().create(file, "perf.data", &catalog()).unwrap();
        writer.event(&Event::new(0, 1, 0, 40, 40, &vec![7; 65_468])).unwrap();
        let error = writer.event(&Event::new(0, 2, 0, 40, 40, &vec![7; 65_469])).unwrap_err();
        assert!(error.to_string().contains("does not fit in a record of 64 KiB"), "{error}");
        writer.finish(3).unwrap();
        let log = Log::of(&mut recording::open(path).unwrap());
        assert_eq!((log.times, log.end_ns), (vec![1], Some(3)));
    });
}

#[test]
fn a_stack_past_the_largest_copy_is_recorded_and_marked_as_cut() {
    require!(tracepoint(CALLS), program("cc"));
    let source = r#"
        #include <string.h>
        #include <unistd.h>
        int descend(int depth) {
            char frame[1000];
            memset(frame, depth, sizeof frame);
            if (depth) return descend(depth - 1) + frame[depth];
            for (int i = 0; i < 20; i++) getppid();
            return 0;
        }
        int main(void) { return !descend(100); }"#;
    let (folder, deep) = (scratch(), Workload::c("deep", source).flag("-O0").build());
    let run = |words: &str| ours(folder.path(), words).within(256, 60);
    // With -c the kernel's record lacks the period, which ours has to find room for.
    run(&format!("record -e {CALLS} -c 2 -m 512 --call-graph dwarf,65528")).arg(&deep).success();
    let events = run("script -i perf.data --format json").success().table("event");
    assert!(!events.is_empty());
    for stack in events.iter().map(|event| event["stack"].as_array().unwrap()) {
        let depth = stack.iter().filter(|&name| name == "descend").count();
        assert!((55..=66).contains(&depth) && stack.last().unwrap() == "[cut]", "{stack:?}");
    }
    for command in ["record", "profile"] {
        run(command).words("--call-graph dwarf,65529 true").exits(2).says("65528");
    }
}
