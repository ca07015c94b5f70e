//! The small program that most tests name, and ways to rework it.

use std::fs;
use std::path::{Path, PathBuf};

use perfscope_symbols::{Binary, DebugSearch, Symbolizer};
use perfscope_testkit::{Run, Running, Workload};

/// `inner` is inlined into `middle`, and that into `outer`. It prints the address of `outer` and waits.
const NESTED: &str = r#"#include <stdio.h>
#include <unistd.h>
volatile int sink;
static inline __attribute__((always_inline)) void inner(void) { sink = 1; }
static inline __attribute__((always_inline)) void middle(void) { inner(); sink = 2; }
static __attribute__((noinline, used)) void OUTER(void) { middle(); sink = 3; }
int main(void) {
    OUTER();
    printf("%lx\n", (unsigned long)OUTER);
    fflush(stdout);
    return read(0, (void *)&sink, 1);
}
"#;

/// What [`chain_at`] gives at the first instruction of `outer`.
pub(crate) const CHAIN: [&str; 3] = ["inner:4", "middle:5", "outer:6"];

pub(crate) fn nested_as(function: &str) -> Workload {
    Workload::c("nested", NESTED)
        .no_default_flags()
        .flags(["-O2", "-g", "-fcf-protection=none", "-Wl,--build-id"])
        .flag(format!("-DOUTER={function}"))
}

pub(crate) fn nested() -> Workload {
    nested_as("outer")
}

pub(crate) fn copy_to(file: &Path, folder: &Path, name: &str) -> PathBuf {
    let copy = folder.join(name);
    fs::create_dir_all(copy.parent().unwrap()).unwrap();
    // Had we the file open for writing, a child of another test could inherit it and make it busy.
    Run::new("cp").arg(file).arg(&copy).success();
    copy
}

pub(crate) fn shell(folder: &Path, script: &str) -> String {
    Run::new("sh").args(["-ec", script]).current_dir(folder).success().stdout
}

pub(crate) fn open(path: impl AsRef<Path>) -> Binary {
    Binary::open_with(path, DebugSearch::beside_binary()).unwrap()
}

pub(crate) fn address_of_outer(path: &Path) -> u64 {
    open(path).functions_named("outer")[0].address
}

pub(crate) fn chain_at(binary: &mut Binary, address: u64) -> Vec<String> {
    let frames = binary.resolve(address);
    frames
        .iter()
        .map(|frame| format!("{}:{}", frame.name().unwrap_or("?"), frame.line().unwrap_or(0)))
        .collect()
}

/// Starts a program that prints an address, and returns it with that address.
pub(crate) fn start(run: Run) -> (Running, u64) {
    let running = run.pipe_stdin().spawn();
    let address =
        u64::from_str_radix(running.wait_for_stdout("\n").lines().next().unwrap(), 16).unwrap();
    (running, address)
}

pub(crate) fn live() -> Symbolizer {
    Symbolizer::builder().live(true).search(DebugSearch::beside_binary()).build()
}

pub(crate) fn name_at(symbolizer: &mut Symbolizer, pid: u32, address: u64) -> String {
    symbolizer.resolve(symbolizer.locate(pid, address)).function().name().unwrap_or("?").to_owned()
}
