//! Address spaces over time, and the names of their addresses.

mod blocked;
mod builder;
mod content;
mod files;
mod frame_rule;
mod guide;

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustc_hash::FxHashMap;

pub use self::builder::SymbolizerBuilder;
use self::content::Content;
use self::files::Files;
use self::guide::Modules;
use crate::frame::Detail;
use crate::jit::{self, Jits};
use crate::kernel::{self, Kernel};
use crate::location::ModuleId;
use crate::notices::Notices;
use crate::process::address_space::{AddressSpace, Region};
use crate::process::mapping::{is_loaded, read_maps};
use crate::unwind::Unwinder;
use crate::{
    Arch, Binary, BuildId, Error, Frame, Frames, Location, Mapping, Module, NativeFrame, Notice,
    Registers, Unwound,
};

/// The pid that recordings give to the mappings of the kernel and its modules.
const KERNEL_PID: u32 = u32::MAX;
/// A process is still sampled in the kernel, with its user stack, after its exit record.
const MAX_EXITED: usize = 1024;
const MAX_CACHED_FRAMES: usize = 400_000;
/// The binaries of a recording whose DWARF is unpacked ahead of time.
const MAX_EARLY_DWARF: u8 = 4;

/// Follows the mappings of processes, and names and unwinds their addresses.
///
/// Feed it [`map`](Self::map), [`fork`](Self::fork), [`exec`](Self::exec) and [`exit`](Self::exit)
/// in the order of their times. [`locate`](Self::locate) then turns an address into a [`Location`]
/// at once, and [`resolve`](Self::resolve) names that at any later time. Pids are those of
/// processes, not of threads.
pub struct Symbolizer {
    arch: Arch,
    detail: Detail,
    processes: FxHashMap<u32, Process>,
    exited: VecDeque<u32>,
    files: Files,
    jits: Jits,
    kernel: Kernel,
    unwinder: Unwinder,
    /// Buffers for `unwind_frames`.
    walked: (Vec<u64>, Vec<[Option<u64>; 2]>),
    early_dwarf_left: u8,
    resolved: FxHashMap<Location, Frames>,
    unknown: Frames,
    notices: Notices,
}

impl std::fmt::Debug for Symbolizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Symbolizer").finish_non_exhaustive()
    }
}

#[derive(Default)]
struct Process {
    space: AddressSpace,
    jit: Option<ModuleId>,
    /// The first file that it mapped.
    program: Option<ModuleId>,
    has_exited: bool,
}

impl Symbolizer {
    /// Options, to make one from.
    pub fn builder() -> SymbolizerBuilder {
        SymbolizerBuilder::default()
    }

    fn new(options: SymbolizerBuilder) -> Self {
        let search = options
            .symfs
            .into_iter()
            .fold(options.search.unwrap_or_default(), |search, symfs| search.symfs(symfs));
        Self {
            arch: options.arch,
            detail: options.detail,
            processes: FxHashMap::default(),
            exited: VecDeque::new(),
            files: Files::new(options.live, search, options.memory_limit),
            jits: Jits::new(options.live, options.memory_limit),
            kernel: Kernel::new(options.live, options.kallsyms),
            unwinder: Unwinder::default(),
            walked: Default::default(),
            early_dwarf_left: if options.detail.inlines && !options.live {
                MAX_EARLY_DWARF
            } else {
                0
            },
            resolved: FxHashMap::default(),
            unknown: Frames::unknown(),
            notices: Notices::default(),
        }
    }

    /// The instruction set of the samples, for [`Registers::from_perf`].
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// A process has mapped something, in place of whatever was there. Pid `u32::MAX` stands for
    /// the kernel and its modules in a recording.
    pub fn map(&mut self, pid: u32, mapping: &Mapping) {
        if pid == KERNEL_PID {
            return self.kernel.map(mapping);
        }
        let is_memory = mapping.is_anonymous() || jit::is_dump(mapping);
        let content = if is_memory { Content::Other } else { self.files.content(pid, mapping) };
        let mapping = match content {
            Content::Member(offset) => &mapping.of_member(offset),
            Content::Other if self.is_moved_code(pid, mapping) => return,
            _ => mapping,
        };
        let process = self.processes.entry(pid).or_default();
        if process.has_exited {
            *process = Process::default();
        }
        let (module, offset) = if content == Content::Other {
            let module = *process
                .jit
                .get_or_insert_with(|| self.jits.add(pid, None, self.files.container_of(pid)));
            if jit::is_dump(mapping) {
                self.jits.set_dump(module, mapping.path());
            }
            (
                if is_memory { module } else { self.jits.image(module, mapping.path()) },
                mapping.start(),
            )
        } else {
            let (module, is_found_at_last) = self.files.add(pid, mapping);
            if is_found_at_last {
                self.resolved.clear();
                self.unwinder.forget();
            }
            process.program.get_or_insert(module);
            (module, mapping.file_offset())
        };
        process.space.insert(Region { start: mapping.start(), end: mapping.end(), offset, module });
        self.close_idle_files();
    }

    /// Whether new memory takes the place of the code of a file that is still loaded, and so is a copy of that code.
    /// No record says when a library is unloaded, but the program never is.
    fn is_moved_code(&mut self, pid: u32, memory: &Mapping) -> bool {
        let Some(process) = self.processes.get(&pid).filter(|it| !it.has_exited) else {
            return false;
        };
        let ends = [memory.start(), memory.end().saturating_sub(1)];
        let mut modules =
            ends.into_iter().filter_map(|end| Some(process.space.region(end)?.module));
        let live = self.files.live;
        modules.any(|id| {
            let Some(module) = self.files.module(id) else { return false };
            live.then(|| is_loaded(pid, module.path()))
                .flatten()
                .unwrap_or(process.program == Some(id))
        })
    }

    fn close_idle_files(&mut self) {
        if self.files.holds_too_many() {
            let living = self.processes.values().filter(|process| !process.has_exited);
            self.files.close_idle(&living.flat_map(|process| process.space.modules()).collect());
        }
    }

    /// A new process starts with its parent's mappings, and none of an earlier holder of its pid.
    /// For a new thread, whose pids are equal, nothing happens.
    pub fn fork(&mut self, parent_pid: u32, child_pid: u32) {
        if parent_pid == child_pid {
            return;
        }
        self.exec(child_pid);
        let Some(parent) = self.processes.get(&parent_pid) else { return };
        let mut child =
            Process { space: parent.space.clone(), program: parent.program, ..Process::default() };
        if let Some(inherited) = parent.jit {
            let own = self.jits.add(child_pid, Some(inherited), self.files.container_of(child_pid));
            child.space.replace_module(inherited, own);
            child.jit = Some(own);
        }
        self.processes.insert(child_pid, child);
    }

    /// A process has started another program, and lost its mappings.
    pub fn exec(&mut self, pid: u32) {
        if let Some(Process { jit: Some(jit), has_exited: false, .. }) = self.processes.remove(&pid)
        {
            self.jits.end(jit, &self.files.search, &mut self.notices);
        }
    }

    /// The last thread of a process has ended. Its locations keep their names.
    pub fn exit(&mut self, pid: u32) {
        let Some(process) = self.processes.get_mut(&pid).filter(|process| !process.has_exited)
        else {
            return;
        };
        process.has_exited = true;
        if let Some(jit) = process.jit {
            self.jits.end(jit, &self.files.search, &mut self.notices);
        }
        self.exited.retain(|&earlier| earlier != pid);
        self.exited.push_back(pid);
        if self.exited.len() > MAX_EXITED
            && let Some(oldest) = self.exited.pop_front()
            && self.processes.get(&oldest).is_some_and(|process| process.has_exited)
        {
            self.processes.remove(&oldest);
        }
    }

    /// Maps all the code that a running process has now. Call it after enabling events, so that
    /// nothing falls between the two.
    pub fn scan_process(&mut self, pid: u32) -> Result<(), Error> {
        read_maps(pid)?.iter().for_each(|mapping| self.map(pid, mapping));
        Ok(())
    }

    /// Whether anything is known of a process's mappings.
    pub fn knows_process(&self, pid: u32) -> bool {
        self.processes.contains_key(&pid)
    }

    /// Gives the build id for mappings of `path` that have none, as perf.data's table does.
    /// The kernel's path is `[kernel.kallsyms]`.
    pub fn expect_build_id(&mut self, path: impl AsRef<[u8]>, build_id: BuildId) {
        self.files.expected.insert(OsStr::from_bytes(path.as_ref()).into(), build_id);
    }

    /// Gives a recording's `uname -r`. If it has no build ids, as when it came through a pipe, an
    /// equal release lets the running kernel's names and vDSO be used.
    pub fn expect_kernel_release(&mut self, release: &str) {
        self.files.same_release |=
            release.as_bytes() == rustix::system::uname().release().to_bytes();
        self.kernel.recorded_release = Some(release.to_owned());
    }

    /// Gives the text of `/proc/kallsyms` that a recording carries, as trace.dat does.
    pub fn expect_kallsyms(&mut self, text: std::sync::Arc<[u8]>) {
        self.kernel.recorded_kallsyms = Some(text);
    }

    /// The kernel has made new code, such as a BPF program: a KSYMBOL record.
    pub fn kernel_symbol_added(&mut self, address: u64, len: u32, name: &[u8]) {
        self.kernel.announce(address, len, name);
    }

    /// That code is gone. Its locations keep their names.
    pub fn kernel_symbol_removed(&mut self, address: u64) {
        self.kernel.withdraw(address);
    }

    /// Where a user address lies now. No file is read.
    #[inline]
    pub fn locate(&self, pid: u32, address: u64) -> Location {
        self.processes
            .get(&pid)
            .and_then(|process| process.space.locate(address))
            .unwrap_or(Location::unknown(address))
    }

    /// Whether any process has had a jitdump, without which [`as_of`](Self::as_of) changes nothing.
    #[inline]
    pub fn has_jitdump(&self) -> bool {
        self.jits.has_dump
    }

    /// A location that keeps the name which it had at a time of `CLOCK_MONOTONIC`, whatever code is put there later.
    /// That takes a jitdump, as a perf map has no times.
    pub fn as_of(&mut self, location: Location, time_ns: u64) -> Location {
        let version = self.jits.version(location, time_ns, &self.files.search, &mut self.notices);
        Location { version, ..location }
    }

    /// Where a kernel address lies now. No file is read.
    #[inline]
    pub fn locate_kernel(&self, address: u64) -> Location {
        self.kernel.locate(address)
    }

    /// The functions at a location, innermost inline first. Answers are cached.
    pub fn resolve(&mut self, location: Location) -> Frames {
        if let Some(frames) = self.resolved.get(&location) {
            return frames.clone();
        }
        let detail = self.detail;
        if location.module.jit_index().is_some() {
            // Not cached, as the runtime may name the address later.
            let frame = self.jits.find(
                location.module,
                (location.offset, location.version),
                &self.files.search,
                &mut self.notices,
            );
            let frame = frame.map(|frame| {
                if detail.lines { frame } else { Frame { file: None, line: 0, ..frame } }
            });
            return frame.map_or_else(|| self.unknown.clone(), Frames::single);
        }
        let frames = if location.is_kernel() {
            let (kernel, mut context) = self.kernel();
            kernel.resolve(location, detail, &mut context)
        } else {
            self.with_binary(location, |binary, address| binary.frames(address, detail))
        };
        if self.resolved.len() >= MAX_CACHED_FRAMES {
            self.resolved.clear();
        }
        self.resolved
            .entry(location)
            .or_insert(frames.unwrap_or_else(|| self.unknown.clone()))
            .clone()
    }

    /// The module that a location lies in. Generated code has one only if a perf map or a jitdump exists for it.
    pub fn module(&mut self, location: Location) -> Option<&Module> {
        if location.is_kernel() {
            let detail = self.detail;
            let (kernel, mut context) = self.kernel();
            return Some(kernel.module(location, detail, &mut context));
        }
        if location.module.jit_index().is_some() {
            return self.jits.existing_module(
                location.module,
                &self.files.search,
                &mut self.notices,
            );
        }
        self.files.module(location.module)
    }

    /// The same as perf gives it: all generated code lies in `/tmp/perf-PID.map`, even if there is no such file.
    pub fn module_as_in_perf(&mut self, location: Location) -> Option<&Module> {
        match location.module.jit_index() {
            Some(_) => self.jits.module(location.module),
            None => self.module(location),
        }
    }

    /// A location's virtual address in its file, as `addr2line` and `objdump` take it. `None` if
    /// the file is not to be had. For the kernel it is the address that was sampled.
    pub fn virtual_address(&mut self, location: Location) -> Option<u64> {
        if location.is_kernel() {
            Some(self.kernel.address(location))
        } else {
            self.with_binary(location, |_, address| address)
        }
    }

    /// The file that a user location lies in, to disassemble or copy it, even if it has been deleted.
    pub fn binary(&mut self, location: Location) -> Option<&mut Binary> {
        self.files.binary(location.module, &mut self.notices)
    }

    /// The address of a kernel function or variable.
    pub fn kernel_address_of(&mut self, name: &str) -> Option<u64> {
        let detail = self.detail;
        let (kernel, mut context) = self.kernel();
        kernel.address_of(name, detail, &mut context)
    }

    /// Unwinds a sample's copy of the stack, which starts at the stack pointer.
    ///
    /// It appends the program counter and then each return address to `out`, like a call chain
    /// from the kernel: name all but the first through [`Location::caller`]. To make that hold, an
    /// address that a signal interrupted is given one byte late.
    pub fn unwind(
        &mut self,
        pid: u32,
        registers: &Registers,
        stack: &[u8],
        out: &mut Vec<u64>,
    ) -> Unwound {
        let Some(process) = self.processes.get(&pid) else {
            out.extend(registers.program_counter());
            return Unwound::Cut;
        };
        if process
            .jit
            .is_some_and(|jit| self.jits.read_tables(jit, &self.files.search, &mut self.notices))
        {
            self.unwinder.forget_generated();
        }
        let mut modules = Modules {
            arch: self.arch,
            files: &mut self.files,
            jits: &self.jits,
            notices: &mut self.notices,
            early_dwarf_left: &mut self.early_dwarf_left,
        };
        let unwound = self.unwinder.unwind(&process.space, registers, stack, out, &mut modules);
        unwound.unwrap_or(Unwound::Cut)
    }

    /// As [`unwind`](Self::unwind), with each frame's place on the stack.
    pub fn unwind_frames(
        &mut self,
        pid: u32,
        registers: &Registers,
        stack: &[u8],
        out: &mut Vec<NativeFrame>,
    ) -> Unwound {
        let (mut addresses, mut trail) = std::mem::take(&mut self.walked);
        trail.push([registers.stack_pointer(), registers.frame_pointer()]);
        self.unwinder.trail = Some(trail);
        let unwound = self.unwind(pid, registers, stack, &mut addresses);
        let mut trail = self.unwinder.trail.take().unwrap_or_default();
        out.extend(addresses.drain(..).zip(trail.drain(..)).map(
            |(address, [stack_pointer, frame_pointer])| NativeFrame {
                address,
                stack_pointer,
                frame_pointer,
            },
        ));
        self.walked = (addresses, trail);
        unwound
    }

    /// What the user should know, such as why some frames have no names. Each is given once.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.notices.take()
    }

    fn with_binary<T>(
        &mut self,
        location: Location,
        ask: impl FnOnce(&mut Binary, u64) -> T,
    ) -> Option<T> {
        let binary = self.files.binary(location.module, &mut self.notices)?;
        let answer = binary.address_of_offset(location.offset).map(|address| ask(binary, address));
        self.files.account(location.module, &mut self.notices);
        self.close_idle_files();
        answer
    }

    fn kernel(&mut self) -> (&mut Kernel, kernel::Context<'_>) {
        (
            &mut self.kernel,
            kernel::Context {
                search: &self.files.search,
                expected: &self.files.expected,
                notices: &mut self.notices,
            },
        )
    }
}

const _: () = {
    const fn is_send<T: Send>() {}
    is_send::<Symbolizer>();
};
