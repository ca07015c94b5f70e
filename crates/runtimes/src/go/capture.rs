//! The words that `walk.h` puts.

/// A thread at the moment of a sample.
pub(super) struct Capture<'a> {
    pub(super) running: Stack<'a>,
    /// The goroutine that it has left for the system stack, and where that will go on.
    pub(super) left: Option<(u64, Stack<'a>)>,
}

pub(super) struct Stack<'a> {
    pub(super) stack_pointer: u64,
    pub(super) frame_pointer: u64,
    top: [u64; 2],
    /// The address of each frame record, innermost first, and the return address in it.
    records: &'a [[u64; 2]],
}

impl<'a> Capture<'a> {
    pub(super) fn parse(words: &'a [u64]) -> Option<Self> {
        let (&[resumption, _], rest) = words.as_chunks::<2>().0.split_first()?;
        let (running, rest) = Stack::parse(rest)?;
        Some(Self { running, left: Stack::parse(rest).map(|(stack, _)| (resumption, stack)) })
    }
}

impl<'a> Stack<'a> {
    fn parse(pairs: &'a [[u64; 2]]) -> Option<(Self, &'a [[u64; 2]])> {
        let (&[[stack_pointer, frame_pointer], top], rest) = pairs.split_first_chunk::<2>()?;
        let count = rest.iter().position(|[record, _]| *record == 0).unwrap_or(rest.len());
        let stack = Self { stack_pointer, frame_pointer, top, records: &rest[..count] };
        Some((stack, rest.get(count + 1..).unwrap_or_default()))
    }

    /// One of the two words on top.
    pub(super) fn word(&self, address: u64) -> Option<u64> {
        self.top.get(usize::try_from(address.checked_sub(self.stack_pointer)? / 8).ok()?).copied()
    }

    /// The return addresses from the frame record at `frame_pointer` on.
    pub(super) fn returns(&self, frame_pointer: u64) -> impl Iterator<Item = u64> + use<'a> {
        let records = self.records.iter().skip_while(move |[record, _]| *record != frame_pointer);
        records.map(|[_, address]| *address)
    }
}
