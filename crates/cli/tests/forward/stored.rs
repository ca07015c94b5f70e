//! Peers of the first release, from a link that was captured: 20 pairs of `twenty_pairs`.

use std::io::Write;
use std::os::unix::net::UnixListener;

use perfscope_core::forward::LinkOptions;
use perfscope_testkit::{perfscope, scratch};

use crate::forward::frames::{
    BATCH, PING, PONG, READY, SUBSCRIBE, WELCOME, connect, frame, greet, read, sized, stored,
};
use crate::forward::rig::{ANSWER, ASK, Planted};

#[test]
fn the_first_pusher_is_understood_and_so_is_one_that_says_more() {
    let unknown_item = [&[99; 1][..], &[0; 8], &sized(b"a stack, say")].concat();
    let too_long =
        [&b"\xf5PSE\x01\x08\0\0"[..], &(16 << 20 | 1u32).to_le_bytes(), &[0; 4]].concat();
    let unknown_frames = [frame(99, b"news"), too_long].concat();
    for [tail, item, between] in [[&[][..]; 3], [b"more", &unknown_item, &unknown_frames]] {
        let folder = scratch();
        let door = UnixListener::bind(folder.path().join("s")).unwrap();
        let [ask, answer] = [ASK, ANSWER].map(|event| format!("{event}//pull=unix:s/"));
        let run = perfscope!("multi-trace", "-e", ask, "-e", answer).current_dir(folder.path());
        let puller = run.words("-k pid --format json --forward-lag 60s").within(256, 120).spawn();
        let mut link = greet(&door, READY, tail);
        for (_, body) in stored("pusher").iter().filter(|(kind, _)| *kind == BATCH) {
            let body = [&body[..28], &sized(&[item, &body[32..]].concat()), tail].concat();
            link.write_all(&[between, &frame(BATCH, &body)].concat()).unwrap();
        }
        let output = puller.wait().success();
        let (pairs, peer) = (output.row("latency"), output.row("peer"));
        assert!(pairs["count"] == 20 && pairs["total_ns"] == 103_375_265, "{output}");
        assert!(
            peer["host"] == "elsewhere" && peer["events"] == 40 && peer["lost"] == 0,
            "{output}"
        );
    }
}

#[test]
fn the_first_puller_is_served() {
    let folder = scratch();
    let socket = folder.path().join("s");
    let options = LinkOptions::default().token("open sesame");
    let mut planted = Planted::open(&format!("unix:{}", socket.display()), 0, &options);
    let (mut link, said) = (connect(&socket), stored("puller"));
    let subscribed = said.iter().position(|(kind, _)| *kind == SUBSCRIBE).unwrap();
    said[..=subscribed]
        .iter()
        .for_each(|(kind, body)| link.write_all(&frame(*kind, body)).unwrap());
    planted.hear("has connected");
    let time_ns = planted.ticks(1, 0, 0);
    let mut heard = Vec::new();
    while !heard
        .last()
        .is_some_and(|(kind, body): &(u8, Vec<u8>)| *kind == BATCH && body.len() > 32)
    {
        heard.push(read(&mut link).unwrap());
    }

    let body = |wanted| &heard.iter().rfind(|(kind, _)| *kind == wanted).unwrap().1;
    assert_eq!(body(WELCOME)[..8], said[0].1[..8], "the nonce");
    let mut description = &body(WELCOME)[20..];
    let mut next = |skipped: usize| {
        let (len, rest) = description[skipped..].split_first_chunk().unwrap();
        let (text, rest) = rest.split_at(u32::from_le_bytes(*len) as usize);
        description = rest;
        String::from_utf8_lossy(text).into_owned()
    };
    let texts = [0, 0, 0, 0, 4, 0, 0, 0, 2].map(&mut next);
    assert_eq!([&texts[1], &texts[4], &texts[7]], ["elsewhere", "app:tick", "app"]);
    assert!(texts[8].starts_with("name: tick\n"), "{texts:?}");
    assert!(said.iter().any(|(kind, ping)| *kind == PING && body(PONG).starts_with(ping)));
    let ids = [0u32, 0, 1, 1].map(u32::to_le_bytes).concat();
    let item = [&[1][..], &time_ns.to_le_bytes(), &ids, &sized(b""), &sized(&[0; 24])].concat();
    assert_eq!(body(BATCH)[24..], [vec![0; 4], sized(&item)].concat());
}
