//! The caps of a link, each passed under a limit on memory.

use std::io::{ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use perfscope_core::forward::LinkOptions;
use perfscope_testkit::{perfscope, scratch, wait_until, within};

use crate::forward::frames::{
    BATCH, HELLO, REFUSED, SUBSCRIBE, WELCOME, connect, frame, greet, read, sized,
};
use crate::forward::rig::{ASK, Planted};

fn hello(nonce: u64, token: &[u8]) -> Vec<u8> {
    frame(HELLO, &[&nonce.to_le_bytes()[..], &sized(token)].concat())
}

/// The connection, and the kind and body of the answer.
fn knock(socket: &Path, frames: &[u8]) -> (UnixStream, u8, Vec<u8>) {
    let mut link = connect(socket);
    link.write_all(frames).unwrap();
    let (kind, body) = read(&mut link).expect("an answer");
    (link, kind, body)
}

#[test]
fn a_pusher_bounds_its_pullers_its_strangers_their_frames_and_its_notices() {
    within(128, 120, || {
        let (folder, token) = (scratch(), [b't'; 1024]);
        let socket = folder.path().join("s");
        let options = LinkOptions::default().token(token);
        let mut planted = Planted::open(&format!("unix:{}", socket.display()), 0, &options);

        let mut strangers: Vec<_> = (0..65).map(|_| connect(&socket)).collect();
        assert_eq!(std::io::Read::read(&mut strangers[0], &mut [0]).unwrap(), 0);
        // The first hello is a byte too long to be a frame, and so is not refused for its token.
        strangers[1].write_all(&[hello(1, &[0; 4085]), hello(2, &token)].concat()).unwrap();
        let (kind, body) = read(&mut strangers[1]).unwrap();
        assert_eq!((kind, body[0]), (WELCOME, 2));

        let pullers: Vec<_> = (0..16).map(|_| knock(&socket, &hello(3, &token))).collect();
        assert!(pullers[..15].iter().all(|puller| puller.1 == WELCOME));
        assert!(pullers[15].2.ends_with(b"16 pullers are connected already"));

        (0..1010).for_each(|_| assert_eq!(knock(&socket, &hello(4, b"")).1, REFUSED));
        assert_eq!(planted.pusher.take_notices().len(), 1000);
    });
}

#[test]
fn a_longer_token_is_refused() {
    let folder = scratch();
    std::fs::write(folder.path().join("token"), [b't'; 1025]).unwrap();
    let run = perfscope!().words("trace -e a:b//pull=unix:s/ --forward-token-file token");
    run.current_dir(folder.path()).within(256, 120).exits(2).says("longer than 1024 bytes");
}

#[test]
fn a_puller_that_cannot_go_on_stops_reading() {
    let folder = scratch();
    let door = UnixListener::bind(folder.path().join("s")).unwrap();
    // It waits for the second peer, which never comes.
    let events = format!("{ASK}//pull=unix:s/,{ASK}//pull=unix:absent/");
    let run = perfscope!("trace", "--forward-wait", "-e", events).current_dir(folder.path());
    let _puller = run.within(256, 120).spawn();
    let mut link = greet(&door, SUBSCRIBE, b"");
    link.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    let event = [&[1][..], &[0; 24], &sized(b""), &sized(&[0; 8000])].concat();
    let (batch, mut sent) = (frame(BATCH, &[vec![0; 28], sized(&event)].concat()), 0);
    wait_until("256 batches are taken, and then no more", || {
        loop {
            match link.write(&batch[sent % batch.len()..]) {
                Ok(len) => sent += len,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                    return sent > 256 * batch.len();
                }
                Err(cause) => panic!("{cause}"),
            }
            // The socket's own buffer holds some too.
            assert!(sent < 1000 * batch.len());
        }
    });
}
