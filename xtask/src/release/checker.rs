//! cargo-semver-checks, which knows more kinds of break than our own listing, and tries the default features too.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use super::changelog::Named;
use super::interface::Interface;
use super::{LIBRARIES, git};
use crate::{packages, places};

/// It has to know the format of the toolchain's rustdoc.
const CHECKER: &str = "cargo-semver-checks@0.51.0";

pub(super) fn run(baseline: &str, now: &Interface, named: &Named) -> Result<()> {
    let (checker, mut breaks) = (packages::cargo_tool(CHECKER)?, Vec::new());
    for (name, folder) in LIBRARIES {
        if git(&["ls-tree", baseline, &format!("{folder}/Cargo.toml")])?.is_empty() {
            continue;
        }
        // With all features alone, an item that has moved behind one would pass.
        for features in ["--all-features", "--default-features"] {
            let mut check = Command::new(&checker);
            check.current_dir(places::workspace()).env("CARGO_TARGET_DIR", places::target());
            // A break needs its line in the changelog, whatever the release's number.
            check.args(["semver-checks", "--release-type=minor", "--color=never", features]);
            check.args(["--package", name, "--baseline-rev", baseline]);
            let output = check.stderr(Stdio::inherit()).output()?;
            let report = String::from_utf8_lossy(&output.stdout);
            ensure!(
                output.status.success() || report.contains("Failed in:"),
                "{name} was not checked"
            );
            breaks.extend(unexcused(&report, now, named).map(|line| format!("{features} {line}")));
        }
    }
    ensure!(breaks.is_empty(), "CHANGELOG.md does not name these breaks:\n{}", breaks.join("\n"));
    Ok(())
}

/// The checker cannot follow a re-export from another package, and calls the item missing.
fn unexcused(report: &str, now: &Interface, named: &Named) -> impl Iterator<Item = String> {
    let mut found = Vec::new();
    for section in report.split("--- failure ").skip(1) {
        let lint = section.split(':').next().unwrap_or_default();
        let (_, places) = section.split_once("Failed in:\n").unwrap_or_default();
        for line in places.lines().map_while(|line| line.strip_prefix("  ")) {
            let subject = line.split(" in ").next().unwrap_or(line);
            let is_excused = |word: &str| {
                let is_moved = now.reexported.contains(word) && lint.ends_with("_missing");
                let is_member = |(path, member)| named.has(path, Some(member));
                let is_item = word.contains(char::is_uppercase) && named.has(word, None);
                is_moved || is_item || word.rsplit_once("::").is_some_and(is_member)
            };
            if !subject.split([' ', ',']).any(is_excused) {
                found.push(format!("{lint}: {line}"));
            }
        }
    }
    found.into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reexport_and_a_named_break_are_excused() {
        let report = "--- failure struct_missing: pub struct removed or renamed ---\n\nFailed in:\n  \
            struct a::report::Table, previously in file x.rs:1\n  struct a::Gated, previously in file x.rs:2\n\n\
            --- failure inherent_method_missing: pub method removed or renamed ---\n\nFailed in:\n  \
            Run::old, previously in file x.rs:3\n  Run::lost, previously in file x.rs:4\n";
        let mut now =
            Interface::parse("a::report::Table\n\tself: struct\na::Gated\n\tself: struct\n");
        now.reexported.insert("a::report::Table".into());
        let named = Named::in_changelog("\n## Next\n`Run::old`");
        let expected = [
            "struct_missing: struct a::Gated, previously in file x.rs:2",
            "inherent_method_missing: Run::lost, previously in file x.rs:4",
        ];
        assert_eq!(Vec::from_iter(unexcused(report, &now, &named)), expected);
    }
}
