//! The caps of docs/limits.md on symbols.

use std::fs;

use perfscope_symbols::{
    Arch, DebugSearch, Mapping, Registers, Symbolizer, Unwound, demangle_full,
};
use perfscope_testkit::{Run, Workload, allocations_during, perfscope, require, scratch, within};

use crate::symbols::perf_maps::{generate, under};
use crate::symbols::programs::{address_of_outer, copy_to, live, name_at, nested, shell};

/// No process has this pid, or the few below it.
const PID: u32 = u32::MAX - 1;

fn mapping(path: &std::path::Path) -> Mapping {
    Mapping::new(0x10_0000, 0x10_0000, 0, path.to_str().unwrap().as_bytes())
}

#[test]
fn thousands_of_binaries_hold_a_bounded_number_of_files_and_tables() {
    within(128, 120, || {
        let (folder, program) = (scratch(), nested().build());
        let (image, address) =
            (fs::read(&program).unwrap(), 0x10_0000 + address_of_outer(&program));
        let builder = Symbolizer::builder().live(true).memory_limit(100_000);
        let mut symbolizer = builder.search(DebugSearch::beside_binary()).build();
        let mut locations = Vec::new();
        for number in 0..4000 {
            let path = folder.path().join(number.to_string());
            fs::write(&path, &image).unwrap();
            symbolizer.map(PID, &mapping(&path));
            assert_eq!(name_at(&mut symbolizer, PID, address), "outer");
            locations.push(symbolizer.locate(PID, address + 1));
            symbolizer.exit(PID);
        }
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let held = maps.matches(folder.path().to_str().unwrap()).count();
        assert!((1000..=2100).contains(&held), "{held}");
        // One that was let go, and one that is held but whose tables were freed.
        for number in [0, 3100] {
            assert_eq!(symbolizer.resolve(locations[number]).function().name(), Some("outer"));
        }
        fs::remove_file(folder.path().join("1")).unwrap();
        assert_eq!(symbolizer.resolve(locations[1]).function().name(), None);
        assert!(symbolizer.take_notices().concat().contains("its frames have no names"));
    });
}

#[test]
fn only_the_latest_64_roots_are_held() {
    require!(root(), program("cc"));
    within(128, 60, || {
        let source = r#"#include <stdio.h>
            #include <stdlib.h>
            #include <unistd.h>
            int main(int count, char **roots) {
                for (int i = 1; i < count; i++) {
                    int ready[2];
                    char byte;
                    if (pipe(ready)) return 1;
                    int child = fork();
                    if (!child) _exit(chroot(roots[i]) || close(ready[1]) || read(0, &byte, 1));
                    if (close(ready[1]) || read(ready[0], &byte, 1)) return 1;
                    printf("%d ", child);
                }
                puts("");
            }"#;
        let folder = scratch();
        let roots: Vec<_> = (0..65).map(|number| folder.path().join(number.to_string())).collect();
        roots.iter().for_each(|root| fs::create_dir_all(root.join("tmp")).unwrap());
        let jails =
            Run::new(Workload::c("jails", source).build()).args(&roots).pipe_stdin().spawn();
        let pids: Vec<u32> = jails
            .wait_for_stdout("\n")
            .split_whitespace()
            .map(|pid| pid.parse().unwrap())
            .collect();
        let mut symbolizer = live();
        for (root, &pid) in roots.iter().zip(&pids) {
            generate(&mut symbolizer, root, pid, "1000 10 hot\n");
        }
        let names = [0, 1, 64].map(|number| name_at(&mut symbolizer, pids[number], 0x1000));
        assert_eq!(names, ["?", "hot", "hot"]);
    });
}

#[test]
fn the_cache_of_names_starts_again_at_400_000() {
    within(128, 60, || {
        let (program, mut symbolizer) = (nested().build(), live());
        symbolizer.map(PID, &mapping(&program));
        let outer = symbolizer.locate(PID, 0x10_0000 + address_of_outer(&program));
        symbolizer.resolve(outer);
        let mut is_cached_after = |unknown: std::ops::Range<u64>| {
            unknown.for_each(|address| drop(symbolizer.resolve(symbolizer.locate(7, address))));
            let (frames, allocations) = allocations_during(|| symbolizer.resolve(outer));
            assert_eq!(frames.function().name(), Some("outer"));
            allocations == 0
        };
        assert!(is_cached_after(1..400_000));
        assert!(!is_cached_after(400_000..400_001));
    });
}

#[test]
fn a_stack_is_cut_after_8192_callers() {
    within(64, 60, || {
        let mut symbolizer = live();
        symbolizer.map(PID, &Mapping::new(0x1000, 0x1000, 0, b"//anon"));
        // The frame pointer, the stack pointer and the program counter.
        let registers = Registers::from_perf(Arch::X86_64, 0b111 << 6, [0x8000u64, 0x8000, 0x1000]);
        for (callers, frames, unwound) in
            [(8191, 8192, Unwound::Complete), (9000, 8193, Unwound::Cut)]
        {
            let record =
                |depth: u64| [if depth < callers { 0x8000 + 16 * depth } else { 0 }, 0x1010];
            let stack: Vec<u8> =
                (1..=callers).flat_map(record).flat_map(u64::to_le_bytes).collect();
            let mut out = Vec::new();
            assert_eq!(
                (symbolizer.unwind(PID, &registers, &stack, &mut out), out.len()),
                (unwound, frames)
            );
        }
    });
}

#[test]
fn debug_sections_that_together_claim_too_much_cost_their_lines_and_a_notice() {
    let folder = scratch();
    let app = copy_to(&nested().build(), folder.path(), "app");
    let address = format!("{:x}", address_of_outer(&app));
    // In the first file, each alone is within the cap.
    for (packed, claimed) in [(1000, 3 << 20), (1 << 20, 1u64 << 30)] {
        let section = [&b"ZLIB"[..], &claimed.to_be_bytes(), &vec![0; packed]].concat();
        fs::write(folder.path().join("section"), section).unwrap();
        // objcopy would unpack a section that had its real name.
        let add = |name| format!("-R .debug_{name} --add-section .xdebug_{name}=section");
        shell(folder.path(), &format!("objcopy {} {} app lying", add("info"), add("line")));
        shell(folder.path(), "LC_ALL=C sed -i s/xdebug_/zdebug_/g lying");
        let symbolize = perfscope!("symbolize", "-fe", folder.path().join("lying"), &address);
        let output = symbolize.within(64, 60).success();
        assert_eq!(
            output.says(&format!("{} bytes, past the cap", 2 * claimed)).stdout,
            "outer\n??:0\n"
        );
    }
}

#[test]
fn a_name_that_would_pass_4_kib_stays_mangled() {
    within(64, 60, || {
        // Each parameter is a pair of the one before it, so the text doubles.
        let mangled = |levels: u32| {
            let digit = |level| char::from_digit(level, 36).unwrap().to_ascii_uppercase();
            let pairs = (0..levels).map(|level| format!("S_IS{0}_S{0}_E", digit(level)));
            format!("_Z1f1pIiiE{}", pairs.collect::<String>())
        };
        assert_eq!(demangle_full(&mangled(1)), "f(p<int, int>, p<p<int, int>, p<int, int> >)");
        assert!((1 << 10..=4 << 10).contains(&demangle_full(&mangled(6)).len()));
        for levels in [8, 35] {
            assert_eq!(demangle_full(&mangled(levels)), mangled(levels));
        }
    });
}

#[test]
fn the_jit_names_of_the_processes_that_ended_first_are_dropped_with_a_notice() {
    within(64, 60, || {
        let root = scratch();
        let mut symbolizer = under(root.path(), true).memory_limit(25_000).build();
        let name = "f".repeat(10_000);
        for pid in [PID, PID - 1, PID - 2] {
            assert_eq!(symbolizer.take_notices(), [""; 0]);
            generate(&mut symbolizer, root.path(), pid, &format!("1000 10 {name}\n"));
            symbolizer.exit(pid);
        }
        assert!(symbolizer.take_notices().concat().contains("were dropped"));
        let is_named =
            [PID, PID - 1, PID - 2].map(|pid| name_at(&mut symbolizer, pid, 0x1000) == name);
        assert_eq!(is_named, [false, true, true]);
    });
}

#[test]
fn after_100_notices_one_more_says_so() {
    within(64, 60, || {
        let mut symbolizer = live();
        for number in 0..150 {
            symbolizer.map(PID, &mapping(format!("/no/such/file/{number}").as_ref()));
            assert_eq!(name_at(&mut symbolizer, PID, 0x10_0000), "?");
        }
        let notices = symbolizer.take_notices();
        assert_eq!(notices[100..], ["more than 100 notices about symbols; the rest are left out"]);
    });
}

#[test]
fn a_line_of_1_mib_is_refused() {
    for command in [&["symbolize", "-e"][..], &["--symbols"]] {
        let endless = fs::File::open("/dev/zero").unwrap();
        let run =
            perfscope!().args(command).arg(nested().build()).with(|command| command.stdin(endless));
        run.within(64, 60).exits(1).says("a line of input passes 1048576 bytes");
    }
}
