//! What an ordinary user gets, at each of the kernel's limits.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use perfscope_testkit::{Output, Run, require};

use crate::basic::targets::release;
use crate::basic::workload::program;

/// A sysctl of the guest, put back on drop.
struct Sysctl(String, String);

impl Sysctl {
    fn set(name: &str, value: &str) -> Self {
        let path = format!("/proc/sys/kernel/{name}");
        let before = fs::read_to_string(&path).unwrap();
        fs::write(&path, value).unwrap();
        Self(path, before)
    }
}

impl Drop for Sysctl {
    fn drop(&mut self) {
        fs::write(&self.0, &self.1).unwrap();
    }
}

/// perfscope as an ordinary user under a `prlimit` option. It opens up the guest's own view of the folders.
fn limited(limit: &str) -> Run {
    let binary = Path::new(env!("CARGO_BIN_EXE_perfscope"));
    for folder in
        binary.ancestors().filter(|folder| folder.metadata().unwrap().permissions().mode() & 1 == 0)
    {
        fs::set_permissions(folder, Permissions::from_mode(0o755)).unwrap();
    }
    Run::new("/usr/bin/prlimit").arg(limit).arg(binary).unprivileged()
}

fn profile(limit: &str) -> Output {
    limited(limit).words("profile --format json --").arg(program()).words("split 200").run()
}

#[test]
fn guest_paranoia_narrows_a_profile_and_then_forbids_it() {
    require!(kernel("6.1"));
    let _level = Sysctl::set("perf_event_paranoid", "2");
    let output = profile("--core=0").success().says("only user code");
    assert_eq!(output.table("function")[0]["symbol"], "three_quarters");
    for level in ["3", "4"] {
        let _level = Sysctl::set("perf_event_paranoid", level);
        let refused = profile("--core=0").exits(1).says(&format!("perf_event_paranoid is {level}"));
        refused.says("CAP_SYS_ADMIN").says("sudo sysctl kernel.perf_event_paranoid=2");
    }
}

#[test]
fn guest_rings_shrink_to_the_locked_memory_or_name_both_limits() {
    require!(kernel("6.12"));
    let _level = Sysctl::set("perf_event_paranoid", "2");
    let _allowance = Sysctl::set("perf_event_mlock_kb", "32");
    assert_eq!(profile("--memlock=0").success().table("function")[0]["symbol"], "three_quarters");
    let _allowance = Sysctl::set("perf_event_mlock_kb", "0");
    let refused = profile("--memlock=0").exits(1).says("perf_event_mlock_kb").says("ulimit -l");
    assert!(!refused.stderr.contains("paranoid"), "{}", refused.stderr);
}

#[test]
fn guest_short_of_descriptors_each_thread_is_watched() {
    require!(kernel("6.1"), cpus(2));
    let _level = Sysctl::set("perf_event_paranoid", "2");
    let target = Run::new(program())
        .words("idlers 60 await 0 split 200")
        .unprivileged()
        .pipe_stdin()
        .spawn();
    target.wait_for_stderr("ready");
    let trace = |limit| {
        limited(limit)
            .words("trace --format json -e profile,page-faults -p")
            .arg(target.pid().to_string())
    };
    trace("--nofile=200").exits(1).says("descriptors are needed and the hard limit");
    let running = trace("--nofile=410").spawn();
    let events = release(running, vec![target], true).says("are not followed").table("event");
    assert!(events.iter().filter(|event| event["stack"][0] == "three_quarters").count() > 20);
}
