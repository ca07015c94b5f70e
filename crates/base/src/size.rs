//! Sizes as people type them.

/// A text that [`parse_size`] refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("'{0}' is not a size: write bytes, or a number and a unit such as 500K, 1.5MiB or 2GB")]
pub struct NotASize(String);

/// Reads a size in bytes. The units `K`, `M`, `G` and `T` are powers of 1,024, with or without `B` or `iB`.
///
/// ```
/// assert_eq!(perfscope_base::parse_size("1.5k"), Ok(1536));
/// assert_eq!(perfscope_base::parse_size("2GiB"), Ok(2 << 30));
/// assert!(["", "-1", "1e3", "2X", "0.1", "99999999T"].iter().all(|text| perfscope_base::parse_size(text).is_err()));
/// ```
pub fn parse_size(text: &str) -> Result<u64, NotASize> {
    let (number, unit) =
        text.split_at(text.find(|c| !matches!(c, '0'..='9' | '.')).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let is_unit = |prefix| ["", "B", "IB"].iter().any(|end| unit == format!("{prefix}{end}"));
    let power = ["", "K", "M", "G", "T"].iter().position(is_unit);
    let bytes =
        power.zip(number.parse::<f64>().ok()).map(|(power, n)| n * 1024f64.powi(power as i32));
    let bytes = bytes.filter(|&bytes| bytes == 0.0 || (1.0..u64::MAX as f64).contains(&bytes));
    bytes.map(|bytes| bytes as u64).ok_or_else(|| NotASize(text.into()))
}
