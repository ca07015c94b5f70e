//! Pushes a program's events to a socket and pulls them from there, as two hosts would. It needs root.

use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::{Collected, Run, Trace, TypedEvent};
use perfscope_core::forward::LinkOptions;
use perfscope_core::{Result, Target};

/// Traces `sched_process_exec` with one more attribute: `push` or `pull`.
fn trace(attribute: &str) -> Result<Trace> {
    // Between hosts this would be HOST:PORT, or a guest's virtio port.
    let socket = std::env::temp_dir().join(format!("events-{}.sock", std::process::id()));
    let event = format!("sched:sched_process_exec//{attribute}=\"unix:{}\"/", socket.display());
    Ok(Trace::new(TypedEvent::parse_list(&event, "trace", &[])?))
}

fn main() -> Result<()> {
    // The pusher holds its command back until somebody pulls.
    let pusher = std::thread::spawn(|| {
        let run = Run::new(Target::command(["sh", "-c", "ls > /dev/null; date > /dev/null"]));
        let run = run.link(LinkOptions::default().wait(true));
        run.live(&mut trace("push")?, &mut Collected::default())
    });

    // The puller opens nothing in its own kernel. It learns the event's format from the stream, measures
    // the other clock, and ends when the stream does.
    let mut output = Renderer::new(std::io::stdout(), Format::Text);
    let pulled = Run::new(Target::machine()).live(&mut trace("pull")?, &mut output);

    // If the pusher failed, that is why nothing could be pulled.
    if pulled.is_ok() || pusher.is_finished() {
        pusher.join().expect("the pusher does not panic")?;
    }
    pulled.map(drop)
}
