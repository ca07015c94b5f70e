//! The way from an eBPF program to the events that it writes samples to.

#![cfg_attr(not(feature = "bpf"), allow(dead_code))]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::put;
use crate::live::descriptor::Descriptor;

/// Two maps of the program: its events by CPU, and a place for the program that is to run after each sample.
#[derive(Clone, Debug)]
pub(crate) struct Feeder(Arc<[OwnedFd; 2]>);

impl Feeder {
    pub(crate) fn new(events: OwnedFd, sequel: OwnedFd) -> Self {
        Self(Arc::new([events, sequel]))
    }

    pub(crate) fn connect(&self, cpu: u32, event: &Descriptor) -> io::Result<()> {
        put(&self.0[0], cpu.into(), event.as_fd().as_raw_fd() as u64)
    }

    /// `program` is for raw tracepoints.
    pub(crate) fn lead_to(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        put(&self.0[1], 0, program.as_raw_fd() as u64)
    }
}

impl PartialEq for Feeder {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Feeder {}
