//! `perfscope agent`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use perfscope_base::parse_size;
use perfscope_core::{CpuSet, Rate};
use perfscope_remote::Agent;

use super::{ConnectionArgs, PrintArgs};
use crate::analyze::{StackArgs, TargetOptions, stop_on_signals};
use crate::failure::{Failure, Outcome};
use crate::values::{milliseconds, seconds};

/// What describes the agent's own sampling.
const OWN: [&str; 11] = [
    "all_cpus",
    "cpus",
    "pids",
    "cgroups",
    "freq",
    "period",
    "max_stack",
    "once",
    "no_tasks",
    "simulate",
    "command",
];

/// Names are found at the collector, and stacks are always taken.
fn hide_naming(arg: clap::Arg) -> clap::Arg {
    let is_needless =
        ["inline", "no_inline", "symfs", "take_stacks"].contains(&arg.get_id().as_str());
    if is_needless { arg.hide(true) } else { arg }
}

#[derive(clap::Args)]
#[command(mut_args = hide_naming)]
pub(crate) struct AgentArgs {
    /// One run, of a command or for --duration. It fails if anything is left unsent
    #[arg(long)]
    once: bool,
    /// Sample only when a task says so
    #[arg(long, conflicts_with_all = OWN)]
    on_demand: bool,
    /// Take no tasks (nor does an agent that has a narrower target than the machine)
    #[arg(long)]
    no_tasks: bool,
    /// Sample nothing, and send those of these ELF files that the collector lacks
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = OWN)]
    #[arg(conflicts_with_all = ["on_demand", "host_name", "StackArgs", "mmap_pages", "interval", "duration"])]
    upload: Vec<PathBuf>,
    /// A load test: profile the command once, and send that as so many hosts for --duration
    #[arg(long, value_name = "HOSTS", conflicts_with = "once", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    simulate: Option<u32>,
    /// The name to go by [default: the host's]
    #[arg(long, value_name = "NAME")]
    host_name: Option<String>,
    /// Keep these binaries here: a build id, or a glob for a name, path or folder; repeatable
    #[arg(long, value_name = "PATTERN")]
    deny: Vec<String>,
    /// Where things wait until the collector has them [default: in ~/.cache/perfscope/spool]
    #[arg(long, value_name = "DIR")]
    spool: Option<PathBuf>,
    /// The spool's cap, past which the oldest profiles are dropped
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = parse_size)]
    spool_size: u64,

    #[command(flatten)]
    connection: ConnectionArgs,

    /// The whole machine: the default, unless a command is given
    #[arg(short, long, conflicts_with_all = ["pids", "cgroups"], help_heading = "Sampling")]
    all_cpus: bool,
    /// Only these CPUs, as 0-3,7
    #[arg(short = 'C', long, value_name = "LIST", help_heading = "Sampling")]
    cpus: Option<CpuSet>,
    /// These processes, with their new threads and children
    #[arg(
        short,
        long,
        alias = "pid",
        value_name = "LIST",
        value_delimiter = ',',
        help_heading = "Sampling"
    )]
    pids: Vec<u32>,
    /// These cgroups, by path or regular expression
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Sampling")]
    cgroups: Vec<String>,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// Pages in each CPU's ring, a power of two
    #[arg(short, long, value_name = "PAGES", help_heading = "Sampling")]
    mmap_pages: Option<usize>,
    /// The length of each profile (a bare number is milliseconds)
    #[arg(short, long, value_name = "TIME", default_value = "10s", value_parser = milliseconds, help_heading = "Sampling")]
    interval: u64,
    /// Stop after this long (a bare number is seconds)
    #[arg(long, value_name = "TIME", value_parser = seconds, help_heading = "Sampling")]
    duration: Option<u64>,

    #[command(flatten)]
    stacks: StackArgs,
    #[command(flatten)]
    print: PrintArgs,
    /// A command to launch and profile, after `--`
    #[arg(value_name = "COMMAND", last = true, help_heading = None)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub(super) struct SamplingArgs {
    /// Samples a second
    #[arg(short = 'F', long, value_name = "HZ", default_value_t = 99, value_parser = clap::value_parser!(u64).range(1..), help_heading = "Sampling")]
    freq: u64,
    /// Or one sample in so many cycles; nanoseconds where there is no counter
    #[arg(short = 'c', long, value_name = "N", conflicts_with = "freq", value_parser = clap::value_parser!(u64).range(1..), help_heading = "Sampling")]
    period: Option<u64>,
    /// The most frames in a stack
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..), help_heading = "Sampling")]
    pub(super) max_stack: Option<u16>,
}

impl SamplingArgs {
    pub(super) fn rate(&self) -> Rate {
        self.period.map_or(Rate::Frequency(self.freq), Rate::Period)
    }
}

impl AgentArgs {
    pub(super) fn run(self) -> Outcome {
        if self.once && self.command.is_empty() && self.pids.is_empty() && self.duration.is_none() {
            return Err(Failure::usage(
                "--once needs an end: a command after --, -p or --duration",
            ));
        }
        if self.stacks.inline || self.stacks.symfs.is_some() {
            return Err(Failure::usage(
                "an agent names no functions; give --inline to `report`, and send files with --upload",
            ));
        }
        let mut options = TargetOptions::default();
        (options.all_cpus, options.cpus) = (self.all_cpus, self.cpus);
        (options.pids, options.cgroups) = (self.pids, self.cgroups);
        let target = options.with_command(&self.command)?;
        let is_standing = !self.once && self.command.is_empty() && self.upload.is_empty();
        let takes_tasks =
            is_standing && !self.no_tasks && !target.is_tasks() && target.cpus.is_none();

        let stop = Arc::default();
        let agent = Agent::new(self.connection.client()?)
            .target((!self.on_demand).then_some(target))
            .rate(self.sampling.rate())
            .max_depth(self.sampling.max_stack)
            .stacks(self.stacks.options())
            .ring_pages(self.mmap_pages)
            .interval(Duration::from_nanos(self.interval))
            .duration(self.duration.map(Duration::from_nanos))
            .once(self.once)
            .takes_tasks(takes_tasks)
            .spool(self.spool)
            .spool_bytes(self.spool_size)
            .stop_flag(Arc::clone(&stop));
        let agent = self.host_name.into_iter().fold(agent, Agent::host_name);
        let agent = self.deny.iter().map(String::as_str).fold(agent, Agent::deny);
        stop_on_signals(&stop)?;
        self.print.with_outputs(|outputs| {
            Ok(match self.simulate {
                Some(hosts) => agent.simulate(hosts, outputs).map(|()| None),
                None if self.upload.is_empty() => agent.run(outputs),
                None => agent.upload(&self.upload, outputs).map(|()| None),
            }?)
        })
    }
}
