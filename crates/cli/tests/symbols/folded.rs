//! Folded stacks, as an export leaves them.

use std::path::Path;

/// Each stack, root first, with its weight.
#[derive(Debug)]
pub(crate) struct Folded(Vec<(String, u64)>);

impl Folded {
    pub(crate) fn read(path: &Path) -> Self {
        let parse = |line: &str| {
            let (stack, weight) = line.rsplit_once(' ').unwrap();
            (stack.replace("_[i]", "").replace("_[j]", ""), weight.parse().unwrap())
        };
        Self(std::fs::read_to_string(path).unwrap().lines().map(parse).collect())
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn only(mut self, wanted: impl Fn(&str) -> bool) -> Self {
        self.0.retain(|(stack, _)| wanted(stack));
        self
    }

    pub(crate) fn count(&self, wanted: impl Fn(&str) -> bool) -> u64 {
        self.0.iter().filter(|(stack, _)| wanted(stack)).map(|(_, weight)| weight).sum()
    }
}
