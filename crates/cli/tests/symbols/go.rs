//! Go programs, built as servers ship them: with `-s -w`.

use std::path::{Path, PathBuf};

use perfscope_symbols::Binary;
use perfscope_testkit::{Doubt, Run, Workload, need, perfscope, require, scratch, undisturbed};

use crate::symbols::everywhere::{perfscope_alone, wait_until_hung};
use crate::symbols::folded::Folded;

const SPLIT: &str = include_str!("split.go");
const NEWEST: &str = "go-nocgo=1.26";
/// For short runs. About 0.3% of stacks are cut, in exec, clone and sigreturn, and 1% must be far from that.
const OFTEN: &str = "-F 5987";

/// Its C code keeps no frame pointer, and has another use for that register.
const C_CODE: &str = r#"package main
// #include <unistd.h>
// void goLeaf(void);
// __attribute__((noinline)) static void c_spin(void) {
//     for (volatile int i = 0; i < 100000; i++) __asm__ volatile("mov $1, %%ebp" ::: "rbp");
// }
// static void c_call_back(void) { goLeaf(); }
// static void c_hang(void) { for (write(2, "hangs\n", 6);;) pause(); }
import "C"
"#;
const C_WAYS: &str = r#"
//export goLeaf
func goLeaf() { for i := 0; i < 10; i++ { leaf() } }
func init() {
    ways["cgo"] = func() { C.c_spin() }
    ways["hung"] = func() { C.c_hang() }
    ways["callback"] = func() { C.c_call_back() }
}
"#;

/// Each way to spend time: a function that only it leads to, and callers that are easily lost.
const WAYS: [(&str, &str, &str); 7] = [
    ("plain", "main.spend;main.leaf", "main.spend;main.leaf"),
    ("deep", "main.descend;main.leaf", ";main.descend;main.descend;main.leaf"),
    ("systemstack", "runtime.callers.func1", "runtime.callers;runtime.systemstack;"),
    ("vdso", "time.now", "time.Now;"),
    ("morestack", "runtime.copystack", ";runtime.morestack;runtime.newstack;"),
    ("cgo", "asmcgocall;[unknown]", "main._Cfunc_c_spin;runtime.cgocall;runtime.asmcgocall;"),
    ("callback", "main.goLeaf", "main._Cfunc_c_call_back;runtime.cgocall;"),
];

fn split(go: &str) -> PathBuf {
    Workload::go("split", SPLIT).compiler(go).flag("-ldflags=-s -w").build()
}

fn split_with_c(go: &str) -> PathBuf {
    let source = SPLIT.replace("package main\n", C_CODE) + C_WAYS;
    Workload::go("split", &source).compiler(go).flag("-ldflags=-s -w").build()
}

fn newest() -> String {
    need::runtime_programs(NEWEST).join("go").display().to_string()
}

fn stacks_of(folder: &Path, command: &str, finish: impl FnOnce(Run) -> Run) -> (Folded, String) {
    let run = perfscope!().words(command).words("--export out.folded").current_dir(folder);
    let stderr = finish(run).success().stderr;
    (Folded::read(&folder.join("out.folded")), stderr)
}

/// The percentage under `most`, of the stacks that are under it or under `least`.
fn share_of_most(stacks: &Folded) -> f64 {
    let [most, least] = [";main.most;main.spend", ";main.least;main.spend"]
        .map(|name| stacks.count(|it| it.contains(name)) as f64);
    100.0 * most / (most + least)
}

fn is_whole(stack: &str) -> bool {
    stack.contains(";runtime.goexit;") && stack.contains(";main.work")
}

#[track_caller]
fn check(stacks: &Folded, ways: &[(&str, &str, &str)]) {
    let (all, cut) = (stacks.count(|_| true), stacks.count(|it| it.contains("[cut]")));
    println!("{:.1}% under most; {cut} of {all} stacks are cut", share_of_most(stacks));
    assert!((share_of_most(stacks) - 75.0).abs() <= 3.0 && cut * 100 <= all, "{stacks:#?}");
    for (way, mark, callers) in ways {
        let marked = stacks.count(|it| it.contains(mark));
        let whole = stacks.count(|it| it.contains(mark) && it.contains(callers) && is_whole(it));
        assert!(marked > 0 && whole * 10 >= marked * 9, "{way}: {whole} of {marked}: {stacks:#?}");
    }
}

fn check_on_cpu(program: &Path, ways: &[(&str, &str, &str)], options: &str) {
    let (folder, command) = (scratch(), format!("profile -g {options} --record perf.data"));
    let launch = |run: Run| run.arg("--").arg(program).args(ways.iter().map(|way| way.0));
    check(&stacks_of(folder.path(), &command, launch).0, ways);
    check(&stacks_of(folder.path(), "profile -g --input perf.data", |run| run).0, ways);
}

fn check_off_cpu(program: &Path) {
    undisturbed(|| measure_off_cpu(program));
}

fn measure_off_cpu(program: &Path) -> Result<(), Doubt> {
    let (stacks, said) =
        stacks_of(scratch().path(), "offcpu", |run| run.arg("--").arg(program).arg("asleep"));
    let slept = |prefix: &str| -> f64 {
        said.lines().filter_map(|line| line.strip_prefix(prefix)?.parse::<f64>().ok()).sum()
    };
    // The program's own times take in its waits for a CPU, and the planted ones do not.
    let own: f64 = 100.0 * slept("slept 30 ") / (slept("slept 30 ") + slept("slept 10 "));
    assert_eq!(
        stacks.count(|it| it.contains("syscall.Nanosleep") && !is_whole(it)),
        0,
        "{stacks:#?}"
    );
    // A sleep whose end gives no event is left out.
    let is_right = (own.min(75.0) - 3.0..=own.max(75.0) + 3.0).contains(&share_of_most(&stacks));
    is_right.then_some(()).ok_or_else(|| Doubt::MissedSwitches(format!("{own} {stacks:#?}")))
}

fn check_lines(go: &str) {
    let line_of = |text| SPLIT.lines().position(|line| line.contains(text)).unwrap() as u32 + 1;
    let expected = [
        ("main.innermost", line_of("// STEP"), true),
        ("main.inlined", line_of("// CALL"), true),
        ("main.leaf", line_of("func leaf"), false),
    ];
    let mut binary = Binary::open(split(go)).unwrap();
    let leaf = binary.functions_named("main.leaf").remove(0);
    let is_step = |address| {
        let frames = binary.resolve(address);
        let found =
            frames.iter().map(|it| (it.name().unwrap(), it.line().unwrap_or(0), it.is_inlined()));
        found.eq(expected) && frames.iter().all(|it| it.file().unwrap().ends_with("/split.go"))
    };
    assert!((leaf.address..leaf.address + leaf.size).any(is_step));
}

#[test]
fn lines_and_inlined_calls_come_from_go_s_own_table() {
    require!(program("go"), runtime(NEWEST));
    check_lines("go");
    check_lines(&newest());
}

#[test]
fn host_stacks_of_debian_s_go_are_whole_across_stack_switches_and_cgo() {
    require!(root(), program("go"));
    check_on_cpu(&split_with_c("go"), &WAYS, "-F 1999");
    check_off_cpu(&split("go"));
}

#[test]
fn host_stacks_of_the_newest_go_are_whole_across_stack_switches_and_cgo() {
    require!(root(), runtime(NEWEST));
    check_on_cpu(&split_with_c(&newest()), &WAYS, "-F 1999");
    check_off_cpu(&split(&newest()));
}

#[test]
fn host_go_stacks_are_whole_by_frame_pointers_too() {
    require!(root(), program("go"), runtime(NEWEST));
    let relocatable = Workload::go("split", SPLIT).flags(["-ldflags=-s -w", "-buildmode=pie"]);
    for program in [relocatable.build(), split(&newest())] {
        check_on_cpu(&program, &[WAYS[0], WAYS[2], WAYS[4]], &format!("--call-graph fp {OFTEN}"));
    }
}

#[test]
fn host_a_running_go_program_needs_no_preparation() {
    require!(root(), program("go"));
    let process = Run::new(split("go")).arg("systemstack").env("FOREVER", "1").spawn();
    process.wait_for_stderr("ready");
    let command = format!("profile -g --duration 0.4 -p {}", process.pid());
    let (stacks, _) = stacks_of(scratch().path(), &command, |run| run);
    let switched = |stack: &str| stack.contains("runtime.callers.func1");
    assert!(
        stacks.count(|it| switched(it) && is_whole(it)) * 10 > stacks.count(switched) * 9,
        "{stacks:#?}"
    );
}

#[test]
fn host_a_goroutine_that_hangs_in_c_has_its_stack() {
    require!(tracepoints(), program("go"));
    let process = Run::new(split_with_c("go")).arg("hung").spawn();
    process.wait_for_stderr("hangs");
    wait_until_hung(&process.pid().to_string());
    let command = format!("offcpu --duration 0.3 -p {}", process.pid());
    let (stacks, _) = stacks_of(scratch().path(), &command, |run| run);
    let hung = |stack: &str| stack.contains(";main._Cfunc_c_hang;") && stack.contains("pause");
    assert!(stacks.count(|it| hung(it) && is_whole(it)) > 0, "{stacks:#?}");
}

#[test]
fn host_go_stacks_are_whole_for_the_whole_machine() {
    require!(root(), program("go"), program("unshare"));
    let folder = scratch();
    let profile = perfscope_alone().words(&format!("profile -g -a {OFTEN} --export out.folded --"));
    profile.arg(split("go")).words("plain systemstack").current_dir(folder.path()).success();
    let own = Folded::read(&folder.path().join("out.folded")).only(|it| it.starts_with("split"));
    check(&own, &[WAYS[0], WAYS[2]]);
}

#[test]
fn host_without_ebpf_a_goroutine_s_own_stack_is_whole_and_the_system_stack_is_cut() {
    require!(perf_events(), program("go"));
    let launch = |run: Run| run.arg("--").arg(split("go")).words("plain systemstack");
    let (stacks, _) = stacks_of(scratch().path(), "profile -g --no-language-frames", launch);
    let inlined = ";main.spend;main.leaf;main.inlined;main.innermost";
    assert!(stacks.count(|it| it.ends_with(inlined) && is_whole(it)) > 0, "{stacks:#?}");
    assert_eq!(stacks.count(|it| it.contains("main.leaf") && !is_whole(it)), 0, "{stacks:#?}");
    assert!(stacks.count(|it| it.contains("[cut];runtime.systemstack;")) > 0, "{stacks:#?}");
}
