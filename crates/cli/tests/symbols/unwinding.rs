//! Real stacks of code without frame pointers, on x86-64 and aarch64.

use std::fs::{self, File};

use perfscope_symbols::{Arch, Mapping, Registers, Symbolizer, Unwound};
use perfscope_testkit::{Run, Workload, allocations_during, require, scratch};

const PID: u32 = 7;

struct Samples {
    symbolizer: Symbolizer,
    taken: Vec<(Registers, Vec<u8>)>,
}

fn sampler() -> Workload {
    Workload::c("sampler", include_str!("sampler.c")).flags(["-O2", "-fomit-frame-pointer"])
}

fn take(arch: Arch, run: Run) -> Samples {
    let folder = scratch();
    let path = folder.path().join("samples");
    run.with(|command| command.stdout(File::create(&path).unwrap())).success();
    let bytes = fs::read(path).unwrap();
    let (maps, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == 0).unwrap());
    let mut symbolizer = Symbolizer::builder().arch(arch).build();
    symbolizer
        .expect_kernel_release(fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().trim());
    maps.split(|&byte| byte == b'\n')
        .filter_map(Mapping::from_maps_line)
        .for_each(|mapping| symbolizer.map(PID, &mapping));
    let (mut taken, mut rest) = (Vec::new(), &rest[1..]);
    while let Some((header, after)) = rest.split_at_checked(34 * 8) {
        let words: Vec<u64> =
            header.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
        let stack;
        (stack, rest) = after.split_at(words[33] as usize);
        taken
            .push((Registers::from_perf(arch, Registers::perf_mask(arch), &words), stack.to_vec()));
    }
    assert_eq!(taken.len(), 300);
    Samples { symbolizer, taken }
}

impl Samples {
    /// Asserts that every stack is whole and has `expected` in it, and returns them, root first.
    fn all_through(&mut self, expected: &[&str]) -> Vec<String> {
        let symbolizer = &mut self.symbolizer;
        let stack_of = |(registers, stack): &(Registers, Vec<u8>)| {
            let mut addresses = Vec::new();
            let unwound = symbolizer.unwind(PID, registers, stack, &mut addresses);
            let mut text = String::new();
            for (depth, &address) in addresses.iter().enumerate().rev() {
                let location = symbolizer.locate(PID, address);
                let frames =
                    symbolizer.resolve(if depth > 0 { location.caller() } else { location });
                text += &format!(
                    "{};",
                    frames.function().name().unwrap_or_else(|| symbolizer
                        .module(location)
                        .map_or("?", |module| module.name()))
                );
            }
            assert!(
                unwound == Unwound::Complete && text.starts_with("_start;"),
                "{unwound:?} {text}"
            );
            assert!(expected.iter().all(|part| text.contains(part)), "{text}");
            text
        };
        let stacks: Vec<String> = self.taken.iter().map(stack_of).collect();
        let in_leaf = stacks
            .iter()
            .filter(|stack| stack.contains(";work;recurse;recurse;recurse;recurse;leaf;"))
            .count();
        assert!(in_leaf > 100, "{stacks:#?}");
        stacks
    }
}

#[test]
fn live_every_stack_reaches_main_through_libc_and_the_vdso() {
    let stacks = take(Arch::host(), Run::new(sampler().build())).all_through(&[";main;work;"]);
    assert!(stacks.iter().any(|stack| stack.contains("vdso")), "{stacks:#?}");
}

#[test]
fn stacks_pass_through_a_signal_frame() {
    take(Arch::host(), Run::new(sampler().build()).arg("signal"))
        .all_through(&[";main;interrupted;", ";work;"]);
}

#[test]
fn other_tables_and_linkers_serve_as_well() {
    require!(program("ld.lld"), program("mold"));
    let variants: [&[&str]; 5] = [
        &["-fno-asynchronous-unwind-tables"],
        &["-fno-asynchronous-unwind-tables", "-g0", "-fno-omit-frame-pointer"],
        &["-static"],
        &["-fuse-ld=lld", "-Wl,-z,now"],
        &["-fuse-ld=mold", "-Wl,-z,now"],
    ];
    for flags in variants {
        let mut samples = take(Arch::host(), Run::new(sampler().flags(flags).build()));
        if flags.contains(&"-g0") {
            // By frame pointers alone, a function that has not yet made its frame hides its caller.
            let whole = |(registers, stack): &&(Registers, Vec<u8>)| {
                samples.symbolizer.unwind(PID, registers, stack, &mut Vec::new())
                    == Unwound::Complete
            };
            assert!(samples.taken.iter().filter(whole).count() > 240);
        } else {
            samples.all_through(&[";main;work;"]);
        }
    }
}

#[test]
fn aarch64_stacks_are_whole_with_signed_addresses_and_signals() {
    require!(program("aarch64-linux-gnu-gcc"), program("qemu-aarch64"));
    let program = sampler()
        .compiler("aarch64-linux-gnu-gcc")
        .flags(["-static", "-mbranch-protection=pac-ret"])
        .build();
    let run = || Run::new("qemu-aarch64").words("-cpu max,pauth-impdef=on").arg(&program);
    take(Arch::Aarch64, run()).all_through(&[";main;work;"]);
    take(Arch::Aarch64, run().arg("signal"))
        .all_through(&[";main;interrupted;", ";trampoline;work;"]);
}

#[test]
fn a_short_copy_is_cut_and_unwinding_again_allocates_nothing() {
    let Samples { mut symbolizer, taken } =
        take(Arch::host(), Run::new(sampler().build()).arg("signal"));
    let (mut whole, mut cut) = (Vec::with_capacity(256), Vec::with_capacity(256));
    let mut unwind_all = || {
        for (registers, stack) in &taken {
            whole.clear();
            cut.clear();
            assert_eq!(symbolizer.unwind(PID, registers, stack, &mut whole), Unwound::Complete);
            assert_eq!(
                symbolizer.unwind(PID, registers, &stack[..stack.len() / 2], &mut cut),
                Unwound::Cut
            );
            assert!(cut.len() < whole.len() && cut[..cut.len() - 1] == whole[..cut.len() - 1]);
        }
    };
    unwind_all();
    assert_eq!(allocations_during(unwind_all).1, 0);
}
