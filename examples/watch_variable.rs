//! Sets a hardware breakpoint on a variable of this program, and counts the writes to it.
#![allow(clippy::print_stdout)]

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use perfscope_analyzers::hardware::{Breakpoints, Watchpoint};
use perfscope_analyzers::{Collected, Run};
use perfscope_core::{Result, Target};

static COUNTER: AtomicU64 = AtomicU64::new(0);

fn main() -> Result<()> {
    std::thread::spawn(|| {
        loop {
            COUNTER.fetch_add(1, Ordering::Relaxed);
            std::thread::sleep(Duration::from_millis(10));
        }
    });

    // The text gives the name, the length and the access. Finding the address is the caller's part.
    let mut point: Watchpoint = "COUNTER/8:w".parse()?;
    point.address = COUNTER.as_ptr() as u64;

    // `Collected` keeps the tables. A `Renderer` would print each hit as well.
    let (mut breakpoints, mut output) = (Breakpoints::new(vec![point]), Collected::default());
    let run = Run::new(Target::process(std::process::id())).duration_ns(200_000_000);
    run.live(&mut breakpoints, &mut output)?;

    let hits = output.table("breakpoint").and_then(|table| table.get(0, "hits")?.as_u64());
    println!("{} writes in 200 ms", hits.unwrap_or(0));
    Ok(())
}
