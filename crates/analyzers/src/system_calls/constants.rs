//! The names of flags and commands.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use super::decode::write_hex;

static SETS: LazyLock<FxHashMap<&str, Constants>> = LazyLock::new(|| {
    let sets = super::entries(include_str!("constants.txt"));
    sets.iter().map(|words| (words[0], Constants::parse(&words[1..]))).collect()
});

/// Each name, with the bits that it speaks for and their value.
#[derive(Debug, Default)]
pub(super) struct Constants(Vec<(&'static str, u64, u64)>);

impl Constants {
    fn parse(words: &[&'static str]) -> Self {
        let number = |text: &str| match text.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            None => text.parse().ok(),
        };
        let (mut names, mut mask) = (Vec::new(), Some(u32::MAX.into()));
        for word in words {
            match word.split_once('=') {
                Some((name, value)) => {
                    names.extend(number(value).map(|value| (name, mask.unwrap_or(value), value)));
                }
                None => mask = word.strip_prefix('/').and_then(number),
            }
        }
        Self(names)
    }

    pub(super) fn find(set: &str) -> Option<&'static Self> {
        SETS.get(set)
    }

    pub(super) fn name(&self, number: u64) -> Option<&'static str> {
        self.0.iter().find(|&&(_, _, value)| value == number).map(|&(name, ..)| name)
    }

    /// Appends the names with `|` between them, and any bits that have none.
    pub(super) fn write(&self, number: u64, out: &mut Vec<u8>) {
        let (start, mut named) = (out.len(), 0);
        for &(name, mask, value) in &self.0 {
            if number & mask == value && named & mask == 0 {
                named |= mask;
                out.extend((out.len() > start).then_some(b'|'));
                out.extend_from_slice(name.as_bytes());
            }
        }
        if number & !named != 0 || out.len() == start {
            out.extend((out.len() > start).then_some(b'|'));
            write_hex(number & !named, out);
        }
    }
}

/// Appends a number by the names of a set.
pub(super) fn write_named(set: &str, number: u64, out: &mut Vec<u8>) {
    match Constants::find(set) {
        Some(constants) => constants.write(number, out),
        None => write_hex(number, out),
    }
}
