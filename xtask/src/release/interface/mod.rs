//! The libraries' public items as a list of facts. A program that relies on them builds as long as each still holds.

mod signature;
mod walk;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

/// The member of a fact about the item itself.
const ITEM: &str = "self";
/// The member of a fact that names a trait of the item.
const IMPL: &str = "impl";

#[derive(Default)]
pub(super) struct Interface {
    /// For each path that can be imported, its members and what they are.
    facts: BTreeMap<String, BTreeSet<(String, String)>>,
    /// The paths whose items another of the libraries defines.
    pub(super) reexported: BTreeSet<String>,
}

/// A fact that no longer holds.
#[derive(Debug, PartialEq)]
pub(super) struct Break<'a> {
    pub(super) path: &'a str,
    pub(super) member: Option<&'a str>,
    pub(super) change: String,
}

impl Interface {
    /// Reads what `Display` writes.
    pub(super) fn parse(text: &str) -> Self {
        let (mut interface, mut path) = (Self::default(), "");
        for line in text.lines().filter(|line| !line.starts_with('#')) {
            match line.strip_prefix('\t').and_then(|fact| fact.split_once(": ")) {
                Some((IMPL, all)) => all.split("; ").for_each(|one| interface.add(path, IMPL, one)),
                Some((member, fact)) => interface.add(path, member, fact),
                None => path = line,
            }
        }
        interface
    }

    fn add(&mut self, path: &str, member: &str, fact: &str) {
        self.facts.entry(path.into()).or_default().insert((member.into(), fact.into()));
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &str> {
        self.facts.keys().map(String::as_str)
    }

    pub(super) fn has(&self, path: &str) -> bool {
        self.facts.contains_key(path)
    }

    pub(super) fn broken_by<'a>(&'a self, newer: &Self) -> Vec<Break<'a>> {
        let mut breaks = Vec::new();
        for (path, facts) in &self.facts {
            let Some(now) = newer.facts.get(path) else {
                breaks.push(Break { path, member: None, change: "is gone".into() });
                continue;
            };
            for (member, was) in facts.iter().filter(|fact| !now.contains(fact)) {
                let is = now.difference(facts).find(|(name, _)| name == member);
                let change = match is {
                    _ if member == IMPL => format!("no longer implements {was}"),
                    Some((_, is)) => format!("was `{was}`, and is `{is}`"),
                    None => format!("is no longer `{was}`"),
                };
                let member = Some(&**member).filter(|member| ![ITEM, IMPL].contains(member));
                breaks.push(Break { path, member, change });
            }
        }
        breaks
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (path, facts) in &self.facts {
            writeln!(f, "{path}")?;
            let (traits, rest): (Vec<_>, Vec<_>) = facts.iter().partition(|(of, _)| of == IMPL);
            rest.iter().try_for_each(|(member, fact)| writeln!(f, "\t{member}: {fact}"))?;
            if !traits.is_empty() {
                let names: Vec<_> = traits.iter().map(|(_, name)| &**name).collect();
                writeln!(f, "\t{IMPL}: {}", names.join("; "))?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Break<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let member = self.member.map(|member| format!("::{member}")).unwrap_or_default();
        write!(f, "{}{member} {}", self.path, self.change)
    }
}

#[cfg(test)]
mod tests;
