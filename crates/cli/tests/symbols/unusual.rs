//! Code that is not mapped from a plain ELF file, and code that has no unwind table.

use std::fs;
use std::path::{Path, PathBuf};

use perfscope_symbols::{Binary, Mapping, Symbolizer};
use perfscope_testkit::{Output, Run, Workload, perfscope, require, scratch};

use crate::symbols::folded::Folded;
use crate::symbols::programs::name_at;

fn unusual() -> PathBuf {
    Workload::c("unusual", include_str!("unusual.c"))
        .compiler("gcc")
        .flag("-fno-toplevel-reorder")
        .build()
}

/// lld packs segments, so that the distance between address and offset differs for each.
fn library(name: &str) -> PathBuf {
    let source =
        format!("void {name}(long rounds) {{ for (volatile long i = 0; i < rounds; i++); }}");
    Workload::c("libspin.so", &source).flags(["-shared", "-fPIC", "-fuse-ld=lld"]).build()
}

fn profile(folder: &Path) -> Run {
    perfscope!().words("profile -g -F 999 --exclude-kernel --export out.folded").current_dir(folder)
}

fn launch(program: &Path, way: &str) -> (Folded, Output) {
    let folder = scratch();
    let output = profile(folder.path()).arg("--").arg(program).words(way).success();
    for map in output.stderr.lines().filter_map(|line| line.strip_prefix("wrote /tmp/perf-")) {
        fs::remove_file(format!("/tmp/perf-{map}")).unwrap();
    }
    (Folded::read(&folder.path().join("out.folded")), output)
}

/// Most stacks end in `leaf`, and all of those have all its callers.
#[track_caller]
fn assert_called(stacks: &Folded, leaf: &str) {
    let (_, last) = leaf.rsplit_once(';').unwrap_or(("", leaf));
    let spinning = stacks.count(|stack| stack.ends_with(&format!(";{last}")));
    assert!(spinning * 2 > stacks.count(|_| true), "{stacks:#?}");
    let is_whole = |stack: &str| {
        stack.contains(";_start;") && stack.ends_with(&format!(";main;caller;{leaf}"))
    };
    assert_eq!(stacks.count(is_whole), spinning, "{stacks:#?}");
}

#[test]
fn a_function_with_no_table_and_no_frame_pointer_keeps_its_caller() {
    require!(perf_events(), program("gcc"));
    let (stacks, output) = launch(&unusual(), "tableless");
    assert_called(&stacks, "tableless;tableless_leaf");
    assert!(!output.stderr.contains("no unwind table"), "{output}");
    launch(&unusual(), "obscure").1.says("has code with no unwind table");
}

#[test]
fn a_stripped_function_with_no_table_keeps_its_caller() {
    require!(perf_events(), program("gcc"), program("strip"));
    let folder = scratch();
    let stripped = folder.path().join("unusual");
    Run::new("strip")
        .words("-N tableless -N tableless_leaf -o")
        .arg(&stripped)
        .arg(unusual())
        .success();
    assert_called(&launch(&stripped, "tableless").0, "[unknown];[unknown]");
}

#[test]
fn generated_code_is_named_and_keeps_its_caller_wherever_it_is_mapped_from() {
    require!(perf_events(), program("gcc"));
    for way in ["bare", "image", "memfd", "jitdump"] {
        assert_called(&launch(&unusual(), way).0, "generated");
    }
}

#[test]
fn code_that_moves_onto_anonymous_memory_keeps_its_names() {
    require!(perf_events(), program("gcc"));
    assert_called(&launch(&unusual(), "moved").0, "own_spin");
}

#[test]
fn code_that_moved_before_the_run_keeps_its_names_in_a_recording_too() {
    require!(root(), program("gcc"), program("ld.lld"));
    for (library, leaf) in [(None, "own_spin"), (Some(library("library_spin")), "library_spin")] {
        let folder = scratch();
        let process = Run::new(unusual()).arg("moved").args(library).env("FOREVER", "1").spawn();
        process.wait_for_stderr("ready");
        profile(folder.path())
            .words(&format!("--record perf.data --duration 0.3 -p {}", process.pid()))
            .success();
        drop(process);
        assert_called(&Folded::read(&folder.path().join("out.folded")), leaf);
        let replay = perfscope!().words("profile -g --input perf.data --export again.folded");
        replay.current_dir(folder.path()).success();
        assert_called(&Folded::read(&folder.path().join("again.folded")), leaf);
    }
}

#[test]
fn memory_where_an_unloaded_library_was_does_not_get_its_names() {
    require!(program("ld.lld"));
    let process = Run::new("cat").pipe_stdin().spawn();
    let (path, pid) = (library("first"), process.pid());
    let offset = Binary::open(&path).unwrap().functions_named("first")[0].file_offset.unwrap();
    for live in [true, false] {
        let mut symbolizer = Symbolizer::builder().live(live).build();
        symbolizer.map(pid, &Mapping::new(0x1000, 0x1000, 0, b"/bin/sh"));
        symbolizer.map(pid, &Mapping::new(0x10000, 0x1000, 0, path.as_os_str().as_encoded_bytes()));
        assert_eq!(name_at(&mut symbolizer, pid, 0x10000 + offset), "first");
        symbolizer.map(pid, &Mapping::new(0x10000, 0x1000, 0, b"//anon"));
        assert_eq!(name_at(&mut symbolizer, pid, 0x10000 + offset), "?");
    }
}

#[test]
fn each_library_in_an_archive_has_its_own_names() {
    require!(program("ld.lld"));
    let (folder, mut bytes, mut members) = (scratch(), b"PK\x03\x04".to_vec(), Vec::new());
    for name in ["first", "second"] {
        let mut binary = Binary::open(library(name)).unwrap();
        bytes.resize(bytes.len().next_multiple_of(4096), 0);
        members.push((
            name,
            bytes.len() as u64,
            binary.functions_named(name)[0].file_offset.unwrap(),
        ));
        bytes.extend(binary.bytes());
    }
    let archive = folder.path().join("base.apk");
    fs::write(&archive, bytes).unwrap();
    for live in [true, false] {
        let mut symbolizer = Symbolizer::builder().live(live).build();
        for &(name, start, offset) in &members {
            let path = archive.as_os_str().as_encoded_bytes();
            symbolizer.map(u32::MAX - 1, &Mapping::new(0x10000 + start, 0x1000, start, path));
            assert_eq!(name_at(&mut symbolizer, u32::MAX - 1, 0x10000 + start + offset), name);
        }
    }
}
