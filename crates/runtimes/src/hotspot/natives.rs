//! The runs of C frames before, between and after Java's.

use std::ops::Range;

use perfscope_symbols::{Arch, NativeFrame, Registers, Unwound};

use crate::frames::MixedStack;
use crate::memory::Memory;
use crate::sample::{Sample, stack_copy, user_chain};

/// The most that generated code pushes between leaving its anchor and calling C.
const MAX_PUSHED: u64 = 64;
/// rbp, rsp and rip, as a sample has them.
const FRAME_REGISTERS: u64 = 0b111 << 6;
/// Those that start a thread of the JVM, or its main thread.
const STARTERS: [&str; 6] =
    ["libjvm.so", "libjli.so", "libc.so", "libc-2.", "libpthread", "ld-musl"];

pub(super) struct Natives<'a> {
    /// Where generated code is.
    pub(super) code: &'a Range<u64>,
    pub(super) frames: &'a mut Vec<NativeFrame>,
}

impl Natives<'_> {
    /// Writes those that lie below `end`, or all if that is 0. It says `false` if they were to reach Java's and do not.
    pub(super) fn innermost(
        &mut self,
        end: u64,
        sample: &mut Sample<'_>,
        out: &mut MixedStack<'_>,
    ) -> bool {
        let is_joined = match stack_copy(sample.event, sample.attr, sample.symbolizer) {
            Some((registers, stack)) => self.unwind(&registers, stack, end, sample).is_some(),
            None => {
                self.follow(user_chain(sample.event), sample);
                true
            }
        };
        self.frames.iter().for_each(|frame| out.native(frame.address, false));
        is_joined
    }

    /// Writes the callers of the stub that has this frame pointer, up to `end`, or to the thread's start if that is 0.
    /// `chain` stands in for them where the sample's copy of the stack does not reach.
    pub(super) fn callers(
        &mut self,
        [frame_pointer, end]: [u64; 2],
        chain: impl Iterator<Item = u64>,
        sample: &mut Sample<'_>,
        out: &mut MixedStack<'_>,
    ) {
        if self.unwind_from(frame_pointer, end, sample).is_none() {
            self.follow(chain, sample);
        }
        let is_starter = |frame: &NativeFrame| {
            let location = sample.symbolizer.locate(sample.event.pid, frame.address);
            let module = sample.symbolizer.module(location);
            module.is_some_and(|it| STARTERS.iter().any(|name| it.name().starts_with(name)))
        };
        let is_folded = end == 0 && self.frames.iter().all(is_starter);
        self.frames.iter().for_each(|frame| out.native(frame.address, is_folded));
    }

    /// Code without frame pointers leads into data.
    fn follow(&mut self, chain: impl Iterator<Item = u64>, sample: &Sample<'_>) {
        let is_native = |address: &u64| {
            !self.code.contains(address)
                && !sample.symbolizer.locate(sample.event.pid, *address).is_unknown()
        };
        self.frames.clear();
        self.frames.extend(chain.take_while(is_native).map(NativeFrame::at));
    }

    fn unwind_from(&mut self, record: u64, end: u64, sample: &mut Sample<'_>) -> Option<()> {
        let (sampled, stack) = stack_copy(sample.event, sample.attr, sample.symbolizer)?;
        let stack =
            stack.get(usize::try_from(record.checked_sub(sampled.stack_pointer()?)?).ok()?..)?;
        let (frame_pointer, address) = (stack.u64(0)?, stack.u64(8)?);
        // The unwinder takes its first address for an instruction that is running, so it is given the call.
        let values = [frame_pointer, record.checked_add(16)?, address.checked_sub(1)?];
        let registers = Registers::from_perf(Arch::X86_64, FRAME_REGISTERS, values);
        self.unwind(&registers, stack.get(16..)?, end, sample)?;
        self.frames.first_mut()?.address = address;
        Some(())
    }

    /// Keeps the frames up to generated code. It gives `None` if it neither came to that nor to the thread's start.
    fn unwind(
        &mut self,
        registers: &Registers,
        stack: &[u8],
        end: u64,
        sample: &mut Sample<'_>,
    ) -> Option<()> {
        self.frames.clear();
        if self.code.contains(&registers.program_counter()?) {
            return Some(());
        }
        let size =
            end.checked_sub(registers.stack_pointer()?).and_then(|it| usize::try_from(it).ok());
        let stack = size.and_then(|size| stack.get(..size)).unwrap_or(stack);
        let unwound =
            sample.symbolizer.unwind_frames(sample.event.pid, registers, stack, self.frames);
        // C calls some stubs too, and those call C again. They lie well below the Java frames.
        let is_java = |frame: &NativeFrame| {
            let is_near = frame.stack_pointer.is_none_or(|at| end.saturating_sub(at) <= MAX_PUSHED);
            is_near && self.code.contains(&frame.address)
        };
        let count = self.frames.iter().position(is_java);
        self.frames.truncate(count.unwrap_or(usize::MAX));
        self.frames.retain(|frame| !self.code.contains(&frame.address));
        (count.is_some() || end == 0 && unwound == Unwound::Complete).then_some(())
    }
}
