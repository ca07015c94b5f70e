//! What a query's columns are when intervals are added up, as for Prometheus: text, plain fields and
//! what it groups by identify a row, counts and sums add, and the rest are readings.

use super::tables::Description;
use super::token::{Statement, Token, statements};
use crate::report::Role;

/// The words that end the list after `GROUP BY`.
const AFTER_GROUPS: [&str; 7] =
    ["HAVING", "WINDOW", "ORDER", "LIMIT", "UNION", "INTERSECT", "EXCEPT"];

pub(super) struct Roles<'a> {
    tokens: &'a [Token<'a>],
    /// The terms of the outermost `GROUP BY`.
    groups: Vec<&'a [Token<'a>]>,
    events: &'a [Description],
}

impl<'a> Roles<'a> {
    pub(super) fn new(statement: &'a Statement<'a>, events: &'a [Description]) -> Self {
        let tokens = &statement.tokens[..];
        let group = outermost(tokens).find(|&at| tokens[at].is_word("GROUP"));
        let list = group.and_then(|at| tokens.get(at + 2..)).unwrap_or_default();
        let (mut groups, mut start) = (Vec::new(), 0);
        for at in outermost(list).chain([list.len()]) {
            let is_last = list.get(at).is_none_or(|t| AFTER_GROUPS.iter().any(|w| t.is_word(w)));
            if is_last || list[at] == Token::Mark(",") {
                groups.push(&list[start..at]);
                start = at + 1;
            }
            if is_last {
                break;
            }
        }
        Self { tokens, groups, events }
    }

    /// The role of the column at `place`, from 0.
    pub(super) fn of(&self, place: usize, name: &str, is_text: bool) -> Role {
        // With no alias, SQLite names a column by its expression.
        let unnamed = statements(name);
        let unnamed = unnamed.first().map(|statement| &statement.tokens[..]);
        let expression = self.aliased(name).or(unnamed).unwrap_or_default();
        let is_field = match expression {
            [field] | [_, Token::Mark("."), field] => field.name().is_some_and(|field| {
                self.events.iter().any(|event| event.schema.column(field).is_some())
            }),
            _ => false,
        };
        let is_group = self.groups.iter().any(|&term| match term {
            [Token::Number(number)] => number.parse() == Ok(place + 1),
            [only] | [_, Token::Mark("."), only] if only.may_name(name) => true,
            _ => term == expression,
        });
        match name {
            "_stack" | "_time" => Role::Detail,
            _ if is_text || is_field || is_group => Role::Key,
            _ if is_sum(expression) => Role::Counter,
            _ => Role::Gauge,
        }
    }

    /// The expression in `EXPRESSION [AS] name`, from the outermost `SELECT` that has one.
    fn aliased(&self, name: &str) -> Option<&'a [Token<'a>]> {
        let tokens = self.tokens;
        let selects = outermost(tokens).chain(0..tokens.len());
        selects.filter(|&at| tokens[at].is_word("SELECT")).find_map(|select| {
            let (list, mut start) = (&tokens[select + 1..], 0);
            for at in outermost(list).chain([list.len()]) {
                let is_last = list.get(at).is_none_or(|token| token.is_word("FROM"));
                if !is_last && list[at] != Token::Mark(",") {
                    continue;
                }
                match &list[start..at] {
                    [.., Token::Mark(mark), _] if *mark != ")" => {}
                    [expression @ .., before, alias] if alias.may_name(name) => {
                        let end = start + expression.len() + usize::from(!before.is_word("AS"));
                        return Some(&list[start..end]);
                    }
                    _ => {}
                }
                if is_last {
                    break;
                }
                start = at + 1;
            }
            None
        })
    }
}

/// The places of the tokens that no parentheses hold, up to one that closes what began earlier.
fn outermost(tokens: &[Token<'_>]) -> impl Iterator<Item = usize> {
    let depths = tokens.iter().scan(0usize, |depth, token| {
        *depth += usize::from(*token == Token::Mark("("));
        let inside = *depth;
        *depth = depth.checked_sub(usize::from(*token == Token::Mark(")")))?;
        Some(inside)
    });
    depths.enumerate().filter(|&(_, depth)| depth == 0).map(|(at, _)| at)
}

/// Whether an expression is one call that adds, and nothing else.
fn is_sum(expression: &[Token<'_>]) -> bool {
    let [function, Token::Mark("("), inside @ .., Token::Mark(")")] = expression else {
        return false;
    };
    ["count", "sum", "total"].iter().any(|word| function.is_word(word))
        && outermost(expression).count() == 1
        && !inside.iter().any(|token| token.is_word("DISTINCT"))
}
