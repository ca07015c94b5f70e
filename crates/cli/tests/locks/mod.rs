//! `locks`: exact answers on scripted events, and planted ones in real programs.
mod planted;
mod scripted;
