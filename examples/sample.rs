//! Samples where a program is, 997 times a second, and counts the samples by privilege level.
//!
//! `cargo run --example sample -- COMMAND...`; an ordinary user sees user code only.
#![allow(clippy::print_stdout)]

use perfscope_core::{EventRequest, LiveSource, Privilege, Target};

fn main() -> perfscope_core::Result<()> {
    let mut command: Vec<_> = std::env::args_os().skip(1).collect();
    if command.is_empty() {
        command = ["sh", "-c", "head -c 50M /dev/zero | cksum"].map(Into::into).into();
    }

    // The command is forked now and runs once the events are open. Its children are followed too.
    let mut source =
        LiveSource::builder(Target::command(command)).open(&[EventRequest::cpu_time(997)])?;

    let (mut user, mut kernel) = (0, 0);
    let totals = source.for_each(|sample| match sample.privilege {
        Privilege::User => user += 1,
        _ => kernel += 1,
    })?;

    // A profile means little without what it missed.
    println!("{user} samples in user code, {kernel} in the kernel, {} lost", totals.lost);
    Ok(())
}
