//! Two runs of perfscope, on this kernel.

use perfscope_testkit::{perfscope, require, scratch};

use crate::forward::rig::{ANSWER, ASK, address_of, twenty_pairs};

#[test]
fn host_every_event_crosses_a_link_with_its_fields_and_name() {
    require!(tracepoint(ASK), program("cc"));
    let folder = scratch();
    for endpoint in ["0".into(), format!("unix:{}/s", folder.path().display())] {
        let events = format!("{ASK}//push=\"{endpoint}\"/,{ANSWER}");
        let pusher = perfscope!("trace", "-e", events, "--format", "json", "--forward-wait");
        let pusher = pusher.arg("--").arg(twenty_pairs()).spawn();
        let address = address_of(&pusher);
        assert!(address.starts_with("127.0.0.1:") || address == endpoint, "{address}");

        let pulled = format!("{ASK}/pid>=7005/pull=\"{address}\"/");
        let puller = perfscope!("trace", "-e", pulled).words("--format json --forward-lag 60s");
        let output = puller.success().says("it has this machine's clock");
        let mut own = pusher.wait().success().table("event");
        own.retain(|event| event["event"] == ASK && event["fields"]["pid"].as_u64() >= Some(7005));
        let mut arrived = output.table("event");
        arrived.iter_mut().for_each(|event| drop(event.as_object_mut().unwrap().remove("host")));
        assert_eq!((arrived.len(), &arrived[0]["comm"]), (15, &"twenty".into()), "{output}");
        assert_eq!(arrived, own);
        assert_eq!(output.row("peer")["events"], 20);
    }
    assert!(!folder.path().join("s").exists());
}

#[test]
fn host_a_pulled_start_pairs_with_a_local_end() {
    require!(tracepoint(ASK), program("cc"));
    let pusher =
        perfscope!("trace", "-a", "-e", format!("{ASK}/pid>=7000 && pid<7020/push=0/")).spawn();
    let pulled = format!("{ASK}//pull={}/", address_of(&pusher));
    let stages = || perfscope!("multi-trace", "-e", pulled, "-e", ANSWER);
    let run = stages().words("-k pid --format json --forward-lag 60s -- sh -c");
    let output = run.arg("sleep 0.3; exec $0").arg(twenty_pairs()).success();
    let row = output.row("latency");
    assert!(row["count"] == 20 && row["min_ns"].as_u64() >= Some(5_000_000), "{output}");

    stages().words("-- true").exits(2).says("give syscalls:sys_enter_getpgid a key=");
    let file = scratch();
    let recording = stages().words("-k pid --record").arg(file.path().join("r")).words("-- true");
    recording.exits(2).says("pulled events cannot be recorded");
    pusher.interrupt().success();
}

#[test]
fn what_cannot_work_is_refused() {
    for (line, expected) in [
        ("trace -e a:b//vm=x/", "add pull="),
        ("trace -e a:b//pull=f/push=g/", "cannot be pushed on"),
        ("trace -e a:b//pull=70000/", "no port 70000"),
        ("trace -e a:b//pull=f/ -- true", "belong to the run that pushes"),
        ("trace -e a:b//pull=f/,a:c//pull=f/vm=x/", "the same vm="),
        ("trace -e a:b//pull=f/ help", "where it is pushed"),
        ("trace -e a:b --forward-wait", "--forward-wait needs"),
        ("trace -e a:b//pull=f/ --forward-ca x", "--forward-ca needs"),
        ("num-dist -e a:b//pull=f/", "no use for 'pull'"),
    ] {
        perfscope!().words(line).exits(2).says(expected);
    }
    let folder = scratch();
    let absent = perfscope!("trace", "-e", "a:b//pull=absent/").current_dir(folder.path());
    absent.exits(1).says("cannot open absent");
}
