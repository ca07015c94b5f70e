//! The options that say whose activity is reported.

use std::ffi::OsString;

use perfscope_core::{CpuSet, Exclude, Target};

use crate::failure::Failure;

#[derive(clap::Args, Default)]
pub(crate) struct TargetOptions {
    /// The whole machine: the default, unless a command is given
    #[arg(short, long, conflicts_with_all = ["pids", "tids", "cgroups"], help_heading = "Target")]
    pub(crate) all_cpus: bool,
    /// Only these CPUs, as 0-3,7
    #[arg(short = 'C', long, alias = "cpu", value_name = "LIST", help_heading = "Target")]
    pub(crate) cpus: Option<CpuSet>,
    /// These processes, with their new threads and children
    #[arg(
        short,
        long,
        alias = "pid",
        value_name = "LIST",
        value_delimiter = ',',
        help_heading = "Target"
    )]
    pub(crate) pids: Vec<u32>,
    /// These threads, with those that they create
    #[arg(
        short,
        long,
        alias = "tid",
        value_name = "LIST",
        value_delimiter = ',',
        help_heading = "Target"
    )]
    pub(crate) tids: Vec<u32>,
    /// These cgroups, by path or regular expression
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Target")]
    pub(crate) cgroups: Vec<String>,
    /// Follow new threads and children (always done, and never through ptrace)
    #[arg(long = "inherit", help_heading = "Target")]
    _inherit: bool,
    #[arg(long = "ptrace", hide = true)]
    _ptrace: bool,
    /// Leave out samples of user code
    #[arg(long, help_heading = "Target")]
    pub(crate) exclude_user: bool,
    /// Leave out samples of the kernel
    #[arg(long, help_heading = "Target")]
    pub(crate) exclude_kernel: bool,
    /// Sample only guests
    #[arg(short = 'G', long, help_heading = "Target")]
    pub(crate) exclude_host: bool,
    /// Leave out samples of guests
    #[arg(long, help_heading = "Target")]
    pub(crate) exclude_guest: bool,
}

impl TargetOptions {
    pub(crate) fn with_command(&self, command: &[OsString]) -> Result<Target, Failure> {
        if self.pids.contains(&0) || self.tids.contains(&0) {
            return Err(Failure::usage(
                "0 is the idle task of every CPU, not a task to attach to; use -a or -C",
            ));
        }
        let mut target = Target::command(command);
        target.all_tasks = self.all_cpus;
        target.cpus.clone_from(&self.cpus);
        (target.pids, target.tids, target.cgroups) =
            (self.pids.clone(), self.tids.clone(), self.cgroups.clone());
        Ok(target)
    }

    /// The levels to leave out, if any were named.
    pub(crate) fn exclude(&self) -> Result<Option<Exclude>, Failure> {
        if self.exclude_user && self.exclude_kernel || self.exclude_host && self.exclude_guest {
            return Err(Failure::usage("those --exclude options together leave nothing to sample"));
        }
        let mut exclude = Exclude::default();
        (exclude.user, exclude.kernel) = (self.exclude_user, self.exclude_kernel);
        (exclude.host, exclude.guest) = (self.exclude_host, self.exclude_guest);
        Ok(Some(exclude).filter(|&exclude| exclude != Exclude::default()))
    }
}
