//! A uprobe stays in every task of the target, whichever of its relatives end.

use perfscope_testkit::{Workload, perfscope, require};

/// Parents and children take turns on one CPU, and call `hit` 80 times. With a word, the parents are children too.
const FAMILY: &str = r#"
    #define _GNU_SOURCE
    #include <sched.h>
    #include <sys/wait.h>
    #include <unistd.h>
    __attribute__((noipa)) void hit(void) { __asm__ volatile(""); }
    static int family(void) {
        for (int child = 0; child < 2; child++) {
            if (fork()) continue;
            usleep(500), sched_yield(), usleep(2000 * child);
            hit();
            _exit(0);
        }
        sched_yield(), usleep(700);
        hit();
        while (wait(0) > 0) {}
        hit();
        return 0;
    }
    int main(int count, char **words) {
        cpu_set_t one = {0};
        CPU_SET(sched_getcpu(), &one);
        sched_setaffinity(0, sizeof one, &one);
        for (int i = 0; i < 20; i++) {
            if (count == 1) family();
            else if (fork()) wait(0);
            else _exit(family());
        }
    }"#;

/// The hits that `stat` or `trace` sees, and whether it doubts them.
fn hits(command: &str, words: &[&str]) -> (Option<u64>, bool) {
    let program = Workload::c("family", FAMILY).build();
    let probe = format!("uprobe:hit@{}", program.display());
    let run = perfscope!(command, "--format", "json", "-e", probe, "--", &program);
    let output = run.args(words).success();
    let (table, column) =
        if command == "stat" { ("counter", "count") } else { ("summary", "events") };
    (output.row(table)[column].as_u64(), output.stderr.contains("may be low"))
}

#[test]
fn host_no_hit_is_lost_among_grandchildren() {
    require!(tracepoints(), program("cc"), since("6.12"));
    assert_eq!(["stat", "trace"].map(|command| hits(command, &["deeper"])), [(Some(80), false); 2]);
}

#[test]
fn live_no_hit_is_lost_among_children_and_none_silently_further_down() {
    require!(tracepoints(), program("cc"));
    assert_eq!(hits("stat", &[]), (Some(80), false));
    let (count, is_doubted) = hits("trace", &["deeper"]);
    assert!(count == Some(80) || is_doubted, "{count:?}");
}
