//! `locks`: exact answers on scripted events, and planted ones in real programs.
#![allow(clippy::unwrap_used)]

mod planted;
#[path = "../requests/played.rs"]
mod played;
mod scripted;
