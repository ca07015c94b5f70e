//! An exporter on loopback, and the means to steer its stand-in and scrape it.

use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use perfscope_testkit::{Run, Running, TempDir, Workload, patience, scratch, wait_until};

pub(crate) const TOTAL: &str = r#"mem_bandwidth_gbps{scope="system",kind="total"}"#;

pub(crate) fn stand_in() -> PathBuf {
    Workload::c("stand-in", include_str!("stand_in.c")).build()
}

pub(crate) struct Exporter {
    pub(crate) process: Running,
    pub(crate) address: String,
    folder: TempDir,
}

impl Exporter {
    pub(crate) fn start(tool: &Path, mode: &str, options: &[&str]) -> Self {
        let folder = scratch();
        let steering = folder.path().join("mode");
        fs::write(&steering, mode).unwrap();
        // Under nohup, as operators start it: the tool must not inherit the ignored SIGHUP.
        let run = Run::new("nohup").arg(env!("CARGO_BIN_EXE_perfscope"));
        let run = run.words("amd-pcm --addr 127.0.0.1 --port 0").args(options);
        let process = run.env("AMDUPROF_BIN", tool).env("STAND_IN_MODE", steering).spawn();
        let address =
            between(&process.wait_for_stderr("/metrics"), "http://", "/metrics").to_owned();
        Self { process, address, folder }
    }

    pub(crate) fn steer(&self, mode: &str) {
        fs::write(self.folder.path().join("mode"), mode).unwrap();
    }

    pub(crate) fn scrape(&self) -> String {
        request(&self.address, "GET /metrics", "").unwrap()
    }

    /// Waits for one scrape in which every named series has its value, or is absent.
    #[track_caller]
    pub(crate) fn wait_for(&self, expected: &[(&str, Option<f64>)]) -> String {
        let mut text = String::new();
        wait_until(&format!("the metrics show {expected:?}"), || {
            text = self.scrape();
            expected.iter().all(|(series, expected)| value(&text, series) == *expected)
        });
        text
    }
}

pub(crate) fn value(metrics: &str, series: &str) -> Option<f64> {
    metrics
        .lines()
        .find_map(|line| line.strip_prefix("amd_uprof_")?.strip_prefix(series)?.trim().parse().ok())
}

pub(crate) fn between<'a>(text: &'a str, before: &str, after: &str) -> &'a str {
    text.split_once(before).and_then(|(_, rest)| rest.split_once(after)).unwrap().0
}

/// The body of a reply with status 200. Any other reply is the error.
pub(crate) fn request(address: &str, line: &str, form: &str) -> io::Result<String> {
    let mut socket = TcpStream::connect(address)?;
    socket.set_read_timeout(Some(patience()))?;
    let kind = "Content-Type: application/x-www-form-urlencoded";
    socket.write_all(
        format!("{line} HTTP/1.0\r\n{kind}\r\nContent-Length: {}\r\n\r\n{form}", form.len())
            .as_bytes(),
    )?;
    let mut reply = String::new();
    socket.read_to_string(&mut reply)?;
    match reply.split_once("\r\n\r\n") {
        Some((head, body)) if head.split(' ').nth(1) == Some("200") => Ok(body.to_owned()),
        _ => Err(io::Error::other(reply)),
    }
}
