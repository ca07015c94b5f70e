//! Chooses the indexes that keep joins from comparing every row with every other.
//!
//! SQLite indexes a join's equalities by itself, but not a range of time, nor a correlated subquery.
//! So it is offered an index on each column and `_time` while the tables are empty, and its plans say
//! which to keep. They are built after loading, which is faster than keeping them up.

use rusqlite::{Connection, Result};

use super::schema::quote;
use super::tables::{Description, Tables};
use super::token::Statement;

#[derive(Clone, Debug)]
pub(super) struct Index {
    name: String,
    create: String,
    drop: String,
}

impl Index {
    fn new(place: &str, name: String, table: &str, columns: &[&str]) -> Self {
        let columns = columns.iter().map(|name| quote(name)).collect::<Vec<_>>().join(", ");
        let path = format!("{place}.{}", quote(&name));
        let create = format!("CREATE INDEX IF NOT EXISTS {path} ON {} ({columns})", quote(table));
        Self { name, create, drop: format!("DROP INDEX IF EXISTS {path}") }
    }

    pub(super) fn create(&self, connection: &Connection) -> Result<()> {
        connection.execute_batch(&self.create)
    }

    pub(super) fn remove(&self, connection: &Connection) -> Result<()> {
        connection.execute_batch(&self.drop)
    }
}

/// The indexes that `index=` asks for.
pub(super) fn requested(tables: &Tables, events: &[Description]) -> Vec<Index> {
    let index = |(number, event): (usize, &Description)| {
        let (table, column) = (&tables.schema(number)?.name, event.index.as_ref()?);
        Some(Index::new(tables.place(), format!("{table}:{column}"), table, &[column]))
    };
    events.iter().enumerate().filter_map(index).collect()
}

/// The indexes that the statements' inner loops would use.
pub(super) fn for_joins(
    connection: &Connection,
    tables: &Tables,
    table_count: usize,
    statements: &[Statement<'_>],
) -> Result<Vec<Index>> {
    let schemas = || (0..table_count).filter_map(|number| tables.schema(number));
    let mut offered = Vec::new();
    for schema in schemas() {
        let time = schema.column("_time").map(|column| column.name.as_str());
        let tokens = || statements.iter().flat_map(|statement| &statement.tokens);
        for column in &schema.columns {
            if tokens().any(|token| token.may_name(&column.name)) {
                let mut columns: Vec<&str> =
                    [column.name.as_str()].into_iter().chain(time).collect();
                columns.dedup();
                let name = format!("{}:{}:join", schema.name, column.name);
                offered.push(Index::new(tables.place(), name, &schema.name, &columns));
            }
        }
    }
    offered.iter().try_for_each(|index| index.create(connection))?;
    let mut searches = Vec::new();
    for statement in statements {
        // One that needs a table made by an earlier statement cannot be planned yet, and goes without.
        searches.extend(repeated_searches(connection, statement.text).unwrap_or_default());
    }
    offered.iter().try_for_each(|index| index.remove(connection))?;
    offered.retain(|index| {
        searches.iter().any(|step| step.contains(&format!("INDEX {} ", index.name)))
    });
    Ok(offered)
}

/// The steps of a plan that search an index once for each row of something else, where SQLite's own
/// index would not do as well.
fn repeated_searches(connection: &Connection, sql: &str) -> Result<Vec<String>> {
    let mut explain = connection.prepare(&format!("EXPLAIN QUERY PLAN {sql}"))?;
    let steps = explain.query_map([], |row| Ok((row.get(0)?, row.get(1)?, row.get(3)?)))?;
    let steps: Vec<(i64, i64, String)> = steps.collect::<Result<_>>()?;
    let is_loop = |text: &str| text.starts_with("SCAN ") || text.starts_with("SEARCH ");
    let mut searches = Vec::new();
    for (at, (_, parent, text)) in steps.iter().enumerate() {
        let before = || steps[..at].iter();
        let is_inner = before().any(|(_, other, text)| other == parent && is_loop(text));
        let is_correlated =
            before().any(|(id, _, text)| id == parent && text.starts_with("CORRELATED"));
        let is_range = text.contains(['<', '>']);
        if text.starts_with("SEARCH ") && (is_correlated || is_inner && is_range) {
            searches.push(format!("{text} "));
        }
    }
    Ok(searches)
}
