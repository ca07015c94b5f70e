//! The supervisor and the server.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use perfscope_testkit::{Signal, perfscope, require, scratch, wait_until};

use crate::amd_pcm::rig::{Exporter, TOTAL, between, request, stand_in, value};

const RESTARTS: &str = "process_restarts_total";
const ERRORS: &str = "parse_errors_total";

#[test]
fn health_follows_a_tool_that_streams_stalls_prints_garbage_and_dies() {
    require!(program("cc"));
    let exporter = Exporter::start(&stand_in(), "stall", &["--staleness", "1.5"]);
    let healthy = [("up", Some(1.0)), ("process_running", Some(1.0)), (TOTAL, Some(15.0))];
    exporter.wait_for(&[
        ("up", Some(0.0)),
        ("process_running", Some(1.0)),
        ("snapshot_age_seconds", Some(-1.0)),
    ]);

    exporter.steer("stream");
    let metrics = exporter.wait_for(&healthy);
    assert_eq!(value(&metrics, r#"remote_dram_read_data_bytes_gbps{scope="system"}"#), Some(2.0));
    assert_eq!((value(&metrics, RESTARTS), value(&metrics, ERRORS)), (Some(0.0), Some(0.0)));

    exporter.steer("garbage");
    wait_until("parse errors are counted", || value(&exporter.scrape(), ERRORS) >= Some(2.0));
    exporter.steer("stall");
    let metrics =
        exporter.wait_for(&[("up", Some(0.0)), ("process_running", Some(1.0)), (TOTAL, None)]);
    assert!(value(&metrics, "snapshot_age_seconds") >= Some(1.5));
    exporter.wait_for(&[(RESTARTS, Some(1.0)), ("process_running", Some(1.0))]);
    exporter.process.wait_for_stderr("no sample for 3s");

    exporter.steer("die");
    exporter.wait_for(&[("process_running", Some(0.0))]);
    exporter.steer("stream");
    exporter.process.wait_for_stderr("exit status: 3");
    exporter.process.wait_for_stderr("restarting it in 2s");
    assert_eq!(value(&exporter.wait_for(&healthy), RESTARTS), Some(2.0));
}

#[test]
fn one_sample_arrives_from_a_tool_that_never_flushes() {
    require!(program("cc"));
    let exporter = Exporter::start(&stand_in(), "once", &["--dump-raw"]);
    exporter.wait_for(&[(TOTAL, Some(15.0)), (RESTARTS, Some(0.0))]);
    exporter.process.wait_for_stdout("Profiling started.\n15.00,8.00,");
}

#[test]
fn arguments_reach_the_tool_untouched_by_a_shell() {
    require!(program("cc"));
    let cases: [(&[&str], &str); 4] = [
        (&[], "[-m] [memory] [-a] [-t] [1000] [--msr] [--verbose]"),
        (
            &["--extra-args", "-A package", "--no-msr"],
            "[-m] [memory] [-t] [1000] [--verbose] [-A] [package]",
        ),
        (
            &["--metric", "ipc,l3", "--interval", "250", "--no-verbose-tool"],
            "[-m] [ipc,l3] [-a] [-t] [250] [--msr]",
        ),
        (
            &["--extra-args=-c 'a b' $HOME;x *"],
            "[-m] [memory] [-t] [1000] [--msr] [--verbose] [-c] [a b] [$HOME;x] [*]",
        ),
    ];
    for (options, expected) in cases {
        let log = Exporter::start(&stand_in(), "stall", options).process.wait_for_stderr("no more");
        assert_eq!(between(&log, " with ", " and no more"), expected);
    }
}

#[test]
fn the_tool_never_outlives_the_exporter_even_behind_a_wrapper() {
    require!(program("cc"));
    let folder = scratch();
    let wrapper = folder.path().join("wrapper");
    fs::write(&wrapper, format!("#!/bin/sh\n{} \"$@\"\nexit\n", stand_in().display())).unwrap();
    fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755)).unwrap();
    for tool in [stand_in(), wrapper] {
        for (signal, code) in [(Signal::TERM, Some(0)), (Signal::KILL, None)] {
            let process = Exporter::start(&tool, "stall", &[]).process;
            let stat =
                format!("/proc/{}/stat", between(&process.wait_for_stderr("no more"), "pid ", " "));
            process.signal(signal);
            assert_eq!(process.wait().status.code(), code);
            wait_until("the tool is gone", || {
                fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") Z "))
            });
        }
    }
}

#[test]
fn idle_and_confused_clients_do_not_keep_a_scrape_out() {
    require!(program("cc"));
    let exporter = Exporter::start(&stand_in(), "stream", &[]);
    let connect = |bytes: &[u8]| {
        let mut socket = TcpStream::connect(&exporter.address).unwrap();
        socket.write_all(bytes).unwrap();
        socket
    };
    let _idle: Vec<_> = (0..100).map(|_| connect(b"GET /metr")).collect();
    exporter.wait_for(&[(TOTAL, Some(15.0))]);
    let mut reply = String::new();
    connect(b"\x16\x03\x01 not http\r\n\r\n").read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 400 "), "{reply}");
    for (line, status) in [("GET /other", " 404 "), ("POST /metrics", " 405 ")] {
        assert!(request(&exporter.address, line, "").unwrap_err().to_string().contains(status));
    }
    let port = exporter.address.rsplit(':').next().unwrap();
    perfscope!("amd-pcm", "--addr", "127.0.0.1", "--port", port).exits(1).says("choose another");
}

#[test]
fn mistakes_are_explained() {
    let run = |options| perfscope!("amd-pcm", "--addr", "127.0.0.1", "--port", "0").words(options);
    run("--amduprof-bin /no/such/tool").exits(127).says("/no/such/tool").says("--amduprof-bin");
    run("--extra-args 'open").exits(2).says("inside a quote");
    run("--staleness 0").exits(2).says("above 0");
    run("--interval 5days").exits(2).says("--interval");
    run("--format json").exits(2).says("--parse-file");
    run("--source perf --metric ipc").exits(2).says("memory and umc");
    run("--source perf --no-msr").exits(2).says("does not run");
}
