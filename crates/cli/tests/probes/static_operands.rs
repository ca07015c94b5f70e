//! The forms that the arguments of static probes take.

use std::path::PathBuf;

use perfscope_testkit::{Output, Value, Workload, perfscope, require, scratch};

fn operands(flags: &[&str]) -> PathBuf {
    Workload::c("operands", include_str!("workloads/operands.c")).flag("-O2").flags(flags).build()
}

/// The arguments of each hit.
fn hits(output: &Output, probe: &str) -> Vec<String> {
    let own = output.table("event").into_iter();
    let own = own.filter(|row| row["event"].as_str().is_some_and(|name| name.contains(probe)));
    let arguments = |row: Value| {
        let all = (1..=6).filter_map(|number| row["fields"].get(format!("arg{number}")));
        all.map(Value::to_string).collect::<Vec<_>>().join(" ")
    };
    own.map(arguments).collect()
}

#[test]
fn host_each_form_of_operand_is_read_and_recorded() {
    require!(tracepoints(), program("cc"), path("/sys/kernel/btf/vmlinux"));
    let (program, folder) = (operands(&["-fno-pie", "-no-pie"]), scratch());
    let probes = [
        "indexed(arg1,arg2,arg3,arg4,arg5:string)",
        "absolute",
        "symbols",
        "bytes",
        "real",
        "mixed",
    ];
    let events = probes.map(|probe| format!("usdt:forms:{probe}@\"{}\"", program.display()));
    let run = || {
        let events = events.iter().flat_map(|event| ["-e", event.as_str()]);
        perfscope!("trace", "--format", "json").args(events)
    };
    let recording = folder.path().join("forms.data");
    let live = run().arg("--record").arg(&recording).arg("--").arg(&program).success();
    let live = live.says("arg3 is left out: the operand '8f@%xmm0' is a floating-point register");
    for output in [live, run().arg("--input").arg(&recording).success()] {
        let indexed = [
            r#"101 -1 65535 0 "zero""#,
            r#"102 -2 65534 1 "one""#,
            r#"103 -3 65533 2 "the second""#,
        ];
        assert_eq!(hits(&output, "indexed"), indexed);
        assert_eq!(hits(&output, "absolute"), ["100 -2 103", "101 -3 103", "102 -4 103"]);
        assert_eq!(hits(&output, "symbols"), ["102 101 -12"]);
        assert_eq!(hits(&output, "bytes"), ["254 -2 -123 -379 255 16"]);
        assert_eq!(hits(&output, "real"), ["0.5 -2.5"]);
        assert_eq!(hits(&output, "mixed"), ["-2", "1099511627776", "-3"]);
    }
}

#[test]
fn host_a_filter_sees_the_value_that_was_worked_out() {
    require!(tracepoints(), program("cc"), path("/sys/kernel/btf/vmlinux"));
    let program = operands(&["-fPIE", "-pie"]);
    let event = format!("usdt:\"forms:indexed(arg1,arg4)@{}\"/arg1>101/", program.display());
    let output = perfscope!("trace", "--format", "json", "-e", event, "--", program).success();
    assert_eq!(hits(&output, "indexed"), ["102 1", "103 2"]);
}

#[test]
fn a_lasting_probe_refuses_what_other_tools_would_not_see() {
    require!(program("cc"));
    let program = operands(&["-fPIE", "-pie"]);
    let define = |probe: &str| perfscope!("probe", "-x", &program, "-D", probe);
    define("%forms:indexed arg1").exits(2).says("other tools would not see it");
    assert!(define("%forms:indexed arg4").success().stdout.contains("arg4=%ax:u64"));
}
