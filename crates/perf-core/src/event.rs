//! One sample, borrowed from the ring or file that holds it.

use crate::record::{Details, SampleLayout};

/// Where the CPU was when a sample was taken.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Privilege {
    /// The source does not say.
    Unknown,
    /// In the host's kernel.
    Kernel,
    /// In a program on the host.
    User,
    /// In a hypervisor below us.
    Hypervisor,
    /// In a guest's kernel.
    GuestKernel,
    /// In a program in a guest.
    GuestUser,
}

impl Privilege {
    #[inline]
    pub(crate) fn from_misc(misc: u16) -> Self {
        match misc & 7 {
            1 => Self::Kernel,
            2 => Self::User,
            3 => Self::Hypervisor,
            4 => Self::GuestKernel,
            5 => Self::GuestUser,
            _ => Self::Unknown,
        }
    }

    /// The level that a callchain entry switches to, if it is a `PERF_CONTEXT_*` marker and no address.
    #[inline]
    pub fn from_callchain_marker(entry: u64) -> Option<Self> {
        match entry as i64 {
            -32 => Some(Self::Hypervisor),
            -128 => Some(Self::Kernel),
            -512 => Some(Self::User),
            -2176 => Some(Self::GuestKernel),
            -2560 => Some(Self::GuestUser),
            -4095..=-1 => Some(Self::Unknown),
            _ => None,
        }
    }
}

/// A run of 64-bit words that need not be aligned.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Words<'a>(&'a [[u8; 8]]);

impl<'a> Words<'a> {
    /// Views native-endian bytes as words. A partial last word is left out.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes.as_chunks().0)
    }

    /// The words, first to last.
    #[inline]
    pub fn iter(
        &self,
    ) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator + Clone + use<'a> {
        self.0.iter().map(|&word| u64::from_ne_bytes(word))
    }

    /// One word.
    #[inline]
    pub fn get(&self, index: usize) -> Option<u64> {
        self.0.get(index).map(|&word| u64::from_ne_bytes(word))
    }

    /// How many words there are.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The bytes underneath.
    #[inline]
    pub fn as_bytes(&self) -> &'a [u8] {
        self.0.as_flattened()
    }
}

/// One sample. What the source did not take is zero or empty, and [`Event::UNKNOWN`] for ids.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Event<'a> {
    /// Which event of the [`Catalog`](crate::Catalog) this is.
    pub index: usize,
    /// When it happened, on the source's clock.
    pub time_ns: u64,
    /// The CPU that it happened on.
    pub cpu: u32,
    /// The process that was running.
    pub pid: u32,
    /// The thread that was running.
    pub tid: u32,
    /// The instruction pointer.
    pub ip: u64,
    /// Whose address `ip` is.
    pub privilege: Privilege,
    /// The data address of a fault, breakpoint or memory sample.
    pub address: u64,
    /// How much of the counted quantity this sample stands for.
    pub period: u64,
    /// A tracepoint's fields. Read them through the event's format.
    pub payload: &'a [u8],
    /// Return addresses, leaf first, with [markers](Privilege::from_callchain_marker) between levels.
    pub callchain: Words<'a>,
    /// The whole user stack as [`MixedFrame`](crate::MixedFrame)s, leaf first, if a language's runtime was read for
    /// it. It stands in for the user part of `callchain`, and for unwinding.
    pub mixed_stack: Words<'a>,
    /// In a live run, whether its process has a language's runtime. That may be starting, and have no frames yet.
    pub has_runtime: bool,
    /// The whole record and its layout, if the event came as a perf record.
    pub(crate) record: Option<(&'a [u8], &'a SampleLayout)>,
}

impl<'a> Event<'a> {
    /// A CPU, pid or tid that is not known. The kernel gives it for a task that has been reaped.
    pub const UNKNOWN: u32 = u32::MAX;

    /// `PERF_CONTEXT_USER_DEFERRED`. A [`callchain`](Self::callchain) ends in it if its user frames were
    /// to be taken later, and never came.
    pub const USER_FRAMES_MISSING: u64 = -640i64 as u64;

    /// An event from a source that has no perf records.
    #[inline]
    pub fn new(
        index: usize,
        time_ns: u64,
        cpu: u32,
        pid: u32,
        tid: u32,
        payload: &'a [u8],
    ) -> Self {
        Self {
            index,
            time_ns,
            cpu,
            pid,
            tid,
            ip: 0,
            privilege: Privilege::Unknown,
            address: 0,
            period: 1,
            payload,
            callchain: Words::default(),
            mixed_stack: Words::default(),
            has_runtime: false,
            record: None,
        }
    }

    /// The callchain with its leaf only once. Some kernels, Linux 5.10 among them, give a tracepoint's twice.
    /// Addresses before the first marker are of the event's own level.
    #[inline]
    pub fn frames(&self) -> Words<'a> {
        match self.callchain.0 {
            [marker, leaf, rest @ ..]
                if rest.first() == Some(leaf)
                    && self.privilege == Privilege::Kernel
                    && Privilege::from_callchain_marker(u64::from_ne_bytes(*marker))
                        == Some(Privilege::Kernel) =>
            {
                Words(rest)
            }
            _ => self.callchain,
        }
    }

    /// Registers, stack, branches and counter values. They are decoded only when asked for.
    pub fn details(&self) -> Details<'a> {
        self.record.and_then(|(bytes, layout)| layout.details(bytes)).unwrap_or_default()
    }

    /// The `PERF_RECORD_SAMPLE` that this was decoded from, header included.
    #[inline]
    pub fn record(&self) -> Option<&'a [u8]> {
        self.record.map(|(bytes, _)| bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_doubled_leaf_in_the_kernel_is_dropped() {
        let [kernel, user] = [-128i64, -512].map(|marker| marker as u64);
        let frames = |privilege, chain: &[u64]| {
            let bytes: Vec<_> = chain.iter().flat_map(|word| word.to_ne_bytes()).collect();
            let mut event = Event::new(0, 0, 0, 1, 1, &[]);
            (event.privilege, event.callchain) = (privilege, Words::new(&bytes));
            event.frames().iter().collect::<Vec<_>>()
        };
        assert_eq!(frames(Privilege::Kernel, &[kernel, 7, 7, 8, user, 9]), [7, 8, user, 9]);
        for (privilege, recursion) in [
            (Privilege::Kernel, [kernel, 7, 8, 8]),
            (Privilege::Kernel, [user, 7, 7, 8]),
            (Privilege::User, [user, 7, 7, 8]),
        ] {
            assert_eq!(frames(privilege, &recursion), recursion);
        }
    }
}
