//! Reads a tracepoint's fields: the programs that a shell starts. It needs root.
#![allow(clippy::print_stdout)]

use perfscope_core::{EventRequest, LiveSource, Target};
use perfscope_tracefs::TraceFs;

fn main() -> perfscope_core::Result<()> {
    // Offsets differ between kernels, so fields are looked up by name, once.
    let format = TraceFs::find_or_mount()?.format("sched", "sched_process_exec")?;
    let (pid, filename) = (format.int_field("pid")?, format.text_field("filename")?);

    let request = EventRequest::tracepoint("sched", "sched_process_exec");
    let mut source =
        LiveSource::builder(Target::command(["sh", "-c", "date | wc -c"])).open(&[request])?;

    // The payload is read in place, in the kernel's ring. Text from a traced program need not be UTF-8.
    let totals = source.for_each(|event| {
        println!(
            "{} runs {}",
            pid.read(event.payload),
            filename.read(event.payload).escape_ascii()
        );
    })?;
    println!("{} events, {} lost", totals.events, totals.lost);
    Ok(())
}
