//! The memory and whole-machine analyzers, and the options that keep any analyzer running unattended.

#![allow(clippy::unwrap_used)]

mod leaks;
mod scripted;
