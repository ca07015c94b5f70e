//! Attaches to a process that is already blocked, and shows where. It needs root.

use std::error::Error;
use std::process::{Command, Stdio};
use std::time::Duration;

use perfscope_analyzers::report::Cell;
use perfscope_analyzers::requests::Syscalls;
use perfscope_analyzers::{Collected, Run};
use perfscope_core::Target;

#[allow(clippy::print_stdout)]
fn main() -> Result<(), Box<dyn Error>> {
    // Nothing is written to it, so it fires no event during the run.
    let mut hung = Command::new("cat").stdin(Stdio::piped()).spawn()?;
    std::thread::sleep(Duration::from_millis(100));

    let mut output = Collected::default();
    let run = Run::new(Target::process(hung.id())).duration_ns(200_000_000);
    let outcome = run.live(&mut Syscalls::new(), &mut output);
    // This closes its input first.
    hung.wait()?;
    outcome?;

    let Some(calls) = output.table("unfinished") else { return Ok(()) };
    for row in 0..calls.rows().len() {
        let text = |column| calls.get(row, column).and_then(Cell::as_str).unwrap_or("?");
        println!("{} is still in {}", text("comm"), text("name"));
    }
    Ok(())
}
