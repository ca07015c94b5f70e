//! Puts a uprobe on one of its own functions, and reads that function's argument from a child.
//!
//! It needs root. With DWARF (`debug = true`), `weigh(grams)` would name the parameter itself.
#![allow(clippy::print_stdout)]

use std::hint::black_box;

use perfscope_analyzers::probes::InstalledProbes;
use perfscope_core::{EventKind, EventRequest, LiveSource, Source, Target};

#[inline(never)]
extern "C" fn weigh(grams: u32) -> u32 {
    black_box(grams)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    if std::env::args().nth(1).as_deref() == Some("child") {
        black_box([250, 500, 750].map(|grams| weigh(black_box(grams))));
        return Ok(());
    }
    let program = std::env::current_exe()?;
    let probe = format!("uprobe:add_uprobe::weigh(grams=arg1:u32)@{}", program.display());
    let mut requests = [EventRequest::new(EventKind::Probe(probe))];
    let target = Target::command([program.into_os_string(), "child".into()]);

    // Locals drop in reverse, so the source closes its event before the probe is removed.
    let _probes = InstalledProbes::install_for(&mut requests, &target)?;
    let mut source = LiveSource::builder(target).open(&requests)?;

    let format = source.catalog().events.iter().find_map(|event| event.format.clone());
    let grams = format.ok_or("the probe has no format")?.int_field("grams")?;
    let totals = source.for_each(|event| println!("weigh({})", grams.read(event.payload)))?;
    println!("{} calls, {} lost", totals.events, totals.lost);
    Ok(())
}
