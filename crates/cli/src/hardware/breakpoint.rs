//! `breakpoint`.

use perfscope_analyzers::hardware::{Access, Breakpoints, Places, Watchpoint};
use perfscope_analyzers::system::KernelMemory;

use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};

#[derive(clap::Args)]
#[command(mut_arg("words", |arg| arg.trailing_var_arg(false).last(true)))]
pub(crate) struct BreakpointArgs {
    /// ADDRESS or SYMBOL[+OFFSET], then /1, /2, /4 or /8 bytes and :r, :w, :rw or :x [default: /1:w]
    #[arg(value_name = "BREAKPOINT", required = true)]
    points: Vec<Watchpoint>,
    /// Keep only the writes for which this holds; `data` is the value written
    #[arg(long, value_name = "EXPR")]
    filter: Option<String>,
    #[command(flatten)]
    shared: Shared,
}

impl BreakpointArgs {
    pub(super) fn run(mut self) -> Outcome {
        let is_live = self.shared.files.input.is_none();
        let mut places = Places::new(self.shared.target.with_command(&self.shared.words)?, is_live);
        for point in &mut self.points {
            point.address = places.find(&point.place)?;
            if point.access != Access::Execute && point.address % point.len != 0 {
                return Err(Failure::usage(format!(
                    "{}: the address {:#x} must be a multiple of the length",
                    point.name, point.address
                )));
            }
        }
        places.notices().iter().cloned().for_each(crate::notices::tell);
        let kernel = is_live.then(|| KernelMemory::running().ok()).flatten();
        let points =
            Breakpoints::new(self.points).stacks(self.shared.wants_stacks()).kernel_code(kernel);
        self.shared.run(match &self.filter {
            Some(filter) => points.filter(filter)?,
            None => points,
        })
    }
}
