//! Samples a Python program, and counts the samples by the line of Python that was running.
//!
//! `cargo run --example python_stacks -- python3 app.py`, as root.
#![allow(clippy::print_stdout)]

use std::collections::BTreeMap;

use perfscope_analyzers::{Collected, CpuProfile, Run};
use perfscope_core::Target;

fn main() -> perfscope_core::Result<()> {
    let mut command: Vec<_> = std::env::args_os().skip(1).collect();
    if command.is_empty() {
        let script = "def square(n):\n    return n * n\nsum(map(square, range(2_000_000)))";
        command = ["python3", "-c", script].map(Into::into).into();
    }

    // Any analyzer that takes user stacks gets a language's frames in them.
    let mut output = Collected::default();
    Run::new(Target::command(command)).live(&mut CpuProfile::new(997).stacks(true), &mut output)?;

    let mut lines = BTreeMap::<_, u64>::new();
    for profile in output.reports.iter().flat_map(|report| report.profiles()) {
        let frames: Vec<_> = profile.frames().collect();
        for stack in profile.stacks() {
            let mut frames = stack.frames.iter().map(|id| frames[id.index()]);
            if let Some(frame) = frames.find(|frame| frame.kind.is_language()) {
                let [file, name] =
                    [&frame.file, &frame.name].map(|text| String::from_utf8_lossy(text));
                *lines.entry(format!("{name} at {file}:{}", frame.line)).or_default() +=
                    stack.weight;
            }
        }
    }
    lines.iter().for_each(|(line, samples)| println!("{samples:6} {line}"));
    output.notices.iter().for_each(|notice| println!("{notice}"));
    Ok(())
}
