//! The facts above the tables.

use std::time::Duration;

use super::cells::Cells;
use super::number::Numbers;

const MAX_FACTS: usize = 256;
const MAX_FACT_BYTES: usize = 4096;

/// What a report says about the machine and the run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Preamble {
    facts: Vec<(String, String)>,
}

impl Preamble {
    /// Every key and value in order, such as `("Number of Cores", "64")`.
    pub fn facts(&self) -> impl Iterator<Item = (&str, &str)> {
        self.facts.iter().map(|(key, value)| (&**key, &**value))
    }

    /// The value of one key, written without its colon.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.facts().find(|(known, _)| known.eq_ignore_ascii_case(key)).map(|(_, value)| value)
    }

    /// The real time between samples, which is often several times what `-t` asked for.
    pub fn sample_interval(&self) -> Option<Duration> {
        // Whole milliseconds, so a mark before three digits can only be a spreadsheet's grouping.
        let text = self.get("Sample interval (ms)")?;
        let milliseconds = match Numbers::default().read(text, ';') {
            Ok(value) => value?,
            Err(_) => text.replace(['.', ','], "").parse::<u32>().ok()?.into(),
        };
        Duration::try_from_secs_f64(milliseconds / 1e3).ok().filter(|interval| !interval.is_zero())
    }

    /// The version of uProf, such as `5.3.518.0 (PUBLIC)`.
    pub fn version(&self) -> Option<&str> {
        self.get("Version")
    }

    /// When profiling began, as printed: local time with no zone.
    pub fn profile_time(&self) -> Option<&str> {
        self.get(PROFILE_TIME)
    }

    pub(super) fn set(&mut self, key: &str, value: &str) {
        self.facts.retain(|(known, _)| known != key);
        if !value.is_empty()
            && self.facts.len() < MAX_FACTS
            && key.len() + value.len() <= MAX_FACT_BYTES
        {
            self.facts.push((key.to_owned(), value.replace("\"\"", "\"")));
        }
    }
}

pub(super) const PROFILE_TIME: &str = "Profile Time";

/// The key and value of a `key:,value` row. The value is empty in the heading of a block.
pub(super) fn fact<'a>(row: &Cells<'a>) -> Option<(&'a str, String)> {
    let mut cells = row.filled();
    let (key, rest) = cells.next()?.split_once(':')?;
    let key = key.trim_end();
    if key.eq_ignore_ascii_case(PROFILE_TIME) && !rest.is_empty() {
        return Some((PROFILE_TIME, rest.trim().to_owned()));
    }
    rest.is_empty().then(|| (key, cells.collect::<Vec<_>>().join(",")))
}
