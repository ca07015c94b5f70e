//! What one run of Cargo has built, and a compiler that uses it.
//!
//! Cargo would compile every dependency again for another manifest. A program that is compiled against the
//! libraries of the tests' own build takes seconds.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::places;

/// A program, with the folder of its package.
pub(crate) struct Program {
    pub(crate) name: String,
    pub(crate) file: PathBuf,
    pub(crate) folder: PathBuf,
}

#[derive(Default)]
pub(crate) struct Artifacts {
    pub(crate) tests: Vec<Program>,
    pub(crate) examples: Vec<PathBuf>,
    /// As the compiler has rendered them.
    pub(crate) warnings: Vec<String>,
    /// By the name of the crate.
    libraries: BTreeMap<String, PathBuf>,
}

impl Artifacts {
    /// Runs a Cargo command that compiles.
    pub(crate) fn of(cargo: &mut Command) -> Result<Self> {
        let output = cargo.arg("--message-format=json").stderr(Stdio::inherit()).output()?;
        let mut artifacts = Self::default();
        for message in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>() {
            artifacts.take(&message?);
        }
        ensure!(output.status.success(), "cargo ended with {}", output.status);
        artifacts.examples.sort();
        Ok(artifacts)
    }

    fn take(&mut self, message: &Value) {
        let text = |pointer| message.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let (name, file) = (text("/target/name").to_owned(), PathBuf::from(text("/executable")));
        let rendered = text("/message/rendered").to_owned();
        match (text("/reason"), text("/target/kind/0")) {
            // A library is compiled once more with its tests, and repeats its warnings.
            ("compiler-message", _) if !self.warnings.contains(&rendered) => {
                eprint!("{rendered}");
                self.warnings.push(rendered);
            }
            ("compiler-artifact", "bench") => {}
            ("compiler-artifact", "example") => self.examples.push(file),
            ("compiler-artifact", _) if message["profile"]["test"] == true => {
                let folder = Path::new(text("/manifest_path")).with_file_name("");
                self.tests.push(Program { name, file, folder });
            }
            ("compiler-artifact", "lib") => {
                self.libraries.insert(name, text("/filenames/0").into());
            }
            _ => {}
        }
    }

    /// rustc in `folder`, with these packages as the dependencies.
    pub(crate) fn rustc(&self, folder: &Path, packages: &[&str]) -> Result<Command> {
        let mut rustc = Command::new("rustc");
        rustc.current_dir(folder).args(["--edition=2024", "--cap-lints=allow", "-L.", "-L"]);
        rustc.arg(format!("dependency={}", places::target().join("debug/deps").display()));
        for name in packages.iter().map(|package| package.replace('-', "_")) {
            let library = self.libraries.get(&name);
            let library = library.with_context(|| format!("{name} has not been built"))?;
            rustc.arg("--extern").arg(format!("{name}={}", library.display()));
        }
        Ok(rustc)
    }
}
