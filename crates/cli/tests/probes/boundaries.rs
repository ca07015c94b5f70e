//! Breakpoints go only where an instruction is proved to start, and can be stepped over.

use std::path::PathBuf;

use perfscope_symbols::{Binary, Destination};
use perfscope_testkit::{Workload, perfscope, require};

use crate::probes::{field, trace};

/// It exits with 0 only if each of its functions gave 7.
fn awkward() -> PathBuf {
    let workload = Workload::new("awkward", "cc", "s", include_str!("workloads/awkward.s"));
    workload.no_default_flags().flags(["-nostdlib", "-static"]).build()
}

#[test]
fn assembly_keeps_its_data_and_each_call_is_one_entry_and_one_return() {
    require!(tracepoints(), program("cc"));
    let calls = [
        ("with_data", 1),
        ("looping", 1),
        ("maybe_tail", 1),
        ("runs_over", 1),
        ("midway", 1),
        // Once by a call, once by a jump, and once from the function before it. A jump to its middle is no call.
        ("seven", 3),
        ("locked", 1),
        ("swapped", 1),
    ];
    let probes = calls
        .map(|(name, _)| [format!("uprobe:{name}()"), format!("uretprobe:{name}(retval:s32)")]);
    let probes: Vec<_> = probes.as_flattened().iter().map(String::as_str).collect();
    let output = trace(&awkward(), &probes).success();
    for (name, count) in calls {
        assert_eq!(field(&output, &format!("uprobe:{name}("), "__func").len(), count, "{name}");
        // `midway` returns by the instruction of `seven`.
        let count = count + usize::from(name == "seven");
        assert_eq!(
            field(&output, &format!("uretprobe:{name}("), "retval"),
            vec![7; count],
            "{name}"
        );
    }
}

#[test]
fn the_entry_code_keeps_its_arguments() {
    require!(tracepoints(), program("cc"));
    // At `_start` the top of the stack is the count of arguments, and no return address.
    let program = Workload::c("counts", "int main(int count) { return count; }").build();
    let event = format!("uretprobe:_start@{}", program.display());
    perfscope!("trace", "-e", event, "--", &program, "b", "c").exits(3).says("never returns");
}

#[test]
fn a_place_that_would_change_the_program_is_refused() {
    require!(tracepoints(), program("cc"));
    let program = awkward();
    let table = Binary::open(&program).unwrap().symbol_address("table").unwrap();
    for (probe, code, why) in [
        ("uprobe:with_data+2", 2, "may be data"),
        ("uprobe:with_data+1", 2, "inside the instruction at with_data+0"),
        (&format!("uprobe:{table:#x}"), 2, "may be data"),
        ("uprobe:swapped+6", 1, "would not run the same"),
    ] {
        trace(&program, &[probe]).exits(code).says(why);
    }
    perfscope!("probe", "-x", &program, "-D", "looping").exits(1).says("each round");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn an_instruction_that_the_loader_rewrites_is_refused() {
    require!(tracepoints(), program("cc"));
    // The operand is aligned, so that it can be in a packed table too.
    let source = r#"
        .globl main
        .type main, @function
        .balign 8
        .skip 6, 0x90
        main: movabs $zero, %rax
        mov (%rax), %eax
        ret
        .size main, . - main
        .data
        zero: .long 0
        .section .note.GNU-stack, "", @progbits
    "#;
    for table in ["-Wl,-z,nopack-relative-relocs", "-Wl,-z,pack-relative-relocs"] {
        let workload = Workload::new("patched", "cc", "s", source).no_default_flags();
        let program = workload.flags(["-pie", "-Wl,-z,notext", table]).build();
        trace(&program, &["uprobe:main"]).exits(1).says("rewritten by the loader");
        let output = trace(&program, &["uprobe:main+10", "uretprobe:main"]).success();
        assert_eq!(output.table("event").len(), 2, "{output}");
    }
}

#[test]
fn endings_are_found_in_aarch64_and_32_bit_code() {
    require!(program("clang"), program("ld.lld"));
    let source = "volatile int sink;
        __attribute__((noinline, visibility(\"hidden\"))) int triple(int n) { return sink = 3 * n; }
        int choose(int n) {
            switch (n) {
            case 0: return sink = 10;
            case 1: sink += 1; break;
            case 2: __attribute__((musttail)) return triple(n + sink);
            case 3: sink *= 3; break;
            case 4: sink ^= 4; break;
            case 5: sink -= 5; break;
            }
            return 1;
        }";
    for (target, ret) in
        [("aarch64-linux-gnu", &[0xc0, 0x03, 0x5f, 0xd6][..]), ("i386-linux-gnu", &[0xc3])]
    {
        let flags = ["-target", target, "-O2", "-shared", "-fPIC", "-nostdlib", "-fuse-ld=lld"];
        let workload = Workload::c("choose", source).compiler("clang").no_default_flags();
        let mut binary = Binary::open(workload.flags(flags).build()).unwrap();
        let [choose, triple] =
            ["choose", "triple"].map(|name| binary.functions_named(name).remove(0));
        let endings = binary.endings(choose.address).unwrap();
        let jumps: Vec<_> = endings.jumps.into_iter().map(|jump| jump.to).collect();
        assert_eq!(jumps, [Destination::Address(triple.address)], "{target}");
        let code =
            |&address| &binary.bytes()[binary.offset_of_address(address).unwrap() as usize..];
        assert!(!endings.returns.is_empty(), "{target}");
        assert!(endings.returns.iter().map(code).all(|code| code.starts_with(ret)), "{target}");
    }
}
