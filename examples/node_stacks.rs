//! Samples a Node.js program, and counts the samples by the JavaScript functions that were running.
//!
//! `cargo run --example node_stacks -- node app.js`, as root.
#![allow(clippy::print_stdout)]

use std::collections::BTreeMap;

use perfscope_analyzers::{Collected, CpuProfile, Run};
use perfscope_core::Target;

fn main() -> perfscope_core::Result<()> {
    let mut command: Vec<_> = std::env::args_os().skip(1).collect();
    if command.is_empty() {
        // V8 soon inlines `root` into `sum`. It is a frame of its own all the same.
        let script = "function root(n) { return Math.sqrt(Math.sqrt(n)); }
            function sum(n) { let s = 0; while (n--) s += root(n); return s; }
            sum(3e7);";
        command = ["node", "-e", script].map(Into::into).into();
    }

    let mut output = Collected::default();
    Run::new(Target::command(command)).live(&mut CpuProfile::new(997).stacks(true), &mut output)?;

    let mut calls = BTreeMap::<_, u64>::new();
    for profile in output.reports.iter().flat_map(|report| report.profiles()) {
        let frames: Vec<_> = profile.frames().collect();
        for stack in profile.stacks() {
            let all = stack.frames.iter().map(|id| frames[id.index()]);
            let own = all.filter(|frame| frame.kind.is_language());
            let mut names = own.map(|frame| String::from_utf8_lossy(&frame.name));
            if let (Some(callee), Some(caller)) = (names.next(), names.next()) {
                *calls.entry(format!("{callee}, called by {caller}")).or_default() += stack.weight;
            }
        }
    }
    calls.iter().for_each(|(call, samples)| println!("{samples:6} {call}"));
    output.notices.iter().for_each(|notice| println!("{notice}"));
    Ok(())
}
