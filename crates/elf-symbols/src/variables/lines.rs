//! From source lines to addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::Path;

use gimli::Range;

use super::Site;
use super::copies::{self, FunctionCopy};
use super::entry::Entry;

#[derive(Clone, Copy)]
struct Row {
    address: u64,
    file: u64,
    line: u32,
    column: u64,
    is_statement: bool,
    ends_prologue: bool,
    /// Of the rows for one address, only the last describes the instruction.
    has_instruction: bool,
}

fn read_rows(root: &Entry<'_, '_>) -> gimli::Result<Vec<Row>> {
    let Some(program) = root.unit().line_program.clone() else { return Ok(Vec::new()) };
    let (mut machine, mut rows) = (program.rows(), Vec::<Row>::new());
    while let Some((_, row)) = machine.next_row()? {
        if let Some(last) = rows.last_mut().filter(|last| last.address == row.address()) {
            last.has_instruction = false;
        }
        if !row.end_sequence() {
            rows.push(Row {
                address: row.address(),
                file: row.file_index(),
                line: row.line().and_then(|line| line.get().try_into().ok()).unwrap_or(0),
                column: if let gimli::ColumnType::Column(at) = row.column() { at.get() } else { 0 },
                is_statement: row.is_stmt() || row.prologue_end(),
                ends_prologue: row.prologue_end(),
                has_instruction: true,
            });
        }
    }
    Ok(rows)
}

/// The first address at which a function has stored its parameters.
pub(super) fn prologue_end(function: &Entry<'_, '_>, start: u64) -> Option<u64> {
    let range = function.ranges().ok()?.into_iter().find(|range| range.begin == start)?;
    let mut rows = read_rows(&function.root().ok()?).ok()?;
    rows.retain(|row| row.is_statement);
    rows.retain(|row| {
        (row.address > start || row.address == start && row.ends_prologue)
            && row.address < range.end
    });
    rows.iter().min_by_key(|row| (!row.ends_prologue, row.address)).map(|row| row.address)
}

/// Where the unit of `root` begins each of `lines` in the files whose paths end with `file`.
pub(super) fn sites(
    root: &Entry<'_, '_>,
    code: &Range,
    file: &Path,
    lines: &RangeInclusive<u32>,
) -> gimli::Result<Vec<Site>> {
    let count = root.unit().line_program.as_ref().map_or(0, |p| p.header().file_names().len());
    let paths = (0..=count as u64).filter_map(|index| Some((index, root.file_path(index)?)));
    let paths: BTreeMap<_, _> = paths.filter(|(_, path)| Path::new(path).ends_with(file)).collect();
    if paths.is_empty() {
        return Ok(Vec::new());
    }
    let mut rows = read_rows(root)?;
    rows.retain(|row| row.line != 0 && lines.contains(&row.line) && paths.contains_key(&row.file));
    if rows.is_empty() {
        return Ok(Vec::new());
    }
    let copies = copies::read(root, code)?;
    let mut groups: BTreeMap<_, Vec<Row>> = BTreeMap::new();
    let with_instructions = rows.iter().filter(|row| row.has_instruction);
    let instructions: BTreeSet<_> =
        with_instructions.map(|row| (row.file, row.line, row.address)).collect();
    for row in rows.into_iter().filter(|row| row.is_statement) {
        if let Some(owner) = owner(&copies, &row, &paths[&row.file]) {
            groups.entry((row.line, owner)).or_default().push(row);
        }
    }
    let marks_copies = marks_each_copy_of_a_statement(root);
    let mut sites = Vec::new();
    for ((line, (copy, is_own)), mut rows) in groups {
        rows.sort_by_key(|row| (if marks_copies { row.column } else { 0 }, row.address));
        let first = rows[0];
        let starts: Vec<_> = rows.iter().filter(|row| row.column == first.column).collect();
        let may_have_copies = !marks_copies
            && (is_optimized(&copies[copy])
                || starts.iter().any(|row| row.address != first.address));
        for row in starts.into_iter().take(if marks_copies { usize::MAX } else { 1 }) {
            let mut site = copies[copy].site(row.address, Some(line));
            site.file.clone_from(&paths[&row.file]);
            site.may_have_copies = may_have_copies;
            let later =
                instructions.range((row.file, line, row.address)..=(row.file, line, u64::MAX));
            let own =
                later.map(|&(.., address)| address).next().filter(|&at| copies[copy].holds(at));
            site.own_instruction = own.unwrap_or(row.address);
            site.owner = site.owner.filter(|_| is_own);
            sites.push(site);
        }
    }
    Ok(sites)
}

/// The copy that a row is a line of, or else, with `false`, the real function that holds it.
///
/// Several statements can begin at one address, so the innermost copy there need not be the one.
fn owner(copies: &[FunctionCopy<'_, '_>], row: &Row, path: &str) -> Option<(usize, bool)> {
    let touches = |copy: &FunctionCopy<'_, '_>| {
        copy.holds(row.address)
            || copy.is_inlined() && copy.ranges.iter().any(|range| range.end == row.address)
    };
    let own = copies.iter().enumerate().filter(|(_, copy)| {
        copy.declared.line <= row.line && touches(copy) && copy.declared.file == path
    });
    match own.max_by_key(|(_, copy)| (copy.declared.line, copy.holds(row.address))) {
        Some((index, _)) => Some((index, true)),
        None => copies.iter().position(|copy| copy.holds(row.address)).map(|index| (index, false)),
    }
}

/// Optimizing GCC marks a statement once in each unrolled or duplicated copy. Other compilers mark
/// every return to the line, so there only the first mark counts.
fn marks_each_copy_of_a_statement(root: &Entry<'_, '_>) -> bool {
    let producer = root.text(gimli::DW_AT_producer).unwrap_or_default();
    let level = producer.split(' ').rfind(|flag| flag.starts_with("-O"));
    producer.starts_with("GNU ") && level.is_some_and(|level| level != "-O0")
}

/// LLVM describes a function's calls only when it optimizes. GCC always does.
fn is_optimized(copy: &FunctionCopy<'_, '_>) -> bool {
    let producer = copy.entry.root().ok().and_then(|root| root.text(gimli::DW_AT_producer));
    let marks = [gimli::DW_AT_call_all_calls, gimli::DW_AT_GNU_all_call_sites];
    !producer.is_some_and(|producer| producer.starts_with("GNU "))
        && (copy.is_inlined() || marks.into_iter().any(|mark| copy.entry.own(mark).is_some()))
}
