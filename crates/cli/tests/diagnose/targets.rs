//! Running processes, cgroups, recordings, and what an ordinary user gets.

use perfscope_testkit::{Run, Value, Workload, perfscope, require, scratch};

use crate::diagnose::rig::{
    Cgroup, assert_first, can_plant, diagnose, diagnose_shielded, number, on_disk, planted, share,
    with_true_shares,
};

#[test]
fn host_a_running_process_is_explained_by_the_thread_that_works() {
    require!(that(can_plant(), "needs root, tracefs and cc"), cpus(2));
    let program = Run::new(planted()).words("pool_and_naps 60000").spawn();
    let threads = || std::fs::read_dir(format!("/proc/{}/task", program.pid())).unwrap().count();
    perfscope_testkit::wait_until("the pool is there", || threads() == 14);
    let output = diagnose().words(&format!("-p {} --duration 0.9", program.pid())).success();
    assert_first(&output, "sleep", &["worker", "stray_sleep"]);
    let next = format!("perfscope offcpu -p {} --duration 0.9", program.pid());
    assert_eq!(output.table("finding")[0]["next"], next);
    let truth = program.interrupt().success().row("truth");
    assert!((share(&output, "sleep") - number(&truth, "sleep")).abs() <= 0.05, "{truth}\n{output}");
}

#[test]
fn host_the_text_fits_a_screen_and_each_next_command_runs() {
    require!(that(can_plant(), "needs root, tracefs and cc"));
    let folder = on_disk();
    let script = r#"for name in compute call fault nap flush file_lock; do "$0" $name 50 file; done > /dev/null"#;
    let command = |run: Run| {
        run.args(["--", "sh", "-c", script]).arg(planted()).current_dir(&folder).success()
    };
    let text = command(perfscope!("diagnose", "--export", "page.html")).stdout;
    assert!(text.lines().count() <= 30, "{text}");
    assert!(text.lines().filter(|line| line.len() > 100).count() <= 1, "{text}");
    let page = std::fs::read_to_string(folder.path().join("page.html")).unwrap();
    assert!(
        ["Findings", "Threads", "Flame graph", "Heat map", "touch_pages"]
            .iter()
            .all(|part| page.contains(part))
    );
    let findings = command(diagnose()).table("finding");
    assert!(findings.len() >= 6, "{findings:?}");
    for finding in findings {
        let (next, _) =
            finding["next"].as_str().unwrap().split_once(" -- sh -c 'for name").unwrap();
        perfscope!().words(next.trim_start_matches("perfscope")).words("-- true").success();
    }
}

#[test]
fn host_the_path_is_followed_inside_a_pid_namespace() {
    require!(that(can_plant(), "needs root, tracefs and cc"), program("unshare"));
    let inside = || diagnose_shielded("unshare --pid --fork --mount-proc");
    let output = with_true_shares(|| inside().arg(planted()).words("slow_child 400").success());
    assert_first(&output, "cpu", &["producer", "hot_loop"]);
}

#[test]
fn host_a_cgroup_is_diagnosed_alone() {
    require!(that(
        can_plant() && Cgroup::watchable().is_some(),
        "needs root, tracefs, cc and cgroup2"
    ));
    let group = Cgroup::watchable().map(|root| Cgroup::below(&root, false)).unwrap();
    let hog = group.run().arg(planted()).words("hog 60000").spawn();
    hog.wait_for_stdout("ready");
    let output = diagnose().args(["--cgroups", group.name(), "--duration", "0.3"]).success();
    let only = output.row("thread");
    assert!(only["comm"] == "hog" && only["lifetime_ns"] == 300_000_000, "{output}");
    assert_eq!(output.row_where("finding", "kind", "cpu")["function"], "hot_loop");
}

#[test]
fn host_a_recording_gives_the_same_findings_and_their_next_commands_run() {
    require!(that(can_plant(), "needs root, tracefs and cc"));
    let folder = scratch();
    let file = folder.path().join("a b.data");
    let live = diagnose()
        .arg("--record")
        .arg(&file)
        .arg("--")
        .arg(planted())
        .words("convoy 200")
        .success();
    let replayed = diagnose().arg("--input").arg(&file).success();
    let said = |output: &perfscope_testkit::Output| -> Vec<_> {
        output
            .table("finding")
            .iter()
            .map(|row| format!("{} {:.2}", row["summary"], number(row, "share")))
            .collect()
    };
    assert_eq!(said(&live), said(&replayed));
    assert_first(&replayed, "lock", &["update_ledger"]);
    for finding in &replayed.table("finding")[..2] {
        let next = finding["next"].as_str().unwrap().replacen("perfscope", "\"$0\"", 1);
        Run::new("sh").args(["-c", &next, env!("CARGO_BIN_EXE_perfscope")]).success();
    }
}

#[test]
fn host_an_ordinary_user_gets_what_can_be_seen_and_is_told_the_rest() {
    require!(root(), program("cc"));
    let paranoid = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap();
    require!(that(
        paranoid.trim().parse::<i32>().unwrap() <= 2,
        "needs kernel.perf_event_paranoid at most 2"
    ));
    // Such a user cannot shield the program, so only what it got of a CPU is compared.
    let run = |program| diagnose().arg("--").arg(planted()).words(program).unprivileged().success();
    let (copies, faults, mix) = (run("copy 300"), run("fault 300"), run("mix_cpu_sleep 400"));
    assert!(share(&copies, "syscall") > 3.0 * share(&copies, "cpu"), "{copies}");
    assert!(
        share(&faults, "page-fault") > share(&faults, "cpu").max(share(&faults, "syscall")),
        "{faults}"
    );
    assert!((share(&mix, "cpu") - number(&mix.row("truth"), "cpu")).abs() < 0.1, "{mix}");
    assert!(share(&mix, "sleep") > 0.15, "{mix}");
    assert_eq!(mix.row_where("finding", "kind", "cpu")["function"], "hot_loop");
    assert!(mix.stdout.contains("Run as root to see everything"), "{mix}");
}

#[test]
fn host_an_ordinary_user_gets_stacks_where_kernel_frames_are_refused() {
    require!(perf_events(), program("cc"));
    for options in ["-g", "-g --exclude-kernel"] {
        let profile =
            perfscope!("profile", "--format", "json").words(options).arg("--").arg(planted());
        let output = profile.words("compute 100").unprivileged().success();
        assert!(number(&output.row_where("function", "symbol", "main"), "total") > 0.0, "{output}");
    }
}

#[test]
fn host_a_recording_without_switches_and_a_missing_level_are_refused() {
    require!(perf_events());
    let folder = scratch();
    let file = folder.path().join("samples.data");
    perfscope!("profile", "--record", &file, "--", "true").success();
    diagnose().arg("--input").arg(&file).exits(1).says("perfscope diagnose --record FILE");
    diagnose().words("--exclude-kernel -- true").exits(2).says("no level can be left out");
    diagnose().words("--no-kernel-callchain -- true").exits(2).says("kernel frames");
}

#[test]
fn guest_the_whole_machine_is_explained_by_the_program_that_keeps_it_busy() {
    require!(kernel("6.12"), cpus(2));
    let hog = Run::new(planted()).words("hog 60000").spawn();
    hog.wait_for_stdout("ready");
    let output = perfscope!("diagnose")
        .words("-a --duration 0.3 --no-user-callchain --format json")
        .success();
    let thread = output.row_where("thread", "comm", "hog");
    assert!(thread["tid"] == hog.pid() && thread["lifetime_ns"] == 300_000_000, "{output}");
    // Under emulation, perfscope may be as busy as the program, and share its CPU.
    let in_loop = |row: &&Value| row["comm"] == "hog" && row["function"] == "hot_loop";
    let causes = output.table("cause");
    let loop_ns: f64 = causes.iter().filter(in_loop).map(|row| number(row, "spent_ns")).sum();
    assert!(loop_ns > 100e6, "{output}");
    // Idle threads and idle CPUs are no cause.
    assert_eq!(share(&output, "sleep"), 0.0, "{output}");
    let next = &output.row_where("finding", "kind", "cpu")["next"];
    assert_eq!(next, "perfscope profile -g -a --duration 0.3");
}

#[test]
fn host_switches_too_many_to_unwind_still_have_their_functions() {
    require!(that(can_plant(), "needs root, tracefs and cc"));
    let source = r#"
        #define _GNU_SOURCE
        #include <pthread.h>
        #include <sched.h>
        #include <unistd.h>
        int there[2], back[2];
        char ball;
        __attribute__((noinline)) void *pong(void *unused) {
            for (int i = 0; i < 5000 && read(there[0], &ball, 1) && write(back[1], &ball, 1); i++) {}
            return unused;
        }
        __attribute__((noinline)) void ping(void) {
            for (int i = 0; i < 5000 && write(there[1], &ball, 1) && read(back[0], &ball, 1); i++) {}
        }
        int main(void) {
            cpu_set_t one = {0};
            pthread_t other;
            CPU_SET(sched_getcpu(), &one);
            if (sched_setaffinity(0, sizeof one, &one) || pipe(there) || pipe(back)) return 1;
            pthread_create(&other, 0, pong, 0);
            ping();
        }"#;
    let program =
        Workload::c("pingpong", source).flags(["-fomit-frame-pointer", "-pthread"]).build();
    let output = diagnose_shielded("").within(1024, 120).arg(program).success();
    // Frame pointers lead no further than the C library.
    let waits = output.table("cause").into_iter().filter(|row| row["kind"] == "run-queue");
    let functions: Vec<_> = waits.map(|row| row["function"].clone()).collect();
    assert!(functions.iter().any(|name| name == "ping" || name == "pong"), "{output}");
    let stray = |row: &&Value| row["function"] == "read" || row["function"] == "write";
    let stray: f64 =
        output.table("cause").iter().filter(stray).map(|row| number(row, "share")).sum();
    assert!(stray < 0.05, "{output}");
    assert!(output.stdout.contains("it ran slower than it does alone"), "{output}");
}
