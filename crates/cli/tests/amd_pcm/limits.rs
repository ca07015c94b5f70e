//! The caps of docs/limits.md on AMDuProfPcm's output and on serving it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use perfscope_amd_pcm::exporter::Server;
use perfscope_amd_pcm::{Event, Latest, Metric, Parser, Sample, Scope};
use perfscope_testkit::{patience, within};

use crate::amd_pcm::rig::{request, value};

/// The samples, and why lines were skipped.
fn parse(parser: &mut Parser, text: &str) -> (Vec<Sample>, Vec<String>) {
    let (mut samples, mut reasons) = (Vec::new(), Vec::new());
    parser.push(text.as_bytes(), |event| match event {
        Event::Samples(more) => samples.extend_from_slice(more),
        Event::BadLine(line) => reasons.push(line.to_string()),
        _ => {}
    });
    (samples, reasons)
}

#[test]
fn a_line_past_a_cap_is_skipped_and_the_next_is_read() {
    within(64, 60, || {
        for (line, reason) in [
            ("9".repeat((8 << 20) + 1), "it is longer than 8 MiB"),
            (",".repeat(200_000) + "1", "it has more than 200000 cells"),
            ("h".repeat(257) + ",1", "it does not begin with a metric's name"),
        ] {
            let text = format!("Metric,System\n{line}\nMetric,System\n{},7\n", "h".repeat(256));
            let (samples, reasons) = parse(&mut Parser::new(), &text);
            assert_eq!((samples.len(), samples[0].value), (1, Some(7.0)));
            assert_eq!(reasons, [format!("line 2: {reason}")]);
        }
    });
}

#[test]
fn tables_and_facts_past_their_caps_are_not_kept() {
    within(64, 60, || {
        let tables: String = (0..=16_384).map(|core| format!("Metric,Core{core}\nA,1\n")).collect();
        let (samples, reasons) = parse(&mut Parser::new(), &tables);
        assert_eq!((samples.len(), reasons.len()), (16_384, 2));
        assert!(reasons[0].ends_with("more than 16384 different tables"), "{reasons:?}");

        let facts: String = (0..300).map(|number| format!("Fact {number}:,x\n")).collect();
        let mut parser = Parser::new();
        parse(&mut parser, &format!("Long:,{}\n{facts}", "x".repeat(4093)));
        assert_eq!((parser.preamble().facts().count(), parser.preamble().get("Long")), (256, None));
    });
}

#[test]
fn series_past_the_cap_are_dropped_and_counted() {
    within(256, 120, || {
        let sample = parse(&mut Parser::new(), "Metric,System\nMem,1\n").0.remove(0);
        let of_core = |core| {
            let mut sample = sample.clone();
            sample.metric = Arc::new(Metric::new("", Scope::Core(core), "Mem"));
            // Those with no value take a place, but no time to print.
            sample.value = (core >= 199_999).then_some(1.0);
            sample
        };
        let latest = Latest::new(Duration::MAX);
        latest.update(&(0..=200_000).map(of_core).collect::<Vec<_>>());
        let text = latest.to_prometheus();
        let values =
            [r#"mem{scope="core199999"}"#, r#"mem{scope="core200000"}"#, "parse_errors_total"];
        assert_eq!(values.map(|series| value(&text, series)), [Some(1.0), None, Some(1.0)]);
    });
}

#[test]
fn the_oldest_client_makes_room_and_a_long_request_is_refused() {
    within(64, 120, || {
        static STOP: AtomicBool = AtomicBool::new(false);
        let server = Server::bind("127.0.0.1:0").unwrap();
        let address = server.address().unwrap().to_string();
        let serving = std::thread::spawn(move || server.serve(&Latest::new(Duration::MAX), &STOP));
        let answer = |mut socket: &TcpStream, bytes: &[u8]| {
            let mut reply = String::new();
            socket.set_read_timeout(Some(patience())).unwrap();
            socket.write_all(bytes).unwrap();
            socket.read_to_string(&mut reply).unwrap();
            reply
        };
        let idle: Vec<_> = (0..64).map(|_| TcpStream::connect(&address).unwrap()).collect();
        request(&address, "GET /metrics", "").unwrap();
        assert_eq!(answer(&idle[0], b""), "");
        let long = format!("GET /{}", "a".repeat((16 << 10) - "GET /".len()));
        assert!(answer(&idle[1], long.as_bytes()).starts_with("HTTP/1.1 431 "));
        STOP.store(true, Ordering::Relaxed);
        serving.join().unwrap().unwrap();
    });
}
