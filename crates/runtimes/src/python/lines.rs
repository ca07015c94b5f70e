//! CPython's three formats of line table.

/// The line of the instruction `position` bytes into the code. `None` if it has none, or the table does not say.
pub(super) fn line_at(minor: u64, table: &[u8], first_line: u32, position: u64) -> Option<u32> {
    let line = match minor {
        ..=9 => by_starts(table, position),
        10 => by_ranges(table, position)?,
        _ => by_locations(table, position)?,
    };
    u32::try_from(i64::from(first_line) + line).ok()
}

/// Pairs of steps, in bytes and in lines, to where the next line starts.
fn by_starts(table: &[u8], position: u64) -> i64 {
    let mut start = 0;
    let passed = table.as_chunks().0.iter().take_while(|[bytes, _]| {
        start += u64::from(*bytes);
        start <= position
    });
    passed.map(|&[_, lines]| i64::from(lines as i8)).sum()
}

/// Pairs of a range's length and the step to its line, where -128 means that it has none.
fn by_ranges(table: &[u8], position: u64) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    for &[bytes, lines] in table.as_chunks().0 {
        let step = Some(lines as i8).filter(|&step| step != i8::MIN);
        (end, line) = (end + u64::from(bytes), line + i64::from(step.unwrap_or(0)));
        if position < end {
            return step.map(|_| line);
        }
    }
    None
}

/// Entries whose first byte alone has the top bit. It holds their form, and how many instructions they cover.
fn by_locations(table: &[u8], position: u64) -> Option<i64> {
    const NO_LINE: u8 = 15;
    let (mut end, mut line) = (0, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_number(&entry[1..])?,
            _ => 0,
        };
        end += 2 * u64::from(entry[0] & 7) + 2;
        if position < end {
            return (form != NO_LINE).then_some(line);
        }
    }
    None
}

/// Six bits a byte, lowest first, with the sign in the lowest bit of all.
fn signed_number(bytes: &[u8]) -> Option<i64> {
    let last = bytes.iter().take(6).position(|byte| byte & 0x40 == 0)?;
    let value = bytes[..=last].iter().rfold(0, |value, byte| value << 6 | i64::from(byte & 0x3f));
    Some(if value & 1 == 0 { value >> 1 } else { -(value >> 1) })
}
