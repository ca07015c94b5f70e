//! A workload with known counts, and a sink that writes down all that it is given.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use perfscope_core::recording::Recording;
use perfscope_core::{Error, Event, Loss, Notice, Progress, SideBand, Sink, Snapshot, Source};
use perfscope_testkit::{Output, Run, Workload};

pub(crate) const CALLS: &str = "syscalls:sys_enter_getppid";
pub(crate) const RETURNS: &str = "syscalls:sys_exit_getppid";

/// `worker ROUNDS`: it and one child each call `getppid` once a round, between spinning and sleeping.
pub(crate) fn worker() -> PathBuf {
    let source = r#"
        #include <stdlib.h>
        #include <sys/wait.h>
        #include <unistd.h>
        __attribute__((noinline)) void spin(void) { for (volatile int i = 0; i < 200000; i++) {} }
        __attribute__((noinline)) void round_of_work(void) { spin(); getppid(); usleep(200); }
        int main(int count, char **words) {
            pid_t child = fork();
            for (long left = atol(words[1]); left > 0; left--) round_of_work();
            if (child) wait(0);
        }"#;
    Workload::c("worker", source).flags(["-O0", "-g", "-fno-omit-frame-pointer"]).build()
}

/// Real perf, kept away from the user's own cache and settings.
pub(crate) fn perf(home: &Path, words: &str) -> Run {
    // Watching for BPF programs costs each recording a second.
    let words = words.replacen("record ", "record --no-bpf-event ", 1);
    Run::new("perf").words(&words).env("HOME", home).current_dir(home)
}

pub(crate) fn ours(folder: &Path, words: &str) -> Run {
    perfscope_testkit::perfscope!().words(words).current_dir(folder)
}

#[track_caller]
pub(crate) fn assert_same_text(ours: &Output, perfs: &Output) {
    let mut pairs = ours.stdout.split('\n').zip(perfs.stdout.split('\n'));
    // perf 6.1 misnames the stubs of a library that has indirect functions, and lays the first stub at `_init`.
    let is_stub = |ours: &str, perfs: &str| {
        ours.contains("@plt") || ours.contains("[unknown]") && perfs.contains(" _init")
    };
    let difference = pairs.find(|(ours, perfs)| ours != perfs && !is_stub(ours, perfs));
    assert_eq!(difference, None, "ours, then perf's");
    assert_eq!(ours.stdout.lines().count(), perfs.stdout.lines().count());
    assert!(!ours.stdout.is_empty());
}

#[derive(Debug, Default)]
pub(crate) struct Log {
    /// Everything but notices, in order.
    pub(crate) lines: Vec<String>,
    pub(crate) times: Vec<u64>,
    /// Each with the number of samples before it.
    pub(crate) losses: Vec<(usize, Loss)>,
    pub(crate) notices: Vec<Notice>,
    pub(crate) start_ns: Option<u64>,
    pub(crate) end_ns: Option<u64>,
    pub(crate) error: Option<Error>,
}

impl Log {
    pub(crate) fn of(source: &mut impl Source) -> Self {
        let mut log = Self::default();
        log.start_ns = source.start(&mut log).unwrap();
        while log.end_ns.is_none() && log.error.is_none() {
            match source.advance(&mut log, u64::MAX) {
                Ok(Progress::Until(_)) => {}
                Ok(Progress::Ended(end_ns)) => log.end_ns = Some(end_ns),
                Err(error) => log.error = Some(error),
            }
        }
        log
    }

    pub(crate) fn of_bytes(bytes: &[u8]) -> Self {
        Self::of(&mut Recording::from_bytes(bytes, "test").unwrap())
    }
}

impl Sink for Log {
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        let Event { index, time_ns, cpu, pid, tid, ip, privilege, period, payload, .. } = event;
        let callchain: Vec<_> = event.callchain.iter().collect();
        self.times.push(*time_ns);
        self.lines.push(format!(
            "{time_ns} event {index} on {cpu} by {pid}/{tid} at {ip:x} {privilege:?} {period} {payload:x?} {callchain:x?}"
        ));
        ControlFlow::Continue(())
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) {
        let text = match record {
            SideBand::Map(map) => {
                let place = (map.pid, map.start, map.len, map.file_offset, map.executable);
                format!(
                    "Map {place:?} {} {:?} {:?}",
                    map.path.escape_ascii(),
                    map.inode,
                    map.build_id
                )
            }
            other => format!("{other:?}"),
        };
        self.lines.push(format!("{time_ns} {text}"));
    }

    fn lost(&mut self, loss: &Loss) {
        self.losses.push((self.times.len(), *loss));
        self.lines.push(format!("{loss:?}"));
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>) {
        self.lines.push(format!("{snapshot:?}"));
    }

    fn notice(&mut self, notice: &Notice) {
        self.notices.push(notice.clone());
    }
}
