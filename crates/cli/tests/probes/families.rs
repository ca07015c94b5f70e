//! A uprobe stays in every task of the target, whichever of its relatives end.

use perfscope_testkit::{Output, Workload, perfscope, require};

/// On one CPU, parents and children take turns through a pipe. Each then calls `hit`, one of them after the other has
/// ended. With a word, it is a child that does all this.
const FAMILY: &str = r#"
    #define _GNU_SOURCE
    #include <sched.h>
    #include <sys/wait.h>
    #include <unistd.h>
    __attribute__((noipa)) void hit(void) { __asm__ volatile(""); }
    int main(int count, char **words) {
        cpu_set_t one = {0};
        CPU_SET(sched_getcpu(), &one);
        sched_setaffinity(0, sizeof one, &one);
        if (count > 1 && fork()) return wait(0) < 0;
        for (int i = 0; i < 20; i++) {
            int ends[2];
            char byte;
            if (pipe(ends)) return 1;
            if (!fork()) {
                usleep(i % 2 * 500);
                hit();
                _exit(write(ends[1], "", 1) != 1);
            }
            if (read(ends[0], &byte, 1) != 1 || wait(0) < 0) return 1;
            hit();
        }
    }"#;

/// The hits that `stat` and `trace` see, each with its output.
fn hits(words: &[&str]) -> [(Option<u64>, Output); 2] {
    let program = Workload::c("family", FAMILY).build();
    [("stat", "counter", "count"), ("trace", "summary", "events")].map(
        |(command, table, column)| {
            let probe = format!("uprobe:hit@{}", program.display());
            let output = perfscope!(command, "--format", "json", "-e", probe, "--", &program)
                .args(words)
                .success();
            (output.row(table)[column].as_u64(), output)
        },
    )
}

#[test]
fn host_no_hit_is_lost_among_children_and_grandchildren() {
    require!(tracepoints(), program("cc"), since("6.12"));
    for (count, output) in hits(&[]).into_iter().chain(hits(&["deeper"])) {
        assert!(count == Some(40) && !output.stderr.contains("may be low"), "{output}");
    }
}

#[test]
fn live_hits_among_grandchildren_are_all_seen_or_said_to_be_doubtful() {
    require!(tracepoints(), program("cc"));
    for (count, output) in hits(&[]) {
        assert!(count == Some(40) && !output.stderr.contains("may be low"), "{output}");
    }
    for (count, output) in hits(&["deeper"]) {
        assert!(count == Some(40) || output.stderr.contains("may be low"), "{output}");
    }
}
