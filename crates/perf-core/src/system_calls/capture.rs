//! Which calls to record, and what to copy for each. `call_pieces.h` and `call_trace.c` have the same numbers.

use super::Abi;

/// The calls that do not simply return to where they were made, or that stand for another.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum Conduct {
    /// Any other.
    #[default]
    Plain,
    /// It ends its thread.
    NeverReturns,
    /// It returns into another program.
    Executes,
    /// It returns in a new thread too.
    Clones,
    /// It carries on a sleep that a signal broke off.
    Resumes,
    /// It is `socketcall`.
    Multiplexes,
}

/// How many things a pointer points at.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Count {
    /// This argument says so, or the [`RESULT`](super::RESULT).
    In(u8),
    /// This argument points at a 32-bit number that says so.
    Behind(u8),
}

/// One thing to copy. `value` is the place of an argument, or [`RESULT`](super::RESULT).
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[must_use]
pub struct Step(u64);

impl Step {
    const FIXED: u8 = 7;
    const BEHIND: u8 = 8;

    /// The most bytes that [`array`](Self::array) copies.
    pub const MAX_BYTES: u16 = 4095;

    fn new(what: u8, value: u8, count: u8, unit: u8, most: u16) -> Self {
        let [low, high] = most.min(Self::MAX_BYTES).to_le_bytes();
        Self(u64::from_le_bytes([what, value, count, unit, low, high, !0, !0]))
    }

    /// What a descriptor stands for. The piece is empty if it is not open.
    pub fn descriptor(value: u8) -> Self {
        Self::new(1, value, 0, 0, 0)
    }

    /// A string, without its NUL.
    pub fn string(value: u8) -> Self {
        Self::new(2, value, 0, 0, 0)
    }

    /// The strings of an array that ends in a null pointer, each with its NUL.
    pub fn strings(value: u8) -> Self {
        Self::new(3, value, 0, 0, 0)
    }

    /// So many bytes.
    pub fn bytes(value: u8, length: u16) -> Self {
        Self::new(4, value, Self::FIXED, 1, length)
    }

    /// `count` things of `unit` bytes, up to `max_bytes`.
    pub fn array(value: u8, count: Count, unit: u8, max_bytes: u16) -> Self {
        let count = match count {
            Count::In(place) => place,
            Count::Behind(place) => Self::BEHIND + place,
        };
        Self::new(4, value, count, unit, max_bytes)
    }

    /// The address in a `msghdr`.
    pub fn message_address(value: u8) -> Self {
        Self::new(5, value, 0, 0, 0)
    }

    /// The bytes that an array of `mmsghdr` has moved, as a 64-bit piece of the result.
    pub fn message_bytes(value: u8) -> Self {
        Self::new(6, value, 0, 0, 0)
    }

    /// Only where the second argument's low four bits are those of one of these commands.
    pub fn only_for(self, commands: &[u32]) -> Self {
        let bits = commands.iter().fold(0u64, |bits, command| bits | 1 << (command & 15));
        Self(self.0 & ((1 << 48) - 1) | bits << 48)
    }
}

/// What is copied for one call.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct CallPlan {
    conduct: Conduct,
    at_entry: [u64; 4],
    at_exit: [u64; 3],
}

impl CallPlan {
    /// The registers and the result alone.
    pub fn new(conduct: Conduct) -> Self {
        Self { conduct, ..Self::default() }
    }

    /// Adds one of at most four steps to the entry.
    pub fn at_entry(&mut self, step: Step) {
        add(&mut self.at_entry, step);
    }

    /// Adds one of at most three steps to an exit without an error.
    pub fn at_exit(&mut self, step: Step) {
        add(&mut self.at_exit, step);
    }

    #[cfg(feature = "bpf")]
    pub(crate) fn words(&self) -> Vec<u64> {
        [&[(self.conduct as u64) << 32 | 1][..], &self.at_entry, &self.at_exit].concat()
    }
}

fn add(steps: &mut [u64], step: Step) {
    if let Some(free) = steps.iter_mut().find(|word| **word == 0) {
        *free = step.0;
    }
}

/// Which calls to record. A few more may come, so a reader tests them again.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Capture {
    /// The calls, by numbers below [`NUMBERS`](Self::NUMBERS).
    pub plans: Vec<(Abi, u32, CallPlan)>,
    /// Also those with any other number.
    pub other_numbers: bool,
    /// Only those that take this long.
    pub than_ns: u64,
    /// Only those that fail.
    pub only_failed: bool,
    /// Also the signals that threads take.
    pub signals: bool,
}

impl Capture {
    /// Every architecture that has eBPF programs here numbers its calls below this.
    pub const NUMBERS: u32 = 512;
}
