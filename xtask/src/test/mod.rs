//! `cargo xtask test`.

mod build;
mod guests;
mod ledger;
mod stages;
mod summary;

use std::path::PathBuf;
use std::thread;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use self::build::{Built, Kind};
use self::ledger::Ledger;
use self::stages::Runner;
use crate::guest::{self, Series};
use crate::{docs, fuzz, packages, release};

#[derive(Default, clap::Args)]
pub(crate) struct Options {
    /// Install missing packages, run every stage, and treat a skip as a failure
    #[arg(long)]
    full: bool,
    /// Run only this stage; repeatable
    #[arg(long, value_name = "STAGE")]
    only: Vec<Stage>,
    /// Run the `live_` and `guest_` tests in this guest, and nothing else unless --full or --only asks; repeatable
    #[arg(long, value_name = "KERNEL")]
    guest: Vec<Series>,
    /// Test this binary in the guests, in place of the debug build
    #[arg(long, value_name = "FILE", requires = "guest")]
    binary: Option<PathBuf>,
    /// Test only this package, with its default features
    #[arg(short, long)]
    package: Vec<String>,
    /// Build only this integration test
    #[arg(long, value_name = "NAME")]
    test: Vec<String>,
    /// Build only the library's unit tests
    #[arg(long)]
    lib: bool,
    /// Features of the chosen packages
    #[arg(short = 'F', long, requires = "package")]
    features: Vec<String>,
    /// All features of the chosen packages
    #[arg(long)]
    all_features: bool,
    /// Run only the tests whose names contain one of these
    filter: Vec<String>,
    /// Options for the test harness, such as --nocapture
    #[arg(last = true)]
    harness: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Stage {
    /// No warning in the build, which .ci/run has clippy do
    Lints,
    /// Tests with no prefix
    Plain,
    /// `live_` and `host_` tests on this kernel, one at a time
    Live,
    /// Doctests
    Doc,
    /// No warning from rustdoc
    Rustdoc,
    /// Every example
    Examples,
    /// ruff and mypy
    Python,
    /// `live_` and `guest_` tests in guests
    Guests,
    /// Each fuzz target, on its seeds and on changes of them
    Fuzz,
    /// Licences, a program compiled against the packages, and the interfaces against the last release
    Release,
}

impl Options {
    /// The live tests of a static binary in one guest.
    pub(crate) fn of_binary(binary: PathBuf, guest: Series) -> Self {
        Self { binary: Some(binary), guest: vec![guest], ..Self::default() }
    }

    fn wants(&self, stage: Stage) -> bool {
        let one_target = self.lib || !self.test.is_empty();
        let everything = self.package.is_empty() && self.filter.is_empty() && !one_target;
        match stage {
            Stage::Guests if !self.guest.is_empty() => true,
            _ if !self.only.is_empty() => self.only.contains(&stage),
            Stage::Plain | Stage::Live => self.full || self.guest.is_empty(),
            Stage::Doc => {
                (self.full || self.guest.is_empty()) && !one_target && self.package.is_empty()
            }
            Stage::Guests => self.full,
            _ => self.full && everything,
        }
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let ledger = Ledger::new();
    let Some(built) = prepare(options, &ledger) else { return ledger.close() };
    let logs = tempfile::tempdir()?;
    let runner = Runner { options, built: &built, logs: &logs.path().canonicalize()? };
    let stage = |stage, name, work: &dyn Fn() -> Result<()>| {
        options.wants(stage).then(|| ledger.stage(name, work));
    };
    let aside = |stage, name, work: &dyn Fn() -> Result<String>| {
        options.wants(stage) && ledger.aside(name, work)
    };
    let interfaces = || {
        if options.wants(Stage::Rustdoc) || options.wants(Stage::Release) {
            ledger.aside("rustdoc", || docs::as_json().map(|_| "no warning".into()));
        }
        // A warning does not keep rustdoc from writing.
        aside(Stage::Release, "semver", &|| {
            release::semver::check(&docs::folder(), &built.artifacts)
        });
        aside(Stage::Fuzz, "fuzz", &|| fuzz::replay(&built.artifacts));
    };
    let others = || {
        aside(Stage::Release, "packages", &release::check_packages);
        aside(Stage::Python, "python", &stages::python);
    };

    stage(Stage::Lints, "lints", &|| {
        ensure!(built.artifacts.warnings.is_empty(), "{}", built.artifacts.warnings.concat());
        Ok(())
    });
    // These come first and alone: however nice, a compiler can hold a CPU long enough to spoil a planted share.
    stage(Stage::Live, "live tests", &|| runner.here(&[Kind::Live, Kind::Host]));
    thread::scope(|scope| {
        scope.spawn(|| at_low_priority(interfaces));
        scope.spawn(|| at_low_priority(others));
        stage(Stage::Plain, "plain tests", &|| runner.here(&[Kind::Plain]));
        stage(Stage::Doc, "doctests", &|| runner.doctests());
        stage(Stage::Examples, "examples", &|| runner.examples());
        stage(Stage::Guests, "guests", &|| guests::run(&runner));
    });
    summary::print(&runner);
    ledger.close()
}

/// Builds, while a full run fetches what it lacks.
fn prepare(options: &Options, ledger: &Ledger) -> Option<Built> {
    let install = || {
        packages::install()?;
        guests::KERNELS.into_iter().try_for_each(guest::fetch).map(|()| "all is there".into())
    };
    let build = || {
        let built = build::build(options)?;
        let all = [Kind::Plain, Kind::Live, Kind::Host, Kind::Guest];
        let any = built.suites.iter().any(|suite| !suite.tests(&all).is_empty());
        let filter = &options.filter;
        ensure!(any || filter.is_empty(), "no test's name contains {}", filter.join(" or "));
        Ok(built)
    };
    if options.only == [Stage::Python] && !options.full {
        return Some(Built::default());
    }
    thread::scope(|scope| {
        scope.spawn(|| options.full && ledger.aside("install", install));
        ledger.stage("build", build)
    })
}

/// For this thread and what it starts, so that it takes the time that the tests leave.
fn at_low_priority(work: impl FnOnce()) {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 19);
    work();
}
