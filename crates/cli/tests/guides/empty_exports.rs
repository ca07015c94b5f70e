//! An export that an analyzer can never fill is refused before the run, and one that it can is not.

use perfscope_testkit::{files_in, perfscope, scratch};

#[test]
fn a_file_that_would_stay_empty_is_refused_before_the_command_runs() {
    for (line, cause) in [
        ("trace -e a:b --export out.svg", "which -g takes"),
        ("trace -e a:b -g --heatmap out", "nothing for a heat map"),
        ("profile --heatmap out", "nothing for a heat map"),
        ("top -e a:b --export out.svg", "neither stacks nor latencies"),
        ("top -e a:b --export out.html --export out.json.gz", "no stacks, events or timeline"),
        ("sql -e a:b/stack/ --flame-graph out", "no stacks"),
        ("syscalls --record run.data --export out.pftrace", "no events or timeline"),
        ("multi-trace -e a:b -e a:c --export out.pftrace", "no events or timeline"),
        ("multi-trace -e a:b -e a:c --export out.json.gz", "which -g takes"),
        ("kmemleak --alloc a:b//ptr=p/ --free a:c//ptr=p/ --export out.pftrace", "no events"),
    ] {
        let folder = scratch();
        let run = perfscope!().words(line).words("-- touch ran").current_dir(&folder);
        run.exits(2).says("would stay empty").says(cause);
        assert!(files_in(folder.path()).is_empty(), "{line}");
    }
}

#[test]
fn an_option_that_brings_what_a_format_needs_lifts_the_refusal() {
    let trace = "a-1 [000] 5.000001: begin: n=1\na-1 [000] 5.000009: end: n=1\n";
    for (line, name) in [
        ("trace -e *:begin", "out.pftrace"),
        ("top -e *:begin -vv", "out.json.gz"),
        ("multi-trace -e *:begin -e *:end", "out.svg"),
        ("multi-trace -e *:begin -e *:end --than 1us", "out.pftrace"),
        ("multi-trace -e *:begin -e *:end//trigger/", "out.pftrace"),
        ("num-dist -e *:begin//num=n/", "out.svg"),
    ] {
        let folder = scratch();
        std::fs::write(folder.path().join("in"), trace).unwrap();
        perfscope!()
            .words(line)
            .words("--input in --export")
            .arg(name)
            .current_dir(&folder)
            .success();
        assert!(folder.path().join(name).metadata().unwrap().len() > 0, "{line}");
    }
}
