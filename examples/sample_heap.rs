//! Estimates what a command leaves on its heap, from one block in every 4 KiB that it allocates.
//!
//! Run it as root with a command, or with none for `ls /usr/bin`. Without `sample_bytes` the answer is exact.

#![allow(clippy::print_stdout)]

use perfscope_analyzers::memory::{Allocator, Kmemleak};
use perfscope_analyzers::probes::Heap;
use perfscope_analyzers::{Collected, Run};
use perfscope_core::{Error, ErrorKind, Target};

fn main() -> Result<(), Error> {
    let mut command: Vec<_> = std::env::args_os().skip(1).collect();
    if command.is_empty() {
        command = vec!["sh".into(), "-c".into(), "ls /usr/bin >/dev/null".into()];
    }
    let mut leaks = Kmemleak::new(Allocator::heap(Heap::of_target()).sample_bytes(4096));
    let mut output = Collected::default();
    match Run::new(Target::command(command)).live(&mut leaks, &mut output) {
        Err(error) if error.kind() == ErrorKind::Permission => println!("{error}"),
        other => drop(other?),
    }

    let Some(table) = output.table("leak") else { return Ok(()) };
    for row in 0..table.rows().len().min(5) {
        let caller = table.get(row, "caller").and_then(|cell| cell.as_str()).unwrap_or("?");
        let number = |column| table.get(row, column).and_then(|cell| cell.as_u64()).unwrap_or(0);
        println!("{caller}: about {} bytes, from {} samples", number("bytes"), number("samples"));
    }
    Ok(())
}
