//! Planted leaks and faults on a real kernel.

use std::path::PathBuf;

use perfscope_testkit::{Run, Value, Workload, kernel_module, perfscope, require, scratch};

fn calls(row: &Value, function: &str) -> bool {
    row["stack"].as_array().unwrap().iter().any(|name| name == function)
}

/// The bytes and objects of the rows whose stacks pass through a function.
fn through(rows: &[Value], function: &str) -> (u64, u64) {
    let sum = |column: &str| -> u64 {
        rows.iter()
            .filter(|row| calls(row, function))
            .map(|row| row[column].as_u64().unwrap())
            .sum()
    };
    (sum("bytes"), sum("objects"))
}

const MODULE: &str = r#"
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/workqueue.h>
void *volatile planted_sink;
static void *handed[50];
static noinline void planted_leak(void) { planted_sink = kmalloc(500, GFP_KERNEL); }
static noinline void planted_balanced(void) { planted_sink = kmalloc(1000, GFP_KERNEL); kfree(planted_sink); barrier(); }
static noinline void planted_handed_over(int i) { handed[i] = kmalloc(2000, GFP_KERNEL); }
static void free_handed(struct work_struct *work) { for (int i = 0; i < 50; i++) kfree(handed[i]); }
static DECLARE_WORK(work, free_handed);
static int plant(const char *value, const struct kernel_param *parameter)
{
    for (int i = 0; i < 37; i++) planted_leak();
    for (int i = 0; i < 200; i++) planted_balanced();
    for (int i = 0; i < 50; i++) planted_handed_over(i);
    schedule_work(&work);
    flush_work(&work);
    return 0;
}
static const struct kernel_param_ops operations = { .set = plant };
module_param_cb(plant, &operations, NULL, 0200);
MODULE_DESCRIPTION("Leaks a known amount");
MODULE_LICENSE("Dual MIT/GPL");
"#;

#[test]
fn guest_a_modules_leak_is_found_and_what_it_or_a_worker_frees_is_not() {
    require!(guest());
    Run::new("insmod").arg(kernel_module("planted", MODULE)).success();
    let folder = scratch();
    let plant = ["sh", "-c", "echo 1 > /sys/module/planted/parameters/plant"];
    let output = perfscope!().words("kmemleak --format json --flame-graph leak --").args(plant);
    let leaks = output.current_dir(&folder).success().table("leak");
    assert_eq!(through(&leaks, "planted_leak"), (37 * 512, 37), "{leaks:#?}");
    let planted = leaks.iter().find(|row| calls(row, "planted_leak")).unwrap();
    assert_eq!((&planted["caller"], &planted["doubtful"]), (&"planted_leak".into(), &false.into()));
    assert_eq!(through(&leaks, "planted_balanced"), (0, 0));
    assert_eq!(through(&leaks, "planted_handed_over"), (0, 0));
    let folded = std::fs::read_to_string(folder.path().join("leak.folded")).unwrap();
    let line = folded.lines().find(|line| line.contains("planted_leak")).unwrap();
    assert!(line.ends_with(" 18944"), "{line}");

    let output = perfscope!().words("kmemprof -g --format json --").args(plant).success();
    assert_eq!(through(&output.table("allocation"), "planted_balanced"), (200 * 1024, 200));
    assert_eq!(through(&output.table("free"), "free_handed"), (50 * 2048, 50));
}

#[test]
fn live_the_kernel_objects_that_a_program_keeps_are_listed() {
    require!(tracepoint("kmem:kmalloc"), program("cc"));
    let source = r#"
        #include <sys/eventfd.h>
        #include <unistd.h>
        int main(void) {
            for (int i = 0; i < 300; i++) close(eventfd(0, 0));
            for (int i = 0; i < 25; i++) eventfd(0, 0);
            pause();
        }"#;
    let workload = Workload::c("eventfds", source).build();
    let events = "kmemleak --alloc kmem:kmalloc --free kmem:kfree -i 100 --format json --";
    let running = perfscope!().words(events).arg(workload).spawn();
    let is_planted = |line: &str| line.contains("eventfd") && line.contains("\"objects\":25,");
    perfscope_testkit::wait_until("25 are left", || running.stdout().lines().any(is_planted));
}

fn heap_user() -> PathBuf {
    let source = r#"
        #include <stdlib.h>
        void *volatile sink;
        __attribute__((noinline)) void forgets(void) { sink = malloc(100); }
        __attribute__((noinline)) void tidies(void) { sink = calloc(3, 8); sink = realloc(sink, 4000); free(sink); sink = 0; }
        int main(void) { for (int i = 0; i < 12; i++) { forgets(); tidies(); tidies(); } }"#;
    Workload::c("heap-user", source).build()
}

#[test]
fn a_programs_heap_is_profiled_live_and_from_its_recording() {
    require!(tracepoints(), program("cc"));
    let folder = scratch();
    let run = |line: &str| perfscope!().words(line).current_dir(&folder);
    let live =
        run("kmemprof --malloc --format json --record heap.data --").arg(heap_user()).success();
    assert_eq!(through(&live.table("allocation"), "tidies"), (24 * 4024, 48));
    let replayed = run("kmemleak --malloc --format json --input heap.data").success();
    for leaks in [live.table("leak"), replayed.table("leak")] {
        assert_eq!([through(&leaks, "forgets"), through(&leaks, "tidies")], [(1200, 12), (0, 0)]);
    }
}

#[test]
fn live_faults_are_counted_by_stack_and_by_mapping_and_printed() {
    require!(root(), program("cc"));
    let source = r#"
        #define _GNU_SOURCE
        #include <sys/mman.h>
        #include <unistd.h>
        __attribute__((noinline)) void touch(volatile char *pages) { for (int i = 0; i < 300; i++) pages[i * 65536] = 1; }
        int main(void) {
            int file = memfd_create("planted", 0);
            if (ftruncate(file, 300 * 65536)) return 1;
            touch(mmap(0, 300 * 65536, PROT_WRITE, MAP_SHARED, file, 0));
        }"#;
    let workload = Workload::c("toucher", source).build();
    let run = |line: &str| perfscope!().words(line).arg(&workload).success();
    let sums = run("page-faults --by mapping -g --format json --");
    let planted = "/memfd:planted (deleted)";
    assert_eq!(sums.row_where("fault_mapping", "mapping", planted)["faults"], 300);
    let stacks = sums.table("fault_stack");
    let in_touch = stacks.iter().filter(|row| row["symbol"].as_str().unwrap().starts_with("touch"));
    assert_eq!(in_touch.map(|row| row["faults"].as_u64().unwrap()).sum::<u64>(), 300);

    let each = run("page-faults --exclude-kernel --format json --").table("event");
    let each: Vec<_> = each.iter().filter(|row| row["mapping"] == planted).collect();
    let address = |row: &Value| {
        u64::from_str_radix(&row["fields"]["address"].as_str().unwrap()[2..], 16).unwrap()
    };
    assert_eq!((each.len(), address(each[299]) - address(each[0])), (300, 299 * 65536));
    assert!(each[0]["symbol"].as_str().unwrap().starts_with("touch"));
}

#[test]
fn what_cannot_be_followed_is_refused_with_the_fix() {
    require!(tracepoint("kmem:mm_page_alloc"));
    for (line, says) in [
        ("kmemleak --alloc kmem:mm_page_alloc --free kmem:mm_page_free -- true", "//ptr=FIELD/"),
        ("kmemleak --alloc kmem:kmalloc --free kmem:kfree//size=1/", "a free takes no size="),
        (
            "kmemleak --alloc kmem:kmalloc,kmem:mm_page_alloc//ptr=pfn/ --free kmem:kfree -- true",
            "needs a size=",
        ),
        ("kmemleak --malloc -C 0", "whole processes"),
        ("kmemleak -k pfn", "name both"),
        ("kmemprof -e kmem:kmalloc", "give -e twice"),
    ] {
        perfscope!().words(line).exits(2).says(says);
    }
}
