//! Reads a report of AMDuProfPcm, prints its memory figures, and shows them as Prometheus would scrape them.
//!
//!     cargo run --example amd_bandwidth -- report.csv
#![allow(clippy::print_stdout)]

use std::error::Error;
use std::time::Duration;

use perfscope_amd_pcm::{Event, Latest, Parser};

/// Synthetic, for when no file is given.
const REPORT: &str = "\
Sample interval (ms):,4000
DF METRICS,,,,
Package-0,,Package-1,,
Total Mem RdBw (GB/s),Total Mem WrBw (GB/s),Total Mem RdBw (GB/s),Total Mem WrBw (GB/s),
80.50,20.25,10.00,2.50,
a line that is not a sample
84.00,21.00,11.50,3.00,
";

fn main() -> Result<(), Box<dyn Error>> {
    let report = match std::env::args_os().nth(1) {
        Some(path) => std::fs::read(path)?,
        None => REPORT.into(),
    };

    let latest = Latest::new(Duration::from_secs(15));
    let on_event = |event: Event<'_>| match event {
        Event::Samples(samples) => {
            latest.update(samples);
            for sample in samples {
                if let (Some(value), metric) = (sample.value, &sample.metric) {
                    println!(
                        "{} {} {}: {value} {}",
                        sample.index, metric.scope, metric.name, metric.unit
                    );
                }
            }
        }
        Event::BadLine(line) => println!("skipped {line}"),
        _ => {}
    };

    // A pipe would deliver it in pieces. Where they end makes no difference.
    let mut parser = Parser::new();
    report.chunks(50).for_each(|chunk| parser.push(chunk, on_event));
    parser.finish(on_event)?;

    println!(
        "\nsample interval: {:?}\n\n{}",
        parser.preamble().sample_interval(),
        latest.to_prometheus()
    );
    Ok(())
}
