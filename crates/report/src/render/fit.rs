//! Text that has to fit so many cells of a terminal. It must be [printable](super::printable) already.

use unicode_width::UnicodeWidthChar;

const CUT: &str = "..";

fn cells(letter: char) -> usize {
    letter.width().unwrap_or(0)
}

/// How many cells of a terminal the text takes.
pub fn width_of(text: &str) -> usize {
    text.chars().map(cells).sum()
}

/// The longest start of the text that fits.
fn start_of(text: &str, width: usize) -> &str {
    let mut used = 0;
    let end = text.find(|letter| {
        used += cells(letter);
        used > width
    });
    &text[..end.unwrap_or(text.len())]
}

/// The text in exactly `width` cells: with spaces after it, or cut and ending in `..`.
///
/// ```
/// use perfscope_report::render::fitted;
/// assert_eq!([fitted("漢字", 5), fitted("漢字漢字", 5)], ["漢字 ", "漢.. "]);
/// ```
pub fn fitted(text: &str, width: usize) -> String {
    let shown = match start_of(text, width) {
        start if start.len() == text.len() || width <= CUT.len() => start.to_owned(),
        _ => start_of(text, width - CUT.len()).to_owned() + CUT,
    };
    let padding = width - width_of(&shown);
    shown + &" ".repeat(padding)
}

/// The text in lines of at most `width` cells, broken at spaces where it has them.
///
/// ```
/// assert_eq!(perfscope_report::render::wrapped("to be or not", 5), ["to be", "or", "not"]);
/// ```
pub fn wrapped(text: &str, width: usize) -> Vec<&str> {
    let (mut lines, mut rest) = (Vec::new(), text.trim());
    while !rest.is_empty() {
        // The widest letter takes three cells.
        let start = start_of(rest, width.max(3));
        let is_whole = rest[start.len()..].chars().next().is_none_or(|next| next == ' ');
        let end = start.rfind(' ').filter(|_| !is_whole).unwrap_or(start.len());
        lines.push(rest[..end].trim_end());
        rest = rest[end..].trim_start();
    }
    lines
}
