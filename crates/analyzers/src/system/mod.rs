//! Counts and samples of the machine as a whole.

mod cpu_util;
mod event_care;
mod hrcount;
mod hrtimer;
mod kcore;
mod kernel_changes;
mod sample_rate;

pub use self::cpu_util::CpuUtil;
pub use self::event_care::EventCare;
pub use self::hrcount::Hrcount;
pub use self::hrtimer::Hrtimer;
pub use self::kernel_changes::KernelChanges;
pub use self::sample_rate::SampleRate;
pub use crate::machine::{CountTable, KernelMemory};
