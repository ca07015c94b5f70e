//! The words that `walk.h` puts.

use std::ops::Range;

/// A thread at the moment of a sample.
pub(super) struct Capture<'a> {
    /// The builtins that its isolate runs, which may be a copy of those in V8's file.
    pub(super) builtins: Range<u64>,
    /// The innermost of V8's frames, if that has called C or C++.
    pub(super) exit_frame: Option<u64>,
    pub(super) frame_pointer: u64,
    pub(super) stack_pointer: u64,
    /// The word there.
    pub(super) top: u64,
    pairs: &'a [[u64; 2]],
}

/// What one of V8's frames runs.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum Kind {
    /// A builtin, or WebAssembly.
    Stub,
    /// A function, in no code that was made for it: so most often in the interpreter.
    Function,
    Baseline,
    Optimized,
    /// A regular expression.
    Pattern,
}

pub(super) enum Step<'a> {
    /// The address is 0 where it is not known.
    Frame {
        kind: Kind,
        address: u64,
        key: u64,
    },
    Natives(Natives<'a>),
}

/// C++ that has called V8's code.
pub(super) struct Natives<'a> {
    /// The registers once that has returned.
    pub(super) address: u64,
    pub(super) stack_pointer: u64,
    pub(super) frame_pointer: u64,
    /// The frame of V8's that called the C++, unless it goes back to the start of the thread.
    pub(super) exit_frame: Option<u64>,
    records: &'a [[u64; 2]],
}

const RETURN: u64 = 5;
const RECORD: u64 = 7;

/// A first word's top byte, and the rest.
fn split(word: u64) -> (u64, u64) {
    (word >> 56, word << 8 >> 8)
}

impl<'a> Capture<'a> {
    pub(super) fn parse(words: &'a [u64]) -> Option<Self> {
        let (&[[start, size], [exit, frame_pointer], [stack_pointer, top]], pairs) =
            words.as_chunks::<2>().0.split_first_chunk::<3>()?;
        let (builtins, exit_frame) = (start..start.checked_add(size)?, (exit != 0).then_some(exit));
        Some(Self { builtins, exit_frame, frame_pointer, stack_pointer, top, pairs })
    }

    /// Innermost first.
    pub(super) fn steps(&self) -> impl Iterator<Item = Step<'a>> + use<'a> {
        const KINDS: [Kind; 5] =
            [Kind::Stub, Kind::Function, Kind::Baseline, Kind::Optimized, Kind::Pattern];
        let mut pairs = self.pairs;
        std::iter::from_fn(move || {
            let &[first, second] = pairs.split_off_first()?;
            let (tag, address) = split(first);
            if tag != RETURN {
                return Some(Step::Frame { kind: *KINDS.get(tag as usize)?, address, key: second });
            }
            let &[link, frame_pointer] = pairs.split_off_first()?;
            let count = pairs.iter().take_while(|[word, _]| split(*word).0 == RECORD).count();
            Some(Step::Natives(Natives {
                address,
                stack_pointer: second.checked_add(16)?,
                frame_pointer,
                exit_frame: Some(split(link).1).filter(|&frame| frame != 0),
                records: pairs.split_off(..count)?,
            }))
        })
    }
}

impl<'a> Natives<'a> {
    /// The return addresses that frame pointers lead to, from a place on the stack up.
    pub(super) fn returns(&self, floor: u64) -> impl Iterator<Item = u64> + use<'a> {
        let records = self.records.iter().filter(move |[_, record]| *record >= floor);
        records.map(|[word, _]| split(*word).1)
    }
}
