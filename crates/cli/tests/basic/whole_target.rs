//! A target is seen whole, whatever comes and goes, and nothing else is.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use perfscope_testkit::{Output, Run, Running, Workload, perfscope, require};
use tempfile::TempDir;

use crate::basic::targets::wait_until_running;
use crate::basic::workload::{GETPPID, program, summary};

/// The three ways to count calls: through rings, with a counter, and with eBPF where that loads.
const TOOLS: [&str; 3] =
    ["trace -e syscalls:sys_enter_getppid", "stat -e syscalls:sys_enter_getppid", "syscalls"];

fn restless() -> PathBuf {
    Workload::c("restless", include_str!("restless.c")).build()
}

fn tool(words: &str) -> Run {
    let (name, rest) = words.split_once(' ').unwrap_or((words, ""));
    perfscope!(name, "--format", "json").words(rest)
}

/// How many calls one of the `TOOLS` saw.
fn calls(output: &Output) -> u64 {
    let summed = output.table("syscall").into_iter().filter(|row| row["name"] == "getppid");
    let counts =
        summed.chain(output.table("counter")).map(|row| row["count"].as_u64().unwrap_or(0));
    counts.sum::<u64>() + output.table("event").len() as u64
}

fn has_note(output: &Output, code: &str) -> bool {
    output.table("note").iter().any(|note| note["code"] == code)
}

fn samples_in(output: &Output, symbol: &str) -> u64 {
    let rows = output.table("function").into_iter().filter(|row| row["symbol"] == symbol);
    rows.map(|row| row["total"].as_u64().unwrap()).sum()
}

fn ready(how: &str) -> Running {
    let running = Run::new(restless()).words(how).pipe_stdin().spawn();
    running.wait_for_stderr("ready");
    running
}

/// Attaches one of the `TOOLS`, lets the target go once it counts, and waits for the run to end by itself.
fn attached(words: &str, how: &str) -> Output {
    let mut target = ready(how);
    let run = tool(words).arg("-p").arg(target.pid().to_string());
    let is_stat = words.starts_with("stat");
    let running = if is_stat { run.words("-I 50") } else { run }.spawn();
    if is_stat {
        running.wait_for_stdout("counter");
    } else {
        wait_until_running(&running);
    }
    target.take_stdin().write_all(b"x").unwrap();
    running.wait().success()
}

/// A folder that all may enter, with a set-group-ID `app`, if the file system obeys that bit.
fn set_id_app() -> Option<TempDir> {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let install = Run::new("install").words("-g 54321 -m 2755").arg(restless()).arg("app");
    install.current_dir(&folder).success();
    let flags = rustix::fs::statvfs(folder.path()).unwrap().f_flag;
    let is_obeyed = !flags.contains(rustix::fs::StatVfsMountFlags::NOSUID)
        && rustix::thread::no_new_privs() == Ok(false);
    is_obeyed.then_some(folder)
}

#[test]
fn host_set_id_programs_are_followed() {
    let folder = set_id_app();
    require!(
        root(),
        tracepoints(),
        program("cc"),
        that(folder.is_some(), "set-id bits are ignored")
    );
    let run = |words: &str, command: &[&str]| {
        tool(words).arg("--").args(command).current_dir(folder.as_ref().unwrap()).success()
    };
    for words in &TOOLS[..2] {
        assert_eq!(calls(&run(words, &["./app", "calls", "300"])), 100, "{words}");
        // bash asks for its parent once. These children start at once, so a slow catch may miss some calls.
        let output = run(words, &["bash", "-c", "./app calls 0; ./app calls 0; true"]);
        let is_marked = has_note(&output, "privileged_program") && summary(&output, "lost") > 0;
        let seen = calls(&output) - calls(&run(words, &["bash", "-c", "true"]));
        assert!(seen == 200 || seen < 200 && is_marked, "{output}");
    }
    let output = run("profile", &["sh", "-c", "./app steady 200; true"]);
    assert!(samples_in(&output, "steady") > 100 && summary(&output, "lost") == 0, "{output}");
}

#[test]
fn live_a_counter_outlives_a_set_id_exec() {
    let folder = set_id_app();
    require!(root(), tracepoints(), that(folder.is_some(), "set-id bits are ignored"));
    let run = tool(TOOLS[1]).words("-- ./app calls 300").current_dir(folder.as_ref().unwrap());
    assert_eq!(calls(&run.success()), 100);
}

#[test]
fn host_an_ordinary_user_is_told_of_a_set_id_child_and_of_short_threads() {
    let folder = set_id_app();
    let level = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap();
    require!(root(), program("cc"), that(folder.is_some(), "set-id bits are ignored"));
    require!(that(matches!(level.trim(), "1" | "2"), "perf_event_paranoid is neither 1 nor 2"));
    let run = |words: &str| tool(words).unprivileged().current_dir(folder.as_ref().unwrap());
    for words in ["stat -e page-faults", "profile"] {
        let output = run(words).args(["--", "sh", "-c", "./app calls 0; true"]).success();
        assert!(has_note(&output, "privileged_program"), "{output}");
        assert_eq!(summary(&output, "lost"), 1, "{output}");
        assert_eq!(
            summary(&run(words).args(["--", "sh", "-c", "true | true"]).success(), "lost"),
            0
        );
    }
    assert!(has_note(&run("profile --").arg(restless()).arg("brief").success(), "short_threads"));
}

#[test]
fn host_threads_shorter_than_a_period_get_their_share() {
    require!(root(), perf_events(), program("cc"));
    let output = tool("profile -g --").arg(restless()).arg("brief").success();
    let (brief, steady) = (samples_in(&output, "brief"), samples_in(&output, "steady"));
    assert!(steady > 200 && (steady * 2 / 3..steady * 2).contains(&brief), "{brief} and {steady}");
}

#[test]
fn host_nothing_of_a_bystander_is_recorded() {
    require!(root(), perf_events(), program("cc"));
    let folder = tempfile::tempdir().unwrap();
    let script = "while :; do $0 split 20; done";
    let _bystanders = Run::new("sh").args(["-c", script]).arg(program()).spawn();
    let run = tool("profile -g --record all.data --").arg(restless()).words("steady 300");
    let output = run.current_dir(&folder).success();
    let own: u64 = output.table("function").iter().map(|row| row["self"].as_u64().unwrap()).sum();
    assert_eq!((summary(&output, "events"), samples_in(&output, "three_quarters")), (own, 0));
    assert!(samples_in(&output, "steady") > 150, "{output}");
    let (recorded, name) = (fs::read(folder.path().join("all.data")).unwrap(), b"basic\0");
    assert!(!recorded.windows(name.len()).any(|bytes| bytes == name));
}

#[test]
fn live_other_tasks_samples_never_enter_the_ring() {
    require!(root(), perf_events(), program("cc"));
    let target = ready("daemon");
    // The command is no part of the target. It stops the reader, and runs for many times what one page would hold.
    let run = tool("profile -F 2000 -m 1 -p").arg(target.pid().to_string()).arg("--");
    let output = run.arg(program()).words("stall 100000").success();
    assert_eq!((summary(&output, "events"), summary(&output, "lost")), (0, 0), "{output}");
}

#[test]
fn host_a_run_lasts_until_a_daemons_last_descendant_ends() {
    require!(tracepoints(), program("cc"));
    for words in TOOLS {
        assert_eq!(calls(&attached(words, "daemon")), 100, "{words}");
    }
}

#[test]
fn host_a_process_that_a_command_leaves_behind_is_named() {
    require!(tracepoints());
    // `cat` lasts until the test closes its input.
    let script = "exec 3<&0; cat <&3 >/dev/null 2>&1 & echo left $! >&2";
    let mut running = tool(TOOLS[0]).args(["--", "sh", "-c", script]).pipe_stdin().spawn();
    let _input = running.take_stdin();
    let said = running.wait_for_stderr("runs on unwatched");
    let pid = said.lines().find_map(|line| line.strip_prefix("left ")).unwrap();
    running.wait().success().says(&format!("-p {pid} "));
    assert!(!has_note(&tool(TOOLS[0]).words("-- sh -c true").success(), "command_left_process"));
}

#[test]
fn host_threads_that_come_and_go_during_the_attach_count_once() {
    require!(tracepoints(), program("cc"));
    for words in TOOLS {
        let output = attached(words, "relay 2000");
        assert_eq!(calls(&output), 80, "{words}: {}", output.stderr);
    }
    // These are gone before anything can be opened on them.
    assert_eq!(calls(&attached(TOOLS[0], "relay 0")), 80);
}

#[test]
fn host_a_time_namespace_changes_nothing() {
    require!(tracepoints(), program("cc"), program("unshare"), path("/proc/self/ns/time"));
    for words in TOOLS {
        let shifted =
            |offset: &str| ["unshare", "-T", "--monotonic", offset, "-f"].map(String::from);
        // The tool is ahead of the machine's clock, and its target further still.
        let run = Run::new("env").args(shifted("3600")).arg(env!("CARGO_BIN_EXE_perfscope"));
        let run = run.words(words).words("--format json --duration 60 --").args(shifted("7200"));
        let output = run.arg(restless()).words("calls 0").success();
        assert_eq!((calls(&output), summary(&output, "late")), (100, 0), "{words}");
    }
}

/// A cgroup with one called `app` below it, in the hierarchy of version 2. Both are removed on drop.
struct Cgroup {
    name: String,
    path: String,
}

impl Cgroup {
    fn new(name: &str) -> Option<Self> {
        let is_there = |root: &&str| Path::new(root).join("cgroup.controllers").exists();
        let root = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"].into_iter().find(is_there)?;
        let name = format!("perfscope-{name}-{}", std::process::id());
        let path = format!("{root}/{name}");
        let has_version_1 = Path::new("/sys/fs/cgroup/perf_event").exists();
        (!has_version_1 && fs::create_dir_all(format!("{path}/app")).is_ok())
            .then_some(Self { name, path })
    }

    /// Watches the cgroups that `below` names, while the workload does `how` to `place`.
    fn run(&self, words: &str, below: &str, [how, place, rest]: [&str; 3]) -> Output {
        let run = tool(words).arg("--cgroups").arg(format!("{}{below}", self.name)).arg("--");
        run.arg(restless()).arg(how).arg(format!("{}/{place}", self.path)).arg(rest).success()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(format!("{}/app", self.path));
        let _ = fs::remove_dir(&self.path);
    }
}

#[test]
fn host_a_cgroup_is_watched_when_it_is_made_or_made_again() {
    let top = Cgroup::new("remade");
    require!(tracepoints(), program("cc"), that(top.is_some(), "no cgroup can be made"));
    let top = top.unwrap();
    for words in TOOLS {
        assert_eq!(calls(&top.run(words, "/app", ["restart", "app", "0"])), 20, "{words}");
        // Jobs that start the moment their cgroup is made are either all seen, or the run says that they may not be.
        let output = top.run(words, "/app.*", ["jobs", "appN", "0"]);
        let is_marked = has_note(&output, "cgroup_unwatched") && summary(&output, "lost") > 0;
        assert!(calls(&output) == 100 || calls(&output) < 100 && is_marked, "{output}");
    }
    let output = top.run(TOOLS[1], "/app.*", ["jobs", "appN", "100"]);
    assert_eq!((calls(&output), summary(&output, "lost")), (100, 0), "{output}");
}

#[test]
fn host_a_short_job_belongs_to_its_cgroup_from_its_first_moment() {
    let top = Cgroup::new("short");
    require!(tracepoints(), program("cc"), that(top.is_some(), "no cgroup can be made"));
    let top = top.unwrap();
    // The wakeup that ends each job's sleep is fired elsewhere, and is known to be the target's only by its members.
    let output = top.run("task-state", "", ["jobs", "jobN", "0"]);
    assert_eq!(output.row_where("state", "state", "S")["count"], 10, "{output}");
}

#[test]
fn guest_a_cpu_that_returns_or_comes_late_is_watched() {
    require!(kernel("6.1"), cpus(2));
    const ONLINE: &str = "/sys/devices/system/cpu/cpu1/online";
    // Each of the three launches the next. Only the events of the last, which are on tasks, have no gap.
    let run = |steps: &str| {
        let binary = env!("CARGO_BIN_EXE_perfscope");
        let options =
            |words: &str| format!("{words} --format json -e {GETPPID}/comm==\"basic\"/ --");
        let run = perfscope!().words(&options("stat -a")).arg(binary).words(&options("trace -a"));
        let run = run.arg(binary).words(&options("trace")).args(["sh", "-c"]);
        let output =
            run.arg(format!("{steps}; sleep 0.3; exec $0 cpu 1 calls 10")).arg(program()).run();
        fs::write(ONLINE, "1").unwrap();
        let output = output.success();
        let lost: Vec<_> = output.table("summary").iter().map(|row| row["lost"].clone()).collect();
        assert_eq!((calls(&output), lost), (30, vec![0.into(), 1.into(), 1.into()]), "{output}");
        assert!(has_note(&output, "cpu_unwatched"));
    };
    run(&format!("echo 0 > {ONLINE}; echo 1 > {ONLINE}"));
    fs::write(ONLINE, "0").unwrap();
    run(&format!("echo 1 > {ONLINE}"));
}
