//! Times a command's system calls inside the kernel, with eBPF, so that no call has to be copied out.
//!
//! Run it as root with a command, or with none for `ls /`. Where the kernel has no eBPF, it reads rings.

#![allow(clippy::print_stdout)]

use perfscope_analyzers::in_kernel::InKernel;
use perfscope_analyzers::requests::Syscalls;
use perfscope_analyzers::{Collected, Run};
use perfscope_core::{Error, ErrorKind, Target};

fn main() -> Result<(), Error> {
    let mut command: Vec<_> = std::env::args_os().skip(1).collect();
    if command.is_empty() {
        command = vec!["ls".into(), "/".into()];
    }
    let (mut calls, mut output) = (Syscalls::new(), Collected::default());
    // With verbosity, a notice says which engine was taken, and why.
    let run = Run::new(Target::command(command)).verbosity(1);
    match InKernel::new(&calls).live(run, &mut calls, &mut output) {
        Err(error) if error.kind() == ErrorKind::Permission => println!("{error}"),
        other => drop(other?),
    }

    output.notices.iter().for_each(|notice| println!("{notice}"));
    let Some(table) = output.table("syscall") else { return Ok(()) };
    for row in 0..table.rows().len().min(5) {
        let name = table.get(row, "name").and_then(|cell| cell.as_str()).unwrap_or("?");
        let number = |column| table.get(row, column).and_then(|cell| cell.as_u64()).unwrap_or(0);
        println!("{name}: {} calls, half within {} ns", number("count"), number("p50_ns"));
    }
    Ok(())
}
