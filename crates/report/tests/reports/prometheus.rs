use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};

use perfscope_report::export::{Metrics, PrometheusServer};
use perfscope_report::model::{Column, Report, Table};
use perfscope_report::row;
use perfscope_testkit::{Guard, Run, require, scratch, wait_until, within};

use crate::synthetic;

fn get(address: SocketAddr, path: &str) -> std::io::Result<String> {
    let (mut stream, mut answer) = (TcpStream::connect(address)?, String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    stream.read_to_string(&mut answer).map(|_| answer)
}

fn interval(second: u64, table: Table) -> Report {
    let mut report = Report::new().with(table);
    report.span = Some(second * 1_000_000_000..(second + 1) * 1_000_000_000);
    report
}

#[test]
fn intervals_add_up_and_promtool_accepts_them() {
    require!(program("promtool"));
    let columns = [
        Column::key("le"),
        Column::key("9 Lives"),
        Column::gauge("count"),
        Column::counter("sum(x)"),
    ];
    let mut awkward = Table::new("query").with_columns(columns).column(Column::counter("sum x"));
    awkward.push(row![1, "", 2, -3, 4]);
    let mut metrics = Metrics::new();
    metrics.add(&interval(0, synthetic::syscalls()));
    metrics.add(&synthetic::report().with(awkward));
    let text = metrics.to_string();
    for line in [
        "perfscope_syscall_errors_total{name=\"read\"} 6",
        "perfscope_syscall_seconds_total{name=\"read\"} 2",
        "perfscope_syscall_p99_seconds{name=\"read\"} 0.02",
        "perfscope_syscall_duration_seconds_bucket{name=\"read\",le=\"0.016777215\"} 0",
        "perfscope_syscall_duration_seconds_bucket{name=\"read\",le=\"0.033554431\"} 100",
        "perfscope_query_sum_x{key_le=\"1\"} -3",
        "perfscope_run_lost_total 2",
    ] {
        assert!(text.lines().any(|have| have == line), "no `{line}` in\n{text}");
    }
    Run::new("promtool").words("check metrics").stdin(text).success();

    metrics.add(&interval(8, synthetic::syscalls()).with(synthetic::syscalls()));
    assert!(!metrics.to_string().contains("p99_seconds{"), "one of two readings passed for both");
    metrics.add(&interval(9, synthetic::syscalls()));
    metrics.add(&interval(10, Table::new("other")));
    assert!(!metrics.to_string().contains("p99"), "a gauge outlived its interval");
}

#[test]
fn keys_past_the_cap_keep_the_total_right_and_idle_keys_make_room() {
    let top = |second, keys: std::ops::Range<u64>| {
        let mut table =
            Table::new("top").with_columns([Column::key("pid"), Column::counter("count")]);
        keys.for_each(|pid| _ = table.push(row![pid, 2]));
        interval(second, table)
    };
    let mut metrics = Metrics::new().max_series(10);
    metrics.add(&top(0, 0..1000));
    let text = metrics.to_string();
    assert_eq!(text.matches("perfscope_top_count_total{").count(), 11);
    assert!(text.contains("{pid=\"[other]\"} 1980\n") && text.contains("{table=\"top\"} 990\n"));
    (1..=600).for_each(|second| metrics.add(&top(second, 5000..5001)));
    assert!(metrics.to_string().contains("{pid=\"5000\"} 2\n"));
}

#[test]
fn a_table_has_a_thousand_keys_of_200_characters() {
    within(128, 120, || {
        let mut table = Table::new("top").with_columns([Column::key("k"), Column::counter("n")]);
        let long = "é".repeat(199) + "\"";
        ["a", "b"].into_iter().for_each(|end| _ = table.push(row![format!("{long}{end}"), 4]));
        (1..1003).for_each(|key| _ = table.push(row![key, 1]));
        let mut metrics = Metrics::new();
        metrics.add(&interval(0, table));
        let text = metrics.to_string();
        assert_eq!(text.matches("perfscope_top_n_total{").count(), 1001);
        assert!(text.contains("{k=\"[other]\"} 3\n"));
        assert!(text.contains(&format!("{{k=\"{}\\\"\"}} 8\n", "é".repeat(199))));
    });
}

#[test]
fn a_long_request_is_refused_and_the_oldest_connection_gives_way() {
    within(128, 120, || {
        let server = PrometheusServer::bind(":0", Metrics::new()).unwrap();
        let connect = || TcpStream::connect(server.address()).unwrap();
        let mut idle: Vec<_> = (0..65).map(|_| connect()).collect();
        assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);
        let (mut long, mut status) = (connect(), [0; 12]);
        long.write_all(&[b'x'; 16 << 10]).and_then(|()| long.read_exact(&mut status)).unwrap();
        assert_eq!(&status, b"HTTP/1.1 431");
    });
}

#[test]
fn a_scraper_that_prefers_openmetrics_is_told_which_format_it_gets() {
    let server = PrometheusServer::bind(":0", Metrics::new()).unwrap();
    let (mut stream, mut answer) = (TcpStream::connect(server.address()).unwrap(), String::new());
    let accept = "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5";
    write!(stream, "GET /metrics HTTP/1.1\r\nAccept: {accept}\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    assert!(answer.contains("Content-Type: text/plain; version=0.0.4;"), "{answer}");
    assert!(answer.ends_with("perfscope_reports_total 0\n"), "{answer}");
}

#[test]
fn idle_clients_hold_up_neither_scrapes_nor_the_end() {
    let mut server = PrometheusServer::bind(":0", Metrics::new()).unwrap();
    let address = server.address();
    assert!(address.ip().is_loopback());
    let _idle: Vec<_> = (0..40).map(|_| TcpStream::connect(address).unwrap()).collect();
    server.report(&synthetic::report());
    assert!(get(address, "/metrics?x=1").unwrap().contains("perfscope_run_events_total 100\n"));
    assert!(get(address, "/other").unwrap().starts_with("HTTP/1.1 404"));
    let taken = PrometheusServer::bind(&address.to_string(), Metrics::new()).unwrap_err();
    assert!(taken.to_string().contains("in use"), "{taken}");
    drop(server);
    PrometheusServer::bind(&address.to_string(), Metrics::new()).unwrap();
}

#[test]
fn a_real_prometheus_scrapes_the_histogram() {
    require!(program("prometheus"));
    let mut server = PrometheusServer::bind("127.0.0.1:0", Metrics::new()).unwrap();
    server.report(&synthetic::report());
    let (folder, target) = (scratch(), server.address());
    let config = format!(
        "scrape_configs: [{{job_name: a, scrape_interval: 200ms, static_configs: [{{targets: ['{target}']}}]}}]"
    );
    std::fs::write(folder.path().join("prometheus.yml"), config).unwrap();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let _prometheus = Guard::spawn(
        Command::new("prometheus")
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
            .arg(format!("--web.listen-address={address}"))
            .current_dir(folder.path())
            .stderr(Stdio::null()),
    );
    let query = "/api/v1/query?query=sum(perfscope_syscall_duration_seconds_count)";
    wait_until("Prometheus has all 51 calls", || {
        get(address, query).is_ok_and(|a| a.contains(",\"51\"]"))
    });
}
