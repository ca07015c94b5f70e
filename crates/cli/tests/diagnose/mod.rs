//! `diagnose` on programs with planted causes, on real ones, and in a browser.
mod page;
mod planted;
mod real;
mod rig;
mod targets;
