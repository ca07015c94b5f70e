//! Builds a report by hand, prints it, and exports it as a web page and a flame graph.
//!
//! `cargo run --example export_report -- FOLDER` keeps the files. The numbers are synthetic.
#![allow(clippy::print_stdout)]

use std::error::Error;
use std::path::PathBuf;

use perfscope_analyzers::export::Exporter;
use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::report::{
    Column, Frame, FrameKind, HeatMap, Histogram, Profile, Report, Table, Unit,
};
use perfscope_analyzers::row;

fn main() -> Result<(), Box<dyn Error>> {
    // A histogram gives the table its percentiles, and a heat map shows when the slow ones came.
    let mut latency = Histogram::new();
    let mut heat_map = HeatMap::new("read latency", Unit::Nanoseconds);
    for request in 0..10_000u64 {
        let stalled = (6000..6300).contains(&request);
        let nanos = (80_000 + request * 7919 % 40_000) * if stalled { 50 } else { 1 };
        latency.record(nanos);
        heat_map.record(request * 1_000_000, nanos);
    }
    let mut table = Table::new("request").column(Column::key("kind")).latency_columns();
    table.push_latency(row!["read"], &latency);

    // Stacks are given leaf first, with the task's name last.
    let mut profile = Profile::new("CPU time", Unit::Samples);
    let (main, task) = (Frame::new("main"), Frame::task("server"));
    profile.add_frames([Frame::new("parse"), main.clone(), task.clone()], 750);
    profile.add_frames([Frame::new("vfs_read").kind(FrameKind::Kernel), main, task], 250);

    let report = Report::new().with(table).with(profile).with(heat_map);
    for format in [Format::Text, Format::Json] {
        Renderer::new(std::io::stdout(), format).histograms(true).report(&report)?;
    }

    let keep = std::env::args_os().nth(1).map(PathBuf::from);
    let folder = keep.clone().unwrap_or_else(std::env::temp_dir);
    for extension in ["html", "svg"] {
        let path = folder.join(format!("report-{}.{extension}", std::process::id()));
        let mut exporter = Exporter::new(&path)?.title("A made-up server");
        exporter.report(&report)?;
        exporter.finish()?;
        println!("{}: {} bytes", path.display(), path.metadata()?.len());
        if keep.is_none() {
            std::fs::remove_file(path)?;
        }
    }
    Ok(())
}
