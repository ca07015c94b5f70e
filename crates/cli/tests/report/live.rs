//! `top` with no events, and `profile -i`.

use std::path::PathBuf;

use perfscope_testkit::{Run, Workload, perfscope, require, scratch};

use crate::report::terminal::Terminal;
use crate::report::write;

/// Three quarters of its CPU time go to `hot`. Without an argument, it then waits to be ended.
const SOURCE: &str = "#include <time.h>
    #include <unistd.h>
    #define SPIN(ms) for (long end = clock() + ms * 1000; clock() < end;) for (volatile int i = 0; i < 100000; i++)
    void hot(void) { SPIN(150); }
    void cold(void) { SPIN(50); }
    void serve(void) { hot(); cold(); }
    int main(int count, char **words) { serve(); if (count == 1) pause(); }";

/// The first line of a view, below those in which a launched command prints.
const TITLE: usize = 4;

fn spinner() -> PathBuf {
    Workload::c("spinner", SOURCE).flag("-O0").build()
}

/// The first line that ends in this function.
fn place(screen: &str, function: &str) -> Option<usize> {
    screen.lines().position(|line| line.ends_with(&format!(" {function}")))
}

#[test]
fn host_top_prints_the_same_functions_live_and_from_a_recording() {
    require!(perf_events(), program("cc"));
    let folder = scratch();
    let data = folder.path().join("top.data");
    let live =
        perfscope!("top", "--format", "json", "--record", data, "--", spinner(), "once").success();
    let count = |symbol: &str, column| {
        live.row_where("function", "symbol", symbol)[column].as_f64().expect("a count")
    };
    let (hot, cold) = (count("hot", "self"), count("cold", "self"));
    assert!((0.65..0.85).contains(&(hot / (hot + cold))), "{live}");
    assert!(count("serve", "total") >= hot + cold, "{live}");
    let again = perfscope!("top", "--format", "json", "--input", data).success();
    assert_eq!(
        again.row_where("function", "symbol", "hot"),
        live.row_where("function", "symbol", "hot")
    );
    let text = perfscope!("top", "--input", data).success().stdout;
    assert!(place(&text, "hot") == Some(4) && !text.contains('\x1b'), "{text}");
    let faults = perfscope!("top", "-e", "page-faults", "--format", "json", "--", "true").success();
    assert_eq!(faults.row("top")["comm"], "true");
    perfscope!("top", "-e", "cs,faults").exits(2).says("of one event");
    let misspelt = perfscope!("top", "-e", "ls_dispatch.ld_dispach");
    misspelt.env("PERF_CPUID", "AuthenticAMD-25-11-1").exits(2).says("'ls_dispatch.ld_dispatch'?");
    perfscope!("top", "-k", "pid").exits(2).says("need tracepoints");
    perfscope!("top", "-e", "a:b", "-F", "9").exits(2).says("-F does not apply");
}

#[test]
fn top_opens_callers_and_annotation_and_keeps_its_notices() {
    require!(perf_events(), program("tmux"), program("cc"));
    let terminal = Terminal::run("top --export all.folded --", spinner());
    terminal.expect("", "? keys");
    terminal.until("t", |screen| {
        place(screen, "hot") == Some(TITLE + 2) && place(screen, "cold").is_some()
    });
    terminal.until("Enter", |screen| {
        screen.contains("\nhot in spinner: ") && place(screen, "serve") == Some(TITLE + 3)
    });
    terminal.until("Down Enter", |screen| place(screen, "main") == Some(TITLE + 4));
    terminal.until("Home a", |screen| {
        screen.lines().nth(TITLE).is_some_and(|line| line.starts_with("hot in spinner: "))
            && screen.contains("Tab next")
    });
    terminal.expect("Home", "spinner.c:4 void hot(void) { SPIN(150); }");
    terminal.expect("q ?", "|space Freeze the view");
    terminal.expect("q Space", ", frozen|");

    terminal.signal("USR2");
    terminal.expect("", "(n shows all): state: ");
    terminal.expect("n", "Notices, newest first|state: ");
    terminal.tmux("resize-window -x 50 -y 10").success();
    terminal
        .until("q", |screen| screen.lines().nth(9).is_some_and(|line| line.starts_with("? keys")));
    let left = terminal.ends("q", 0);
    assert!(left.contains("perfscope: state: "), "{left}");

    // The table that stays, and the export, have each sample once.
    let row = left.lines().rfind(|line| line.ends_with(" hot")).expect("the table stays");
    let folded = terminal.file("all.folded");
    let weights = folded.lines().filter_map(|line| line.split_once(";hot ")?.1.parse::<u64>().ok());
    assert_eq!(row.split_whitespace().nth(2), Some(&*weights.sum::<u64>().to_string()), "{left}");
}

#[test]
fn profile_redraws_at_each_interval_and_leaves_one_table() {
    require!(perf_events(), program("tmux"), program("cc"));
    let terminal = Terminal::run("profile -i 50ms --", spinner());
    terminal.expect("", " in the last 50.0 ms|");
    terminal.until("t", |screen| place(screen, "hot") == Some(TITLE + 2));
    let left = terminal.ends("C-c", 0);
    assert!(left.lines().filter(|line| line.contains('%')).count() <= 16, "{left}");
    assert!(left.matches("samples of").count() == 1 && place(&left, "hot").is_some(), "{left}");

    let plain = Terminal::run("profile -i 50ms --stdio --duration 175ms --", spinner());
    assert_eq!(plain.ends("", 0).matches("samples of").count(), 4);
}

#[test]
fn a_launched_command_prints_above_the_view_and_none_of_it_is_lost() {
    require!(perf_events(), program("tmux"));
    let folder = scratch();
    let script = "trap 'echo last; exit' TERM; test -t 1 && seq 50 && seq 51 100 >&2
        while :; do sleep 0.05; done";
    let terminal = Terminal::run("top -i 100s -- sh", write(folder.path(), "talk", script));
    terminal.until("", |screen| screen.starts_with("98\n99\n100\n\n") && screen.contains("? keys"));
    terminal.tmux("resize-window -x 80 -y 30").success();
    terminal.until("", |screen| {
        screen.starts_with("98\n")
            && screen.lines().nth(29).is_some_and(|it| it.starts_with("? keys"))
    });
    let left = terminal.ends("q", 0);
    let numbers: String = (1..=100).map(|number| format!("{number}\n")).collect();
    assert!(left.starts_with(&numbers) && left.contains("last\n"), "{left}");
    assert!(left.contains("samples of") && !left.contains("? keys"), "{left}");
}

#[test]
fn top_ranks_functions_by_a_counter() {
    require!(root(), program("tmux"), program("cc"));
    let source = "#include <sys/mman.h>
        #include <unistd.h>
        volatile char *memory;
        void touch(void) { for (long page = 0; page < 700; page++) memory[page << 16] = 1; }
        int main(void) {
            memory = mmap(0, 1 << 26, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            madvise((void *)memory, 1 << 26, MADV_NOHUGEPAGE);
            touch();
            pause();
        }";
    let program = Workload::c("waiting-toucher", source).flag("-O0").build();
    let terminal = Terminal::run("top -e faults/period=1/u --call-graph fp -i 50ms --", program);
    terminal.expect("", " events of faults");
    terminal.until("t", |screen| place(screen, "touch") == Some(TITLE + 2));
    terminal.expect("Enter", "touch in waiting-toucher: 700 samples");
    terminal.expect("q", "700 700 waiting-toucher touch|");
}

#[test]
fn every_way_out_gives_the_terminal_back() {
    require!(perf_events(), program("tmux"));
    let idle = Run::new("sleep").arg("1000").spawn();
    let watch = |words| Terminal::run(words, idle.pid().to_string());
    for (signal, status) in [("TERM", 0), ("INT", 0), ("QUIT", 131)] {
        let terminal = watch("top -p");
        terminal.expect("", "? keys");
        terminal.signal(signal);
        terminal.ends("", status);
    }
    let left = watch("top --duration 50ms -p").ends("", 0);
    assert!(left.contains("0 samples of") && left.contains("(no rows)"), "{left}");
    assert!(
        Terminal::run("top --", "/no/such/program").ends("", 127).contains("command not found")
    );

    // With its terminal gone it must end, and not spin.
    let terminal = watch("top -p");
    terminal.expect("", "? keys");
    let stat = format!("/proc/{}/stat", terminal.file("pid").trim());
    drop(terminal);
    let is_gone = || std::fs::read_to_string(&stat).map_or(true, |text| text.contains(") Z"));
    perfscope_testkit::wait_until("it has ended", is_gone);
}

#[test]
fn a_python_function_is_annotated_by_its_lines() {
    require!(root(), since("5.10"), program("tmux"), program("python3"));
    let folder = scratch();
    let source = "import time\n\ndef crunch():\n    while True:\n        sum(range(50000))\n        \
                  time.sleep(0.005)\n\ncrunch()\n";
    let terminal = Terminal::run("top -- python3", write(folder.path(), "app.py", source));
    terminal.expect("", "? keys");
    terminal.expect("t s / c r u n c h Enter", "+ app.py crunch|");
    terminal.expect("a", "crunch in app.py: ");
    terminal.until("", |screen| {
        let is_hot =
            |line: &str| line.contains('%') && line.ends_with("5          sum(range(50000))");
        screen.lines().any(is_hot)
    });
    terminal.ends("C-c", 0);
}
