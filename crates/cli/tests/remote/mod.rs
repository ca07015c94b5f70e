//! `agent`, `collector`, `task` and `--collector`, as real processes on loopback.
mod access;
mod caps;
mod faults;
mod files;
mod grpc;
mod kills;
mod languages;
mod outages;
mod protocol;
mod reports;
mod rig;
mod s3;
mod stored;
mod tasks;
mod users;
