//! Metric names and labels in the text exposition format.

use crate::model::Cell;
use crate::render::{into_string, text};

const MAX_LABEL_CHARACTERS: usize = 200;

/// Lower-case words joined by single underscores.
pub(super) fn identifier(name: &str) -> String {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let name = words.collect::<Vec<_>>().join("_").to_ascii_lowercase();
    if name.is_empty() { "value".to_owned() } else { name }
}

/// The start of every name of a table. The names of metric types are not to be used in one.
pub(super) fn table_prefix(table: &str) -> String {
    match table {
        "summary" => "perfscope_run".to_owned(),
        "counter" => "perfscope_stat".to_owned(),
        _ => format!("perfscope_{}", identifier(table)),
    }
}

/// A column's metric name, before any `_total`, and what divides its values into base units.
pub(super) fn metric(prefix: &str, column: &str) -> (String, f64) {
    let name = format!("{prefix}_{}", identifier(column));
    match name.strip_suffix("_ns") {
        Some(stem) => (format!("{}_seconds", stem.strip_suffix("_total").unwrap_or(stem)), 1e9),
        None => (name, 1.0),
    }
}

pub(super) fn counter(name: &str) -> String {
    format!("{}_total", name.strip_suffix("_total").unwrap_or(name))
}

/// Endings that mean a counter or a part of a histogram are kept from gauges.
pub(super) fn gauge(name: &str) -> String {
    let reserved = ["_total", "_count", "_sum", "_bucket"].iter().any(|end| name.ends_with(end));
    if reserved { format!("{name}_value") } else { name.to_owned() }
}

/// A label's name, which differs from those in `taken`.
pub(super) fn label(column: &str, taken: &[String]) -> String {
    let mut name = identifier(column);
    // Prometheus gives the last two to every series itself.
    let reserved = ["le", "quantile", "job", "instance"].contains(&name.as_str());
    if reserved || name.starts_with(|c: char| c.is_ascii_digit()) {
        name.insert_str(0, "key_");
    }
    while taken.contains(&name) {
        name.push('_');
    }
    name
}

/// A label's value.
pub(super) fn label_value(cell: &Cell<'_>) -> String {
    let mut plain = Vec::new();
    match cell {
        Cell::Null => {}
        Cell::Nanos(value) | Cell::Time(value) => text::cell(&mut plain, "", &Cell::UInt(*value)),
        _ => text::cell(&mut plain, "", cell),
    }
    into_string(plain).chars().take(MAX_LABEL_CHARACTERS).collect()
}
