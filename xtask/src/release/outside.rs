//! Programs outside the workspace, built against what `cargo package` makes.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{LIBRARIES, VERSION};
use crate::places;
use crate::process::{Checked, cargo};

const NAME: &str = "outside-analyzer";
const ANALYZER: &str = "examples/write_analyzer.rs";
const USES: [&str; 3] = ["perfscope-analyzers", "perfscope-core", "perfscope-tracefs"];
const MOST_LINES: usize = 49;

/// A folder with every package unpacked in it, and a Cargo configuration that puts them in the registry's place.
pub(super) struct Outside {
    pub(super) folder: PathBuf,
    _lock: fs::File,
}

impl Outside {
    pub(super) fn new() -> Result<Self> {
        let (_lock, folder) = (places::lock("outside")?, places::cache("outside")?);
        let names = || LIBRARIES.iter().map(|&(name, _)| name).chain(["perfscope"]);
        let mut package = cargo();
        package.args(["package", "--quiet", "--locked", "--no-verify", "--allow-dirty"]);
        package.args(names().flat_map(|name| ["--package", name])).read()?;

        let mut patches = String::from("[patch.crates-io]\n");
        for name in names() {
            unpack(name, &folder)?;
            if name != "perfscope" {
                writeln!(patches, "{name}.path = \"{name}-{VERSION}\"")?;
            }
        }
        write_if_changed(&folder.join(".cargo/config.toml"), &patches)?;
        Ok(Self { folder, _lock })
    }

    /// Cargo in a folder of this one. It shares the workspace's builds of dependencies.
    pub(super) fn cargo(&self, inside: &str) -> Command {
        let mut cargo = cargo();
        cargo.current_dir(self.folder.join(inside)).env("CARGO_TARGET_DIR", places::target());
        cargo
    }

    /// Builds a program that depends on these packages, with their default features.
    pub(super) fn build(&self, name: &str, uses: &[&str], source: &str) -> Result<PathBuf> {
        self.write(name, uses, source)?;
        self.cargo(name).args(["build", "--quiet"]).read()?;
        Ok(places::target().join("debug").join(name))
    }

    fn write(&self, name: &str, uses: &[&str], source: &str) -> Result<()> {
        let mut manifest = format!(
            "[package]\nname = \"{name}\"\nedition = \"2024\"\n\n[workspace]\n\n\
             [profile.dev.package.\"*\"]\ndebug = false\n\n[dependencies]\n"
        );
        uses.iter().try_for_each(|package| writeln!(manifest, "{package} = \"{VERSION}\""))?;
        let folder = self.folder.join(name);
        write_if_changed(&folder.join("Cargo.toml"), &manifest)?;
        write_if_changed(&folder.join("src/main.rs"), source)?;
        // Start from the versions that the product is tested with.
        fs::copy(places::workspace().join("Cargo.lock"), folder.join("Cargo.lock"))?;
        Ok(())
    }

    /// Whether the packages are whole, and enough with their default features. It takes a third of a build's time.
    pub(super) fn check_analyzer(&self) -> Result<()> {
        self.write(NAME, &USES, &analyzer()?)?;
        // A build folder of its own keeps it from holding up the doctests.
        let mut cargo = self.cargo(NAME);
        cargo.args(["check", "--quiet", "--target-dir"]).arg(places::target().join("outside"));
        cargo.quietly()
    }

    /// The analyzer finds the bytes that `printf` writes, live and in perf's recording.
    pub(super) fn try_analyzer(&self) -> Result<()> {
        let (program, scratch) = (self.build(NAME, &USES, &analyzer()?)?, tempfile::tempdir()?);
        let recording = scratch.path().join("perf.data");
        let mut perf = Command::new("perf");
        perf.args(["record", "-N", "-e", "syscalls:sys_exit_write", "-o"]).arg(&recording);
        perf.args(["printf", "%777s"]).read()?;
        for (how, input, bytes) in [("live", None, "61"), ("recorded", Some(recording), "777")] {
            let table = Command::new(&program).args(input).read()?;
            let is_planted = |line: &str| line.split_whitespace().eq(["printf", bytes]);
            ensure!(table.lines().any(is_planted), "{how}, printf should write {bytes}:\n{table}");
            println!("an analyzer outside the workspace, {how}: printf wrote {bytes} bytes");
        }
        Ok(())
    }
}

fn analyzer() -> Result<String> {
    let source = fs::read_to_string(places::workspace().join(ANALYZER))?;
    ensure!(source.lines().count() <= MOST_LINES, "{ANALYZER} has over {MOST_LINES} lines");
    Ok(source)
}

/// A package that has not changed keeps its files' times, and so its build.
fn unpack(name: &str, folder: &Path) -> Result<()> {
    let name = format!("{name}-{VERSION}");
    let archive = places::target().join(format!("package/{name}.crate"));
    let mut content = Command::new("tar");
    content.args(["--exclude=.cargo_vcs_info.json", "--exclude=Cargo.lock", "-xzOf"]).arg(&archive);
    let print =
        places::fingerprint((content.read()?, fs::read(places::workspace().join("Cargo.lock"))?));
    let (unpacked, stamp) = (folder.join(&name), folder.join(format!("{name}.stamp")));
    if fs::read_to_string(&stamp).is_ok_and(|known| known == print) {
        return Ok(());
    }
    if unpacked.exists() {
        fs::remove_dir_all(&unpacked)?;
    }
    fs::create_dir_all(folder)?;
    Command::new("tar").args(["--touch", "-xzf"]).arg(archive).arg("-C").arg(folder).run()?;
    Ok(fs::write(stamp, print)?)
}

fn write_if_changed(path: &Path, text: &str) -> Result<()> {
    if !fs::read_to_string(path).is_ok_and(|old| old == text) {
        fs::create_dir_all(path.parent().context("a file has a folder")?)?;
        fs::write(path, text)?;
    }
    Ok(())
}
