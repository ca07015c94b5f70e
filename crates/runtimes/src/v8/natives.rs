//! The native frames among V8's: its builtins, and the C++ that calls its code or is called by it.

use std::ops::Range;

use perfscope_symbols::{Arch, Location, Module, NativeFrame, Registers, Unwound};
use rustc_hash::FxHashMap;

use super::capture::{Capture, Natives};
use crate::frames::MixedStack;
use crate::sample::{Sample, stack_copy, user_chain};

const MAX_CACHED: usize = 1 << 17;

/// Where the builtins are in V8's file.
#[derive(Clone, Copy)]
pub(super) struct Builtins {
    pub(super) address: u64,
    pub(super) offset: u64,
}

/// What is kept from one sample to the next.
#[derive(Default)]
pub(super) struct Room {
    is_plumbing: FxHashMap<Location, bool>,
    frames: Vec<NativeFrame>,
}

/// Writes the native frames of one sample.
pub(super) struct Writer<'a> {
    pub(super) capture: &'a Capture<'a>,
    pub(super) builtins: Builtins,
    /// A location in V8's file.
    pub(super) home: Location,
    pub(super) room: &'a mut Room,
}

impl Writer<'_> {
    /// An address at which the symbolizer knows this builtin, if it is one. V8 maps them a second time, close to
    /// the code that it generates, and copies them where it cannot.
    pub(super) fn builtin(&self, address: u64, sample: &Sample<'_>) -> Option<u64> {
        let Range { start, end } = self.capture.builtins;
        let location = sample.symbolizer.locate(sample.event.pid, address);
        if location.is_in_module_of(self.home) {
            let is_inside = location.offset().wrapping_sub(self.builtins.offset) < end - start;
            return is_inside.then_some(address);
        }
        let original = self.builtins.address.wrapping_add(sample.process.bias);
        (start..end).contains(&address).then(|| original.wrapping_add(address - start))
    }

    /// Writes a frame's builtin, and says whether it is one.
    pub(super) fn write_builtin(
        &mut self,
        address: u64,
        sample: &mut Sample<'_>,
        out: &mut MixedStack<'_>,
    ) -> bool {
        let Some(address) = self.builtin(address, sample) else { return false };
        let (known, symbolizer) = (&mut self.room.is_plumbing, &mut *sample.symbolizer);
        let location = symbolizer.locate(sample.event.pid, address);
        if known.len() >= MAX_CACHED {
            known.clear();
        }
        let find = || symbolizer.resolve(location).function().name().is_none_or(is_plumbing);
        out.native(address, *known.entry(location).or_insert_with(find));
        true
    }

    /// Writes the running code and its native callers, up to the first of V8's frames.
    pub(super) fn write_innermost(
        &mut self,
        leaf: u64,
        sample: &mut Sample<'_>,
        out: &mut MixedStack<'_>,
    ) {
        if self.write_builtin(leaf, sample, out) {
            return;
        }
        out.native(leaf, false);
        let Some((registers, stack)) = stack_copy(sample.event, sample.attr, sample.symbolizer)
        else {
            self.write_chain(user_chain(sample.event).skip(1), sample, out);
            return;
        };
        let end = self.capture.exit_frame.map(|end| end.wrapping_sub(self.capture.stack_pointer));
        let (is_joined, _) = self.write_unwound(&registers, up_to(stack, end), sample, out);
        if !is_joined && end.is_some() {
            out.gap();
        }
    }

    /// The builtin that has called the running code, if that has no frame to tell.
    pub(super) fn frameless_caller(&mut self, leaf: u64, sample: &mut Sample<'_>) -> Option<u64> {
        let &Capture { top, stack_pointer, frame_pointer, .. } = self.capture;
        self.builtin(top, sample).filter(|_| self.capture.exit_frame.is_none())?;
        let Some(leaf) = self.builtin(leaf, sample) else { return Some(top) };
        // In a builtin that has made a frame, the word on top may be left over.
        let (frames, registers) =
            (&mut self.room.frames, registers(frame_pointer, stack_pointer, leaf));
        frames.clear();
        sample.symbolizer.unwind_frames(sample.event.pid, &registers, &top.to_le_bytes(), frames);
        frames.get(1).map(|caller| caller.address)
    }

    /// Writes the C++ that has called V8's code. It gives `false` if the start of the thread should be among it, and is not.
    pub(super) fn write_callers(
        &mut self,
        natives: &Natives<'_>,
        sample: &mut Sample<'_>,
        out: &mut MixedStack<'_>,
    ) -> bool {
        let &Natives { address, stack_pointer, frame_pointer, exit_frame, .. } = natives;
        out.native(address, false);
        let Some((_, stack)) = stack_copy(sample.event, sample.attr, sample.symbolizer) else {
            self.write_chain(natives.returns(0), sample, out);
            return true;
        };
        let skipped = stack_pointer.wrapping_sub(self.capture.stack_pointer) as usize;
        let end = exit_frame.map(|end| end.wrapping_sub(stack_pointer));
        let stack = up_to(stack.get(skipped..).unwrap_or_default(), end);
        let registers = registers(frame_pointer, stack_pointer, address.wrapping_sub(1));
        let (is_joined, unwound) = self.write_unwound(&registers, stack, sample, out);
        if is_joined || unwound == Unwound::Complete {
            return true;
        }
        // The copy has ended, as it soon does under deep JavaScript. Node.js itself keeps frame pointers.
        let floor = self.room.frames.last().and_then(|last| last.stack_pointer).unwrap_or(0);
        let last = self.write_chain(natives.returns(floor), sample, out);
        let location = last.map(|last| sample.symbolizer.locate(sample.event.pid, last));
        let file = location.and_then(|last| sample.symbolizer.module(last)?.path().file_name());
        // Only the code that starts a thread is in the C library, and calls JavaScript.
        let starts =
            |name: &&str| file.is_some_and(|it| it.as_encoded_bytes().starts_with(name.as_bytes()));
        exit_frame.is_some() || ["libc.", "libc-", "libpthread", "ld-musl"].iter().any(starts)
    }

    /// Writes the callers of `registers` up to V8's code, and says whether it got there.
    fn write_unwound(
        &mut self,
        registers: &Registers,
        stack: &[u8],
        sample: &mut Sample<'_>,
        out: &mut MixedStack<'_>,
    ) -> (bool, Unwound) {
        self.room.frames.clear();
        let unwound = sample.symbolizer.unwind_frames(
            sample.event.pid,
            registers,
            stack,
            &mut self.room.frames,
        );
        for frame in self.room.frames.iter().skip(1) {
            if self.is_v8(frame.address, sample) {
                return (true, unwound);
            }
            out.native(frame.address, false);
        }
        (false, unwound)
    }

    /// Writes what frame pointers have led to, up to V8's code, and gives the last.
    fn write_chain(
        &self,
        returns: impl Iterator<Item = u64>,
        sample: &mut Sample<'_>,
        out: &mut MixedStack<'_>,
    ) -> Option<u64> {
        let mut last = None;
        for address in returns {
            // Code without frame pointers leads into data.
            let location = sample.symbolizer.locate(sample.event.pid, address);
            if location.is_unknown() || self.is_v8(address, sample) {
                break;
            }
            out.native(address, false);
            last = Some(address);
        }
        last
    }

    fn is_v8(&self, address: u64, sample: &mut Sample<'_>) -> bool {
        self.builtin(address, sample).is_some() || is_generated(address, sample)
    }
}

pub(super) fn is_generated(address: u64, sample: &mut Sample<'_>) -> bool {
    let location = sample.symbolizer.locate(sample.event.pid, address);
    sample.symbolizer.module_as_in_perf(location).is_some_and(Module::is_jit)
}

fn up_to(stack: &[u8], end: Option<u64>) -> &[u8] {
    end.and_then(|end| stack.get(..end as usize)).unwrap_or(stack)
}

fn registers(frame_pointer: u64, stack_pointer: u64, address: u64) -> Registers {
    const BP_SP_IP: u64 = 0b111 << 6;
    Registers::from_perf(Arch::X86_64, BP_SP_IP, [frame_pointer, stack_pointer, address])
}

/// Whether a builtin is a part of the interpreter or only passes a call on.
fn is_plumbing(name: &str) -> bool {
    const PREFIXES: &str = "Interpreter Baseline JSEntry JSRunMicrotasksEntry JSConstruct JSBuiltinsConstruct \
        CEntry AdaptorWith Call Construct FastConstruct FunctionPrototypeCall FunctionPrototypeApply ReflectApply";
    let name = name.strip_prefix("Builtins_").unwrap_or(name);
    PREFIXES.split_ascii_whitespace().any(|prefix| name.starts_with(prefix))
        && !name.starts_with("CallSite")
        || ["Handler", "Trampoline", "Baseline"].iter().any(|part| name.contains(part))
}
