//! One set of event tables, with its `event_metadata`.

use std::time::{SystemTime, UNIX_EPOCH};

use perfscope_core::Event;
use rusqlite::{Connection, Result, params};

use super::loader::Loader;
use super::schema::Schema;

pub(super) const METADATA: &str = "event_metadata";

/// What is known of an event before the first of them comes.
#[derive(Clone, Debug)]
pub(super) struct Description {
    pub(super) schema: Schema,
    /// As `sched:sched_switch`.
    pub(super) event: String,
    pub(super) id: Option<u32>,
    pub(super) field_count: usize,
    pub(super) filter: Option<String>,
    pub(super) max_stack: Option<u16>,
    pub(super) index: Option<String>,
    pub(super) functions: String,
}

#[derive(Debug)]
struct EventTable {
    name: String,
    /// `None` if nothing reads the table.
    loader: Option<Loader>,
    count: u64,
    first_and_last_ns: Option<(u64, u64)>,
}

#[derive(Debug)]
pub(super) struct Tables {
    place: &'static str,
    tables: Vec<EventTable>,
}

impl Tables {
    /// Makes the tables in the database `place`, each with the columns that `shape` leaves it.
    pub(super) fn create(
        connection: &Connection,
        place: &'static str,
        events: &[Description],
        shape: impl Fn(&Description) -> Option<Schema>,
    ) -> Result<Self> {
        connection.execute_batch(&format!(
            "CREATE TABLE {place}.{METADATA} (table_name TEXT PRIMARY KEY, event_system TEXT, \
             event_name TEXT, event_id INTEGER, filter_expression TEXT, has_stack INTEGER, \
             max_stack INTEGER, field_count INTEGER, created_time INTEGER, sample_count INTEGER, \
             first_sample_time INTEGER, last_sample_time INTEGER, function_list TEXT)"
        ))?;
        let created = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let mut tables = Vec::new();
        for event in events {
            let name = event.schema.name.clone();
            let (system, short_name) = event.event.split_once(':').unwrap_or(("", &event.event));
            connection.execute(
                &format!("INSERT INTO {place}.{METADATA} VALUES (?,?,?,?,?,?,?,?,?,0,NULL,NULL,?)"),
                params![
                    name,
                    system,
                    short_name,
                    event.id,
                    event.filter,
                    event.schema.has_stack(),
                    event.max_stack,
                    event.field_count,
                    created,
                    event.functions,
                ],
            )?;
            let loader = shape(event).map(|schema| Loader::create(connection, place, schema));
            let loader = loader.transpose()?;
            tables.push(EventTable { name, loader, count: 0, first_and_last_ns: None });
        }
        Ok(Self { place, tables })
    }

    pub(super) fn place(&self) -> &'static str {
        self.place
    }

    /// The columns that a table really has.
    pub(super) fn schema(&self, table: usize) -> Option<&Schema> {
        self.tables[table].loader.as_ref().map(|loader| &loader.schema)
    }

    #[inline]
    pub(super) fn add(
        &mut self,
        connection: &Connection,
        table: usize,
        event: &Event<'_>,
        stack: Option<&[u8]>,
    ) -> Result<()> {
        let table = &mut self.tables[table];
        table.count += 1;
        let (first, last) = table.first_and_last_ns.get_or_insert((u64::MAX, 0));
        (*first, *last) = (event.time_ns.min(*first), event.time_ns.max(*last));
        table.loader.as_mut().map_or(Ok(()), |loader| loader.add(connection, event, stack))
    }

    /// Inserts what has been gathered, and brings `event_metadata` up to date.
    pub(super) fn flush(&mut self, connection: &Connection) -> Result<()> {
        let update = format!(
            "UPDATE {}.{METADATA} SET sample_count = ?, first_sample_time = ?, last_sample_time = ? \
             WHERE table_name = ?",
            self.place
        );
        for table in &mut self.tables {
            table.loader.as_mut().map_or(Ok(()), |loader| loader.flush(connection))?;
            let (first, last) = table.first_and_last_ns.map(|(a, b)| (a as i64, b as i64)).unzip();
            let values = params![table.count, first, last, table.name];
            connection.prepare_cached(&update)?.execute(values)?;
        }
        Ok(())
    }

    pub(super) fn clear(&mut self, connection: &Connection) -> Result<()> {
        for table in &mut self.tables {
            (table.count, table.first_and_last_ns) = (0, None);
            if let Some(loader) = &mut table.loader {
                connection.execute(&format!("DELETE FROM {}", loader.path), [])?;
                loader.inserted_bytes = 0;
            }
        }
        Ok(())
    }

    pub(super) fn counts(&self) -> impl Iterator<Item = (&str, u64)> {
        self.tables.iter().map(|table| (table.name.as_str(), table.count))
    }

    pub(super) fn inserted_bytes(&self) -> u64 {
        self.tables.iter().flat_map(|table| &table.loader).map(|loader| loader.inserted_bytes).sum()
    }
}
