//! Numbers and addresses as people type them.

/// A decimal number, or a hexadecimal one after `0x`.
pub fn parse_number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// Splits `SYMBOL+OFFSET`.
pub fn split_offset(place: &str) -> (&str, u64) {
    let split =
        place.rsplit_once('+').and_then(|(name, offset)| Some((name, parse_number(offset)?)));
    split.unwrap_or((place, 0))
}
