//! Names in the kernel, its modules and BPF programs.

use std::fs;

use perfscope_symbols::{BuildId, DebugSearch, Mapping, Symbolizer};
use perfscope_testkit::{Run, require};

use crate::symbols::programs::live;

fn listed_address(line_end: &str) -> u64 {
    let text = fs::read_to_string("/proc/kallsyms").unwrap();
    u64::from_str_radix(
        text.lines().find(|line| line.ends_with(line_end)).unwrap().split(' ').next().unwrap(),
        16,
    )
    .unwrap()
}

/// `MODULE NAME+OFFSET`
fn describe(symbolizer: &mut Symbolizer, address: u64) -> String {
    let location = symbolizer.locate_kernel(address);
    let frames = symbolizer.resolve(location);
    format!(
        "{} {}+{}",
        symbolizer.module(location).unwrap().name(),
        frames[0].name().unwrap_or("?"),
        frames[0].offset()
    )
}

fn recording(build_id: Option<BuildId>, text_address: u64) -> Symbolizer {
    let mut symbolizer = Symbolizer::builder().search(DebugSearch::beside_binary()).build();
    symbolizer.map(
        u32::MAX,
        &Mapping::new(text_address, 1 << 25, text_address, b"[kernel.kallsyms]_stext")
            .build_id(build_id),
    );
    symbolizer
}

#[test]
fn the_kernel_is_named_live_and_in_a_recording_from_another_boot() {
    require!(root());
    let (text, schedule) = (listed_address(" _stext"), listed_address(" T schedule"));
    let mut symbolizer = live();
    assert_eq!(describe(&mut symbolizer, schedule + 4), "[kernel.kallsyms] schedule+4");
    assert_eq!(symbolizer.kernel_address_of("schedule"), Some(schedule));

    let moved = 0x40_0000;
    assert_eq!(
        describe(&mut recording(BuildId::of_kernel(), text + moved), schedule + moved + 4),
        "[kernel.kallsyms] schedule+4"
    );
    let mut other_kernel = recording(BuildId::new(&[1; 20]), text);
    assert_eq!(describe(&mut other_kernel, schedule), "[kernel.kallsyms] ?+0");
    assert!(other_kernel.take_notices()[0].contains("0101010101"));
}

#[test]
fn a_bpf_program_keeps_its_name_when_another_takes_its_place() {
    let (mut symbolizer, address) = (live(), 0xffff_ffff_c000_0000);
    symbolizer.kernel_symbol_added(address, 64, b"bpf_prog_1_first");
    let first = symbolizer.locate_kernel(address + 8);
    symbolizer.kernel_symbol_removed(address);
    symbolizer.kernel_symbol_added(address, 64, b"bpf_prog_2_second");
    assert_eq!(describe(&mut symbolizer, address + 8), "[bpf] bpf_prog_2_second+8");
    assert_eq!(symbolizer.resolve(first)[0].name(), Some("bpf_prog_1_first"));
    assert_eq!(symbolizer.virtual_address(first), Some(address + 8));
}

#[test]
fn guest_modules_are_named_and_hidden_addresses_are_explained_once() {
    require!(guest());
    Run::new("modprobe").arg("dummy").success();
    let (text, address) = (listed_address(" _stext"), listed_address(" dummy_xmit\t[dummy]"));
    assert_eq!(describe(&mut live(), address + 4), "[dummy] dummy_xmit+4");

    let modules = fs::read_to_string("/proc/modules").unwrap();
    let base = modules
        .lines()
        .find(|line| line.starts_with("dummy "))
        .unwrap()
        .split(" 0x")
        .nth(1)
        .unwrap();
    let (base, moved) = (u64::from_str_radix(&base[..16], 16).unwrap(), 0x10_0000);
    let mut recorded = recording(BuildId::of_kernel(), text);
    recorded.map(
        u32::MAX,
        &Mapping::new(base + moved, 0x4000, 0, b"/lib/modules/dummy.ko.xz")
            .build_id(BuildId::of_kernel_module("dummy")),
    );
    assert_eq!(describe(&mut recorded, address + moved + 4), "[dummy] dummy_xmit+4");

    let setting = "/proc/sys/kernel/kptr_restrict";
    let before = fs::read(setting).unwrap();
    fs::write(setting, "2").unwrap();
    let mut hidden = live();
    let names = [describe(&mut hidden, text + 8), describe(&mut hidden, address)];
    fs::write(setting, before).unwrap();
    assert_eq!(names, ["[kernel.kallsyms] ?+0"; 2]);
    assert!(matches!(&hidden.take_notices()[..], [notice] if notice.contains("kptr_restrict")));
}
