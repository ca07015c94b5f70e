//! The kinds of locks, and what tells one lock from another.

/// Locks that are watched by the same events.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum LockFamily {
    /// Those that put a thread to sleep on a futex: those of C, C++, Rust, Python and Java.
    Futex,
    /// Go's `sync.Mutex` and `sync.RWMutex`.
    Go,
    /// `flock`, and the record locks of `fcntl`.
    File,
    /// The kernel's own, from Linux 5.19.
    Kernel,
}

impl LockFamily {
    /// Every family.
    pub const ALL: &[Self] = &[Self::Futex, Self::Go, Self::File, Self::Kernel];
}

impl std::str::FromStr for LockFamily {
    type Err = perfscope_core::Error;

    fn from_str(text: &str) -> perfscope_core::Result<Self> {
        Ok(match text {
            "futex" => Self::Futex,
            "go" => Self::Go,
            "file" => Self::File,
            "kernel" => Self::Kernel,
            _ => {
                return Err(perfscope_core::Error::usage(
                    "choose among futex, go, file and kernel",
                ));
            }
        })
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Kind {
    Mutex,
    ReadWrite,
    PriorityMutex,
    Gil,
    Python,
    Monitor,
    Java,
    Go,
    Flock,
    Fcntl,
    KernelMutex,
    KernelReadWrite,
    KernelSpin,
    /// A semaphore, or a lock whose wait began unseen.
    Kernel,
}

impl Kind {
    pub(crate) fn is_kernel(self) -> bool {
        self >= Self::KernelMutex
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Mutex => "mutex",
            Self::ReadWrite => "rwlock",
            Self::PriorityMutex => "pi-mutex",
            Self::Gil => "gil",
            Self::Python => "python",
            Self::Monitor => "monitor",
            Self::Java => "java",
            Self::Go => "go",
            Self::Flock => "flock",
            Self::Fcntl => "fcntl",
            Self::KernelMutex => "kernel-mutex",
            Self::KernelReadWrite => "kernel-rwsem",
            Self::KernelSpin => "kernel-spin",
            Self::Kernel => "kernel",
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Object {
    /// A runtime that parks each thread on a word of its own does not show which lock it is.
    Unknown,
    /// The word that is waited on.
    Address(u64),
    /// The device is in the kernel's own encoding.
    File { device: u32, inode: u64 },
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Lock {
    pub(crate) kind: Kind,
    /// The process that it belongs to, or 0 if several can share it.
    pub(crate) pid: u32,
    pub(crate) object: Object,
}

impl Lock {
    pub(super) fn at(kind: Kind, pid: u32, address: u64) -> Self {
        Self { kind, pid, object: Object::Address(address) }
    }
}
