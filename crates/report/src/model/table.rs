//! Named columns and rows of cells.

use std::borrow::Cow;

use super::{Cell, Histogram, Unit};

/// What a column means when reports are added up, as Prometheus and the HTML report do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// With the other keys, it identifies the row: a label in Prometheus.
    Key,
    /// An amount within the report's span, so that successive reports add up.
    Counter,
    /// A reading that the next report replaces: a share, a percentile, a level.
    Gauge,
    /// Neither a key nor a metric: a stack, a sentence, a time.
    Detail,
}

/// A column of a [`Table`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    name: Cow<'static, str>,
    role: Role,
    heading: Option<Cow<'static, str>>,
    hidden_in_text: bool,
    width: usize,
}

impl Column {
    /// A column with this JSON name. The name of a duration ends in `_ns`.
    pub fn new(name: impl Into<Cow<'static, str>>, role: Role) -> Self {
        Self { name: name.into(), role, heading: None, hidden_in_text: false, width: 0 }
    }

    /// A [`Role::Key`] column.
    pub fn key(name: impl Into<Cow<'static, str>>) -> Self {
        Self::new(name, Role::Key)
    }

    /// A [`Role::Counter`] column.
    pub fn counter(name: impl Into<Cow<'static, str>>) -> Self {
        Self::new(name, Role::Counter)
    }

    /// A [`Role::Gauge`] column.
    pub fn gauge(name: impl Into<Cow<'static, str>>) -> Self {
        Self::new(name, Role::Gauge)
    }

    /// A [`Role::Detail`] column.
    pub fn detail(name: impl Into<Cow<'static, str>>) -> Self {
        Self::new(name, Role::Detail)
    }

    /// Sets the heading in text. By default it is the name, without `_ns`.
    #[must_use]
    pub fn heading(mut self, heading: impl Into<Cow<'static, str>>) -> Self {
        self.heading = Some(heading.into());
        self
    }

    /// Leaves the column out of text. JSON and CSV keep it.
    #[must_use]
    pub fn hidden_in_text(mut self) -> Self {
        self.hidden_in_text = true;
        self
    }

    /// Sets the least width in text, which keeps streamed rows aligned.
    #[must_use]
    pub fn width(mut self, width: usize) -> Self {
        self.width = width;
        self
    }

    /// The name in JSON and CSV.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the column means.
    pub fn role(&self) -> Role {
        self.role
    }

    /// The heading in text.
    pub fn text_heading(&self) -> Cow<'_, str> {
        let stem = self.name.strip_suffix("_ns").filter(|stem| !stem.is_empty());
        Cow::Borrowed(self.heading.as_deref().or(stem).unwrap_or(&self.name))
    }

    /// Whether text leaves the column out.
    pub fn is_hidden_in_text(&self) -> bool {
        self.hidden_in_text
    }

    pub(crate) fn least_width(&self) -> usize {
        self.width
    }
}

/// A row of a [`Table`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Row {
    /// One cell for each column.
    pub cells: Vec<Cell<'static>>,
    /// The level in a call tree. Text indents the last key column by it; if any row has one, JSON
    /// and CSV gain a column `depth`.
    pub depth: Option<usize>,
    /// The distribution behind the row's percentiles.
    pub histogram: Option<Box<Histogram>>,
    /// The cells as text shows them, where that differs.
    in_text: Option<Box<[Cell<'static>]>>,
}

impl Row {
    pub(crate) fn new<'a>(cells: impl IntoIterator<Item = Cell<'a>>) -> Self {
        let cells = cells.into_iter().map(Cell::into_owned).collect();
        Self { cells, depth: None, histogram: None, in_text: None }
    }

    /// Sets the level in a call tree, from 0.
    pub fn indent(&mut self, depth: usize) -> &mut Self {
        self.depth = Some(depth);
        self
    }

    /// Has text show `cell` in a column. JSON, CSV and exports keep the row's own.
    pub fn show_in_text(&mut self, column: usize, cell: Cell<'_>) -> &mut Self {
        let shown = self.in_text.get_or_insert_with(|| self.cells.as_slice().into());
        if let Some(place) = shown.get_mut(column) {
            *place = cell.into_owned();
        }
        self
    }

    pub(crate) fn cells_in_text(&self) -> &[Cell<'static>] {
        self.in_text.as_deref().unwrap_or(&self.cells)
    }

    /// Attaches the distribution, for text histograms, HTML and Prometheus.
    pub fn attach(&mut self, histogram: Histogram) -> &mut Self {
        self.histogram = Some(Box::new(histogram));
        self
    }
}

/// A table. With no rows, it also serves as the schema of streamed rows.
#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    name: Cow<'static, str>,
    title: Option<String>,
    columns: Vec<Column>,
    rows: Vec<Row>,
    top: Option<usize>,
    notes: Vec<String>,
    hidden_in_text: bool,
}

impl Table {
    /// An empty table. The name is the value of `table` in JSON and CSV.
    pub fn new(name: impl Into<Cow<'static, str>>) -> Self {
        Self {
            name: name.into(),
            title: None,
            columns: Vec::new(),
            rows: Vec::new(),
            top: None,
            notes: Vec::new(),
            hidden_in_text: false,
        }
    }

    /// Appends a column. A name that is taken (`table` always is) gains `_2`, `_3` and so on,
    /// since a JSON reader would keep only one of the two values.
    #[must_use]
    pub fn column(mut self, mut column: Column) -> Self {
        let taken = |name: &str| name == "table" || self.column_index(name).is_some();
        if taken(&column.name)
            && let Some(free) = (2..).map(|n| format!("{}_{n}", column.name)).find(|n| !taken(n))
        {
            column.heading = Some(column.text_heading().into_owned().into());
            column.name = free.into();
        }
        self.columns.push(column);
        for row in &mut self.rows {
            row.cells.push(Cell::Null);
        }
        self
    }

    /// Appends several columns.
    #[must_use]
    pub fn with_columns(self, columns: impl IntoIterator<Item = Column>) -> Self {
        columns.into_iter().fold(self, Self::column)
    }

    /// Appends `count total_ns min_ns p50_ns p95_ns p99_ns max_ns`, to be filled by
    /// [`Histogram::latency_cells`] or [`Table::push_latency`].
    #[must_use]
    pub fn latency_columns(self) -> Self {
        self.with_columns(["count", "total_ns"].map(Column::counter))
            .with_columns(["min_ns", "p50_ns", "p95_ns", "p99_ns", "max_ns"].map(Column::gauge))
    }

    /// Appends `count total min p50 p95 p99 max`, for values that are not durations.
    #[must_use]
    pub fn distribution_columns(self) -> Self {
        self.with_columns(["count", "total"].map(Column::counter))
            .with_columns(["min", "p50", "p95", "p99", "max"].map(Column::gauge))
    }

    /// Sets the line above the table in text and HTML.
    #[must_use]
    pub fn title(mut self, title: impl Into<String>) -> Self {
        self.title = Some(title.into());
        self
    }

    /// Has text show the first `rows` rows and say how many it left out. JSON and CSV list all.
    #[must_use]
    pub fn top(mut self, rows: usize) -> Self {
        self.top = Some(rows);
        self
    }

    /// Leaves the whole table out of text. JSON, CSV and exports keep it.
    #[must_use]
    pub fn hidden_in_text(mut self) -> Self {
        self.hidden_in_text = true;
        self
    }

    /// Adds a sentence under the table.
    pub fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }

    /// Appends a row, usually made by [`row!`](crate::row).
    ///
    /// # Panics
    ///
    /// In a debug build, if the cells are not as many as the columns.
    pub fn push<'a>(&mut self, cells: impl IntoIterator<Item = Cell<'a>>) -> &mut Row {
        let mut row = Row::new(cells);
        debug_assert_eq!(row.cells.len(), self.columns.len(), "cells in a row of `{}`", self.name);
        row.cells.resize(self.columns.len(), Cell::Null);
        let index = self.rows.len();
        self.rows.push(row);
        &mut self.rows[index]
    }

    /// Appends a row from the cells of every other column, in order, and the histogram that fills
    /// the [latency columns](Table::latency_columns), wherever they stand. The row carries a copy
    /// of the histogram.
    pub fn push_latency<'a>(
        &mut self,
        cells: impl IntoIterator<Item = Cell<'a>>,
        latency: &Histogram,
    ) -> &mut Row {
        let mut cells: Vec<_> = cells.into_iter().collect();
        let first = self.column_index("min_ns").map_or(cells.len(), |min| min.saturating_sub(2));
        let first = first.min(cells.len());
        cells.splice(first..first, latency.latency_cells());
        self.push(cells).attach(latency.clone())
    }

    /// Orders the rows by a numeric column, largest first. Equal rows keep their order.
    pub fn sort_descending(&mut self, column: &str) {
        let Some(index) = self.column_index(column) else { return };
        self.rows.sort_by(|a, b| {
            let (a, b) = (&a.cells[index], &b.cells[index]);
            let real = |cell: &Cell| cell.as_f64().unwrap_or(f64::NEG_INFINITY);
            real(b).total_cmp(&real(a)).then_with(|| b.as_u64().cmp(&a.as_u64()))
        });
    }

    /// The value of `table` in JSON and CSV.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The line above the table.
    pub fn title_text(&self) -> Option<&str> {
        self.title.as_deref()
    }

    /// The columns.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// Where the column of this name stands.
    pub fn column_index(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    /// Every row.
    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// Every row, to reorder or change.
    pub fn rows_mut(&mut self) -> &mut [Row] {
        &mut self.rows
    }

    /// The cell in a row and a named column.
    pub fn get(&self, row: usize, column: &str) -> Option<&Cell<'static>> {
        self.rows.get(row)?.cells.get(self.column_index(column)?)
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// The sentences under the table.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Whether text leaves the table out.
    pub fn is_hidden_in_text(&self) -> bool {
        self.hidden_in_text
    }

    /// The name, title and columns alone.
    pub(crate) fn schema(&self) -> Self {
        let (title, columns) = (self.title.clone(), self.columns.clone());
        Self { title, columns, ..Self::new(self.name.clone()) }
    }

    /// What the rows' histograms measure: time, if the table has a duration among its metrics.
    pub(crate) fn histogram_unit(&self) -> Unit {
        let is_metric = |column: &&Column| matches!(column.role, Role::Counter | Role::Gauge);
        let timed =
            self.columns.iter().filter(is_metric).any(|column| column.name.ends_with("_ns"));
        if timed { Unit::Nanoseconds } else { Unit::Count }
    }

    pub(crate) fn rows_in_text(&self) -> &[Row] {
        &self.rows[..self.top.map_or(self.rows.len(), |top| top.min(self.rows.len()))]
    }

    /// Whether formats without indentation need a `depth` column added.
    pub(crate) fn needs_depth_column(&self) -> bool {
        self.rows.iter().any(|row| row.depth.is_some()) && self.column_index("depth").is_none()
    }

    /// The column that a call tree's depth indents.
    pub(crate) fn tree_column(&self) -> Option<usize> {
        let first = self.rows.first()?;
        let is_text = |&index: &usize| {
            !self.columns[index].hidden_in_text
                && matches!(first.cells.get(index), Some(Cell::Text(_)))
        };
        let mut texts = (0..self.columns.len()).filter(is_text);
        texts.clone().rfind(|&index| self.columns[index].role == Role::Key).or_else(|| texts.next())
    }
}
