//! `cargo xtask fuzz`: libFuzzer on the stable toolchain, without a sanitizer.

mod replay;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub(crate) use self::replay::replay;
use crate::process::{Checked, at_once, cargo};
use crate::{packages, places};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Targets declared in fuzz/Cargo.toml [default: all]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// How long to run each
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Optimise: slower to build, and worth it for long runs
    #[arg(long)]
    release: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let declared = Manifest::read()?.targets;
    let names: Vec<_> = declared.iter().map(|(name, _)| name.clone()).collect();
    let targets = if options.targets.is_empty() { &names } else { &options.targets };
    for target in targets {
        let found = declared.iter().find(|(name, _)| name == target);
        let (_, source) = found
            .with_context(|| format!("no fuzz target {target}; there are {}", names.join(", ")))?;
        ensure!(
            source.exists(),
            "fuzz/Cargo.toml declares {target}, but {} is missing",
            source.display()
        );
    }
    let programs = build(options)?;
    let mut failed = Vec::new();
    for together in targets.chunks(thread::available_parallelism()?.get()) {
        let survived =
            at_once(together, |target| fuzz(&programs.join(target), target, options.seconds));
        for (target, survived) in together.iter().zip(survived) {
            failed.extend((!survived?).then_some(target.as_str()));
        }
    }
    ensure!(
        failed.is_empty(),
        "fuzzing found a fault in {}; the inputs are in fuzz/artifacts",
        failed.join(", ")
    );
    Ok(())
}

/// What fuzz/Cargo.toml declares.
struct Manifest {
    /// Each with its source.
    targets: Vec<(String, PathBuf)>,
    dependencies: Vec<String>,
}

impl Manifest {
    fn read() -> Result<Self> {
        let query = ["metadata", "--no-deps", "--format-version=1"];
        let text = cargo().args(query).arg("--manifest-path=fuzz/Cargo.toml").read()?;
        let metadata: Value = serde_json::from_str(&text)?;
        let each = |list: &str| metadata["packages"][0][list].as_array().into_iter().flatten();
        let name = |entry: &Value| Some(entry["name"].as_str()?.to_owned());
        let describe = |target: &Value| Some((name(target)?, target["src_path"].as_str()?.into()));
        let programs = each("targets").filter(|target| target["kind"][0] == "bin");
        Ok(Self {
            targets: programs.filter_map(describe).collect(),
            dependencies: each("dependencies").filter_map(name).collect(),
        })
    }
}

/// Returns the folder of the built targets.
fn build(options: &Options) -> Result<PathBuf> {
    let workspace = places::workspace();
    // Start from the versions that the product is tested with.
    fs::copy(workspace.join("Cargo.lock"), workspace.join("fuzz/Cargo.lock"))?;
    let triple = Command::new("rustc").args(["--print", "host-tuple"]).read()?.trim().to_owned();
    let (folder, program) = (places::target().join("fuzz"), packages::cargo_tool("cargo-fuzz")?);
    let build = |target: Option<&String>| {
        let mut build = Command::new(&program);
        build
            .current_dir(workspace)
            .env("CARGO_PROFILE_DEV_DEBUG", "0")
            .env("CARGO_TERM_QUIET", "true");
        build
            .args([
                "build",
                "--sanitizer=none",
                "--strip-dead-code",
                "--target",
                &triple,
                "--target-dir",
            ])
            .arg(&folder);
        build.args(if options.release {
            &["--release", "--debug-assertions"][..]
        } else {
            &["--dev"]
        });
        build.args(target).run()
    };
    if options.targets.is_empty() {
        build(None)?;
    }
    options.targets.iter().try_for_each(|target| build(Some(target)))?;
    Ok(folder.join(triple).join(if options.release { "release" } else { "debug" }))
}

/// Whether the target survived.
fn fuzz(program: &Path, target: &str, seconds: u32) -> Result<bool> {
    let [corpus, artifacts, seeds] = ["corpus", "artifacts", "seeds"]
        .map(|kind| places::workspace().join("fuzz").join(kind).join(target));
    fs::create_dir_all(&corpus)?;
    fs::create_dir_all(&artifacts)?;
    let mut fuzzer = Command::new(program);
    fuzzer
        .arg(format!("-max_total_time={seconds}"))
        .arg(format!("-artifact_prefix={}/", artifacts.display()));
    // New inputs are written to the first folder only.
    fuzzer
        .args(["-timeout=20", "-verbosity=0", "-print_final_stats=1"])
        .arg(corpus)
        .args(seeds.exists().then_some(seeds));
    let output = fuzzer.output().with_context(|| format!("cannot start {}", program.display()))?;
    let log = String::from_utf8_lossy(&output.stderr);
    if output.status.success() {
        let runs =
            log.lines().find_map(|line| line.strip_prefix("stat::number_of_executed_units:"));
        println!("fuzz {target}: {} inputs, no fault", runs.unwrap_or("some").trim());
    } else {
        println!("fuzz {target}: FAILED\n{log}");
    }
    Ok(output.status.success())
}
