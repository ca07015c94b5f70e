//! A writer with a thread of its own, so that a slow terminal or pipe does not stop the draining of rings.

use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

#[derive(Default)]
struct State {
    pending: Vec<u8>,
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
        let mut batch = Vec::new();
        loop {
            std::mem::swap(
                &mut batch,
                &mut self.when(|state| state.closed || !state.pending.is_empty()).pending,
            );
            self.changed.notify_all();
            if batch.is_empty() {
                return;
            }
            if let Err(failure) = writer.write_all(&batch).and_then(|()| writer.flush()) {
                self.when(|_| true).failure = Some(failure);
                return self.changed.notify_all();
            }
            batch.clear();
        }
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
            self.queue.when(|state| state.pending.len() < self.capacity || state.failure.is_some());
        check(&state)?;
        state.pending.extend_from_slice(bytes);
        self.queue.changed.notify_all();
        Ok(bytes.len())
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
