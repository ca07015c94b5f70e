//! Frame numbers for what the walker has described.

use std::path::Path;

use perfscope_core::Language;
use rustc_hash::FxHashMap;

use super::capture::Kind;
use super::function::{Function, text};
use super::inlines::Inlines;
use super::layout::Layout;
use crate::frames::{FrameNumber, MixedStack};
use crate::sample::Sample;

const LANGUAGE: Language = Language::JavaScript;
/// Each table starts again when it has so many entries.
const MAX_NUMBERS: usize = 1 << 17;
const MAX_RUNS: usize = 1 << 19;
const MAX_LINES: usize = 1 << 21;
/// What the head of a code or a script counts as among those.
const HEAD_ENTRIES: usize = 16;

/// All is by the keys of descriptions, which differ between processes.
#[derive(Default)]
pub(super) struct Names {
    numbers: FxHashMap<(Kind, u64), FrameNumber>,
    codes: FxHashMap<u64, Inlines>,
    runs: usize,
    line_ends: FxHashMap<u64, Vec<u32>>,
    lines: usize,
    inlined: Vec<u64>,
}

impl Names {
    /// Writes the functions of one frame, innermost first. `inside` is the address of its instruction.
    pub(super) fn write(
        &mut self,
        (kind, key, inside): (Kind, u64, u64),
        layout: &Layout,
        sample: &mut Sample<'_>,
        out: &mut MixedStack<'_>,
    ) {
        let (mut inlined, mut function) = (std::mem::take(&mut self.inlined), key);
        if kind == Kind::Optimized {
            let code = self.code(key, sample);
            inlined.extend(code.iter().flat_map(|code| code.at(inside)));
            function = code.map_or(0, |code| code.function);
        }
        let frames = inlined.drain(..).map(|key| (Kind::Function, key, key));
        for (kind, key, function) in frames.chain([(kind, key, function)]) {
            let known = self.numbers.get(&(kind, key)).copied().or_else(|| {
                let number = self.name((kind, function, inside), layout, sample, out)?;
                if self.numbers.len() >= MAX_NUMBERS {
                    self.numbers.clear();
                }
                Some(*self.numbers.entry((kind, key)).or_insert(number))
            });
            let number = known.unwrap_or_else(|| match kind {
                Kind::Pattern => out.number(LANGUAGE, "(regexp)", "", 0),
                _ => out.unnamed(LANGUAGE),
            });
            out.language(number);
        }
        self.inlined = inlined;
    }

    fn code(&mut self, key: u64, sample: &Sample<'_>) -> Option<&Inlines> {
        if !self.codes.contains_key(&key) {
            let code = Inlines::parse(key, |key| sample.descriptions.get(key))?;
            if self.runs >= MAX_RUNS {
                (self.codes, self.runs) = Default::default();
            }
            self.runs += HEAD_ENTRIES + code.len();
            self.codes.insert(key, code);
        }
        self.codes.get(&key)
    }

    fn name(
        &mut self,
        (kind, key, inside): (Kind, u64, u64),
        layout: &Layout,
        sample: &mut Sample<'_>,
        out: &mut MixedStack<'_>,
    ) -> Option<FrameNumber> {
        let description = sample.descriptions.get(key)?;
        if kind == Kind::Pattern {
            return Some(out.number(LANGUAGE, &format!("(regexp /{}/)", text(description)), "", 0));
        }
        let function = Function::parse(description)?;
        let line = self.line(&function, layout, sample);
        let at = line.map(|line| format!(":{line}")).unwrap_or_default();
        let Function { mut name, file, .. } = function;
        // Whoever has asked for a perf map gets its names, which tell the compiler. But it may be out of date.
        let mapped = (kind != Kind::Function).then(|| {
            let location = sample.symbolizer.locate(sample.event.pid, inside);
            sample.symbolizer.resolve(location).function().name().map(String::from)
        });
        if let Some(mapped) =
            mapped.flatten().filter(|it| it.contains(&format!("{name} {file}{at}")))
        {
            name = mapped;
        } else if name.is_empty() {
            // Most views show only names, where all of these would be one.
            name = match Path::new(&file).file_name() {
                Some(script) => format!("(anonymous {}{at})", script.display()),
                None => "(anonymous)".into(),
            };
        }
        Some(out.number(LANGUAGE, &name, &file, line.unwrap_or(0)))
    }

    fn line(&mut self, function: &Function, layout: &Layout, sample: &Sample<'_>) -> Option<u32> {
        if !self.line_ends.contains_key(&function.script_key) {
            let ends = function.line_ends(layout, sample.process.memory)?;
            if self.lines >= MAX_LINES {
                (self.line_ends, self.lines) = Default::default();
            }
            self.lines += HEAD_ENTRIES + ends.len();
            self.line_ends.insert(function.script_key, ends);
        }
        function.line(self.line_ends.get(&function.script_key)?)
    }
}
