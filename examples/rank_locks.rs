//! Ranks the locks that a command waits for, and says who held each.
//!
//! Run it as root with a command, or with none for a scripted wait.

#![allow(clippy::print_stdout)]

use perfscope_analyzers::sched::Locks;
use perfscope_analyzers::{Collected, Run};
use perfscope_core::{Error, Script, SideBand, Target};

/// `reader` sleeps on a mutex for 3 ms, until `writer` lets it go.
fn scripted_wait() -> Result<Script, Error> {
    let (enter, exit) = ("syscalls:sys_enter_futex", "syscalls:sys_exit_futex");
    let mut script = Script::default();
    script.define(enter, &["uaddr", "op", "val"])?;
    script.define(exit, &["ret"])?;
    for (tid, name) in [(41, b"reader"), (42, b"writer")] {
        script.side_band(0, SideBand::Name { pid: tid, tid, name, exec: false });
    }
    let mutex = ("uaddr", 0x1000.into());
    script.event(enter, 1_000_000, 0, 41, &[mutex, ("val", 2.into())])?;
    script.event(enter, 3_990_000, 1, 42, &[mutex, ("op", 1.into()), ("val", 1.into())])?;
    script.event(exit, 4_000_000, 0, 41, &[])?;
    Ok(script)
}

fn main() -> Result<(), Error> {
    let command: Vec<_> = std::env::args_os().skip(1).collect();
    let (mut locks, mut output) = (Locks::new(), Collected::default());
    if command.is_empty() {
        Run::new(Target::machine()).source(&mut scripted_wait()?, &mut locks, &mut output)?;
    } else {
        Run::new(Target::command(command)).live(&mut locks, &mut output)?;
    }

    // The columns `waiter` and `holder` have the stacks.
    let Some(table) = output.table("lock") else { return Ok(()) };
    for row in 0..table.rows().len() {
        let text = |column| table.get(row, column).and_then(|cell| cell.as_str()).unwrap_or("?");
        let total_ns = table.get(row, "total_ns").and_then(|cell| cell.as_u64()).unwrap_or(0);
        let (waiter, kind, holder) = (text("comm"), text("kind"), text("holder_comm"));
        println!("{waiter} waited {total_ns} ns for a {kind} that {holder} held");
    }
    Ok(())
}
