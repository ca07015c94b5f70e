//! A unit's line table.

use std::cell::OnceCell;
use std::sync::Arc;

use gimli::UnitRef;

use super::{RangeIndex, Reader};

#[derive(Clone, Copy)]
pub(super) struct Row {
    /// From the start of its sequence.
    offset: u32,
    pub(super) file: u32,
    pub(super) line: u32,
    pub(super) column: u32,
}

pub(super) struct Lines {
    rows: Vec<Row>,
    /// Each sequence's first row, and the row after its last.
    sequences: RangeIndex<(u32, u32)>,
    files: Vec<OnceCell<Option<Arc<str>>>>,
}

impl Lines {
    /// What was read before any damage is kept.
    pub(super) fn read(unit: UnitRef<Reader>, lowest_code: u64) -> (Self, gimli::Result<()>) {
        let (mut rows, mut sequences) = (Vec::<Row>::new(), Vec::new());
        let mut run = || {
            let Some(program) = unit.line_program.clone() else { return Ok(()) };
            let (mut machine, mut first, mut start) = (program.rows(), 0, None);
            while let Some((_, row)) = machine.next_row()? {
                let begin = *start.get_or_insert(row.address());
                if row.end_sequence() {
                    if begin >= lowest_code && begin < row.address() {
                        sequences.push((
                            gimli::Range { begin, end: row.address() },
                            (first as u32, rows.len() as u32),
                        ));
                    } else {
                        rows.truncate(first);
                    }
                    (first, start) = (rows.len(), None);
                    continue;
                }
                let narrow = |number: u64| u32::try_from(number).unwrap_or(u32::MAX);
                let column = if let gimli::ColumnType::Column(column) = row.column() {
                    narrow(column.get())
                } else {
                    0
                };
                let line = row.line().map_or(0, |line| narrow(line.get()));
                let row = Row {
                    offset: narrow(row.address().wrapping_sub(begin)),
                    file: narrow(row.file_index()),
                    line,
                    column,
                };
                // Of the rows for one address, only the last describes an instruction.
                match rows[first..].last_mut() {
                    Some(last) if last.offset == row.offset => *last = row,
                    _ => rows.push(row),
                }
            }
            Ok(())
        };
        let outcome = run();
        rows.shrink_to_fit();
        let file_count =
            unit.line_program.as_ref().map_or(0, |program| program.header().file_names().len() + 1);
        (
            Self {
                rows,
                sequences: RangeIndex::new(sequences),
                files: vec![OnceCell::new(); file_count],
            },
            outcome,
        )
    }

    pub(super) fn find(&self, address: u64) -> Option<Row> {
        let (start, (first, after)) =
            self.sequences.covering(address).min_by_key(|&(_, rows)| rows)?;
        let rows = self.rows.get(first as usize..after as usize)?;
        Some(
            rows[rows
                .partition_point(|row| u64::from(row.offset) <= address - start)
                .checked_sub(1)?],
        )
    }

    /// The path of a file: its name, under its folder, under the folder of the build.
    pub(super) fn file(&self, unit: UnitRef<Reader>, index: u64) -> Option<Arc<str>> {
        let join = || {
            let header = unit.line_program.as_ref()?.header();
            let file = header.file(index)?;
            // Folder 0 is the folder of the build.
            let folder = file
                .directory(header)
                .filter(|_| file.directory_index() != 0 || unit.comp_dir.is_none());
            let parts = [
                unit.comp_dir,
                folder.and_then(|folder| unit.attr_string(folder).ok()),
                Some(unit.attr_string(file.path_name()).ok()?),
            ];
            let mut path = String::new();
            for part in parts.into_iter().flatten().map(|part| part.to_string_lossy()) {
                if part.starts_with('/') {
                    path.clear();
                } else if !path.is_empty() && !path.ends_with('/') {
                    path.push('/');
                }
                path.push_str(&part);
            }
            Some(path.into())
        };
        self.files.get(usize::try_from(index).ok()?)?.get_or_init(join).clone()
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of_val(&self.rows[..]) + self.sequences.heap_bytes() + size_of_val(&self.files[..])
    }
}
