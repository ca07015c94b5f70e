//! Parquet. A file holds one table: the events, or else the first table. Each other table goes
//! beside it, in `NAME.TABLE.parquet`.

mod column;
mod spool;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::pending_file::{PendingFile, file_name_part};
use super::pictures::Pictures;
use super::run_notices::RunNotices;
use crate::model::{Cell, EventRow, Item, Report, Table};
use crate::render::json;
use spool::Spool;

pub(super) struct Tables {
    path: PathBuf,
    spools: Vec<Spool>,
}

impl Tables {
    pub(super) fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), spools: Vec::new() }
    }

    fn spool(&mut self, table: &str) -> io::Result<&mut Spool> {
        let known = self.spools.iter().position(|spool| spool.table == table);
        if known.is_none() {
            self.spools.push(Spool::new(table, &self.path)?);
        }
        let index = known.unwrap_or(self.spools.len() - 1);
        Ok(&mut self.spools[index])
    }

    fn cells(&mut self, schema: &Table, cells: &[Cell<'_>]) -> io::Result<&mut Spool> {
        let spool = self.spool(schema.name())?;
        schema
            .columns()
            .iter()
            .zip(cells)
            .for_each(|(column, cell)| spool.cell(column.name(), cell));
        Ok(spool)
    }

    pub(super) fn row(&mut self, schema: &Table, cells: &[Cell<'_>]) -> io::Result<()> {
        self.cells(schema, cells)?.end_row()
    }

    pub(super) fn report(&mut self, report: &Report, told: &RunNotices) -> io::Result<()> {
        for item in &report.items {
            let notes = match item {
                Item::Table(table) => {
                    self.table(table, report.span.as_ref().map(|span| span.end))?;
                    table.notes()
                }
                Item::Note(note) => std::slice::from_ref(note),
                _ => &[],
            };
            notes
                .iter()
                .filter(|note| !told.has(note))
                .try_for_each(|note| self.note(note, None))?;
        }
        Ok(())
    }

    fn note(&mut self, text: &str, code: Option<&str>) -> io::Result<()> {
        let spool = self.spool("note")?;
        spool.cell("text", &text.into());
        spool.cell("code", &code.into());
        spool.end_row()
    }

    fn table(&mut self, table: &Table, end_ns: Option<u64>) -> io::Result<()> {
        let needs_depth = table.needs_depth_column();
        for row in table.rows() {
            let spool = self.cells(table, &row.cells)?;
            if needs_depth {
                spool.cell("depth", &row.depth.unwrap_or(0).into());
            }
            if let Some(end_ns) = end_ns {
                spool.cell("report_end_ns", &end_ns.into());
            }
            spool.end_row()?;
        }
        Ok(())
    }

    pub(super) fn event(&mut self, event: &EventRow<'_>) -> io::Result<()> {
        let spool = self.spool(event.table)?;
        spool.cell("time_ns", &event.time_ns.into());
        spool.cell("cpu", &event.cpu.into());
        spool.cell("pid", &event.pid.into());
        spool.cell("tid", &event.tid.into());
        spool.cell("comm", &event.comm_or_unknown().into());
        spool.cell("event", &event.event.into());
        spool.json("fields", |out| json::fields(out, event.fields));
        if let Some(stack) = event.stack {
            spool.stack("stack", |add| stack(&mut |frame| add(frame.name_or_unknown())));
        }
        event.extra.iter().for_each(|(name, cell)| spool.cell(name, cell));
        spool.end_row()
    }

    /// Returns whether there was anything to write, and adds the other files to `paths`.
    pub(super) fn finish(
        mut self,
        main: &mut PendingFile,
        pictures: &Pictures,
        paths: &mut Vec<PathBuf>,
    ) -> io::Result<bool> {
        for profile in pictures.profiles() {
            let spool = self.spool("profile")?;
            for stack in profile.stacks().iter().filter(|s| s.weight > 0 || s.baseline > 0) {
                spool.cell("profile", &profile.name().into());
                spool.cell("weight", &stack.weight.into());
                if profile.is_differential() {
                    spool.cell("baseline", &stack.baseline.into());
                }
                let frames = stack.frames.iter().map(|&frame| profile.resolve(frame));
                spool.stack("stack", |add| frames.for_each(|frame| add(&frame.name)));
                spool.end_row()?;
            }
        }
        for notice in pictures.notices.all() {
            self.note(&notice, Some(notice.code()))?;
        }
        let is_result = |spool: &Spool| !matches!(spool.table.as_str(), "summary" | "note");
        self.spools.sort_by_key(|spool| (spool.table != "event", !is_result(spool)));
        let mut spools = self.spools.into_iter();
        let Some(first) = spools.next().filter(is_result) else { return Ok(false) };
        first.write(main)?;
        main.flush()?;
        let mut files = Vec::new();
        for spool in spools {
            let mut name = file_name_part(&spool.table);
            while paths.contains(&self.path.with_extension(format!("{name}.parquet"))) {
                name.push('_');
            }
            let path = self.path.with_extension(format!("{name}.parquet"));
            let mut file = PendingFile::create(&path).map_err(io::Error::other)?;
            spool.write(&mut file)?;
            file.flush()?;
            paths.push(path);
            files.push(file);
        }
        // Only now, or a full disk would leave the tables of two runs side by side.
        files
            .into_iter()
            .try_for_each(|file| file.publish().map(drop))
            .map_err(io::Error::other)?;
        Ok(true)
    }
}
