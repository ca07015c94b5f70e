//! Numbers for language frames, and the stack that a runtime writes.

use perfscope_core::{Language, LanguageFrame, MixedFrame, Notice, SideBand, Sink, Words};
use rustc_hash::FxHashMap;

/// A recording's note holds no more.
const MAX_DEPTH: usize = 8000;
/// The room for distinct frames: their texts, and what a table entry takes.
const MAX_BYTES: usize = 48 << 20;
const ENTRY_BYTES: usize = 64;

/// A frame's number. It holds for the whole run, in every process.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct FrameNumber(u32);

#[derive(Default)]
pub(crate) struct Frames {
    numbers: FxHashMap<Box<[u8]>, u32>,
    bytes: usize,
    key: Vec<u8>,
    stack: Vec<[u8; 8]>,
}

impl Frames {
    /// Begins the stack of a sample of this time. New frames are told to `sink`.
    pub(crate) fn begin<'a>(&'a mut self, time_ns: u64, sink: &'a mut dyn Sink) -> MixedStack<'a> {
        self.stack.clear();
        MixedStack { frames: self, time_ns, sink }
    }

    /// Keeps the stack up to the first frame that is not folded, if that is a language's, and otherwise none of it.
    pub(crate) fn keep_leaf(&mut self) {
        let mut frames = self
            .stack
            .iter()
            .map(|&word| MixedFrame::from_word(u64::from_ne_bytes(word)))
            .enumerate();
        let kept =
            match frames.find(|(_, it)| !matches!(it, MixedFrame::Native { folded: true, .. })) {
                Some((depth, MixedFrame::Language(_))) => depth + 1,
                _ => 0,
            };
        self.stack.truncate(kept);
    }

    pub(crate) fn stack(&self) -> Words<'_> {
        Words::new(self.stack.as_flattened())
    }
}

/// The user part of one sample's stack, written leaf first.
pub(crate) struct MixedStack<'a> {
    frames: &'a mut Frames,
    time_ns: u64,
    sink: &'a mut dyn Sink,
}

impl MixedStack<'_> {
    /// The number of a line of a function; 0 is no line. Keep it: this hashes the texts.
    pub(crate) fn number(
        &mut self,
        language: Language,
        name: &str,
        file: &str,
        line: u32,
    ) -> FrameNumber {
        let [name, file] =
            [name, file].map(|text| &text[..text.floor_char_boundary(LanguageFrame::MAX_TEXT)]);
        let Frames { numbers, bytes, key, .. } = &mut *self.frames;
        key.clear();
        key.extend([language as u32, line, name.len() as u32].iter().flat_map(|n| n.to_le_bytes()));
        key.extend(name.bytes().chain(file.bytes()));
        if let Some(&number) = numbers.get(&**key) {
            return FrameNumber(number);
        }
        if *bytes > MAX_BYTES && (name, file, line) != (language.unnamed(), "", 0) {
            return self.unnamed(language);
        }
        let number = numbers.len() as u32;
        numbers.insert(key[..].into(), number);
        let (before, after) = (*bytes, *bytes + key.len() + ENTRY_BYTES);
        *bytes = after;
        if before <= MAX_BYTES && after > MAX_BYTES {
            let text = "there are too many distinct language frames; new ones will have no names";
            self.sink.notice(&Notice::loss("language_frames_lost", text));
        }
        let frame = LanguageFrame::new(number, language, name.as_bytes(), file.as_bytes(), line);
        self.sink.side_band(self.time_ns, &SideBand::LanguageFrame(frame));
        FrameNumber(number)
    }

    /// The number of a frame that is surely there, but whose name is not sure.
    pub(crate) fn unnamed(&mut self, language: Language) -> FrameNumber {
        self.number(language, language.unnamed(), "", 0)
    }

    pub(crate) fn language(&mut self, number: FrameNumber) {
        self.push(MixedFrame::Language(number.0));
    }

    /// The program counter if it is the first frame, and otherwise a return address. A frame of the runtime's own
    /// machinery is `folded`: it is shown only when that is asked for.
    pub(crate) fn native(&mut self, address: u64, folded: bool) {
        self.push(MixedFrame::Native { address, folded });
    }

    /// Stands for native functions that could not be unwound, by an address where no code is.
    pub(crate) fn gap(&mut self) {
        self.native(1, false);
    }

    /// Says that the outer frames are missing.
    pub(crate) fn cut(&mut self) {
        self.push(MixedFrame::Cut);
    }

    fn push(&mut self, frame: MixedFrame) {
        let stack = &mut self.frames.stack;
        match stack.len() {
            ..MAX_DEPTH => stack.push(frame.to_word().to_ne_bytes()),
            MAX_DEPTH => stack.push(MixedFrame::Cut.to_word().to_ne_bytes()),
            _ => {}
        }
    }
}
