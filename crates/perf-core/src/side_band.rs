//! What the kernel tells beside samples: names, mappings and the births and deaths of tasks.

/// A region of a process's address space, or of the kernel's when `pid` is [`Event::UNKNOWN`](crate::Event::UNKNOWN).
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Mapping<'a> {
    /// The process.
    pub pid: u32,
    /// The thread that made it.
    pub tid: u32,
    /// The first address.
    pub start: u64,
    /// The length in bytes.
    pub len: u64,
    /// The offset in the file of the first address.
    pub file_offset: u64,
    /// The file as the process sees it, or a name such as `[vdso]` or `//anon`.
    pub path: &'a [u8],
    /// The device's major and minor number and the inode, where known.
    pub inode: Option<(u32, u32, u64)>,
    /// Tells a file from an earlier one that had the same inode, where known.
    pub inode_generation: Option<u64>,
    /// The file's build id, where the source gave it.
    pub build_id: Option<&'a [u8]>,
    /// What stands for the content of a file without a build id, where the source gave it. 0 matches no file.
    pub digest: Option<u64>,
    /// A Unix time, in nanoseconds, by which the mapping had been made, where a recording can be dated.
    pub before_unix_ns: Option<u64>,
    /// Whether it holds code.
    pub executable: bool,
}

/// What a thread is doing, as `/proc` tells it. A thread that never runs fires no event, so this is all that shows it.
///
/// A live source tells of each thread once it has started, and again after it has lost events.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct UnderWay<'a> {
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: u32,
    /// The letter that `ps` shows. `R` is running, or waiting for a CPU.
    pub state: u8,
    /// The CPU that it is on, or was on last.
    pub cpu: u32,
    /// The number and the arguments of the system call that it is blocked in.
    pub call: Option<(i64, [u64; 6])>,
    /// Its user stack pointer, or 0.
    pub stack_pointer: u64,
    /// Its user program counter, or 0.
    pub program_counter: u64,
    /// Its kernel functions, leaf first, a line for each. The kernel leaves out the scheduler's own.
    pub kernel_frames: &'a [u8],
    /// A copy of its stack from the stack pointer on. Words that point neither at code nor into the stack are zero.
    pub user_stack: &'a [u8],
    /// Its whole user stack, if a language's runtime was read for it, as [an event has](crate::Event::mixed_stack).
    pub mixed_stack: crate::Words<'a>,
    /// How often it has left a CPU, or 0. Only a live source that takes user stacks tells.
    pub switches: u64,
    /// The thread of its process that holds the mutex that it waits for, where the mutex says so.
    pub lock_owner: Option<u32>,
}

/// A change to tasks or address spaces. What exists when a live source starts comes first, in the same form.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "pid and tid are the process and thread throughout")]
pub enum SideBand<'a> {
    /// A thread has a new name. With `exec`, its process has a new address space too.
    Name { pid: u32, tid: u32, name: &'a [u8], exec: bool },
    /// Something was mapped.
    Map(Mapping<'a>),
    /// A thread was created; a process too if `pid` differs from `parent_pid`.
    Fork { pid: u32, tid: u32, parent_pid: u32, parent_tid: u32 },
    /// A thread is exiting. It still runs, and fires events, for a moment after this.
    Exit { pid: u32, tid: u32 },
    /// A thread entered or left `cpu`. `other_tid` left or enters in its place, if the source can see it.
    Switch { pid: u32, tid: u32, cpu: u32, out: bool, preempted: bool, other_tid: Option<u32> },
    /// Kernel code, such as a BPF program, came or went.
    KernelSymbol { address: u64, len: u32, name: &'a [u8], removed: bool },
    /// A frame that later samples' mixed stacks hold by its number.
    LanguageFrame(crate::LanguageFrame<'a>),
    /// The kernel stopped sampling an event that fired too often, or began again.
    Throttle { started: bool },
    /// A thread was moved into the target's cgroups, or out of them.
    Membership { tid: u32, member: bool },
    /// What a thread is doing at the record's time.
    UnderWay(UnderWay<'a>),
    /// A record of another `PERF_RECORD_*` type, header included.
    Other { kind: u32, record: &'a [u8] },
}
