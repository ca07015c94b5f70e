//! `annotate`: the samples of each instruction, beside the source.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;

use perfscope_core::{Error, Event, Result, Slot, Target};
use perfscope_symbols::{Instruction, Location};
use rustc_hash::FxHashMap;

use super::gather::{all_recorded, choose_slots};
use super::set::{Origin, file_name};
use super::{Filter, Weight};
use crate::render::printable;
use crate::report::{Cell, Column, Frame, Report, Table};
use crate::{Analyzer, Context, Needs, StackEntry, StackId, row};

const MAX_SOURCE_BYTES: u64 = 64 << 20;
const LINES_PER_START: usize = 64;

/// A source file. It is empty if it cannot be read.
#[derive(Debug)]
pub(super) struct SourceText {
    text: Vec<u8>,
    /// Where every `LINES_PER_START`th line begins.
    starts: Vec<usize>,
}

impl SourceText {
    pub(super) fn read(path: &str) -> Self {
        let mut text = Vec::new();
        // Debug information can name a device or a pipe.
        if std::fs::metadata(path).is_ok_and(|about| about.is_file() && about.len() > 0)
            && let Ok(file) = std::fs::File::open(path)
        {
            let _ = file.take(MAX_SOURCE_BYTES).read_to_end(&mut text);
        }
        let starts = [0].into_iter().chain(memchr::memchr_iter(b'\n', &text).map(|end| end + 1));
        let starts = starts.step_by(LINES_PER_START).collect();
        Self { text, starts }
    }

    pub(super) fn line(&self, number: u32) -> Option<&[u8]> {
        let index = (number as usize).checked_sub(1)?;
        let rest = &self.text[*self.starts.get(index / LINES_PER_START)?..];
        rest.split(|&byte| byte == b'\n').nth(index % LINES_PER_START)
    }
}

/// Lists hot functions instruction by instruction. It needs the cargo feature `disassemble`.
///
/// It opens the source files that the debug information names.
#[derive(Debug)]
pub struct Annotate {
    filter: Filter,
    least_share: f64,
    events: Vec<Option<Tally>>,
    /// By path, if the source is wanted.
    sources: Option<FxHashMap<String, SourceText>>,
}

#[derive(Debug, Default)]
struct Tally {
    event: String,
    whole: Weight,
    places: FxHashMap<StackId, Weight>,
}

/// A function that has samples. `C` is whatever finds its code.
#[derive(Debug)]
pub struct HotFunction<C> {
    frame: Frame,
    code: C,
    build_id: Option<String>,
    weight: Weight,
    by_address: BTreeMap<u64, Weight>,
}

impl<C> HotFunction<C> {
    /// A function with no samples yet.
    pub fn new(frame: Frame, code: C) -> Self {
        Self { frame, code, build_id: None, weight: Weight::default(), by_address: BTreeMap::new() }
    }

    /// Says which build it is of, where there can be several.
    #[must_use]
    pub fn build_id(self, build_id: &str) -> Self {
        Self { build_id: Some(build_id.into()), ..self }
    }

    /// Counts samples at one of its addresses.
    pub fn add(&mut self, address: u64, weight: Weight) {
        self.weight += weight;
        *self.by_address.entry(address).or_default() += weight;
    }
}

/// The functions that one event was sampled in.
#[derive(Debug)]
pub struct HotEvent<C> {
    name: String,
    whole: Weight,
    functions: Vec<HotFunction<C>>,
}

impl<C> HotEvent<C> {
    /// `whole` is all the event's samples, those outside `functions` included.
    pub fn new(
        name: &str,
        whole: Weight,
        functions: impl IntoIterator<Item = HotFunction<C>>,
    ) -> Self {
        let mut functions = Vec::from_iter(functions);
        functions.sort_by_key(|hot| std::cmp::Reverse(hot.weight.rank()));
        Self { name: name.into(), whole, functions }
    }
}

/// One instruction of a listing.
#[derive(Clone, Debug)]
pub struct CodeLine {
    addresses: Range<u64>,
    text: String,
    source: Option<(String, u32)>,
}

impl CodeLine {
    /// An instruction of `size` bytes, with its source file and line if they are known.
    pub fn new(address: u64, size: u64, text: String, source: Option<(String, u32)>) -> Self {
        Self { addresses: address..address.saturating_add(size), text, source }
    }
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
        self.sources
            .as_mut()?
            .entry(path.to_owned())
            .or_insert_with(|| SourceText::read(path))
            .line(line)
            .map(<[u8]>::trim_ascii)
    }

    /// The filter that it was made with.
    pub fn filter(&self) -> &Filter {
        &self.filter
    }

    /// Lists samples that were gathered elsewhere. `disassemble` is asked only for the functions that
    /// are shown, with an address in each; where it says why it cannot, the sampled addresses are listed.
    #[doc(hidden)]
    pub fn report<C>(
        &mut self,
        events: Vec<HotEvent<C>>,
        mut disassemble: impl FnMut(&C, u64) -> Result<Vec<CodeLine>, String>,
    ) -> Result<Report> {
        let mut report = Report::new();
        let mut sampled = Vec::new();
        for mut event in events {
            sampled.extend(event.functions.iter().take(5).map(|hot| printable(&hot.frame.name)));
            event.functions.retain(|hot| self.filter.shows_code(&hot.frame));
            for (rank, hot) in event.functions.iter().enumerate() {
                let is_hot = rank == 0 || hot.weight.share_of(event.whole) >= self.least_share;
                if is_hot || !self.filter.symbols.is_empty() {
                    let address = hot.by_address.keys().next().copied().unwrap_or(0);
                    report.push(self.listing(hot, &event, disassemble(&hot.code, address)));
                }
            }
        }
        if report.is_empty() {
            return Err(Error::input(match sampled[..] {
                [] => "no sample lies in a function that has a name".to_owned(),
                _ => format!("no sample lies in that code; the hottest are {}", sampled.join(", ")),
            }));
        }
        Ok(report)
    }

    /// Lists the functions that the filter names, from the samples at each place.
    pub(crate) fn of_places(
        &mut self,
        event: &str,
        places: &FxHashMap<StackEntry, Weight>,
        cx: &mut Context<'_>,
    ) -> Result<Report> {
        let (mut whole, mut chosen) = (Weight::default(), Vec::new());
        for (&place, &weight) in places {
            whole += weight;
            let frames = cx.symbolizer().resolve(place.location);
            let is_wanted = |name: &str| self.filter.symbols.iter().any(|it| it == name.as_bytes());
            chosen
                .extend(frames.function().name().is_some_and(is_wanted).then_some((place, weight)));
        }
        let event = functions(&format!("all {event} so far"), whole, chosen, cx);
        if event.functions.is_empty() {
            return Err(Error::input("no sample lies in its own code, or that has no name"));
        }
        self.report(vec![event], |&location, address| disassemble(location, address, cx))
    }

    fn listing<C>(
        &mut self,
        hot: &HotFunction<C>,
        event: &HotEvent<C>,
        instructions: Result<Vec<CodeLine>, String>,
    ) -> Table {
        let (symbol, module) = (&hot.frame.name[..], file_name(&hot.frame.module));
        let build = hot.build_id.iter().filter(|id| !id.is_empty());
        let build: String = build.map(|id| format!(" ({})", printable(id.as_bytes()))).collect();
        let mut table = Table::new("instruction")
            .title(format!(
                "{} in {}{build}: {} samples, {:.2}% of {}",
                printable(symbol),
                printable(module),
                hot.weight.samples,
                100.0 * hot.weight.share_of(event.whole),
                printable(event.name.as_bytes()),
            ))
            .with_columns(
                ["event", "module", "symbol"].map(|name| Column::key(name).hidden_in_text()),
            )
            .with_columns([Column::gauge("share"), Column::counter("samples")])
            .with_columns([Column::key("address"), Column::detail("instruction")])
            .with_columns(["file", "line"].map(|name| Column::detail(name).hidden_in_text()))
            .column(Column::detail("source"))
            .with_columns(
                hot.build_id.as_ref().map(|_| Column::detail("build_id").hidden_in_text()),
            );
        let mut push = |weight: Weight, rest: Vec<Cell<'_>>| {
            let share = Cell::Share(weight.share_of(hot.weight));
            let cells = [row![&event.name, module, symbol, share, weight.samples], rest].concat();
            table.push(cells.into_iter().chain(hot.build_id.as_ref().map(Cell::from)));
        };
        let mut unlisted = hot.by_address.clone();
        let mut previous = None;
        for CodeLine { addresses, text, source } in instructions.iter().flatten() {
            let mut weight = Weight::default();
            unlisted
                .extract_if(addresses.clone(), |_, _| true)
                .for_each(|(_, part)| weight += part);
            let place = source.as_ref().map(|(file, line)| (file.as_str(), *line));
            let mut source = Vec::new();
            if let Some((file, line)) = place.filter(|_| place != previous) {
                source = [file_name(file.as_bytes()), format!(":{line}  ").as_bytes()].concat();
                source.extend_from_slice(self.source_line(file, line).unwrap_or_default());
            }
            previous = place;
            let (file, line) = place.unzip();
            push(
                weight,
                row![Cell::Address(addresses.start), text, file, line, source.trim_ascii_end()],
            );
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

fn disassemble(
    location: Location,
    address: u64,
    cx: &mut Context<'_>,
) -> Result<Vec<CodeLine>, String> {
    let binary = cx.symbolizer().binary(location);
    let binary = binary.ok_or("there is no file with this code, as for the kernel and JIT code")?;
    let function = binary.function_at(address).ok_or("the symbol table lacks the function")?;
    let line = |Instruction { address, bytes, text, frames, .. }| {
        let source = frames.innermost().file().map(Into::into).zip(frames.innermost().line());
        CodeLine::new(address, bytes.len() as u64, text, source)
    };
    let instructions = binary.disassemble(&function).map_err(|error| error.to_string())?;
    Ok(instructions.into_iter().map(line).collect())
}

/// The named functions that have samples.
fn functions(
    event: &str,
    whole: Weight,
    places: Vec<(StackEntry, Weight)>,
    cx: &mut Context<'_>,
) -> HotEvent<Location> {
    let mut found = BTreeMap::new();
    for (entry, weight) in places {
        let is_named = cx.symbolizer().resolve(entry.location).function().name().is_some();
        let Some(frame) = cx.frames_at(entry).pop().filter(|_| is_named) else { continue };
        let (symbolizer, location) = (cx.symbolizer(), entry.location);
        let address = symbolizer.virtual_address(location).unwrap_or(location.offset());
        let start = address.wrapping_sub(symbolizer.resolve(location).function().offset());
        let hot = found.entry((frame.module.clone(), start));
        hot.or_insert(HotFunction::new(frame, location)).add(address, weight);
    }
    HotEvent::new(event, whole, found.into_values())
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
        let hot = |Tally { event, whole, places }| {
            let places =
                places.into_iter().map(|(leaf, weight)| (cx.stack_entries(leaf)[0], weight));
            functions(&event, whole, places.collect(), cx)
        };
        let events = self.events.drain(..).flatten().map(hot).collect();
        let report = self.report(events, |&location, address| disassemble(location, address, cx));
        report.map_err(|error| cx.fail(error)).unwrap_or_default()
    }
}
