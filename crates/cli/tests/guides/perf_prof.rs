//! Command lines that perf-prof's users type work with the program's name changed, or name why not.

use perfscope_testkit::{Run, Workload, require, scratch};

/// Each line, and a word of its results. All but listings are given a command to watch.
const WORKING: &[(&str, &str)] = &[
    ("trace -e sched:sched_wakeup -m 64 --tsc -N 20", "sched_wakeup"),
    ("trace -e sched:sched_wakeup -m 64 --clock-offset 0xff -N 20", "sched_wakeup"),
    (
        "trace -e 'sched:sched_wakeup/pid<prio/stack/,sched:sched_switch/next_pid<next_prio&&next_pid>0/' -m 64",
        "in userspace",
    ),
    ("trace -e sched:sched_wakeup,sched:sched_switch --ptrace", "sched_switch"),
    ("trace -e sched:sched_wakeup help", "target_cpu"),
    ("profile -F 997 -m 32 --exclude-user --watermark 50 -g --flame-graph profile", "profile.svg"),
    ("task-state -i 1000 -m 256 -SD", "sleeping"),
    ("task-state -i 1000 --no-interruptible", "running"),
    ("task-state --perins --ptrace", "typed"),
    (
        "multi-trace -e irq:softirq_entry/vec==1/ -e irq:softirq_exit/vec==1/ -i 1000 --than 100us --order --detail=-1ms",
        "count",
    ),
    (
        r#"multi-trace -e 'sched:sched_switch//role="(next_pid?1:0)|(prev_pid?2:0)"/' --cycle -i 1000"#,
        "sched_switch",
    ),
    (
        "nested-trace -e irq:softirq_entry/vec==1/,irq:softirq_exit/vec==1/ \
         -e timer:timer_expire_entry,timer:timer_expire_exit -i 1000 --impl call-delay",
        "count",
    ),
    ("syscalls -e raw_syscalls:sys_enter -e raw_syscalls:sys_exit -i 1000 -m 128 --perins", "read"),
    (
        "kmemprof -e kmem:kmalloc//size=bytes_alloc/stack/ -e kmem:kfree -m 128 --order -k ptr",
        "bytes",
    ),
    ("top -e sched:sched_wakeup//comm=comm/ --only-comm -m 64", "typed"),
    (
        "top -e sched:sched_stat_runtime//key=pid/comm=comm/top-by=runtime/,\
         sched:sched_switch//key=prev_pid/comm=prev_comm/ -m 64",
        "typed",
    ),
    (
        r#"top -e 'irq:softirq_entry//key=(_cpu<<32)|vec/printkey=printf(" %03d %d", key>>32, (int)key)/'"#,
        "SOFTIRQ_ENTRY",
    ),
    (
        "sql -e sched:sched_wakeup -i 1000 \
         --query 'SELECT comm, COUNT(*) FROM sched_wakeup GROUP BY comm ORDER BY COUNT(*) DESC'",
        "typed",
    ),
    (
        r#"sql -e irq:softirq_entry -i 1000 --query "SELECT symbolic('vec', vec), COUNT(*) FROM softirq_entry GROUP BY vec""#,
        "COUNT(*)",
    ),
    ("sql -e sched:sched_wakeup --output2 events.db -i 10000", "sched_wakeup"),
    ("python -e sched:sched_wakeup help", "def sched__sched_wakeup"),
    ("stat -e sched:sched_switch --period 100ms -i 1000", "sched_switch"),
    (
        "hrcount -e sched:sched_switch,sched:sched_wakeup//cpus=0-2/ --period 50ms -i 1000 --perins",
        "sched_switch",
    ),
    ("percpu-stat -i 1000", "cpu"),
    ("page-faults -g --exclude-user -N 100", "faults"),
    ("sched-migrate --detail", "same_llc"),
    ("usdt list /usr/lib/$(uname -m)-linux-gnu/libstdc++.so.6", "throw"),
    ("list", "sched:sched_switch"),
    ("profile -F 997 -g --exclude-user --than 30", "samples"),
    ("profile -F 997 -g --flame-graph cpu.folded", "cpu.folded.svg"),
    (
        "multi-trace -e sched:sched_wakeup,sched:sched_wakeup_new -e 'sched:sched_switch//key=next_pid/' \
         -k pid --order --than 4ms --detail",
        "sched_switch",
    ),
    (
        r#"kmemleak --alloc "kmem:kmalloc//ptr=ptr/size=bytes_alloc/stack/" --free "kmem:kfree//ptr=ptr/" --order -m 128 -g"#,
        "bytes",
    ),
    ("task-state -D --than 100ms -g", "count"),
    ("task-state -S --than 50ms -g", "sleeping"),
];

/// Lines that may fail, and the reason that they must then give.
const DEPENDING: &[(&str, &str)] = &[
    (
        "kmemprof -e 'kmem:mm_page_alloc//size=4096<<order/key=page/stack/' \
         -e kmem:mm_page_free//key=page/stack/ -m 256 --order",
        "unknown name `page`",
    ),
    ("hwstat", "no hardware counter"),
];

/// It works in the kernel for 30 ms, wakes a child of its own, and sleeps. Both keep to one CPU, since the wakeup of a
/// task on another is fired there, and so not by the target.
const TYPED: &str = r#"
    #define _GNU_SOURCE
    #include <fcntl.h>
    #include <sched.h>
    #include <time.h>
    #include <unistd.h>
    char buffer[1 << 20];
    int main(void) {
        int zero = open("/dev/zero", O_RDONLY), there[2], back[2];
        cpu_set_t here = {0};
        CPU_SET(sched_getcpu(), &here);
        if (sched_setaffinity(0, sizeof here, &here) || pipe(there) || pipe(back)) return 1;
        if (!fork()) {
            close(there[1]);
            while (read(there[0], buffer, 1) == 1 && write(back[1], buffer, 1) == 1) {}
            return 0;
        }
        while (clock() < 30000)
            if (read(zero, buffer, sizeof buffer) < 0) return 1;
        for (int round = 0; round < 10; round++)
            if (usleep(1000) || write(there[1], buffer, 1) != 1 || read(back[0], buffer, 1) != 1) return 1;
    }"#;

fn run(line: &str) -> perfscope_testkit::Output {
    let is_listing = line.ends_with("help") || line.split(' ').any(|word| word == "list");
    let script = format!("exec \"$0\" {line} {}", if is_listing { "" } else { "-- \"$1\"" });
    let shell = Run::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_perfscope")]);
    let folder = scratch();
    shell.arg(Workload::c("typed", TYPED).build()).current_dir(&folder).run()
}

#[test]
fn host_perf_prof_s_command_lines_work() {
    require!(tracepoints(), program("cc"), program("c++"));
    // Most of a run is spent waiting for the kernel to let go of its tracepoints.
    std::thread::scope(|scope| {
        for lines in WORKING.chunks(9) {
            scope.spawn(move || {
                for (line, word) in lines {
                    let output = run(line).success();
                    assert!(
                        output.stdout.contains(word) || output.stderr.contains(word),
                        "{output}"
                    );
                }
            });
        }
    });
    for (line, reason) in DEPENDING {
        let output = run(line);
        assert!(output.code() == 0 || output.stderr.contains(reason), "{output}");
    }
}
