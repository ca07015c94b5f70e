//! Frames over a socket or a port. Nothing here blocks.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::tls::{Stream, Wrap};
use super::wire::{self, Message, OtherVersion};

const READ_SIZE: usize = 64 << 10;

pub(super) struct Link {
    descriptor: File,
    stream: Box<dyn Stream>,
    max_body: usize,
    inbound: Vec<u8>,
    /// The bytes of `inbound` that are done with.
    taken: usize,
    outbound: VecDeque<Arc<[u8]>>,
    /// The bytes of the first outbound frame that have been written.
    written: usize,
    queued: usize,
    is_blocked: bool,
    /// TLS may hold more than the last read took, and the socket would not say so.
    may_hold_more: bool,
}

impl Link {
    pub(super) fn new(fd: OwnedFd, tls: Option<&Wrap>, max_body: usize) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        let descriptor = File::from(fd);
        let copy = descriptor.try_clone()?;
        Ok(Self {
            stream: match tls {
                Some(wrap) => wrap(copy)?,
                None => Box::new(copy),
            },
            descriptor,
            max_body,
            inbound: Vec::new(),
            taken: 0,
            outbound: VecDeque::new(),
            written: 0,
            queued: 0,
            is_blocked: false,
            may_hold_more: false,
        })
    }

    /// The bytes that wait to be written.
    pub(super) fn queued(&self) -> usize {
        self.queued
    }

    /// Whether all that was sent has left, TLS's buffer too.
    pub(super) fn is_flushed(&self) -> bool {
        self.queued == 0 && !self.is_blocked
    }

    /// Allows larger frames, once the other end has been let in.
    pub(super) fn take_bodies_of(&mut self, max_body: usize) {
        self.max_body = max_body;
    }

    pub(super) fn send(&mut self, frame: impl Into<Arc<[u8]>>) {
        let frame = frame.into();
        self.queued += frame.len();
        self.outbound.push_back(frame);
    }

    /// Sends a frame ahead of all that have not been begun.
    pub(super) fn send_first(&mut self, frame: Vec<u8>) {
        self.queued += frame.len();
        self.outbound.insert(usize::from(self.written > 0), frame.into());
    }

    /// Drops the frames that have not been begun.
    pub(super) fn forget_queued(&mut self) {
        self.outbound.truncate(usize::from(self.written > 0));
        self.queued = self.outbound.iter().map(|frame| frame.len()).sum();
    }

    /// Writes what the descriptor will take.
    pub(super) fn write(&mut self) -> io::Result<()> {
        let mut write_all = || {
            while let Some(frame) = self.outbound.front() {
                match self.stream.write(&frame[self.written..])? {
                    0 => break,
                    len => self.written += len,
                }
                if self.written == frame.len() {
                    self.queued -= std::mem::take(&mut self.written);
                    self.outbound.pop_front();
                }
            }
            self.stream.flush()
        };
        let outcome = write_all();
        self.is_blocked = outcome.is_err();
        outcome.or_else(unless_busy)
    }

    /// Reads what has come, and says whether anything had. The stream's end is an error.
    pub(super) fn read(&mut self) -> io::Result<bool> {
        self.inbound.drain(..std::mem::take(&mut self.taken));
        let mut buffer = [0; READ_SIZE];
        let outcome = self.stream.read(&mut buffer);
        self.may_hold_more = outcome.is_ok();
        match outcome {
            Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the other end hung up")),
            Ok(len) => {
                self.inbound.extend_from_slice(&buffer[..len]);
                Ok(true)
            }
            Err(cause) => unless_busy(cause).map(|()| false),
        }
    }

    /// What has been read and not yet taken as messages.
    pub(super) fn unread(&self) -> &[u8] {
        &self.inbound[self.taken..]
    }

    /// Whether what is unread begins with the type of a TLS alert, and that protocol's major version.
    pub(super) fn has_tls_alert(&self) -> bool {
        self.unread().starts_with(&[21, 3])
    }

    /// Whether what is unread cannot be the start of a frame.
    pub(super) fn begins_with_no_frame(&self) -> bool {
        self.unread().iter().zip(wire::MARK).any(|(theirs, ours)| theirs != ours)
    }

    pub(super) fn message(&mut self) -> Result<Option<Message<'_>>, OtherVersion> {
        let (message, used) = wire::next(&self.inbound[self.taken..], self.max_body)?;
        self.taken += used;
        Ok(message)
    }

    /// The descriptor, blocking again, for a stream that turned out to be something else.
    pub(super) fn into_blocking(self) -> io::Result<File> {
        rustix::io::ioctl_fionbio(&self.descriptor, false)?;
        Ok(self.descriptor)
    }
}

fn unless_busy(cause: io::Error) -> io::Result<()> {
    match cause.kind() {
        ErrorKind::WouldBlock | ErrorKind::Interrupted => Ok(()),
        _ => Err(cause),
    }
}

/// Sleeps until a link has work or one of `others` is ready, for `millis` at most.
pub(super) fn wait<'a>(
    links: impl IntoIterator<Item = &'a Link>,
    mut others: Vec<PollFd<'a>>,
    millis: u16,
) {
    for link in links {
        if link.may_hold_more {
            return;
        }
        let flags = if link.is_blocked { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        others.push(PollFd::new(&link.descriptor, flags));
    }
    let timeout = Timespec { tv_sec: 0, tv_nsec: (u32::from(millis) * 1_000_000) as _ };
    // A signal only makes the caller look sooner.
    let _ = poll(&mut others, Some(&timeout));
}
