//! Folded stacks: `root;...;leaf WEIGHT`, or `... BEFORE AFTER` for a differential profile.

use std::collections::BTreeMap;
use std::io::{self, Write};

use crate::model::Profile;
use crate::render::printable;

pub(super) fn write(out: &mut impl Write, profile: &Profile, prefix: &str) -> io::Result<()> {
    let names: Vec<_> = profile.frames().map(|frame| name(&frame.name)).collect();
    // Stacks that differ only in lines or modules are one line here.
    let mut lines = BTreeMap::<String, (u64, u64)>::new();
    for stack in profile.stacks().iter().filter(|stack| stack.weight > 0 || stack.baseline > 0) {
        let path: Vec<_> = stack.frames.iter().rev().map(|id| names[id.index()].as_str()).collect();
        let path = if path.is_empty() { name(b"") } else { path.join(";") };
        let (baseline, weight) = lines.entry(path).or_default();
        *baseline = baseline.saturating_add(stack.baseline);
        *weight = weight.saturating_add(stack.weight);
    }
    lines.into_iter().try_for_each(|(path, (baseline, weight))| {
        if profile.is_differential() {
            writeln!(out, "{prefix}{path} {baseline} {weight}")
        } else {
            writeln!(out, "{prefix}{path} {weight}")
        }
    })
}

/// The format has no quoting: a semicolon would start a frame, and a leading `#` a comment.
fn name(raw: &[u8]) -> String {
    let name = printable(raw.trim_ascii()).replace(';', ":");
    match name.strip_prefix('#') {
        Some(rest) => format!("\\x23{rest}"),
        None if name.is_empty() => "[unknown]".to_owned(),
        None => name,
    }
}
