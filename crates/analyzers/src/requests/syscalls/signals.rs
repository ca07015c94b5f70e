//! What becomes of a call that a signal breaks off.
//!
//! Such a call ends with a code that no program ever sees. Only afterwards does the kernel decide
//! between making the call again and failing it with `EINTR`, and the thread's next events show which.

use rustc_hash::FxHashMap;

use super::names::{CallId, Kind};

pub(super) const EINTR: i64 = 4;
/// Only threads that died unseen can fill the table.
const MAX_THREADS: usize = 1 << 16;

/// `ERESTARTSYS`, `ERESTARTNOINTR`, `ERESTARTNOHAND` or `ERESTART_RESTARTBLOCK`.
#[inline]
pub(super) fn is_interruption(result: i64) -> bool {
    matches!(result, -514..=-512 | -516)
}

/// Each thread's interrupted call, with a digest of its arguments.
#[derive(Debug, Default)]
pub(super) struct Interrupted(FxHashMap<u64, (CallId, u64)>);

impl Interrupted {
    pub(super) fn remember(&mut self, thread: u64, call: CallId, arguments: u64) {
        if self.0.len() >= MAX_THREADS {
            self.clear();
        }
        self.0.insert(thread, (call, arguments));
    }

    /// The interrupted call, if this entry takes it up again. A handler may make the same call, but
    /// hardly with the same six registers.
    #[inline]
    pub(super) fn resumed_by(
        &mut self,
        thread: u64,
        (call, kind): (CallId, Kind),
        arguments: u64,
    ) -> Option<CallId> {
        let interrupted = *self.0.get(&thread)?;
        (kind == Kind::Restart || interrupted == (call, arguments)).then(|| self.take(thread))?
    }

    pub(super) fn take(&mut self, thread: u64) -> Option<CallId> {
        self.0.remove(&thread).map(|(call, _)| call)
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }
}
