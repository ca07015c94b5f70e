//! A closed pipe ends each command quietly, and a full disk loudly.

use std::fs::{self, File};

use perfscope_testkit::{Workload, perfscope, require, scratch};

const CALLS: &str = "-e syscalls:sys_enter_getppid --input perf.data";

/// One line for each piece of code that prints. The analyzers all print as `trace` does.
const PRINTING: [&str; 26] = [
    "--help",
    "completions bash",
    "doctor",
    "list sw",
    "stat true",
    "record -q -o - true",
    "trace CALLS",
    "trace CALLS help",
    "top CALLS",
    "python CALLS print.py",
    "python CALLS help",
    "script -i perf.data -G",
    "script -i perf.data --header-only",
    "report -i perf.data --stdio",
    "annotate -i perf.data",
    "diff perf.data perf.data",
    "sched timehist -i trace.txt",
    "sched replay -i trace.txt",
    "ftrace report -i trace.txt",
    "ftrace list",
    "probe -x ./app -F",
    "probe -x ./app -L main",
    "usdt list ./app",
    "symbolize -e app main",
    "buildid list app",
    "amd-pcm --parse-file report.csv",
];

const APP: &str = r#"
    #include <sys/sdt.h>
    #include <time.h>
    #include <unistd.h>
    int main(void) {
        DTRACE_PROBE(app, start);
        while (clock() < 10000) for (volatile int i = 0; i < 100000; i++) {}
        return !getppid();
    }"#;

#[test]
fn every_printing_command_ends_quietly_on_a_closed_pipe_and_fails_on_a_full_disk() {
    require!(tracepoints(), program("cc"), program("python3"), path("/dev/full"));
    let folder = scratch();
    let run = |words: &str| perfscope!().words(&words.replace("CALLS", CALLS)).current_dir(&folder);
    let report = include_str!("../../../amd-pcm/tests/synthetic-two-packages.csv");
    for (name, text) in [
        ("print.py", "def __sample__(event): print(event)"),
        ("trace.txt", crate::guides::situations::TRACE),
        ("report.csv", report),
    ] {
        fs::write(folder.path().join(name), text).expect("write an input");
    }
    let app = Workload::c("printing-app", APP).build();
    std::os::unix::fs::symlink(app, folder.path().join("app")).expect("link the program");
    run("record -e cpu-clock:u -e syscalls:sys_enter_getppid ./app").success();

    for line in PRINTING {
        let (_, closed) = std::io::pipe().expect("a pipe");
        let quiet = run(line).with(|command| command.stdout(closed)).success();
        assert!(!quiet.stderr.to_lowercase().contains("pipe"), "{quiet}");
        let full = File::create("/dev/full").expect("open /dev/full");
        run(line).with(|command| command.stdout(full)).exits(1).says("No space left");
    }
    for line in ["trace CALLS", "trace CALLS help", "python CALLS help", "stat true", "doctor"] {
        let (command, rest) = line.split_once(' ').unwrap_or((line, ""));
        run(&format!("{command} -o /dev/full {rest}")).exits(1).says("No space left");
    }
}
