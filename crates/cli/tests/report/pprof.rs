//! What `go tool pprof` makes of a real run, and a profile of an event that is not time.

use perfscope_symbols::BuildId;
use perfscope_testkit::{Run, Workload, perfscope, require, scratch};

#[test]
fn pprof_has_the_time_of_each_sample_and_finds_the_instructions() {
    require!(program("go"), program("cc"), root());
    let source = "#include <time.h>
        __attribute__((noinline)) void spin(void) { for (volatile int i = 0; i < 1000000; i++) {} }
        int main(void) { while (clock() < CLOCKS_PER_SEC / 10) spin(); }";
    let (folder, program) = (scratch(), Workload::c("tenth", source).build());
    let ours = |words: &str| perfscope!().words(words).current_dir(folder.path());
    let live =
        ours("profile -F 500 --record run.data --export live.pb.gz --format json --").arg(&program);
    // Even a machine that has a cycle counter is sampled by its clock.
    let pmu = Workload::c("pretend-pmu.so", include_str!("../hardware/pretend_pmu.c"));
    let live =
        live.env("LD_PRELOAD", pmu.flags(["-shared", "-fPIC"]).build()).env("PRECISION", "0");
    let rows = live.success().table("function");
    let samples: u64 = rows.iter().map(|row| row["self"].as_u64().unwrap()).sum();
    ours("report -i run.data --stdio --export later.pb.gz").success();
    for file in ["live.pb.gz", "later.pb.gz"] {
        let pprof = |view: &str| {
            let run = Run::new("go").words(&format!("tool pprof {view} {file}"));
            run.current_dir(folder.path()).env("HOME", folder.path()).success().stdout
        };
        let (raw, top) = (pprof("-raw"), pprof("-top -unit ms"));
        assert!(raw.contains("PeriodType: cpu nanoseconds\nPeriod: 2000000\n"), "{raw}");
        assert!(raw.contains("samples/count cpu/nanoseconds"), "{raw}");
        assert!(top.contains(&format!("of {}ms total", 2 * samples)), "{top}");
        assert!(
            top.contains(&format!("Build ID: {}", BuildId::of_file(&program).unwrap().unwrap())),
            "{top}"
        );
        let code = pprof("-disasm spin");
        let is_hot = |line: &&str| {
            line.contains(": ")
                && line.split_whitespace().next().is_some_and(|it| it.ends_with("ms"))
        };
        assert!(code.contains("ROUTINE") && code.lines().any(|line| is_hot(&line)), "{code}");
    }
}

#[test]
fn a_profile_of_another_event_counts_that_event() {
    require!(program("cc"), root());
    let source = "#include <sys/mman.h>
        #include <unistd.h>
        __attribute__((noinline)) void touch(volatile char *at, long page) { for (int i = 0; i < 500; i++) at[i * page] = 1; }
        int main(void) {
            long page = getpagesize();
            char *memory = mmap(0, 500 * page, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            madvise(memory, 500 * page, MADV_NOHUGEPAGE), touch(memory, page);
        }";
    let program = Workload::c("toucher", source).flag("-O0").build();
    let run =
        perfscope!("profile", "-e", "page-faults/period=1/", "--format", "json", "--", program);
    assert_eq!(run.success().row_where("function", "symbol", "touch")["self"], 500);
}
