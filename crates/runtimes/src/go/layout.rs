//! Where the runtime keeps a thread's goroutines, as its own code for switching stacks shows.

use perfscope_symbols::Binary;

/// Offsets, for x86-64. `walk.h` has the same fields.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    /// Of the running goroutine, from the thread pointer.
    goroutine: u64,
    /// `g.m`
    thread: u64,
    /// `m.curg`
    current: u64,
    /// `g.sched.pc`, `g.sched.sp` and `g.sched.bp`
    pub(super) saved: [u64; 3],
}

impl Layout {
    pub(super) fn of(binary: &mut Binary) -> Option<Self> {
        let switch = code(binary, b"runtime.systemstack")?;
        let save = code(binary, b"gosave_systemstack_switch")?;
        let long = |bytes: [u8; 4]| i64::from(i32::from_le_bytes(bytes)) as u64;
        let short = |[byte]: [u8; 1]| u64::from(byte);
        // `mov %fs:N, %rax`, or in position-independent code `mov $N, %rcx`.
        let goroutine = operands::<4>(&switch, &[0x64, 0x48, 0x8b, 0x04, 0x25])
            .chain(operands::<4>(&switch, &[0x48, 0xc7, 0xc1]))
            .next()?;
        // `mov N(%rax), %rbx` and `cmp N(%rbx), %rax`.
        let thread = operands::<1>(&switch, &[0x48, 0x8b, 0x58]).next()?;
        let current = operands::<4>(&switch, &[0x48, 0x3b, 0x83]).next()?;
        // `mov %r9, N(%r14)` twice, and `mov %rbp, N(%r14)`.
        let mut through_r9 = operands::<1>(&save, &[0x4d, 0x89, 0x4e]);
        let saved = [
            through_r9.next()?,
            through_r9.next()?,
            operands::<1>(&save, &[0x49, 0x89, 0x6e]).next()?,
        ];
        Some(Self {
            goroutine: long(goroutine),
            thread: short(thread),
            current: long(current),
            saved: saved.map(short),
        })
    }

    pub(super) fn settings(self) -> Vec<u64> {
        [[self.goroutine, self.thread, self.current], self.saved].concat()
    }
}

/// The start of a function that is written in assembly.
fn code(binary: &mut Binary, name: &[u8]) -> Option<Vec<u8>> {
    let function = binary.go_table()?.functions().find(|it| it.is_assembly && it.name == name)?;
    let (address, size) = (function.address, function.size.min(256) as usize);
    let offset = usize::try_from(binary.offset_of_address(address)?).ok()?;
    Some(binary.bytes().get(offset..)?.get(..size)?.to_vec())
}

/// What follows each occurrence of `opcode`.
fn operands<const N: usize>(code: &[u8], opcode: &[u8]) -> impl Iterator<Item = [u8; N]> {
    code.windows(opcode.len() + N)
        .filter_map(move |bytes| bytes.strip_prefix(opcode)?.try_into().ok())
}
