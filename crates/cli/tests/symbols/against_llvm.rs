//! Names, lines and inlines against llvm-symbolizer, for three languages and three linkers.
//!
//! `PERFSCOPE_TEST_ADDRESSES` sets the number of addresses in each binary.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use perfscope_testkit::{Run, Workload, perfscope, require};

use crate::symbols::programs::open;

const LINKERS: [&str; 3] = ["bfd", "lld", "mold"];

const C: &str = r#"#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static inline unsigned mix(unsigned x) { return (x ^ x >> 15) * 0x2c1b3c6d; }
static inline unsigned hash(const char *text, unsigned seed) {
    while (*text)
        seed = mix(seed + *text++);
    return seed;
}
static inline __attribute__((always_inline)) int find(char **words, int count, unsigned seed) {
    for (int i = 0; i < count; i++) {
        if (!words[i]) abort();
        if (hash(words[i], seed) % 7 == 0) return atoi(words[i]);
    }
    return -1;
}
#define ONE(n) int step##n(char **words, int count) { \
    int found = find(words, count, 1##n); \
    if (found > 1##n) printf("%u\n", hash(words[0], found)); \
    return found + find(words + 1, count - 1, strlen(words[0])); }
#define EIGHT(m, n) m(n##0) m(n##1) m(n##2) m(n##3) m(n##4) m(n##5) m(n##6) m(n##7)
#define MANY(m, n) EIGHT(m, n##0) EIGHT(m, n##1) EIGHT(m, n##2) EIGHT(m, n##3) EIGHT(m, n##4) EIGHT(m, n##5)
#define CALL(n) sum += step##n(words, count);
MANY(ONE, 1)
MANY(ONE, 2)
MANY(ONE, 3) /* The linker discards these, and leaves their DWARF at address 0. */
int main(int count, char **words) {
    int sum = 0;
    MANY(CALL, 1)
    MANY(CALL, 2)
    return sum;
}
"#;

const CPP: &str = r#"#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>
namespace {
struct Shape { virtual ~Shape() = default; virtual double area() const = 0; };
struct Square : Shape { double side = 2; double area() const override { return side * side; } };
template <class T> size_t exercise(std::vector<T> items) {
    std::stable_sort(items.begin(), items.end(), [](const T &a, const T &b) { return b < a; });
    std::map<T, std::deque<T>> groups;
    std::unordered_map<T, int> counts;
    for (auto &item : items) groups[item].push_front(item), counts[item]++;
    return groups.size() + counts.size();
}
}
int main(int count, char **words) {
    std::shared_ptr<Shape> shape = std::make_shared<Square>();
    auto apart = [&](int scale) __attribute__((noinline)) { return std::to_string(shape->area() * scale).size(); };
    std::function<size_t(int)> call = apart;
    return exercise<std::string>({words, words + count}) + exercise<long>({count, 2}) + call(count);
}
"#;

const RUST: &str = r#"use std::collections::{BTreeMap, HashMap};
fn main() {
    let mut words: Vec<String> = std::env::args().collect();
    words.sort_by_key(|word| word.len());
    let lengths: BTreeMap<_, _> = words.iter().map(|word| (word.to_uppercase(), word.len())).collect();
    let numbers: HashMap<u64, f64> = words.iter().filter_map(|word| word.parse().ok()).map(|n| (n, n as f64)).collect();
    println!("{lengths:?} {numbers:?}");
}
"#;

/// Each address's frames, as a name and a place.
fn answers(output: &str) -> Vec<Vec<(&str, &str)>> {
    let (mut all, mut lines) = (Vec::<Vec<_>>::new(), output.lines());
    while let Some(line) = lines.next() {
        if line.starts_with("0x") {
            all.push(Vec::new());
        } else {
            all.last_mut()
                .unwrap()
                .push((line, lines.next().unwrap().split(" (discriminator").next().unwrap()));
        }
    }
    all
}

fn compare(label: &str, path: &Path) {
    let count =
        std::env::var("PERFSCOPE_TEST_ADDRESSES").map_or(2000, |text| text.parse().unwrap());
    let functions = open(path).functions();
    let (start, end) = (
        functions[0].address,
        functions.iter().map(|function| function.address + function.size).max().unwrap(),
    );
    let (mut input, mut addresses, mut state) = (String::new(), Vec::new(), 1u64);
    for _ in 0..count {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        addresses.push(start + (state >> 32) % (end - start));
        writeln!(input, "{:#x}", addresses[addresses.len() - 1]).unwrap();
    }
    let ours = perfscope!("symbolize", "-afi", "-e", path).stdin(input.clone()).success();
    assert_eq!(ours.stderr, "");
    let llvm = Run::new("llvm-symbolizer")
        .words("--output-style=GNU --no-demangle -a -f -i -e")
        .arg(path)
        .stdin(input)
        .success();
    let (ours, llvm) = (answers(&ours.stdout), answers(&llvm.stdout));
    assert_eq!((ours.len(), llvm.len()), (count, count));

    let covers = |name: &str, address| {
        functions
            .iter()
            .any(|f| f.raw_name == name && (f.address..f.address + f.size).contains(&address))
    };
    let mut classes = BTreeMap::<_, usize>::new();
    for ((ours, llvm), &address) in ours.iter().zip(&llvm).zip(&addresses) {
        let (our_last, llvm_last) = (ours[ours.len() - 1], llvm[llvm.len() - 1]);
        let same_inlines = ours[..ours.len() - 1] == llvm[..llvm.len() - 1];
        let same_place =
            our_last.1 == llvm_last.1 || (our_last.1 == "??:0" && llvm_last.1.ends_with(":0"));
        let class = match (our_last.0, llvm_last.0) {
            _ if ours == llvm => "equal",
            _ if !same_inlines || !same_place => {
                panic!("{label} {address:#x}:\n{ours:#?}\n{llvm:#?}")
            }
            (our, their) if our == their => "no line: LLVM takes a file name from the symbol table",
            (our, _) if our.ends_with("@plt") => "a PLT entry, which LLVM does not name",
            (our, their) if covers(our, address) && covers(their, address) => {
                "another name of the same function"
            }
            ("??", their) if !covers(their, address) => {
                "between functions: LLVM gives the name before"
            }
            _ => panic!("{label} {address:#x}:\n{ours:#?}\n{llvm:#?}"),
        };
        *classes.entry(class).or_default() += 1;
    }
    println!("{label}, {} bytes of code: {classes:?}", end - start);
    assert!(
        classes["equal"] > count / 2
            && ours.iter().filter(|frames| frames.len() > 1).count() > count / 4
    );
}

fn compare_linkers(compiler: &str, source: Workload) {
    let object = source.flags(["-O2", "-c", "-ffunction-sections"]).build();
    for linker in LINKERS {
        let link = Workload::new("linked", compiler, "c", "")
            .flag(object.to_str().unwrap())
            .flag("-Wl,--gc-sections");
        compare(&format!("{compiler} {linker}"), &link.flag(format!("-fuse-ld={linker}")).build());
    }
}

#[test]
fn c_agrees() {
    require!(program("llvm-symbolizer"), program("ld.lld"), program("mold"));
    compare_linkers("gcc", Workload::c("steps", C));
}

#[test]
fn cpp_agrees() {
    require!(program("llvm-symbolizer"), program("ld.lld"), program("mold"));
    compare_linkers("g++", Workload::cpp("shapes", CPP));
}

#[test]
fn rust_agrees() {
    require!(program("llvm-symbolizer"), program("ld.lld"), program("mold"), program("rustc"));
    for linker in LINKERS {
        let program = Workload::new("words", "rustc", "rs", RUST)
            .no_default_flags()
            .flags(["-g", "-Copt-level=1"]);
        compare(
            &format!("rustc {linker}"),
            &program.flag(format!("-Clink-arg=-fuse-ld={linker}")).build(),
        );
    }
}
