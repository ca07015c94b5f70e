//! The words that `walk.h` puts.

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Step {
    /// Comes first: the lowest address of the innermost frame of generated code, or 0 if that was not found.
    Start { stack_pointer: u64, is_guess: bool },
    /// An interpreted frame: the key of its method's description, and its position in the bytecode.
    Method([u64; 2]),
    /// A compiled frame, by the key of its description, which is a list of such pairs.
    Site(u64),
    /// Other generated code, with the address of its blob's name.
    Stub { name: u64, address: u64 },
    /// The stub through which C called Java. `end` is where Java's frames go on, or 0.
    Entry { frame_pointer: u64, end: u64 },
    /// After an entry, each return address that frame pointers lead to.
    Native(u64),
}

pub(super) fn steps(words: &[u64]) -> impl Iterator<Item = Step> + Clone {
    words.as_chunks::<2>().0.iter().map_while(|&[first, second]| {
        let rest = second & ((1 << 56) - 1);
        Some(match second >> 56 {
            1 => Step::Start { stack_pointer: first, is_guess: rest != 0 },
            2 => Step::Method([first, rest]),
            3 => Step::Site(first),
            4 => Step::Stub { name: first, address: rest },
            5 => Step::Entry { frame_pointer: first, end: rest },
            6 => Step::Native(first),
            _ => return None,
        })
    })
}
