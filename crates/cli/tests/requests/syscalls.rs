//! `syscalls` on real kernels.

use std::path::PathBuf;

use perfscope_testkit::{Workload, perfscope, require, scratch};

use crate::requests::{ENGINES, json, number};

pub(crate) fn calls() -> PathBuf {
    Workload::c("calls", include_str!("calls.c")).build()
}

#[test]
fn live_777_failing_calls_count_as_777_live_and_recorded() {
    require!(tracepoint("raw_syscalls:sys_enter"), program("cc"));
    let folder = scratch();
    let live = json("syscalls --record calls.data --heatmap heat").current_dir(&folder);
    let live = live.arg("--").arg(calls()).arg("known").success();
    let failing = live.row_where("syscall", "name", "fchdir");
    assert_eq!([number(&failing, "count"), number(&failing, "errors")], [777, 777]);
    assert_eq!(live.row_where("error", "name", "fchdir")["error"], "EBADF");
    let naps = live.row_where("syscall", "name", "nanosleep");
    assert_eq!(naps["count"], 5);
    assert!(number(&naps, "min_ns") >= 20_000_000, "{naps}");
    assert!(number(&naps, "total_ns") <= number(&live.row("own"), "total_ns"), "{live}");
    assert_eq!(live.row_where("syscall", "name", "exit_group")["count"], 1);
    assert!(live.table("unfinished").is_empty() && live.table("note").is_empty(), "{live}");

    let timed = live
        .table("syscall")
        .into_iter()
        .map(|row| number(&row, "count") - number(&row, "untimed"));
    let points = std::fs::read_to_string(folder.path().join("heat-sys_enter-sys_exit.lat"));
    assert_eq!(points.expect("the heat map's data").lines().count() as u64, timed.sum::<u64>());

    let again = json("syscalls --input calls.data").current_dir(&folder).success();
    assert_eq!(again.table("syscall"), live.table("syscall"));
    let typed =
        "syscalls -e raw_syscalls:sys_enter -e raw_syscalls:sys_exit/ret==-9/ -k common_pid";
    let threads = json(typed).words("--perins --input calls.data").current_dir(&folder).success();
    let mut counts: Vec<_> =
        threads.table("syscall").iter().map(|row| number(row, "errors")).collect();
    counts.sort_unstable();
    assert_eq!(counts, [77, 700]);
}

#[test]
fn signals_give_one_restart_and_one_eintr() {
    require!(tracepoint("raw_syscalls:sys_enter"), program("cc"));
    for engine in ENGINES {
        let output = json("syscalls")
            .args(["--engine", engine])
            .arg("--")
            .arg(calls())
            .arg("interrupted")
            .success();
        let row = output.row_where("syscall", "name", "readv");
        assert_eq!(["count", "restarts", "errors"].map(|column| number(&row, column)), [3, 1, 1]);
        assert_eq!(output.row_where("error", "name", "readv")["error"], "EINTR");
        let returns = output.row_where("syscall", "name", "rt_sigreturn");
        assert_eq!([number(&returns, "count"), number(&returns, "errors")], [2, 0]);
    }
}

#[test]
fn an_exec_by_a_second_thread_returns_in_the_first() {
    require!(tracepoint("raw_syscalls:sys_enter"), program("cc"));
    for engine in ENGINES {
        let output = json("syscalls")
            .args(["--engine", engine])
            .arg("--")
            .arg(calls())
            .arg("exec")
            .success();
        assert_eq!(output.row_where("syscall", "name", "execve")["count"], 1);
        assert!(
            output.table("unfinished").is_empty() && output.table("note").is_empty(),
            "{output}"
        );
    }
}

#[test]
fn calls_that_change_cpu_make_no_false_pairs() {
    require!(tracepoint("raw_syscalls:sys_enter"), program("cc"), cpus(2));
    // The filters keep the rest of the machine's calls out of the rings.
    let only = format!("/id=={}/", libc::SYS_sched_setaffinity);
    let line = format!("syscalls -C 0 -e raw_syscalls:sys_enter{only},raw_syscalls:sys_exit{only}");
    let folder = scratch();
    let run = json(&line).words("--record moves.data").current_dir(&folder);
    let output = run.arg("--").arg(calls()).arg("migrate").success();
    let moves = output.row("syscall");
    let again = json("syscalls --input moves.data").current_dir(&folder).success();
    assert_eq!(again.row("syscall"), moves);
    assert!((5..=6).contains(&number(&moves, "count")), "{output}");
    assert!(number(&moves, "total_ns") <= number(&output.row("own"), "total_ns"), "{output}");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_32_bit_program_has_its_own_names() {
    require!(tracepoint("raw_syscalls:sys_enter"), program("cc"));
    // To a 64-bit program, these numbers mean semget and write.
    let source = r#"
        static void call(int number) { __asm__ volatile("int $0x80" : "+a"(number) : "b"(0)); }
        void _start(void) { for (int i = 0; i < 50; i++) call(64); call(1); }"#;
    let narrow =
        Workload::c("narrow", source).flags(["-m32", "-nostdlib", "-static", "-fno-pie"]).build();
    for engine in ENGINES {
        let output = json("syscalls").args(["--engine", engine]).arg("--").arg(&narrow).success();
        let rows = output
            .table("syscall")
            .into_iter()
            .map(|row| format!("{} {}", row["name"], row["count"]));
        assert_eq!(rows.collect::<Vec<_>>(), [r#""getppid" 50"#, r#""exit" 1"#]);
    }

    // The shell's calls have the machine's numbers until its exec. It writes once, and 1 is the other's exit.
    let (folder, script) = (scratch(), format!("echo; exec {}", narrow.display()));
    let record = perfscope!("record", "-e", "raw_syscalls:sys_enter", "--", "sh", "-c", &script);
    record.current_dir(&folder).success();
    let replay = |line: &str| json(line).words("--input perf.data").current_dir(&folder);
    let by_name = "top -e raw_syscalls:sys_enter//key=syscall_name(id)/";
    let live =
        json(by_name).args(["--", "sh", "-c"]).arg(script.replace("echo", "echo >/dev/null"));
    for output in [live.success(), replay(by_name).success()] {
        let count = |name| number(&output.row_where("top", "key", name), "sys_enter");
        assert_eq!(["getppid", "exit", "write"].map(count).map(|n| n.min(50)), [50, 1, 1]);
    }
    let printed =
        replay("top -e raw_syscalls:sys_enter//key=id/printkey=syscall_name(key)/").success();
    assert_eq!(
        [64, 1].map(|id| printed.row_where("top", "key", id)["printkey"].clone()),
        ["getppid", "write or exit"]
    );
    let query = "SELECT syscall(id) AS name FROM sys_enter WHERE id IN (1, 64) GROUP BY id";
    let names =
        replay("sql -e raw_syscalls:sys_enter").args(["--query", query]).success().table("query");
    assert_eq!([&names[0]["name"], &names[1]["name"]], ["write or exit", "getppid"]);
}

#[test]
fn live_calls_that_seccomp_answers_are_counted() {
    require!(tracepoint("raw_syscalls:sys_enter"), program("cc"));
    let filtered = Workload::c("filtered", include_str!("filtered.c")).flag("-pthread").build();
    for engine in ENGINES {
        let output = json("syscalls").args(["--engine", engine, "--"]).arg(&filtered).success();
        let refused = output.table("syscall").into_iter().filter(|row| row["refused"] != 0);
        let mut rows: Vec<_> = refused
            .map(|row| format!("{} {} {}", row["name"], row["count"], row["errors"]))
            .collect();
        rows.sort();
        assert_eq!(
            rows,
            [r#""getpgid" 20 20"#, r#""getppid" 100 100"#, r#""getsid" 20 10"#],
            "{output}"
        );
        let errors = ["getppid", "getpgid", "getsid"]
            .map(|it| output.row_where("error", "name", it)["error"].clone());
        assert_eq!(errors, ["EPERM", "SIGSYS", "EACCES"]);
    }
}

#[test]
fn slow_calls_show_their_stacks_and_what_happened_meanwhile() {
    require!(tracepoint("raw_syscalls:sys_enter"), program("cc"));
    let only = format!("/id=={}/", libc::SYS_nanosleep);
    let events = format!(
        "raw_syscalls:sys_enter{only}stack/,raw_syscalls:sys_exit{only},sched:sched_switch//untraced/"
    );
    let run = json("syscalls --than 19ms --detail=sametid").args(["-e", &events]);
    let output = run.arg("--").arg(calls()).arg("known").success();
    assert_eq!(output.row("syscall")["than"], 5);
    assert_eq!(output.table("slow").len(), 5);
    let switches =
        output.table("event").into_iter().filter(|row| row["event"] == "sched:sched_switch");
    assert!(switches.count() >= 5, "{output}");
    // The kernel's frames change as other tests attach to the tracepoint.
    let stacks = output.table("stack");
    let total_ns: u64 = stacks.iter().map(|row| row["total_ns"].as_u64().unwrap()).sum();
    assert_eq!(output.row("syscall")["total_ns"], total_ns);
    assert!(stacks.iter().all(|row| row["stack"].to_string().contains("\"main\"")), "{output}");
}

#[test]
fn events_and_options_that_cannot_apply_are_refused() {
    for (line, cause) in [
        ("syscalls -e sched:sched_switch", "untraced"),
        ("syscalls -e sched:sched_switch//untraced/", "--detail"),
        ("syscalls -e raw_syscalls:sys_exit -e raw_syscalls:sys_exit", "twice"),
        ("syscalls -k id", "common_pid"),
        ("syscalls --detail", "--than"),
        ("nested-trace -e irq:softirq_entry", "an entry and its exit"),
        ("blktrace -d /dev/null", "not a block device"),
        ("blktrace -d no-such-disk", "lsblk"),
        ("kvmmmu --heatmap heat", "kvm-exit"),
    ] {
        perfscope!().words(line).exits(2).says(cause);
    }
}
