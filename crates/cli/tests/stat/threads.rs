//! `--per-thread` on a kernel that writes no record of a thread's counts, as Linux 5.13 to 6.18 do not.

use perfscope_testkit::{Run, Workload, perfscope, require};

/// Preloaded, it takes away the request for those records.
const SILENCE: &str = r#"#define _GNU_SOURCE
    #include <dlfcn.h>
    #include <linux/perf_event.h>
    #include <sys/syscall.h>
    long syscall(long number, long a, long b, long c, long d, long e, long f) {
        if (number == SYS_perf_event_open) ((struct perf_event_attr *)a)->inherit_stat = 0;
        return ((long (*)(long, ...))dlsym(RTLD_NEXT, "syscall"))(number, a, b, c, d, e, f);
    }"#;

/// Each thread is named for how often it changes its folder, sleeps and moves to another CPU.
/// With an argument, a child is still there when the run ends.
const THREADS: &str = r#"#define _GNU_SOURCE
    #include <pthread.h>
    #include <sched.h>
    #include <signal.h>
    #include <stdlib.h>
    #include <unistd.h>
    static cpu_set_t allowed;
    static void *work(void *name) {
        pthread_setname_np(pthread_self(), name);
        for (int turn = atoi(name), cpu = 0; turn > 0 && !chdir("."); turn--) {
            cpu_set_t one = {0};
            do cpu = (cpu + 1) % CPU_SETSIZE; while (!CPU_ISSET(cpu, &allowed));
            CPU_SET(cpu, &one), sched_setaffinity(0, sizeof one, &one), usleep(200);
        }
        return NULL;
    }
    int main(int count, char **words) {
        pthread_t one, two;
        sched_getaffinity(0, sizeof allowed, &allowed);
        pid_t watcher = getppid();
        if (count > 1 && fork() == 0) {
            for (close(1), close(2); kill(watcher, 0) == 0;) usleep(20000);
            _exit(0);
        }
        pthread_create(&one, NULL, work, "20"), pthread_create(&two, NULL, work, "30");
        work("10");
        return pthread_join(one, NULL) + pthread_join(two, NULL);
    }"#;

fn stat(events: &str) -> Run {
    let library = Workload::c("silence.so", SILENCE).flags(["-shared", "-fPIC"]).build();
    let workload = Workload::c("moving-threads", THREADS).flag("-pthread").build();
    perfscope!("stat", "--per-thread", "--format", "json", "-e", events, workload)
        .env("LD_PRELOAD", library)
}

#[test]
fn host_threads_are_told_apart_by_their_last_samples() {
    require!(tracepoint("syscalls:sys_enter_chdir"), program("cc"), since("6.12"));
    let output =
        stat("{task-clock,syscalls:sys_enter_chdir},syscalls:sys_enter_sched_setaffinity,cs")
            .success();
    let rows = output.table("counter");
    assert_eq!((rows.len(), output.table("note").len()), (12, 0), "{output}");
    for row in rows {
        let (turns, count) =
            (row["comm"].as_str().unwrap().parse::<u64>().unwrap(), row["count"].as_u64().unwrap());
        let is_exact = row["event"].as_str().unwrap().starts_with("syscalls");
        assert!(if is_exact { count == turns } else { count > 0 }, "{output}");
    }
    let output = stat("syscalls:sys_enter_chdir")
        .arg("linger")
        .success()
        .says("1 threads that had not ended");
    assert_eq!(output.row_where("counter", "comm", "30")["count"], 30);
}
