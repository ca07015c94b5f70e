//! Other people's `perf script` texts.

use std::collections::BTreeMap;

use perfscope_testkit::{corpus, files_in, perfscope};

use crate::report::folded;

/// The expected files mark the vDSO as kernel code, and keep the `L` of Java classes once tasks have pids.
/// They also take the sign of `operator()` for its parameters, and leave names mangled.
fn stacks(text: &str) -> BTreeMap<String, u64> {
    let plain = |name: &str| match name {
        _ if name.starts_with("_Z") => perfscope_symbols::demangle(name).into_owned(),
        _ if name.contains("vdso") => name.replace("_[k]", ""),
        _ if name.contains('/') && name.contains("::") => name.trim_start_matches('L').into(),
        _ => name.strip_suffix("()").filter(|it| it.ends_with("operator")).unwrap_or(name).into(),
    };
    let mut stacks = BTreeMap::new();
    for (stack, weight) in text.lines().map(|line| line.rsplit_once(' ').expect("a weight")) {
        let stack = stack.split(';').map(plain).collect::<Vec<_>>().join(";");
        *stacks.entry(stack).or_default() += weight.parse::<u64>().expect("a number");
    }
    stacks
}

#[test]
fn script_texts_give_their_expected_stacks() {
    let mut checked = 0;
    for expected in files_in(corpus!("folded")) {
        let Some((stem, variant)) = expected.to_str().unwrap().split_once("-collapsed") else {
            continue;
        };
        let labels = match variant.trim_start_matches('-').trim_end_matches(".txt") {
            "all" => "--label kernel,jit".into(),
            "" if stem.ends_with("inline") => "--label inline".into(),
            "" => String::new(),
            one => format!("--label {one}"),
        };
        let mut text = std::fs::read_to_string(format!("{stem}.txt")).unwrap();
        // stackcollapse-perf.pl loses a last sample that no blank line follows. We keep it.
        if !stem.contains("/inferno-") {
            text.truncate(text.rfind("\n\n").unwrap() + 2);
        }
        let ours = stacks(&folded(perfscope!("report", "-i", "-").words(&labels).stdin(text)));
        let theirs = stacks(&std::fs::read_to_string(&expected).unwrap());
        let differing = ours.iter().zip(&theirs).find(|(a, b)| a != b);
        assert_eq!((differing, ours.len()), (None, theirs.len()), "{}", expected.display());
        assert_eq!(stacks(&folded(perfscope!("report", "-i", expected))), theirs);
        checked += 1;
    }
    assert!(checked >= 35, "only {checked} texts");
}
