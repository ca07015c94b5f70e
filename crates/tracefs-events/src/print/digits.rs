//! Numbers as text, without `core::fmt`.

const DIGITS: &[u8; 16] = b"0123456789abcdef";

#[inline]
pub(crate) fn decimal(value: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

/// Digits in base 8 or 16, which have 3 or 4 `bits` each.
#[inline]
pub(crate) fn power_of_two(mut value: u64, bits: u32, buffer: &mut [u8; 22]) -> &mut [u8] {
    let mut at = buffer.len();
    loop {
        at -= 1;
        buffer[at] = DIGITS[(value & ((1 << bits) - 1)) as usize];
        value >>= bits;
        if value == 0 {
            return &mut buffer[at..];
        }
    }
}

pub(crate) fn hex(value: u64, out: &mut Vec<u8>) {
    out.extend_from_slice(power_of_two(value, 4, &mut [0; 22]));
}

pub(crate) fn prefixed_hex(value: u64, out: &mut Vec<u8>) {
    out.extend_from_slice(b"0x");
    hex(value, out);
}

pub(crate) fn hex_byte(byte: u8, out: &mut Vec<u8>) {
    out.extend_from_slice(&[DIGITS[usize::from(byte >> 4)], DIGITS[usize::from(byte & 15)]]);
}
