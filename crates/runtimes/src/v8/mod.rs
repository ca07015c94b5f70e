//! V8 as Node.js 20, 22 and 24 have it, on x86-64.
//!
//! Its frames are on the thread's stack, but what names them is on a heap that moves. So `walk.h` follows them at each
//! sample, and describes each function and each optimized code the first time that it sees it. Here they are named,
//! and the C++ around them is unwound.

mod capture;
mod file;
mod function;
mod inlines;
mod layout;
mod maglev;
mod names;
mod natives;

use std::cell::RefCell;
use std::rc::Rc;

use perfscope_core::Language;
use perfscope_symbols::Location;

use self::capture::{Capture, Kind, Step};
use self::layout::Layout;
use self::names::Names;
use self::natives::{Builtins, Room, Writer, is_generated};
use crate::frames::MixedStack;
use crate::image::Image;
use crate::runtime::{Attach, Detected, Detector, Process, Runtime};
use crate::sample::{Sample, stack_copy, user_chain};

const WALKER: u32 = 4;

pub(crate) const DETECTOR: Detector =
    Detector { language: "JavaScript", is_library: |name| name.starts_with(b"libnode."), detect };

fn detect(image: &mut Image<'_>) -> Option<Detected> {
    let found = file::read(image)?;
    Some(found.map(|(layout, builtins)| {
        Box::new(V8 { layout, builtins, home: None, shared: Rc::default() }) as Box<dyn Runtime>
    }))
}

#[derive(Clone)]
struct V8 {
    layout: Layout,
    builtins: Builtins,
    /// Where this process has the builtins of its file.
    home: Option<Location>,
    shared: Rc<RefCell<(Names, Room)>>,
}

impl Runtime for V8 {
    fn for_process(&self) -> Box<dyn Runtime> {
        Box::new(self.clone())
    }

    fn attach(&mut self, _process: Option<Process<'_>>) -> Attach {
        Attach::Walk { walker: WALKER, settings: self.layout.settings() }
    }

    fn stack(&mut self, sample: &mut Sample<'_>, out: &mut MixedStack<'_>) {
        let Some(captured) = sample.captured else { return };
        let leaf = match stack_copy(sample.event, sample.attr, sample.symbolizer) {
            Some((registers, _)) => registers.program_counter(),
            None => user_chain(sample.event).next(),
        };
        let (Some(capture), Some(leaf)) = (Capture::parse(captured.words), leaf) else { return };
        let address = self.builtins.address.wrapping_add(sample.process.bias);
        let home = self.home.unwrap_or_else(|| sample.symbolizer.locate(sample.event.pid, address));
        if home.is_unknown() {
            return;
        }
        self.home = Some(home);
        let (names, room) = &mut *self.shared.borrow_mut();
        let mut natives = Writer { capture: &capture, builtins: self.builtins, home, room };
        let is_running =
            |step: Step<'_>| matches!(step, Step::Frame { address, .. } if address == leaf);
        let is_named = capture.steps().next().is_some_and(is_running);
        if !is_named {
            natives.write_innermost(leaf, sample, out);
        }
        let mut is_whole = !captured.is_cut;
        for (index, step) in capture.steps().enumerate() {
            let (kind, mut address, key) = match step {
                Step::Frame { kind, address, key } => (kind, address, key),
                Step::Natives(callers) => {
                    is_whole &= natives.write_callers(&callers, sample, out);
                    continue;
                }
            };
            if address == 0 && index == usize::from(is_named) && kind == Kind::Stub {
                address = natives.frameless_caller(leaf, sample).unwrap_or(0);
            }
            if matches!(kind, Kind::Stub | Kind::Function)
                && !natives.write_builtin(address, sample, out)
                && is_generated(address, sample)
            {
                match kind {
                    Kind::Stub => out.native(address, false),
                    // Code that was not found may have inlined something.
                    _ => {
                        let unnamed = out.unnamed(Language::JavaScript);
                        out.language(unnamed);
                    }
                }
            }
            if kind != Kind::Stub {
                let inside = address.wrapping_sub((index > 0 || !is_named).into());
                names.write((kind, key, inside), &self.layout, sample, out);
            }
        }
        if !is_whole {
            out.cut();
        }
    }
}
