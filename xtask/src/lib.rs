//! The project's own commands: tests, guests, benchmarks and fuzzing. `docs/testing.md` is the manual.
#![allow(clippy::print_stdout, clippy::print_stderr)]

mod arm64;
mod artifacts;
mod bench;
mod bpf;
mod docs;
mod events;
mod fuzz;
mod guest;
pub mod measure;
mod packages;
mod places;
mod process;
mod release;
mod soak;
mod test;

use std::process::ExitCode;

use clap::Parser;

/// The project's own commands.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the tests, and name those that had to be skipped
    Test(test::Options),
    /// Run a command as root on a Debian kernel under QEMU
    Guest(guest::Options),
    /// Build for aarch64, and check counters and stacks in an emulated guest
    Arm64(arm64::Options),
    /// Measure perfscope beside its peers
    Bench(bench::Options),
    /// Check that long-running analyzers keep their memory and descriptors flat
    Soak(soak::Options),
    /// Run fuzz targets
    Fuzz(fuzz::Options),
    /// Make a static binary with manual pages and completions, and test it in a guest
    Dist(release::dist::Options),
    /// Make the packages, and build, run and install from them as a user would
    Package(release::package::Options),
    /// Check that the libraries break no program that was written for the last release
    Semver(release::semver::Options),
    /// Rebuild the eBPF objects from their C sources
    Bpf,
    /// Rebuild the tables of vendors' event names from Linux's source
    Events(events::Options),
    /// Install the Debian and Python packages that the tests need
    Setup,
    #[command(hide = true)]
    Stopwatch(measure::stopwatch::Options),
}

/// Runs the task that the command line names.
pub fn main() -> ExitCode {
    let (result, failure) = match Task::parse() {
        Task::Test(options) => (test::run(&options).map(|()| 0), 1),
        Task::Guest(options) => (guest::run(&options), guest::BROKEN),
        Task::Arm64(options) => (arm64::run(&options).map(|()| 0), 1),
        Task::Bench(options) => (bench::run(&options).map(|()| 0), 1),
        Task::Soak(options) => (soak::run(&options).map(|()| 0), 1),
        Task::Fuzz(options) => (fuzz::run(&options).map(|()| 0), 1),
        Task::Dist(options) => (release::dist::run(&options).map(|()| 0), 1),
        Task::Package(options) => (release::package::run(&options).map(|()| 0), 1),
        Task::Semver(options) => (release::semver::run(&options).map(|()| 0), 1),
        Task::Bpf => (bpf::run().map(|()| 0), 1),
        Task::Events(options) => (events::run(&options).map(|()| 0), 1),
        Task::Setup => (packages::install().map(|()| 0), 1),
        Task::Stopwatch(options) => (measure::stopwatch::run(&options).map(|()| 0), 1),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        failure
    }))
}
