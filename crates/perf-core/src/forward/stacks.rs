//! A peer's stacks. Its addresses mean nothing here, so they come as named frames, and go on as mixed stacks.

use rustc_hash::FxHashMap;

use crate::{Language, LanguageFrame, MixedFrame, Notice, SideBand, Sink, Words};

/// The room for one peer's distinct frames: their texts, and what a table entry takes.
const MAX_BYTES: usize = 16 << 20;
const ENTRY_BYTES: usize = 64;
/// Each peer has this many numbers, far above those of this machine's own frames. The first is for no name.
const NUMBERS: u32 = 2 * (MAX_BYTES / ENTRY_BYTES) as u32;
const FIRST_NUMBER: u32 = 1 << 31;

#[derive(Debug, Default)]
pub(super) struct PeerStacks {
    /// Our numbers by the peer's, which hold for one batch.
    in_batch: FxHashMap<u32, u32>,
    by_content: FxHashMap<Box<[u8]>, u32>,
    bytes: usize,
    key: Vec<u8>,
    next: Vec<[u8; 8]>,
}

impl PeerStacks {
    pub(super) fn begin_batch(&mut self) {
        self.in_batch.clear();
        self.next.clear();
    }

    pub(super) fn define(&mut self, peer: usize, frame: LanguageFrame<'_>, sink: &mut dyn Sink) {
        let unnamed = FIRST_NUMBER | (peer as u32).wrapping_mul(NUMBERS);
        if self.bytes == 0 {
            let name = Language::Native.unnamed().as_bytes();
            let frame = LanguageFrame::new(unnamed, Language::Native, name, &[], 0);
            sink.side_band(0, &SideBand::LanguageFrame(frame));
        }
        let numbers = [frame.language as u32, frame.line, frame.name.len() as u32];
        self.key.clear();
        self.key.extend(numbers.into_iter().flat_map(u32::to_le_bytes));
        self.key.extend(frame.name.iter().chain(frame.file));
        let number = match self.by_content.get(&*self.key) {
            Some(&number) => number,
            None if self.bytes > MAX_BYTES => unnamed,
            None => {
                let number = unnamed + 1 + self.by_content.len() as u32;
                self.by_content.insert(self.key[..].into(), number);
                self.bytes += self.key.len() + ENTRY_BYTES;
                sink.side_band(0, &SideBand::LanguageFrame(LanguageFrame { number, ..frame }));
                if self.bytes > MAX_BYTES {
                    let text =
                        "a peer has sent too many distinct frames; new ones will have no names";
                    sink.notice(&Notice::loss("language_frames_lost", text));
                }
                number
            }
        };
        self.in_batch.insert(frame.number, number);
    }

    /// Takes the stack of the next event, as the peer's numbers. It is cut at one that was not defined.
    pub(super) fn set_next(&mut self, numbers: &[u8]) {
        self.next.clear();
        for &number in numbers.as_chunks::<4>().0 {
            let ours = self.in_batch.get(&u32::from_le_bytes(number)).copied();
            let frame = ours.map_or(MixedFrame::Cut, MixedFrame::Language);
            self.next.push(frame.to_word().to_ne_bytes());
        }
    }

    pub(super) fn next(&self) -> Words<'_> {
        Words::new(self.next.as_flattened())
    }
}
