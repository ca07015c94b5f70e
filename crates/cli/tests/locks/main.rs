//! `locks`: exact answers on scripted events, and planted ones in real programs.
#![allow(clippy::unwrap_used)]

mod planted;
#[path = "../requests/played.rs"]
#[allow(dead_code, reason = "another suite uses the rest")]
mod played;
mod scripted;
