//! What a task is doing, and how one kernel spells it in `prev_state`.

use perfscope_core::{Error, Result};
use perfscope_tracefs::{EventFormat, NoEnvironment, Printer};

/// What a task is doing.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum State {
    /// On a CPU.
    Running,
    /// Waiting for a CPU.
    Runnable,
    /// Waiting for an event; a signal ends it.
    Sleeping,
    /// Waiting for a disk or a kernel lock, as a rule. It counts towards the load average.
    Uninterruptible,
    /// Stopped by a signal.
    Stopped,
    /// Stopped by a debugger.
    Traced,
    /// A kernel thread with no work.
    Idle,
    /// A per-CPU kernel thread whose CPU is offline.
    Parked,
    /// Blocked in a state that only this kernel has.
    Other,
    /// Gone.
    Dead,
    /// Not seen yet, or not since a gap.
    Unknown,
}

impl State {
    /// The states in which a task spends time, in the order of their discriminants.
    pub(crate) const TIMED: [Self; 9] = [
        Self::Running,
        Self::Runnable,
        Self::Sleeping,
        Self::Uninterruptible,
        Self::Stopped,
        Self::Traced,
        Self::Idle,
        Self::Parked,
        Self::Other,
    ];

    /// Whether only a wakeup ends it.
    #[inline]
    pub(crate) fn is_blocked(self) -> bool {
        (Self::Sleeping..=Self::Other).contains(&self)
    }

    /// The letter that `ps` shows, and `RD` for run delay.
    pub(crate) fn letter(self) -> &'static str {
        self.names().0
    }

    /// The state in words.
    pub(crate) fn meaning(self) -> &'static str {
        self.names().1
    }

    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Running => ("R", "running"),
            Self::Runnable => ("RD", "waiting for a CPU"),
            Self::Sleeping => ("S", "sleeping"),
            Self::Uninterruptible => ("D", "uninterruptible"),
            Self::Stopped => ("T", "stopped"),
            Self::Traced => ("t", "stopped by a debugger"),
            Self::Idle => ("I", "idle kernel thread"),
            Self::Parked => ("P", "parked"),
            Self::Other => ("?", "blocked"),
            Self::Dead => ("X", "dead"),
            Self::Unknown => ("", "unknown"),
        }
    }

    /// Reads the letter that `ps` shows, in which running and runnable are one.
    pub(crate) fn from_letter(letter: u8) -> Self {
        Self::from_letters(&[letter])
    }

    /// Reads what the kernel prints, such as `R+` or `D|K`.
    fn from_letters(text: &[u8]) -> Self {
        let has = |letters: &str| {
            let mut flags = text.split(|&byte| byte == b'|');
            flags.any(|flag| matches!(flag, [letter] if letters.as_bytes().contains(letter)))
        };
        // A task preempted on its way to sleep stays runnable, and W is a wakeup under way.
        match () {
            () if text.ends_with(b"+") || has("RW") => Self::Runnable,
            () if has("XZx") => Self::Dead,
            // Before Linux 4.14, the idle state is D with "no load".
            () if has("I") || has("D") && has("N") => Self::Idle,
            () if has("t") => Self::Traced,
            () if has("T") => Self::Stopped,
            () if has("P") => Self::Parked,
            () if has("D") => Self::Uninterruptible,
            () if has("S") => Self::Sleeping,
            () => Self::Other,
        }
    }
}

/// Decodes `prev_state` by having the event's own `print fmt` print each value, once.
///
/// The bits of the letters and the preemption bit have all moved between kernels, and vendors add more.
#[derive(Debug)]
pub(super) struct StateDecoder {
    printer: Printer,
    payload: Vec<u8>,
    field: std::ops::Range<usize>,
    big_endian: bool,
    /// By value. `Unknown` has not been asked for yet.
    known: Vec<State>,
}

impl StateDecoder {
    /// Above the highest preemption bit of any kernel.
    const CACHED_VALUES: usize = 1 << 14;

    pub(super) fn new(switch: &EventFormat) -> Result<Self> {
        switch.int_field("prev_state")?;
        let field = switch.field("prev_state")?;
        let mut decoder = Self {
            printer: Printer::new(switch),
            payload: vec![0; switch.min_payload_size()],
            field: field.offset()..field.offset() + field.size(),
            big_endian: switch.layout().is_big_endian(),
            known: vec![State::Unknown; Self::CACHED_VALUES],
        };
        if [0, 1].map(|value| decoder.decode(value)) != [State::Runnable, State::Sleeping] {
            return Err(Error::input(format!(
                "the format of sched:sched_switch does not say what prev_state means, so task states \
                 cannot be told apart; its print fmt is {}",
                switch.print_fmt()
            )));
        }
        Ok(decoder)
    }

    /// The state that a task is in after it left the CPU with this `prev_state`.
    #[inline]
    pub(super) fn decode(&mut self, value: i64) -> State {
        match usize::try_from(value).ok().and_then(|value| self.known.get(value)) {
            Some(&state) if state != State::Unknown => state,
            _ => self.print(value),
        }
    }

    #[cold]
    fn print(&mut self, value: i64) -> State {
        const KEY: &[u8] = b"prev_state=";
        if let Some(bytes) = self.payload.get_mut(self.field.clone()) {
            bytes.iter_mut().zip(value.to_le_bytes()).for_each(|(byte, value)| *byte = value);
            if self.big_endian {
                bytes.reverse();
            }
        }
        let mut line = Vec::new();
        self.printer.print(&self.payload, &mut NoEnvironment, &mut line);
        let letters = memchr::memmem::find(&line, KEY)
            .and_then(|start| line[start + KEY.len()..].split(|&byte| byte == b' ').next());
        let state = letters.map_or(State::Other, State::from_letters);
        if let Some(known) = usize::try_from(value).ok().and_then(|value| self.known.get_mut(value))
        {
            *known = state;
        }
        state
    }
}
