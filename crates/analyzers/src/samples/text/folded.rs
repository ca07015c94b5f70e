//! Folded stacks: `root;caller;leaf weight` on each line.

use perfscope_core::{Error, Notice, Result};

use super::dialect::{is_comment, split_weight};
use super::pile::{Pile, UNNAMED, check_depth};
use super::{Reader, StackText, frames};
use crate::report::FrameId;
use crate::samples::set::Origin;
use crate::samples::{Filter, Weight};

#[derive(Default)]
pub(super) struct Folded {
    pile: Option<Pile>,
    stack: Vec<FrameId>,
    read: u64,
    rounded: u64,
    lines: u64,
    /// The lines that have another number before their weight.
    with_two_weights: u64,
}

impl Folded {
    pub(super) fn new(filter: &Filter) -> Result<Self> {
        filter.check_fields(false, false, false)?;
        if !filter.comms.is_empty() || !filter.modules.is_empty() {
            return Err(Error::input("folded stacks name neither tasks nor binaries"));
        }
        Ok(Self::default())
    }
}

impl Reader for Folded {
    const ADVICE: &str = "";

    fn line(&mut self, line: &[u8]) -> Result<bool> {
        if is_comment(line) || line.trim_ascii().is_empty() {
            return Ok(true);
        }
        let Some((names, weight, is_rounded)) = split_weight(line) else { return Ok(false) };
        check_depth(1 + memchr::memchr_iter(b';', names).count())?;
        let pile = self.pile.get_or_insert_with(|| Pile::new(UNNAMED));
        self.stack.clear();
        for name in names.rsplit(|&byte| byte == b';') {
            pile.push_frames(&mut self.stack, name, false, || vec![frames::folded(name)]);
        }
        pile.add(&self.stack, None, Origin::UNKNOWN, Weight::new(weight, weight));
        self.read = self.read.saturating_add(weight);
        self.rounded += u64::from(is_rounded);
        self.lines += 1;
        self.with_two_weights += u64::from(split_weight(names).is_some());
        Ok(true)
    }

    fn finish(self) -> StackText {
        let mut notices = Vec::new();
        if self.rounded > 0 {
            let text = format!("{} weights had a fraction, and were rounded", self.rounded);
            notices.push(Notice::new("weights_rounded", text));
        }
        if self.lines > 1 && self.lines == self.with_two_weights {
            let text = "every line ends in two numbers, as in a difference; only the last is read as a weight";
            notices.push(Notice::new("input_ambiguous", text));
        }
        let samples = self.pile.into_iter().map(|pile| pile.samples).collect();
        StackText { samples, read: self.read, notices, damage: None }
    }
}
