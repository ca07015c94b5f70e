//! Go 1.18 and later, on x86-64.
//!
//! Go's frames are native ones, which its own table names and unwinds. But its runtime, and all C code, run on a
//! thread's system stack, so a copy of that lacks the goroutine that they work for. `walk.h` captures it, and here the
//! two are joined.

mod capture;
mod layout;
mod parked;

use std::cell::RefCell;
use std::rc::Rc;

use perfscope_core::Notice;
use perfscope_symbols::{Arch, Binary, GoTable, NativeFrame, Unwound};

use self::capture::{Capture, Stack};
use self::layout::Layout;
use crate::frames::MixedStack;
use crate::image::Image;
use crate::parked::Parked;
use crate::runtime::{Attach, Detected, Detector, Process, Runtime};
use crate::sample::Sample;

const WALKER: u32 = 2;

pub(crate) const DETECTOR: Detector = Detector { language: "Go", is_library: |_| false, detect };

fn detect(image: &mut Image<'_>) -> Option<Detected> {
    image.binary.go_table().filter(|_| Arch::host() == Arch::X86_64)?;
    let Some(layout) = Layout::of(image.binary) else {
        let text = format!(
            "{} is built by a Go whose runtime perfscope cannot read, so its stacks end where they leave a goroutine",
            image.binary.path().display()
        );
        return Some(Err(Notice::new("runtime_unknown", text)));
    };
    Some(Ok(Box::new(Go { layout, shared: Rc::new((image.binary.share(), Vec::new()).into()) })))
}

#[derive(Clone)]
struct Go {
    layout: Layout,
    /// The program, and room for a sample's frames.
    shared: Rc<RefCell<(Binary, Vec<NativeFrame>)>>,
}

impl Runtime for Go {
    fn for_process(&self) -> Box<dyn Runtime> {
        Box::new(self.clone())
    }

    fn attach(&mut self, _process: Option<Process<'_>>) -> Attach {
        Attach::Walk { walker: WALKER, settings: self.layout.settings() }
    }

    fn names_leaves(&self) -> bool {
        false
    }

    fn parked(&mut self, Process { memory, bias }: Process<'_>) -> Vec<Parked> {
        /// The runtime's own frames above that of the function that `sync` called.
        const INNER_FRAMES: usize = 4;
        let (binary, _) = &mut *self.shared.borrow_mut();
        let Some((semaphores, table)) = semaphores(binary).zip(binary.go_table()) else {
            return Vec::new();
        };
        let is_mutex = |address: &u64| {
            let name = table.function_at(address.wrapping_sub(bias)).map_or(&[][..], |it| it.name);
            let waits: [&[u8]; 3] =
                [b"_SemacquireMutex", b"_SemacquireRWMutex", b"_SemacquireRWMutexR"];
            waits.iter().any(|wait| name.ends_with(wait))
        };
        let read = |[goroutine, address]: [u64; 2]| {
            let mut frames = parked::returns(memory, goroutine.checked_add(self.layout.saved[2])?)?;
            let leaf = frames.iter().take(INNER_FRAMES).position(is_mutex)?;
            frames.drain(..leaf);
            Some(Parked { goroutine, address, frames })
        };
        parked::waiters(memory, semaphores.wrapping_add(bias))
            .into_iter()
            .filter_map(read)
            .collect()
    }

    fn shortfall(&self) -> Option<&'static str> {
        Some("are cut in C code and on the runtime's system stack")
    }

    fn stack(&mut self, sample: &mut Sample<'_>, out: &mut MixedStack<'_>) {
        let (binary, frames) = &mut *self.shared.borrow_mut();
        let capture = sample.captured.and_then(|captured| Capture::parse(captured.words));
        let (Some(capture), Some(table)) = (capture, binary.go_table()) else { return };
        let unwound = sample.native_frames(frames);
        let is_copied = frames.first().is_some_and(|leaf| leaf.stack_pointer.is_some());
        if !is_copied {
            // The kernel's chain passes over the caller of a function that has no frame, and may run on into a
            // goroutine that has been put aside.
            frames.truncate(1);
        }
        frames.iter().for_each(|frame| out.native(frame.address, false));
        let Some(last) = frames.last().filter(|_| !is_copied || unwound != Unwound::Complete)
        else {
            return;
        };
        let (running, pid) = (&capture.running, sample.event.pid);
        let start = Place {
            address: last.address.wrapping_sub((frames.len() > 1).into()),
            stack_pointer: if is_copied {
                last.stack_pointer.unwrap_or(0)
            } else {
                running.stack_pointer
            },
            frame_pointer: if is_copied {
                last.frame_pointer.unwrap_or(0)
            } else {
                running.frame_pointer
            },
        };
        let is_code = |address| !sample.symbolizer.locate(pid, address).is_unknown();
        if !(Joiner { table, bias: sample.process.bias, is_code: &is_code, out })
            .join(start, &capture)
        {
            out.cut();
        }
    }
}

/// The address of `runtime.semtable`: the one variable without initial data that both its users take the address of.
fn semaphores(binary: &mut Binary) -> Option<u64> {
    let mut taken_by = |name: &[u8]| {
        let function = binary.go_table()?.functions().find(|it| it.name == name)?;
        let (address, size) = (function.address, usize::try_from(function.size).ok()?);
        let offset = usize::try_from(binary.offset_of_address(address)?).ok()?;
        let code = binary.bytes().get(offset..)?.get(..size)?;
        Some(parked::addresses_taken(address, code).collect::<Vec<_>>())
    };
    let (waiting, waking) = (taken_by(b"runtime.semacquire1")?, taken_by(b"runtime.semrelease1")?);
    waiting.into_iter().find(|it| waking.contains(it) && binary.offset_of_address(*it).is_none())
}

/// An instruction, with the registers as they are there.
#[derive(Clone, Copy)]
struct Place {
    address: u64,
    stack_pointer: u64,
    frame_pointer: u64,
}

/// Where a walk up one stack ends.
#[derive(Clone, Copy, Eq, PartialEq)]
enum End {
    Outermost,
    /// In `systemstack` or `asmcgocall`.
    Switch,
    /// In `morestack`, which the scheduler may also run on from.
    Growth,
    Lost,
}

struct Joiner<'a, 'b> {
    table: GoTable<'a>,
    bias: u64,
    is_code: &'a dyn Fn(u64) -> bool,
    out: &'a mut MixedStack<'b>,
}

impl Joiner<'_, '_> {
    /// Writes the callers of `start`, and says whether they are all.
    fn join(&mut self, start: Place, capture: &Capture<'_>) -> bool {
        let end = self.walk(start, &capture.running, capture.left.is_some());
        let Some((address, goroutine)) = &capture.left else {
            return matches!(end, End::Outermost | End::Growth);
        };
        let resumed = self.table.function_at(address.wrapping_sub(self.bias));
        let has_switched = resumed.is_some_and(|it| it.name == b"runtime.systemstack_switch");
        match end {
            End::Switch if has_switched => {}
            End::Lost if has_switched => self.out.gap(),
            // A function asks for more stack before it makes its frame. Any other goroutine is the next to run.
            End::Growth if self.frame_size(*address) == Some(0) => self.out.native(*address, false),
            _ => return matches!(end, End::Outermost | End::Growth),
        }
        let &Stack { stack_pointer, frame_pointer, .. } = goroutine;
        self.walk(Place { address: *address, stack_pointer, frame_pointer }, goroutine, false)
            == End::Outermost
    }

    fn walk(&mut self, mut place: Place, stack: &Stack<'_>, has_left: bool) -> End {
        let mut chain = None;
        loop {
            if let Some(end) =
                self.end_at(place.address).filter(|&end| has_left || end != End::Switch)
            {
                return end;
            }
            let size = self.frame_size(place.address).map(u64::from);
            let slot =
                size.filter(|_| chain.is_none()).map(|size| place.stack_pointer.wrapping_add(size));
            let next = match slot.and_then(|slot| Some((slot, stack.word(slot)?))) {
                // There is no frame yet, or only the saved frame pointer.
                Some((slot, next)) => {
                    if slot != place.stack_pointer {
                        place.frame_pointer = stack.word(place.stack_pointer).unwrap_or(0);
                    }
                    place.stack_pointer = slot.wrapping_add(8);
                    Some(next)
                }
                None if size == Some(0) => None,
                None => chain.get_or_insert_with(|| stack.returns(place.frame_pointer)).next(),
            };
            let Some(next) = next.filter(|&next| (self.is_code)(next)) else { return End::Lost };
            self.out.native(next, false);
            place.address = next.wrapping_sub(1);
        }
    }

    fn end_at(&self, address: u64) -> Option<End> {
        let function = self.table.function_at(address.wrapping_sub(self.bias))?;
        match function.name.strip_prefix(b"runtime.").filter(|_| function.is_assembly)? {
            name if function.is_outermost || name == b"mcall" => Some(End::Outermost),
            b"systemstack" | b"asmcgocall" => Some(End::Switch),
            b"morestack" => Some(End::Growth),
            _ => None,
        }
    }

    fn frame_size(&self, address: u64) -> Option<u32> {
        self.table.frame_size(address.wrapping_sub(self.bias))
    }
}
