//! The stacks of pushed events, named here because the puller has none of this machine's files.

use perfscope_core::forward::Pusher;
use perfscope_core::{Event, Language, LanguageFrame};
use rustc_hash::FxHashMap;

use super::{Context, StackEntry};
use crate::report::{Frame, FrameKind};

const MAX_CACHED: usize = 1 << 16;

#[derive(Default)]
pub(super) struct PushedStacks {
    /// The functions at each place, and the number of the first.
    named: FxHashMap<StackEntry, (u32, Vec<Frame>)>,
    next_number: u32,
}

impl PushedStacks {
    /// Names the stack of `event` for `pusher`, which is given the event next.
    pub(super) fn push(&mut self, event: &Event<'_>, pusher: &mut Pusher, cx: &mut Context<'_>) {
        let was_lent = cx.stacks.is_lent;
        let entries = cx.stack(event).map(|stack| cx.stack_entries(stack));
        cx.stacks.is_lent = was_lent;
        let Some(entries) = entries else { return };
        if self.named.len() > MAX_CACHED {
            self.named.clear();
        }
        for entry in entries.iter().map(|entry| entry.for_naming()) {
            self.named.entry(entry).or_insert_with(|| {
                let (first, frames) = (self.next_number, cx.frames_at(entry));
                self.next_number = first.wrapping_add(frames.len() as u32);
                (first, frames)
            });
        }
        let places = entries.iter().filter_map(|entry| self.named.get(&entry.for_naming()));
        let frames = places.flat_map(|(first, frames)| {
            (0..).zip(frames).map(move |(inline, frame)| sent(first.wrapping_add(inline), frame))
        });
        pusher.stack(event.time_ns, frames);
    }
}

fn sent(number: u32, frame: &Frame) -> LanguageFrame<'_> {
    let (language, file, line) = match frame.kind {
        FrameKind::Python => (Language::Python, &frame.file, frame.line),
        FrameKind::Java => (Language::Java, &frame.file, frame.line),
        FrameKind::JavaScript => (Language::JavaScript, &frame.file, frame.line),
        FrameKind::Go => (Language::Go, &frame.file, frame.line),
        FrameKind::Jit => (Language::Other, &frame.module, 0),
        FrameKind::Kernel => (Language::Kernel, &frame.module, 0),
        _ => (Language::Native, &frame.module, 0),
    };
    LanguageFrame::new(number, language, &frame.name, file, line)
}
