//! The frames of languages outside plain samples with stacks: in tables without stacks, of threads that never run, in
//! the kernel's sums, on another host and behind wrappers. Python stands for every runtime.

use std::fs;
use std::path::Path;

use perfscope_testkit::{
    Doubt, Output, Run, Running, Value, perfscope, require, scratch, undisturbed, wait_until,
};

use crate::symbols::folded::Folded;

const PROGRAM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/symbols/everywhere.py");
const PYTHON: &str = "/usr/bin/python3";
const MARK: &str = "syscalls:sys_enter_getpgid";

fn with_python(run: Run, arguments: &str) -> Run {
    run.args(["--", PYTHON, "-S", "-E", PROGRAM]).words(arguments)
}

/// Its whole machine has only the processes that it starts.
pub(crate) fn perfscope_alone() -> Run {
    Run::new("unshare").words("--pid --fork --mount-proc").arg(env!("CARGO_BIN_EXE_perfscope"))
}

/// The stack of a row, root first.
fn joined(row: &Value) -> String {
    let names = row["stack"].as_array().into_iter().flatten().rev();
    names.map(|name| format!(";{}", name.as_str().unwrap())).collect()
}

fn rows_under(output: &Output, table: &str, frames: &str) -> Vec<Value> {
    output.table(table).into_iter().filter(|row| joined(row).contains(frames)).collect()
}

/// Waits until all threads of a process sleep at once.
pub(crate) fn wait_until_hung(pid: &str) {
    let look = || -> Vec<String> {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let texts = threads.map(|it| fs::read_to_string(it.path().join("status")).unwrap());
        let matters = |line: &&str| line.starts_with("State:") || line.contains("ctxt_switches");
        texts.map(|text| text.lines().filter(matters).collect()).collect()
    };
    wait_until("its threads are blocked", || {
        let first = look();
        first.iter().all(|thread| thread.contains("sleeping")) && first == look()
    });
}

/// It runs in mount and pid namespaces of its own, from a file that only it can see.
fn hung_in_container(folder: &Path) -> (Running, String) {
    let script =
        r#"mount -t tmpfs none "$0" && cp "$1" "$0/python3" && exec "$0/python3" -S -E "$2" hang"#;
    let container = Run::new("unshare").words("--mount --pid --kill-child sh -c").arg(script);
    let server = container.arg(folder).args([PYTHON, PROGRAM]).pipe_stdin().spawn();
    server.wait_for_stdout("hangs\n");
    let pid = server.stdout().split(' ').next().unwrap().to_owned();
    wait_until_hung(&pid);
    (server, pid)
}

#[track_caller]
fn check_hung(output: &Output, table: &str) {
    for frames in [";<module>;hang;".into(), ";receive".repeat(21) + ";"] {
        let rows = rows_under(output, table, &frames);
        assert_eq!(rows.len(), 1, "{frames} in {output}");
        assert!(!joined(&rows[0]).contains("[cut]"), "{output}");
    }
}

#[test]
fn live_a_hung_python_in_a_container_has_its_frames() {
    require!(tracepoints(), path(PYTHON), program("unshare"));
    let (inside, folder) = (scratch(), scratch());
    let (_server, pid) = hung_in_container(inside.path());
    let offcpu = || perfscope!().words("offcpu --format json").current_dir(folder.path());
    let options = "--no-kernel-callchain --duration 1 --record a.data -p";
    check_hung(&offcpu().words(options).arg(pid).success(), "offcpu");
    check_hung(&offcpu().words("--input a.data").success(), "offcpu");
}

#[test]
fn host_each_analyzer_of_waits_has_a_hung_python_s_frames() {
    require!(tracepoints(), since("5.18"), path(PYTHON), program("unshare"));
    let inside = scratch();
    let (_server, pid) = hung_in_container(inside.path());
    for (command, table) in
        [("offcpu --engine bpf", "offcpu"), ("syscalls -g", "unfinished"), ("diagnose", "blocked")]
    {
        let run = perfscope!().words(command).words("--format json --duration 0.3 -p").arg(&pid);
        check_hung(&run.success(), table);
    }
}

#[test]
fn host_without_stacks_the_function_is_python_s() {
    require!(root(), path(PYTHON));
    let folder = scratch();
    let run = |line: &str| perfscope!().words(line).current_dir(folder.path());
    let own = |output: &Output, name: &str| -> f64 {
        let rows = output.table("function").into_iter().filter(|row| row["symbol"] == name);
        rows.map(|row| row["self"].as_f64().unwrap()).sum()
    };
    let profile = with_python(run("profile -F 7993 --format json"), "compute 0.6").success();
    with_python(run("record -F 7993 -o a.data"), "compute 0.6").success();
    for output in [profile, run("report -i a.data --format json").success()] {
        let [most, least, native] =
            ["three_parts", "one_part", "_PyEval_EvalFrameDefault"].map(|name| own(&output, name));
        assert!((most / (most + least) - 0.75).abs() <= 0.03 && native * 100.0 < most, "{output}");
    }
}

#[test]
fn host_the_kernel_s_sums_of_a_whole_machine_tell_python_s_functions_apart() {
    require!(tracepoints(), since("5.18"), path(PYTHON), program("unshare"));
    undisturbed(|| {
        let offcpu = perfscope_alone().words("offcpu -a -v --format json");
        let output = with_python(offcpu, "doze").success();
        assert!(format!("{output}").contains("engine: bpf"), "{output}");
        let sleeps = ["often", "seldom"].map(|caller| -> u64 {
            let rows = rows_under(&output, "offcpu", &format!(";<module>;doze;{caller};nap;"));
            let in_call = rows.iter().filter(|row| joined(row).contains("nanosleep"));
            in_call.map(|row| row["count"].as_u64().unwrap()).sum()
        });
        assert!((1..=60).contains(&sleeps[0]) && (1..=20).contains(&sleeps[1]), "{output}");
        if sleeps == [60, 20] { Ok(()) } else { Err(Doubt::MissedSwitches(output.to_string())) }
    });
}

#[test]
fn host_a_pushed_event_has_its_stack_where_it_is_pulled() {
    require!(tracepoint(MARK), path(PYTHON));
    let folder = scratch();
    let trace = |way: &str| {
        let event = format!("{MARK}//{way}=\"unix:link\"/");
        let run = perfscope!().words("trace --forward-wait -g --format json -e").arg(event);
        run.current_dir(folder.path())
    };
    let pusher = with_python(trace("push").arg("--call-graph=dwarf"), "mark_twice").spawn();
    pusher.wait_for_stderr("pushing at");
    let [pulled, pushed] = [trace("pull").success(), pusher.wait().success()].map(|output| {
        // Where a frame has no name, an event has an empty one and a table has this.
        Vec::from_iter(output.table("event").iter().map(|row| joined(row).replace("[unknown]", "")))
    });
    let is_whole =
        |stack: &&String| stack.contains(";_start;") && stack.contains(";mark_twice;mark;");
    assert_eq!(pulled.iter().filter(is_whole).count(), 2, "{pulled:?}");
    assert_eq!(pulled, pushed);
}

#[test]
fn host_a_python_behind_a_wrapper_or_a_shim_has_its_first_stack() {
    require!(tracepoint(MARK), path(PYTHON));
    let folder = scratch();
    let make = r#"mkdir -p shims versions/3/bin && ln -s "$0" versions/3/bin/serpent &&
        printf '#!/bin/sh\nexec "$(echo %s/*/3)"/bin/"${0##*/}" "$@"\n' "$PWD" >shims/serpent &&
        printf '#!/bin/sh\nhere=$(dirname "$0")\nexec "${here}/versions/3/bin/serpent" "$@"\n' >wrapper &&
        chmod +x shims/serpent wrapper"#;
    Run::new("sh").args(["-c", make, PYTHON]).current_dir(folder.path()).success();
    for launcher in ["shims/serpent", "wrapper"] {
        let trace = perfscope!("trace", "-g", "--format", "json", "-e", MARK, "--");
        let output =
            trace.arg(folder.path().join(launcher)).args(["-S", PROGRAM, "mark"]).success();
        assert!(joined(&output.row("event")).contains(";<module>;mark;"), "{output}");
    }
}

#[test]
fn host_a_leak_and_each_export_name_python_s_function() {
    require!(tracepoints(), path(PYTHON));
    let output =
        with_python(perfscope!().words("kmemleak --malloc --format json"), "leak").success();
    let leak = output.row_where("leak", "bytes", 7_777_777);
    assert!(joined(&leak).contains(";<module>;leak;"), "{leak}");

    let folder = scratch();
    let names = ["a.folded", "a.svg", "a.html", "a.pb.gz", "a.json.gz", "a.pftrace"];
    let profile = perfscope!("profile", "-g", "--exclude-kernel").current_dir(folder.path());
    with_python(profile.args(names.map(|name| format!("--export={name}"))), "compute 0.05")
        .success();
    assert!(
        Folded::read(&folder.path().join(names[0])).count(|it| it.contains(";compute;three_parts"))
            > 0
    );
    for name in names {
        Run::new("zgrep").args(["-q", "three_parts", name]).current_dir(folder.path()).success();
    }
}
