//! `perfscope probe`.

use perfscope_testkit::{Output, Workload, perfscope, require};

use crate::probes::{ORDERS, field, line_of, orders, ten};

fn column(output: &Output, table: &str, name: &str) -> Vec<String> {
    output.table(table).iter().map(|row| row[name].as_str().unwrap().to_owned()).collect()
}

fn marked_offset() -> usize {
    line_of(ORDERS, "MARK") - line_of(ORDERS, "int parse(")
}

#[test]
fn functions_variables_and_lines_are_listed() {
    require!(program("gcc"));
    let program = orders("gcc", &["-O0"]);
    let probe = |words: &[&str]| {
        perfscope!("probe", "--format", "json", "-x", &program).args(words).success()
    };
    assert_eq!(column(&probe(&["-F", "*e*&!_*&!*_*"]), "function", "name"), ["parse", "spread"]);

    let variables = probe(&["-V", &format!("parse:{}", marked_offset())]);
    assert_eq!(column(&variables, "variable", "name"), ["len", "name", "order", "doubled"]);
    assert_eq!(column(&variables, "variable", "type"), ["int", "char *", "struct order *", "int"]);
    assert_eq!(column(&probe(&["-V", "note"]), "variable", "name"), ["amount", "amount"]);

    let lines = probe(&["-L", "parse"]);
    let marked = lines.row_where("line", "offset", marked_offset());
    assert!(marked["can_probe"] == true && marked["text"].as_str().unwrap().contains("MARK"));
    assert_eq!(lines.table("line").last().unwrap()["text"], "}");
    let first = line_of(ORDERS, "MARK");
    assert_eq!(probe(&["-L", &format!("orders.c:{first}+2")]).table("line").len(), 2);
}

#[test]
fn a_line_has_the_place_and_fetch_that_perf_gives() {
    require!(program("gcc"), program("perf"));
    let program = orders("gcc", &["-O0"]);
    let definition = format!("g:e=parse:{} doubled order->customer->zone", marked_offset());
    let words =
        ["probe".as_ref(), "-x".as_ref(), program.as_os_str(), "-D".as_ref(), definition.as_ref()];
    let theirs = perfscope_testkit::Run::new("perf").args(words).success();
    assert_eq!(perfscope!().args(words).success().stdout, theirs.stdout);
}

#[test]
fn other_machines_get_their_own_registers_and_widths() {
    require!(program("clang"), program("ld.lld"));
    let source = "struct node { struct node *next; long value; };
        long walk(int steps, struct node *node) { return node->next->value + steps; }";
    for (target, level, expected) in [
        ("armv7-linux-gnueabihf", "-O2", "steps=%r0:s32 value=+4(+0(%r1)):s32 arg2=%r1:x32"),
        ("armv7-linux-gnueabihf", "-O0", "steps=%r0:s32 value=+4(+0(%r1)):s32 arg2=%r1:x32"),
        ("aarch64-linux-gnu", "-O2", "steps=%x0:s32 value=+8(+0(%x1)):s64 arg2=%x1:x64"),
    ] {
        let flags = ["-target", target, level, "-g", "-shared", "-nostdlib", "-fuse-ld=lld"];
        let library =
            Workload::c("walk", source).compiler("clang").no_default_flags().flags(flags).build();
        let output =
            perfscope!("probe", "-x", library, "-D", "walk steps node->next->value arg2").success();
        assert!(output.stdout.trim_end().ends_with(expected), "{target} {level}: {output}");
    }
}

#[test]
fn guest_a_lasting_probe_is_added_listed_used_and_deleted() {
    require!(kernel("6.1"), tracepoints());
    let program = orders("cc", &[]);
    let definition = format!("parse:{} doubled", marked_offset());
    let event = format!("probe_orders:parse_L{}", marked_offset());
    perfscope!("probe", "-x", &program, "--add", &definition, "--add", "note amount").success();
    perfscope!("probe", "-x", &program, "--add", "book", "--add", &definition)
        .exits(2)
        .says("exists already");
    let listed = perfscope!("probe", "--list", "--format", "json").success();
    assert_eq!(
        column(&listed, "probe", "event"),
        [&event, "probe_orders:note", "probe_orders:note"]
    );

    let output = perfscope!("trace", "-e", &event, "--format", "json", "--", &program).success();
    assert_eq!(field(&output, &event, "doubled"), ten(|i| 2 * i - 6));
    assert_eq!(perfscope!("probe", "--del", "probe_orders:*").success().stdout.lines().count(), 2);
    assert_eq!(std::fs::read_to_string("/sys/kernel/tracing/uprobe_events").unwrap(), "");
}

#[test]
fn a_vmlinux_gives_places_and_globals_that_hold_wherever_it_is_loaded() {
    require!(program("gcc"));
    let source = "long ticks; void _text(void) {}\nlong tick(int by) {\nreturn ticks += by; }";
    let flags = ["-O0", "-nostdlib", "-static", "-Wl,-e,_text"];
    let build =
        |id| Workload::c("synthetic-vmlinux", source).compiler("gcc").flags(flags).flag(id).build();
    let output =
        perfscope!("probe", "-k", build("-Wl,--build-id=none"), "-D", "tick:1 by ticks").success();
    assert!(
        output.stdout.starts_with("p:probe/tick_L1 tick+7 by=-4(%bp):s32 ticks=@_text+"),
        "{output}"
    );
    require!(path("/sys/kernel/notes"));
    perfscope!("probe", "-k", build("-Wl,--build-id"), "-D", "tick").exits(1).says("is running");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_program_gets_only_what_a_64_bit_kernel_reads_right() {
    require!(program("gcc"));
    let source = "int walk(int steps, int *next) { return *next + steps; }";
    let library = Workload::c("walk", source)
        .compiler("gcc")
        .flags(["-m32", "-shared", "-fPIC", "-nostdlib"])
        .build();
    let probe = |definition| perfscope!("probe", "-x", &library, "-D", definition);
    assert!(
        probe("walk steps arg2")
            .success()
            .stdout
            .ends_with(" steps=+4(%sp):s32 arg2=+8(%sp):x32\n")
    );
    probe("walk next[0]").exits(2).says("cannot follow");
}
