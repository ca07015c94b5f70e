//! The caps of docs/limits.md on probes.

use std::fs::File;
use std::path::PathBuf;

use perfscope_testkit::{Workload, perfscope, require, scratch};

use crate::probes::orders;

/// A program with the functions `f_0` to `f_4095`, and `f_last`.
pub(crate) fn functions() -> PathBuf {
    let names = (0..4096).map(|number| number.to_string()).chain(["last".to_owned()]);
    let function = |name| {
        format!(".type f_{name}, %function\nf_{name}: nop\nret\n.size f_{name}, .-f_{name}\n")
    };
    let source =
        format!(".text\n.globl _start\n_start: ret\n{}", names.map(function).collect::<String>());
    Workload::new("functions", "cc", "s", &source).no_default_flags().flag("-nostdlib").build()
}

#[test]
fn a_pattern_or_a_probe_has_at_most_4096_places() {
    require!(program("gcc"));
    let define = |program: &PathBuf, probe: &str| {
        perfscope!("probe", "-x", program, "-D", probe).within(256, 60)
    };
    define(&functions(), "f_*").exits(2).says("matches 4097 functions, and the most is 4096");

    let source = format!(
        "volatile int sink;\nstatic inline __attribute__((always_inline)) void note(void) {{ sink = 1; }}\n\
         int main(void) {{\n{}}}",
        "note();\n".repeat(4097)
    );
    let inlined = Workload::c("copies", &source).compiler("gcc").flag("-O0").build();
    define(&inlined, "note").exits(2).says("that is 4097 places, and a probe can have 4096");
}

#[test]
fn a_source_file_past_64_mib_gives_only_line_numbers() {
    require!(program("gcc"));
    let (program, folder) =
        (orders("gcc", &["-O0", "-fdebug-prefix-map=/=/elsewhere/"]), scratch());
    File::create(folder.path().join("orders.c")).unwrap().set_len((64 << 20) + 1).unwrap();
    let list =
        perfscope!("probe", "--format", "json", "-x", program, "-L", "parse", "-s", folder.path());
    let lines = list.within(48, 60).success().says("is over 64 MiB").table("line");
    assert!(
        !lines.is_empty()
            && lines.iter().all(|line| line["text"].is_null() && line["can_probe"] == true)
    );
}
