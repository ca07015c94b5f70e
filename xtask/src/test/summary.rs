//! What a run's verdict does not show: the tests that were skipped, and those that were run again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use perfscope_testkit::files_in;

use super::Stage;
use super::build::Kind;
use super::stages::Runner;

/// The place that is no guest.
pub(super) const HERE: &str = "here";

/// The lines of a test log: what happened, to which test, and why.
pub(super) fn entries(log: &Path) -> Vec<[String; 3]> {
    let columns =
        |line: &str| Vec::from_iter(line.splitn(3, '\t').map(String::from)).try_into().ok();
    fs::read_to_string(log).unwrap_or_default().lines().filter_map(columns).collect()
}

pub(super) fn print(runner: &Runner) {
    let (mut skips, mut retries) = (BTreeMap::<String, BTreeSet<String>>::new(), Vec::new());
    for folder in fs::read_dir(runner.logs).into_iter().flatten().flatten() {
        let place = match folder.file_name().to_string_lossy() {
            name if name == HERE => String::new(),
            name => format!(" (in the {name} guest)"),
        };
        let mut logs = files_in(folder.path());
        logs.retain(|file| file.extension().is_some_and(|extension| extension == "log"));
        for [what, test, reason] in logs.iter().flat_map(|log| entries(log)) {
            match &*what {
                "skipped" => drop(skips.entry(reason + &place).or_default().insert(test)),
                "retried" => retries.push(format!("{test}{place}: {reason}")),
                _ => {}
            }
        }
    }
    if !runner.options.wants(Stage::Guests) {
        for test in runner.built.suites.iter().flat_map(|suite| suite.tests(&[Kind::Guest])) {
            let reason = "needs a guest: cargo xtask test --full";
            skips.entry(reason.to_owned()).or_default().insert(test.to_owned());
        }
    }
    for (reason, tests) in skips {
        println!("\nskipped {}: {reason}", tests.len());
        tests.iter().for_each(|test| println!("    {test}"));
    }
    println!("\nretries, because the machine spoiled a run: {}", retries.len());
    retries.iter().for_each(|retry| println!("    {retry}"));
}
