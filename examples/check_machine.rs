//! Says what this machine lacks for tracing, and how to mend it: `cargo run --example check_machine`
#![allow(clippy::print_stdout)]

use perfscope_core::Result;
use perfscope_core::doctor::{self, Status};

fn main() -> Result<()> {
    // Each check is a real trial: a probe is set and has to fire, an eBPF program has to load.
    for check in doctor::examine()?.iter().filter(|check| check.status == Status::Lacking) {
        println!("{} is needed for {}, but {}", check.name, check.needed_by, check.detail);
        check.fix.iter().for_each(|fix| println!("    {fix}"));
    }
    Ok(())
}
