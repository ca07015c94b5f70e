//! `ftrace listen`, and who may send to it.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use perfscope_core::forward::{LinkOptions, Transfer};
use perfscope_testkit::{Run, Running, files_in, perfscope, require, scratch};

use crate::ftrace::record::caller;
use crate::ftrace::{ftrace, trace_cmd_report};

fn listening(run: Run) -> (Running, String) {
    let listener = run.spawn();
    listener.wait_for_stderr("\n");
    let address = listener.stderr().split_whitespace().last().unwrap_or_default().to_owned();
    assert!(listener.stderr().contains("listening on"), "{}", listener.stderr());
    (listener, address)
}

fn listener(folder: &Path, options: &str) -> Run {
    perfscope!("ftrace", "listen", "-p", "0", "-d", folder).words(options).current_dir(folder)
}

pub(crate) fn listen(folder: &Path, options: &str) -> (Running, String) {
    listening(listener(folder, options).within(512, 180))
}

fn connect(address: &str, options: LinkOptions) -> Result<Transfer, String> {
    Transfer::connect(&address.parse().expect("an address"), &options)
        .map_err(|error| error.to_string())
}

fn part(kind: u32, argument: u32, length: usize) -> Vec<u8> {
    [kind, argument, length as u32].map(u32::to_le_bytes).concat()
}

/// Sends these bytes, and gives the answer.
fn send(transfer: &mut Transfer, bytes: &[u8]) -> Result<(), String> {
    let sent = transfer.write_all(bytes).and_then(|()| transfer.flush());
    sent.and_then(|()| transfer.read_exact(&mut [0])).map_err(|cause| cause.to_string())
}

#[test]
fn guest_a_recording_is_sent_beyond_loopback_only_with_a_token() {
    require!(kernel("6.12"), program("trace-cmd"));
    let (_turn, folder, secrets) = (ftrace(), scratch(), scratch());
    // A guest has no network, so the test can give itself an address that is not loopback.
    Run::new("busybox").words("ip link set lo up").success();
    Run::new("busybox").words("ip address add 192.0.2.2/32 dev lo").success();
    fs::write(secrets.path().join("token"), "secret").unwrap();
    let token = format!("--forward-token-file {}/token", secrets.path().display());
    listener(folder.path(), "--bind 192.0.2.2").exits(2).says("needs a token");
    listener(folder.path(), "--bind 192.0.2.2").words(&token).exits(2).says("needs TLS");
    let allowed = format!("{token} --forward-plaintext");
    let (listener, address) = listen(folder.path(), &format!("--bind 192.0.2.2 {allowed}"));
    let record =
        || perfscope!("ftrace", "record", "-N", &address, "-e", "syscalls:sys_enter_getppid");
    record().exits(2).says("needs a token");
    record().words(&allowed).arg("-F").arg(caller()).exits(3);
    listener.interrupt().success();
    Run::new("busybox").words("ip address del 192.0.2.2/32 dev lo").success();
    let file = &files_in(folder.path())[0];
    assert_eq!(trace_cmd_report(file).matches("sys_enter_getppid").count(), 500);
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn on_loopback_only_root_and_the_listeners_user_do_without_a_token() {
    require!(root(), tracepoints());
    let folder = scratch();
    let as_nobody = |address: &str, options: LinkOptions| {
        let connect = || {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
            connect(address, options).map(drop)
        };
        std::thread::scope(|scope| scope.spawn(connect).join().unwrap())
    };
    let (_roots, address) = listen(folder.path(), "");
    let refusal = as_nobody(&address, LinkOptions::default()).unwrap_err();
    assert!(refusal.contains("another user (uid 65534)"), "{refusal}");

    let (_theirs, address) = listening(listener(folder.path(), "").unprivileged());
    as_nobody(&address, LinkOptions::default()).unwrap();
    let refusal = connect(&address, LinkOptions::default()).unwrap_err();
    assert!(refusal.contains("belongs to another user (uid 65534)"), "{refusal}");

    fs::write(folder.path().join("token"), "secret").unwrap();
    let (_locked, address) = listen(folder.path(), "--forward-token-file token");
    as_nobody(&address, LinkOptions::default().token("secret")).unwrap();
    let refusal = connect(&address, LinkOptions::default().token("Secret")).unwrap_err();
    assert!(refusal.contains("token is wrong"), "{refusal}");
}

#[test]
fn a_recording_crosses_tls_whole() {
    require!(program("openssl"));
    let (folder, secrets) = (scratch(), scratch());
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out pem \
                   -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    Run::new("openssl").words(request).current_dir(&secrets).success();
    let (pem, key) = (secrets.path().join("pem"), secrets.path().join("key"));
    let options = format!("--forward-cert {} --forward-key {}", pem.display(), key.display());
    let (listener, address) = listen(folder.path(), &options);
    assert!(connect(&address, LinkOptions::default()).unwrap_err().contains("give --forward-ca"));

    let pages: Vec<u8> = (0..251).cycle().take(3 << 20).collect();
    let buffer = [part(1, 4096, 6), b" local".into()].concat();
    let stream =
        [buffer, part(2, 0, pages.len()), pages.clone(), part(5, 1, 2), vec![0, 8]].concat();
    send(&mut connect(&address, LinkOptions::default().tls_authority(pem)).unwrap(), &stream)
        .unwrap();
    listener.interrupt().success().says("saved 3072 KiB");
    assert!(fs::read(&files_in(folder.path())[0]).unwrap().ends_with(&pages));
}

#[test]
fn a_listener_outlives_bad_senders_and_writes_nothing_for_them() {
    let folder = scratch();
    let (listener, address) = listen(folder.path(), "");
    let mut stray = TcpStream::connect(&address).unwrap();
    stray.write_all(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
    listener.wait_for_stderr("another protocol");
    let puller = perfscope!("trace", "-e", format!("app:tick//pull={address}/"));
    puller.exits(1).says("this port takes recordings");
    for (bytes, complaint) in
        [(part(3, 0, u32::MAX as usize), "past the cap"), (part(99, 0, 0), "no sense")]
    {
        let refusal = send(&mut connect(&address, LinkOptions::default()).unwrap(), &bytes);
        assert!(refusal.as_ref().unwrap_err().contains(complaint), "{refusal:?}");
        listener.wait_for_stderr(complaint);
    }
    let _silent =
        (TcpStream::connect(&address).unwrap(), connect(&address, LinkOptions::default()));
    listener.interrupt().success();
    assert!(files_in(folder.path()).is_empty());
}

#[test]
fn a_listener_holds_its_caps_on_senders_and_size() {
    let folder = scratch();
    let (listener, address) = listen(folder.path(), "--max-size 1");
    let _unknown: Vec<_> = (0..70).map(|_| TcpStream::connect(&address).unwrap()).collect();
    let connect = || connect(&address, LinkOptions::default());
    let mut senders: Vec<_> = (0..64).map(|_| connect().unwrap()).collect();
    assert!(connect().unwrap_err().contains("refused, as 64 are sending"));
    let announced = [part(6, 0, 8), (2u64 << 20).to_le_bytes().into()].concat();
    for (sender, bytes) in senders.iter_mut().zip([part(2, 0, (1 << 20) + 4096), announced]) {
        assert!(send(sender, &bytes).unwrap_err().contains("past the cap of 1048576 bytes"));
    }
    listener.interrupt().success();
    assert!(files_in(folder.path()).is_empty());
}
