//! What a breakpoint watches, as the user writes it.

use std::str::FromStr;

use perfscope_core::{Error, Result};

/// What sets a breakpoint off.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Access {
    /// `r`.
    Read = 1,
    /// `w`.
    Write = 2,
    /// `rw`.
    ReadWrite = 3,
    /// `x`.
    Execute = 4,
}

/// `PLACE[/1|2|4|8][:r|w|rw|x]`, by default writes to one byte.
///
/// ```
/// use perfscope_analyzers::hardware::{Access, Watchpoint};
///
/// let point: Watchpoint = "jiffies/8:rw".parse()?;
/// assert_eq!((point.place.as_str(), point.len, point.access), ("jiffies", 8, Access::ReadWrite));
/// # Ok::<(), perfscope_core::Error>(())
/// ```
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Watchpoint {
    /// The text that it was read from.
    pub name: String,
    /// An address or a symbol, as written.
    pub place: String,
    /// Where that is. It is 0 until the caller has found out, which a recording does not need.
    pub address: u64,
    /// How many bytes are watched.
    pub len: u64,
    /// What sets it off.
    pub access: Access,
}

impl FromStr for Watchpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |why: &str| Err(Error::usage(format!("'{text}' is not a breakpoint: {why}")));
        let (rest, access) = match text.rsplit_once(':').filter(|(rest, _)| !rest.ends_with(':')) {
            None => (text, Access::Write),
            Some((rest, "r")) => (rest, Access::Read),
            Some((rest, "w")) => (rest, Access::Write),
            Some((rest, "rw" | "wr")) => (rest, Access::ReadWrite),
            Some((rest, "x")) => (rest, Access::Execute),
            Some(_) => return refuse("the access is r, w, rw or x"),
        };
        // The kernel takes one length for an instruction, whatever its real one.
        let instruction = if cfg!(target_arch = "aarch64") { 4 } else { size_of::<usize>() as u64 };
        let (place, len) = match rest.split_once('/').map(|(place, len)| (place, len.parse())) {
            None => (rest, 1),
            Some((place, Ok(len @ (1 | 2 | 4 | 8)))) => (place, len),
            Some(_) => return refuse("the length is 1, 2, 4 or 8"),
        };
        if place.is_empty() {
            return refuse("write ADDRESS or SYMBOL, then /LENGTH and :ACCESS if wanted");
        }
        let len = if access == Access::Execute { instruction } else { len };
        Ok(Self { name: text.into(), place: place.into(), address: 0, len, access })
    }
}
