//! A probe goes in the file that its target runs, and one that cannot fire is an error.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use perfscope_testkit::{Output, Run, Running, Workload, perfscope, require, scratch};

/// Calls `work` and `a64l` five times for each byte that it reads. `PAD` moves its code.
const SERVER: &str = r#"
    #include <stdlib.h>
    #include <unistd.h>
    volatile long sink;
    __attribute__((noipa)) void pad(void) { PAD; }
    __attribute__((noipa)) long work(long n) { return sink = n + a64l("a"); }
    int main(int count, char **words) {
        char byte;
        while (count > 1 || (write(1, "ready\n", 6) && read(0, &byte, 1) == 1)) {
            for (int i = 0; i < 5; i++) work(i);
            if (count > 1) return sink == 42 ? 0 : 1;
        }
    }"#;

fn server(pad: &str) -> Workload {
    Workload::c("server", SERVER).flags(["-O1", "-fno-toplevel-reorder", &format!("-DPAD={pad}")])
}

fn other_build() -> PathBuf {
    server("sink=1;sink=2;sink=3").build()
}

fn libc() -> PathBuf {
    format!("/lib/{}-linux-gnu/libc.so.6", std::env::consts::ARCH).into()
}

pub(crate) fn start(command: &mut Command) -> Child {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    child
}

/// Counts the hits of `probes` in the server. It returns once they are in.
pub(crate) fn count(server: &Child, option: &str, folder: &Path, probes: &[&str]) -> Running {
    let events = probes.iter().flat_map(|probe| ["-e", probe]);
    // It prints every interval, even one with no hits.
    let run = perfscope!("stat").words("--record hits.data --format json -i 20");
    let run = run.arg(option).arg(server.id().to_string());
    let running = run.args(events).current_dir(folder).spawn();
    perfscope_testkit::wait_until("it has begun", || {
        !running.stdout().is_empty() || running.has_exited()
    });
    running
}

fn trace_two_requests(mut server: Child, option: &str, folder: &Path, probes: &[&str]) -> Output {
    let running = count(&server, option, folder, probes);
    server.stdin.take().unwrap().write_all(b"..").unwrap();
    assert!(server.wait().unwrap().success());
    running.wait()
}

fn events(output: Output) -> u64 {
    output.success().row("summary")["events"].as_u64().unwrap()
}

/// The hits in a server whose program has been replaced, and whose C library is a copy.
fn hits_after_an_upgrade(probes: &[&str]) -> u64 {
    let folder = scratch();
    let at = |name| folder.path().join(name);
    fs::copy(server("").build(), at("app")).unwrap();
    fs::copy(libc(), at("libc.so.6")).unwrap();
    let server = start(Command::new(at("app")).env("LD_LIBRARY_PATH", folder.path()));
    fs::remove_file(at("app")).unwrap();
    fs::copy(other_build(), at("app")).unwrap();
    events(trace_two_requests(server, "-p", folder.path(), probes))
}

#[test]
fn host_a_replaced_program_and_another_libc_are_probed() {
    require!(tracepoints(), program("gcc"), path(libc()));
    assert_eq!(hits_after_an_upgrade(&["uprobe:work@./app", "uprobe:a64l+0@libc"]), 20);
}

#[test]
fn guest_a_replaced_program_is_probed_on_an_old_kernel() {
    require!(kernel("5.10"), tracepoints(), path(libc()));
    assert_eq!(hits_after_an_upgrade(&["uprobe:work@./app"]), 10);
}

#[test]
fn host_a_deleted_a_renamed_and_a_relinked_program_are_probed() {
    require!(tracepoints(), program("gcc"));
    for (change, probe) in [
        ("rm v1/app", "uretprobe:work@current/app"),
        ("rm v1/app", "uprobe:work@app"),
        ("mv v1/app v1/app.old && cp v2/app v1", "uprobe:work@v1/app"),
        ("ln -sfn v2 current", "uprobe:work@current/app"),
    ] {
        let folder = scratch();
        let shell = |line: &str| {
            assert!(
                Command::new("sh")
                    .args(["-c", line])
                    .current_dir(&folder)
                    .status()
                    .unwrap()
                    .success()
            );
        };
        let (one, two) = (server("").build(), other_build());
        shell(&format!(
            "mkdir v1 v2 && cp {one:?} v1/app && cp {two:?} v2/app && ln -s v1 current"
        ));
        let server = start(&mut Command::new(folder.path().join("current/app")));
        shell(change);
        assert_eq!(
            events(trace_two_requests(server, "-t", folder.path(), &[probe])),
            10,
            "{change}"
        );
    }
}

#[test]
fn host_a_path_means_the_file_in_the_targets_container() {
    require!(tracepoints(), program("gcc"), program("unshare"));
    let folder = scratch();
    let (path, program) = (folder.path().display(), server("").build());
    fs::copy(other_build(), folder.path().join("app")).unwrap();
    let line = format!(
        "mount -t tmpfs none {path} && cp {program:?} {path}/real && ln -s {path}/real {path}/app && exec {path}/app"
    );
    let server = start(Command::new("unshare").args(["-m", "sh", "-c", &line]));
    let probe = format!("uprobe:work@{path}/app");
    assert_eq!(events(trace_two_requests(server, "-p", folder.path(), &[&probe])), 10);
}

#[test]
fn host_an_offset_in_another_build_is_refused() {
    require!(tracepoints(), program("gcc"));
    let folder = scratch();
    let app = folder.path().join("app");
    fs::copy(server("").build(), &app).unwrap();
    let mut server = start(&mut Command::new(&app));
    fs::remove_file(&app).unwrap();
    fs::copy(other_build(), &app).unwrap();
    let probe = format!("uprobe:work+1@{}", app.display());
    perfscope!("trace", "-e", probe, "-p", server.id().to_string()).exits(1).says("another build");
    drop(server.stdin.take());
    server.wait().unwrap();
}

fn trace(probe: &str) -> Run {
    perfscope!("trace", "--format", "json", "-e", probe, "--")
}

#[test]
fn host_a_commands_own_libc_is_probed_behind_a_wrapper() {
    require!(tracepoints(), program("gcc"), path(libc()));
    let folder = scratch();
    fs::copy(libc(), folder.path().join("libc.so.6")).unwrap();
    let variable = format!("LD_LIBRARY_PATH={}", folder.path().display());
    let run = trace("uprobe:a64l+0@libc").args(["env", &variable]).arg(server("").build());
    assert_eq!(events(run.arg("once").run()), 5);
}

#[test]
fn host_a_file_that_the_target_never_maps_is_an_error() {
    require!(tracepoints(), program("gcc"));
    let program = server("").build();
    trace(&format!("uprobe:work@{}", program.display())).arg("true").exits(1).says("never mapped");
    let count =
        perfscope!("stat", "-e", format!("uprobe:work@{}", program.display()), "--", "true");
    count.exits(1).says("never mapped");
    let run = trace(&format!("uprobe:pad@{}", program.display())).arg("env").arg(&program);
    assert_eq!(events(run.arg("once").run()), 0, "a function that is not called is no error");
}

#[test]
fn host_a_probed_file_that_is_overwritten_runs_unharmed() {
    require!(tracepoints(), program("gcc"));
    let folder = scratch();
    fs::copy(server("").build(), folder.path().join("app")).unwrap();
    let line = format!("./app once && cp {:?} app && ./app once", other_build());
    let output =
        trace("uprobe:work@./app").args(["sh", "-c", &line]).current_dir(&folder).success();
    let output = output.says("was opened for writing");
    let first: Vec<_> =
        output.table("event").iter().map(|row| row["fields"]["arg1"].clone()).collect();
    assert_eq!(first[..5], [0, 1, 2, 3, 4]);
}

#[test]
fn host_counted_probes_follow_a_program_that_is_rebuilt_between_runs() {
    require!(tracepoints(), program("gcc"));
    let folder = scratch();
    fs::copy(server("").build(), folder.path().join("app")).unwrap();
    let (first, other) = (server("").build(), other_build());
    let run = perfscope!("stat", "-e", "uprobe:work@./app", "-r", "2", "--format", "json")
        .args(["--pre", &format!("test -e done || {{ rm app; cp {first:?} app; }}")])
        .args(["--post", &format!("touch done; cp {other:?} app")]);
    let counter = run.words("-- ./app once").current_dir(&folder).success().row("counter");
    assert!(counter["count"] == 5 && counter["spread"] == 0.0, "{counter}");
}

#[test]
fn host_counted_probes_leave_a_file_before_it_is_overwritten() {
    require!(tracepoints(), program("gcc"));
    let folder = scratch();
    fs::copy(server("").build(), folder.path().join("app")).unwrap();
    let stat = |line: String| {
        let run = perfscope!("stat", "-e", "uprobe:work@./app,task-clock", "--", "sh", "-c", line);
        run.current_dir(&folder)
    };
    let other = other_build();
    stat(format!("cp {other:?} app && ./app once && touch ran"))
        .exits(1)
        .says("opened for writing");
    perfscope_testkit::wait_until("the command has run on", || folder.path().join("ran").exists());
    stat(format!("./app once && cp {other:?} new && mv new app")).success().says("was replaced");
}

#[test]
fn host_a_probe_comes_back_once_its_file_is_closed() {
    require!(tracepoints(), program("gcc"), path(libc()));
    let folder = scratch();
    let library = folder.path().join("libc.so.6");
    fs::copy(libc(), &library).unwrap();
    let mut server = start(Command::new(server("").build()).env("LD_LIBRARY_PATH", folder.path()));
    let running = count(&server, "-p", folder.path(), &["uprobe:a64l+0@libc"]);
    drop(fs::OpenOptions::new().append(true).open(&library).unwrap());
    running.wait_for_stderr("was opened for writing");
    let mut input = server.stdin.take().unwrap();
    perfscope_testkit::wait_until("a request is seen", || {
        input.write_all(b".").unwrap();
        running
            .stdout()
            .lines()
            .any(|row| row.contains("\"count\":") && !row.contains("\"count\":0"))
    });
    drop(input);
    assert!(server.wait().unwrap().success());
    running.wait().success();
}

#[test]
#[cfg(target_arch = "x86_64")]
fn live_an_instruction_that_the_kernel_refuses_is_an_error_for_a_command_too() {
    require!(tracepoints(), program("gcc"));
    // The kernel will not step over port I/O. A static probe's place is taken on trust, so the kernel has to say so.
    let source = "#include <sys/sdt.h>\n#undef _SDT_NOP\n#define _SDT_NOP insb\n\
        int main(int count, char **words) { if (count > 1) DTRACE_PROBE(shop, port); }";
    let program = Workload::c("port", source).build();
    let output = trace(&format!("usdt:shop:port@{}", program.display())).arg(&program).exits(1);
    output.says("the kernel cannot probe the instruction at main+");
}

#[test]
fn guest_a_kprobe_is_refused_while_ftrace_is_off() {
    require!(kernel("6.12"), tracepoints());
    let switch = "/proc/sys/kernel/ftrace_enabled";
    perfscope!("probe", "switched=vfs_read").success();
    fs::write(switch, "0").unwrap();
    let outputs = ["kprobe:vfs_read", "probe:switched"].map(|event| trace(event).arg("true").run());
    fs::write(switch, "1").unwrap();
    perfscope!("probe", "--del", "switched").success();
    outputs.into_iter().for_each(|output| _ = output.exits(1).says("ftrace_enabled is 0"));
}
