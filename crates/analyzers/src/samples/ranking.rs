//! Samples summed by the keys of `--sort`.

use std::str::FromStr;

use perfscope_core::{Error, Event};
use rustc_hash::FxHashMap;

use super::set::{CUT, Row, UNKNOWN, file_name};
use super::{Samples, Weight};
use crate::report::{Cell, Column, Frame, FrameId};

/// What samples are told apart by.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum SortKey {
    /// The task's name.
    Comm,
    /// The process.
    Pid,
    /// The thread.
    Tid,
    /// The CPU.
    Cpu,
    /// The binary.
    Module,
    /// The function.
    Symbol,
    /// The source file.
    SourceFile,
    /// The source file and line.
    SourceLine,
    /// The machine, for samples from several.
    Host,
    /// The container, where the samples tell it.
    Container,
}

impl FromStr for SortKey {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self, Error> {
        Ok(match word.trim() {
            "comm" => Self::Comm,
            "pid" | "tgid" => Self::Pid,
            "tid" => Self::Tid,
            "cpu" => Self::Cpu,
            "dso" | "module" => Self::Module,
            "sym" | "symbol" => Self::Symbol,
            "srcfile" => Self::SourceFile,
            "srcline" => Self::SourceLine,
            "host" => Self::Host,
            "container" => Self::Container,
            _ => {
                return Err(Error::usage(
                    "the keys are comm, pid, tid, cpu, dso, symbol, srcfile, srcline, host and container",
                ));
            }
        })
    }
}

impl SortKey {
    /// Its column in tables.
    pub fn name(self) -> &'static str {
        match self {
            Self::Comm => "comm",
            Self::Pid => "pid",
            Self::Tid => "tid",
            Self::Cpu => "cpu",
            Self::Module => "module",
            Self::Symbol => "symbol",
            Self::SourceFile => "srcfile",
            Self::SourceLine => "srcline",
            Self::Host => "host",
            Self::Container => "container",
        }
    }

    /// Whether it needs the symbolizer to find source lines.
    pub fn needs_lines(self) -> bool {
        matches!(self, Self::SourceFile | Self::SourceLine)
    }

    pub(super) fn column(self) -> Column {
        Column::key(self.name())
    }
}

/// One line of a [`Ranking`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The samples taken in it.
    pub own: Weight,
    /// Those taken in it or in what it called. Recursion counts once.
    pub total: Weight,
    pub(super) context: u32,
    pub(super) code: u32,
    /// A row and a frame that stand for it.
    row: u32,
    pub(super) frame: FrameId,
    /// Whether its frames come from several binaries.
    mixed: bool,
}

/// One event's samples, summed by some keys.
#[derive(Debug)]
pub struct Ranking<'a> {
    pub(super) samples: &'a Samples,
    keys: Vec<SortKey>,
    entries: Vec<Entry>,
    /// Frames that the keys cannot tell apart have one number, and so have rows.
    pub(super) code_of: Vec<u32>,
    pub(super) context_of: Vec<u32>,
    /// The same for the frames of call trees, which always tell functions apart.
    pub(super) function_of: Vec<u32>,
}

/// Numbers values in the order that they first come.
fn number<T: std::hash::Hash + Eq>(values: impl Iterator<Item = T>) -> Vec<u32> {
    let mut numbers = FxHashMap::default();
    let each = |value| {
        let next = numbers.len() as u32;
        *numbers.entry(value).or_insert(next)
    };
    values.map(each).collect()
}

impl<'a> Ranking<'a> {
    /// Sums the samples. The entries come by their own weight, heaviest first.
    pub fn new(samples: &'a Samples, keys: &[SortKey]) -> Self {
        let by = |key| keys.contains(&key);
        let by_source = keys.iter().any(|key| key.needs_lines());
        let code_of = number(samples.names.frames().map(|frame| {
            (
                by(SortKey::Symbol).then_some(&frame.name),
                by(SortKey::Module).then(|| file_name(&frame.module)),
                by_source.then_some(&frame.file),
                by(SortKey::SourceLine).then_some(frame.line),
            )
        }));
        let context_of = number(samples.rows.iter().enumerate().map(|(index, row)| {
            (
                row.task.filter(|_| by(SortKey::Comm)),
                by(SortKey::Pid).then_some(row.origin.pid),
                by(SortKey::Tid).then_some(row.origin.tid),
                by(SortKey::Cpu).then_some(row.origin.cpu),
                samples.place(index).host.filter(|_| by(SortKey::Host)),
                samples.place(index).container.filter(|_| by(SortKey::Container)),
            )
        }));
        let function_of = number(samples.names.frames().map(|frame| (&frame.name, &frame.module)));
        let mut ranking = Self {
            samples,
            keys: keys.into(),
            entries: Vec::new(),
            code_of,
            context_of,
            function_of,
        };
        ranking.sum();
        // Return addresses that lie nowhere, and the mark of a cut stack, are no callers.
        ranking.entries.retain(|entry| {
            let frame = samples.names.resolve(entry.frame);
            let is_filler = frame.module.is_empty() && [UNKNOWN, CUT].contains(&&frame.name[..]);
            let is_code = by(SortKey::Symbol) || by(SortKey::Module) || by_source;
            !(is_filler && is_code && entry.own.samples == 0)
        });
        ranking.sort(false);
        ranking
    }

    fn sum(&mut self) {
        const NONE: u32 = u32::MAX;
        let samples = self.samples;
        let module_of = number(samples.names.frames().map(|frame| file_name(&frame.module)));
        let mut numbers = FxHashMap::default();
        // For each code: the last row that counted it, and the context and entry that it had there.
        let mut latest = vec![(NONE, NONE, 0); self.code_of.len()];
        for (index, row) in samples.rows.iter().enumerate().filter(|(_, r)| r.weight.samples > 0) {
            let (context, own_depth) = (self.context_of[index], self.own_depth(row));
            for (depth, &frame) in samples.frames(row).iter().enumerate() {
                let code = self.code_of[frame.index()];
                let (counted_in, last_context, entry) = &mut latest[code as usize];
                if std::mem::replace(last_context, context) != context {
                    *entry = *numbers.entry((context, code)).or_insert_with(|| {
                        let (own, total, row) =
                            (Weight::default(), Weight::default(), index as u32);
                        self.entries.push(Entry {
                            own,
                            total,
                            context,
                            code,
                            row,
                            frame,
                            mixed: false,
                        });
                        self.entries.len() - 1
                    });
                }
                let entry = &mut self.entries[*entry];
                entry.mixed |= module_of[entry.frame.index()] != module_of[frame.index()];
                if depth == own_depth {
                    entry.own += row.weight;
                }
                if std::mem::replace(counted_in, index as u32) != index as u32 {
                    entry.total += row.weight;
                }
            }
        }
    }

    /// A sample belongs to the real function that was running, as in perf, but to the innermost line.
    pub(super) fn own_depth(&self, row: &Row) -> usize {
        let by_source = self.keys.iter().any(|key| key.needs_lines());
        if by_source { 0 } else { self.samples.own_depth(row) }
    }

    /// Puts the heaviest first, by total or by own weight.
    pub fn sort(&mut self, by_total: bool) {
        let names = &self.samples.names;
        self.entries.sort_by(|a, b| {
            let rank = |entry: &Entry| match by_total {
                true => (entry.total.rank(), entry.own.rank()),
                false => (entry.own.rank(), entry.total.rank()),
            };
            let name = |entry: &Entry| &names.resolve(entry.frame).name;
            rank(b).cmp(&rank(a)).then_with(|| name(a).cmp(name(b)))
        });
    }

    /// The entries, in order.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The keys that it sums by.
    pub fn keys(&self) -> &[SortKey] {
        &self.keys
    }

    /// An entry's value for a key. It is null if the samples do not say.
    pub fn value(&self, entry: &Entry, key: SortKey) -> Cell<'a> {
        let samples = self.samples;
        let (row, frame) = (&samples.rows[entry.row as usize], samples.names.resolve(entry.frame));
        let id = |id: u32| Cell::from((id != Event::UNKNOWN).then_some(id));
        let text = |text: &'a [u8]| Cell::from((!text.is_empty()).then_some(text));
        match key {
            SortKey::Comm => text(samples.task_name(row)),
            SortKey::Host => text(samples.name_of(samples.place(entry.row as usize).host)),
            SortKey::Container => {
                text(samples.name_of(samples.place(entry.row as usize).container))
            }
            SortKey::Pid => id(row.origin.pid),
            SortKey::Tid => id(row.origin.tid),
            SortKey::Cpu => id(row.origin.cpu),
            SortKey::Module if entry.mixed => Cell::Null,
            SortKey::Module => file_name(&frame.module).into(),
            SortKey::Symbol => text(&frame.name),
            SortKey::SourceFile => text(file_name(&frame.file)),
            SortKey::SourceLine => source_line(frame).into(),
        }
    }
}

fn source_line(frame: &Frame) -> Option<Vec<u8>> {
    let line = format!(":{}", frame.line);
    (!frame.file.is_empty()).then(|| [file_name(&frame.file), line.as_bytes()].concat())
}
