//! The arguments of a static probe, in a file for each machine: no panic and no hang.
#![no_main]

use perfscope_analyzers::probes::{Code, ProbeSpec, ResolvedProbe};

/// A 64-bit ELF file that is one segment, with the note of the probe `a:b` and the sections' names.
fn file_with(machine: u16, arguments: &[u8]) -> Vec<u8> {
    const NAMES: &[u8; 16] = b"\0.note.stapsdt\0\0";
    const NAMES_AT: u64 = 64 + 56 + 3 * 64;
    let words = |words: &[u64]| words.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>();
    let mut site = [&words(&[8, 0, 0])[..], b"a\0b\0", arguments, b"\0"].concat();
    site.resize(site.len().next_multiple_of(4), 0);
    let head = [8, site.len() as u32, 3].map(u32::to_le_bytes);
    let note = [head.as_flattened(), b"stapsdt\0", &site].concat();
    let kind = 2 | u64::from(machine) << 16 | 1 << 32;
    let tables: [&[u64]; 5] = [
        &[0x01_0102_464c_457f, 0, kind, 0, 64, 120, 64 << 32 | 56 << 48, 0x0002_0003_0040_0001],
        &[1 | 5 << 32, 0, 0, 0, 64, 64, 8],
        &[0; 8],
        &[1 | 7 << 32, 0, 0, NAMES_AT + 16, note.len() as u64, 0, 4, 0],
        &[3 << 32, 0, 0, NAMES_AT, 16, 0, 1, 0],
    ];
    [&words(&tables.concat())[..], NAMES, &note].concat()
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    const X86_64: u16 = 62;
    const AARCH64: u16 = 183;
    let path = std::env::temp_dir().join(format!("perfscope-usdt-operand-{}", std::process::id()));
    for machine in [X86_64, AARCH64] {
        std::fs::write(&path, file_with(machine, data)).expect("the temporary folder has room");
        let code = Code::User(path.to_string_lossy().into_owned());
        let spec = ProbeSpec::parse_definition("%a:b", code).expect("it is a definition");
        let _ = ResolvedProbe::new(&spec.lasting());
    }
    let _ = std::fs::remove_file(path);
});
