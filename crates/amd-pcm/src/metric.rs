//! What a value is a value of.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// The part of the machine that a value covers. It displays as its label: `system`, `package0`, `ccx3`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Scope {
    /// Everything that was measured. Also the scope of a table that names none.
    System,
    /// A socket.
    Package(u32),
    /// A core die.
    Ccd(u32),
    /// The cores that share an L3 cache.
    Ccx(u32),
    /// A logical CPU.
    Core(u32),
    /// A memory controller.
    Umc(u32),
    /// A scope that this crate does not know, by its label.
    Other(String),
}

impl Scope {
    /// Reads `System (Aggregated)`, `Package (Aggregated)-0`, `Package 0` and their like.
    pub(crate) fn known(text: &str) -> Option<Self> {
        let text =
            text.to_ascii_lowercase().replace("(aggregated)", "").replace([' ', '-', '_'], "");
        if text == "system" {
            return Some(Self::System);
        }
        let (level, number) = text.split_at(text.find(|c: char| c.is_ascii_digit())?);
        let number = number.parse().ok()?;
        match level {
            "package" | "socket" => Some(Self::Package(number)),
            "ccd" => Some(Self::Ccd(number)),
            "ccx" => Some(Self::Ccx(number)),
            "core" => Some(Self::Core(number)),
            "umc" => Some(Self::Umc(number)),
            _ => None,
        }
    }

    pub(crate) fn parse(text: &str) -> Self {
        // By its label, so that two scopes never share one.
        let label: String = words(text).filter(|word| word != "aggregated").collect();
        Self::known(&label).unwrap_or(Self::Other(label))
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (level, number) = match self {
            Self::System => return f.write_str("system"),
            Self::Other(label) => return f.write_str(label),
            Self::Package(number) => ("package", number),
            Self::Ccd(number) => ("ccd", number),
            Self::Ccx(number) => ("ccx", number),
            Self::Core(number) => ("core", number),
            Self::Umc(number) => ("umc", number),
        };
        write!(f, "{level}{number}")
    }
}

/// One column of a time series, or one cell of a cumulative report.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Metric {
    /// Such as `DF METRICS`. Empty when the table names none.
    pub section: String,
    /// What the value covers.
    pub scope: Scope,
    /// The heading without its unit: `Total Mem Bw`, `IPC (Sys + User)`. A repeated one ends in ` #2`.
    pub name: String,
    /// Such as `GB/s`, `%` or `pti`. Empty when the heading has none.
    pub unit: String,
}

/// The direction of a scope's whole memory traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Total,
    Read,
    Write,
}

impl Kind {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Total => "total",
            Self::Read => "read",
            Self::Write => "write",
        }
    }
}

impl Metric {
    /// A metric from its heading as the tool prints it, such as `Total Mem Bw (GB/s)`.
    pub fn new(section: &str, scope: Scope, heading: &str) -> Self {
        // Spreadsheets and web pages turn spaces into no-break ones.
        let heading = heading.replace(char::is_whitespace, " ");
        let (name, unit) = split_unit(&heading);
        Self { section: section.to_owned(), scope, name: name.to_owned(), unit: unit.to_owned() }
    }

    /// If this is a scope's whole memory traffic, and not one channel's: its kind, and the factor that gives GB/s.
    pub(crate) fn bandwidth(&self) -> Option<(Kind, f64)> {
        let factor = match &*self.unit.to_ascii_lowercase() {
            "gb/s" | "gbps" => 1.0,
            "mb/s" => 1e-3,
            "gib/s" => 1.073_741_824,
            "mib/s" => 1.048_576e-3,
            _ => return None,
        };
        let name: String =
            words(&self.name).filter(|word| word != "total" && word != "est").collect();
        let direction =
            ["memory", "mem", "dram"].iter().find_map(|subject| name.strip_prefix(subject))?;
        let kind =
            match direction.strip_suffix("bw").or_else(|| direction.strip_suffix("bandwidth"))? {
                "" => Kind::Total,
                "rd" | "read" => Kind::Read,
                "wr" | "write" => Kind::Write,
                _ => return None,
            };
        (!matches!(self.scope, Scope::Umc(_))).then_some((kind, factor))
    }
}

/// One value.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// Which reading of its table this is, from 0. A cumulative report has only reading 0.
    pub index: u64,
    /// Time since profiling began, if the table has a `Timestamp` column.
    pub elapsed: Option<Duration>,
    /// What was measured.
    pub metric: Arc<Metric>,
    /// `None` for an empty cell, `n/a` and their like. Always finite otherwise.
    pub value: Option<f64>,
}

/// Splits off a unit. A closing parenthesis is not always one: `IPC (Sys)`.
pub(crate) fn split_unit(heading: &str) -> (&str, &str) {
    const UNITS: [&str; 21] = [
        "%",
        "pct",
        "% slots",
        "pti",
        "ptc",
        "pto",
        "gbps",
        "ghz",
        "mhz",
        "ns",
        "us",
        "ms",
        "core clocks",
        "cycles",
        "bytes",
        "kb",
        "mb",
        "gb",
        "w",
        "j",
        "gflops",
    ];
    if let Some(name) = heading.strip_suffix('%') {
        return (name.trim_end(), "%");
    }
    match heading
        .strip_suffix(')')
        .and_then(|open| open.rsplit_once('('))
        .map(|(name, unit)| (name, unit.trim()))
    {
        Some((name, unit))
            if unit.ends_with("/s")
                || UNITS.iter().any(|known| known.eq_ignore_ascii_case(unit)) =>
        {
            (name.trim_end(), unit)
        }
        _ => (heading, ""),
    }
}

/// The runs of ASCII letters and digits, in lower case.
pub(crate) fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_ascii_lowercase)
}
