//! Padded numbers, without the cost of `fmt`.

#[inline]
pub(super) fn pad(out: &mut Vec<u8>, used: usize, width: usize) {
    out.resize(out.len() + width.saturating_sub(used), b' ');
}

/// `%*d`.
#[inline]
pub(super) fn decimal(out: &mut Vec<u8>, value: impl itoa::Integer, width: usize) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(value);
    pad(out, digits.len(), width);
    out.extend_from_slice(digits.as_bytes());
}

/// The last `N` digits, with leading zeros.
#[inline]
pub(super) fn fixed<const N: usize>(out: &mut Vec<u8>, mut value: u32) {
    let mut digits = [0; N];
    for digit in digits.iter_mut().rev() {
        (*digit, value) = (b'0' + (value % 10) as u8, value / 10);
    }
    out.extend_from_slice(&digits);
}

/// `%*x`, for a width of at most 16.
#[inline]
pub(super) fn hex(out: &mut Vec<u8>, value: u64, width: usize) {
    let len = (16 - value.leading_zeros() as usize / 4).max(1);
    let mut digits = [b' '; 16];
    for (place, digit) in digits.iter_mut().rev().take(len).enumerate() {
        *digit = b"0123456789abcdef"[(value >> (4 * place) & 15) as usize];
    }
    out.extend_from_slice(&digits[16 - len.max(width)..]);
}
