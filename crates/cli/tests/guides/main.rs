//! What helps a user who does not know where to look: `doctor`, `--snapshot` and the guides by symptom.

mod commands;
mod doctor;
mod snapshot;
