//! `python`.

use std::fs;
use std::path::Path;

use perfscope_testkit::{Run, Signal, TempDir, json, perfscope, require, scratch};

use crate::query::planted::{SEEK, calls, seeker};

/// A folder with `script.py`, in which `row(...)` prints a JSON row of the table `script`.
fn folder_with(script: &str) -> TempDir {
    let folder = scratch();
    let prelude = "import json, sys, time\ndef row(**cells): print(json.dumps(dict(cells, table='script')))\n";
    fs::write(folder.path().join("script.py"), format!("{prelude}{script}")).unwrap();
    folder
}

fn python(folder: &TempDir, events: &str, words: &str, calls: u64) -> Run {
    let run =
        perfscope!("python", "--format", "json", "-e", events).words(words).current_dir(folder);
    run.arg("--").arg(seeker()).arg(calls.to_string())
}

#[test]
fn python_counts_every_call_in_order() {
    require!(tracepoint(SEEK), program("cc"), program("python3"));
    let folder = folder_with(
        "
def __init__():
    global entries, exits
    entries = exits = 0
def syscalls__seek(event):
    global entries
    assert event.offset == entries == exits
    entries += 1
def __sample__(event):
    global exits
    exits += (event._event, event.ret) == ('syscalls:sys_exit_lseek', -9)
def __exit__(): row(entries=entries, exits=exits, argv=sys.argv)
",
    );
    let events = format!("{SEEK}//alias=seek/,syscalls:sys_exit_lseek");
    let row = python(&folder, &events, "-- script.py -i x", calls()).success().row("script");
    assert_eq!(
        row,
        json!({"table": "script", "entries": calls(), "exits": calls(), "argv": ["script.py", "-i", "x"]})
    );
}

#[test]
fn events_have_every_member_and_way_of_access() {
    require!(tracepoint("raw_syscalls:sys_enter"), program("cc"), program("python3"));
    let folder = folder_with(
        "
import struct
kept = {}
def raw_syscalls__sys_enter(e):
    if struct.unpack('6Q', e.args)[:2] == (702, 2): kept['seek'] = e
def sched__sched_process_exit(e): kept['exit'] = e
def __exit__():
    e, seek = kept['exit'], kept['seek']
    assert e.comm == e['comm'] == e.get('comm') == dict(e)['comm'] == e.to_dict()['comm'] == 'seeker'
    assert e._pid == e._tid == seek._pid > 0 and e._period == 1 and e._cpu >= 0 and e._time > seek._time
    assert abs(e._realtime / 1e9 - time.time()) < 600
    assert {'common_type', 'common_flags', 'common_preempt_count', 'common_pid'} < set(e.keys())
    assert list(zip(e.keys(), e.values())) == e.items() == list(e) and len(e) == len(e.keys())
    assert 'prio' in e and 'nothing' not in e and e.get('nothing', 5) == 5 and not hasattr(e, '_callchain')
    assert 'seeker' in '%s' % e and 'sched_process_exit' in repr(e) and hash(e) != hash(seek)
    seek._callchain.clear()
    frame = next(frame for frame in seek._callchain if not frame['kernel'])
    row(keys=list(frame), symbol=frame['symbol'], dso=frame['dso'], inside=0 < frame['offset'] < frame['addr'])
    e.print(timestamp=False)
",
    );
    // A module of the standard library must not be taken from the working folder by the shim.
    fs::write(folder.path().join("struct.py"), "raise SystemExit(9)").unwrap();
    let output =
        python(&folder, "raw_syscalls:sys_enter//stack/,sched:sched_process_exit", "script", 9)
            .success();
    let frame = output.row("script");
    assert_eq!(frame["keys"], json!(["addr", "symbol", "offset", "kernel", "dso"]));
    assert_eq!(
        [&frame["symbol"], &frame["dso"], &frame["inside"]],
        [&json!("planted_seek"), &json!(seeker()), &json!(true)]
    );
    assert!(output.stdout.contains("sched:sched_process_exit: comm=seeker pid="), "{output}");
}

#[test]
fn an_exception_is_shown_once_and_fails_the_run() {
    require!(tracepoint(SEEK), program("cc"), program("python3"));
    for script in ["def __sample__(event): 1 / 0", "def __exit__(): 1 / 0", "1 / 0"] {
        let folder = folder_with(script);
        let run = python(&folder, SEEK, "script.py", 5000);
        let output = run.exits(1).says("script.py\", line 3");
        assert_eq!(output.stderr.matches("ZeroDivisionError").count(), 1, "{output}");
        assert!(!output.stderr.contains("<string>"), "{output}");
    }
    let folder = folder_with("def __sample__(event): row(); sys.exit(0)");
    python(&folder, SEEK, "script.py", 50).arg("wait").success().row("script");
    python(&folder, SEEK, "missing.py", 0).exits(2).says("there is no script missing.py");
    python(&folder, SEEK, "missing", 0).exits(1).says("no script or module missing");
    python(&folder, SEEK, "--python /nonexistent script.py", 0).exits(1).says("--python");
}

#[test]
fn a_misspelt_handler_is_named_although_another_takes_its_events() {
    require!(tracepoint(SEEK), program("cc"), program("python3"));
    let folder = folder_with(
        "
def __sample__(event): pass
def syscalls__sys_enter_lseak(event): pass
def sys_enter_lseek(event): pass
def __intervall__(): pass
def sched__sched_switch(event): pass
def _interval(): pass
",
    );
    let output = python(&folder, SEEK, "script.py", 1).success();
    let hints: Vec<_> = output.stderr.lines().filter(|line| line.contains("did you")).collect();
    let hint = |(wrong, meant)| {
        format!("perfscope: {wrong}() is not the name of a handler here; did you mean {meant}()?")
    };
    let expected = [
        ("syscalls__sys_enter_lseak", "syscalls__sys_enter_lseek"),
        ("sys_enter_lseek", "syscalls__sys_enter_lseek"),
        ("__intervall__", "__interval__"),
    ];
    assert_eq!(hints, expected.map(hint));
}

#[test]
fn a_slow_script_causes_counted_loss_and_no_growth() {
    require!(tracepoint(SEEK), program("cc"), program("python3"));
    const CALLS: u64 = 700_000;
    let folder = folder_with(
        "
import os
seen, gaps = 0, []
def __sample__(event):
    global seen
    seen += 1
    time.sleep(0.01)
def __lost__(start, end): gaps.append(0 < start <= end)
def __exit__():
    status = open(f'/proc/{os.getppid()}/status').read()
    row(seen=seen, gaps=gaps, anonymous_kb=int(status.split('RssAnon:')[1].split()[0]))
",
    );
    let output =
        python(&folder, SEEK, "script.py", CALLS).within(256, 120).success().says("too slow");
    let (script, summary) = (output.row("script"), output.row("summary"));
    assert_eq!(script["seen"].as_u64().unwrap() + summary["lost"].as_u64().unwrap(), CALLS);
    assert_eq!(script["seen"], summary["events"]);
    assert!(
        script["gaps"][0] == true && script["anonymous_kb"].as_u64() < Some(80_000),
        "{script}"
    );
}

#[test]
fn intervals_signals_and_the_output_file_reach_the_script() {
    require!(tracepoint(SEEK), program("cc"), program("python3"));
    let folder = folder_with(
        "
def __sample__(event): pass
def __interval__(): print('interval', file=sys.stderr)
def __print_stat__(indent): print(f'state {indent}', file=sys.stderr)
def __exit__(): print('x' * 3_000_000)
",
    );
    let running = python(&folder, SEEK, "-i 20 -o out script.py", 1).arg("wait").spawn();
    running.wait_for_stderr("interval\ninterval");
    running.signal(Signal::USR2);
    running.wait_for_stderr("state 0");
    running.signal_group(Signal::INT);
    let output = running.wait();
    assert!(output.stdout.is_empty() && !output.stderr.contains("Traceback"), "{output}");
    let written = fs::read_to_string(folder.path().join("out")).unwrap();
    assert!(written.starts_with(&format!("{}\n{{\"table\":\"summary\"", "x".repeat(3_000_000))));
}

#[test]
fn a_hangup_of_the_whole_group_still_gives_the_results() {
    require!(tracepoint(SEEK), program("cc"), program("python3"));
    let folder = folder_with(
        "
def __sample__(event): pass
def __interval__(): print('interval', file=sys.stderr)
def __exit__(): print('the results')
",
    );
    // Under nohup it would inherit, and rightly keep, an ignored SIGHUP.
    let run = Run::new("env").arg("--default-signal=HUP").arg(env!("CARGO_BIN_EXE_perfscope"));
    let run = run.args(["python", "-e", SEEK]).words("-i 20 script.py --").current_dir(&folder);
    let running = run.arg(seeker()).words("1 wait").spawn();
    running.wait_for_stderr("interval");
    running.signal_group(Signal::HUP);
    let output = running.wait();
    assert!(output.stdout.contains("the results"), "{output}");
}

#[test]
fn the_template_and_the_examples_run() {
    require!(tracepoint(SEEK), program("cc"), program("python3"));
    let folder = scratch();
    let template = perfscope!("python", "-e", SEEK, "help").success().stdout;
    assert!(
        template.contains("def syscalls__sys_enter_lseek(")
            && template.contains("event.offset: int"),
        "{template}"
    );
    fs::write(folder.path().join("template.py"), template).unwrap();
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/python");
    for (events, script, expected) in [
        (SEEK, folder.path().join("template.py"), "40 syscalls:sys_enter_lseek"),
        ("syscalls:sys_exit_lseek/ret<0/", examples.join("syscall_errors.py"), "lseek EBADF"),
        (
            "sched:sched_process_exec,sched:sched_process_exit",
            examples.join("short_lived.py"),
            "seeker'",
        ),
        ("syscalls:sys_enter_lseek//stack/", examples.join("callers.py"), "40 events (100.0%)"),
    ] {
        let run = perfscope!("python", "-e", events, script, "60000", "--", seeker(), "40");
        let output = run.env("PYTHONDONTWRITEBYTECODE", "1").success();
        assert!(
            output.stdout.split_whitespace().collect::<Vec<_>>().join(" ").contains(expected),
            "{output}"
        );
    }
}
