//! Arguments, variables and results in user programs.

use perfscope_testkit::{Signal, Workload, perfscope, require, scratch, wait_until};

use crate::probes::{ORDERS, field, line_of, orders, ten, trace};

fn check_values(compiler: &str, flags: &[&str]) {
    let line = format!("uprobe:orders.c:{}(doubled,handled)", line_of(ORDERS, "MARK"));
    let probes = [
        "uprobe:parse(len,name:string,order->id,order->customer->zone,order->customer->code:string,order->stage,order->sizes[1][2],arg1)",
        "uretprobe:parse",
        &line,
        "uprobe:spread(b,seventh)",
        "uprobe:note(amount)",
    ];
    let output = trace(&orders(compiler, flags), &probes).success();
    let amounts: Vec<_> = (0..10).flat_map(|i| [i.into(), (1000 + i).into()]).collect();
    for (event, name, expected) in [
        ("uprobe:parse", "len", ten(|i| i - 3)),
        ("uprobe:parse", "arg1", ten(|i| i - 3)),
        ("uprobe:parse", "name", ten(|i| if i % 2 == 1 { "wide" } else { "word" })),
        ("uprobe:parse", "id", ten(|i| 100 + i)),
        ("uprobe:parse", "zone", ten(|_| -7)),
        ("uprobe:parse", "code", ten(|_| "north")),
        ("uprobe:parse", "stage", ten(|_| 5)),
        ("uprobe:parse", "sizes", ten(|i| i)),
        ("uretprobe:parse", "retval", ten(|i| 6 - 2 * i)),
        ("uprobe:orders.c", "doubled", ten(|i| 2 * i - 6)),
        ("uprobe:orders.c", "handled", ten(|i| 501 + i)),
        ("uprobe:spread", "b", ten(|i| i + 1)),
        ("uprobe:spread", "seventh", ten(|i| -i)),
        ("uprobe:note", "amount", amounts),
    ] {
        assert_eq!(field(&output, event, name), expected, "{name} with {compiler} {flags:?}");
    }
}

#[test]
fn live_values_are_right_in_optimized_code() {
    require!(tracepoints(), program("gcc"));
    check_values("gcc", &["-O2", "-fomit-frame-pointer"]);
}

#[test]
fn values_are_right_without_optimization_or_pie() {
    require!(tracepoints(), program("gcc"));
    check_values("gcc", &["-O0", "-gdwarf-4", "-no-pie", "-fstack-protector-all"]);
}

#[test]
fn values_are_right_from_clang() {
    require!(tracepoints(), program("clang"));
    check_values("clang", &["-O0"]);
    check_values("clang", &["-O2", "-fno-unroll-loops"]);
}

#[test]
fn arguments_work_without_debug_information() {
    require!(tracepoints(), program("cc"));
    let program = orders("cc", &["-g0"]);
    let probes = [
        "uprobe:parse(arg1:s32,arg2:string)",
        "uretprobe:parse(retval:s32)",
        "uprobe:book",
        "uretprobe:spread",
    ];
    let output = trace(&program, &probes).success().says("retval has no known type");
    assert_eq!(field(&output, "uprobe:parse", "arg1"), ten(|i| i - 3));
    assert_eq!(field(&output, "uprobe:parse", "arg2")[0], "word");
    assert_eq!(field(&output, "uretprobe:parse", "retval"), ten(|i| 6 - 2 * i));
    assert_eq!(field(&output, "uprobe:book", "arg2"), ten(|i| 1000 + i));
    assert_eq!(field(&output, "uretprobe:spread", "retval"), ten(|i| 5 * i + 15));
    trace(&program, &["uprobe:parse(len)"]).exits(2).says("build it with -g");
}

#[test]
fn cpp_functions_go_by_their_demangled_names() {
    require!(tracepoints(), program("c++"));
    let source = "
        volatile int sink;
        struct Named { int tag = 9; };
        struct Pair { long left, right; };
        namespace shape {
            struct Box : Named { __attribute__((noinline)) void grow(const Pair &by) { sink = by.left + tag; } };
            __attribute__((noinline)) void area(int side) { sink = side; }
            __attribute__((noinline)) void area(Pair sides, int side) { sink = sides.left + side; }
        }
        int main() { shape::Box box; box.grow({1, 2}); shape::area(3); shape::area({4, 5}, 6); }";
    let probes = [
        "uprobe:shape::Box::grow(this->tag,by.right)",
        "uprobe:shape::area(side)",
        "uprobe:shape::area(Pair, int)(sides.right)",
    ];
    let output = trace(&Workload::cpp("shapes", source).flag("-O0").build(), &probes).success();
    assert_eq!(field(&output, "uprobe:shape::Box", "tag"), [9]);
    assert_eq!(field(&output, "uprobe:shape::Box", "right"), [2]);
    assert_eq!(field(&output, "uprobe:shape::area(side)", "side"), [3, 6]);
    assert_eq!(field(&output, "uprobe:shape::area(Pair", "right"), [5]);
}

#[test]
fn rust_functions_go_by_their_paths() {
    require!(tracepoints(), program("rustc"));
    let source = "
        mod till { #[inline(never)] pub fn ring(item: &str, cents: i32) -> i32 { cents - item.len() as i32 } }
        fn main() { for cents in 0..10 { std::hint::black_box(till::ring(std::hint::black_box(\"tea\"), cents)); } }";
    let program =
        Workload::new("shop", "rustc", "rs", source).no_default_flags().flag("-g").build();
    let output = trace(
        &program,
        &["uprobe:shop::till::ring(cents,item.length)", "uretprobe:shop::till::ring"],
    )
    .success();
    assert_eq!(field(&output, "uprobe", "cents"), ten(|i| i));
    assert_eq!(field(&output, "uprobe", "length"), ten(|_| 3));
    assert_eq!(field(&output, "uretprobe", "retval"), ten(|i| i - 3));
}

#[test]
fn a_path_may_have_spaces_and_a_filter_may_use_a_name() {
    require!(tracepoints(), program("cc"));
    let folder = scratch();
    let program = folder.path().join("my #1 app");
    assert!(
        std::process::Command::new("cp")
            .arg(orders("cc", &[]))
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );
    let event = format!("uprobe:\"parse(len)@{}\"/len<0/", program.display());
    let output = perfscope!("trace", "--format", "json", "-e", event, "--", program).success();
    assert_eq!(field(&output, "uprobe", "len"), [-3, -2, -1]);
}

#[test]
fn mistakes_name_the_way_out() {
    require!(tracepoints(), program("gcc"));
    let program = orders("gcc", &["-O2", "-fomit-frame-pointer"]);
    for (probe, expected) in [
        ("uprobe:prase", "did you mean 'parse'"),
        ("uprobe:parse(length)", "there are: len, name, order"),
        ("uprobe:parse(order->name)", "it has: id, customer"),
        ("uprobe:parse(order->sizes[2][0])", "no element 2"),
        ("uprobe:parse(doubled)", "no value yet"),
        ("uprobe:parse(retval)", "only a return probe"),
        ("uprobe:spread(scale)", "floating-point"),
        ("uretprobe:parse(len)", "gone when the function returns"),
        ("uretprobe:note", "always inlined"),
        ("uprobe:parse:40", "the nearest is line"),
        ("uprobe:parse+1", "inside the instruction"),
        ("uprobe:parse+99999", "ends before"),
    ] {
        trace(&program, &[probe]).exits(2).says(expected);
    }
}

#[test]
fn live_probes_go_with_their_run_or_with_the_next() {
    require!(tracepoints(), program("cc"));
    let source = "#include <unistd.h>\nvoid doze(void) { read(0, &(char){0}, 1); }\nint main(void) { doze(); }";
    let program = Workload::c("dozer", source).build();
    let list = || std::fs::read_to_string("/sys/kernel/tracing/uprobe_events").unwrap();
    let probes_of = |pid: u32| {
        let (mark, list) = (format!("_{pid:x}_"), list());
        list.lines().filter(|line| line.contains(&mark) && line.contains("dozer")).count()
    };
    let start = || {
        let event = format!("uprobe:doze@{}", program.display());
        let running = perfscope!("trace", "-e", event, "--", &program).pipe_stdin().spawn();
        wait_until("the probe is added", || probes_of(running.pid()) == 1);
        running
    };
    let (killed, mut living) = (start(), start());
    let (killed_pid, living_pid) = (killed.pid(), living.pid());
    killed.signal_group(Signal::KILL);
    killed.wait();
    trace(&orders("cc", &[]), &["uprobe:book+0()"]).success();
    assert_eq!((probes_of(killed_pid), probes_of(living_pid)), (0, 1));
    drop(living.take_stdin());
    living.wait().success();
    assert_eq!(probes_of(living_pid), 0);
}

#[test]
fn a_line_in_an_unrolled_loop_is_counted_or_doubted() {
    require!(tracepoints(), program("gcc"), program("clang"));
    let source = "volatile int sink;\nint main(void) {\nfor (int i = 0; i < 10; i++)\nsink = i;\n}";
    let build = |compiler| {
        Workload::c("unrolled", source).compiler(compiler).flags(["-O3", "-funroll-loops"]).build()
    };
    let output = trace(&build("gcc"), &["uprobe:main:2(i)"]).success();
    assert_eq!(field(&output, "uprobe", "i"), ten(|i| i));
    trace(&build("clang"), &["uprobe:main:2"]).success().says("some passes are missed");
}

#[test]
fn a_pattern_makes_one_event_of_several_functions() {
    require!(tracepoints(), program("cc"));
    let source = "int on_up(int n) { return n; } long on_down(long n) { return n; } int main(void) { return on_up(3) + on_down(-3); }";
    let output =
        trace(&Workload::c("pattern", source).flag("-O0").build(), &["uprobe:on_*(n:s32)"])
            .success();
    assert_eq!(field(&output, "uprobe", "n"), [3, -3]);
}
