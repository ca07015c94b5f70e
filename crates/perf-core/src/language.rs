//! Stacks that mix native frames with those of a language's runtime.

/// A language whose runtime has frames of its own. The numbers are stored in recordings.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub enum Language {
    /// One that a later release of perfscope has recorded.
    Other = 0,
    Python = 1,
    Java = 2,
    JavaScript = 3,
    Go = 4,
    /// Machine code that another host has named. Its file is the binary.
    Native = 5,
    /// The same, in that host's kernel.
    Kernel = 6,
}

impl Language {
    pub(crate) fn from_number(number: u32) -> Self {
        let known =
            [Self::Python, Self::Java, Self::JavaScript, Self::Go, Self::Native, Self::Kernel];
        known.into_iter().find(|&language| language as u32 == number).unwrap_or(Self::Other)
    }

    /// What stands for a function whose name is not known.
    pub fn unnamed(self) -> &'static str {
        match self {
            Self::Other | Self::Native => "[unknown]",
            Self::Kernel => "[kernel]",
            Self::Python => "[python]",
            Self::Java => "[java]",
            Self::JavaScript => "[javascript]",
            Self::Go => "[go]",
        }
    }
}

/// What a [`MixedFrame::Language`] number means, from now on and in every process.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct LanguageFrame<'a> {
    /// The number.
    pub number: u32,
    /// The language.
    pub language: Language,
    /// The function.
    pub name: &'a [u8],
    /// Its source file, or nothing.
    pub file: &'a [u8],
    /// The line that was running, or 0.
    pub line: u32,
}

impl<'a> LanguageFrame<'a> {
    /// The longest name or file that a source gives.
    pub const MAX_TEXT: usize = 4096;

    /// A frame.
    pub fn new(number: u32, language: Language, name: &'a [u8], file: &'a [u8], line: u32) -> Self {
        Self { number, language, name, file, line }
    }
}

/// One word of an event's [`mixed_stack`](crate::Event::mixed_stack).
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum MixedFrame {
    /// Machine code.
    Native {
        /// The program counter in the first frame, and a return address in any other.
        address: u64,
        /// Whether it is the runtime's own machinery, such as an interpreter's loop.
        folded: bool,
    },
    /// The number of a [`LanguageFrame`].
    Language(u32),
    /// The outer frames are missing.
    Cut,
}

impl MixedFrame {
    /// No user address has these bits.
    const LANGUAGE: u64 = 1 << 63;
    const FOLDED: u64 = 1 << 62;

    /// Reads a word.
    #[inline]
    pub fn from_word(word: u64) -> Self {
        match word {
            u64::MAX => Self::Cut,
            Self::LANGUAGE.. => Self::Language(word as u32),
            _ => Self::Native { address: word & !Self::FOLDED, folded: word >= Self::FOLDED },
        }
    }

    /// The word, as recordings hold it.
    #[inline]
    pub fn to_word(self) -> u64 {
        match self {
            Self::Native { address, folded } => {
                address & (Self::FOLDED - 1) | if folded { Self::FOLDED } else { 0 }
            }
            Self::Language(number) => Self::LANGUAGE | u64::from(number),
            Self::Cut => u64::MAX,
        }
    }
}
