//! The same answers when the open call refuses everything newer than Linux 3.10.

use perfscope_testkit::{Run, Workload, perfscope, require};

use crate::basic::known_answers::{check_burst, check_sleeps, check_split};
use crate::basic::loss::check_overrun;

fn old() -> Run {
    let shim =
        Workload::c("old_kernel", include_str!("old_kernel.c")).flags(["-shared", "-fPIC"]).build();
    perfscope!().env("LD_PRELOAD", shim)
}

#[test]
fn host_all_three_analyzers_work_on_3_10() {
    require!(tracepoints(), program("cc"));
    old().words("profile -- true").success().says("refused as by 3.10");
    check_split(old);
    check_sleeps(old());
    check_burst(old());
}

#[test]
fn host_an_overrun_is_exact_on_3_10() {
    require!(tracepoints(), program("cc"));
    check_overrun(old);
}
