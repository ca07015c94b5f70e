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

/// A duration in three significant digits and the unit that suits it, with `gap` between the two.
pub(super) fn duration(out: &mut Vec<u8>, nanos: u64, gap: &[u8]) {
    const UNITS: [&[u8]; 4] = [b"ns", b"us", b"ms", b"s"];
    /// Past this, whole seconds take more digits.
    const MAX_DROPPED: u32 = 9;
    let rounded = |dropped: u32| {
        let step = 10u64.pow(dropped);
        nanos / step + u64::from(2 * (nanos % step) >= step)
    };
    let dropped = (0..MAX_DROPPED).find(|&dropped| rounded(dropped) < 1000).unwrap_or(MAX_DROPPED);
    let unit = dropped.div_ceil(3);
    integer(out, rounded(dropped));
    if let decimals @ 1.. = 3 * unit - dropped {
        out.insert(out.len() - decimals as usize, b'.');
    }
    out.extend_from_slice(gap);
    out.extend_from_slice(UNITS[unit as usize]);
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
        Unit::Nanoseconds => {
            let mut out = Vec::from_iter((value < 0).then_some(b'-'));
            duration(&mut out, value.unsigned_abs().try_into().unwrap_or(u64::MAX), b" ");
            return super::into_string(out);
        }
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

/// A duration for a sentence.
///
/// ```
/// assert_eq!(perfscope_report::render::time_of(20_071_000), "20.1 ms");
/// ```
pub fn time_of(nanos: u64) -> String {
    scaled(nanos.into(), Unit::Nanoseconds)
}
