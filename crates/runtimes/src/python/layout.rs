//! Where one build of CPython keeps what a walk reads.
//!
//! From 3.13 the build says so itself, in `_Py_DebugOffsets`. Earlier ones have tables here, which are checked against
//! the size that the build gives its code objects.

use crate::memory::Memory;

pub(super) const ABSENT: u64 = u64::MAX;

/// Offsets in bytes. `struct python_layout` in `walk.h` has the same fields in the same order.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct Layout {
    pub(super) minor: u64,
    /// In `PyThreadState`: `thread_id`, and the innermost frame or the `_PyCFrame` that leads to it.
    thread: [u64; 2],
    /// In `_PyCFrame`: the current frame, and the `_PyCFrame` before.
    c_frame: [u64; 2],
    /// In a frame: its code, caller, position, entry mark or owner, and which copy of the bytecode it runs.
    frame: [u64; 5],
    /// In a code object: its name, file and line table.
    pub(super) code_parts: [u64; 3],
    pub(super) code_first_line: u64,
    /// In a code object: its serial number, its bytecode, and the threads' copies of that.
    code_rest: [u64; 3],
    object_type: u64,
    /// The length of a string or bytes object. Its hash follows, and then a string's state or the bytes.
    pub(super) object_size: u64,
    pub(super) string_kind_shift: u64,
    /// Where the characters of an ASCII string begin, and those of any other.
    pub(super) string_sizes: [u64; 2],
}

impl Layout {
    const V3_9: Self = Self {
        minor: 9,
        thread: [176, 24],
        c_frame: [ABSENT; 2],
        frame: [32, 24, 104, ABSENT, ABSENT],
        code_parts: [112, 104, 120],
        code_first_line: 40,
        code_rest: [ABSENT; 3],
        object_type: 8,
        object_size: 16,
        string_kind_shift: 2,
        string_sizes: [48, 72],
    };
    const V3_10: Self = Self { minor: 10, frame: [32, 24, 96, ABSENT, ABSENT], ..Self::V3_9 };
    pub(super) const V3_11: Self = Self {
        minor: 11,
        thread: [152, 56],
        c_frame: [8, 16],
        frame: [32, 48, 56, 68, ABSENT],
        code_parts: [128, 112, 136],
        code_first_line: 72,
        code_rest: [ABSENT, 184, ABSENT],
        ..Self::V3_9
    };
    const V3_12: Self = Self {
        minor: 12,
        thread: [136, 56],
        c_frame: [0, 8],
        frame: [0, 8, 56, 70, ABSENT],
        code_first_line: 68,
        code_rest: [92, 192, ABSENT],
        string_sizes: [40, 56],
        ..Self::V3_11
    };

    /// `runtime` and `code_type` are the addresses of `_PyRuntime` and `PyCode_Type` in `data`.
    pub(super) fn of(minor: u64, data: &dyn Memory, runtime: u64, code_type: u64) -> Option<Self> {
        const BASIC_SIZE: u64 = 32;
        let (layout, code_size) = match minor {
            9 => (Self::V3_9, 176),
            10 => (Self::V3_10, 176),
            11 => (Self::V3_11, 184),
            12 => (Self::V3_12, 192),
            13 | 14 => return Self::described(minor, data, runtime),
            _ => return None,
        };
        (data.u64(code_type.checked_add(BASIC_SIZE)?)? == code_size).then_some(layout)
    }

    fn described(minor: u64, data: &dyn Memory, runtime: u64) -> Option<Self> {
        let at = |offset: u64| data.u64(runtime.checked_add(offset)?);
        if at(0)?.to_le_bytes() != *b"xdebugpy" || at(8)? >> 16 & 0xff != minor {
            return None;
        }
        let is_free_threaded = at(16)? != 0;
        let has_copies = is_free_threaded && minor >= 14;
        // Where the groups of `_Py_DebugOffsets` begin. Each opens with the size of its structure.
        let [thread, frame, code, object, string] =
            if minor == 13 { [152, 224, 272, 352, 536] } else { [176, 248, 312, 400, 616] };
        let field = |group: u64, index: u64| at(group + 8 * index).filter(|&offset| offset < 1024);
        let copies = |group, index| if has_copies { field(group, index) } else { Some(ABSENT) };
        let (first_line, ascii_size) = (field(code, 5)?, field(string, 3)?);
        let in_frame = |index| field(frame, index).filter(|&offset| offset < 120);
        Some(Self {
            minor,
            thread: [field(thread, 5)?, field(thread, 4)?],
            c_frame: [ABSENT; 2],
            frame: [in_frame(2)?, in_frame(1)?, in_frame(3)?, in_frame(5)?, copies(frame, 7)?],
            code_parts: [field(code, 3)?, field(code, 1)?, field(code, 4)?],
            code_first_line: first_line,
            // `co_version` is the sixth number after `co_firstlineno`.
            code_rest: [first_line + 24, field(code, 9)?, copies(code, 10)?],
            object_type: field(object, 1)?,
            object_size: field(string, 2)?,
            // Without a GIL, 3.14 gives `interned` a byte of its own.
            string_kind_shift: if has_copies { 8 } else { 2 },
            string_sizes: [ascii_size, ascii_size + 16],
        })
    }

    pub(super) fn settings(&self) -> Vec<u64> {
        [
            &[self.minor][..],
            &self.thread,
            &self.c_frame,
            &self.frame,
            &self.code_parts,
            &[self.code_first_line],
            &self.code_rest,
            &[self.object_type, self.object_size, self.string_kind_shift],
            &self.string_sizes,
        ]
        .concat()
    }
}
