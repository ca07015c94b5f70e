//! `--malloc`.

use std::path::Path;

use perfscope_testkit::{Workload, perfscope, require};

fn leaker() -> Workload {
    Workload::c("leaks", include_str!("workloads/leaks.c")).flags(["-O2", "-fomit-frame-pointer"])
}

fn check_leaks(program: &Path) {
    let output = perfscope!("kmemleak", "--malloc", "--format", "json", "--", program).success();
    let mut leaks = Vec::new();
    for row in output.table("leak") {
        let frame = |depth: usize| row["stack"][depth].as_str().unwrap_or_default().to_owned();
        // A static C library keeps a few blocks of its own, from before `main`.
        if row["stack"].as_array().unwrap().iter().any(|frame| frame == "main") {
            let number = |name: &str| row[name].as_u64().unwrap();
            leaks.push((frame(0) + " " + &frame(1), number("objects"), number("bytes")));
        }
    }
    leaks.sort();
    let expected = [
        ("leak_aligned main", 3, 3 * 128),
        ("leak_calloc main", 11, 11 * 200),
        ("leak_malloc main", 100, 100 * 100),
        ("leak_posix main", 2, 2 * 70),
        ("leak_realloc main", 7, 7 * 3000),
    ];
    assert_eq!(
        leaks,
        expected.map(|(stack, objects, bytes)| (stack.to_owned(), objects, bytes)),
        "{output}"
    );
    assert_eq!(output.row("summary")["lost"], 0);
}

#[test]
fn guest_123_leaked_blocks_are_found_among_1230_freed() {
    require!(guest(), tracepoints());
    check_leaks(&leaker().build());
}

#[test]
fn a_static_program_has_the_same_leaks() {
    require!(tracepoints(), program("cc"));
    check_leaks(&leaker().flag("-static").build());
}
