//! The frames of languages' runtimes, as the stream has named them.

use perfscope_core::{Language, LanguageFrame, SideBand};
use rustc_hash::FxHashMap;

use crate::report::{Frame, FrameKind};

/// A live source names fewer.
const MAX_BYTES: usize = 256 << 20;

#[derive(Default)]
pub(super) struct LanguageFrames {
    /// Each with its place as text: `FILE:LINE`.
    by_number: FxHashMap<u32, (Frame, Box<[u8]>)>,
    bytes: usize,
}

impl LanguageFrames {
    pub(super) fn observe(&mut self, record: &SideBand<'_>) {
        let SideBand::LanguageFrame(LanguageFrame { number, language, name, file, line, .. }) =
            *record
        else {
            return;
        };
        let kind = match language {
            Language::Python => FrameKind::Python,
            Language::Java => FrameKind::Java,
            Language::JavaScript => FrameKind::JavaScript,
            Language::Go => FrameKind::Go,
            Language::Native => FrameKind::User,
            Language::Kernel => FrameKind::Kernel,
            _ => FrameKind::Jit,
        };
        if self.bytes < MAX_BYTES {
            self.bytes += size_of::<Frame>() + name.len() + 3 * file.len();
            // Its file stands for its module, which tells functions of one name apart.
            let frame = Frame::new(name).kind(kind).module(file).source(file, line);
            let line = if line == 0 { String::new() } else { format!(":{line}") };
            self.by_number.insert(number, (frame, [file, line.as_bytes()].concat().into()));
        }
    }

    pub(super) fn get(&self, number: u32) -> Option<(&Frame, &[u8])> {
        self.by_number.get(&number).map(|(frame, place)| (frame, &**place))
    }
}
