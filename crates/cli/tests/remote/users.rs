//! Without a token, a collector and an agent deal only with root and their own user.

use std::fs;

use perfscope_testkit::{Run, require};

use crate::remote::rig::{Collector, Place, busy, curl, id, uploads};

fn status(page: Run) -> String {
    page.success().stdout.rsplit('\n').next().unwrap().into()
}

fn as_nobody(url: &str) -> Run {
    let run = Run::new("setpriv").words("--reuid 65534 --regid 65534 --clear-groups curl");
    run.words("-q -gsS --noproxy * -w \\n%{http_code}").arg(url)
}

#[test]
fn another_user_gets_only_health_and_counters() {
    require!(root(), program("cc"), program("curl"), program("setpriv"));
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    let addresses = ["127.0.0.1:0", "[::1]:0", "[::ffff:127.0.0.1]:0"];
    for address in &addresses[..if has_ipv6 { 3 } else { 1 }] {
        let place = Place::new();
        let collector =
            Collector::start(place.run("collector --store store --listen").arg(address));
        let url = &collector.url;
        assert_eq!(uploads(&place.agent(url, "--upload").arg(busy(1)).success()), [id(1)]);
        let binary = format!("{url}/buildid/{}/executable", id(1));
        assert_eq!(status(curl(&binary).arg("-g")), "200");
        assert_eq!(status(as_nobody(&binary)), "401");
        for page in ["healthz", "metrics"] {
            assert_eq!(status(as_nobody(&format!("{url}/{page}"))), "200");
        }
        for command in ["report", "task hosts", "task start", "agent --on-demand --spool theirs"] {
            let refused = place.ask(command, url, "").unprivileged().exits(1);
            refused.says("another user (uid 65534)").says("--token-file");
        }
        assert!(place.ask("task list", url, "").success().table("task").is_empty());
    }
}

#[test]
fn a_users_collector_serves_root_but_roots_agent_needs_a_reason_to_trust_it() {
    require!(root(), program("cc"));
    let place = Place::new();
    fs::write(place.path("token"), "the-token-of-this-test").unwrap();
    let start = |options| {
        Collector::start(place.run("collector --listen 127.0.0.1:0").words(options).unprivileged())
    };
    let agent = |url: &str, options| place.agent(url, options).env("SUDO_UID", "");
    let open = start("--store open");
    place.ask("task hosts", &open.url, "").unprivileged().success();
    agent(&open.url, "--on-demand").exits(1).says("belongs to another user (uid 65534)");
    agent(&open.url, "--upload").arg(busy(1)).exits(1).says("belongs to another user");
    assert!(place.ask("task hosts", &open.url, "").success().table("host").is_empty());
    assert_eq!(place.files("open"), ["layout"]);

    let through_sudo = agent(&open.url, "--upload").arg(busy(1)).env("SUDO_UID", "65534");
    assert_eq!(uploads(&through_sudo.success()), [id(1)]);
    let locked = start("--store locked --token-file token");
    let with_token = agent(&locked.url, "--token-file token --upload").arg(busy(1));
    assert_eq!(uploads(&with_token.success()), [id(1)]);
}
