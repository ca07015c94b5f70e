//! Lists the system calls of a command that failed, and why.
//!
//! Run it as root with a command, or with none for a few scripted calls.

#![allow(clippy::print_stdout)]

use perfscope_analyzers::requests::Syscalls;
use perfscope_analyzers::{Collected, Run};
use perfscope_core::{Error, Script, Target};

/// Three calls of `openat`, of which two find no file.
fn scripted_calls() -> Result<Script, Error> {
    let mut script = Script::default();
    script.origin_mut().arch = "x86_64".into();
    script.define("raw_syscalls:sys_enter", &["id"])?;
    script.define("raw_syscalls:sys_exit", &["id", "ret"])?;
    for (time_ns, result) in [(1_000, -2), (5_000, -2), (9_000, 3)] {
        let (id, ret) = (("id", 257.into()), ("ret", result.into()));
        script.event("raw_syscalls:sys_enter", time_ns, 0, 42, &[id])?;
        script.event("raw_syscalls:sys_exit", time_ns + 800, 0, 42, &[id, ret])?;
    }
    Ok(script)
}

fn main() -> Result<(), Error> {
    let command: Vec<_> = std::env::args_os().skip(1).collect();
    let (mut calls, mut output) = (Syscalls::new(), Collected::default());
    // The same analyzer runs on the kernel and on any other source.
    if command.is_empty() {
        Run::new(Target::machine()).source(&mut scripted_calls()?, &mut calls, &mut output)?;
    } else {
        Run::new(Target::command(command)).live(&mut calls, &mut output)?;
    }

    let Some(errors) = output.table("error") else { return Ok(()) };
    for row in 0..errors.rows().len() {
        let text = |column| errors.get(row, column).and_then(|cell| cell.as_str()).unwrap_or("?");
        let count = errors.get(row, "count").and_then(|cell| cell.as_u64()).unwrap_or(0);
        println!("{} failed {count} times with {}", text("name"), text("error"));
    }
    Ok(())
}
