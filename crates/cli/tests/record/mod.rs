//! Recordings: against real perf, other people's files, replays, and files that are cut or damaged.
mod against_perf;
mod corpus;
mod demo;
mod folders;
mod limits;
mod narrowing;
mod newer_perf;
mod options;
mod other_records;
mod properties;
mod reader;
mod replay;
mod rig;
mod round_trip;
mod stored;
mod survival;
mod synthetic;
