//! Two collectors on one real S3 server, SeaweedFS.

use std::fs;
use std::net::TcpListener;

use perfscope_testkit::{Run, Running, json, require, wait_until};

use crate::remote::files::{debuginfod_find, fetched};
use crate::remote::outages::{kill_mid_upload, padded, race};
use crate::remote::rig::{Collector, Place, busy, curl, id, samples, total, uploads};

const PARTS: [&str; 4] = ["master", "volume", "filer", "s3"];
const KEY: &str = "test-key";
const SECRET: &str = "test-secret";

struct Seaweed {
    _process: Running,
    ports: Vec<u16>,
}

impl Drop for Seaweed {
    /// No option moves these sockets.
    fn drop(&mut self) {
        for (part, port) in PARTS.iter().zip(self.ports.iter().step_by(2)) {
            let _ = fs::remove_file(format!("/tmp/seaweedfs-{part}-grpc-{port}.sock"));
        }
    }
}

/// Starts the server with every port on loopback and no telemetry, and makes the bucket `fleet`. Gives its URL.
fn seaweed(place: &Place) -> (Seaweed, String) {
    let identity = json!({"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]});
    fs::write(place.path("s3.json"), json!({"identities": [identity]}).to_string()).unwrap();
    fs::create_dir(place.path("weed")).unwrap();
    let mut server = Run::new("weed")
        .words("server -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -dir=weed")
        .words("-master.volumeSizeLimitMB=64 -volume.max=32 -volume.minFreeSpace=0 -master.raftHashicorp -master.electionTimeout=1s")
        .words("-s3 -s3.config=s3.json -s3.port.iceberg=0 -s3.localSocket=s3.sock -filer.localSocket=filer.sock")
        .current_dir(place.path(""));
    let (mut held, mut url) = (Vec::new(), String::new());
    for option in
        PARTS.into_iter().flat_map(|part| [".grpc", ""].map(|end| format!("{part}.port{end}")))
    {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        (server, url) =
            (server.arg(format!("-{option}={}", address.port())), format!("http://{address}"));
        held.push(listener);
    }
    let ports = held.into_iter().map(|listener| listener.local_addr().unwrap().port()).collect();
    let server = server.spawn();
    let put = |path: &str, body: &str| {
        let signed = curl(&format!("{url}/{path}"))
            .words(&format!("--aws-sigv4 aws:amz:us-east-1:s3 -u {KEY}:{SECRET}"));
        let request = signed.words("-m 30 -X PUT -H x-amz-content-sha256:UNSIGNED-PAYLOAD -H content-type:text/plain --data-binary");
        request.arg(body).run().stdout.ends_with("200")
    };
    wait_until("SeaweedFS makes a bucket", || {
        assert!(!server.has_exited(), "{}", server.stderr());
        std::thread::sleep(std::time::Duration::from_millis(100));
        put("fleet", "")
    });
    // A new server takes one object at once, and holds the next back for some 15 s.
    for object in ["fleet/first", "fleet/second"] {
        wait_until("SeaweedFS takes an object", || put(object, "ready"));
    }
    (Seaweed { _process: server, ports }, url)
}

/// Much of it is waiting for the server, so it runs beside other tests.
#[test]
fn two_collectors_share_one_bucket() {
    require!(
        perf_events(),
        program("cc"),
        program("curl"),
        program("objcopy"),
        program("debuginfod-find"),
        program("weed")
    );
    let place = Place::new();
    let (_server, endpoint) = seaweed(&place);
    let command = |secret: &str| {
        let run = place
            .run("collector --listen 127.0.0.1:0 --store s3://fleet/some/prefix --s3-endpoint");
        let run = run.arg(&endpoint).with(|command| command.env_clear());
        run.env("AWS_ACCESS_KEY_ID", KEY).env("AWS_SECRET_ACCESS_KEY", secret)
    };
    command("another-secret").exits(1).says("403");
    let [one, other] = [SECRET; 2].map(|secret| Collector::start(command(secret)));

    let first = place.once(&one.url, "--host-name a", &busy(1)).success();
    let second = place.once(&other.url, "--host-name b", &busy(1)).success();
    assert_eq!((uploads(&first), uploads(&second)), (vec![id(1)], vec![]));
    let mut taken = samples(&first) + samples(&second);
    for url in [&one.url, &other.url] {
        let report = place.report(url, "");
        assert!(samples(&report) == taken && total(&report, "hot") > 0);
    }
    let task = place.ask("task start", &one.url, "--host none -p 1").success().row("task");
    assert_eq!(place.ask("task list", &other.url, "").success().row("task")["id"], task["id"]);

    // It is large enough to go in parts.
    let file = padded(&place, 9 << 20);
    assert_eq!(race(&place, &[&one.url, &other.url], &file), 1);
    assert!(
        fetched(&debuginfod_find(&place, &other.url, "executable", &id(9)).success())
            == fs::read(file).unwrap()
    );

    taken += kill_mid_upload(&place, one);
    assert!(
        curl(&format!("{}/buildid/{}/executable", other.url, id(2)))
            .success()
            .stdout
            .ends_with("404")
    );
    let third = Collector::start(command(SECRET).words("--upload-lease 1s"));
    let next = place.once(&third.url, "--spool spool", &busy(1)).success();
    assert_eq!(uploads(&next), [id(2)]);
    assert_eq!(samples(&place.report(&other.url, "")), taken + samples(&next));
    assert!(!place.ask("annotate", &other.url, "hotter").success().table("instruction").is_empty());
}
