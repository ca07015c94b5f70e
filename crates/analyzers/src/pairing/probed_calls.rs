//! Pairing a function's entry with its own return, whatever came between.
//!
//! A thread's calls need not end in order, or at all: they recurse, an exception unwinds them, and
//! coroutines take turns. So probes on user functions pair by the call's place on the stack.

use std::hash::{DefaultHasher, Hash, Hasher};

use perfscope_core::Slot;
use perfscope_core::calls::{Call, CallFields};

/// The fields of an entry and of a return, if the two say which call they are of.
pub(crate) fn call_fields(entry: &Slot, exit: &Slot) -> Option<[CallFields; 2]> {
    let of = |slot: &Slot| CallFields::of(slot.format.as_ref()?);
    let (entry, exit) = (of(entry)?, of(exit)?);
    (!entry.is_return() && exit.is_return()).then_some([entry, exit])
}

/// Whether pairs are keyed by the thread, of which a call is the finer form.
pub(crate) fn is_by_thread(key: Option<&str>) -> bool {
    key.is_none_or(|key| key.trim() == "common_pid")
}

/// A key for [`OpenPairs`](super::OpenPairs).
#[inline]
pub(crate) fn call_key(call: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    call.hash(&mut hasher);
    hasher.finish()
}

/// Whether `inner` can have been made by `outer`, which began before it.
pub(crate) fn is_inside(inner: &Call, outer: &Call) -> bool {
    let is_tail_call = inner.caller == outer.caller && inner.function != outer.function;
    inner.position < outer.position || inner.position == outer.position && is_tail_call
}
