//! `--python-callchain`.

use perfscope_testkit::{Output, Workload, perfscope, require, scratch};

/// For each event, those of `names` that are on its stack, leaf first.
fn stacks(output: &Output, names: &[&str]) -> Vec<String> {
    let join = |row: &perfscope_testkit::Value| {
        let frames = row["stack"].as_array().unwrap().iter().filter_map(|frame| frame.as_str());
        frames.filter(|frame| names.contains(frame)).collect::<Vec<_>>().join(" ")
    };
    output.table("event").iter().map(join).collect()
}

#[test]
fn guest_python_functions_are_on_the_stack() {
    require!(kernel("6.1"), tracepoint("syscalls:sys_enter_getppid"), path("/usr/bin/python3"));
    // CPython 3.11 fires its entry probe only while a profile function is set.
    let script = "import posix
def inner(): posix.getppid()
def failing(): inner(); raise KeyError
def outer():
    try: failing()
    except KeyError: inner()
def main(): outer(); inner()
import sys; sys.setprofile(lambda *_: None)
main()";
    let output = perfscope!("trace", "-e", "syscalls:sys_enter_getppid", "--python-callchain")
        .args(["--format", "json", "--", "/usr/bin/python3", "-I", "-S", "-c", script])
        .success();
    assert_eq!(
        stacks(&output, &["inner", "failing", "outer", "main"]),
        ["inner failing outer main", "inner outer main", "inner main"]
    );
    assert!(!output.stderr.contains("lack Python frames"), "{output}");
}

#[test]
fn a_recording_replays_with_its_python_frames() {
    require!(tracepoint("syscalls:sys_enter_getppid"), program("cc"));
    let source = r#"
        #include <sys/sdt.h>
        #include <unistd.h>
        char file[] = "app.py", outer[] = "outer", inner[] = "inner";
        void enter(char *name) { DTRACE_PROBE3(python, function__entry, &file[0], name, 1); }
        void leave(char *name) { DTRACE_PROBE3(python, function__return, &file[0], name, 2); }
        int main(void) { enter(outer); enter(inner); getppid(); leave(inner); getppid(); leave(outer); getppid(); }"#;
    let interpreter = Workload::c("synthetic-python", source).build();
    let folder = scratch();
    let recording = folder.path().join("perf.data");
    let trace = || {
        perfscope!(
            "trace",
            "-e",
            "syscalls:sys_enter_getppid",
            "--python-callchain",
            "--format",
            "json"
        )
    };
    let live = trace().arg("--record").arg(&recording).arg("--").arg(interpreter).success();
    let replay = trace().arg("--input").arg(&recording).success();
    for output in [live, replay] {
        assert_eq!(stacks(&output, &["inner", "outer"]), ["inner outer", "outer", ""]);
    }
}
