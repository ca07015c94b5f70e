//! One typed value.

use std::borrow::Cow;

/// Bytes from a traced program: hostile, and not always UTF-8. Each format escapes them.
pub type Text<'a> = Cow<'a, [u8]>;

/// A value in a table or in an event's fields.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Cell<'a> {
    /// Not known or not measured. It is never shown as 0.
    #[default]
    Null,
    /// True or false.
    Bool(bool),
    /// A signed number. In a column whose name ends in `_ns`, a signed duration.
    Int(i64),
    /// An unsigned number.
    UInt(u64),
    /// A real number. One that is not finite is null in JSON.
    Float(f64),
    /// A duration: whole nanoseconds in JSON and CSV, and in text the unit that suits it, as `20.1ms`.
    Nanos(u64),
    /// A point on the events' clock: whole nanoseconds in JSON and CSV, seconds in text.
    Time(u64),
    /// A fraction of 1: a percentage in text.
    Share(f64),
    /// Hexadecimal everywhere, and a string in JSON, whose readers often round past 2^53.
    Address(u64),
    /// Text.
    Text(Text<'a>),
    /// Function names, leaf first. Text prints them as indented lines under the row.
    Stack(Vec<Text<'a>>),
    /// Values in order.
    List(Vec<Cell<'a>>),
    /// Named values in order.
    Object(Vec<(Cow<'a, str>, Cell<'a>)>),
}

/// Makes the cells of a row from anything that converts to a [`Cell`](crate::model::Cell).
///
/// ```
/// use perfscope_report::{model::Cell, row};
/// assert_eq!(row!["read", 3u64, Cell::Nanos(1500), None::<u64>][3], Cell::Null);
/// ```
#[macro_export]
macro_rules! row {
    ($($value:expr),* $(,)?) => {
        ::std::vec![$($crate::model::Cell::from($value)),*]
    };
}

impl<'a> Cell<'a> {
    /// A stack from function names, leaf first.
    pub fn stack(names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        Cell::Stack(names.into_iter().map(|name| Cow::Owned(name.as_ref().to_vec())).collect())
    }

    /// `part` as a share of `whole`, or null when `whole` is 0.
    pub fn share(part: u64, whole: u64) -> Self {
        if whole == 0 { Cell::Null } else { Cell::Share(part as f64 / whole as f64) }
    }

    /// Copies whatever is borrowed.
    pub fn into_owned(self) -> Cell<'static> {
        let own = |text: Text<'a>| Cow::Owned(text.into_owned());
        match self {
            Cell::Null => Cell::Null,
            Cell::Bool(value) => Cell::Bool(value),
            Cell::Int(value) => Cell::Int(value),
            Cell::UInt(value) => Cell::UInt(value),
            Cell::Float(value) => Cell::Float(value),
            Cell::Nanos(value) => Cell::Nanos(value),
            Cell::Time(value) => Cell::Time(value),
            Cell::Share(value) => Cell::Share(value),
            Cell::Address(value) => Cell::Address(value),
            Cell::Text(text) => Cell::Text(own(text)),
            Cell::Stack(names) => Cell::Stack(names.into_iter().map(own).collect()),
            Cell::List(cells) => Cell::List(cells.into_iter().map(Cell::into_owned).collect()),
            Cell::Object(pairs) => Cell::Object(
                pairs
                    .into_iter()
                    .map(|(name, cell)| (Cow::Owned(name.into_owned()), cell.into_owned()))
                    .collect(),
            ),
        }
    }

    /// The value, if it is a whole number that is not negative.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Cell::UInt(value) | Cell::Nanos(value) | Cell::Time(value) | Cell::Address(value) => {
                Some(value)
            }
            Cell::Int(value) => u64::try_from(value).ok(),
            _ => None,
        }
    }

    /// The value, if it is a number of any kind.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Cell::Float(value) | Cell::Share(value) => Some(value),
            Cell::Int(value) => Some(value as f64),
            _ => self.as_u64().map(|value| value as f64),
        }
    }

    /// The value, if it is text.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Cell::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The value, if it is text in UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        std::str::from_utf8(self.as_bytes()?).ok()
    }
}

macro_rules! cell_from {
    ($($source:ty),* => |$value:ident| $cell:expr) => {$(
        impl<'a> From<$source> for Cell<'a> {
            #[inline]
            fn from($value: $source) -> Self {
                $cell
            }
        }
    )*};
}
cell_from!(bool => |value| Cell::Bool(value));
cell_from!(u8, u16, u32 => |value| Cell::UInt(value.into()));
cell_from!(u64 => |value| Cell::UInt(value));
cell_from!(usize => |value| Cell::UInt(value as u64));
cell_from!(i8, i16, i32 => |value| Cell::Int(value.into()));
cell_from!(i64 => |value| Cell::Int(value));
cell_from!(f64 => |value| Cell::Float(value));
cell_from!(&'a str, &'a String => |value| Cell::Text(Cow::Borrowed(value.as_bytes())));
cell_from!(&'a [u8], &'a Vec<u8> => |value| Cell::Text(Cow::Borrowed(value)));
cell_from!(String => |value| Cell::Text(Cow::Owned(value.into_bytes())));
cell_from!(Vec<u8> => |value| Cell::Text(Cow::Owned(value)));
cell_from!(Text<'a> => |value| Cell::Text(value));
cell_from!(Vec<Cell<'a>> => |value| Cell::List(value));
cell_from!(Cow<'a, str> => |value| match value {
    Cow::Borrowed(text) => text.into(),
    Cow::Owned(text) => text.into(),
});
cell_from!(std::time::Duration => |value| {
    Cell::Nanos(u64::try_from(value.as_nanos()).unwrap_or(u64::MAX))
});
// A sum past 64 bits is rounded, which is less wrong than a wrapped or clamped one.
cell_from!(u128 => |value| u64::try_from(value).map_or(Cell::Float(value as f64), Cell::UInt));
cell_from!(i128 => |value| i64::try_from(value).map_or_else(
    |_| u64::try_from(value).map_or(Cell::Float(value as f64), Cell::UInt),
    Cell::Int,
));

impl<'a, T: Into<Cell<'a>>> From<Option<T>> for Cell<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Cell::Null, Into::into)
    }
}
