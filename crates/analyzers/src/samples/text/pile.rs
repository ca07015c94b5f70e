//! The samples of each event while a text is read.

use perfscope_core::{Error, Result};
use rustc_hash::FxHashMap;

use crate::report::{Frame, FrameId, ProfileStackId};
use crate::samples::set::{Origin, Row};
use crate::samples::{Samples, Weigh, Weight};

/// The name of an event that the text does not name.
pub(super) const UNNAMED: &[u8] = b"stacks";
/// A thread's 8 MiB hold no more calls than this.
const MAX_FRAMES: usize = 1 << 19;

pub(super) fn check_depth(frames: usize) -> Result<()> {
    match frames > MAX_FRAMES {
        true => Err(Error::input(format!("a stack has more than {MAX_FRAMES} frames"))),
        false => Ok(()),
    }
}

type FramesByText = FxHashMap<Box<[u8]>, Box<[FrameId]>>;

pub(super) struct Pile {
    pub(super) samples: Samples,
    /// The frames that each distinct text stands for, in other tasks and in Java's.
    frames: [FramesByText; 2],
    rows: FxHashMap<(ProfileStackId, Option<FrameId>, Origin), u32>,
}

impl Pile {
    pub(super) fn new(event: &[u8]) -> Self {
        let samples = Samples::new(&String::from_utf8_lossy(event), Weigh::Period);
        Self { samples, frames: Default::default(), rows: FxHashMap::default() }
    }

    pub(super) fn push_frames(
        &mut self,
        stack: &mut Vec<FrameId>,
        text: &[u8],
        is_java: bool,
        parse: impl FnOnce() -> Vec<Frame>,
    ) {
        let known = &mut self.frames[usize::from(is_java)];
        if let Some(frames) = known.get(text) {
            return stack.extend_from_slice(frames);
        }
        let frames: Box<[_]> = parse().into_iter().map(|f| self.samples.names.frame(f)).collect();
        stack.extend_from_slice(&frames);
        known.insert(text.into(), frames);
    }

    pub(super) fn add(
        &mut self,
        stack: &[FrameId],
        task: Option<FrameId>,
        origin: Origin,
        weight: Weight,
    ) -> u32 {
        let (stack, rows) = (self.samples.names.stack(stack), &mut self.samples.rows);
        let row = *self.rows.entry((stack, task, origin)).or_insert_with(|| {
            rows.push(Row { stack, task, origin, weight: Weight::default() });
            rows.len() as u32 - 1
        });
        rows[row as usize].weight += weight;
        row
    }
}
