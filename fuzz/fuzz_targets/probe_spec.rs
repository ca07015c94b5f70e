//! Probes as they are typed, and the BTF and DWARF that they are looked up in: no panic and no hang.
#![no_main]

use perfscope_analyzers::probes::{Code, ProbeSpec};
use perfscope_symbols::variables::{KernelTypes, Program, Scope, Step};
use perfscope_symbols::{Binary, DebugSearch};

fn read_all(scope: &Scope<'_>) {
    let steps = [Step::Member("next".into()), Step::Index(1)];
    for variable in scope.variables() {
        scope.type_name(variable);
        (0..=steps.len()).for_each(|count| drop(scope.read(variable, &steps[..count])));
    }
    scope.returned(&steps);
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(text) = str::from_utf8(data) {
        let _ = ProbeSpec::parse(text);
        let _ = ProbeSpec::parse_definition(text, Code::User("app".into()));
    }
    if let Ok(types) = KernelTypes::parse(data) {
        types.scope("walk").iter().for_each(read_all);
    }
    let Ok(mut binary) = Binary::from_bytes(data.to_vec(), DebugSearch::beside_binary()) else {
        return;
    };
    let Ok(Some(program)) = Program::read(&mut binary) else { return };
    let sites = [program.entries("walk", &[]), program.lines("walk.c", 1..=u32::MAX)];
    for site in sites.iter().flatten().flatten().take(16) {
        program.after_prologue(site);
        program.scope(site, true).iter().for_each(read_all);
    }
});
