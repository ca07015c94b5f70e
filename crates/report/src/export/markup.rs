//! Hostile text and numbers in SVG and HTML.

use crate::model::Unit;
use crate::render::{into_string, number, printable};

/// Appends formatted text to a string, which cannot fail.
macro_rules! put {
    ($out:expr, $($format:tt)*) => {{
        let _ = std::fmt::Write::write_fmt(&mut *$out, format_args!($($format)*));
    }};
}
pub(super) use put;

/// Text that is safe as an element's content and as a quoted attribute.
pub(super) fn escape(text: impl AsRef<[u8]>) -> String {
    let mut out = String::new();
    for c in printable(text.as_ref()).chars() {
        match c {
            '<' | '>' | '&' | '"' | '\'' => put!(&mut out, "&#{};", u32::from(c)),
            c => out.push(c),
        }
    }
    out
}

/// JSON that is safe inside a `script` element, in HTML and XML alike. These characters occur
/// only within its strings, where an escape means the same.
pub(super) fn script_data(json: Vec<u8>) -> String {
    into_string(json).replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026")
}

/// `1234567` as `1,234,567`.
pub(super) fn grouped(value: u64) -> String {
    let mut digits = value.to_string();
    for at in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(at, ',');
    }
    digits
}

/// A weight with its unit.
pub(super) fn amount(value: u64, unit: Unit) -> String {
    match unit {
        Unit::Samples if value == 1 => "1 sample".to_owned(),
        Unit::Samples => format!("{} samples", grouped(value)),
        Unit::Count => grouped(value),
        Unit::Nanoseconds | Unit::Bytes => number::scaled(value.into(), unit),
    }
}

pub(super) const SVG_STYLE: &str = "svg.picture text{font:12px system-ui,sans-serif;fill:#1c2430}\
    svg.picture .title{font-size:16px;font-weight:600}svg.picture .quiet{fill:#5b6675}";
