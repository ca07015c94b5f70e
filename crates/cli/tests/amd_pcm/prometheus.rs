//! The files in `deploy/amd-pcm`, against a real Prometheus.

use std::collections::BTreeSet;
use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use perfscope_amd_pcm::{Event, Latest, Parser};
use perfscope_testkit::{Run, Value, require, scratch, wait_until};

use crate::amd_pcm::rig::{Exporter, TOTAL, between, request, stand_in};

fn deployed(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/amd-pcm").join(name)
}

#[test]
fn promtool_accepts_the_metrics_the_rules_and_the_configuration() {
    require!(program("cc"), program("promtool"));
    let metrics =
        Exporter::start(&stand_in(), "stream", &["--all-metrics"]).wait_for(&[(TOTAL, Some(15.0))]);
    Run::new("promtool").words("check metrics").stdin(metrics).success();
    Run::new("promtool").words("check rules").arg(deployed("alerts.yml")).success();
    Run::new("promtool").words("check config").arg(deployed("prometheus.yml")).success();
}

#[test]
fn promtool_reads_the_metrics_of_any_heading() {
    require!(program("promtool"));
    let headings = ["2nd \"mem\" \\n", "x\x01y", "x y", "x_y", "é", "ü", "up", "Mem Bw (GiB/s)"];
    let latest = Latest::new(Duration::MAX).all_metrics(true);
    let report = format!(
        "Metric,Package-0,\"odd \\ scope\"\n{}",
        headings.map(|heading| { format!("{heading},1e-7,1.7e308\n") }).concat()
    );
    Parser::new().push(report.as_bytes(), |event| {
        if let Event::Samples(samples) = event {
            latest.update(samples);
        }
    });
    let text = latest.to_prometheus();
    let series = text.lines().filter_map(|line| line.split_once("} ")).map(|(series, _)| series);
    assert_eq!(series.collect::<BTreeSet<_>>().len(), 2 * headings.len() + 2, "{text}");
    Run::new("promtool").words("check metrics").stdin(text).success();
}

#[test]
fn every_query_of_both_dashboards_returns_data() {
    require!(program("cc"), program("prometheus"));
    let hosts = [(); 2].map(|()| Exporter::start(&stand_in(), "stream", &[]));
    let folder = scratch();
    let config = fs::read_to_string(deployed("prometheus.yml")).unwrap().replace("5s", "500ms");
    let config = config
        .replace("epyc-01.example.com:9836", &hosts[0].address)
        .replace("epyc-02.example.com:9836", &hosts[1].address);
    assert!(!config.contains("example.com"), "only loopback may be scraped");
    fs::write(folder.path().join("prometheus.yml"), config).unwrap();
    fs::copy(deployed("alerts.yml"), folder.path().join("alerts.yml")).unwrap();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let options = format!(
        "--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address={address}"
    );
    let _prometheus = Run::new("prometheus").words(&options).current_dir(&folder).spawn();

    let query = |expression: &str| -> Vec<Value> {
        let expression = expression.replace("$host", &hosts[0].address).replace("$scope", "system");
        let form: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let reply =
            request(&address, "POST /api/v1/query", &format!("query={form}")).unwrap_or_default();
        let reply: Value = serde_json::from_str(&reply).unwrap_or_default();
        reply["data"]["result"].as_array().cloned().unwrap_or_default()
    };
    wait_until("both hosts are scraped", || query("amd_uprof_total_mem_bw_gbps").len() == 2);

    let mut answers = Vec::new();
    for name in ["cluster", "host"] {
        let dashboard: Value =
            serde_json::from_slice(&fs::read(deployed(&format!("grafana/{name}.json"))).unwrap())
                .unwrap();
        assert_eq!(dashboard["uid"], format!("amduprof-{name}-memory"));
        for variable in dashboard["templating"]["list"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|v| v["type"] == "query")
        {
            let (series, label) =
                between(variable["query"].as_str().unwrap(), "label_values(", ")")
                    .rsplit_once(", ")
                    .unwrap();
            assert!(query(series)[0]["metric"][label].is_string(), "{variable}");
        }
        for panel in dashboard["panels"].as_array().unwrap() {
            let mut values = Vec::new();
            for expression in panel["targets"]
                .as_array()
                .unwrap()
                .iter()
                .map(|target| target["expr"].as_str().unwrap())
            {
                let results = query(expression);
                assert!(!results.is_empty(), "no data for {expression}");
                values.extend(
                    results.iter().map(|result| result["value"][1].as_str().unwrap().to_owned()),
                );
            }
            answers.push(format!(
                "{name} {}: {}",
                panel["title"].as_str().unwrap(),
                values.join(" ")
            ));
        }
    }
    let expected = [
        "cluster Total: 30",
        "cluster Hosts up: 2",
        "cluster Hosts: 15 15 10 10 5 5 3 3 1 1",
        "host Read and write: 10 5",
        "host Local against remote DRAM: 8 4 2 1",
    ];
    for answer in expected {
        assert!(answers.iter().any(|found| found == answer), "{answer} is not in {answers:#?}");
    }
}
