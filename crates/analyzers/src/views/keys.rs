//! Keys, from the bytes that a terminal sends.

const ESCAPE: u8 = 0x1b;

/// A key that the views know.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Key {
    /// A letter, digit or sign.
    Char(char),
    /// Enter.
    Enter,
    /// Tab.
    Tab,
    /// Backspace.
    Backspace,
    /// Esc.
    Escape,
    /// The arrow up.
    Up,
    /// The arrow down.
    Down,
    /// The left arrow.
    Left,
    /// The right arrow.
    Right,
    /// Page Up.
    PageUp,
    /// Page Down.
    PageDown,
    /// Home.
    Home,
    /// End.
    End,
    /// Ctrl-C, or anything else that ends the view at once.
    Interrupt,
}

impl Key {
    /// The keys in what a terminal has sent. Those that no view knows are left out.
    ///
    /// ```
    /// use perfscope_analyzers::views::Key;
    /// assert_eq!(Key::decode(b"j\x1b[A\x1b[15~\r"), [Key::Char('j'), Key::Up, Key::Enter]);
    /// ```
    pub fn decode(mut bytes: &[u8]) -> Vec<Self> {
        let mut keys = Vec::new();
        while !bytes.is_empty() {
            let (key, length) = Self::first(bytes);
            keys.extend(key);
            bytes = &bytes[length..];
        }
        keys
    }

    /// The first key, and how many bytes it takes: at least one.
    fn first(bytes: &[u8]) -> (Option<Self>, usize) {
        let key = match bytes {
            // Linux's console sends F1 to F5 so.
            [ESCAPE, b'[', b'[', _, ..] => return (None, 4),
            [ESCAPE, b'[' | b'O', rest @ ..] => {
                let Some(last) = rest.iter().position(|byte| !(0x20..0x40).contains(byte)) else {
                    return (None, bytes.len());
                };
                return (Self::of_sequence(&rest[..last], rest[last]), last + 3);
            }
            [ESCAPE, ..] => Self::Escape,
            [b'\r' | b'\n', ..] => Self::Enter,
            [b'\t', ..] => Self::Tab,
            [0x08 | 0x7f, ..] => Self::Backspace,
            // Ctrl-C and Ctrl-\
            [0x03 | 0x1c, ..] => Self::Interrupt,
            _ => {
                let start = bytes[..bytes.len().min(4)].utf8_chunks().next();
                let letter = start.and_then(|start| start.valid().chars().next());
                let key = letter.filter(|letter| !letter.is_control()).map(Self::Char);
                return (key, letter.map_or(1, char::len_utf8));
            }
        };
        (Some(key), 1)
    }

    fn of_sequence(parameters: &[u8], last: u8) -> Option<Self> {
        Some(match (parameters, last) {
            (_, b'A') => Self::Up,
            (_, b'B') => Self::Down,
            (_, b'C') => Self::Right,
            (_, b'D') => Self::Left,
            (_, b'H') | (b"1" | b"7", b'~') => Self::Home,
            (_, b'F') | (b"4" | b"8", b'~') => Self::End,
            (b"5", b'~') => Self::PageUp,
            (b"6", b'~') => Self::PageDown,
            _ => return None,
        })
    }

    /// Where this key leads from line `at`, if it is one that moves.
    pub(super) fn moves(self, at: usize, page: usize, last: usize) -> Option<usize> {
        let to = match self {
            Self::Up | Self::Char('k') => at.saturating_sub(1),
            Self::Down | Self::Char('j') => at + 1,
            Self::PageUp => at.saturating_sub(page),
            Self::PageDown => at + page,
            Self::Home => 0,
            Self::End => last,
            _ => return None,
        };
        Some(to.min(last))
    }
}
