//! `annotate`: the samples of each instruction, beside the source.

use std::collections::BTreeMap;
use std::io::Read;

use perfscope_core::{Error, Event, Result, Slot, Target};
use perfscope_symbols::{Instruction, Location};
use rustc_hash::FxHashMap;

use super::gather::{all_recorded, choose_slots};
use super::set::{Origin, file_name};
use super::{Filter, Weight};
use crate::render::printable;
use crate::report::{Cell, Column, Frame, Report, Table};
use crate::{Analyzer, Context, Needs, StackId, row};

const MAX_SOURCE_BYTES: u64 = 64 << 20;

/// Lists hot functions instruction by instruction. It needs the cargo feature `disassemble`.
///
/// It opens the source files that the debug information names.
#[derive(Debug)]
pub struct Annotate {
    filter: Filter,
    least_share: f64,
    events: Vec<Option<Tally>>,
    /// The lines of each file; none if it cannot be read or the source is not wanted.
    sources: Option<FxHashMap<String, Vec<Vec<u8>>>>,
}

#[derive(Debug, Default)]
struct Tally {
    event: String,
    whole: Weight,
    places: FxHashMap<StackId, Weight>,
}

/// A function that has samples.
struct Hot {
    frame: Frame,
    location: Location,
    weight: Weight,
    by_address: BTreeMap<u64, Weight>,
}

impl Annotate {
    /// Annotates the functions that `filter` names. If it names none: the hottest, and all that have
    /// `least_share` of their event's samples.
    pub fn new(filter: Filter, least_share: f64) -> Self {
        Self { filter, least_share, events: Vec::new(), sources: Some(FxHashMap::default()) }
    }

    /// Whether to show the text of source lines. They are by default.
    #[must_use]
    pub fn source(self, shown: bool) -> Self {
        Self { sources: shown.then(FxHashMap::default), ..self }
    }

    fn source_line(&mut self, path: &str, line: u32) -> Option<&[u8]> {
        let lines = self.sources.as_mut()?.entry(path.to_owned()).or_insert_with(|| {
            let mut text = Vec::new();
            // Debug information can name a device or a pipe.
            if std::fs::metadata(path).is_ok_and(|about| about.is_file() && about.len() > 0)
                && let Ok(file) = std::fs::File::open(path)
            {
                let _ = file.take(MAX_SOURCE_BYTES).read_to_end(&mut text);
            }
            text.split_inclusive(|&byte| byte == b'\n')
                .map(|line| line.trim_ascii().to_vec())
                .collect()
        });
        lines.get((line as usize).checked_sub(1)?).map(Vec::as_slice)
    }

    fn listing(&mut self, hot: &Hot, tally: &Tally, cx: &mut Context<'_>) -> Table {
        let (symbol, module) = (&hot.frame.name[..], file_name(&hot.frame.module));
        let mut table = Table::new("instruction")
            .title(format!(
                "{} in {}: {} samples, {:.2}% of {}",
                printable(symbol),
                printable(module),
                hot.weight.samples,
                100.0 * hot.weight.share_of(tally.whole),
                printable(tally.event.as_bytes()),
            ))
            .with_columns(
                ["event", "module", "symbol"].map(|name| Column::key(name).hidden_in_text()),
            )
            .with_columns([Column::gauge("share"), Column::counter("samples")])
            .with_columns([Column::key("address"), Column::detail("instruction")])
            .with_columns(["file", "line"].map(|name| Column::detail(name).hidden_in_text()))
            .column(Column::detail("source"));
        let mut push = |weight: Weight, rest: Vec<Cell<'_>>| {
            let share = Cell::Share(weight.share_of(hot.weight));
            table.push([row![&tally.event, module, symbol, share, weight.samples], rest].concat());
        };
        let instructions = disassemble(hot, cx);
        let mut unlisted = hot.by_address.clone();
        let mut previous = None;
        for Instruction { address, bytes, text, frames, .. } in instructions.iter().flatten() {
            let mut weight = Weight::default();
            let within = *address..address.saturating_add(bytes.len() as u64);
            unlisted.extract_if(within, |_, _| true).for_each(|(_, part)| weight += part);
            let place = frames.innermost().file().zip(frames.innermost().line());
            let mut source = Vec::new();
            if let Some((file, line)) = place.filter(|_| place != previous) {
                source = [file_name(file.as_bytes()), format!(":{line}  ").as_bytes()].concat();
                source.extend_from_slice(self.source_line(file, line).unwrap_or_default());
            }
            previous = place;
            let (file, line) = place.unzip();
            push(weight, row![Cell::Address(*address), text, file, line, source.trim_ascii_end()]);
        }
        for (address, weight) in unlisted {
            push(weight, row![Cell::Address(address), Cell::Null, Cell::Null, Cell::Null, ""]);
        }
        if let Err(why) = instructions {
            table.note(format!(
                "only the sampled addresses are listed: {}",
                printable(why.as_bytes())
            ));
        }
        table
    }
}

fn disassemble(hot: &Hot, cx: &mut Context<'_>) -> Result<Vec<Instruction>, String> {
    let address = hot.by_address.keys().next().copied().unwrap_or(0);
    let binary = cx.symbolizer().binary(hot.location);
    let binary = binary.ok_or("there is no file with this code, as for the kernel and JIT code")?;
    let function = binary.function_at(address).ok_or("the symbol table lacks the function")?;
    binary.disassemble(&function).map_err(|error| error.to_string())
}

/// The named functions that have samples, hottest first.
fn functions(tally: &Tally, cx: &mut Context<'_>) -> Vec<Hot> {
    let mut found: BTreeMap<(Vec<u8>, u64), Hot> = BTreeMap::new();
    for (&leaf, &weight) in &tally.places {
        let entry = cx.stack_entries(leaf)[0];
        let is_named = cx.symbolizer().resolve(entry.location).function().name().is_some();
        let Some(frame) = cx.frames_at(entry).pop().filter(|_| is_named) else { continue };
        let (symbolizer, location) = (cx.symbolizer(), entry.location);
        let address = symbolizer.virtual_address(location).unwrap_or(location.offset());
        let start = address.wrapping_sub(symbolizer.resolve(location).function().offset());
        let hot = found.entry((frame.module.clone(), start)).or_insert(Hot {
            frame,
            location,
            weight: Weight::default(),
            by_address: BTreeMap::new(),
        });
        hot.weight += weight;
        *hot.by_address.entry(address).or_default() += weight;
    }
    let mut found: Vec<_> = found.into_values().collect();
    found.sort_by_key(|hot| std::cmp::Reverse(hot.weight.rank()));
    found
}

impl Analyzer for Annotate {
    fn needs(&self, _target: &Target) -> Needs {
        all_recorded(None)
    }

    fn bind(&mut self, slots: &[Slot], _cx: &mut Context<'_>) -> Result<()> {
        let tally = |(slot, wanted): (&Slot, bool)| {
            wanted.then(|| Tally { event: slot.name.clone(), ..Tally::default() })
        };
        self.events = slots.iter().zip(choose_slots(&self.filter, slots)?).map(tally).collect();
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let Some(tally) = &mut self.events[slot.number] else { return };
        if !self.filter.spans(event.cpu, event.time_ns) {
            return;
        }
        let weight = Weight { samples: 1, period: event.period };
        tally.whole += weight;
        let origin = Origin { pid: event.pid, tid: event.tid, cpu: event.cpu };
        if self.filter.shows_task(origin, &cx.task_name(event.tid)) {
            *tally.places.entry(cx.leaf(event)).or_default() += weight;
        }
    }

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        Report::new()
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        let mut report = Report::new();
        let mut sampled = Vec::new();
        for tally in std::mem::take(&mut self.events).into_iter().flatten() {
            let mut functions = functions(&tally, cx);
            sampled.extend(functions.iter().take(5).map(|hot| printable(&hot.frame.name)));
            functions.retain(|hot| self.filter.shows_code(&hot.frame));
            for (rank, hot) in functions.iter().enumerate() {
                let is_hot = rank == 0 || hot.weight.share_of(tally.whole) >= self.least_share;
                if is_hot || !self.filter.symbols.is_empty() {
                    report.push(self.listing(hot, &tally, cx));
                }
            }
        }
        if report.is_empty() {
            cx.fail(Error::input(match sampled[..] {
                [] => "no sample lies in a function that has a name".to_owned(),
                _ => format!("no sample lies in that code; the hottest are {}", sampled.join(", ")),
            }));
        }
        report
    }
}
