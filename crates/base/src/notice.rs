//! What the user should be told beside the results.

use std::borrow::{Borrow, Cow};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;

/// The code of a notice that was given as bare text.
const UNCODED: &str = "other";

/// Something that the user should be told and that is not a result, such as a fallback that was taken.
///
/// Its [code](Self::code) stays the same in every release, and its words may change. It prints,
/// dereferences and compares as its text.
#[derive(Clone, Debug)]
pub struct Notice {
    code: Cow<'static, str>,
    text: String,
    bearing: Bearing,
}

/// What a notice means for the results. The numbers are stored in recordings.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Bearing {
    Progress = 0,
    Remark = 1,
    Loss = 2,
}

impl Notice {
    /// A remark that bears on how the results are to be read. Write the code in `snake_case`.
    pub fn new(code: &'static str, text: impl Into<String>) -> Self {
        Self { code: code.into(), text: text.into(), bearing: Bearing::Remark }
    }

    /// Says that the results lack something that happened.
    pub fn loss(code: &'static str, text: impl Into<String>) -> Self {
        Self { bearing: Bearing::Loss, ..Self::new(code, text) }
    }

    /// Says how the run is going, such as that a file was written. It has no bearing on the results,
    /// and so is not kept with them.
    pub fn progress(code: &'static str, text: impl Into<String>) -> Self {
        Self { bearing: Bearing::Progress, ..Self::new(code, text) }
    }

    /// What kind of notice it is, for programs.
    pub fn code(&self) -> &str {
        &self.code
    }

    /// What it says, for people.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Whether it was made by [`loss`](Self::loss).
    pub fn is_loss(&self) -> bool {
        self.bearing == Bearing::Loss
    }

    /// Whether it was made by [`progress`](Self::progress).
    pub fn is_progress(&self) -> bool {
        self.bearing == Bearing::Progress
    }

    /// The same notice in other words.
    #[must_use]
    pub fn with_text(&self, text: impl Into<String>) -> Self {
        Self { code: self.code.clone(), text: text.into(), bearing: self.bearing }
    }

    /// The same notice, after the name of the file, event or host that it concerns.
    #[must_use]
    pub fn about(&self, subject: impl fmt::Display) -> Self {
        self.with_text(format!("{subject}: {}", self.text))
    }

    /// The form that recordings and links hold: a byte for its bearing, the code, a zero byte and the text.
    /// A text longer than `max_text` bytes is cut.
    pub fn to_bytes(&self, max_text: usize) -> Vec<u8> {
        let text = &self.text[..self.text.floor_char_boundary(max_text)];
        [&[self.bearing as u8], self.code.as_bytes(), &[0], text.as_bytes()].concat()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote. The bytes are not trusted to be fit for a terminal.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (bearing, rest) = bytes.split_first()?;
        let rest = String::from_utf8_lossy(rest);
        let (code, text) = rest.split_once('\0')?;
        let bearing = match bearing {
            0 => Bearing::Progress,
            2 => Bearing::Loss,
            _ => Bearing::Remark,
        };
        let [code, text] = [code, text].map(|part| part.replace(char::is_control, " "));
        Some(Self { code: code.into(), text, bearing })
    }
}

impl Deref for Notice {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl AsRef<str> for Notice {
    fn as_ref(&self) -> &str {
        self
    }
}

impl Borrow<str> for Notice {
    fn borrow(&self) -> &str {
        self
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self)
    }
}

impl<T: AsRef<str> + ?Sized> PartialEq<T> for Notice {
    fn eq(&self, other: &T) -> bool {
        self.text == other.as_ref()
    }
}

impl Eq for Notice {}

impl Hash for Notice {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

impl From<Notice> for String {
    fn from(notice: Notice) -> Self {
        notice.text
    }
}

impl From<&Notice> for String {
    fn from(notice: &Notice) -> Self {
        notice.text.clone()
    }
}

impl From<&Notice> for Notice {
    fn from(notice: &Notice) -> Self {
        notice.clone()
    }
}

macro_rules! from_text {
    ($($text:ty),*) => {$(
        /// A remark with the code `other`.
        impl From<$text> for Notice {
            fn from(text: $text) -> Self {
                Self::new(UNCODED, text)
            }
        }
    )*};
}
from_text!(&str, String, &String, Cow<'_, str>);

#[cfg(test)]
mod tests {
    use super::Notice;

    #[test]
    fn a_stored_notice_keeps_its_code_and_bearing() {
        let stored = Notice::loss("events_lost", "lost 3 é").to_bytes(8);
        assert_eq!(stored, b"\x02events_lost\0lost 3 ");
        let read = Notice::from_bytes(&stored).unwrap().about("db1");
        assert_eq!((read.code(), &*read, read.is_loss()), ("events_lost", "db1: lost 3 ", true));
    }

    #[test]
    fn foreign_bytes_cannot_steer_a_terminal() {
        assert_eq!(Notice::from_bytes(b"\x09a\0b\x1b[2J\xff").unwrap(), "b [2J\u{fffd}");
        assert_eq!(Notice::from_bytes(b"\x01no end"), None);
    }
}
