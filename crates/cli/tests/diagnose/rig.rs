//! The planted programs, and cgroups to run them in.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

use perfscope_analyzers::Analyzer;
use perfscope_analyzers::diagnose::Diagnose;
use perfscope_core::{EventKind, LiveSource, Target};
use perfscope_testkit::need::{program, tracepoint};
use perfscope_testkit::{Doubt, Output, Run, TempDir, Value, Workload, perfscope, undisturbed};

const CPU: [&str; 2] = ["cpu", "cpu"];
const IO: [&str; 2] = ["blkio", "io"];
const KINDS: [&str; 8] =
    ["cpu", "syscall", "page-fault", "run-queue", "throttle", "io", "lock", "sleep"];

/// With no frame pointers, as most programs are.
pub(crate) fn planted() -> PathBuf {
    Workload::c("planted", include_str!("planted.c")).flag("-fomit-frame-pointer").build()
}

pub(crate) fn can_plant() -> bool {
    tracepoint("sched:sched_switch").and(program("cc")).is_ok()
}

pub(crate) fn diagnose() -> Run {
    keep_tracepoints_open();
    perfscope!("diagnose", "--format", "json")
}

/// At real-time priority where that is allowed, so that other load cannot delay a program's start.
pub(crate) fn diagnose_shielded(through: &str) -> Run {
    keep_tracepoints_open();
    let is_allowed =
        program("chrt").is_ok() && Run::new("chrt").words("-f 1 true").run().status.success();
    let run = if is_allowed { Run::new("chrt").words("-f 1") } else { Run::new("env") };
    run.words(through).arg(env!("CARGO_BIN_EXE_perfscope")).words("diagnose --format json --")
}

/// The kernel takes half a second over closing them, unless somebody else has them open.
fn keep_tracepoints_open() {
    static KEPT_OPEN: Once = Once::new();
    KEPT_OPEN.call_once(|| {
        let ourselves = Target::process(std::process::id());
        let mut requests = Diagnose::new().needs(&ourselves).requests;
        requests.retain(|request| matches!(request.kind, EventKind::Tracepoint { .. }));
        std::mem::forget(LiveSource::builder(ourselves).ring_pages(Some(1)).open(&requests));
    });
}

/// A folder on a real disk, which the usual one for temporary files need not be.
pub(crate) fn on_disk() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub(crate) fn number(row: &Value, column: &str) -> f64 {
    row[column].as_f64().unwrap_or_else(|| panic!("no {column} in {row}"))
}

pub(crate) fn share(output: &Output, kind: &str) -> f64 {
    output
        .table("finding")
        .iter()
        .filter(|row| row["kind"] == kind)
        .map(|row| number(row, "share"))
        .sum()
}

/// The first finding is of this kind, and its summary has all these words.
#[track_caller]
pub(crate) fn assert_first(output: &Output, kind: &str, words: &[&str]) {
    let findings = output.table("finding");
    assert_eq!(findings.first().map(|row| &row["kind"]), Some(&kind.into()), "{output}");
    let summary = findings[0]["summary"].as_str().unwrap();
    assert!(words.iter().all(|word| summary.contains(word)), "{words:?} in {summary}\n{output}");
}

/// A run in which every kind's share is within five points of what the program measured for itself.
/// The time for which a virtual CPU is stopped belongs to no kind, and the two book it differently.
#[track_caller]
pub(crate) fn with_true_shares(run: impl Fn() -> Output) -> Output {
    undisturbed(|| {
        let output = run();
        let (truth, run_ns) = (output.row("truth"), number(&output.row("summary"), "duration_ns"));
        for kind in KINDS {
            let found = share(&output, kind);
            let excess = (found - number(&truth, kind)).abs() - 0.05;
            if excess > 0.0 {
                let detail = format!("{kind} is {found:.3}, and was {truth}\n{output}");
                return Err(Doubt::Stall((excess * run_ns) as u64, detail));
            }
        }
        Ok(output)
    })
}

/// A cgroup, removed on drop.
pub(crate) struct Cgroup {
    folder: PathBuf,
    is_v1: bool,
}

impl Cgroup {
    /// The hierarchy with a controller, given its names in version 1 and 2, and whether that is of version 1.
    fn hierarchy([v1, v2]: [&str; 2]) -> Option<(PathBuf, bool)> {
        let root = Path::new("/sys/fs/cgroup");
        match fs::read_to_string(root.join("cgroup.subtree_control")) {
            Ok(names) => {
                names.split_whitespace().any(|name| name == v2).then(|| (root.into(), false))
            }
            Err(_) => root.join(v1).exists().then(|| (root.join(v1), true)),
        }
    }

    pub(crate) fn available() -> bool {
        [CPU, IO].into_iter().all(|controller| Self::hierarchy(controller).is_some())
    }

    /// The hierarchy that `--cgroups` looks in.
    pub(crate) fn watchable() -> Option<PathBuf> {
        let roots = ["/sys/fs/cgroup/perf_event", "/sys/fs/cgroup/unified", "/sys/fs/cgroup"]
            .map(PathBuf::from);
        roots.into_iter().find(|root| root.join("cgroup.procs").exists())
    }

    fn with(controller: [&str; 2]) -> Self {
        let (root, is_v1) = Self::hierarchy(controller).unwrap();
        Self::below(&root, is_v1)
    }

    pub(crate) fn below(root: &Path, is_v1: bool) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let name = format!(
            "perfscope-test-{}-{}",
            std::process::id(),
            MADE.fetch_add(1, Ordering::Relaxed)
        );
        let group = Self { folder: root.join(name), is_v1 };
        fs::create_dir(&group.folder).unwrap();
        group
    }

    /// One that outweighs the rest of the machine.
    pub(crate) fn new() -> Self {
        let group = Self::with(CPU);
        let (file, weight) =
            if group.is_v1 { ("cpu.shares", "102400") } else { ("cpu.weight", "10000") };
        fs::write(group.folder.join(file), weight).unwrap();
        group
    }

    /// One for which the disk under `folder` takes only 200 writes a second, and that disk's name.
    pub(crate) fn with_slow_disk(folder: &Path) -> (Self, String) {
        let device = fs::metadata(folder).unwrap().dev();
        let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
        let mut disk = fs::canonicalize(format!("/sys/dev/block/{major}:{minor}")).unwrap();
        if disk.join("partition").exists() {
            disk.pop();
        }
        let (group, number) = (Self::with(IO), fs::read_to_string(disk.join("dev")).unwrap());
        let (file, key) = if group.is_v1 {
            ("blkio.throttle.write_iops_device", "")
        } else {
            ("io.max", "wiops=")
        };
        fs::write(group.folder.join(file), format!("{} {key}200", number.trim())).unwrap();
        (group, disk.file_name().unwrap().to_str().unwrap().into())
    }

    pub(crate) fn name(&self) -> &str {
        self.folder.file_name().unwrap().to_str().unwrap()
    }

    /// So many milliseconds of CPU in each 100.
    pub(crate) fn with_quota(self, milliseconds: u32) -> Self {
        let file = if self.is_v1 { "cpu.cfs_quota_us" } else { "cpu.max" };
        fs::write(self.folder.join(file), format!("{milliseconds}000")).unwrap();
        self
    }

    /// The words that run the ones after them inside it.
    pub(crate) fn entering(&self) -> [String; 4] {
        let script = r#"echo $$ > "$0/cgroup.procs" && exec "$@""#;
        ["sh", "-c", script, self.folder.to_str().unwrap()].map(String::from)
    }

    pub(crate) fn run(&self) -> Run {
        Run::new("sh").args(&self.entering()[1..])
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.folder);
    }
}
