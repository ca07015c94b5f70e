//! One instruction, as far as the flow of control and breakpoints care.

use crate::elf::consts;

use super::{Destination, aarch64, x86};
use crate::elf::Elf;

/// Hazards complete "the instruction at PLACE ...".
pub(super) const UNKNOWN: &str = "cannot be decoded";
pub(super) const REFUSED: &str = "is one that the kernel does not probe";
pub(super) const MISHANDLED: &str = "would not run the same under a probe";
pub(super) const PATCHED: &str = "is rewritten by the loader, and a probe would undo that; probe a later one, or build with -fPIC";

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Kind {
    Next,
    Padding,
    /// Of a function, which may have a fixed address, or of the kernel. It need not come back.
    Call(Option<u64>),
    Jump(u64),
    Branch(u64),
    /// A jump to a computed address.
    Indirect,
    Return,
    /// A trap.
    Stop,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub(super) address: u64,
    pub(super) len: u8,
    pub(super) kind: Kind,
    /// The fixed address that it reads or computes.
    pub(super) reference: Option<u64>,
    /// Why no breakpoint may go here.
    pub(super) hazard: Option<&'static str>,
    /// Whether the general registers are the same after it.
    pub(super) keeps_registers: bool,
}

impl Step {
    pub(super) fn end(&self) -> u64 {
        self.address.wrapping_add(self.len.into())
    }
}

/// A table of places to jump to.
#[derive(Clone, Copy, Debug)]
pub(super) struct Table {
    pub(super) address: u64,
    /// What its 32-bit entries count from. Without that they are pointers.
    pub(super) base: Option<u64>,
    /// Its length, by the comparison before the jump.
    pub(super) count: Option<u64>,
}

/// What the code before a jump to a computed address says about it.
#[derive(Debug)]
pub(super) struct Computed {
    /// The tables that it may go through.
    pub(super) tables: Vec<Table>,
    /// The fixed place that its address is read from.
    pub(super) slot: Option<u64>,
    /// Its address is a sum, as no function pointer is.
    pub(super) is_sum: bool,
    /// The frame is taken down just before it, whatever the unwind table says.
    pub(super) follows_epilogue: bool,
    /// Where it leads if it is a tail call.
    pub(super) to: Destination,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Isa {
    /// With 32 or 64 bits.
    X86(u32),
    Aarch64,
}

impl Isa {
    pub(super) fn of(elf: &Elf) -> Option<Self> {
        match (elf.machine, elf.is_64) {
            (consts::EM_X86_64, true) => Some(Self::X86(64)),
            (consts::EM_386, false) => Some(Self::X86(32)),
            (consts::EM_AARCH64, true) => Some(Self::Aarch64),
            _ => None,
        }
    }

    /// The instruction at `offset` in `code`, which has this `address`.
    pub(super) fn decode(self, code: &[u8], offset: usize, address: u64) -> Option<Step> {
        match self {
            Self::X86(bits) => x86::step(bits, code.get(offset..)?, address),
            Self::Aarch64 => aarch64::step(code, offset, address),
        }
    }

    /// The unwind table's frame address at a function's first instruction.
    pub(super) fn bare_frame(self) -> (u16, i64) {
        match self {
            Self::X86(32) => (4, 4),
            Self::X86(_) => (7, 8),
            Self::Aarch64 => (31, 0),
        }
    }

    /// Whether the file's code holds the bytes of a direct call or jump to `address`.
    pub(super) fn is_called(self, elf: &Elf, address: u64) -> bool {
        let mut segments = elf.segments.iter().filter(|segment| segment.is_code);
        segments.any(|segment| {
            let code = elf.bytes.slice(segment.offset, segment.file_size).unwrap_or_default();
            let leads_there = |offset: usize| {
                let step = self.decode(&code, offset, segment.address.wrapping_add(offset as u64));
                matches!(step.map(|step| step.kind), Some(Kind::Call(Some(to)) | Kind::Jump(to)) if to == address)
            };
            match self {
                Self::X86(_) => memchr::memchr2_iter(0xe8, 0xe9, &code).any(leads_there),
                Self::Aarch64 => (0..code.len()).step_by(4).any(leads_there),
            }
        })
    }
}
