//! Counts the machine's task switches in slices of 20 ms that a kernel timer cuts. It needs root.
#![allow(clippy::print_stderr)]

use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::system::Hrcount;
use perfscope_analyzers::{Run, TypedEvent};
use perfscope_core::{ErrorKind, Result, Target};

fn main() -> Result<()> {
    // No switch is sent to us. The kernel counts them, and each tick of the timer carries the count.
    let events = TypedEvent::parse_list("sched:sched_switch", "hrcount", &[])?;
    let mut counts = Hrcount::new(events, 20_000_000)?.per_cpu(true);

    let mut output = Renderer::new(std::io::stdout(), Format::Text);
    match Run::new(Target::machine()).duration_ns(200_000_000).live(&mut counts, &mut output) {
        Err(error) if error.kind() == ErrorKind::Permission => eprintln!("{error}"),
        other => _ = other?,
    }
    output.flush().map_err(|cause| perfscope_core::Error::io("write the output", cause))
}
