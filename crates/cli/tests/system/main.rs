//! The memory and whole-machine analyzers, and the options that keep any analyzer running unattended.

mod leaks;
mod scripted;
