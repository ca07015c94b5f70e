//! `struct perf_event_attr` and its bits, as `perf_event_open(2)` describes them.

/// The events of `perf-event2`, which convert into an [`Attr`].
///
/// ```
/// use perfscope_core::EventRequest;
/// use perfscope_core::attr::events::Software;
///
/// let faults = EventRequest::pmu("faults", Software::PAGE_FAULTS.into());
/// assert_eq!(faults.name(), "faults");
/// ```
pub use perf_event::events;

/// The kernel's description of one event. The layout is that of `PERF_ATTR_SIZE_VER8`.
///
/// Unions go by the name of their most general member.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
#[repr(C)]
pub struct Attr {
    /// `type`: one of [`pmu`], or a PMU's number in sysfs.
    pub pmu: u32,
    size: u32,
    /// Which event of that PMU.
    pub config: u64,
    /// The sample period, or the frequency with [`flag::FREQ`].
    pub sample_period: u64,
    /// Bits of [`sample`].
    pub sample_type: u64,
    /// Bits of [`read`].
    pub read_format: u64,
    /// Bits of [`flag`], in little-endian bit-field order.
    pub flags: u64,
    /// Events between wakeups, or bytes with [`flag::WATERMARK`].
    pub wakeup: u32,
    /// A breakpoint's access type.
    pub bp_type: u32,
    /// Also a breakpoint's address and a probe's path or function.
    pub config1: u64,
    /// Also a breakpoint's length and a probe's offset.
    pub config2: u64,
    /// Bits of [`branch`].
    pub branch_sample_type: u64,
    /// The user registers to sample.
    pub sample_regs_user: u64,
    /// The bytes of user stack to sample.
    pub sample_stack_user: u32,
    /// The clock, with [`flag::USE_CLOCKID`].
    pub clockid: i32,
    /// The registers to sample at the interrupt.
    pub sample_regs_intr: u64,
    aux_watermark: u32,
    /// The deepest callchain wanted; 0 for the system's limit.
    pub sample_max_stack: u16,
    reserved: u16,
    aux_sample_size: u32,
    aux_action: u32,
    sig_data: u64,
    /// A further extension of `config`.
    pub config3: u64,
}

const _: () = assert!(size_of::<Attr>() == 136);
const _: () = assert!(
    cfg!(target_endian = "little"),
    "a big-endian kernel orders the bits of `flags` the other way; its recordings can be read elsewhere"
);

impl Attr {
    /// An event of a PMU, with everything else zero.
    pub fn new(pmu: u32, config: u64) -> Self {
        // An older kernel accepts a larger struct as long as the part it does not know is zero.
        Self { pmu, config, size: size_of::<Self>() as u32, ..Self::default() }
    }

    /// Whether any of these [`flag`] bits is set.
    #[inline]
    pub fn has(&self, flags: u64) -> bool {
        self.flags & flags != 0
    }

    /// Whether any of these [`sample`] bits is set.
    #[inline]
    pub fn samples(&self, bits: u64) -> bool {
        self.sample_type & bits != 0
    }
}

macro_rules! constants {
    ($type:ty, $prefix:literal: $($name:ident = $value:expr),* $(,)?) => {
        $(#[doc = concat!("`", $prefix, stringify!($name), "`")] pub const $name: $type = $value;)*
    };
}

/// Values of [`Attr::pmu`].
pub mod pmu {
    constants!(u32, "PERF_TYPE_": HARDWARE = 0, SOFTWARE = 1, TRACEPOINT = 2, HW_CACHE = 3, RAW = 4, BREAKPOINT = 5);
}

/// Values of [`Attr::config`] for [`pmu::SOFTWARE`].
pub mod software {
    constants!(u64, "PERF_COUNT_SW_":
        CPU_CLOCK = 0, TASK_CLOCK = 1, PAGE_FAULTS = 2, CONTEXT_SWITCHES = 3, CPU_MIGRATIONS = 4,
        PAGE_FAULTS_MIN = 5, PAGE_FAULTS_MAJ = 6, DUMMY = 9, BPF_OUTPUT = 10,
    );
}

/// Bits of [`Attr::sample_type`].
pub mod sample {
    constants!(u64, "PERF_SAMPLE_":
        IP = 1, TID = 1 << 1, TIME = 1 << 2, ADDR = 1 << 3, READ = 1 << 4, CALLCHAIN = 1 << 5, ID = 1 << 6,
        CPU = 1 << 7, PERIOD = 1 << 8, STREAM_ID = 1 << 9, RAW = 1 << 10, BRANCH_STACK = 1 << 11,
        REGS_USER = 1 << 12, STACK_USER = 1 << 13, WEIGHT = 1 << 14, DATA_SRC = 1 << 15, IDENTIFIER = 1 << 16,
        TRANSACTION = 1 << 17, REGS_INTR = 1 << 18, PHYS_ADDR = 1 << 19, WEIGHT_STRUCT = 1 << 24,
    );
}

/// Bits of [`Attr::read_format`].
pub mod read {
    constants!(u64, "PERF_FORMAT_":
        TOTAL_TIME_ENABLED = 1, TOTAL_TIME_RUNNING = 1 << 1, ID = 1 << 2, GROUP = 1 << 3, LOST = 1 << 4,
    );
}

/// Bits of [`Attr::branch_sample_type`].
pub mod branch {
    constants!(u64, "PERF_SAMPLE_BRANCH_":
        USER = 1, KERNEL = 1 << 1, ANY = 1 << 3, CALL_STACK = 1 << 11, NO_FLAGS = 1 << 14, NO_CYCLES = 1 << 15,
        HW_INDEX = 1 << 17, COUNTERS = 1 << 19,
    );
}

/// Bits of [`Attr::flags`]. `PRECISE_IP` is two bits wide.
pub mod flag {
    constants!(u64, "":
        DISABLED = 1, INHERIT = 1 << 1, PINNED = 1 << 2, EXCLUSIVE = 1 << 3, EXCLUDE_USER = 1 << 4,
        EXCLUDE_KERNEL = 1 << 5, EXCLUDE_HV = 1 << 6, EXCLUDE_IDLE = 1 << 7, MMAP = 1 << 8, COMM = 1 << 9,
        FREQ = 1 << 10, INHERIT_STAT = 1 << 11, ENABLE_ON_EXEC = 1 << 12, TASK = 1 << 13, WATERMARK = 1 << 14,
        PRECISE_IP = 3 << 15,
        MMAP_DATA = 1 << 17, SAMPLE_ID_ALL = 1 << 18, EXCLUDE_HOST = 1 << 19, EXCLUDE_GUEST = 1 << 20,
        EXCLUDE_CALLCHAIN_KERNEL = 1 << 21, EXCLUDE_CALLCHAIN_USER = 1 << 22, MMAP2 = 1 << 23,
        COMM_EXEC = 1 << 24, USE_CLOCKID = 1 << 25, CONTEXT_SWITCH = 1 << 26, NAMESPACES = 1 << 28,
        KSYMBOL = 1 << 29, BPF_EVENT = 1 << 30, CGROUP = 1 << 32, TEXT_POKE = 1 << 33, BUILD_ID = 1 << 34,
        DEFER_CALLCHAIN = 1 << 38, DEFER_OUTPUT = 1 << 39,
    );
}
