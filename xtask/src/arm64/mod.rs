//! `cargo xtask arm64`: builds for aarch64, and checks counting and unwinding on an emulated Cortex-A57.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use perfscope_testkit::{Value, need};

use crate::places;
use crate::process::{Checked, cargo};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const COMPILER: &str = "aarch64-linux-gnu-gcc";
const QEMU: &str = "qemu-system-aarch64";
const LOOP_INSTRUCTIONS: u64 = 20_000_000;

#[derive(clap::Parser)]
#[command(
    after_help = "It needs `rustup target add aarch64-unknown-linux-gnu`, and Debian's busybox-static,\n\
    gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-system-arm."
)]
pub(crate) struct Options {
    /// Check this static aarch64 perfscope, in place of building one
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    for program in [COMPILER, QEMU, "busybox"] {
        need::which(program)
            .with_context(|| format!("{program} is missing; --help names the packages"))?;
    }
    let binary = options.binary.clone().map_or_else(build, Ok)?;
    let console = boot(&binary)?;
    check(&console).with_context(|| format!("the guest printed:\n{console}"))
}

fn build() -> Result<PathBuf> {
    cargo()
        .args(["build", "--package", "perfscope", "--target", TARGET])
        .args(["--config", "profile.dev.debug=false", "--config", "profile.dev.incremental=false"])
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", COMPILER)
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS", "-C target-feature=+crt-static")
        .run()?;
    Ok(places::target().join(TARGET).join("debug/perfscope"))
}

/// Debian's arm64 cloud kernel and busybox. Apt gets lists of its own, so the machine's stay as they are.
fn fetch() -> Result<PathBuf> {
    places::cached_folder("arm64", |tree| {
        let state = tempfile::tempdir()?;
        fs::create_dir(state.path().join("partial"))?;
        let apt = |program: &str| {
            let mut apt = Command::new(program);
            apt.env("LC_ALL", "C").current_dir(&state);
            apt.args(["-oAPT::Architecture=arm64", "-oAPT::Architectures=arm64"]);
            apt.arg("-oDir::State::status=/dev/null");
            apt.args(
                ["State::Lists", "Cache"]
                    .map(|key| format!("-oDir::{key}={}", state.path().display())),
            );
            apt
        };
        apt("apt-get").args(["-qq", "update"]).read()?;
        let listing = apt("apt-cache").args(["depends", "linux-image-cloud-arm64"]).read()?;
        let image = listing.split_whitespace().find(|word| word.starts_with("linux-image-6"));
        let image = image.context("apt has no arm64 cloud kernel; this needs Debian 12")?;
        apt("apt-get").args(["-qq", "download", image, "busybox-static"]).read()?;
        for entry in fs::read_dir(&state)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "deb") {
                Command::new("dpkg-deb").arg("-x").arg(path).arg(tree).read()?;
            }
        }
        let release = image.trim_start_matches("linux-image-");
        Ok(fs::rename(tree.join(format!("boot/vmlinuz-{release}")), tree.join("kernel"))?)
    })
}

/// Gives all that the guest printed.
fn boot(binary: &Path) -> Result<String> {
    let (tree, folder) = (fetch()?, tempfile::tempdir()?);
    let file = |name: &str| folder.path().join(name);
    fs::copy(binary, file("perfscope")).with_context(|| format!("read {}", binary.display()))?;
    fs::copy(tree.join("bin/busybox"), file("busybox"))?;
    fs::write(file("init"), include_str!("init.sh"))?;
    fs::set_permissions(file("init"), fs::Permissions::from_mode(0o755))?;
    fs::write(file("loop.c"), include_str!("loop.c"))?;
    let in_folder = |program: &str| {
        let mut command = Command::new(program);
        command.current_dir(&folder);
        command
    };
    for (name, frames) in [("loop", "-fomit-frame-pointer"), ("loop-fp", "-fno-omit-frame-pointer")]
    {
        in_folder(COMPILER).args(["-O1", "-static", frames, "loop.c", "-o", name]).read()?;
    }
    let pack = "ls init busybox perfscope loop loop-fp | busybox cpio -o -H newc >initramfs";
    in_folder("sh").args(["-c", pack]).read()?;

    // The emulated PMU counts instructions only with -icount.
    in_folder(QEMU)
        .args("-M virt -cpu cortex-a57 -m 1024 -icount shift=0,sleep=off".split(' '))
        .args("-nic none -nographic -no-reboot -initrd initramfs -kernel".split(' '))
        .arg(tree.join("kernel"))
        .args(["-append", "console=ttyAMA0 quiet panic=-1 cryptomgr.notests"])
        .stdin(Stdio::null())
        .stdout(File::create(file("console"))?)
        .start()?
        .wait_at_most(Duration::from_secs(900))?;
    Ok(String::from_utf8_lossy(&fs::read(file("console"))?).into_owned())
}

/// `init.sh` puts a step's name before each line of its output.
fn check(console: &str) -> Result<()> {
    let rows = |step: &str| -> Vec<Value> {
        let own = console.lines().filter_map(|line| line.strip_prefix(step)?.strip_prefix(": "));
        own.filter_map(|line| line.parse().ok()).collect()
    };
    for (step, table, column) in
        [("stat", "counter", "count"), ("hwstat", "hwstat", "instructions")]
    {
        let row = rows(step).into_iter().find(|row| row["table"] == table);
        let count = row
            .and_then(|row| row[column].as_u64())
            .with_context(|| format!("{step} gave no count"))?;
        println!("{step}: {count} instructions for a loop of {LOOP_INSTRUCTIONS}");
        ensure!(
            count.abs_diff(LOOP_INSTRUCTIONS) <= LOOP_INSTRUCTIONS / 100,
            "{step} is off by more than 1%"
        );
    }
    for step in ["dwarf", "fp"] {
        let rows = rows(step);
        let samples = |symbol: &str, column: &str| {
            rows.iter()
                .find(|row| row["symbol"] == symbol)
                .and_then(|row| row[column].as_u64())
                .unwrap_or(0)
        };
        let (leaf, outer, main) =
            (samples("spin", "self"), samples("outer", "total"), samples("main", "total"));
        println!(
            "profile by {step}: {leaf} samples in spin, {outer} under outer, {main} under main"
        );
        ensure!(leaf >= 10 && outer >= leaf && main >= leaf, "stacks by {step} do not reach main");
    }
    Ok(())
}
