//! A process's `malloc` and its kin, seen through uprobes.

mod calls;
mod engine;
mod entry_points;
#[cfg(feature = "bpf")]
mod in_kernel;
mod matcher;
mod place_word;
mod places;
mod shape;
#[cfg(feature = "bpf")]
mod teacher;
mod told;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use perfscope_core::{EventKind, EventRequest, Result, StackRequest, Target};

pub(crate) use self::calls::HeapChange;
pub(crate) use self::engine::HeapEngine;
pub(crate) use self::matcher::{HeapGap, HeapMatcher};
pub(super) use self::places::resolve;
pub(crate) use self::told::{Step, Told};
use super::file::{self, CodeFile, Root};
use super::target_code::TargetCode;

/// The names of the three events, by which recordings have them too.
const CALL: &str = "malloc:call";
const RETURN: &str = "malloc:return";
const FREE: &str = "malloc:free";
/// Calls come last, so that none is seen while its return or its block's free would not be.
const EVENTS: [&str; 3] = [RETURN, FREE, CALL];

/// The type of a 32-bit program's word. It makes a field of the same type as a `u64` does, so that one event can be in both.
pub(super) const NARROW_WORD: &str = "b32@0/64";

/// How the names of the libraries begin that are probed before any process has loaded them.
const LIBRARIES: [&str; 6] = [
    "libc.so.",
    "ld-musl-",
    "libjemalloc.so",
    "libtcmalloc.so",
    "libtcmalloc_minimal.so",
    "libmimalloc",
];

/// The allocators of a run's target: glibc's, musl's, jemalloc, tcmalloc, mimalloc, or any other with a `malloc`.
///
/// A run finds them by itself. The other constructors add files that are probed from the start in any case.
#[derive(Clone, Debug)]
pub struct Heap {
    files: Vec<PathBuf>,
}

impl Heap {
    /// Whichever the target's processes have, or come to have.
    pub fn of_target() -> Self {
        Self { files: Vec::new() }
    }

    /// That of a program which is yet to start, with this process's `LD_PRELOAD`.
    pub fn of_command(program: &OsStr) -> Result<Self> {
        Self::of(&Target::command([program]))
    }

    /// That of running processes or threads, in whatever container.
    pub fn of_tasks(tasks: &[u32]) -> Result<Self> {
        let mut target = Target::machine();
        target.pids = tasks.into();
        Self::of(&target)
    }

    /// That of the system's C library.
    pub fn of_system() -> Result<Self> {
        Ok(Self { files: vec![file::find("libc")?] })
    }

    /// Whichever a recording was made with.
    pub fn recorded() -> Self {
        Self::of_target()
    }

    fn of(target: &Target) -> Result<Self> {
        Ok(Self { files: TargetCode::of(target)?.used.into_iter().map(|file| file.path).collect() })
    }

    /// The events for a [`HeapMatcher`]. `stack` is taken as an allocation returns, and `free_stack` as
    /// `free` is entered.
    pub(crate) fn requests(
        &self,
        stack: Option<StackRequest>,
        free_stack: Option<StackRequest>,
    ) -> Vec<EventRequest> {
        let files: Vec<_> = self.files.iter().map(|path| path.to_string_lossy()).collect();
        let request = |(name, stack): (&str, _)| {
            let kind = EventKind::Probe(format!("{name}@{}", files.join("\0")));
            let mut request = EventRequest::new(kind).with_stack(stack);
            request.label = Some(name.into());
            request
        };
        EVENTS.into_iter().zip([stack, free_stack, None]).map(request).collect()
    }
}

/// Where the breakpoints go, and what they fetch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    /// Whether they are for the eBPF programs, which can see a return at a jump that leads to it.
    in_kernel: bool,
    /// Whether stacks can be taken where the frame pointer holds something else.
    by_dwarf: bool,
    /// Whether frees may be seen at the nearest instruction that the kernel emulates, as calls are.
    moves_frees: bool,
}

impl Layout {
    /// Writes it into the text of one of [`Heap::requests`], as letters after the event's name.
    fn apply(self, text: &mut String) {
        if let Some(event) = EVENTS.iter().find(|event| text.starts_with(&format!("{event}@"))) {
            let flags = [(self.in_kernel, 'k'), (self.by_dwarf, 'd'), (self.moves_frees, 'f')];
            let letters: String = flags.iter().filter(|flag| flag.0).map(|flag| flag.1).collect();
            text.insert_str(event.len(), &format!("/{letters}"));
        }
    }
}

/// For one of [`Heap::requests`]: which of the events it is, the files that were given, and the layout.
pub(super) fn parse(text: &str) -> Option<(usize, Vec<CodeFile>, Layout)> {
    let (event, files) = text.split_once('@')?;
    let (event, letters) = event.split_once('/').unwrap_or((event, ""));
    let [in_kernel, by_dwarf, moves_frees] = ['k', 'd', 'f'].map(|it| letters.contains(it));
    let position = EVENTS.iter().position(|own| *own == event)?;
    let files = files.split('\0').filter_map(|path| CodeFile::at(path.as_ref())).collect();
    Some((position, files, Layout { in_kernel, by_dwarf, moves_frees }))
}

/// The shared allocators that any program there could load.
pub(super) fn installed(root: &Root) -> Vec<CodeFile> {
    let is_allocator = |path: &&PathBuf| {
        let name = path.file_name().unwrap_or_default().as_bytes();
        LIBRARIES.iter().any(|start| name.starts_with(start.as_bytes())) && !name.ends_with(b".a")
    };
    root.libraries().iter().filter(is_allocator).filter_map(|path| root.file(path)).collect()
}
