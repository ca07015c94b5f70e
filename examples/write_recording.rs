//! Writes a program's own events as perf.data, which `perf script` and every analyzer can read.
//!
//! Run it with a path to keep the file, or with none to read it back and remove it.

#![allow(clippy::print_stdout)]

use std::fs::{self, File};
use std::path::PathBuf;

use perfscope_core::attr::{pmu, software};
use perfscope_core::perf_data::Writer;
use perfscope_core::{Attr, Catalog, CatalogEvent, Event, Origin, SideBand, recording};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let kept = std::env::args_os().nth(1).map(PathBuf::from);
    let temporary = std::env::temp_dir().join(format!("ticks-{}.data", std::process::id()));
    let path = kept.as_ref().unwrap_or(&temporary);

    // The catalog says what the events are. It is written first, so a file that is cut stays readable.
    let tick = CatalogEvent::new("tick", Attr::new(pmu::SOFTWARE, software::CPU_CLOCK));
    let catalog = Catalog::new(vec![tick], Origin::default());
    let mut writer =
        Writer::builder().compress(1).create(File::create(path)?, "ticks", &catalog)?;

    // Time 0 is for what was there before the first event.
    writer.side_band(0, &SideBand::Name { pid: 42, tid: 42, name: b"ticker", exec: false })?;
    for millisecond in 1..=1000 {
        writer.event(&Event::new(0, millisecond * 1_000_000, 0, 42, 42, &[]))?;
    }
    let size = writer.finish(1_000_000_000)?;

    let totals = recording::open(path)?.for_each(|_| {})?;
    println!("{} events in {size} bytes", totals.events);
    if kept.is_none() {
        fs::remove_file(path)?;
    }
    Ok(())
}
