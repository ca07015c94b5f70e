//! `--help` by question, and the answers to other tools' names.

use std::collections::BTreeSet;

use perfscope_testkit::{Output, Run, Workload, files_in, need, perfscope, require, scratch};

const OTHER_TOOLS: &str = include_str!("../../src/guide/other_tools.txt");

/// Each entry's names and command lines.
fn entries() -> impl Iterator<Item = (Vec<&'static str>, Vec<&'static str>)> {
    OTHER_TOOLS.split("\n\n").skip(1).map(|entry| {
        let (names, rest) = entry.split_once(": ").expect("names, then a colon");
        (names.split(' ').collect(), rest.lines().skip(1).map(str::trim).collect())
    })
}

fn lines() -> BTreeSet<&'static str> {
    entries().flat_map(|(_, lines)| lines).collect()
}

/// The commands that `--help` lists, in order.
fn listed(help: &str) -> Vec<&str> {
    let lines = help.lines().take_while(|line| *line != "Options:");
    let names = lines.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    names.filter(|name| !name.is_empty()).collect()
}

#[test]
fn help_lists_every_command_once_under_a_question_and_diagnose_first() {
    let (help, folder) = (perfscope!("--help").success().stdout, scratch());
    let mut names = listed(&help);
    assert_eq!(names[0], "diagnose");
    assert!(!help.contains("What else"), "give each command a question in guide/mod.rs\n{help}");
    assert!(help.lines().filter(|line| line.ends_with('?')).count() >= 8, "{help}");
    assert!(help.lines().skip(1).all(|line| line.len() <= 80), "{help}");

    // clap itself lists the commands in the first manual page.
    perfscope!("man-pages", folder.path()).success();
    let page = std::fs::read_to_string(folder.path().join("perfscope.1")).expect("the first page");
    let page = page.replace('\\', "");
    let all = page.lines().filter_map(|line| line.strip_prefix("perfscope-")?.strip_suffix("(1)"));
    let mut all: Vec<_> = all.collect();
    all.sort_unstable();
    names.sort_unstable();
    assert_eq!(names, all);
    assert!(names.len() > 50 && files_in(folder.path()).len() > names.len());
    assert_eq!(perfscope!().exits(2).stderr, help);
}

#[test]
fn another_tool_s_name_gets_our_command_lines() {
    let help = perfscope!("--help").success().stdout;
    let mut known: BTreeSet<_> = listed(&help).into_iter().collect();
    for (names, lines) in entries() {
        assert!(names.iter().all(|name| known.insert(*name)), "one of {names:?} is taken");
        let output = perfscope!(names[names.len() - 1], "-x", "1").exits(2);
        let given = output.stderr.lines().filter_map(|line| line.strip_prefix("  perfscope "));
        assert!(!lines.is_empty() && given.eq(lines), "{output}");
    }
    for (name, line) in [
        ("strace", "trace -p"),
        ("biolatency", "blktrace"),
        ("runqlat.bt", "rundelay"),
        ("offcputime-bpfcc", "offcpu"),
        ("memleak.py", "kmemleak --malloc"),
        ("execsnoop", "trace -e sched:sched_process_exec"),
        ("perf-lock", "locks"),
    ] {
        perfscope!(name).exits(2).says(&format!("\n  perfscope {line}"));
    }
    perfscope!("profle").exits(2).says("similar subcommand").says("'profile'");
    perfscope!("ftrace", "lock").exits(2).says("unrecognized subcommand");
}

/// Runs a line as a shell would, in an empty folder.
fn run(line: &str, program: &str) -> Output {
    let line = line.replace("PATH", program).replace("COMMAND", program);
    let line =
        line.replace("FUNCTION", "main").replace("ADDRESS", "0x1000").replace("PID", "4194303");
    let (script, folder) = (format!("exec \"$0\" {line}"), scratch());
    Run::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_perfscope")]).current_dir(&folder).run()
}

/// The command, and the rest of its line.
fn split(line: &str) -> (&str, &str) {
    line.split_once(' ').unwrap_or((line, ""))
}

fn is_analyzer(command: &str) -> bool {
    let others = "--version buildid doctor ftrace list record report stat symbolize usdt";
    others.split(' ').all(|other| other != command)
}

#[test]
fn every_suggested_line_parses() {
    for line in lines() {
        let (command, rest) = split(line);
        if is_analyzer(command) {
            // An analyzer opens its input once it has accepted its options and the grammar of its events.
            let rest = rest.replace("--input perf.data", "");
            run(&format!("{command} --input absent.data {rest}"), "./app")
                .exits(1)
                .says("absent.data");
        } else {
            // clap takes the words in order, and stops at the first that it does not know.
            let options = line.trim_end_matches("COMMAND").trim_end_matches("-- ");
            run(&format!("{options} --help"), "./app").success();
        }
    }
}

#[test]
fn host_the_events_and_fields_of_the_suggested_lines_exist() {
    require!(tracepoints(), program("cc"));
    let program = Workload::c("suggested", "int main(void) { return 0; }").build();
    // What is not in every kernel is tried where it is.
    let is_here = |line: &&str| {
        let words = line.split([' ', ',', '\'', '/']);
        let mut events = words.filter(|word| word.contains(':') && !word.contains(['*', '@']));
        events.all(|event| need::tracepoint(event).is_ok())
    };
    let with_events = |line: &&str| line.contains(" -e ") && is_analyzer(split(line).0);
    let lines: Vec<_> = lines().into_iter().filter(with_events).filter(is_here).collect();
    assert!(lines.len() > 20, "{lines:?}");
    // Most of a run is spent waiting for the kernel to let go of its tracepoints.
    std::thread::scope(|scope| {
        for lines in lines.chunks(6) {
            let program = program.to_str().expect("a plain path");
            scope.spawn(move || {
                for line in lines {
                    let line = line.replace(" -p PID", "");
                    run(&format!("{line} -- COMMAND"), program).success();
                }
            });
        }
    });
}
