//! The value of `--detail`.

use std::str::FromStr;

use perfscope_core::{Error, Result, TimeUnit, parse_duration_ns};

/// Which events to show around a slow pair. The default is all between its two ends.
///
/// It reads a comma list of `-TIME`, `+TIME`, `samecpu`, `samepid`, `sametid`, `samekey`, `1`, `2` and `hide<TIME`.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct DetailOptions {
    pub(super) before_ns: u64,
    pub(super) after_ns: u64,
    pub(super) same_cpu: bool,
    pub(super) same_pid: bool,
    pub(super) same_tid: bool,
    pub(super) same_key: bool,
    pub(super) only_first: bool,
    pub(super) only_second: bool,
    pub(super) hide_ns: u64,
}

impl FromStr for DetailOptions {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let time = |text: &str| parse_duration_ns(text, TimeUnit::Nanoseconds);
        let mut options = Self::default();
        for word in text.split(',').filter(|word| !word.is_empty()) {
            match word {
                "samecpu" => options.same_cpu = true,
                "samepid" => options.same_pid = true,
                "sametid" => options.same_tid = true,
                "samekey" => options.same_key = true,
                "1" => options.only_first = true,
                "2" => options.only_second = true,
                _ if word.starts_with("hide<") => options.hide_ns = time(&word["hide<".len()..])?,
                _ if word.starts_with('-') => options.before_ns = time(&word[1..])?,
                _ if word.starts_with(|first: char| first == '+' || first.is_ascii_digit()) => {
                    options.after_ns = time(word.trim_start_matches('+'))?;
                }
                _ => {
                    return Err(Error::usage(format!(
                        "'{word}' is none of -TIME, +TIME, samecpu, samepid, sametid, samekey, 1, 2 and hide<TIME"
                    )));
                }
            }
        }
        Ok(options)
    }
}
