//! What a runtime's folder provides.

use perfscope_core::Notice;

use crate::frames::MixedStack;
use crate::image::Image;
use crate::memory::Memory;
use crate::parked::Parked;
use crate::sample::Sample;

/// Recognizes a runtime's files.
pub(crate) struct Detector {
    /// As in "Python frames".
    pub(crate) language: &'static str,
    /// Whether a shared library of this name is worth a look. Every program gets one.
    pub(crate) is_library: fn(file_name: &[u8]) -> bool,
    /// `None` for another file, and a notice for a build that cannot be read. It is asked once for each file.
    pub(crate) detect: fn(&mut Image<'_>) -> Option<Detected>,
}

pub(crate) type Detected = Result<Box<dyn Runtime>, Notice>;

/// One build of a runtime, and then its reader in one process.
pub(crate) trait Runtime {
    /// A reader for a process that has mapped the file, or that was forked from this reader's.
    fn for_process(&self) -> Box<dyn Runtime>;

    /// What its eBPF walker must know. Without a process, [`Attach::Walk`] says that the settings hold for every
    /// process of this program, which is then walked from its first instruction, and [`Attach::Later`] says that
    /// each process will want the walker, which is then loaded before the run starts.
    fn attach(&mut self, process: Option<Process<'_>>) -> Attach;

    /// Writes a sample's whole user stack, leaf first. If it writes nothing, the sample keeps its native frames.
    fn stack(&mut self, sample: &mut Sample<'_>, out: &mut MixedStack<'_>);

    /// Whether its innermost frame can differ from the native one. If not, a run that takes no stacks leaves it alone.
    fn names_leaves(&self) -> bool {
        true
    }

    /// Those of its own threads that wait for a mutex, and have none of the kernel's meanwhile.
    fn parked(&mut self, _process: Process<'_>) -> Vec<Parked> {
        Vec::new()
    }

    /// What stacks lack without its walker, if that is not all its frames.
    fn shortfall(&self) -> Option<&'static str> {
        None
    }
}

/// A live process.
#[derive(Clone, Copy)]
pub(crate) struct Process<'a> {
    pub(crate) memory: &'a dyn Memory,
    /// Add it to an address in the runtime's file.
    pub(crate) bias: u64,
}

#[allow(dead_code, reason = "CPython always walks")]
pub(crate) enum Attach {
    /// Run the walker of this number in `walker/walkers.h` at each sample, with these words as its settings.
    Walk { walker: u32, settings: Vec<u64> },
    /// The sample's copy of the stack is enough.
    Plain,
    /// The runtime is still starting. Ask again in some milliseconds.
    Later,
    /// It cannot be read.
    Never(Notice),
}
