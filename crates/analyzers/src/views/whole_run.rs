//! The stacks of all intervals so far, in bounded memory.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::report::{Frame, FrameId, FrameKind, Profile, Unit};

const MAX_STACKS: usize = if cfg!(test) { 2 } else { 1 << 17 };
const MAX_FRAMES: usize = if cfg!(test) { 8 } else { 1 << 18 };
const CUT: &str = "[cut]";

#[derive(Debug)]
pub(super) struct WholeRun {
    /// Its stacks have no tasks, and its samples no times.
    pub(super) profile: Profile,
    frames: FxHashSet<Frame>,
    stacks: FxHashSet<Arc<[FrameId]>>,
    /// The samples whose stacks came cut.
    pub(super) cut: u64,
    /// Those that kept only their own function, for lack of room.
    pub(super) shortened: u64,
}

impl WholeRun {
    pub(super) fn new(event: &str) -> Self {
        let (frames, stacks) = Default::default();
        Self { profile: Profile::new(event, Unit::Samples), frames, stacks, cut: 0, shortened: 0 }
    }

    fn frame(&mut self, frame: &Frame) -> FrameId {
        if !self.frames.contains(frame) {
            if self.frames.len() >= MAX_FRAMES {
                return self.profile.frame(Frame::new("[other]"));
            }
            self.frames.insert(frame.clone());
        }
        self.profile.frame(frame.clone())
    }

    pub(super) fn add(&mut self, interval: &Profile) {
        let code = |frame: &Frame| (frame.kind != FrameKind::Task).then(|| self.frame(frame));
        let ids: Vec<_> = interval.frames().map(code).collect();
        let (cut, mut frames) = (self.profile.frame(Frame::new(CUT)), Vec::new());
        for stack in interval.stacks() {
            frames.clear();
            frames.extend(stack.frames.iter().filter_map(|frame| ids[frame.index()]));
            self.cut += if frames.last() == Some(&cut) { stack.weight } else { 0 };
            let has_room = self.stacks.len() < MAX_STACKS || self.stacks.contains(&frames[..]);
            if !has_room && frames.len() > 1 {
                let is_real =
                    |&frame: &FrameId| self.profile.resolve(frame).kind != FrameKind::Inlined;
                frames.truncate(frames.iter().position(is_real).unwrap_or(0) + 1);
                frames.push(cut);
                self.shortened += stack.weight;
            }
            let id = self.profile.stack(&frames);
            self.profile.add(id, stack.weight);
            self.stacks.insert(Arc::clone(&self.profile.stacks()[id.index()].frames));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_its_caps_no_sample_is_lost_and_known_stacks_stay_whole() {
        let mut whole = WholeRun::new("cycles");
        for leaf in (0..20).chain([0]) {
            let mut interval = Profile::new("cycles", Unit::Samples);
            interval.add_frames(
                [Frame::new(format!("f{leaf}")), Frame::new("main"), Frame::task("app")],
                1,
            );
            whole.add(&interval);
        }
        assert_eq!((whole.profile.total(), whole.shortened, whole.cut), (21, 18, 0));
        let weights: Vec<_> = whole.profile.stacks().iter().map(|stack| stack.weight).collect();
        assert_eq!(weights, [2, 1, 1, 1, 1, 1, 1, 13]);
    }
}
