//! A writer with a thread of its own, so that a slow terminal or pipe does not stop the draining of rings.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

/// Output waits in pieces of this size, so that memory goes back as a backlog is worked off.
const PIECE: usize = 256 << 10;
const MAX_SPARE_PIECES: usize = 8;

#[derive(Default)]
struct State {
    pieces: VecDeque<Vec<u8>>,
    /// The bytes in them, and in the one that is being written.
    waiting: usize,
    spare: Vec<Vec<u8>>,
    closed: bool,
    failure: Option<io::Error>,
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

impl Queue {
    fn when(&self, ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        self.changed
            .wait_while(state, |state| !ready(state))
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn copy_to(&self, mut writer: impl Write) {
        loop {
            let next = self.when(|state| state.closed || state.waiting > 0).pieces.pop_front();
            let Some(mut piece) = next else { return };
            let outcome = writer.write_all(&piece).and_then(|()| writer.flush());
            let mut state = self.when(|_| true);
            (state.waiting, state.failure) = (state.waiting - piece.len(), outcome.err());
            self.changed.notify_all();
            if state.failure.is_some() {
                return;
            }
            piece.clear();
            if state.spare.len() < MAX_SPARE_PIECES {
                state.spare.push(piece);
            }
        }
    }
}

impl State {
    /// Takes as much as fits in one piece, and says how much that is.
    fn add(&mut self, bytes: &[u8]) -> usize {
        let mut piece = (self.pieces.pop_back_if(|last| last.len() < PIECE))
            .or_else(|| self.spare.pop())
            .unwrap_or_else(|| Vec::with_capacity(PIECE));
        let taken = bytes.len().min(PIECE - piece.len());
        piece.extend_from_slice(&bytes[..taken]);
        self.pieces.push_back(piece);
        self.waiting += taken;
        taken
    }
}

/// Once `capacity` bytes wait, writing blocks; the kernel then drops events, and counts them.
pub(super) struct BackgroundWriter {
    queue: Arc<Queue>,
    capacity: usize,
    thread: Option<JoinHandle<()>>,
}

impl BackgroundWriter {
    pub(super) fn new(writer: impl Write + Send + 'static, capacity: usize) -> io::Result<Self> {
        let queue = Arc::<Queue>::default();
        let theirs = Arc::clone(&queue);
        let thread = std::thread::Builder::new()
            .name("perfscope-out".into())
            .spawn(move || theirs.copy_to(writer))?;
        Ok(Self { queue, capacity, thread: Some(thread) })
    }

    /// Waits until everything is written.
    pub(super) fn close(&mut self) -> io::Result<()> {
        self.queue.when(|_| true).closed = true;
        self.queue.changed.notify_all();
        self.thread.take().map(JoinHandle::join);
        self.flush()
    }
}

fn check(state: &State) -> io::Result<()> {
    state
        .failure
        .as_ref()
        .map_or(Ok(()), |failure| Err(io::Error::new(failure.kind(), failure.to_string())))
}

impl Write for BackgroundWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut state =
            self.queue.when(|state| state.waiting < self.capacity || state.failure.is_some());
        check(&state)?;
        self.queue.changed.notify_all();
        Ok(state.add(bytes))
    }

    /// It does not wait: the thread writes as soon as it can.
    fn flush(&mut self) -> io::Result<()> {
        check(&self.queue.when(|_| true))
    }
}

impl Drop for BackgroundWriter {
    fn drop(&mut self) {
        let _ = self.close();
    }
}
