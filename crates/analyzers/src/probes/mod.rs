//! Dynamic probes: kprobes, uprobes and USDT, with values by name.

mod file;
mod install;
mod machine;
mod resolve;
mod spec;
mod value_spec;

pub use self::install::InstalledProbes;
pub use self::resolve::ResolvedProbe;
pub use self::spec::{Code, ProbeSpec};
