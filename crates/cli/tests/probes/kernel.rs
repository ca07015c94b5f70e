//! kprobes.

use perfscope_testkit::{Run, Value, Workload, kernel_module, perfscope, require};

use crate::{field, line_of, ten};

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
