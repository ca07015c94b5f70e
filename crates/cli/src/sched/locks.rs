//! `perfscope locks`.

use perfscope_analyzers::sched::{LockFamily, Locks};

use crate::analyze::Shared;
use crate::failure::Outcome;
use crate::values::nanoseconds;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  perfscope locks -p 1234 --duration 10
  perfscope locks --than 1ms --export locks.svg -- ./server
  perfscope locks -a --only kernel --duration 5")]
pub(crate) struct Args {
    /// Watch only these, from futex (C, C++, Rust, Python and Java), go, file and kernel
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    only: Vec<LockFamily>,
    /// Count only waits that are longer (a bare number is nanoseconds)
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    than: Option<u64>,
    #[command(flatten)]
    shared: Shared,
}

impl Args {
    pub(super) fn run(self) -> Outcome {
        self.shared.filters.refuse("a wait is timed from both its events")?;
        let locks = Locks::new().only(&self.only).slower_than_ns(self.than);
        self.shared.run(locks.whole_stacks(self.shared.stacks.take_stacks))
    }
}
