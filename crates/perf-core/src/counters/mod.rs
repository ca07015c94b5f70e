//! Counting events, and the events that this machine has.
