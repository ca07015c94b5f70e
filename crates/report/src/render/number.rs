//! Numbers as ASCII, without the cost of `core::fmt` where events are printed.

use std::io::Write;

use crate::model::Unit;

pub(super) const HEX_DIGITS: &[u8; 16] = b"0123456789abcdef";

#[inline]
pub(crate) fn integer(out: &mut Vec<u8>, value: impl itoa::Integer) {
    super::escape::enclose(out, b"", itoa::Buffer::new().format(value).as_bytes(), b"");
}

/// The last `DIGITS` decimal digits.
#[inline]
pub(super) fn zero_padded<const DIGITS: usize>(out: &mut Vec<u8>, mut value: u32) {
    let mut digits = [0; DIGITS];
    for digit in digits.iter_mut().rev() {
        *digit = b'0' + (value % 10) as u8;
        value /= 10;
    }
    out.extend_from_slice(&digits);
}

#[inline]
pub(super) fn spaces(out: &mut Vec<u8>, count: usize) {
    out.resize(out.len() + count, b' ');
}

/// Hexadecimal, in at least `least_digits` digits (1 to 16).
#[inline]
pub(super) fn hex(out: &mut Vec<u8>, value: u64, least_digits: usize) {
    let digits: [u8; 16] =
        std::array::from_fn(|place| HEX_DIGITS[(value >> (60 - 4 * place)) as usize & 15]);
    out.extend_from_slice(&digits[(value.leading_zeros() as usize / 4).min(16 - least_digits)..]);
}

pub(super) fn address(out: &mut Vec<u8>, value: u64) {
    out.extend_from_slice(b"0x");
    hex(out, value, 1);
}

/// Nanoseconds as microseconds with three decimals.
pub(super) fn microseconds(out: &mut Vec<u8>, nanos: u64) {
    integer(out, nanos / 1000);
    out.push(b'.');
    zero_padded::<3>(out, (nanos % 1000) as u32);
}

/// Nanoseconds as seconds with six decimals, or nine.
#[inline]
pub(super) fn seconds(out: &mut Vec<u8>, nanos: u64, nine_decimals: bool) {
    integer(out, nanos / 1_000_000_000);
    out.push(b'.');
    let fraction = (nanos % 1_000_000_000) as u32;
    if nine_decimals {
        zero_padded::<9>(out, fraction)
    } else {
        zero_padded::<6>(out, fraction / 1000)
    }
}

/// The shortest text that reads back as the same finite number.
pub(super) fn exact_float(out: &mut Vec<u8>, value: f64) {
    // Writing to a vector cannot fail.
    let _ = write!(out, "{value:?}");
}

/// A number to read: three decimals, unless that would show a small number as 0.
pub(super) fn rounded_float(out: &mut Vec<u8>, value: f64) {
    let _ = if value != 0.0 && !(1e-3..1e21).contains(&value.abs()) {
        write!(out, "{value:.3e}")
    } else {
        write!(out, "{value:.3}")
    };
}

pub(super) fn percent(out: &mut Vec<u8>, share: f64) {
    let _ = write!(out, "{:.2}%", share * 100.0);
}

/// An amount in three significant digits and the unit that suits it, such as `20.1 ms`.
pub fn scaled(value: i128, unit: Unit) -> String {
    let steps: &[(f64, &str)] = match unit {
        Unit::Nanoseconds => &[(1e9, " s"), (1e6, " ms"), (1e3, " us"), (1.0, " ns")],
        Unit::Bytes => {
            &[(1073741824.0, " GiB"), (1048576.0, " MiB"), (1024.0, " KiB"), (1.0, " B")]
        }
        Unit::Samples | Unit::Count => &[],
    };
    let size = value.unsigned_abs() as f64;
    let Some(&(step, suffix)) = steps.iter().find(|(step, _)| size >= *step).or(steps.last())
    else {
        return value.to_string();
    };
    let decimals = match size / step {
        _ if step == 1.0 => 0,
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    format!("{:.decimals$}{suffix}", value as f64 / step)
}
