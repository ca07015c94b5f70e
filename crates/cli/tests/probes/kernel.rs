//! kprobes.

use perfscope_testkit::{Run, Value, Workload, kernel_module, perfscope, require};
use perfscope_tracefs::ftrace::{EventChoice, Settings};
use perfscope_tracefs::{Probe, ProbeKind, TemporaryProbes, TraceFs};

use crate::probes::{field, line_of, ten};

#[test]
fn guest_tcp_sendmsg_has_its_size_and_result_by_btf() {
    require!(guest(), tracepoints());
    let sender = Workload::c("sender", include_str!("workloads/sender.c")).build();
    let events =
        r#"kprobe:"tcp_sendmsg(size,arg3,sk->__sk_common.skc_family)",kretprobe:tcp_sendmsg"#;
    let output = perfscope!("trace", "-e", events, "--format", "json", "--", sender).success();
    let sizes_and = |last: i64| [ten(|i| 100 + i), vec![last.into()]].concat();
    assert_eq!(field(&output, "kprobe", "size"), sizes_and(1));
    assert_eq!(field(&output, "kprobe", "arg3"), sizes_and(1));
    assert_eq!(field(&output, "kprobe", "skc_family"), vec![Value::from(libc::AF_INET); 11]);
    assert_eq!(field(&output, "kretprobe", "retval"), sizes_and((-libc::EPIPE).into()));
}

#[test]
fn guest_a_local_variable_is_right_at_a_line_of_a_module() {
    require!(guest(), tracepoints());
    let source = include_str!("workloads/ledger.c");
    let module = kernel_module("ledger", source);
    Run::new("insmod").arg(&module).success();
    let offset = line_of(source, "MARK") - line_of(source, "int enter_amount");
    perfscope!("probe", "-m", &module, format!("booked=enter_amount:{offset} tripled entries"))
        .success();
    let script =
        "for n in 0 1 2 3 4 5 6 7 8 9; do echo -$n > /sys/module/ledger/parameters/amount; done";
    let output =
        perfscope!("trace", "-e", "probe:booked", "--format", "json", "--", "sh", "-c", script)
            .run();
    perfscope!("probe", "--del", "booked").success();
    let output = output.success();
    assert_eq!(field(&output, "probe:booked", "tripled"), ten(|i| -3 * i));
    assert_eq!(field(&output, "probe:booked", "entries"), ten(|i| 41 + i));
}

#[test]
fn guest_returns_of_many_calls_at_once_are_all_seen_or_else_counted() {
    require!(kernel("6.12"), tracepoints());
    // 40 threads wait in `flock`, and the lock goes only once /proc/locks shows them all.
    let source = r#"
        #include <fcntl.h>
        #include <pthread.h>
        #include <stdio.h>
        #include <string.h>
        #include <sys/file.h>
        #include <unistd.h>
        void *share(void *path) { return (void *)(long)flock(open(path, O_RDONLY), LOCK_SH); }
        int main(int count, char **words) {
            pthread_t threads[40];
            int held = open(words[0], O_RDONLY);
            flock(held, LOCK_EX);
            for (int i = 0; i < 40; i++) pthread_create(threads + i, 0, share, words[0]);
            for (int waiting = 0; waiting < 40; usleep(1000)) {
                char line[256];
                FILE *locks = fopen("/proc/locks", "r");
                for (waiting = 0; fgets(line, sizeof line, locks);) waiting += !!strstr(line, "->");
                fclose(locks);
            }
            close(held);
            for (int i = 0; i < 40; i++) pthread_join(threads[i], 0);
        }"#;
    let (waiters, function) = (Workload::c("waiters", source).build(), "__x64_sys_flock");
    let tracefs = TraceFs::find_or_mount().unwrap();
    let mut small = TemporaryProbes::new(&tracefs).unwrap();
    let probe = Probe::new(ProbeKind::Kernel, "left", function).on_return(true).max_active(4);
    let event = small.add(probe).unwrap().to_string();
    let instance = tracefs.create_instance("returns").unwrap();
    instance.apply(&Settings::new().event(EventChoice::new(event))).unwrap();

    let event = format!("kretprobe:{function}");
    let output = perfscope!("trace", "-e", event, "--format", "json", "--", &waiters).run();
    instance.remove().unwrap();
    assert_eq!(
        (output.table("event").len(), output.stderr.contains("missed")),
        (41, false),
        "{output}"
    );
    assert_eq!(small.missed("left").unwrap(), 36);
}
