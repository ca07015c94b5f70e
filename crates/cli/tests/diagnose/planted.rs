//! Programs with one planted cause each. The first finding must name it, and all shares must be right.

use perfscope_testkit::{Output, require};

use crate::diagnose::rig::{
    Cgroup, assert_first, can_plant, diagnose, diagnose_shielded, number, on_disk, planted, share,
    with_true_shares,
};

fn run(program: &str) -> Output {
    let folder = on_disk();
    with_true_shares(|| {
        let command = diagnose_shielded("").arg(planted());
        command.args([program, "500"]).arg(folder.path().join("file")).success()
    })
}

macro_rules! suite {
    ($($test:ident: $program:literal => $kind:literal $words:expr;)*) => {$(
        #[test]
        fn $test() {
            require!(that(can_plant(), "needs root, tracefs and cc"), cpus(2));
            let output = run($program);
            assert_first(&output, $kind, &$words);
        }
    )*};
}

suite! {
    host_a_hot_loop: "compute" => "cpu" ["hot_loop"];
    host_a_storm_of_short_calls: "call" => "syscall" ["getrandom", "call_storm"];
    host_a_storm_of_copies: "copy" => "syscall" ["system call read", "copy_storm"];
    host_a_storm_of_page_faults: "fault" => "page-fault" ["touch_pages"];
    host_a_stray_sleep: "nap" => "sleep" ["nanosleep", "stray_sleep"];
    host_a_lock_convoy: "convoy" => "lock" ["teller", "update_ledger"];
    host_a_lock_whose_holder_sleeps: "behind_sleeper" => "lock" ["update_ledger"];
    host_a_file_lock: "file_lock" => "lock" ["flock", "lock_file"];
    host_a_slow_child_behind_a_pipe: "slow_child" => "cpu" ["producer", "hot_loop"];
    host_a_sleepy_child_behind_a_pipe: "sleepy_child" => "sleep" ["producer", "stray_sleep"];
    host_a_slow_peer_behind_a_socket: "slow_peer" => "cpu" ["producer", "hot_loop"];
    host_a_worker_awaited_with_timeouts: "impatient" => "syscall" ["worker", "getrandom"];
    host_a_sleep_beside_a_busy_bystander: "busy_bystander" => "sleep" ["stray_sleep"];
    host_a_mix_of_cpu_and_sleep: "mix_cpu_sleep" => "cpu" ["hot_loop"];
    host_a_mix_of_sleep_calls_and_cpu: "mix_sleep_call_cpu" => "sleep" ["stray_sleep"];
    host_a_mix_of_faults_cpu_and_disk: "mix_fault_cpu_disk" => "page-fault" ["touch_pages"];
}

#[test]
fn host_an_idle_pool_is_in_no_finding_and_every_budget_adds_up() {
    require!(that(can_plant(), "needs root, tracefs and cc"), cpus(2));
    let output = run("idle_pool");
    assert_first(&output, "cpu", &["worker", "hot_loop"]);
    let of_pool = |row: &&perfscope_testkit::Value| row["comm"] == "pool";
    let pool: f64 =
        output.table("cause").iter().filter(of_pool).map(|row| number(row, "share")).sum();
    assert!(pool < 0.03, "{output}");
    let threads = output.table("thread");
    assert_eq!(threads.len(), 14, "{output}");
    for thread in threads {
        let parts = thread.as_object().unwrap().keys().filter(|name| name.ends_with("_ns"));
        let lifetime_ns = number(&thread, "lifetime_ns");
        assert_eq!(parts.map(|name| number(&thread, name)).sum::<f64>(), 2.0 * lifetime_ns);
        assert!(
            (490e6..=number(&output.row("summary"), "duration_ns")).contains(&lifetime_ns),
            "{thread}"
        );
    }
}

#[test]
fn host_a_slow_disk_and_a_worker_on_one_two_waits_away() {
    require!(that(can_plant() && Cgroup::available(), "needs root, tracefs, cc and cgroups"));
    for (program, thread) in [("flush", "planted"), ("worker_on_disk", "worker")] {
        let folder = on_disk();
        let (group, disk) = Cgroup::with_slow_disk(folder.path());
        let output = with_true_shares(|| {
            let command = diagnose_shielded("").args(group.entering()).arg(planted());
            command.args([program, "800"]).arg(folder.path().join("file")).success()
        });
        assert_first(
            &output,
            "io",
            &[thread, &format!("the disk {disk} in pwrite"), "write_journal"],
        );
    }
}

#[test]
fn host_a_noisy_neighbour() {
    require!(that(can_plant() && Cgroup::available(), "needs root, tracefs, cc and cgroups"));
    let group = Cgroup::new();
    let hogs = [(); 2].map(|()| group.run().arg(planted()).words("hog 60000").spawn());
    hogs.iter().for_each(|hog| drop(hog.wait_for_stdout("ready")));
    let output = with_true_shares(|| {
        diagnose().arg("--").args(group.entering()).arg(planted()).words("crowded 1000").success()
    });
    assert_first(&output, "run-queue", &["behind hog (pid "]);
}

#[test]
fn host_a_cpu_quota() {
    require!(that(can_plant() && Cgroup::available(), "needs root, tracefs, cc and cgroups"));
    let group = Cgroup::new().with_quota(25);
    let output = diagnose()
        .arg("--")
        .args(group.entering())
        .arg(planted())
        .words("throttled 1500")
        .success();
    assert_first(&output, "throttle", &["quota", "hot_loop"]);
    // The program cannot tell the two kinds of waiting apart itself.
    let waiting = share(&output, "throttle") + share(&output, "run-queue");
    assert!((waiting - number(&output.row("truth"), "throttle")).abs() <= 0.05, "{output}");
    assert!(share(&output, "throttle") > 0.6, "{output}");
}

/// Other kernels have other names in their stacks, and throttle in another way.
#[test]
fn guest_each_kind_of_wait_and_of_work_is_told_apart() {
    require!(guest(), cpus(2));
    std::fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu").unwrap();
    let group = Cgroup::new().with_quota(25);
    let script = r#"for name in flush behind_sleeper copy fault; do $0 $name 150 /dev/vda; done; "$@" $0 throttled 400"#;
    let output = diagnose()
        .args(["--no-user-callchain", "--", "sh", "-c", script])
        .arg(planted())
        .args(group.entering())
        .success();
    for (kind, activity) in [
        ("io", "the disk vda in pwrite"),
        ("lock", "a lock in futex"),
        ("syscall", "system call read"),
        ("page-fault", "page faults"),
        ("throttle", "quota"),
    ] {
        let fits = |row: &&perfscope_testkit::Value| {
            row["kind"] == kind
                && row["comm"] == "planted"
                && row["activity"].to_string().contains(activity)
        };
        let spent_ns: f64 =
            output.table("cause").iter().filter(fits).map(|row| number(row, "spent_ns")).sum();
        assert!(spent_ns > 10e6, "{kind}: {spent_ns}\n{output}");
    }
}
