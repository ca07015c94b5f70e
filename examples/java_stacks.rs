//! Samples a Java program, and lists the methods that were running most often, each with its caller.
//!
//! `cargo run --example java_stacks -- java -jar app.jar`, as root.
#![allow(clippy::print_stdout)]

use std::collections::BTreeMap;

use perfscope_analyzers::{Collected, CpuProfile, Run};
use perfscope_core::Target;

fn main() -> perfscope_core::Result<()> {
    let mut command: Vec<_> = std::env::args_os().skip(1).collect();
    if command.is_empty() {
        command = ["jdeps", "-s", "-m", "java.sql"].map(Into::into).into();
    }

    // The JVM needs no flag. A method that it has inlined is a frame like any other.
    let mut output = Collected::default();
    Run::new(Target::command(command)).live(&mut CpuProfile::new(997).stacks(true), &mut output)?;

    let mut calls = BTreeMap::<_, u64>::new();
    for profile in output.reports.iter().flat_map(|report| report.profiles()) {
        let frames: Vec<_> = profile.frames().collect();
        for stack in profile.stacks() {
            let frames = stack.frames.iter().map(|id| frames[id.index()]);
            let methods = frames.filter(|frame| frame.kind.is_language()).take(2);
            let names: Vec<_> = methods.map(|frame| String::from_utf8_lossy(&frame.name)).collect();
            if !names.is_empty() {
                *calls.entry(names.join(" from ")).or_default() += stack.weight;
            }
        }
    }
    let mut calls = Vec::from_iter(calls);
    calls.sort_by_key(|&(_, samples)| std::cmp::Reverse(samples));
    calls.iter().take(10).for_each(|(call, samples)| println!("{samples:6} {call}"));
    output.notices.iter().for_each(|notice| println!("{notice}"));
    Ok(())
}
