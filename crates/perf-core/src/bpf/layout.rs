//! The words that the programs write, as `tasks.h` and `sums.h` lay them out, and what they mean.

use crate::{Snapshot, Words};

/// The first word of a snapshot's key.
pub(super) mod kind {
    pub(in crate::bpf) const SUBJECT: u64 = 1;
    pub(in crate::bpf) const SLOW: u64 = 2;
    /// A pair that was open at the end of an interval, and has ended since.
    pub(in crate::bpf) const CROSSING: u64 = 3;
    pub(in crate::bpf) const SUM: u64 = 4;
    pub(in crate::bpf) const OPEN: u64 = 5;
    pub(in crate::bpf) const UNSEEN: u64 = 6;
    pub(in crate::bpf) const STIRRED: u64 = 7;
}

/// The word of a sum whose upper half is its interval.
pub(super) const CELL_PLACE: usize = 2;
/// A pair is a start, a what, a subject, a CPU and three ids. A task's entry begins with one, and so does
/// a record after its kind and time.
pub(super) const PAIR_WORDS: usize = 7;
pub(super) const PAIR_CPU: usize = 3;
pub(super) const PAIR_KERNEL_TID: usize = 6;
pub(super) const TASK_PHASE: usize = 7;

/// What began a pair.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum What {
    /// A system call.
    Call {
        /// Its number.
        number: i64,
        /// Whether that is from the table of 32-bit programs.
        narrow: bool,
        /// The error that the program saw, or 0. It is 4096 if seccomp raised `SIGSYS`.
        error: u16,
    },
    /// A wait for a CPU after a wakeup.
    Woken,
    /// A wait for a CPU after a preemption.
    Preempted,
    /// The first wait for a CPU of a new task.
    Born,
    /// A sleep, in the state that `ps` shows by this letter.
    Sleep(u8),
    /// An exit of a virtual CPU.
    Exit {
        /// The field `isa` of `kvm:kvm_exit`, or on arm64 `ret`.
        kind: u32,
        /// The field `exit_reason`, or on arm64 `esr_ec`.
        code: u32,
        /// The virtual CPU, if the event gives it and threads are kept apart.
        vcpu: Option<u32>,
    },
    /// The sum is not about a pair.
    Nothing,
}

impl What {
    fn of(word: u64) -> Self {
        let (low, fifth, upper) = (word as u32, (word >> 32) as u8, (word >> 40) as u16);
        match (word >> 56, low) {
            (1, _) => Self::Call { number: (low as i32).into(), narrow: fifth != 0, error: upper },
            (2, 0) => Self::Woken,
            (2, 1) => Self::Preempted,
            (2, _) => Self::Born,
            (3, _) => Self::Sleep(low as u8),
            (4, code) => {
                Self::Exit { kind: fifth.into(), code, vcpu: u32::from(upper).checked_sub(1) }
            }
            _ => Self::Nothing,
        }
    }
}

/// What a [`Sum`] counts.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Tally {
    /// Pairs that ended.
    Timed,
    /// Pairs that ended and were slow. Each has also come as a [`Reading::Slow`].
    Slow,
    /// Starts that have no end, such as `exit_group`.
    Untimed,
    /// System calls that were made again after a signal.
    Restarted,
    /// System calls, timed already, that turned out to fail once a signal's handler had returned.
    FailedLater,
    /// System calls whose return was not seen.
    Unanswered,
    /// Tasks that ended.
    Exited,
    /// Context switches that were not seen. The times are those that were left out.
    MissedSwitch,
    /// Wakeups that were not seen.
    MissedWakeup,
    /// Context switches that were not seen and were given a time. The times are the most that this is out by.
    Inferred,
    /// System calls that seccomp answered. They have a return and no entry.
    Refused,
}

/// Pairs whose lengths lie within 1/16 of each other.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sum {
    /// The [`Subject::id`], or 0 if tasks are not kept apart.
    pub subject: u64,
    /// What began them.
    pub what: What,
    /// What became of them.
    pub tally: Tally,
    /// How many there were.
    pub count: u64,
    /// Their lengths added up.
    pub total_ns: u64,
    /// The shortest.
    pub min_ns: u64,
    /// The longest.
    pub max_ns: u64,
    /// The part of the total that earlier intervals told of as [`Reading::Open`].
    pub told_ns: u64,
}

/// One pair.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Pair {
    /// When it began.
    pub start_ns: u64,
    /// What began it.
    pub what: What,
    /// The [`Subject::id`], or 0.
    pub subject: u64,
    /// The CPU that it began on, or for a wait the one that the task got.
    pub cpu: u32,
    /// The process, or 0 outside our pid namespace.
    pub pid: u32,
    /// The thread, or 0 outside our pid namespace.
    pub tid: u32,
    /// The thread as the kernel numbers it.
    pub kernel_tid: u32,
}

/// A task, a name or a stack that sums are kept by. It is told before them, and anew in each interval.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Subject<'a> {
    /// What sums and pairs call it.
    pub id: u64,
    /// The process, or 0 outside our pid namespace.
    pub pid: u32,
    /// The thread, or 0 outside our pid namespace.
    pub tid: u32,
    /// The thread as the kernel numbers it.
    pub kernel_tid: u32,
    /// When the thread was created, which tells it from others that had its number.
    pub born_ns: u64,
    name: [u8; 16],
    /// Return addresses in the kernel, leaf first. The first few are the tracing's own.
    pub kernel_frames: &'a [u64],
    /// The program counter and return addresses in the program, leaf first.
    pub user_frames: &'a [u64],
    /// What the program behind the source's [`Relay`](super::Relay) made of the stack, or 0.
    pub digest: u64,
    /// The words that a later stage has added to the snapshot: a [mixed stack](crate::Event::mixed_stack).
    pub mixed_stack: &'a [u64],
}

impl Subject<'_> {
    /// The thread's name.
    pub fn name(&self) -> &[u8] {
        &self.name[..memchr::memchr(0, &self.name).unwrap_or(self.name.len())]
    }
}

/// What a snapshot from a [`SummarySource`](super::SummarySource) says.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Reading<'a> {
    /// A subject that sums may name from now on.
    Subject(Subject<'a>),
    /// Pairs that ended in the current interval.
    Sum(Sum),
    /// A slow pair, which ended at the snapshot's time. [`Pairs`](super::Pairs) says what the words are.
    Slow(Pair, &'a [u64; 8]),
    /// A pair that is still open at the end of the run. Waits and sleeps are told at the end of each interval too.
    Open(Pair),
    /// How many of the threads that the target began with have done nothing yet. It ends each interval.
    Unseen(u64),
    /// The first sign of life of a thread that was there before the run, which ends what it had
    /// [under way](crate::UnderWay). If that sign is the return of a call, with its result.
    Stirred(Subject<'a>, Option<i64>),
}

impl<'a> Reading<'a> {
    /// `None` if the snapshot is of something else.
    pub fn of(snapshot: &Snapshot<'a>) -> Option<Self> {
        Some(match (snapshot.key, snapshot.values) {
            (
                [kind::SUM],
                &[subject, what, place, count, total_ns, inverted, max_ns, told_ns, _],
            ) => {
                let min_ns = !inverted;
                let (what, tally) = (What::of(what), tally(place)?);
                Self::Sum(Sum { subject, what, tally, count, total_ns, min_ns, max_ns, told_ns })
            }
            ([kind::UNSEEN], &[threads]) => Self::Unseen(threads),
            ([kind::OPEN], words) => Self::Open(pair(words)?),
            ([kind::SLOW], words) => Self::Slow(pair(words)?, words.last_chunk()?),
            ([kind::SUBJECT], words) => Self::Subject(subject(words)?),
            ([kind::STIRRED], words) => {
                let &[_, returned, result, ..] = words.last_chunk::<8>()?;
                Self::Stirred(subject(words)?, (returned != 0).then_some(result as i64))
            }
            _ => return None,
        })
    }
}

fn tally(place: u64) -> Option<Tally> {
    use Tally::*;
    let all = [
        Timed,
        Slow,
        Untimed,
        Restarted,
        FailedLater,
        Unanswered,
        Exited,
        MissedSwitch,
        MissedWakeup,
        Inferred,
        Refused,
    ];
    all.get(usize::from((place >> 24) as u8)).copied()
}

fn pair(words: &[u64]) -> Option<Pair> {
    let &[start_ns, what, subject, cpu, pid, tid, kernel_tid] = words.first_chunk()?;
    let [cpu, pid, tid, kernel_tid] = [cpu, pid, tid, kernel_tid].map(|word| word as u32);
    Some(Pair { start_ns, what: What::of(what), subject, cpu, pid, tid, kernel_tid })
}

fn subject(words: &[u64]) -> Option<Subject<'_>> {
    let Pair { subject: id, pid, tid, kernel_tid, .. } = pair(words)?;
    let (&[born_ns, name_start, name_end], rest) = words[PAIR_WORDS..].split_first_chunk()?;
    let (&[in_kernel, in_program, digest, ..], frames) = rest.split_first_chunk::<8>()?;
    let (kernel_frames, rest) = frames.split_at_checked(in_kernel as usize)?;
    let (user_frames, mixed_stack) = rest.split_at(rest.len().min(in_program as usize));
    let name = (u128::from(name_end) << 64 | u128::from(name_start)).to_le_bytes();
    Some(Subject {
        id,
        pid,
        tid,
        kernel_tid,
        born_ns,
        name,
        kernel_frames,
        user_frames,
        digest,
        mixed_stack,
    })
}

/// Splits a record into its kind, its time and the rest.
pub(super) fn split_record(bytes: &[u8]) -> Option<(u64, u64, Vec<u64>)> {
    let mut words = Words::new(bytes).iter();
    Some((words.next()?, words.next()?, words.collect()))
}
