//! Records of single system calls, with what their arguments pointed at when they were made.
//!
//! A [`Capture`] says what to copy for each call. With the feature `bpf`, a `bpf::CallProbe` does so, and the payloads
//! of the event that [`request`] names are then [`CallRecord`]s, live and in recordings.

mod capture;
mod record;

pub use self::capture::{CallPlan, Capture, Conduct, Count, Step};
pub use self::record::{Abi, CallRecord, Piece, Pieces, Stage};
use crate::attr::{pmu, sample, software};
use crate::{Attr, EventRequest};

/// The name of the event.
pub const EVENT: &str = "system-calls";

/// The place of a call's result among its values, after the six arguments.
pub const RESULT: u8 = 6;

/// Asks for the records. Its filter, if it is given one, only says in words which calls there are.
pub fn request() -> EventRequest {
    let mut attr = Attr::new(pmu::SOFTWARE, software::BPF_OUTPUT);
    attr.sample_type = sample::RAW;
    EventRequest::pmu(EVENT, attr).without_addresses()
}
