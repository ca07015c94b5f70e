//! Selecting, merging and comparing.

use std::time::{SystemTime, UNIX_EPOCH};

use perfscope_testkit::{Run, Workload, require, wait_until};

use crate::remote::rig::{Place, busy, number, samples, total};

fn now() -> String {
    format!("@{:.6}", SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64())
}

#[test]
fn host_reports_merge_hosts_and_select_among_them() {
    require!(perf_events(), program("cc"));
    let place = Place::new();
    let collector = place.collector("");
    let url = &collector.url;
    let run = |host, build, name| {
        samples(
            &place
                .once(url, &format!("--host-name {host}"), &place.copy(&busy(build), name))
                .success(),
        )
    };
    let (web_1, web_2, between, db) =
        (run("web-1", 1, "app"), run("web-2", 1, "app"), now(), run("../db", 2, "sql"));
    assert!(place.files("store").iter().all(|path| !path.contains("web") && !path.contains("..")));

    for (options, expected) in [
        ("", web_1 + web_2 + db),
        ("--host web-*", web_1 + web_2),
        ("--host web-2,../db", web_2 + db),
        ("--process sql", db),
        (&format!("--since {between}"), db),
        (&format!("--until {between} --since 10m"), web_1 + web_2),
    ] {
        assert_eq!(samples(&place.report(url, options)), expected, "{options}");
    }
    let by_host =
        place.report(url, "--sort host --label host --export all.folded --weight samples");
    assert_eq!(by_host.row_where("group", "host", "web-2")["self"], web_2);
    let folded = std::fs::read_to_string(place.path("all.folded")).unwrap();
    let of_db = folded.lines().filter(|line| line.starts_with("../db;sql;"));
    assert_eq!(
        of_db.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum::<u64>(),
        db
    );

    let pid = number(&place.report(url, "--sort pid --process sql").row("group"), "pid");
    assert_eq!(samples(&place.report(url, &format!("--process {pid}"))), db);
    assert_eq!(place.report(url, &format!("--sort comm --pid {pid}")).row("group")["self"], db);
    let lines = place.report(url, "--sort srcline --no-children").table("group");
    assert!(lines[0]["srcline"].as_str().unwrap().ends_with(".c:21"), "{}", lines[0]);

    let in_hotter =
        number(&place.report(url, "").row_where("function", "symbol", "hotter"), "self");
    for sides in [
        "host=web-1,host=web-2 host=../db",
        &format!("--since {between} --host web-1,web-2,../db until={between},since=1h process=sql"),
    ] {
        let row = place.ask("diff", url, sides).success().row_where("diff", "symbol", "hotter");
        assert_eq!((number(&row, "before"), number(&row, "after")), (0, in_hotter), "{sides}");
    }
    assert_eq!(place.ask("task hosts", url, "").success().table("host").len(), 3);

    for (command, options, status, text) in [
        ("report", "--host mail", 1, "no profile in that selection"),
        ("report", "--container abc", 1, "no profile in that selection"),
        ("report", "--task 0123", 1, "no task with that id"),
        ("report", "--since 5", 2, "is not a moment"),
        ("report", "--since 1m --until 2m", 2, "before it starts"),
        ("report", "-C 0", 2, "carry no CPU"),
        ("report", "--symfs .", 2, "do not apply"),
        ("report", "-e faults", 1, "there is no event faults"),
        ("diff", "old.data new.data", 2, "is not a selection"),
        ("annotate", "lukewarm", 1, "the hottest are hot"),
    ] {
        place.ask(command, url, options).exits(status).says(text);
    }
    place.run("report -i all.folded --sort host").exits(2).says("only with --collector");
    place.run("report -i all.folded --host web-1").exits(2).says("--collector");
}

/// Spins in generated code that a perf map names, and then in the kernel.
const GENERATED: &str = r#"
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
__attribute__((section("spin"), noipa)) void pattern(void) { for (volatile int i = 0; i < 1000000; i++); }
extern char __start_spin[], __stop_spin[];
int main(void) {
    static char text[1 << 20];
    char *code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, __start_spin, __stop_spin - __start_spin);
    __builtin___clear_cache(code, code + 4096);
    sprintf(text, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(text, "w");
    fprintf(map, "%lx 1000 made_at_run_time\n", (long)code);
    fclose(map);
    fprintf(stderr, "<%s>\n", text);
    while (clock() < 50000) ((void (*)(void))code)();
    for (int zero = open("/dev/zero", O_RDONLY); clock() < 100000;) if (read(zero, text, sizeof text) < 0) break;
    return 7;
}"#;

#[test]
fn host_kernel_and_jit_names_travel_with_the_profile() {
    require!(root(), perf_events(), program("cc"));
    let (place, program) =
        (Place::new(), Workload::c("generated", GENERATED).flags(["-O2", "-static"]).build());
    let collector = place.collector("");
    let output = place.once(&collector.url, "--kernel-callchain", &program).exits(7);
    std::fs::remove_file(output.stderr.split(['<', '>']).nth(1).unwrap()).unwrap();
    let report = place.report(&collector.url, "");
    assert!(
        total(&report, "made_at_run_time") > 0 && total(&report, "vfs_read") > 0,
        "{}",
        report.stdout
    );
}

#[test]
fn host_a_report_tells_of_an_agent_that_could_not_sample_the_kernel() {
    require!(root(), perf_events(), program("cc"));
    let paranoid = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap();
    let level: i32 = paranoid.trim().parse().unwrap();
    let place = Place::new();
    let collector = place.run("collector --listen 127.0.0.1:0 --store store").unprivileged();
    let collector = crate::remote::rig::Collector::start(collector);
    let agent = place.once(&collector.url, "--host-name lowly", &busy(1)).unprivileged();
    // Debian's kernels refuse such a user altogether at level 3.
    if agent.run().code() != 0 {
        return assert!(level > 2);
    }
    let report = place.report(&collector.url, "");
    assert_eq!(report.stdout.contains("on lowly, the agent may not sample the kernel"), level >= 2);
    assert_eq!(report.stdout.contains("user_code_only"), level >= 2);
}

#[test]
fn guest_a_whole_machine_is_told_apart_by_container() {
    require!(kernel("6.1"), program("cc"));
    let (place, container) = (Place::new(), "c0ffee00".repeat(8));
    let cgroup = format!("/sys/fs/cgroup/fleet.slice/docker-{container}.scope");
    std::fs::create_dir_all(&cgroup).unwrap();
    let (program, collector) = (place.copy(&busy(1), "boxed"), place.collector(""));
    let script = format!("echo $$ > {cgroup}/cgroup.procs; exec nice -n 19 \"$0\" 600000");
    let _work = Run::new("sh").arg("-c").arg(script).arg(program).spawn();
    let agent = place
        .agent(
            &collector.url,
            "-F 29 -i 1s --deny perfscope --deny lib* --deny ld-* --deny remote-*",
        )
        .spawn();
    wait_until("the program is sent", || agent.stdout().contains("/boxed"));
    let taken = samples(&agent.interrupt().success());

    let all = place.report(&collector.url, "--sort container");
    assert_eq!(samples(&all), taken);
    let inside = number(&all.row_where("group", "container", container), "self");
    assert!(inside < taken);
    for options in ["--container c0ffee00c0ff", "--cgroup fleet.slice"] {
        let report = place.report(&collector.url, options);
        assert!(
            samples(&report) == inside && total(&report, "hot") + total(&report, "cold") > 0,
            "{options}"
        );
    }
}

#[test]
fn host_python_frames_reach_the_collector_and_keep_their_colour() {
    require!(root(), path("/usr/bin/python3"));
    let place = Place::new();
    let collector = place.collector("");
    let script = "def planted():\n    for _ in range(3_000_000): pass\nplanted()";
    let agent = place.agent(&collector.url, "--once -F 997 --no-kernel-callchain");
    agent.words("-- /usr/bin/python3 -S -c").arg(script).success();
    let graph = place.path("cpu.svg");
    let report = place.ask("report", &collector.url, "--export").arg(&graph).success();
    assert!(total(&report, "planted") > samples(&report) / 2, "{report}");
    assert!(std::fs::read_to_string(graph).unwrap().contains("Python"));
}
