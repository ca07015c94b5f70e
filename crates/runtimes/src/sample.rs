//! What a runtime knows of one sample.

use perfscope_core::attr::{flag, sample};
use perfscope_core::{Attr, Event, Privilege};
use perfscope_symbols::{NativeFrame, Registers, Symbolizer, Unwound};

use crate::runtime::Process;
use crate::walker::Descriptions;

pub(crate) struct Sample<'a> {
    pub(crate) event: &'a Event<'a>,
    pub(crate) attr: &'a Attr,
    /// What the runtime's walker put, at the moment of the sample.
    pub(crate) captured: Option<Captured<'a>>,
    /// What the walkers have described so far.
    pub(crate) descriptions: &'a Descriptions,
    pub(crate) process: Process<'a>,
    /// It knows this process's mappings as of the sample.
    pub(crate) symbolizer: &'a mut Symbolizer,
}

#[derive(Clone, Copy)]
pub(crate) struct Captured<'a> {
    pub(crate) words: &'a [u64],
    /// Whether the walk stopped before the outermost frame.
    pub(crate) is_cut: bool,
}

impl Sample<'_> {
    /// Fills `out` with the native frames, leaf first: by unwinding the copy, or else as the kernel followed frame
    /// pointers, and then with no stack addresses.
    pub(crate) fn native_frames(&mut self, out: &mut Vec<NativeFrame>) -> Unwound {
        out.clear();
        let Some((registers, stack)) = stack_copy(self.event, self.attr, self.symbolizer) else {
            let (symbolizer, pid) = (&*self.symbolizer, self.event.pid);
            // Code without frame pointers leads into data.
            let is_code = |&address: &u64| !symbolizer.locate(pid, address).is_unknown();
            out.extend(user_chain(self.event).take_while(is_code).map(NativeFrame::at));
            return Unwound::Complete;
        };
        self.symbolizer.unwind_frames(self.event.pid, &registers, stack, out)
    }
}

/// The user registers and the copy of the stack, which starts at their stack pointer. Only DWARF stacks have them.
pub(crate) fn stack_copy<'a>(
    event: &Event<'a>,
    attr: &Attr,
    symbolizer: &Symbolizer,
) -> Option<(Registers, &'a [u8])> {
    let details = event.details();
    let values = details.user_registers.iter();
    (values.len() > 0).then(|| {
        (Registers::from_perf(symbolizer.arch(), attr.sample_regs_user, values), details.user_stack)
    })
}

pub(crate) fn takes_user_stack(attr: &Attr) -> bool {
    attr.samples(sample::STACK_USER)
        || attr.samples(sample::CALLCHAIN) && !attr.has(flag::EXCLUDE_CALLCHAIN_USER)
}

/// The user part of the kernel's call chain.
pub(crate) fn user_chain<'a>(event: &Event<'a>) -> impl Iterator<Item = u64> + use<'a> {
    let is_earlier = |&word: &u64| Privilege::from_callchain_marker(word) != Some(Privilege::User);
    event.callchain.iter().skip_while(is_earlier).skip(1)
}
