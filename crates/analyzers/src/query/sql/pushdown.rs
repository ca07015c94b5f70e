//! Turns the simple terms of WHERE clauses into a kernel filter.
//!
//! The filter may keep too much, since SQLite still applies the clause, but never too little. So a term
//! that is not understood counts as true, and one unusual use of a table leaves it unfiltered.

use perfscope_tracefs::{EventFormat, Expression, Field};

use super::schema::{Origin, Schema};
use super::token::{Statement, Token};

const MAX_NESTING: usize = 16;
/// The kernel takes a filter of up to a page.
const MAX_FILTER_BYTES: usize = 2048;
/// Names whose values depend on the rows that a filter would keep out.
const COUNTS_ROWS: [&str; 6] =
    ["event_metadata", "rowid", "oid", "_rowid_", "last_insert_rowid", "total_changes"];
const CLAUSE_ENDS: [&str; 7] =
    ["GROUP", "HAVING", "ORDER", "LIMIT", "UNION", "INTERSECT", "EXCEPT"];

/// A filter that keeps every event of `schema` that can bear on the statements' answers.
pub(super) fn filter(
    statements: &[Statement<'_>],
    schema: &Schema,
    format: &EventFormat,
) -> Option<String> {
    let mut uses = Vec::new();
    for Statement { tokens, .. } in statements {
        for (at, token) in tokens.iter().enumerate() {
            if COUNTS_ROWS.iter().any(|name| token.may_name(name)) || token.is_word("INTO") {
                return None;
            }
            if token.may_name(&schema.name) && tokens.get(at + 1) != Some(&Token::Mark(".")) {
                let is_query = tokens[0].is_word("SELECT") || tokens[0].is_word("WITH");
                if !is_query || !tokens[..at].last()?.is_word("FROM") {
                    return None;
                }
                let (alias, clause) = where_clause(&tokens[at + 1..])?;
                uses.push(Terms { schema, alias: alias.unwrap_or(&schema.name) }.any(clause, 0)?);
            }
        }
    }
    let filter = join(uses, " || ").filter(|filter| filter.len() <= MAX_FILTER_BYTES)?;
    runs_in_kernel(&filter, format).then_some(filter)
}

pub(super) fn runs_in_kernel(filter: &str, format: &EventFormat) -> bool {
    Expression::filter(filter, format).is_ok_and(|filter| filter.kernel_filter().is_some())
}

/// The alias and the condition of `[[AS] alias] WHERE condition`.
fn where_clause<'t, 'a>(tokens: &'t [Token<'a>]) -> Option<(Option<&'a str>, &'t [Token<'a>])> {
    let (alias, rest) = match tokens {
        [keyword, rest @ ..] if keyword.is_word("WHERE") => (None, rest),
        [alias, keyword, rest @ ..] if keyword.is_word("WHERE") => (Some(alias.name()?), rest),
        [word, alias, keyword, rest @ ..] if word.is_word("AS") && keyword.is_word("WHERE") => {
            (Some(alias.name()?), rest)
        }
        _ => return None,
    };
    let is_end = |&at: &usize| {
        // WINDOW is not reserved, so a field may have that name.
        let windows =
            rest[at].is_word("WINDOW") && rest.get(at + 2).is_some_and(|next| next.is_word("AS"));
        windows || rest[at] == Token::Mark(")") || CLAUSE_ENDS.iter().any(|w| rest[at].is_word(w))
    };
    let clause = &rest[..outermost(rest).find(is_end).unwrap_or(rest.len())];
    // CASE has ANDs of its own, and its END cannot be told from a field named `end`.
    (!clause.iter().any(|token| token.is_word("CASE"))).then_some((alias, clause))
}

/// The places of the tokens outside parentheses, and of a `)` that closes nothing.
fn outermost(tokens: &[Token<'_>]) -> impl Iterator<Item = usize> {
    let mut depth = 0usize;
    (0..tokens.len()).filter(move |&at| {
        let outside = depth == 0;
        match tokens[at] {
            Token::Mark("(") => depth += 1,
            Token::Mark(")") => depth = depth.saturating_sub(1),
            _ => {}
        }
        outside
    })
}

/// Splits at an outermost `OR` or `AND`, but not inside `BETWEEN ... AND`.
fn split<'t, 'a>(tokens: &'t [Token<'a>], keyword: &str) -> Vec<&'t [Token<'a>]> {
    let (mut parts, mut start, mut open_ranges) = (Vec::new(), 0, 0usize);
    for at in outermost(tokens) {
        if tokens[at].is_word("BETWEEN") {
            open_ranges += 1;
        } else if open_ranges > 0 {
            open_ranges -= usize::from(tokens[at].is_word("AND"));
        } else if tokens[at].is_word(keyword) {
            parts.push(&tokens[start..at]);
            start = at + 1;
        }
    }
    parts.push(&tokens[start..]);
    parts
}

fn join(mut parts: Vec<String>, operator: &str) -> Option<String> {
    parts.dedup();
    if parts.len() > 1 { Some(format!("({})", parts.join(operator))) } else { parts.pop() }
}

/// Translates conditions on one table. `None` stands for "may be true of any event".
struct Terms<'a> {
    schema: &'a Schema,
    alias: &'a str,
}

impl Terms<'_> {
    fn any(&self, tokens: &[Token<'_>], depth: usize) -> Option<String> {
        let all = |tokens| {
            let terms = split(tokens, "AND").into_iter().filter_map(|term| self.term(term, depth));
            join(terms.collect(), " && ")
        };
        join(split(tokens, "OR").into_iter().map(all).collect::<Option<_>>()?, " || ")
    }

    fn term(&self, tokens: &[Token<'_>], depth: usize) -> Option<String> {
        if let [Token::Mark("("), inside @ .., Token::Mark(")")] = tokens
            && outermost(tokens).count() == 1
        {
            let is_query = ["SELECT", "WITH", "VALUES"].iter().any(|word| tokens[1].is_word(word));
            return if is_query || depth == MAX_NESTING {
                None
            } else {
                self.any(inside, depth + 1)
            };
        }
        let Some((field, rest)) = self.field(tokens) else { return self.mirrored(tokens) };
        match rest {
            [Token::Mark(operator), value @ ..] => self.comparison(field, operator, value),
            [word, Token::Mark("("), list @ .., Token::Mark(")")] if word.is_word("IN") => {
                let values = list.split(|token| *token == Token::Mark(","));
                let tests = values.map(|value| self.comparison(field, "=", value));
                join(tests.collect::<Option<_>>()?, " || ")
            }
            [word, bounds @ ..] if word.is_word("BETWEEN") => {
                let [low, high] = split(bounds, "AND")[..] else { return None };
                let tests =
                    [self.comparison(field, ">=", low)?, self.comparison(field, "<=", high)?];
                join(tests.into(), " && ")
            }
            _ => None,
        }
    }

    /// `100 < prio`.
    fn mirrored(&self, tokens: &[Token<'_>]) -> Option<String> {
        let (value, rest) =
            tokens.split_at_checked(1 + usize::from(*tokens.first()? == Token::Mark("-")))?;
        let [Token::Mark(operator), rest @ ..] = rest else { return None };
        let (field, []) = self.field(rest)? else { return None };
        let operator = match *operator {
            "<" => ">",
            "<=" => ">=",
            ">" => "<",
            ">=" => "<=",
            same => same,
        };
        self.comparison(field, operator, value)
    }

    /// The field that the tokens start with, and what follows it.
    fn field<'t, 'a>(&self, tokens: &'t [Token<'a>]) -> Option<(&Field, &'t [Token<'a>])> {
        let (column, rest) = match tokens {
            [table, Token::Mark("."), column, rest @ ..] if table.may_name(self.alias) => {
                (column, rest)
            }
            [column, rest @ ..] => (column, rest),
            [] => return None,
        };
        let column = self.schema.column(column.name()?)?;
        match &column.origin {
            Origin::Field(field) if field.name() == column.name => Some((field, rest)),
            _ => None,
        }
    }

    fn comparison(&self, field: &Field, operator: &str, value: &[Token<'_>]) -> Option<String> {
        let operator = match operator {
            "=" | "==" => "==",
            "<>" | "!=" => "!=",
            "<" | "<=" | ">" | ">=" => operator,
            _ => return None,
        };
        let is_equality = operator.ends_with('=') && !operator.starts_with(['<', '>']);
        let value = match *value {
            [Token::String(text)] if is_equality => text_constant(field, text)?,
            [Token::Number(digits)] => number_constant(field, integer(digits)?, is_equality)?,
            [Token::Mark("-"), Token::Number(digits)] => {
                number_constant(field, integer(digits)?.checked_neg()?, is_equality)?
            }
            _ => return None,
        };
        Some(format!("{} {operator} {value}", field.name()))
    }
}

/// A literal as SQLite reads it: hexadecimal is two's complement, and a leading 0 is not octal.
fn integer(digits: &str) -> Option<i64> {
    match digits.strip_prefix("0x").or(digits.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16).ok().map(|value| value as i64),
        None => digits.parse().ok(),
    }
}

fn number_constant(field: &Field, value: i64, is_equality: bool) -> Option<String> {
    // The kernel takes a `char *` for a string, and cuts a constant to the field's size.
    field.as_int().filter(|_| !field.type_name().contains("char *"))?;
    let bits = 8 * field.size() as u32;
    match (field.is_signed(), bits) {
        (true, _) => matches!(value >> (bits - 1), 0 | -1).then(|| value.to_string()),
        // SQLite's integers are signed, so the upper half of these sorts first there.
        (false, 64) => is_equality.then(|| (value as u64).to_string()),
        (false, _) => (value >> bits == 0).then(|| value.to_string()),
    }
}

fn text_constant(field: &Field, text: &str) -> Option<String> {
    // The kernel compares only as much as the array holds, and takes 255 bytes at most.
    let room = if field.type_name().contains("_loc") { 255 } else { field.size().min(255) };
    let is_plain = |byte: u8| matches!(byte, b' '..=b'~') && !b"\"'\\".contains(&byte);
    (field.as_text().is_some() && (1..room).contains(&text.len()) && text.bytes().all(is_plain))
        .then(|| format!("\"{text}\""))
}

#[cfg(test)]
mod tests {
    use perfscope_tracefs::Layout;

    use super::super::token::statements;
    use super::*;

    fn pushed(sql: &str) -> Option<String> {
        let text = "name: t\nID: 1\nformat:\n\
            field:int pid; offset:8; size:4; signed:1;\n\
            field:u8 small; offset:12; size:1; signed:0;\n\
            field:u64 big; offset:16; size:8; signed:0;\n\
            field:char comm[16]; offset:24; size:16; signed:0;\n\
            field:int window; offset:40; size:4; signed:1;\n";
        let format = EventFormat::parse("s", text.as_bytes(), Layout::NATIVE).unwrap();
        filter(&statements(sql), &Schema::new("t", Some(&format), false), &format)
    }

    #[test]
    fn simple_terms_become_filters() {
        for (clause, expected) in [
            ("pid = 010", "pid == 10"),
            (
                "5 < T.Pid AND comm <> 'a b' GROUP BY 1 HAVING pid = 2 OR 1",
                r#"(pid > 5 && comm != "a b")"#,
            ),
            ("pid BETWEEN -1 AND 3 AND length(comm) > 2", "(pid >= -1 && pid <= 3)"),
            ("pid IN (1, 2) OR (small = 3 AND _cpu = 1)", "((pid == 1 || pid == 2) || small == 3)"),
            ("big = -1", "big == 18446744073709551615"),
            ("pid = 1 AND window = 3 OR small = 2", "((pid == 1 && window == 3) || small == 2)"),
            (
                "pid = 1; SELECT * FROM (SELECT 1 FROM t x WHERE x.pid = 2)",
                "(pid == 1 || pid == 2)",
            ),
        ] {
            let sql = format!("SELECT count(*) FROM t WHERE {clause}");
            assert_eq!(pushed(&sql).as_deref(), Some(expected), "{clause}");
        }
    }

    #[test]
    fn whatever_could_change_an_answer_is_left_to_sqlite() {
        for clause in [
            "pid = 1 OR length(comm) > 2",
            "NOT pid = 1",
            "NOT (pid = 1 AND small = 2)",
            "pid = 1 + 1",
            "pid = 1 IS FALSE",
            "(pid = 1) = (small = 2)",
            "pid > 1.5",
            "pid = '1'",
            "pid NOT BETWEEN 1 AND small = 2",
            "small != 256",
            "small > -1",
            "big < 5",
            "comm != 'sixteen-letters-and-more'",
            "comm = 'A' COLLATE NOCASE",
            "comm > 'a'",
            "comm = \"pid\"",
            "CASE WHEN 1 AND pid = 1 AND 1 THEN 0 ELSE 1 END",
            "pid = 1 AND rowid < 9",
            "pid = 1 AND small < (SELECT avg(small) FROM t)",
            "pid = 1; SELECT count(*) FROM 't'",
            "pid = 1; SELECT sample_count FROM event_metadata",
            "pid = 1; SELECT 1 FROM u, t WHERE pid = 1",
            "other.pid = 1",
        ] {
            assert_eq!(pushed(&format!("SELECT count(*) FROM t WHERE {clause}")), None, "{clause}");
        }
    }
}
