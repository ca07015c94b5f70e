//! One value that a probe fetches, as it is typed: `[NAME=]WHAT[:TYPE]`.

use perfscope_symbols::variables::Step;

use super::spec::{identifier, is_word_char, number};

/// The kernel's limit.
const LONGEST_NAME: usize = 32;
/// More than any function has. It keeps stack offsets small.
const LAST_ARGUMENT: usize = 128;

#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) enum Root {
    /// Counted from 0.
    Argument(usize),
    Returned,
    Variable(String),
    /// In the kernel's own syntax.
    Raw(String),
    /// `$params`
    Parameters,
    /// `$vars`
    Variables,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) struct ValueSpec {
    pub(super) name: Option<String>,
    pub(super) root: Root,
    pub(super) steps: Vec<Step>,
    pub(super) as_type: Option<String>,
}

impl ValueSpec {
    pub(super) fn of(root: Root) -> Self {
        Self { name: None, root, steps: Vec::new(), as_type: None }
    }

    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let (name, rest) = text.split_once('=').map_or((None, text), |(n, r)| (Some(n.trim()), r));
        let (what, as_type) = rest.rsplit_once(':').map_or((rest, None), |(w, t)| (w, Some(t)));
        let (what, as_type) = (what.trim(), as_type.map(str::trim));
        if let Some(name) = name.filter(|name| identifier(name, LONGEST_NAME) != *name) {
            return Err(format!(
                "'{name}' cannot name a field: use up to {LONGEST_NAME} letters, digits and underscores"
            ));
        }
        if let Some(as_type) = as_type.filter(|as_type| !is_type(as_type)) {
            return Err(format!(
                "'{as_type}' is not a type: use u8 to u64, s8 to s64, x8 to x64, string, ustring, symbol, or an array such as u8[4]"
            ));
        }
        let word = what.strip_prefix('$').unwrap_or(what);
        let (word, path) = word.split_at(word.find(|c| !is_word_char(c)).unwrap_or(word.len()));
        let position = word.strip_prefix("arg").and_then(|digits| digits.parse::<usize>().ok());
        let root = match (what, position) {
            ("", _) => return Err("a value is missing".into()),
            ("$params" | "$vars", _) if name.is_some() || as_type.is_some() => {
                return Err(format!("{what} takes no name or type"));
            }
            ("$params", _) => Root::Parameters,
            ("$vars", _) => Root::Variables,
            (_, Some(position @ 1..=LAST_ARGUMENT)) => Root::Argument(position - 1),
            (_, Some(_)) => return Err(format!("arguments run from arg1 to arg{LAST_ARGUMENT}")),
            _ if word == "retval" => Root::Returned,
            _ if what.starts_with(['%', '@', '$', '+', '-', '\\']) => Root::Raw(what.into()),
            _ if word.is_empty() => return Err(format!("'{what}' is not a variable")),
            _ => Root::Variable(word.into()),
        };
        let steps = if matches!(root, Root::Raw(_)) { Vec::new() } else { parse_steps(path)? };
        Ok(Self { name: name.map(Into::into), root, steps, as_type: as_type.map(Into::into) })
    }

    /// As with perf, `a->b.c` is called `c`.
    pub(super) fn field_name(&self, position: usize) -> String {
        let member = self.steps.iter().rev().find_map(|step| match step {
            Step::Member(name) => Some(name),
            _ => None,
        });
        match (self.name.as_ref().or(member), &self.root) {
            (Some(name), _) | (None, Root::Variable(name)) => identifier(name, LONGEST_NAME),
            (None, Root::Argument(index)) => format!("arg{}", index + 1),
            (None, Root::Returned) => "retval".into(),
            (None, _) => format!("arg{}", position + 1),
        }
    }
}

fn parse_steps(mut path: &str) -> Result<Vec<Step>, String> {
    let mut steps = Vec::new();
    while !path.is_empty() {
        let member = path
            .strip_prefix("->")
            .or_else(|| path.strip_prefix('.'))
            .map(|rest| rest.split_at(rest.find(|c| !is_word_char(c)).unwrap_or(rest.len())));
        let index = || {
            let (index, rest) = path.strip_prefix('[')?.split_once(']')?;
            Some((Step::Index(number(index)?), rest))
        };
        let member = member.filter(|(name, _)| !name.is_empty());
        let (step, rest) = member
            .map(|(name, rest)| (Step::Member(name.into()), rest))
            .or_else(index)
            .ok_or_else(|| format!("'{path}' is not a ->member, a .member or an [index]"))?;
        steps.push(step);
        path = rest;
    }
    Ok(steps)
}

fn is_type(text: &str) -> bool {
    let element = match text.strip_suffix(']').and_then(|rest| rest.split_once('[')) {
        Some((element, count)) if count.parse::<u8>().is_ok() => element,
        _ => text,
    };
    let is_bit_field = element.strip_prefix('b').is_some_and(|rest| {
        rest.split(['@', '/']).map(|part| part.parse::<u8>().is_ok()).eq([true; 3])
    });
    is_bit_field
        || matches!(element, "string" | "ustring" | "symbol" | "symstr" | "char")
        || matches!(element.strip_prefix(['u', 's', 'x']), Some("" | "8" | "16" | "32" | "64"))
}
