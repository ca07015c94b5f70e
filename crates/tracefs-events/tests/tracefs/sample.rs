//! A synthetic event with a field of each kind.

use perfscope_tracefs::{EventFormat, Layout};

const TEXT: &str = include_str!("sample.format");

pub(crate) fn format() -> EventFormat {
    format_for(Layout::new(false, 8))
}

pub(crate) fn format_for(layout: Layout) -> EventFormat {
    EventFormat::parse("test", TEXT.as_bytes(), layout).expect("the sample parses")
}

pub(crate) fn printed_as(print_fmt: &str) -> EventFormat {
    let fields = TEXT.split("print fmt:").next().unwrap_or_default();
    EventFormat::parse(
        "test",
        format!("{fields}print fmt: {print_fmt}\n").as_bytes(),
        Layout::new(false, 8),
    )
    .expect("it parses")
}

pub(crate) fn payload() -> Vec<u8> {
    payload_for(false)
}

/// name=bash pid=1234 prio=-5 state=11 big=2^64-2 args={7,9} path="/a b;c" tail=end addr=10.0.0.1...
pub(crate) fn payload_for(big_endian: bool) -> Vec<u8> {
    let int = |value: i64, size: usize| {
        if big_endian {
            value.to_be_bytes()[8 - size..].to_vec()
        } else {
            value.to_le_bytes()[..size].to_vec()
        }
    };
    [
        [int(7, 2), vec![0, 0], int(42, 4)].concat(),
        b"bash\0stale bytes".to_vec(),
        [int(1234, 4), int(-5, 2), vec![11, 0], int(-2, 8), int(7, 4), int(9, 4)].concat(),
        [int(7 << 16 | 72, 4), int(4 << 16 | (79 - 56), 4)].concat(),
        vec![10, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff],
        b"/a b;c\0end\0".to_vec(),
    ]
    .concat()
}
