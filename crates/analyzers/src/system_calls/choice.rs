//! Calls as a user names them.

use std::fmt;
use std::str::FromStr;

use perfscope_core::Error;
use perfscope_core::system_calls::Capture;

use super::table::{SIGNATURES, Signature};
use crate::engine::syscall_name;

/// Some system calls, such as `openat,%network`, or with `!` in front all others. The default is every call.
///
/// The classes are `%file`, `%desc`, `%network`, `%process`, `%signal`, `%memory` and `%ipc`, as in strace, and `%read`,
/// `%write`, `%copy`, `%sync` and `%io`. A name takes in its wider variants, so `stat` has `stat64`.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct CallList {
    /// The names of calls, and of classes with their `%`. None means all.
    words: Vec<&'static str>,
    is_inverted: bool,
}

impl CallList {
    /// The calls that move a descriptor's data, or wait for its disk or peer.
    pub(crate) fn io() -> Self {
        Self { words: vec!["%io"], is_inverted: false }
    }

    pub(super) fn is_all(&self) -> bool {
        self.words.is_empty()
    }

    pub(super) fn has(&self, call: &Signature) -> bool {
        let covers = |&word: &&str| match word.starts_with('%') {
            true => call.is_in(word),
            false => call.name == Some(word) || call.stem == word,
        };
        self.is_all() || self.words.iter().any(covers) != self.is_inverted
    }
}

fn classes() -> Vec<&'static str> {
    let listed = SIGNATURES.keys().copied().filter(|name| name.starts_with('%'));
    let mut classes: Vec<_> = listed.chain(["%io"]).collect();
    classes.sort_unstable();
    classes
}

/// Those of any machine, as a recording may be of another.
fn calls() -> impl Iterator<Item = &'static str> {
    let tables = [("", false), ("x86_64", false), ("x86_64", true), ("aarch64", true)];
    tables.into_iter().flat_map(|(arch, is_narrow)| {
        (0..Capture::NUMBERS).filter_map(move |number| syscall_name(arch, is_narrow, number.into()))
    })
}

fn find(word: &str) -> Result<&'static str, Error> {
    let bare = word.strip_prefix('%').unwrap_or(word);
    let bare = if bare == "net" { "network" } else { bare };
    let class = || classes().into_iter().find(|class| class[1..] == *bare);
    calls().find(|&call| call == word).or_else(class).ok_or_else(|| {
        let scored = calls().chain(classes()).map(|name| (strsim::osa_distance(word, name), name));
        let nearest = scored.min().filter(|&(distance, _)| distance <= word.len() / 3 + 1);
        let hint = nearest.map(|(_, name)| format!(" (did you mean {name}?)")).unwrap_or_default();
        Error::usage(format!(
            "there is no system call '{}'{hint}; the classes are {}",
            word.escape_debug(),
            classes().join(", ")
        ))
    })
}

impl FromStr for CallList {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text == "all" {
            return Ok(Self::default());
        }
        let list = text.strip_prefix('!');
        let words = list.unwrap_or(text).split(',').map(find).collect::<Result<_, _>>()?;
        Ok(Self { words, is_inverted: list.is_some() })
    }
}

impl fmt::Display for CallList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_all() {
            true => f.write_str("all"),
            false => {
                write!(f, "{}{}", if self.is_inverted { "!" } else { "" }, self.words.join(","))
            }
        }
    }
}
