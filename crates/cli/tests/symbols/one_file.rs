//! Questions to one file: functions by name, PLT entries, probes, instructions; and damage.

use std::fs;

use perfscope_symbols::{Arch, Binary, DebugSearch};
use perfscope_testkit::{Run, Workload, require};

use crate::symbols::programs::{CHAIN, address_of_outer, chain_at, nested, open};

#[test]
fn functions_are_found_by_any_spelling() {
    let source = "namespace geo { int area(int a) { return a; } int area(int a, int b) { return a * b; } } int main() {}";
    let path = Workload::cpp("overloads", source).flag("-no-pie").build();
    let mut binary = open(&path);
    assert_eq!(binary.functions_named("geo::area").len(), 2);
    assert_eq!(binary.functions_named("area"), []);
    let found = binary.functions_named("geo::area(int, int)");
    assert_eq!(found, binary.functions_named("_ZN3geo4areaEii"));
    let listing = Run::new("objdump")
        .args(["-F", "--disassemble=_ZN3geo4areaEii"])
        .arg(&path)
        .success()
        .stdout;
    let heading = format!(
        "{:x} <_ZN3geo4areaEii> (File Offset: {:#x})",
        found[0].address,
        found[0].file_offset.unwrap()
    );
    assert!(listing.contains(&heading), "{heading}\n{listing}");
}

#[test]
fn calls_through_the_plt_are_named_for_every_linker_and_for_ifuncs() {
    require!(program("ld.lld"), program("mold"), program("aarch64-linux-gnu-gcc"));
    let source = r#"#include <stdio.h>
        #include <unistd.h>
        static int plain(void) { return 0; }
        static void *choose(void) { return plain; }
        int fastest(void) __attribute__((ifunc("choose")));
        int main(void) { puts("x"); getpid(); return 1 + fastest(); }"#;
    let variants = [
        ("gcc", "-fuse-ld=bfd"),
        ("gcc", "-Wl,-z,ibtplt"),
        ("gcc", "-fuse-ld=lld"),
        ("gcc", "-fuse-ld=mold"),
        ("aarch64-linux-gnu-gcc", "-O1"),
    ];
    for (compiler, flag) in variants {
        let mut binary = open(Workload::c("calls", source).compiler(compiler).flag(flag).build());
        let main = binary.functions_named("main").remove(0);
        let instructions = binary.disassemble(&main).unwrap();
        let callees: Vec<&str> = instructions
            .iter()
            .filter(|call| call.target.is_some())
            .map(|call| call.text.rsplit(' ').next().unwrap())
            .collect();
        assert_eq!(callees, ["<puts@plt>", "<getpid@plt>", "<fastest@plt>"], "{compiler} {flag}");
    }
}

#[test]
fn instructions_match_objdump_and_carry_their_lines() {
    require!(program("aarch64-linux-gnu-gcc"));
    for (prefix, arch) in [("", Arch::host()), ("aarch64-linux-gnu-", Arch::Aarch64)] {
        let path = nested().compiler(&format!("{prefix}gcc")).build();
        let mut binary = open(&path);
        assert_eq!(binary.arch(), arch);
        for name in ["main", "outer"] {
            let function = binary.functions_named(name).remove(0);
            let ours = binary.disassemble(&function).unwrap();
            let listing = Run::new(format!("{prefix}objdump"))
                .args(["--no-show-raw-insn", &format!("--disassemble={name}")])
                .arg(&path)
                .success()
                .stdout;
            let theirs: Vec<_> =
                listing.lines().filter_map(|line| line.trim().split_once(":\t")).collect();
            assert_eq!(ours.len(), theirs.len());
            for (ours, (address, text)) in ours.iter().zip(theirs) {
                assert_eq!(
                    (format!("{:x}", ours.address).as_str(), &ours.text[..2]),
                    (address, &text[..2])
                );
                assert!(
                    ours.target.is_none_or(|target| text.contains(&format!("{target:x} <"))),
                    "{ours:?} {text}"
                );
            }
            let lines: Vec<_> = ours
                .iter()
                .filter_map(|instruction| instruction.frames.innermost().line())
                .collect();
            assert!(
                name == "main" || [4, 5, 6].iter().all(|line| lines.contains(line)),
                "{lines:?}"
            );
        }
    }
}

#[test]
fn static_probes_match_readelf() {
    require!(program("readelf"));
    let source = r#"#define _SDT_HAS_SEMAPHORES 1
        #include <sys/sdt.h>
        unsigned short shop_sale_semaphore __attribute__((section(".probes")));
        int main(int count, char **words) { DTRACE_PROBE1(shop, sale, count); }"#;
    let path = Workload::c("shop", source).build();
    let (mut binary, notes) =
        (open(&path), Run::new("readelf").arg("-n").arg(&path).success().stdout);
    let [probe] = &binary.sdt_probes()[..] else { panic!("{notes}") };
    assert_eq!((&*probe.provider, &*probe.name), ("shop", "sale"));
    assert!(
        notes.contains(&format!("Location: {:#018x}", probe.address))
            && notes.contains(&format!("Arguments: {}\n", probe.arguments))
    );
    let semaphore = binary.symbol_address("shop_sale_semaphore").unwrap();
    assert_eq!(probe.semaphore_offset, Some(binary.offset_of_address(semaphore).unwrap()));
}

#[test]
fn a_32_bit_file_gets_names_and_lines() {
    require!(that(Arch::host() == Arch::X86_64, "-m32 needs x86"));
    let source = "volatile int sink;\nvoid outer(void) { sink = 1; }";
    let path = Workload::c("small", source).flags(["-m32", "-shared", "-nostdlib"]).build();
    assert_eq!(chain_at(&mut open(&path), address_of_outer(&path)), ["outer:2"]);
}

#[test]
fn no_cut_or_changed_byte_makes_a_panic() {
    let program = nested().build();
    let (image, address) = (fs::read(&program).unwrap(), address_of_outer(&program));
    let ask = |image: Vec<u8>| {
        let mut binary = Binary::from_bytes(image, DebugSearch::beside_binary()).ok()?;
        binary.functions();
        Some((chain_at(&mut binary, address), binary.take_notices()))
    };
    assert_eq!(ask(image.clone()).unwrap().0, CHAIN);
    for size in (64..image.len()).step_by(211) {
        assert_eq!(ask(image[..size].to_vec()).unwrap().1.len(), 1, "cut at {size}");
    }
    for at in (0..image.len()).filter(|&at| image[at] != 0).step_by(3) {
        let mut changed = image.clone();
        changed[at] = [0xff, 0, 0x80, 0x7f][at % 4];
        ask(changed);
    }
}
