use perfscope_testkit::{corpus, files_in, perfscope, require, scratch};

const TEXT: &str = "\
  bash-42 (40) [001] d..2 5.000123: sched_wakeup: comm=cat pid=43 prio=120 target_cpu=001
CPU:0 [LOST 7 EVENTS]
   cat-43 (43) [000] .... 5.000200: sched_wakeup: comm=\x1b[2J pid=44 prio=9 target_cpu=000
";

#[test]
fn text_is_printed_filtered_and_kept_harmless() {
    let report =
        |options: &[&str]| perfscope!("ftrace", "report", "-i", "-").args(options).stdin(TEXT);
    let expected = "cpus=2
            bash-42    [001]     5.000123: sched_wakeup:         comm=cat pid=43 prio=120 target_cpu=001
CPU:0 [7 EVENTS DROPPED]
             cat-43    [000]     5.000200: sched_wakeup:         comm=\\x1b[2J pid=44 prio=9 target_cpu=000
";
    assert_eq!(report(&[]).success().says("7 events were lost").stdout, expected);

    let json = report(&["--format", "json", "-F", "sched:sched_wakeup: prio > 100"]).success();
    let event = json.row("event");
    assert_eq!(
        (&event["time_ns"], &event["pid"], &event["fields"]["pid"]),
        (&5_000_123_000u64.into(), &40.into(), &43.into())
    );
    assert_eq!(json.row("summary")["lost"], 7);
    assert_eq!(
        report(&["--format", "json", "-v", "-F", "sched_wakeup:prio>100"]).success().row("event")["tid"],
        43
    );
    assert_eq!(report(&["--format", "json", "--cpu", "0"]).success().row("event")["tid"], 43);
    report(&["-F", "sched_wakup"]).exits(2).says("did you mean `sched:sched_wakeup`?");
    report(&["-F", "sched_wakeup: pri > 1"]).exits(2).says("did you mean `prio`?");
}

#[test]
fn mistakes_are_explained_before_anything_is_touched() {
    let folder = scratch();
    let file = folder.path().join("trace.txt");
    perfscope!("ftrace", "report", &file).exits(1).says("No such file");
    std::fs::write(&file, TEXT).unwrap();
    perfscope!("ftrace", "report", &file, "-o", &file).exits(2).says("would be destroyed");
    perfscope!("ftrace", "report", "-").stdin("hello\n").exits(1).says("no events found");
    perfscope!("ftrace", "record", "true").exits(2).says("say what to record");
    perfscope!("ftrace", "record", "-f", "pid==1", "-e", "sched")
        .exits(2)
        .says("must follow the -e");
    perfscope!("ftrace", "record", "-e", "sched", "no-such-command").exits(127).says("not found");
}

#[test]
fn the_corpus_of_trace_dat_prints_as_trace_cmd_prints_it() {
    require!(program("trace-cmd"));
    let counts = [
        ("gpuvis-amdgpu", 53507),
        ("lisa-rtapp", 7820),
        ("tgvm-trace", 102),
        ("trappy-raw_trace", 757),
        ("trappy-trace_idle", 43),
    ];
    for (name, count) in counts {
        let file = corpus!("trace-dat").join(name).with_extension("dat");
        let summary = perfscope!("ftrace", "report", "--format", "json", "--cpu", "99", &file)
            .success()
            .row("summary");
        assert_eq!(summary["events"], count, "{name}");
        // trace-cmd refuses the option that gpuvis adds.
        if name != "gpuvis-amdgpu" {
            assert!(
                perfscope!("ftrace", "report", "-N", &file).success().stdout
                    == crate::ftrace::trace_cmd_report(&file),
                "{name}"
            );
        }
    }
}

#[test]
fn every_event_line_of_the_text_corpus_is_read() {
    for file in files_in(corpus!("ftrace-text")) {
        let is_time = |word: &str| {
            word.strip_suffix(':')
                .is_some_and(|time| time.contains('.') && time.parse::<f64>().is_ok())
        };
        let text = String::from_utf8_lossy(&std::fs::read(&file).unwrap()).into_owned();
        let lines =
            text.lines().filter(|line| line.contains("] ") && line.split(' ').any(is_time)).count();
        // This file ends in the middle of a sched_switch.
        let cut = usize::from(file.ends_with("trappy-trace_idle_unsorted.txt"));
        assert_eq!(crate::ftrace::events(&file).len(), lines - cut, "{}", file.display());
    }
}

#[test]
fn live_events_and_their_fields_are_listed() {
    require!(tracepoint("sched:sched_switch"));
    assert_eq!(
        perfscope!("ftrace", "list", "-e", "^sched:sched_sw*ch$").success().stdout,
        "sched:sched_switch\n"
    );
    let fields = perfscope!("ftrace", "list", "-F", "-e", "sched:sched_switch", "--format", "json")
        .success();
    assert_eq!(fields.row_where("field", "name", "next_pid")["size"], 4);
}
