//! Every fuzz target on its seeds and on changes of them, against the libraries of the tests' own build.

use std::fmt::Write as _;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use perfscope_testkit::files_in;

use super::Manifest;
use crate::artifacts::Artifacts;
use crate::places;
use crate::process::Checked;

/// Returns a line for each target.
pub(crate) fn replay(artifacts: &Artifacts) -> Result<String> {
    let (manifest, folder) = (Manifest::read()?, tempfile::tempdir()?);
    link(&manifest, artifacts, folder.path())?;
    let (mut lines, mut faults) = (String::new(), String::new());
    for (name, _) in &manifest.targets {
        let [seeds, kept] = ["seeds", "artifacts"]
            .map(|kind| places::workspace().join("fuzz").join(kind).join(name));
        let mut target = Command::new("timeout");
        target.current_dir(&folder).args(["120", "./replay", name]);
        match target.args(if seeds.exists() { files_in(seeds) } else { Vec::new() }).read() {
            Ok(count) => writeln!(lines, "fuzz {name}: {count} inputs, no fault")?,
            Err(error) => {
                fs::create_dir_all(&kept)?;
                fs::copy(folder.path().join(format!("{name}.input")), kept.join("replayed"))?;
                writeln!(faults, "{name} fails on {}/replayed: {error:#}", kept.display())?;
            }
        }
    }
    ensure!(faults.is_empty(), "{faults}");
    Ok(lines)
}

/// Makes the program `replay`. Each target is a library, so that there is only one slow link.
fn link(manifest: &Manifest, artifacts: &Artifacts, folder: &Path) -> Result<()> {
    let uses = manifest.dependencies.iter().map(String::as_str);
    let uses: Vec<_> = uses.filter(|name| *name != "libfuzzer-sys").collect();
    let library = |name: &str, source: &Path, externs: &[&str]| {
        let mut rustc = artifacts.rustc(folder, &uses)?;
        rustc.args(["--crate-type=lib", "--crate-name", name]).args(externs).arg(source).quietly()
    };
    let (mut program, mut table) = (artifacts.rustc(folder, &[])?, String::new());
    library("libfuzzer_sys", &places::workspace().join("xtask/src/fuzz/harness.rs"), &[])?;
    for (name, source) in &manifest.targets {
        library(&format!("target_{name}"), source, &["--extern=libfuzzer_sys"])?;
        program.arg(format!("--extern=target_{name}"));
        write!(table, "({name:?}, target_{name}::take_input), ")?;
    }
    fs::write(folder.join("replay.rs"), format!("fn main() {{ libfuzzer_sys::run(&[{table}]) }}"))?;
    program.args(["--extern=libfuzzer_sys", "-Cstrip=debuginfo", "replay.rs"]).quietly()
}
