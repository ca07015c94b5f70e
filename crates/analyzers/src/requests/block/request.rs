//! Block requests under way. Events give a request no number, only its disk and first sector.

use crate::pairing::OpenPairs;
use crate::{StackId, TaskName};

/// Requests that can wait at one sector.
const MAX_TWINS: usize = 1024;
/// The kernel gives up on a command after 30 s, so a request this quiet is gone.
const MAX_SILENCE_NS: u64 = 120_000_000_000;

/// An event in a request's life.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) enum Stage {
    #[default]
    Get,
    Insert,
    Issue,
    Requeue,
    Complete,
}

impl Stage {
    pub(super) fn event(self) -> &'static str {
        match self {
            Self::Get => "block:block_getrq",
            Self::Insert => "block:block_rq_insert",
            Self::Issue => "block:block_rq_issue",
            Self::Requeue => "block:block_rq_requeue",
            Self::Complete => "block:block_rq_complete",
        }
    }

    pub(super) fn name(self) -> &'static str {
        self.event().trim_start_matches("block:")
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) enum Operation {
    Read,
    Write,
    Discard,
    Flush,
    Other,
}

impl Operation {
    /// From the field `rwbs`. A leading `F` before another operation's letter asks for a flush first.
    pub(super) fn parse(letters: &[u8]) -> Self {
        match letters {
            [b'R', ..] | [b'F', b'R', ..] => Self::Read,
            [b'W', ..] | [b'F', b'W', ..] => Self::Write,
            [b'D' | b'E', ..] | [b'F', b'D' | b'E', ..] => Self::Discard,
            [b'F', b'N', ..] => Self::Other,
            [b'F', ..] => Self::Flush,
            _ => Self::Other,
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Discard => "discard",
            Self::Flush => "flush",
            Self::Other => "other",
        }
    }
}

/// All that identifies a request. A flush has no sector.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct Place {
    pub(super) disk: u32,
    pub(super) sector: Option<u64>,
    pub(super) operation: Operation,
}

impl Place {
    /// Places may share a key: each request keeps its own.
    fn key(self) -> u64 {
        self.sector.unwrap_or(u64::MAX) ^ u64::from(self.disk).rotate_right(24)
    }

    pub(super) fn advanced(self, sectors: u32) -> Self {
        Self { sector: self.sector.map(|sector| sector.wrapping_add(sectors.into())), ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub(super) place: Place,
    /// Those still to be done, as of the last event.
    pub(super) sectors: u32,
    pub(super) done_sectors: u64,
    pub(super) failed: bool,
    /// Whether it must reach the medium, and its disk has to be flushed for that.
    pub(super) flushes_after: bool,
    pub(super) stage: Stage,
    pub(super) stage_ns: u64,
    pub(super) first_ns: u64,
    /// Others' requests are followed too, so that their events are not taken for those of the target's.
    pub(super) is_target: bool,
    /// The device that it is reported under: a place among those that were asked for, or else the disk.
    pub(super) device: u32,
    pub(super) tid: u32,
    pub(super) name: TaskName,
    pub(super) stack: Option<StackId>,
}

/// Requests at one place are taken to move on in the order that they came.
#[derive(Debug, Default)]
pub(super) struct InFlight {
    pub(super) open: OpenPairs<Vec<Request>>,
    /// The target's requests that were given up.
    pub(super) unanswered: u64,
    /// The target's completions that could have been another request's.
    pub(super) ambiguous: u64,
}

impl InFlight {
    /// Inside a gap the request is dropped.
    pub(super) fn put(&mut self, request: Request, now_ns: u64) {
        let key = request.place.key();
        let Some((_, twins)) = self.open.get(key) else {
            if let Some(twins) = self.open.open(key, now_ns) {
                twins.clear();
                twins.push(request);
            }
            return;
        };
        let mut excess = (twins.len() + 1).saturating_sub(MAX_TWINS);
        twins.retain(|twin| {
            let stays = excess == 0 && now_ns.saturating_sub(twin.stage_ns) < MAX_SILENCE_NS;
            excess = excess.saturating_sub(1);
            self.unanswered += u64::from(!stays && twin.is_target);
            stays
        });
        twins.push(request);
    }

    /// Removes the request at `place` that has been longest in one of `stages`.
    pub(super) fn take(&mut self, place: Place, stages: &[Stage]) -> Option<Request> {
        let (_, twins) = self.open.get(place.key())?;
        let fits = |twin: &Request| twin.place == place && stages.contains(&twin.stage);
        let request = twins.remove(twins.iter().position(fits)?);
        if twins.is_empty() {
            self.open.close(place.key());
        } else if request.stage == Stage::Issue && request.is_target {
            self.ambiguous += u64::from(twins.iter().any(fits));
        }
        Some(request)
    }

    pub(super) fn of_target(&self) -> impl Iterator<Item = &Request> {
        self.open.iter().flat_map(|(.., twins)| twins).filter(|request| request.is_target)
    }
}
