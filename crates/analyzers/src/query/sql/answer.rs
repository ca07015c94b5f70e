//! Runs one statement, and makes a table of its rows.

use rusqlite::types::ValueRef;
use rusqlite::{Connection, Result};

use super::addresses::hex;
use super::tables::Description;
use super::token::{Statement, Token};
use crate::report::{Cell, Column, Role, Table};

const MAX_CELLS: usize = 10_000_000;

/// What stands between the frames in `_stack`.
pub(super) const FRAME_SEPARATOR: u8 = b';';

/// The statement's rows, or `None` if it is not a query. `number` tells its rows from other statements'.
pub(super) fn run(
    connection: &Connection,
    statement: &Statement<'_>,
    number: Option<usize>,
    events: &[Description],
) -> Result<Option<Table>> {
    let mut prepared = connection.prepare(statement.text)?;
    let names: Vec<String> = prepared.column_names().into_iter().map(str::to_owned).collect();
    if names.is_empty() {
        return prepared.execute([]).map(|_| None);
    }
    let (mut rows, mut left_out) = (Vec::new(), 0u64);
    let mut results = prepared.query([])?;
    while let Some(row) = results.next()? {
        if rows.len() * names.len() >= MAX_CELLS {
            left_out += 1;
            continue;
        }
        let cells = names.iter().enumerate().map(|(at, name)| Ok(cell(name, row.get_ref(at)?)));
        rows.push(cells.collect::<Result<Vec<_>>>()?);
    }

    let title = statement.text.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut table = Table::new("query").title(format!("=== {title} ==="));
    for (at, name) in names.iter().enumerate() {
        let is_text = rows.iter().any(|row| matches!(row[at], Cell::Text(_)));
        table = table.column(Column::new(name.clone(), role(name, is_text, statement, events)));
    }
    if number.is_some() {
        table = table.column(Column::key("statement").hidden_in_text());
    }
    for row in rows {
        table.push(row.into_iter().chain(number.map(Cell::from)));
    }
    if left_out > 0 {
        table.note(format!(
            "{left_out} more rows are left out; add a LIMIT, or keep the events with --output2"
        ));
    }
    Ok(Some(table))
}

fn cell(column: &str, value: ValueRef<'_>) -> Cell<'static> {
    match value {
        ValueRef::Null => Cell::Null,
        ValueRef::Integer(value) => Cell::Int(value),
        ValueRef::Real(value) => Cell::Float(value),
        ValueRef::Text(text) if column == "_stack" => {
            Cell::stack(text.split(|&byte| byte == FRAME_SEPARATOR).filter(|name| !name.is_empty()))
        }
        ValueRef::Text(text) => text.to_vec().into(),
        ValueRef::Blob(blob) => hex(blob).into(),
    }
}

/// What a column is when intervals are added up: text and plain fields identify a row, counts and sums add.
fn role(name: &str, is_text: bool, statement: &Statement<'_>, events: &[Description]) -> Role {
    let adds = |token: &Token<'_>| ["count", "sum", "total"].iter().any(|word| token.is_word(word));
    let is_sum = |tokens: &[Token<'_>]| match tokens {
        [function, Token::Mark("("), inside @ .., Token::Mark(")")] => {
            let nests = |token: &Token<'_>| *token == Token::Mark("(") || token.is_word("DISTINCT");
            adds(function) && !inside.iter().any(nests)
        }
        _ => false,
    };
    let tokens = &statement.tokens;
    let alias = tokens.windows(2).position(|pair| pair[0].is_word("AS") && pair[1].may_name(name));
    let is_counter = match alias {
        Some(end) => (1..end).any(|start| {
            (tokens[start - 1] == Token::Mark(",") || tokens[start - 1].is_word("SELECT"))
                && is_sum(&tokens[start..end])
        }),
        None => super::token::statements(name).first().is_some_and(|name| is_sum(&name.tokens)),
    };
    let is_field =
        alias.is_none() && events.iter().any(|event| event.schema.column(name).is_some());
    match name {
        "_stack" | "_time" => Role::Detail,
        _ if is_text || is_field => Role::Key,
        _ if is_counter => Role::Counter,
        _ => Role::Gauge,
    }
}

/// Whether two answers hold the same rows, in any order. Sums of reals depend on it in their last digits.
pub(super) fn same_rows(one: &Table, other: &Table) -> bool {
    let spell = |cell: &Cell<'_>| match cell {
        Cell::Float(value) => format!("{value:.11e}"),
        cell => format!("{cell:?}"),
    };
    let sorted = |table: &Table| {
        let mut rows: Vec<Vec<String>> =
            table.rows().iter().map(|row| row.cells.iter().map(spell).collect()).collect();
        rows.sort_unstable();
        rows
    };
    sorted(one) == sorted(other)
}
