//! trace.dat as release 0.1 wrote it, on Linux 6.12: a program named `seeker` called `lseek` with the offsets 1 to 300.

use std::path::Path;

use perfscope_testkit::perfscope;

#[test]
fn a_trace_dat_of_each_version_from_release_0_1_has_its_calls() {
    for name in ["trace-v6.dat", "trace-v7.dat", "trace-v7-zstd.dat"] {
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/0.1").join(name);
        let events = crate::ftrace::events(&file);
        let offsets = events.iter().map(|event| event["fields"]["offset"].as_u64().unwrap());
        assert!(offsets.eq(1..=300), "{name}");
        assert!(events.iter().all(|event| event["comm"] == "seeker"), "{name}");
        let analyzed =
            perfscope!("trace", "-e", "syscalls:sys_enter_lseek/offset>100/", "--input", file);
        let output = analyzed.words("--format json").success();
        assert_eq!(
            (output.table("event").len(), &output.row("summary")["lost"]),
            (200, &0.into()),
            "{name}"
        );
    }
}
