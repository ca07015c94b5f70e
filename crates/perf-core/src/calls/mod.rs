//! Calls of user functions, seen by probes on their instructions.
//!
//! The kernel's return probe rewrites a return address, which breaks any program that reads or
//! switches its stack. So returns are probed where they happen, and each such event has the
//! [fields](field) that tell one call from another.
//!
//! A function that ends in a jump has no return of its own. Its event also fires at the jump and in
//! the functions that it leads to, with a [`step`] that says where. A [`LiveSource`](crate::LiveSource)
//! turns those samples into one for each return, so that analyzers and recordings never see the rest.

mod follow;
mod frames;

use perfscope_tracefs::{EventFormat, IntField};

pub(crate) use self::follow::{Follower, Following};
use crate::{Error, Event};

/// The names of the fields.
pub mod field {
    /// The function's address in its file, as `nm` shows it. It is 0 in an inlined copy.
    pub const FUNCTION: &str = "__func";
    /// The stack pointer.
    pub const STACK_POINTER: &str = "__sp";
    /// At a return, the address that it leads to.
    pub const RETURN_ADDRESS: &str = "__ret_ip";
    /// The same at an entry.
    pub const CALLER: &str = "__caller";
    /// What the stack pointer is measured from, if not 0. A goroutine's stack moves as it grows.
    pub const ORIGIN: &str = "__origin";
    /// The goroutine.
    pub const GOROUTINE: &str = "__g";
    /// The bits of [`step`](super::step).
    pub const STEP: &str = "__step";
    /// Where a jump through a pointer leads, or 0.
    pub const DESTINATION: &str = "__to";
}

/// What a probed instruction is. It may be several of these.
pub mod step {
    /// It is in a function that was asked for.
    pub const OWN: u16 = 1;
    /// It is in a function that a probed jump may lead to.
    pub const TARGET: u16 = 1 << 1;
    /// It is the first of such a function.
    pub const ARRIVE: u16 = 1 << 2;
    /// It is in such a function, whose first instruction is not probed.
    pub const UNANNOUNCED: u16 = 1 << 3;
    /// It is an entry, which counts unless a jump has just led here.
    pub const ENTER: u16 = 1 << 4;
    /// It is a return.
    pub const RETURN: u16 = 1 << 5;
    /// It is a jump.
    pub const JUMP: u16 = 1 << 6;
    /// The jump has a condition.
    pub const CONDITIONAL: u16 = 1 << 7;
    /// It runs if the jump before it was not taken.
    pub const STAY: u16 = 1 << 8;
    /// The jump may lead to a function that is not probed.
    pub const UNCERTAIN: u16 = 1 << 9;
    /// The jump leads into the middle of a function, and so is no call of that one.
    pub const MIDWAY: u16 = 1 << 10;
}

/// One call. Its entry and its return give the same value, and no other call that is under way does.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub struct Call {
    /// The process.
    pub pid: u32,
    /// The goroutine, or 0.
    pub goroutine: u64,
    /// Its place on the stack. That of a call inside it is lower, or the same after a tail call.
    pub position: i64,
    /// The address that it returns to.
    pub caller: u64,
    /// The function's address in its file, or 0 for an inlined copy, which is no call.
    pub function: u64,
}

/// Reads the [`Call`] of a probe's events.
#[derive(Clone, Copy, Debug)]
pub struct CallFields {
    function: IntField,
    stack_pointer: IntField,
    caller: IntField,
    is_return: bool,
    origin: Option<IntField>,
    goroutine: Option<IntField>,
}

impl CallFields {
    /// Return probes on user code have them, and so do the entry probes of the same functions in the same run.
    pub fn of(format: &EventFormat) -> Option<Self> {
        let find = |name| format.find_field(name)?.as_int();
        Some(Self {
            function: find(field::FUNCTION)?,
            stack_pointer: find(field::STACK_POINTER)?,
            caller: find(field::RETURN_ADDRESS).or(find(field::CALLER))?,
            is_return: find(field::RETURN_ADDRESS).is_some(),
            origin: find(field::ORIGIN),
            goroutine: find(field::GOROUTINE),
        })
    }

    /// Whether the event is a return, and not an entry.
    pub fn is_return(&self) -> bool {
        self.is_return
    }

    /// The call that an event belongs to.
    #[inline]
    pub fn read(&self, event: &Event<'_>) -> Call {
        /// aarch64 signs a return address in the bits above these.
        const ADDRESS_BITS: u64 = (1 << 48) - 1;
        let read = |field: Option<IntField>| field.map_or(0, |field| field.read(event.payload));
        Call {
            pid: event.pid,
            goroutine: read(self.goroutine) as u64,
            position: self.stack_pointer.read(event.payload).wrapping_sub(read(self.origin)),
            caller: self.caller.read(event.payload) as u64 & ADDRESS_BITS,
            function: self.function.read(event.payload) as u64,
        }
    }
}

/// Whether an event fires more often than it occurs, so that the kernel can neither count nor filter it.
pub fn is_followed(format: &EventFormat) -> bool {
    format.find_field(field::STEP).is_some() && CallFields::of(format).is_some()
}

pub(crate) fn uncountable(event: &str) -> Error {
    Error::usage(format!(
        "{event} is found by following the function's jumps, so every hit has to be read; \
         it cannot be counted beside hardware or software counters, or sampled with -c or -F"
    ))
}
