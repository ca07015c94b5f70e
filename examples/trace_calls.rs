//! Prints the files that a command looks for in vain, and then where its I/O goes.
//!
//! Run it as root with a command, or with none for one that reads a file and misses another.

#![allow(clippy::print_stdout)]

use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::requests::IoTimes;
use perfscope_analyzers::{Analyzer, CallTrace, Run};
use perfscope_core::{Error, ErrorKind, Target};

fn main() -> Result<(), Error> {
    let mut command: Vec<_> = std::env::args_os().skip(1).collect();
    if command.is_empty() {
        command =
            ["sh", "-c", "read line < /etc/passwd; test ! -e /no/such/file"].map(Into::into).into();
    }
    let mut misses = CallTrace::new().calls("%file".parse()?).only_failed(true);
    let mut files = IoTimes::new().by_peer(false);
    for analyzer in [&mut misses as &mut dyn Analyzer, &mut files] {
        // eBPF reads the paths. Where it cannot run, a notice says so and they are shown as unknown.
        let mut output = Renderer::new(std::io::stdout(), Format::Text);
        match Run::new(Target::command(&command)).live(analyzer, &mut output) {
            Err(error) if error.kind() == ErrorKind::Permission => println!("{error}"),
            other => drop(other?),
        }
    }
    Ok(())
}
