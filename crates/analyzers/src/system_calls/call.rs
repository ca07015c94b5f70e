//! One whole call, from either engine.

use perfscope_core::system_calls::{Piece, Pieces, RESULT};

use super::kind::{Kind, Way};
use super::table::{Argument, Family, Flow, Signature};
use crate::descriptors::{Address, Descriptor};
use crate::{StackId, TaskName};

const MAX_ERRNO: i64 = 4095;

/// How a call ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Outcome {
    Returned(i64),
    /// seccomp answered it with `SIGSYS`.
    Trapped,
    /// Its thread ended in it.
    NeverReturned,
    /// It has ended, and nobody saw how.
    Unseen,
    /// The run ended first.
    Unfinished,
    /// Its thread has been found in it. It is handed out again when it ends.
    UnderWay,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Length {
    Exact(u64),
    AtLeast(u64),
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Call<'a> {
    pub(crate) pid: u32,
    pub(crate) tid: u32,
    pub(crate) cpu: u32,
    pub(crate) task: TaskName,
    /// When it began, or else when it was first seen.
    pub(crate) start_ns: u64,
    pub(crate) length: Length,
    pub(crate) outcome: Outcome,
    pub(crate) stack: Option<StackId>,
    pub(super) number: i64,
    pub(super) signature: &'a Signature,
    /// The call that a `restart_syscall` carries on.
    pub(super) resumed: Option<&'a Signature>,
    pub(super) family: Family,
    pub(super) registers: Option<[u64; 6]>,
    pub(super) pieces: [Pieces<'a>; 2],
}

/// One descriptor of a call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Used<'a> {
    pub(crate) number: i32,
    /// `None` where that is not known.
    pub(crate) descriptor: Option<Descriptor<'a>>,
    /// What the call does with this one, which is never to copy.
    pub(crate) flow: Option<Flow>,
}

impl<'a> Call<'a> {
    /// Its name, without what marks a wider variant. It is empty for an unknown number.
    pub(crate) fn stem(&self) -> &'static str {
        self.signature.stem
    }

    pub(crate) fn is_of_network(&self) -> bool {
        self.signature.is_in("%network") && self.signature.flow != Some(Flow::Copies)
    }

    /// What it returned, with a 32-bit error's sign put back.
    pub(crate) fn result(&self) -> Option<i64> {
        let Outcome::Returned(result) = self.outcome else { return None };
        let short = i64::from(result as i32);
        Some(match self.signature.is_narrow {
            true if (-MAX_ERRNO..0).contains(&short) => short,
            true => (result as u32).into(),
            false => result,
        })
    }

    /// Its errno, which may be one of those that ask for a restart.
    pub(crate) fn errno(&self) -> Option<i32> {
        self.result().filter(|result| (-MAX_ERRNO..0).contains(result)).map(|result| -result as i32)
    }

    /// Whether a signal broke it off with a code that no program sees. It is made again, or fails with `EINTR`.
    pub(crate) fn is_interrupted(&self) -> bool {
        matches!(self.errno(), Some(512..=514 | 516))
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.errno().is_some() || self.outcome == Outcome::Trapped
    }

    /// Its descriptors, in the order of its arguments.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = Used<'a>> {
        let arguments = self.signature.arguments.iter();
        arguments.filter(|it| matches!(it.kind, Kind::Descriptor)).filter_map(|argument| {
            let flow = match self.signature.flow {
                Some(Flow::Copies) if argument.name == "in_fd" => Some(Flow::Reads),
                Some(Flow::Copies) => Some(Flow::Writes),
                flow => flow,
            };
            let descriptor = self.descriptor(argument.place, Way::In);
            Some(Used { number: self.register(argument.place)? as i32, descriptor, flow })
        })
    }

    /// The socket address that it was given or told; of several messages, the first's.
    pub(crate) fn address(&self) -> Option<Address<'a>> {
        self.signature.arguments.iter().find_map(|argument| self.address_in(argument))
    }

    /// The bytes that it has moved, if it succeeded and they are known.
    pub(crate) fn bytes_moved(&self) -> Option<u64> {
        const MSG_PEEK: u64 = 2;
        let result = u64::try_from(self.result()?).ok()?;
        let named = |name: &str| {
            self.register(self.signature.arguments.iter().find(|it| it.name == name)?.place)
        };
        match self.stem() {
            stem if stem.starts_with("recv") && named("flags")? & MSG_PEEK != 0 => Some(0),
            "sendmmsg" | "recvmmsg" => {
                Some(u64::from_le_bytes(*self.piece(RESULT, Way::Out)?.bytes.first_chunk()?))
            }
            // With `MSG_TRUNC` the result is the length of the whole datagram.
            "recv" | "recvfrom" => Some(result.min(named("count")?)),
            _ => Some(result),
        }
    }

    #[inline]
    pub(super) fn register(&self, place: u8) -> Option<u64> {
        let value = *self.registers.as_ref()?.get(usize::from(place))?;
        Some(if self.signature.is_narrow { (value as u32).into() } else { value })
    }

    #[inline]
    pub(super) fn piece(&self, value: u8, way: Way) -> Option<Piece<'a>> {
        let pieces = self.pieces[0].iter().chain(self.pieces[1].iter());
        pieces.filter(|piece| piece.value == value && piece.is_of_exit == (way == Way::Out)).last()
    }

    pub(super) fn descriptor(&self, value: u8, way: Way) -> Option<Descriptor<'a>> {
        Descriptor::parse(self.piece(value, way)?.bytes)
    }

    /// A 32-bit number in a piece.
    pub(super) fn number_at(&self, value: u8, way: Way, offset: usize) -> Option<u32> {
        Some(u32::from_le_bytes(*self.piece(value, way)?.bytes.get(offset..)?.first_chunk()?))
    }

    pub(super) fn address_in(&self, argument: &Argument) -> Option<Address<'a>> {
        let (Kind::Address(way) | Kind::Message(way) | Kind::Messages(way)) = argument.kind else {
            return None;
        };
        let bytes = self.piece(argument.place, way)?.bytes;
        let room = match (way, argument.kind) {
            (Way::In, _) => None,
            (_, Kind::Address(_)) => self.number_at(argument.place + 1, Way::In, 0),
            _ => self.number_at(
                argument.place,
                Way::In,
                if self.signature.is_narrow { 4 } else { 8 },
            ),
        };
        // The kernel tells an address's whole length, also where it had room for only a part.
        room.is_none_or(|room| bytes.len() <= room as usize).then(|| Address::parse(bytes))?
    }
}
