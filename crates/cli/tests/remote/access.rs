//! Tokens, TLS, limits and options that are refused.

use std::fs;
use std::net::TcpStream;

use perfscope_remote::{CollectorOptions, Token};
use perfscope_testkit::{Run, require, wait_until};

use crate::remote::files::{debuginfod_find, fetched};
use crate::remote::rig::{Place, busy, curl, id, samples, total, uploads};

#[test]
fn host_a_wrong_token_gets_nothing() {
    require!(perf_events(), program("cc"), program("curl"), program("debuginfod-find"));
    let place = Place::new();
    for name in ["right", "sending", "wrong"] {
        fs::write(place.path(name), format!("the-{name}-token-of-this-test\n")).unwrap();
        fs::write(
            place.path(&format!("{name}.header")),
            format!("Authorization: bearer the-{name}-token-of-this-test\n"),
        )
        .unwrap();
    }
    let collector = place.collector("--token-file right --agent-token-file sending");
    let url = &collector.url;
    place.once(url, "--token-file wrong", &busy(1)).exits(1).says("the token is wrong");
    place
        .agent(url, "--spool unsent --token-file wrong --upload")
        .arg(busy(1))
        .exits(1)
        .says("the token is wrong");
    place.once(url, "", &busy(1)).exits(1).says("needs a token");
    assert_eq!(place.files("store"), ["layout"]);
    let taken = samples(&place.once(url, "--token-file sending", &busy(1)).success());

    let find = |name: &str| {
        debuginfod_find(&place, url, "executable", &id(1))
            .env("DEBUGINFOD_HEADERS_FILE", place.path(&format!("{name}.header")))
    };
    for (name, why) in [("wrong", "the token is wrong"), ("sending", "can only send")] {
        for command in ["report", "annotate", "diff", "task list", "task hosts", "task start"] {
            let output = place.ask(command, url, "--token-file").arg(name).exits(1).says(why);
            assert_eq!(output.stdout, "", "{command}");
        }
        for page in ["metrics".into(), format!("buildid/{}/debuginfo", id(1))] {
            let header = format!("@{}.header", place.path(name).display());
            assert!(
                curl(&format!("{url}/{page}"))
                    .arg("-H")
                    .arg(header)
                    .success()
                    .stdout
                    .ends_with("\n401")
            );
        }
        find(name).exits(1);
        let _ = fs::remove_dir_all(place.path("debuginfod"));
    }
    assert_eq!(curl(&format!("{url}/healthz")).success().stdout, "ok\n\n200");
    assert!(fetched(&find("right").success()) == fs::read(busy(1)).unwrap());
    let report = place
        .ask("report", url, "")
        .env("PERFSCOPE_TOKEN", "the-right-token-of-this-test")
        .success();
    assert_eq!(samples(&report), taken);
}

#[test]
fn host_tls_carries_grpc_and_pages_and_is_checked() {
    require!(perf_events(), program("cc"), program("curl"), program("openssl"));
    let place = Place::new();
    for name in ["ours", "other"] {
        Run::new("openssl")
            .words("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test")
            .words("-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE")
            .words(&format!("-keyout {name}.key -out {name}.pem"))
            .current_dir(place.path(""))
            .success();
    }
    let collector = place.collector("--tls-cert ours.pem --tls-key ours.key");
    let url = &collector.url;
    assert_eq!(uploads(&place.once(url, "--tls-ca ours.pem", &busy(1)).success()), [id(1)]);
    assert!(total(&place.report(url, "--tls-ca ours.pem"), "hot") > 0);
    let health = curl(&format!("{url}/healthz")).arg("--cacert").arg(place.path("ours.pem"));
    assert_eq!(health.success().stdout, "ok\n\n200");
    for options in ["", "--tls-ca other.pem"] {
        place.ask("report", url, options).exits(1).says("--tls-ca names the authority");
    }
    place
        .ask("report", &url.replace("https", "http"), "")
        .exits(1)
        .says("whether it uses https://");
    place
        .run("collector --listen 127.0.0.1:0 --tls-cert ours.pem --tls-key other.key")
        .exits(1)
        .says("not a certificate and its key");
}

#[test]
fn a_call_that_is_not_marked_as_grpc_is_refused() {
    require!(program("curl"));
    let place = Place::new();
    let collector = place.collector("");
    let message = [&[0, 0, 0, 0, 5][..], &crate::remote::grpc::field(1, "web")].concat();
    let call = curl(&format!("{}/perfscope.collector.v1.Ingest/Heartbeat", collector.url));
    let call = call.words("-H content-type:text/plain --data-binary @-").stdin(message);
    assert!(call.success().stdout.ends_with("415"));
    assert_eq!(place.files("store"), ["layout"]);
}

/// It binds nothing.
#[test]
fn listening_beyond_loopback_needs_a_token_and_a_word_on_tls() {
    let mut options = CollectorOptions::new("store");
    assert!(options.listen.ip().is_loopback() && options.check().is_ok());
    options.listen = "0.0.0.0:0".parse().unwrap();
    options.plaintext = true;
    assert!(options.check().unwrap_err().to_string().contains("needs --token-file"));
    options.token = Some(Token::new("sixteen-letters!").unwrap());
    options.check().unwrap();
    options.plaintext = false;
    assert!(options.check().unwrap_err().to_string().contains("needs --tls-cert"));
    assert!(Token::new("short").is_err());
}

#[test]
fn host_limits_say_what_to_raise() {
    require!(perf_events(), program("cc"), program("curl"));
    let place = Place::new();
    let collector = place.bounded_collector("--max-file-size 100K --max-rate 1");
    let output = place
        .once(&collector.url, "", &busy(1))
        .exits(1)
        .says("raise the collector's --max-file-size");
    assert!(uploads(&output).is_empty());
    let output =
        place.once(&collector.url, "", &busy(1)).exits(1).says("raise the collector's --max-rate");
    assert_eq!(output.row("summary")["spooled"], 1);
    assert!(collector.metric("refusals_total{reason=\"rate\"}") > 0);

    let collector = place.collector("--max-connections 1");
    let held = TcpStream::connect(collector.address()).unwrap();
    place.ask("task hosts", &collector.url, "").exits(1).says("raise its --max-connections");
    drop(held);
    wait_until("there is room again", || {
        place.ask("task hosts", &collector.url, "").run().code() == 0
    });
}

#[test]
fn a_store_of_another_version_or_out_of_reach_is_noticed() {
    require!(program("curl"));
    let place = Place::new();
    let collector = place.collector("");
    fs::remove_file(place.path("store/layout")).unwrap();
    assert!(curl(&format!("{}/healthz", collector.url)).success().stdout.ends_with("503"));
    fs::write(place.path("store/layout"), "perfscope collector store 2\n").unwrap();
    place
        .run("collector --listen 127.0.0.1:0 --store store")
        .exits(1)
        .says("use a newer perfscope");
}

#[test]
fn options_that_would_go_unused_are_refused() {
    let place = Place::new();
    let collector = place.collector("");
    for (line, text) in [
        ("agent --once", "--once needs an end"),
        ("agent --on-demand -F 50", "cannot be used with"),
        ("agent --upload file -g", "cannot be used with"),
        ("agent --on-demand --inline", "names no functions"),
        ("agent --on-demand -i 1ms", "100ms or more"),
        ("agent --on-demand --tls-ca file", "https://"),
        ("task start -p 1 --host none -F 20000", "1 to 10000 Hz"),
        ("task start -p 1 --host none --duration 2d", "24h at most"),
        ("task start -p 1 --host none -c 99999", "100000 or more"),
        ("task start -p 1 --host none --max-stack 128", "127 frames at most"),
        (&format!("task start -p 1 --host none{}", ",none".repeat(255)), "names 256 hosts"),
        ("task start --host none --cgroups ../x", "cannot hold"),
    ] {
        place.run(line).arg("--collector").arg(&collector.url).exits(2).says(text);
    }
    place.run("task list --collector").arg(collector.address()).exits(2).says("https://HOST:PORT");
    place
        .run("collector --listen 127.0.0.1:0 --scratch .")
        .exits(2)
        .says("only to a store in s3://");
}
