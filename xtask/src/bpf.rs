//! Compiles the eBPF programs. The objects are checked in, so that building perfscope needs no clang.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::places;
use crate::process::Checked;

const FLAGS: &str =
    "-target bpfel -mcpu=v3 -O2 -g -Wall -Wno-parentheses -Werror -fdebug-compilation-dir=.";

/// The sources of the engine's programs, each of which has its object in `objects` beside them.
const PROGRAMS: &str = "crates/perf-core/src/bpf/programs";
/// The runtimes' walkers are headers in their folders, which the programs in `walker` include.
const RUNTIMES: &str = "crates/runtimes/src";

/// The files of that extension in a folder of the workspace and in those just below it.
fn files_ending(folder: &str, extension: &str) -> Result<Vec<PathBuf>> {
    let list = |folder: &Path| -> Result<Vec<PathBuf>> {
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
    };
    let mut files = Vec::new();
    for path in list(&places::workspace().join(folder))? {
        files.extend(if path.is_dir() { list(&path)? } else { vec![path] });
    }
    files.retain(|file| file.extension().is_some_and(|found| found == extension));
    files.sort();
    Ok(files)
}

fn programs() -> Result<Vec<PathBuf>> {
    Ok([files_ending(PROGRAMS, "c")?, files_ending(RUNTIMES, "c")?].concat())
}

fn is_walker(program: &Path) -> bool {
    program.starts_with(places::workspace().join(RUNTIMES))
}

fn object_of(program: &Path) -> PathBuf {
    let name = program.file_name().unwrap_or_default();
    let objects = places::workspace().join(PROGRAMS).with_file_name("objects");
    if is_walker(program) { program.into() } else { objects.join(name) }.with_extension("o")
}

/// What an object carries to say which text it was made from: FNV-1a over the flags, the headers and the program.
fn stamp(program: &Path) -> Result<String> {
    let mut text = Vec::from(FLAGS);
    let mut headers = files_ending(PROGRAMS, "h")?;
    if is_walker(program) {
        headers.retain(|header| header.ends_with("kernel.h"));
        headers.extend(files_ending(RUNTIMES, "h")?);
    }
    for file in headers.iter().map(PathBuf::as_path).chain([program]) {
        text.extend(fs::read(file)?);
    }
    let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    Ok(format!("source hash {:016x}", text.iter().fold(0xcbf2_9ce4_8422_2325, step)))
}

pub(crate) fn run() -> Result<()> {
    for program in programs()? {
        let (object, stamp_file) = (object_of(&program), tempfile::NamedTempFile::new()?);
        fs::write(&stamp_file, stamp(&program)?)?;
        // A relative name keeps this machine's paths out of the object.
        Command::new("clang")
            .current_dir(program.with_file_name(""))
            .args(FLAGS.split(' '))
            .args(["-c".as_ref(), program.file_name().unwrap_or_default(), "-o".as_ref()])
            .arg(&object)
            .run()
            .context("this needs clang 14 or later, and llvm")?;
        let section = format!("--add-section=.source_hash={}", stamp_file.path().display());
        Command::new("llvm-objcopy").args(["--strip-debug", &section]).arg(&object).run()?;
        println!("{}", object.display());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_object_was_made_from_its_source_as_it_is_now() -> Result<()> {
        let programs = programs()?;
        assert!(!programs.is_empty());
        for program in programs {
            let (object, stamp) = (fs::read(object_of(&program))?, stamp(&program)?);
            let is_current = object.windows(stamp.len()).any(|bytes| bytes == stamp.as_bytes());
            assert!(is_current, "{} has changed; run `cargo xtask bpf`", program.display());
        }
        Ok(())
    }
}
