//! Refuses to trust a result that lacks events, by looking at the codes of a run's notices.

#![allow(clippy::print_stdout)]

use perfscope_analyzers::{Collected, Run, Trace, TypedEvent};
use perfscope_core::{Error, Loss, Script, Target};

fn main() -> Result<(), Error> {
    // A script stands in for the kernel: one event, and then a gap of three.
    let mut source = Script::default();
    source.define("app:request", &["id"])?;
    source.event("app:request", 1_000, 0, 42, &[("id", 7.into())])?;
    source.lost(Loss::new(1_000, 2_000, 0, 3));

    let mut analyzer = Trace::new(TypedEvent::parse_list("app:request", "trace", &[])?);
    let mut output = Collected::default();
    Run::new(Target::machine()).source(&mut source, &mut analyzer, &mut output)?;

    for notice in &output.notices {
        // The code stays the same in every release. The words may not.
        match notice.code() {
            "events_lost" => println!("try again with larger rings: {notice}"),
            _ if notice.is_loss() => println!("incomplete: {notice}"),
            _ => println!("note: {notice}"),
        }
    }
    Ok(())
}
