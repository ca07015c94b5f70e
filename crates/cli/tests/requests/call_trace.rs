//! `trace` with no events, and `syscalls --by`, on real kernels.

use std::path::PathBuf;

use perfscope_testkit::{Output, Signal, Value, Workload, perfscope, require, scratch, wait_until};

use crate::requests::{json, number};

const BTF: &str = "/sys/kernel/btf/vmlinux";

fn traced() -> PathBuf {
    Workload::c("traced", include_str!("traced.c")).flags(["-pthread", "-w"]).build()
}

/// The calls in text, each without what comes before its name, and with `0x` for every address.
fn lines(output: &Output) -> Vec<String> {
    let calls = output.stdout.lines().filter_map(|line| Some(line.split_once(": ")?.1));
    let plain = |call: &str| {
        let pieces = call.split(" 0x").enumerate().map(|(index, piece)| {
            piece.trim_start_matches(|c: char| index > 0 && c.is_ascii_hexdigit())
        });
        pieces.collect::<Vec<_>>().join(" 0x")
    };
    calls.map(plain).collect()
}

/// Each of `wanted` begins a line, in this order.
#[track_caller]
fn assert_in_order(output: &Output, wanted: &[&str]) {
    let mut lines = lines(output).into_iter();
    for start in wanted {
        assert!(lines.any(|line| line.starts_with(start)), "no {start} in its place: {output}");
    }
}

fn names(output: &Output) -> Vec<Value> {
    output.table("event").iter().map(|row| row["event"].clone()).collect()
}

#[test]
fn live_paths_are_those_of_the_moment_of_the_call_live_and_recorded() {
    require!(root(), path(BTF), program("cc"));
    let (folder, program) = (scratch(), traced());
    let run = perfscope!().words("trace --engine bpf --record calls.data --").current_dir(&folder);
    let live = run.arg(&program).arg("moments").success();
    let (here, program) = (folder.path().canonicalize().expect("a folder"), program.display());
    assert_in_order(
        &live,
        &[
            &format!(r#"execve("{program}", ["{program}", "moments"], 0x) = 0 <"#),
            r#"memfd_create("page", 0) = 3</memfd:page (deleted)> <"#,
            r#"openat(AT_FDCWD, "queue", O_RDONLY|O_NOCTTY) = "#,
            // The page was absent at the entry, and another thread had it while this one slept.
            "openat(AT_FDCWD, ?, O_RDONLY|O_NOFOLLOW) = ",
            r#"readlinkat(AT_FDCWD, "link", "target", 100) = 6 <"#,
            // The exec of another thread ends this one.
            "rt_sigsuspend([], 8) = ? <",
            &format!(r#"execve("{program}", ["second", "end"], 0x) = 0 <"#),
            "exit_group(0) = ?",
        ],
    );
    for ending in [
        r#""not-faulted-in", R_OK) = -1 ENOENT <"#,
        "?, W_OK) = -1 EFAULT <",
        &format!("<{}/queue> <", here.display()),
        &format!(r#""{}", X_OK) = -1 ENAMETOOLONG <"#, "x".repeat(3000)),
    ] {
        assert!(live.stdout.contains(ending), "no {ending}: {live}");
    }
    let again = perfscope!("trace", "--input", "calls.data").current_dir(&folder).success();
    assert_eq!(again.stdout, live.stdout);
}

#[test]
fn host_calls_that_are_restarted_refused_or_never_return_are_shown_by_both_engines() {
    require!(root(), path(BTF), tracepoint("raw_syscalls:sys_enter"), program("cc"));
    for engine in ["bpf", "ring"] {
        let run = json("trace --call-graph dwarf,1024 --calls readv,nanosleep,chroot,ppoll")
            .args(["--engine", engine, "--"]);
        let output = run.arg(traced()).arg("endings").success();
        let rows = output.table("event");
        let brief = |row: &Value| {
            format!("{} {} {}", row["event"], row["ret"], row["error"]).replace('"', "")
        };
        assert_eq!(
            rows.iter().map(brief).collect::<Vec<_>>(),
            [
                "readv null ERESTARTSYS",
                "readv 1 null",
                "nanosleep null ERESTART_RESTARTBLOCK",
                if engine == "bpf" {
                    "restart_syscall null null"
                } else {
                    "restart_syscall null ERESTART_RESTARTBLOCK"
                },
                "chroot -33 EDOM",
                "ppoll null null",
            ]
        );
        assert_eq!(rows[3]["fields"]["resumes"], "nanosleep");
        assert!(rows[4]["duration_ns"].is_null() && rows[5]["duration_ns"].is_null(), "{output}");
        assert!(number(&rows[5], "at_least_ns") > 0);
        let outlasting = rows[5]["stack"].as_array();
        assert!(outlasting.is_some_and(|frames| frames.contains(&"linger".into())), "{output}");
        if engine == "bpf" {
            assert_eq!(rows[2]["fields"]["duration"], "{tv_sec=600, tv_nsec=5}");
            assert_eq!(rows[4]["fields"]["path"], "refused");
        } else {
            assert!(rows[4]["fields"]["path"].is_null());
            output.row_where("note", "code", "calls_undecoded");
        }
    }
}

#[test]
fn host_signals_have_their_senders_and_a_killed_process_has_the_true_one() {
    require!(root(), path(BTF), program("cc"));
    let folder = scratch();
    let trace = |options: &str| json(options).current_dir(&folder);
    let live = trace("trace --record calls.data").arg("--").arg(traced()).arg("signals").success();
    let (rows, main) = (live.table("signal"), live.row_where("event", "event", "execve"));
    let brief = |row: &Value| {
        let fields = ["action", "address", "status"].map(|name| row["fields"][name].to_string());
        format!("{} {}", row["event"], fields.join(" ")).replace('"', "")
    };
    assert_eq!(
        rows.iter().map(brief).collect::<Vec<_>>(),
        [
            "SIGUSR1 handled null null",
            "SIGTERM killed null null",
            "SIGSEGV default 0x18 null",
            "SIGCHLD handled null 7",
        ]
    );
    assert_eq!(rows[0]["fields"]["sender"], main["pid"]);
    assert_eq!(rows[1]["pid"], live.row_where("event", "event", "kill")["fields"]["pid"]);
    assert_eq!(live.row_where("event", "event", "getsockname")["fields"]["address"], "AF_UNIX");
    assert_eq!(trace("trace --input calls.data").success().table("signal"), rows);
    assert!(!trace("trace --failed --input calls.data").success().stdout.contains("\"signal\","));
    trace("syscalls --input calls.data").run().says("which `trace --input` and");
}

#[test]
fn host_the_list_the_threshold_and_failure_pick_calls() {
    require!(root(), path(BTF), program("cc"));
    let folder = scratch();
    let trace = |options: &str| {
        let run = json("trace").words(options).current_dir(&folder);
        let is_live = !options.contains("--input");
        (if is_live { run.arg("--").arg(traced()).arg("choices") } else { run }).success()
    };
    let all = trace("--record all.data -s 6");
    let written = all.row_where("event", "event", "write");
    assert_eq!(written["fields"]["buf"], "a \"sec");
    assert!(written["fields"]["fd_name"].as_str().is_some_and(|name| name.ends_with("/made")));
    assert_eq!(
        names(&trace("--calls %write,exit_group --input all.data")),
        ["write", "exit_group"]
    );
    for (options, expected) in [
        ("--than 200ms --calls !%desc,%file,%memory", &["clock_nanosleep"][..]),
        ("--failed --calls rmdir,write,getppid", &["rmdir"]),
        ("-e trace=getppid -N 2", &["getppid"; 2]),
    ] {
        let live = trace(options);
        assert_eq!(names(&live), expected, "{options}");
        assert_eq!(names(&trace(&format!("{options} --input all.data"))), expected, "{options}");
        assert!(!live.stdout.contains("sec\""), "data is shown only when asked for: {live}");
        // The other calls have stayed in the kernel.
        assert!(number(&live.row("summary"), "events") <= 4, "{live}");
    }
}

#[test]
fn host_a_call_has_its_callers_without_frame_pointers() {
    require!(root(), path(BTF), program("cc"));
    let source = "#include <unistd.h>
        __attribute__((noipa)) int ask(void) { return getppid() + 1; }
        int main(void) { return ask() == 0; }";
    let program = Workload::c("ask", source).flags(["-O2", "-fomit-frame-pointer"]).build();
    let output = json("trace -g --calls getppid").arg("--").arg(program).success();
    let stack = &output.row("event")["stack"];
    assert_eq!([&stack[1], &stack[2]], ["ask", "main"], "{stack}");
}

#[test]
fn host_a_call_has_its_python_stack() {
    require!(root(), path(BTF), path("/usr/bin/python3"));
    let code =
        "import os\ndef ask():\n    os.getppid()\ndef leave():\n    os._exit(0)\nask()\nleave()";
    let run = json("trace -g --calls getppid,exit_group").args([
        "--",
        "/usr/bin/python3",
        "-S",
        "-c",
        code,
    ]);
    let output = run.success();
    for (call, function) in [("getppid", "ask"), ("exit_group", "leave")] {
        let stack = output.row_where("event", "event", call)["stack"].clone();
        assert!(
            stack.as_array().is_some_and(|frames| frames.contains(&function.into())),
            "{stack}"
        );
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn host_32_bit_calls_have_their_own_names_and_arguments_in_any_program() {
    require!(root(), path(BTF), tracepoint("raw_syscalls:sys_enter"), program("cc"));
    let source = r#"
        static volatile int packed[6];
        static void call(long number, long b, long c, long d, long si, long di) {
            __asm__ volatile("int $0x80" : "+a"(number) : "b"(b), "c"(c), "d"(d), "S"(si), "D"(di)
        #ifdef __x86_64__
                : "r8", "r9", "r10", "r11"
        #endif
            );
        }
        void _start(void) {
            call(33, (long)"missing", 4, 0, 0, 0);
            call(180, 99, 0, 7, 1, 2);
            packed[0] = packed[1] = 2, packed[2] = 17;
            call(102, 1, (long)packed, 0, 0, 0);
            call(252, 0, 0, 0, 0, 0);
        }"#;
    for width in ["-m32", "-m64"] {
        let flags = [width, "-nostdlib", "-static", "-fno-pie", "-no-pie"];
        let program = Workload::c("int80", source).flags(flags).build();
        let trace = |engine| perfscope!("trace", "--engine", engine, "--", &program).success();
        let shared = ["pread64(99, NULL, 7, 8589934593) = -1 EBADF <", "exit_group(0) = ?"];
        let (probed, rings) = (trace("bpf"), trace("ring"));
        assert_in_order(
            &probed,
            &[
                r#"access("missing", R_OK) = -1 ENOENT <"#,
                shared[0],
                "socket(AF_INET, SOCK_DGRAM, IPPROTO_UDP) = 3<UDP:[",
                shared[1],
            ],
        );
        assert_in_order(
            &rings,
            &["access(?, R_OK) = -1 ENOENT <", shared[0], "socketcall(1, 0x) = 3 <", shared[1]],
        );
        let summed = json("syscalls --engine ring").arg("--").arg(&program).success();
        assert_eq!(summed.row_where("syscall", "name", "pread64")["errors"], 1);
    }
}

#[test]
fn host_io_goes_to_the_right_file_and_peer_however_its_descriptor_came_about() {
    require!(root(), path(BTF), program("cc"));
    let folder = scratch();
    let program = perfscope_testkit::Run::new(traced()).arg("descriptors").current_dir(&folder);
    let mut program = program.pipe_stdin().spawn();
    let ready = program.wait_for_stdout("ready");
    let ports: Vec<_> = ready.split(' ').collect();
    let pid = program.pid().to_string();
    let state = || std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    wait_until("the program to read its input", || state().contains(") S "));
    let calls = perfscope!("trace", "--calls", "read", "-p", &pid).spawn();
    let sums = json("syscalls -v --by file,peer --record io.data")
        .arg("-p")
        .arg(&pid)
        .current_dir(&folder)
        .spawn();
    calls.wait_for_stdout("is already in read(0, 0x");
    // It answers this signal only once it has started.
    sums.wait_for_stderr("watching");
    sums.signal(Signal::USR2);
    sums.wait_for_stderr("state:");
    drop(program.take_stdin());
    program.wait().success();
    let (calls, live) = (calls.wait().success(), sums.wait().success());
    assert_in_order(&calls, &["read(0<pipe:[", "read(6<TCP:[127.0.0.1:"]);
    assert!(calls.stdout.contains(&format!("->127.0.0.1:{}]>, ", ports[0])), "{calls}");
    assert!(calls.stdout.contains(", 1) = 0 <at least "), "{calls}");

    let counts =
        |row: Value| ["count", "bytes_read", "bytes_written"].map(|column| number(&row, column));
    let here = folder.path().canonicalize().expect("a folder");
    for (name, expected) in [
        ("early", [13, 850, 1000]),
        ("doubled", [1, 0, 11]),
        ("reused", [1, 0, 12]),
        ("passed", [1, 0, 13]),
        ("inherited", [1, 0, 14]),
        ("copy", [1, 0, 250]),
        ("gone (deleted)", [1, 0, 15]),
        ("after-exec", [1, 0, 16]),
        ("kept-on-exec", [1, 0, 17]),
    ] {
        let path = format!("{}/{name}", here.display());
        assert_eq!(counts(live.row_where("file", "path", path)), expected, "{name}");
    }
    assert!(
        !live.stdout.contains("closed-on-exec") && !live.stdout.contains("in-its-place"),
        "{live}"
    );
    for (address, protocol, expected) in [
        (format!("127.0.0.1:{}", ports[0]), "TCP", [2, 30, 700]),
        (format!("127.0.0.1:{}", ports[1]), "UDP", [3, 0, 51]),
        ("app.sock".into(), "UNIX-STREAM", [2, 0, 50]),
    ] {
        let row = live
            .table("socket")
            .into_iter()
            .find(|row| row["address"] == address && row["protocol"] == protocol);
        assert_eq!(row.map(counts), Some(expected), "{address}: {live}");
    }
    assert_eq!(counts(live.row_where("socket", "bytes_read", 700)), [3, 700, 30]);

    let again = json("syscalls --by file,peer --input io.data").current_dir(&folder).success();
    assert_eq!(
        (again.table("file"), again.table("socket")),
        (live.table("file"), live.table("socket"))
    );
}

#[test]
fn what_cannot_apply_to_calls_is_refused() {
    for (line, expected) in [
        ("trace --calls opneat -- true", "did you mean openat"),
        ("trace --calls %files -- true", "did you mean %file"),
        ("trace --failed -e sched:sched_switch", "when there is no -e"),
        ("trace --overwrite -- true", "--overwrite"),
        ("trace --exclude-kernel -- true", "no privilege level"),
        ("syscalls --by file -e raw_syscalls:sys_exit", "--by"),
    ] {
        perfscope!().words(line).exits(2).says(expected);
    }
}
