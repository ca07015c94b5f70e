//! Workloads and scripted events whose answers are known.

use std::path::PathBuf;

use perfscope_analyzers::report::Table;
use perfscope_analyzers::{Analyzer, Collected, Run};
use perfscope_core::{Result, Script, Target};
use perfscope_testkit::{Workload, guest_kernel};

pub(crate) const SEEK: &str = "syscalls:sys_enter_lseek";

/// `seeker N [wait]` calls `lseek(700 + i % 4, i, 0)` for each i below N. Every call fails with EBADF.
pub(crate) fn seeker() -> PathBuf {
    let source = r#"
        #include <stdlib.h>
        #include <unistd.h>
        __attribute__((noinline)) long planted_seek(long fd, long offset) {
            long result;
        #ifdef __x86_64__
            /* libc has no frame pointers, and would hide this function. */
            __asm__ volatile("syscall" : "=a"(result) : "a"(8), "D"(fd), "S"(offset), "d"(0) : "rcx", "r11", "memory");
        #else
            result = lseek(fd, offset, 0);
        #endif
            return result;
        }
        int main(int argc, char **argv) {
            for (long i = 0, calls = atol(argv[1]); i < calls; i++) planted_seek(700 + i % 4, i);
            if (argc > 2) pause();
        }"#;
    Workload::c("seeker", source).build()
}

/// How many calls a test plants: fewer under emulation.
pub(crate) fn calls() -> u64 {
    if guest_kernel().is_some() { 1000 } else { 50_000 }
}

pub(crate) fn play(
    script: &Script,
    analyzer: &mut dyn Analyzer,
    interval_ns: Option<u64>,
) -> Result<Collected> {
    let mut output = Collected::default();
    Run::new(Target::machine()).interval_ns(interval_ns).source(
        &mut script.clone(),
        analyzer,
        &mut output,
    )?;
    Ok(output)
}

/// A table's rows, with their cells joined by spaces.
pub(crate) fn lines(table: &Table) -> Vec<String> {
    let spell = |cell: &perfscope_analyzers::report::Cell<'_>| match (
        cell.as_str(),
        cell.as_u64(),
        cell.as_f64(),
    ) {
        (Some(text), ..) => text.to_owned(),
        (_, Some(whole), _) => whole.to_string(),
        (.., real) => real.map_or("-".into(), |real| real.to_string()),
    };
    table
        .rows()
        .iter()
        .map(|row| row.cells.iter().map(spell).collect::<Vec<_>>().join(" "))
        .collect()
}
