//! HotSpot 17, 21 and 25, on x86-64.
//!
//! Its frames are on the native stack, but code is freed and classes are unloaded. So `walk.h` follows them at each
//! sample, and sends each method's names, and what is inlined at each site, the first time that it sees them. Here they
//! are named, and the native frames are put around them.

mod capture;
mod layout;
mod method;
mod names;
mod natives;
mod stubs;
mod tables;

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

use perfscope_core::Notice;
use perfscope_symbols::{Arch, NativeFrame};

use self::capture::Step;
use self::layout::{CALL_RETURN, Layout, Vm};
use self::names::Names;
use self::natives::Natives;
use self::stubs::{Library, Stubs};
use self::tables::{EXPORTS, Tables};
use crate::frames::MixedStack;
use crate::image::Image;
use crate::runtime::{Attach, Detected, Detector, Process, Runtime};
use crate::sample::Sample;

const WALKER: u32 = 3;
/// How often a starting JVM's tables may make no sense before it counts as unknown.
const MAX_ATTEMPTS: u32 = 500;
/// How often its memory may be unreadable before that is told. News of a process's end comes a little late.
const MAX_FAILURES: u32 = 4;

pub(crate) const DETECTOR: Detector =
    Detector { language: "Java", is_library: |name| name.starts_with(b"libjvm.so"), detect };

fn detect(image: &mut Image<'_>) -> Option<Detected> {
    image.export(EXPORTS[0])?;
    let exports = EXPORTS.iter().map(|name| image.export(name)).collect::<Option<Vec<_>>>();
    let exports =
        exports.and_then(|it| it.try_into().ok()).filter(|_| Arch::host() == Arch::X86_64);
    let Some(exports) = exports else { return Some(Err(unknown(image.binary.path(), None))) };
    let library = Library::new(image.binary.share());
    Some(Ok(Box::new(HotSpot {
        path: image.binary.path().into(),
        exports,
        shared: Rc::new(Shared { library, names: Names::default(), frames: Vec::new() }.into()),
        start_mark: None,
        attempts: 0,
        failures: 0,
        vm: None,
        stubs: Stubs::default(),
    })))
}

fn unknown(path: &Path, release: Option<&str>) -> Notice {
    let release = release.map_or(String::new(), |it| format!(" {}", it.escape_default()));
    let text = format!(
        "stacks have no Java frames: {} is a build of HotSpot{release} that perfscope cannot read; it reads 17, 21 \
         and 25 on x86-64, and from 17 `-XX:+PreserveFramePointer` and `jcmd PID Compiler.perfmap` name methods too",
        path.display()
    );
    Notice::new("runtime_unknown", text)
}

#[derive(Clone)]
struct HotSpot {
    path: Rc<Path>,
    /// The addresses of [`EXPORTS`] in the file.
    exports: [u64; EXPORTS.len()],
    shared: Rc<RefCell<Shared>>,
    /// The address of [`CALL_RETURN`]. Until that is set, the tables may be half filled.
    start_mark: Option<u64>,
    attempts: u32,
    failures: u32,
    vm: Option<Rc<Vm>>,
    stubs: Stubs,
}

/// What the processes of one build have in common.
struct Shared {
    library: Library,
    names: Names,
    frames: Vec<NativeFrame>,
}

impl Runtime for HotSpot {
    fn for_process(&self) -> Box<dyn Runtime> {
        Box::new(self.clone())
    }

    fn attach(&mut self, process: Option<Process<'_>>) -> Attach {
        if let (None, Some(process)) = (&self.vm, process) {
            match self.read(process) {
                Ok(vm) => self.vm = vm.map(Rc::new),
                Err(notice) => return Attach::Never(notice),
            }
        }
        self.vm
            .as_ref()
            .map_or(Attach::Later, |vm| Attach::Walk { walker: WALKER, settings: vm.settings() })
    }

    fn stack(&mut self, sample: &mut Sample<'_>, out: &mut MixedStack<'_>) {
        let (Some(vm), Some(captured)) = (&self.vm, sample.captured) else { return };
        let Shared { library, names, frames } = &mut *self.shared.borrow_mut();
        let (mut natives, layout) = (Natives { code: &vm.code, frames }, &vm.layout.methods);
        let mut steps = capture::steps(captured.words);
        while let Some(step) = steps.next() {
            match step {
                Step::Start { stack_pointer, is_guess } => {
                    if !natives.innermost(stack_pointer, sample, out) {
                        if is_guess || stack_pointer == 0 {
                            return out.cut();
                        }
                        out.gap();
                    }
                }
                Step::Method(pair) => {
                    names.method(pair, layout, sample, out);
                }
                Step::Site(key) => names.site(key, layout, sample, out),
                Step::Stub { name, address } => {
                    let number = self.stubs.number([name, address], library, sample.process, out);
                    out.language(number);
                }
                Step::Entry { frame_pointer, end } => {
                    let chain = steps.clone().map_while(|step| match step {
                        Step::Native(address) => Some(address),
                        _ => None,
                    });
                    natives.callers([frame_pointer, end], chain, sample, out);
                }
                Step::Native(_) => {}
            }
        }
        if captured.is_cut {
            out.cut();
        }
    }
}

impl HotSpot {
    /// `None` while the JVM starts.
    fn read(&mut self, Process { memory, bias }: Process<'_>) -> Result<Option<Vm>, Notice> {
        if memory.u32(bias).is_none() {
            self.failures += 1;
            if self.failures < MAX_FAILURES {
                return Ok(None);
            }
            let text = "stacks have no Java frames: the JVM has ended, or its memory cannot be read; \
                        that takes root or CAP_SYS_PTRACE";
            return Err(Notice::new("language_frames_unavailable", text));
        }
        let exports = self.exports.map(|address| address.wrapping_add(bias));
        let find_mark = || Tables::read(memory, exports)?.get(CALL_RETURN).filter(|&it| it != 0);
        self.start_mark = self.start_mark.or_else(find_mark);
        let mark = self.start_mark.and_then(|address| memory.u64(address));
        if mark == Some(0) {
            return Ok(None);
        }
        let tables = mark.and_then(|_| Tables::read(memory, exports));
        let release = tables.as_ref().and_then(|tables| layout::release(tables, memory));
        let refusal = || unknown(&self.path, release.as_deref());
        let mut vm = None;
        if let (Some(tables), Some(release)) = (&tables, &release) {
            vm = Vm::of(Layout::of(tables, release).ok_or_else(refusal)?, tables, memory);
        }
        self.attempts += 1;
        if vm.is_none() && self.attempts >= MAX_ATTEMPTS { Err(refusal()) } else { Ok(vm) }
    }
}
