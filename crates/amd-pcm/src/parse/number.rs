//! Numbers as the tool prints them, and as spreadsheets save them again.

use std::time::Duration;

const NO_VALUE: [&str; 11] =
    ["", "n/a", "#n/a", "na", "-", "--", "nan", "-nan", "null", "inf", "-inf"];
const SPACES: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}'];

pub(super) enum NotANumber {
    Text,
    /// `1,234` is about one in some countries and about a thousand in others.
    Ambiguous,
}

/// Reads numbers, and remembers which decimal mark the file has shown.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Numbers {
    decimal_mark: Option<char>,
}

impl Numbers {
    pub(super) fn read(&mut self, cell: &str, separator: char) -> Result<Option<f64>, NotANumber> {
        if NO_VALUE.iter().any(|word| word.eq_ignore_ascii_case(cell)) {
            return Ok(None);
        }
        let mark = match cell.rfind(['.', ',']).map(|at| char::from(cell.as_bytes()[at])) {
            None => '.',
            Some(last) if cell.matches(last).count() > 1 => *self.decimal_mark.insert(other(last)),
            Some(last) if !is_grouped(cell, &[last]) => *self.decimal_mark.insert(last),
            // The tool's own form: a spreadsheet that groups with dots does not separate with commas.
            Some('.') if separator == ',' && self.decimal_mark.is_none() => '.',
            Some(_) => self.decimal_mark.ok_or(NotANumber::Ambiguous)?,
        };
        let (whole, fraction) = cell.split_once(mark).unwrap_or((cell, ""));
        let grouping = [&SPACES[..], &[other(mark)]].concat();
        if whole.contains(&grouping[..]) && !is_grouped(whole, &grouping) {
            return Err(NotANumber::Text);
        }
        let point = if fraction.is_empty() { "" } else { "." };
        let plain = format!("{}{point}{fraction}", whole.replace(&grouping[..], ""));
        plain.parse().ok().filter(|value: &f64| value.is_finite()).map(Some).ok_or(NotANumber::Text)
    }
}

/// Whether a cell is a value of some kind rather than a heading.
pub(super) fn is_value(cell: &str) -> bool {
    !matches!(Numbers::default().read(cell, ','), Err(NotANumber::Text))
}

fn other(mark: char) -> char {
    if mark == '.' { ',' } else { '.' }
}

/// Whether `text` is digits in thousands.
fn is_grouped(text: &str, marks: &[char]) -> bool {
    let mut groups = text.trim_start_matches('-').split(marks);
    let is_digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    groups.next().is_some_and(|first| {
        (1..=3).contains(&first.len()) && is_digits(first) && !first.starts_with('0')
    }) && groups.all(|group| group.len() == 3 && is_digits(group))
}

/// Reads `HH:MM:SS:mmm`, also with a spreadsheet's decimal mark before the fraction or no fraction.
pub(super) fn elapsed(cell: &str) -> Option<Duration> {
    let mut parts = cell.splitn(4, [':', '.', ',']);
    let mut next = || parts.next()?.parse::<u32>().ok().map(u64::from);
    let seconds = Duration::from_secs(next()? * 3600 + next()? * 60 + next()?);
    let fraction = match parts.next() {
        None => Duration::ZERO,
        Some(milliseconds) if cell.matches(':').count() == 3 => {
            Duration::from_millis(milliseconds.parse::<u16>().ok()?.into())
        }
        Some(digits) => Duration::try_from_secs_f64(
            format!("0.{digits}").parse().ok().filter(|part| *part < 1.0)?,
        )
        .ok()?,
    };
    Some(seconds + fraction)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_in_every_local_form() {
        let forms = [
            "1234567.5",
            "1234567,5",
            "1,234,567.50",
            "1.234.567,50",
            "1 234 567,5",
            "1'234'567.5",
            "1,2345675E+06",
        ];
        for form in forms {
            assert_eq!(Numbers::default().read(form, ';').ok(), Some(Some(1_234_567.5)), "{form}");
        }
        for text in ["1 2 3", "12.2.9", "1,23,4", "0x10", "1e999", "infinity", "7 GB"] {
            assert!(!is_value(text), "{text}");
        }
    }

    #[test]
    fn an_ambiguous_number_follows_the_file_or_is_refused() {
        let mut numbers = Numbers::default();
        assert!(matches!(numbers.read("1.234", ';'), Err(NotANumber::Ambiguous)));
        assert_eq!(numbers.read("1.234", ',').ok(), Some(Some(1.234)));
        assert_eq!(numbers.read("0,5", ';').ok(), Some(Some(0.5)));
        assert_eq!(numbers.read("1.234", ';').ok(), Some(Some(1234.0)));
    }
}
