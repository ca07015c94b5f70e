//! The user-space engine against the kernel's own filters.

use std::io::Read;

use perfscope_testkit::{require, scratch};
use perfscope_tracefs::ftrace::{
    Destination, EventChoice, FileVersion, Instance, Settings, extract,
};
use perfscope_tracefs::recording::{Entry, Reader};
use perfscope_tracefs::{Expression, Input};

const TASKS: [(&str, i32); 6] = [
    ("bash", 0),
    ("sh", -1),
    ("1st", 255),
    ("a b", 1000),
    ("kworker/0:1", -1000),
    ("fifteen-bytes-x", 6),
];

/// The kernel takes these as they are.
const VERBATIM: [&str; 12] = [
    "oom_score_adj < 0",
    "oom_score_adj >= 0xff",
    "oom_score_adj == 65535",
    "oom_score_adj > 65541",
    "oom_score_adj == 06",
    "oom_score_adj & 2 && oom_score_adj & 1",
    "!oom_score_adj == 6",
    "oom_score_adj == 0 || oom_score_adj > 0 && newcomm != 'a b'",
    "!(newcomm == \"sh\" || newcomm ~ \"k*\")",
    "newcomm ~ \"!b*\"",
    "newcomm ~ \"[k-z]?*\"",
    "CPU < 1000 && common_pid != 0 && newcomm == \"fifteen-bytes-x\"",
];
/// These it takes, or gets right, only as `kernel_filter` spells them.
const RESPELLED: [&str; 5] = [
    "newcomm == bash",
    "newcomm ~ \"*s*\"",
    "newcomm ~ \"*sh\"",
    "newcomm ~ \"1*\"",
    "cpu >= 0 && newcomm ~ b*",
];

fn rename_ourselves() {
    for (name, score) in TASKS {
        std::fs::write("/proc/self/oom_score_adj", score.to_string()).expect("root may");
        std::fs::write("/proc/thread-self/comm", name).expect("a thread may");
    }
}

fn kept_by_kernel(instance: &Instance, filter: &str) -> Vec<&'static str> {
    std::fs::write(instance.path().join("events/task/task_rename/filter"), filter).expect(filter);
    instance.clear().expect("cleared");
    rename_ourselves();
    let mut text = String::new();
    instance.open_text(None).expect("opened").read_to_string(&mut text).expect("read");
    TASKS
        .into_iter()
        .map(|task| task.0)
        .filter(|name| text.contains(&format!("newcomm={name} ")))
        .collect()
}

#[test]
fn guest_filters_keep_what_the_kernel_keeps() {
    require!(guest);
    let ((_turn, tracefs), folder) = (crate::ftrace::ftrace(), scratch());
    let (instance, file) =
        (tracefs.create_instance("filters").unwrap(), folder.path().join("all.dat"));
    let us = rustix::thread::gettid().as_raw_nonzero().get() as u32;
    instance
        .apply(&Settings::new().event(EventChoice::new("task:task_rename")).thread(us))
        .unwrap();
    rename_ourselves();
    extract(std::slice::from_ref(&instance), Destination::file(&file, FileVersion::V6)).unwrap();
    let mut reader = Reader::open(&file).unwrap();
    let metadata = reader.metadata().clone();
    let mut payloads = Vec::new();
    while let Some(Entry::Event(event)) = reader.next_entry().unwrap() {
        payloads.push(event.payload.to_vec());
    }
    assert_eq!(payloads.len(), TASKS.len());

    let format = tracefs.format("task", "task_rename").unwrap();
    for source in VERBATIM.into_iter().chain(RESPELLED) {
        let filter = Expression::filter(source, &format).unwrap();
        let keeps =
            |payload: &[u8]| filter.eval(&Input::new(payload), &mut &*metadata).unwrap() != 0;
        let ours: Vec<_> = TASKS
            .iter()
            .zip(&payloads)
            .filter(|(_, payload)| keeps(payload))
            .map(|(task, _)| task.0)
            .collect();
        assert!((1..TASKS.len()).contains(&ours.len()), "{source} tells nothing apart");
        assert_eq!(ours, kept_by_kernel(&instance, filter.kernel_filter().unwrap()), "{source}");
        if VERBATIM.contains(&source) {
            assert_eq!(ours, kept_by_kernel(&instance, source), "{source}");
        }
    }
    instance.remove().unwrap();
}
