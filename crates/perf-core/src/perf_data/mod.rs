//! perf's file format. A [`Writer`] writes it, and [`recording::open`](crate::recording::open) reads it.

mod feature;
mod fields;
mod note;
pub(crate) mod read;
mod run_facts;
mod tracing_data;
mod write;

pub(crate) use self::feature::Description;
pub use self::write::{Writer, WriterBuilder};

/// The magic number, as a little-endian machine writes it.
const MAGIC: u64 = u64::from_le_bytes(*b"PERFILE2");
const FILE_HEADER_SIZE: u64 = 104;
const PIPE_HEADER_SIZE: u64 = 16;

/// Whether a file that starts with these bytes is perf.data. Eight are enough.
pub fn is_perf_data(start: &[u8]) -> bool {
    // perf wrote `PERFFILE` until 3.3, in either byte order.
    [&MAGIC.to_le_bytes(), &MAGIC.to_be_bytes(), b"PERFFILE"]
        .iter()
        .any(|magic| start.starts_with(*magic))
}

/// The record types that perf adds to the kernel's.
mod user_kind {
    pub(super) const ATTR: u32 = 64;
    pub(super) const TRACING_DATA: u32 = 66;
    pub(super) const BUILD_ID: u32 = 67;
    pub(super) const FINISHED_ROUND: u32 = 68;
    pub(super) const AUXTRACE: u32 = 71;
    pub(super) const THREAD_MAP: u32 = 73;
    pub(super) const EVENT_UPDATE: u32 = 78;
    pub(super) const FEATURE: u32 = 80;
    pub(super) const COMPRESSED: u32 = 81;
    pub(super) const FINISHED_INIT: u32 = 82;
    pub(super) const COMPRESSED2: u32 = 83;
    pub(super) const LAST_KNOWN: u32 = 84;
}
