//! A real guest, with its own kernel and clock, behind a virtio port.

use std::path::Path;
use std::time::Duration;

use perfscope_testkit::{Run, Value, Workload, perfscope, require, scratch};

use crate::forward::rig::{ANSWER, ASK};

const REQUEST: &str = "syscalls:sys_enter_sched_getscheduler";
const PAUSE_NS: u64 = 20_000_000;

/// Twenty times the host makes a call, the guest the next, and the host the last, at least 20 ms apart.
const RALLY: &str = r#"
    #include <fcntl.h>
    #include <sched.h>
    #include <string.h>
    #include <sys/prctl.h>
    #include <sys/socket.h>
    #include <sys/un.h>
    #include <unistd.h>
    int main(int count, char **words) {
        char ball = 0;
        if (!strcmp(words[1], "guest")) {
            prctl(PR_SET_NAME, "in-guest");
            int port = open(words[2], O_RDWR);
            if (write(port, &ball, 1) != 1) return 1;
            for (int n = 7000; n < 7020; n++) {
                if (read(port, &ball, 1) != 1) return 2;
                getpgid(n);
                if (write(port, &ball, 1) != 1) return 3;
            }
            return read(port, &ball, 1) < 0;
        }
        struct sockaddr_un address = { AF_UNIX };
        strcpy(address.sun_path, words[2]);
        int link = socket(AF_UNIX, SOCK_STREAM, 0);
        if (connect(link, (void *)&address, sizeof address) || read(link, &ball, 1) != 1) return 1;
        for (int n = 7000; n < 7020; n++) {
            sched_getscheduler(n);
            usleep(20000);
            if (write(link, &ball, 1) != 1 || read(link, &ball, 1) != 1) return 2;
            usleep(20000);
            getsid(n);
        }
        return 0;
    }"#;

#[test]
fn host_a_guests_events_pair_with_the_hosts_through_a_virtio_port() {
    let binary = Path::new(env!("CARGO_BIN_EXE_perfscope"));
    let xtask = binary.with_file_name("xtask");
    require!(tracepoint(ASK), program("cc"), program("qemu-system-x86_64"), path(&xtask));
    let (folder, rally) = (scratch(), Workload::c("rally", RALLY).build());
    let (socket, name) =
        (|port: &str| folder.path().join(port), format!("rally{}", std::process::id()));
    // With a second CPU, QEMU may run half-patched kernel code and panic the guest.
    let mut guest = Run::new(xtask)
        .words("guest -k 6.12 --cpus 1 -q -name -q")
        .arg(format!("{name},debug-threads=on"));
    for port in ["events", "talk"] {
        let chardev =
            format!("socket,id={port},path={},server=on,wait=off", socket(port).display());
        guest = guest.words("-q -chardev -q").arg(chardev).words("-q -device -q");
        guest = guest.arg(format!("virtserialport,bus=ports.0,chardev={port},name={port}"));
    }
    let script = format!(
        r#"port() {{ echo /dev/$(basename $(dirname $(grep -lx $1 /sys/class/virtio-ports/*/name))); }}
        exec "$0" trace -e "{ASK}//push='$(port events)'/" -m 16 --forward-wait -- "$1" guest $(port talk)"#
    );
    let guest = guest.args(["--", "sh", "-c", &script]).arg(binary).arg(&rally);
    let guest = guest.timeout(Duration::from_secs(400)).spawn();
    guest.wait_for_stderr("pushing at");
    let threads = cpu_threads(guest.pid());

    // The filter passes an event only if `vm=` has put a host thread into its payload.
    let is_host_thread: Vec<_> =
        threads.iter().map(|(_, tid)| format!("common_pid=={tid}")).collect();
    let filter = is_host_thread.join("||");
    let pulled = format!("{ASK}/{filter}/pull=\"{}\"/vm={name}/", socket("events").display());
    let run = perfscope!("multi-trace", "-e", REQUEST, "-e", pulled, "-e", ANSWER);
    let run = run.words("-k pid --than 1 --format json --forward-wait --forward-lag 60s --");
    let output = run.arg(&rally).arg("host").arg(socket("talk")).success().says("Linux 6.12");
    guest.wait().success();

    let (peer, number) = (output.row("peer"), |value: &Value| value.as_u64().unwrap());
    assert_eq!((number(&peer["events"]), number(&peer["lost"])), (20, 0), "{output}");
    let (offset_ns, error_ns) =
        (peer["clock_offset_ns"].as_i64().unwrap(), number(&peer["clock_error_ns"]));
    assert!(
        offset_ns.unsigned_abs() > 1_000_000_000,
        "the guest booted long after the host\n{output}"
    );
    // A clock that was wrong by more than it admits would make one of the two legs too short.
    for start in [REQUEST, ASK] {
        let leg = output.row_where("latency", "start", start);
        assert!(leg["count"] == 20 && number(&leg["min_ns"]) + error_ns >= PAUSE_NS, "{output}");
        println!("{leg}\n{peer}");
    }
    let from_guest = output.table("event").into_iter().filter(|event| event["event"] == ASK);
    for event in from_guest {
        assert_eq!((&event["comm"], &event["host"]), (&"in-guest".into(), &peer["host"]));
        assert!(threads.contains(&(number(&event["pid"]), number(&event["tid"]))), "{event}");
    }
}

/// The pid and tid of each virtual CPU of the QEMU that `launcher` has started.
fn cpu_threads(launcher: u32) -> Vec<(u64, u64)> {
    let listed =
        Run::new("ps").words("-L -o pid=,tid=,comm= --ppid").arg(launcher.to_string()).success();
    let thread = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [pid, tid, "CPU", _] => Some((pid.parse().ok()?, tid.parse().ok()?)),
        _ => None,
    };
    listed.stdout.lines().filter_map(thread).collect()
}
