//! CPython 3.9 to 3.14.
//!
//! Its frames are on the heap, so `walk.h` follows them at each sample and sends each code object's names the first
//! time that it sees it. Here they are named, and put among the native frames.

mod code;
mod layout;
mod lines;
mod splice;

use std::cell::RefCell;
use std::rc::Rc;

use perfscope_core::{Language, Notice};
use perfscope_symbols::{Location, NativeFrame, Unwound};
use rustc_hash::FxHashMap;

use self::code::Code;
use self::layout::Layout;
use self::splice::{Native, Role};
use crate::frames::{FrameNumber, MixedStack};
use crate::image::Image;
use crate::memory::Memory;
use crate::runtime::{Attach, Detected, Detector, Process, Runtime};
use crate::sample::Sample;

const WALKER: u32 = 1;
const MAX_CACHED: usize = 1 << 17;

pub(crate) const DETECTOR: Detector =
    Detector { language: "Python", is_library: |name| name.starts_with(b"libpython"), detect };

fn detect(image: &mut Image<'_>) -> Option<Detected> {
    // A program that links to libpython may have copies of its variables, but not of its functions.
    let eval = image.export("_PyEval_EvalFrameDefault").or(image.export("PyEval_EvalFrameEx"))?;
    let has = |name| image.export(name).is_some();
    let minor = match image.export("Py_Version").and_then(|address| image.u32(address)) {
        Some(version) => Some(u64::from(version >> 16 & 0xff)),
        None if has("PyGC_Enable") => Some(10),
        None => has("PyCMethod_New").then_some(9),
    };
    let layout =
        || Layout::of(minor?, image, image.export("_PyRuntime")?, image.export("PyCode_Type")?);
    let Some(layout) = layout() else {
        let version = minor.map_or("older than 3.9".into(), |minor| format!("3.{minor}"));
        let text = format!(
            "stacks have no Python frames: {} is a build of Python {version} that perfscope cannot read; \
             it reads the releases from 3.9 to 3.14, and with 3.12 or later `python -X perf` names functions too",
            image.binary.path().display()
        );
        return Some(Err(Notice::new("runtime_unknown", text)));
    };
    Some(Ok(Box::new(Python { layout, eval, shared: Rc::default() })))
}

#[derive(Clone)]
struct Python {
    layout: Layout,
    /// The address of the interpreter's loop in its file.
    eval: u64,
    shared: Rc<RefCell<Shared>>,
}

/// What the processes of one build have in common.
#[derive(Default)]
struct Shared {
    /// By a code object's key and a position. `None` is for a frame that Python itself never shows.
    numbers: FxHashMap<[u64; 2], Option<FrameNumber>>,
    roles: FxHashMap<Location, Role>,
    frames: Vec<NativeFrame>,
    natives: Vec<Native>,
    anchors: Vec<u64>,
    places: Vec<usize>,
}

impl Runtime for Python {
    fn for_process(&self) -> Box<dyn Runtime> {
        Box::new(self.clone())
    }

    fn attach(&mut self, _process: Option<Process<'_>>) -> Attach {
        Attach::Walk { walker: WALKER, settings: self.layout.settings() }
    }

    fn stack(&mut self, sample: &mut Sample<'_>, out: &mut MixedStack<'_>) {
        let Some(captured) = sample.captured else { return };
        let pairs: &[[u64; 2]] = captured.words.as_chunks().0;
        if pairs.iter().all(|[key, _]| *key == 0) {
            return;
        }
        let shared = &mut *self.shared.borrow_mut();
        let is_complete = sample.native_frames(&mut shared.frames) == Unwound::Complete;
        self.find_roles(sample, shared);
        let Shared { numbers, frames, natives, anchors, places, .. } = shared;
        let groups = pairs.split_inclusive(|[key, _]| *key == 0);
        anchors.clear();
        anchors.extend(groups.clone().map(|group| match group {
            [.., [0, anchor]] => *anchor,
            _ => 0,
        }));
        let kept = splice::place(natives, is_complete && !captured.is_cut, anchors, places);
        let mut groups = places.iter().zip(groups).peekable();
        for index in 0..=kept {
            while let Some((_, group)) = groups.next_if(|(place, _)| **place <= index) {
                for &pair in group.iter().filter(|[key, _]| *key != 0) {
                    let number = numbers.get(&pair).copied().unwrap_or_else(|| {
                        let number = self.name(pair, sample, out);
                        if numbers.len() >= MAX_CACHED {
                            numbers.clear();
                        }
                        // A description that was lost is sent again.
                        numbers.extend(sample.descriptions.get(pair[0]).map(|_| (pair, number)));
                        number
                    });
                    number.into_iter().for_each(|number| out.language(number));
                }
            }
            // What lies outside the last Python frame that was read would pass for its caller.
            if index == kept || captured.is_cut && groups.peek().is_none() {
                break;
            }
            out.native(frames[index].address, natives[index].0 != Role::Work);
        }
        if captured.is_cut || !is_complete {
            out.cut();
        }
    }
}

impl Python {
    fn find_roles(&self, sample: &mut Sample<'_>, shared: &mut Shared) {
        let (pid, symbolizer) = (sample.event.pid, &mut *sample.symbolizer);
        let eval = symbolizer.locate(pid, self.eval.wrapping_add(sample.process.bias));
        if shared.roles.len() >= MAX_CACHED {
            shared.roles.clear();
        }
        shared.natives.clear();
        for (depth, frame) in shared.frames.iter().enumerate() {
            let location = symbolizer.locate(pid, frame.address.wrapping_sub((depth > 0).into()));
            let role = match location.is_in_module_of(eval) {
                true => *shared
                    .roles
                    .entry(location)
                    .or_insert_with(|| Role::of(symbolizer.resolve(location).function().name())),
                false => Role::Work,
            };
            shared.natives.push((role, frame.stack_pointer));
        }
    }

    fn name(
        &self,
        [key, position]: [u64; 2],
        sample: &Sample<'_>,
        out: &mut MixedStack<'_>,
    ) -> Option<FrameNumber> {
        let description = sample.descriptions.get(key).unwrap_or_default();
        let code = Code { layout: &self.layout, description, memory: sample.process.memory };
        let Some(name) = code.name() else { return Some(out.unnamed(Language::Python)) };
        let file = code.file().unwrap_or_default();
        // From 3.13 a frame of this name and file stands under each `__init__`, to check what that returns.
        (name != "__init__" || file != name).then(|| {
            out.number(Language::Python, &name, &file, code.line(position as i64).unwrap_or(0))
        })
    }
}
