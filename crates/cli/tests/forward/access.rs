//! Tokens, TLS and the rules for addresses.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use perfscope_core::forward::LinkOptions;
use perfscope_testkit::{Run, perfscope, require, scratch};

use crate::forward::rig::{ASK, Planted, address_of};

fn pull(address: &str, folder: &Path, options: &str) -> Run {
    let run = perfscope!("trace", "-e", format!("app:tick//pull={address}/"), "--format", "json");
    run.words("--forward-lag 60s").words(options).current_dir(folder)
}

fn certificate(folder: &Path, name: &str) {
    let line = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.pem \
         -subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    );
    Run::new("openssl").words(&line).current_dir(folder).success();
}

#[test]
fn only_the_right_token_and_certificate_get_events() {
    require!(program("openssl"));
    let folder = scratch();
    let folder = folder.path();
    ["ours", "other"].into_iter().for_each(|name| certificate(folder, name));
    for (name, token) in [("right", "open sesame\n"), ("wrong", "open sesamE"), ("part", "open")] {
        std::fs::write(folder.join(name), token).unwrap();
    }
    let options = LinkOptions::default().token("open sesame");
    let options = options.tls_identity(folder.join("ours.pem"), folder.join("ours.key"));
    let mut planted = Planted::open("0", 0, &options);
    let address = planted.pusher.address().to_owned();
    for (options, expected) in [
        ("--forward-ca ours.pem", "token is wrong or missing"),
        ("--forward-ca ours.pem --forward-token-file wrong", "token is wrong or missing"),
        ("--forward-ca ours.pem --forward-token-file part", "token is wrong or missing"),
        ("--forward-ca other.pem --forward-token-file right", "TLS failed"),
        ("--forward-token-file right", "give --forward-ca"),
        ("--forward-ca right", "holds no PEM certificate"),
    ] {
        assert_eq!(pull(&address, folder, options).exits(1).says(expected).stdout, "");
    }

    let running =
        pull(&address, folder, "--forward-ca ours.pem --forward-token-file right").spawn();
    planted.idle_until("the puller", || running.stderr().contains("elsewhere"));
    planted.hear("has connected");
    planted.ticks(300, 4000, 0);
    planted.finish();
    assert_eq!(running.wait().success().table("event").len(), 300);
}

#[test]
fn a_stranger_is_told_nothing_and_a_socket_is_private() {
    let mut planted = Planted::open("0", 0, &LinkOptions::default().token("secret"));
    let mut stranger = TcpStream::connect(planted.pusher.address()).unwrap();
    let subscribe = b"\xf5PSE\x01\x06\0\0\0\0\0\0\0\0\0\0";
    stranger.write_all(&[b"GET / HTTP/1.0\r\n\r\n", &subscribe[..]].concat()).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(100));
    planted.ticks(5, 0, 0);
    assert!(planted.finish().concat().contains("nobody pulled"));
    let mut heard = Vec::new();
    let _ = stranger.read_to_end(&mut heard);
    assert_eq!(heard, b"");

    let folder = scratch();
    let path = folder.path().join("s");
    drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
    let _planted = Planted::open(&format!("unix:{}", path.display()), 0, &LinkOptions::default());
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn without_a_token_only_root_and_the_pushers_own_user_get_events() {
    require!(root());
    let folder = scratch();
    let (folder, socket) = (folder.path(), folder.path().join("socket"));
    for endpoint in ["0".into(), format!("unix:{}", socket.display())] {
        let mut planted = Planted::open(&endpoint, 0, &LinkOptions::default());
        let _ = std::fs::set_permissions(&socket, PermissionsExt::from_mode(0o666));
        let address = format!("\"{}\"", planted.pusher.address());
        let refused = pull(&address, folder, "").unprivileged().exits(1);
        assert_eq!(refused.says("another user (uid 65534)").stdout, "");
        planted.hear("refused a puller");
    }
    std::fs::write(folder.join("token"), "secret").unwrap();
    let mut planted = Planted::open("0", 0, &LinkOptions::default().token("secret"));
    let puller = pull(planted.pusher.address(), folder, "--forward-token-file token");
    let running = puller.unprivileged().spawn();
    planted.idle_until("the puller", || running.stderr().contains("elsewhere"));
    planted.hear("has connected");
    planted.ticks(3, 0, 0);
    planted.finish();
    assert_eq!(running.wait().success().table("event").len(), 3);
}

#[test]
fn another_users_pusher_serves_root() {
    require!(root());
    let folder = scratch();
    for endpoint in ["0".into(), format!("unix:{}/socket", folder.path().display())] {
        let open_as_nobody = move || {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
            Planted::open(&endpoint, 0, &LinkOptions::default())
        };
        let mut planted = std::thread::spawn(open_as_nobody).join().unwrap();
        let running = pull(&format!("\"{}\"", planted.pusher.address()), folder.path(), "").spawn();
        planted.idle_until("the puller", || running.stderr().contains("elsewhere"));
        planted.hear("has connected");
        planted.ticks(3, 0, 0);
        planted.finish();
        assert_eq!(running.wait().success().table("event").len(), 3);
    }
}

/// A guest has no network, so the test can give itself an address that is not loopback.
#[test]
fn guest_another_address_needs_a_token_and_tls_or_an_opt_out() {
    require!(kernel("6.12"), tracepoint(ASK));
    Run::new("busybox").words("ip link set lo up").success();
    Run::new("busybox").words("ip address add 192.0.2.1/32 dev lo").success();
    let folder = scratch();
    std::fs::write(folder.path().join("token"), "secret").unwrap();
    let run = |attribute: &str, options: &str| {
        let event = format!("{ASK}//{attribute}=192.0.2.1:9900/");
        perfscope!("trace", "-e", event).words(options).current_dir(folder.path())
    };
    for (attribute, command) in [("push", "-m 1 -- true"), ("pull", "")] {
        run(attribute, "--forward-plaintext").words(command).exits(2).says("needs a token");
        run(attribute, "--forward-token-file token").words(command).exits(2).says("needs TLS");
    }
    let allowed = "--forward-token-file token --forward-plaintext";
    let pusher = run("push", allowed).words("--forward-wait -m 1 -- true").spawn();
    assert_eq!(address_of(&pusher), "192.0.2.1:9900");
    run("pull", allowed).success().says("the stream has ended");
    pusher.wait().success();
    Run::new("busybox").words("ip address del 192.0.2.1/32 dev lo").success();
}
