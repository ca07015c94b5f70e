//! What helps a user who does not know where to look: `doctor`, `--snapshot` and the guides by symptom.

mod commands;
mod doctor;
mod empty_exports;
mod finding;
mod full_and_closed;
mod notices;
mod perf_prof;
mod runs_on;
mod shared_folders;
mod situations;
mod snapshot;
