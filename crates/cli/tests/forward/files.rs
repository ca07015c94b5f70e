//! Files and pipes as the far end.

use std::io::Write;
use std::os::unix::net::UnixListener;

use perfscope_testkit::{Run, perfscope, require, scratch};

use crate::forward::rig::{ANSWER, ASK, twenty_pairs};

#[test]
fn host_pushed_files_pair_as_their_run_did() {
    require!(tracepoint(ASK), program("cc"));
    let folder = scratch();
    let pairs = |ask: &str, answer: &str| {
        let run = perfscope!(
            "multi-trace",
            "-e",
            format!("{ASK}{ask}"),
            "-e",
            format!("{ANSWER}{answer}")
        );
        run.words("-k pid --format json").current_dir(folder.path())
    };
    let live = pairs("//push=ask/", "//push=answer/").arg("--").arg(twenty_pairs()).success();
    let row = live.row("latency");
    assert_eq!(row["count"], 20);
    assert_eq!(pairs("//pull=ask/", "//pull=answer/").success().row("latency"), row);
    assert_eq!(pairs("//pull=ask/", "").words("--input answer").success().row("latency"), row);

    pairs("//pull=ask/", "//pull=ask/").exits(1).says("is not pushed where it is pulled from");
    pairs("//pull=ask/", "").words("-- true").exits(2).says("cannot be merged");
    let whole = std::fs::read(folder.path().join("ask")).unwrap();
    std::fs::write(folder.path().join("ask"), &whole[..whole.len() / 4 * 3]).unwrap();
    pairs("//pull=ask/", "//pull=answer/").exits(1).says("pull=ask");
}

#[test]
fn host_the_stream_of_perf_is_pulled_from_a_pipe_or_a_socket() {
    require!(tracepoint(ASK), program("cc"), program("perf"));
    let perf =
        Run::new("perf").words("record -q --no-bpf-event -o - -e").arg(ASK).arg(twenty_pairs());
    let stream = perf.success().stdout_bytes;
    let pull = |from: &str| {
        perfscope!("trace", "--format", "json", "-e", format!("{ASK}//pull=\"{from}\"/"))
    };
    let events = pull("-").stdin(stream.clone()).success().table("event");
    let numbers: Vec<_> = events.iter().map(|event| event["fields"]["pid"].clone()).collect();
    assert_eq!(numbers, (7000..7020).collect::<Vec<u64>>());
    assert_eq!(events[19]["comm"], "twenty");

    let folder = scratch();
    let path = folder.path().join("s");
    let listener = UnixListener::bind(&path).unwrap();
    let running = pull(&path.to_string_lossy()).spawn();
    let (mut connection, _) = listener.accept().unwrap();
    connection.write_all(&stream).unwrap();
    connection.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(running.wait().success().table("event"), events);
}
