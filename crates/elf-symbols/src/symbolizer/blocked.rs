//! The stack of a blocked thread, from the little that `/proc` tells without stopping it.

use super::Symbolizer;
use crate::unwind::Call;
use crate::{Arch, Location, Registers, Unwound};

/// A function makes room for its locals within this many bytes of its start.
const PROLOGUE_BYTES: usize = 48;

impl Symbolizer {
    /// A place in a kernel function that is known only by its name, as those of `/proc/PID/stack` are.
    pub fn locate_kernel_function(&mut self, name: &[u8]) -> Location {
        self.kernel.function_named(name)
    }

    /// As [`unwind`](Self::unwind), from only a stack pointer and a program counter.
    ///
    /// On x86-64, the first function that needs its frame pointer has it found in the copy: it points at the first
    /// frame record above that function's locals.
    pub fn unwind_blocked(
        &mut self,
        pid: u32,
        [stack_pointer, program_counter]: [u64; 2],
        stack: &[u8],
        out: &mut Vec<u64>,
    ) -> Unwound {
        let mut registers = Registers::of_blocked(self.arch, stack_pointer, program_counter);
        let first = out.len();
        let unwound = self.unwind(pid, &registers, stack, out);
        if unwound == Unwound::Complete || self.arch != Arch::X86_64 {
            return unwound;
        }
        let inside =
            out.last().map_or(0, |last| last.wrapping_sub(u64::from(out.len() > first + 1)));
        let floor = self.unwinder.last_floor.saturating_sub(stack_pointer);
        let lowest = floor.saturating_add(self.locals_bytes(self.locate(pid, inside)).unwrap_or(0));
        let words = stack.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        let mut above = words.enumerate().skip(((lowest / 8) as usize).saturating_add(1));
        let Some((place, _)) = above.find(|&(_, word)| self.follows_call(self.locate(pid, word)))
        else {
            return unwound;
        };
        registers.set_frame_pointer(stack_pointer.wrapping_add(8 * (place as u64 - 1)));
        out.truncate(first);
        self.unwind(pid, &registers, stack, out)
    }

    /// What the prologue of the function here takes from the stack pointer. Those bytes may hold frame records of
    /// calls that are long over.
    fn locals_bytes(&mut self, location: Location) -> Option<u64> {
        /// `sub rsp, imm8` and `sub rsp, imm32`.
        fn subtracted(code: &[u8]) -> Option<(u64, &[u8])> {
            match code {
                [0x48, 0x83, 0xec, bytes @ 0..0x80, rest @ ..] => Some(((*bytes).into(), rest)),
                [0x48, 0x81, 0xec, a, b, c, d, rest @ ..] => {
                    Some((u32::from_le_bytes([*a, *b, *c, *d]).into(), rest))
                }
                _ => None,
            }
        }
        /// `or qword [rsp], 0` touches each page of a large frame as it is taken.
        const PROBE: [u8; 5] = [0x48, 0x83, 0x0c, 0x24, 0x00];
        let binary = self.binary(location)?;
        let address = binary.address_of_offset(location.offset)?;
        let start = binary.function_at(address)?.address;
        let code = binary.elf.bytes_from(start)?;
        let code = code.get(..address.checked_sub(start)? as usize)?;
        let (mut total, mut rest) =
            (0..PROLOGUE_BYTES).find_map(|at| subtracted(code.get(at..)?))?;
        while let Some((more, after)) = rest.strip_prefix(&PROBE).and_then(subtracted) {
            (total, rest) = (total + more, after);
        }
        Some(total)
    }

    /// Whether a call instruction ends here, which tells a return address from a pointer to a function.
    fn follows_call(&mut self, location: Location) -> bool {
        self.binary(location).is_some_and(|binary| Call::before(binary, location).is_some())
    }
}
