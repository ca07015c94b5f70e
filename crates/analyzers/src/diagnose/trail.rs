//! One thread's past, in which each wait for another task is replaced by what that task did meanwhile.
//!
//! It is built forwards, so that no history has to be walked at the end, and it blurs with age, so that
//! its size is bounded. Blurring keeps each cause's total and loses only the order within a block.

use std::cmp::Reverse;
use std::ops::Range;

use super::cause::{CauseId, Causes};

/// Shorter trails are never blurred.
const SHORT: usize = 1024;
/// Each step is tried until the trail is small enough: the age of a block over its greatest length,
/// and the most causes in it that keep their stacks.
const BLURS: [(u64, usize); 5] = [(32, 2048), (16, 256), (8, 32), (4, 4), (1, 0)];

/// Time spent on one cause. Pieces with equal ends form a block, and share its length.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub(super) start_ns: u64,
    pub(super) end_ns: u64,
    pub(super) cause: CauseId,
    pub(super) spent_ns: u64,
}

impl Piece {
    pub(super) fn whole(span: Range<u64>, cause: CauseId) -> Self {
        let spent_ns = span.end.saturating_sub(span.start);
        Self { start_ns: span.start, end_ns: span.end, cause, spent_ns }
    }

    fn is_whole(&self) -> bool {
        self.spent_ns == self.end_ns - self.start_ns
    }

    fn clipped(self, span: &Range<u64>) -> Self {
        let (start_ns, end_ns) = (self.start_ns.max(span.start), self.end_ns.min(span.end));
        let kept_ns = end_ns.saturating_sub(start_ns);
        let spent_ns = scale(self.spent_ns, kept_ns, self.end_ns - self.start_ns);
        Self { start_ns, end_ns, spent_ns, ..self }
    }
}

/// `amount * part / whole`.
pub(super) fn scale(amount: u64, part: u64, whole: u64) -> u64 {
    if part >= whole {
        return amount;
    }
    (u128::from(amount) * u128::from(part) / u128::from(whole)) as u64
}

#[derive(Debug, Default)]
pub(super) struct Trail {
    pieces: Vec<Piece>,
    /// Its length after the last blurring.
    settled: usize,
}

impl Trail {
    #[inline]
    pub(super) fn push(&mut self, piece: Piece) {
        match self.pieces.last_mut() {
            _ if piece.spent_ns == 0 => {}
            Some(last)
                if (last.cause, last.end_ns) == (piece.cause, piece.start_ns)
                    && last.is_whole()
                    && piece.is_whole() =>
            {
                *last = Piece::whole(last.start_ns..piece.end_ns, last.cause);
            }
            _ => self.pieces.push(piece),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.pieces.len()
    }

    /// The part within `span`, oldest first.
    pub(super) fn within(&self, span: Range<u64>) -> impl Iterator<Item = Piece> + '_ {
        let first = self.pieces.partition_point(|piece| piece.end_ns <= span.start);
        let end_ns = span.end;
        let pieces = self.pieces[first..].iter().take_while(move |piece| piece.start_ns < end_ns);
        pieces.map(move |piece| piece.clipped(&span)).filter(|piece| piece.spent_ns > 0)
    }

    /// Forgets all from `time_ns` on.
    pub(super) fn cut(&mut self, time_ns: u64) {
        self.pieces.truncate(self.pieces.partition_point(|piece| piece.start_ns < time_ns));
        for piece in self.pieces.iter_mut().rev().take_while(|piece| piece.end_ns > time_ns) {
            *piece = piece.clipped(&(0..time_ns));
        }
    }

    /// Blurs it if it has grown, to about `allowance` pieces at most.
    #[inline]
    pub(super) fn tidy(&mut self, allowance: usize, causes: &mut Causes) {
        if self.pieces.len() > (2 * self.settled).max(SHORT.min(allowance)) {
            for (fineness, most_causes) in BLURS {
                self.blur(fineness, most_causes, causes);
                if self.pieces.len() <= allowance / 2 {
                    break;
                }
            }
            self.settled = self.pieces.len();
        }
    }

    #[cold]
    fn blur(&mut self, fineness: u64, most_causes: usize, causes: &mut Causes) {
        let now_ns = self.pieces.last().map_or(0, |piece| piece.end_ns);
        let old = std::mem::take(&mut self.pieces);
        let (mut rest, mut block) = (&old[..], Vec::new());
        while let Some(&first) = rest.first() {
            let fits = |piece: &&Piece| {
                piece.end_ns == first.end_ns
                    || piece.end_ns - first.start_ns <= (now_ns - piece.end_ns) / fineness
            };
            let (taken, later) = rest.split_at(rest.iter().take_while(fits).count());
            let (start_ns, end_ns) = (first.start_ns, taken[taken.len() - 1].end_ns);
            block.extend(taken.iter().map(|&piece| Piece { start_ns, end_ns, ..piece }));
            join_equal_causes(&mut block);
            if block.len() > most_causes {
                block.sort_unstable_by_key(|piece| (Reverse(piece.spent_ns), piece.cause));
                for piece in &mut block[most_causes..] {
                    piece.cause = causes.bare(piece.cause);
                }
                join_equal_causes(&mut block);
            }
            self.pieces.append(&mut block);
            rest = later;
        }
    }
}

fn join_equal_causes(block: &mut Vec<Piece>) {
    block.sort_unstable_by_key(|piece| piece.cause);
    block.dedup_by(|later, first| {
        let same = later.cause == first.cause;
        first.spent_ns += if same { later.spent_ns } else { 0 };
        same
    });
}
