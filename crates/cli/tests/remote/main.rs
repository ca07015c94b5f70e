//! `agent`, `collector`, `task` and `--collector`, as real processes on loopback.
#![allow(clippy::unwrap_used, reason = "a test's helpers fail as the test would")]

mod access;
mod files;
mod outages;
mod protocol;
mod reports;
mod rig;
mod s3;
mod tasks;
