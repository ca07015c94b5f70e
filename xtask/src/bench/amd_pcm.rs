//! The AMD exporter's memory, and its scrapes while the tool streams and while it hangs.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use perfscope_testkit::{Run, Workload, wait_until};

use crate::measure::{Bench, median};

const STAND_IN: &str = include_str!("../../../crates/cli/tests/amd_pcm/stand_in.c");
const SCRAPES: usize = 2000;

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let mode = bench.scratch("stand-in-mode");
    fs::write(&mode, "stream")?;
    let exporter =
        Run::new(bench.binary()?).words("amd-pcm --addr 127.0.0.1 --port 0 --staleness 600");
    let tool = Workload::c("stand-in", STAND_IN).build();
    let exporter = exporter.env("AMDUPROF_BIN", tool).env("STAND_IN_MODE", &mode).spawn();
    let log = exporter.wait_for_stderr("/metrics");
    let address = log
        .split_once("http://")
        .and_then(|(_, url)| url.split('/').next())
        .context("no address was logged")?;
    wait_until("the first sample is served", || scrape(address).is_ok());

    for (word, state) in [("stream", "streams"), ("stall", "hangs")] {
        fs::write(&mode, word)?;
        let times = (0..SCRAPES).map(|_| scrape(address)).collect::<Result<Vec<_>>>()?;
        // A scrape that waited for the tool would take its 50 ms period, or for ever.
        bench.at_most(
            &format!("amd-pcm: median scrape while the tool {state}"),
            median(times.clone()),
            5.0,
            "ms",
        );
        let slowest = times.into_iter().fold(0.0, f64::max);
        bench
            .note(&format!("amd-pcm: slowest of those {SCRAPES}"), format_args!("{slowest:.2} ms"));
    }

    let status = fs::read_to_string(format!("/proc/{}/status", exporter.pid()))?;
    let peak = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<f64>().ok()
    });
    bench.at_most(
        "amd-pcm: peak resident memory",
        peak.context("no VmHWM")? * 1024.0 / 1e6,
        10.0,
        "MB",
    );
    exporter.interrupt().success();
    Ok(())
}

/// Milliseconds from connecting to the end of a reply with the stand-in's value.
fn scrape(address: &str) -> Result<f64> {
    let (start, mut reply) = (Instant::now(), String::new());
    let mut socket = TcpStream::connect(address)?;
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    socket.read_to_string(&mut reply)?;
    ensure!(
        reply.contains("kind=\"total\"} 15\n"),
        "the stand-in's bandwidth is missing from\n{reply}"
    );
    Ok(start.elapsed().as_secs_f64() * 1e3)
}
