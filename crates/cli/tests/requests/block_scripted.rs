//! `blktrace` on events written by hand.

use perfscope_analyzers::Run;
use perfscope_analyzers::requests::{BlockDevice, BlockTrace};
use perfscope_core::{Loss, Script, Target};
use perfscope_tracefs::{EventFormat, Layout};

use crate::requests::played::Played;

const EVENTS: &str =
    "getrq rq_insert rq_issue rq_complete rq_requeue bio_backmerge bio_frontmerge rq_merge split";
const FIELDS: &str = "format:
\tfield:unsigned short common_type;\toffset:0;\tsize:2;\tsigned:0;
\tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;

\tfield:dev_t dev;\toffset:8;\tsize:4;\tsigned:0;
\tfield:sector_t sector;\toffset:16;\tsize:8;\tsigned:0;
\tfield:unsigned int nr_sector;\toffset:24;\tsize:4;\tsigned:0;
\tfield:int error;\toffset:28;\tsize:4;\tsigned:1;
\tfield:char rwbs[8];\toffset:32;\tsize:8;\tsigned:0;

print fmt: \"%s\", REC->rwbs
";

/// The other events, with their fields in the order that a line gives them.
const CLUES: [(&str, &str); 11] = [
    ("writeback:writeback_dirty_folio", "ino name"),
    ("writeback:writeback_dirty_inode_enqueue", "ino"),
    ("writeback:writeback_single_inode_start", "ino name"),
    ("writeback:writeback_single_inode", "ino wrote nr_to_write name"),
    ("jbd2:jbd2_handle_start", "dev tid"),
    ("jbd2:jbd2_start_commit", "dev transaction"),
    ("jbd2:jbd2_end_commit", "dev"),
    ("workqueue:workqueue_queue_work", "work common_flags"),
    ("workqueue:workqueue_execute_start", "work"),
    ("workqueue:workqueue_execute_end", "work"),
    ("block:block_bio_remap", "dev old_dev"),
];
/// A hidden NVMe disk, 259:0.
const PATH: i64 = 259 << 20;

/// Each line is `[path] TIME TID EVENT RWBS SECTOR SECTORS [ERROR]` on disk 8:0, `TIME TID CLUE FIELDS` or `TIME lost`.
fn script(lines: &str) -> Script {
    let mut script = Script::default();
    for (name, id) in EVENTS.split(' ').zip(1..) {
        let text = format!("name: block_{name}\nID: {id}\n{FIELDS}");
        script.add_format(
            EventFormat::parse("block", text.as_bytes(), Layout::NATIVE).expect("a format"),
        );
    }
    for (event, fields) in CLUES {
        let fields = fields.split(' ').zip((8..).step_by(8)).map(|(field, offset)| {
            let declared =
                if field == "name" { "char name[8]".into() } else { format!("long {field}") };
            format!("\tfield:{declared};\toffset:{offset};\tsize:8;\tsigned:1;\n")
        });
        let ((system, name), common) =
            (event.split_once(':').expect("a name"), FIELDS.split("\n\n").next());
        let text = format!(
            "name: {name}\nID: 99\n{}\n\n{}\nprint fmt: \"\"\n",
            common.expect("fields"),
            fields.collect::<String>()
        );
        script.add_format(
            EventFormat::parse(system, text.as_bytes(), Layout::NATIVE).expect("a format"),
        );
    }
    for line in lines.trim().lines() {
        let (disk, line) =
            line.trim().strip_prefix("path ").map_or((8 << 20, line), |rest| (PATH, rest));
        let words: Vec<_> = line.split_whitespace().collect();
        let number = |place: usize| {
            words.get(place).map_or(0, |word| word.parse::<i64>().expect("a number"))
        };
        let time_ns = number(0) as u64;
        if words[1] == "lost" {
            script.lost(Loss::new(time_ns, time_ns + 5, 0, 2));
            continue;
        }
        if let Some((event, fields)) = CLUES.iter().find(|(event, _)| event.ends_with(words[2])) {
            let values = fields.split(' ').zip(3..).filter(|&(field, _)| field != "name");
            let values: Vec<_> =
                values.map(|(field, place)| (field, number(place).into())).collect();
            script.event(event, time_ns, 0, number(1) as u32, &values).expect("an event");
            continue;
        }
        let fields = [
            ("dev", disk.into()),
            ("rwbs", words[3].into()),
            ("sector", number(4).into()),
            ("nr_sector", number(5).into()),
            ("error", number(6).into()),
        ];
        let name = format!("block:block_{}", words[2]);
        script.event(&name, time_ns, 0, number(1) as u32, &fields).expect("an event");
    }
    script
}

fn stages(played: &Played) -> Vec<String> {
    let rows = played.rows("latency", "start end count total_ns");
    rows.iter().map(|row| row.replace("block:block_", "")).collect()
}

#[test]
fn each_stage_is_timed_through_a_bypass_and_a_requeue() {
    let lines = "
        0 7 getrq R 100 8
        1 7 rq_insert R 100 8
        11 9 rq_issue R 100 8
        20 7 getrq W 200 16
        22 7 rq_issue W 200 16
        111 0 rq_complete R 100 8
        122 0 rq_requeue W 200 16
        150 9 rq_issue W 200 16
        1150 0 rq_complete W 200 16";
    let played = Played::new(script(lines), BlockTrace::new(Vec::new()).slower_than_ns(500));
    assert_eq!(
        stages(&played),
        [
            "getrq rq_insert 1 1",
            "getrq rq_issue 1 2",
            "rq_insert rq_issue 1 10",
            "rq_issue rq_requeue 1 100",
            "rq_issue rq_complete 2 1100",
            "rq_requeue rq_issue 1 28"
        ]
    );
    assert_eq!(
        played.rows("request", "device operation total_ns bytes"),
        ["8:0 read 111 4096", "8:0 write 1130 8192"]
    );
    assert_eq!(played.rows("queue", "merges splits requeues"), ["0 0 1"]);
    assert_eq!(played.rows("slow", "tid sector latency_ns"), ["7 200 1000"]);
    played.assert_no_notes();
}

#[test]
fn merged_requests_end_as_one() {
    let lines = "
        0 7 getrq W 108 8
        1 7 bio_frontmerge W 100 8
        2 7 getrq W 124 8
        3 7 bio_backmerge W 116 8
        4 7 rq_merge W 124 8
        10 7 rq_issue W 100 32
        50 0 rq_complete W 100 32";
    let played = Played::new(script(lines), BlockTrace::new(Vec::new()));
    assert_eq!(stages(&played), ["getrq rq_issue 1 10", "rq_issue rq_complete 1 40"]);
    assert_eq!(played.rows("request", "count bytes"), ["1 16384"]);
    assert_eq!(played.rows("queue", "merges"), ["3"]);
    played.assert_no_notes();
}

#[test]
fn a_request_ends_with_its_last_part_and_a_flush_stands_apart() {
    let lines = "
        0 7 rq_issue R 100 16
        10 0 rq_complete R 100 8
        30 0 rq_complete R 108 8 -5
        40 7 getrq FWS 0 0
        41 9 rq_issue FF 0 0
        91 0 rq_complete FF -1 0
        92 0 rq_complete WS 0 0";
    let played = Played::new(script(lines), BlockTrace::new(Vec::new()));
    assert_eq!(stages(&played), ["rq_issue rq_complete 1 30"]);
    assert_eq!(
        played.rows("request", "operation total_ns bytes errors"),
        ["read 30 4096 1", "flush 50 0 0"]
    );
    played.assert_no_notes();
}

#[test]
fn a_target_gets_its_own_request_although_another_waits_at_the_same_sector() {
    let lines = "
        0 8 getrq R 100 8
        1 8 rq_issue R 100 8
        20 7 getrq R 100 8
        21 8 rq_issue R 100 8
        31 7 rq_complete R 100 8
        121 0 rq_complete R 100 8";
    let played =
        Played::by(Run::new(Target::process(7)), script(lines), BlockTrace::new(Vec::new()));
    assert_eq!(stages(&played), ["getrq rq_issue 1 1", "rq_issue rq_complete 1 100"]);
}

#[test]
fn a_partition_is_a_range_and_another_disk_is_left_out() {
    let lines = "
        0 7 rq_issue R 99 1
        0 7 rq_issue R 100 1
        0 7 rq_issue R 200 1
        1 0 rq_complete R 99 1
        2 0 rq_complete R 100 1
        4 0 rq_complete R 200 1";
    let disk = |minor| BlockDevice::disk(8, minor).expect("a disk");
    let played = Played::new(
        script(lines),
        BlockTrace::new(vec![disk(16), disk(0).partition("sda1", 100..200)]),
    );
    assert_eq!(played.rows("latency", "device count total_ns"), ["sda1 1 2"]);
}

#[test]
fn lost_and_unanswered_requests_have_no_time() {
    let lines = "
        0 7 rq_issue R 100 8
        10 lost
        20 0 rq_complete R 100 8
        30 7 rq_issue R 200 8
        200000000000 7 rq_issue R 200 8
        200000000010 0 rq_complete R 200 8
        200000000020 7 rq_issue R 300 8";
    let played = Played::new(script(lines), BlockTrace::new(Vec::new()));
    assert_eq!(stages(&played), ["rq_issue rq_complete 1 10"]);
    played.assert_note("events were lost while they were open");
    played.assert_note("1 requests were dropped");
    played.assert_note("1 requests had not completed");
}

/// What task 7 gets, by thread, of these lines. `TID writes SECTORS` stands for the events of a whole request.
fn of_target(lines: &str) -> Vec<String> {
    let timed = lines.trim().lines().zip((0..).step_by(10)).map(|(line, time)| {
        match line.trim().split_once(" writes ") {
            Some((tid, size)) => ["getrq", "rq_issue", "rq_complete"]
                .map(|event| format!("{time} {tid} {event} W {time} {size}\n"))
                .concat(),
            None => format!("{time} {line}\n"),
        }
    });
    let trace = BlockTrace::new(Vec::new()).per_thread(true);
    let played =
        Played::by(Run::new(Target::process(7)), script(&timed.collect::<String>()), trace);
    played.rows("request", "tid operation count bytes")
}

#[test]
fn a_flush_belongs_to_whoever_asked_for_it() {
    let flush = "9 rq_issue FF 0 0\n0 rq_complete FF -1 0";
    assert!(of_target("8 getrq FWS 0 0\n7 rq_issue FF 0 0\n0 rq_complete FF -1 0").is_empty());
    // One flush serves two asks, and the next is another's.
    let twice = format!("7 getrq FWS 0 0\n7 getrq FWS 0 0\n{flush}\n8 getrq FWS 0 0\n{flush}");
    assert_eq!(of_target(&twice), ["7 flush 1 0"]);
    // A disk that cannot write through its cache is flushed after the write too.
    for (issued, flushes) in [("WS", 2), ("WFS", 1)] {
        let commit = format!(
            "7 getrq FWFS 8 8\n{flush}\n9 rq_issue {issued} 8 8\n0 rq_complete WS 8 8\n{flush}"
        );
        assert_eq!(of_target(&commit), ["7 write 1 4096".into(), format!("7 flush {flushes} 0")]);
    }
}

#[test]
fn writeback_commits_and_work_items_are_followed_into_the_kernels_threads() {
    let writeback = "
        7 dirty_folio 100
        7 dirty_folio 300
        8 dirty_folio 200
        8 dirty_inode_enqueue 300
        7 queue_work 55
        9 execute_start 55
        9 single_inode_start 100
        9 writes 1
        9 single_inode 100 4 4
        9 single_inode_start 200
        9 writes 64
        9 single_inode 200 1 4
        9 single_inode_start 300
        9 writes 64
        9 single_inode 300 1 4
        9 single_inode_start 100
        9 writes 2
        9 single_inode 100 1 4
        9 single_inode_start 100
        9 writes 64";
    assert_eq!(of_target(writeback), ["7 write 2 1536"]);
    let commits = "
        7 handle_start 1 41
        9 start_commit 1 40
        9 writes 64
        9 end_commit 1
        9 start_commit 1 41
        9 writes 1
        9 end_commit 1
        9 writes 64";
    assert_eq!(of_target(commits), ["7 write 1 512"]);
    // The second is queued by an interrupt that happens to come while the target runs.
    let work = "
        7 queue_work 55
        7 queue_work 66 8
        9 execute_start 55
        9 writes 1
        9 execute_end 55
        9 writes 64
        9 execute_start 66
        9 writes 64";
    assert_eq!(of_target(work), ["7 write 1 512"]);
}

#[test]
fn the_requests_of_a_path_are_those_of_its_nvme_disk() {
    let read = "path 1 7 getrq R 100 8\npath 2 7 rq_issue R 100 8\npath 9 0 rq_complete R 100 8";
    for (minor, expected) in [(1, &["259:1 8"][..]), (2, &[])] {
        let lines = format!("0 7 bio_remap {PATH} {}\n{read}", PATH + 1);
        let trace = BlockTrace::new(vec![BlockDevice::disk(259, minor).expect("a disk")]);
        assert_eq!(Played::new(script(&lines), trace).rows("request", "device total_ns"), expected);
    }
}
