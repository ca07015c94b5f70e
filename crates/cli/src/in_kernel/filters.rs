//! The options that drop samples in the kernel.

use std::path::{Path, PathBuf};

use perfscope_analyzers::{Needs, Run};
use perfscope_core::bpf::{Filter, SampleTests};
use perfscope_core::{CpuSet, Notice};

use crate::failure::Failure;
use crate::notices::tell;

const HEADING: &str = "Sample filters";
const POLICIES: [(&str, u32); 7] =
    [("normal", 0), ("fifo", 1), ("rr", 2), ("batch", 3), ("idle", 5), ("deadline", 6), ("ext", 7)];

#[derive(clap::Args, Default)]
pub(crate) struct FilterOptions {
    /// Only samples taken with interrupts off, or with =0 on
    #[arg(long = "irqs_disabled", alias = "irqs-disabled", value_name = "0|1", num_args = 0..=1, require_equals = true, default_missing_value = "1", value_parser = bit, help_heading = HEADING)]
    irqs_disabled: Option<bool>,
    /// Only samples of a task that has been asked to give up its CPU, or with =0 of one that has not
    #[arg(long = "tif_need_resched", alias = "tif-need-resched", value_name = "0|1", num_args = 0..=1, require_equals = true, default_missing_value = "1", value_parser = bit, help_heading = HEADING)]
    need_resched: Option<bool>,
    /// Leave out the samples of this process; 0 is the idle task
    #[arg(long = "exclude_pid", alias = "exclude-pid", value_name = "PID", help_heading = HEADING)]
    exclude_pid: Option<u32>,
    /// Only samples of a CPU with at least this many runnable tasks, the running one included
    #[arg(long = "nr_running_min", alias = "nr-running-min", value_name = "N", help_heading = HEADING)]
    least_running: Option<u32>,
    /// Only samples of a CPU with at most this many
    #[arg(long = "nr_running_max", alias = "nr-running-max", value_name = "N", help_heading = HEADING)]
    most_running: Option<u32>,
    /// Only tasks of this policy: 0 normal, 1 fifo, 2 rr, 3 batch, 5 idle, 6 deadline or 7 ext
    #[arg(long = "sched_policy", alias = "sched-policy", value_name = "POLICY", value_parser = policy, help_heading = HEADING)]
    sched_policy: Option<u32>,
    /// Only tasks at these kernel priorities, as 0-99,120
    #[arg(long, value_name = "LIST", value_parser = priorities, help_heading = HEADING)]
    pub(crate) prio: Option<CpuSet>,
    /// Only the samples for which the program in this object returns 1
    #[arg(long, value_name = "FILE.o", help_heading = HEADING)]
    bpf_filter: Option<PathBuf>,
}

fn bit(text: &str) -> Result<bool, &'static str> {
    matches!(text, "0" | "1").then(|| text == "1").ok_or("it is 0 or 1")
}

fn policy(text: &str) -> Result<u32, &'static str> {
    let is_meant = |(name, number): &&(&str, u32)| *name == text || text.parse() == Ok(*number);
    POLICIES.iter().find(is_meant).map(|&(_, number)| number).ok_or(
        "the policies are 0 or normal, 1 or fifo, 2 or rr, 3 or batch, 5 or idle, 6 or deadline, and 7 or ext",
    )
}

fn priorities(text: &str) -> Result<CpuSet, &'static str> {
    let list = text.parse::<CpuSet>().ok();
    list.filter(|list| !list.is_empty() && list.iter().all(|priority| priority < 140))
        .ok_or("priorities are 0 to 99 for real-time tasks and 100 to 139 for nice -20 to 19")
}

/// A damaged object can make aya panic. That comes back as an error, which is all that the user needs to see.
fn read_filter(path: &Path) -> perfscope_core::Result<Filter> {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    let filter = Filter::from_file(path);
    std::panic::set_hook(usual);
    filter
}

impl FilterOptions {
    fn tests(&self) -> Option<SampleTests> {
        let mut tests = SampleTests::default();
        (tests.irqs_disabled, tests.need_resched) = (self.irqs_disabled, self.need_resched);
        (tests.least_running, tests.most_running) = (self.least_running, self.most_running);
        (tests.excluded_pid, tests.policy) = (self.exclude_pid, self.sched_policy);
        tests.priorities =
            self.prio.as_ref().map(|list| list.iter().map(|one| one as u8).collect());
        Some(tests).filter(|tests| *tests != SampleTests::default())
    }

    /// For a command whose answer would be wrong if samples were dropped. `why` follows "because".
    pub(crate) fn refuse(&self, why: &str) -> Result<(), Failure> {
        if self.tests().is_none() && self.bpf_filter.is_none() {
            return Ok(());
        }
        Err(Failure::usage(format!("sample filters do not apply here, because {why}")))
    }

    /// Loads the filter, if one is asked for, and gives it to the run.
    pub(crate) fn apply(&self, run: Run, needs: &Needs, is_live: bool) -> Result<Run, Failure> {
        if !is_live || !needs.pulls().is_empty() {
            return self
                .refuse("they run in this machine's kernel as it takes each sample")
                .map(|()| run);
        }
        if self.least_running.zip(self.most_running).is_some_and(|(least, most)| least > most) {
            return Err(Failure::usage("--nr_running_min is above --nr_running_max"));
        }
        let filter = match (self.tests(), &self.bpf_filter) {
            (None, None) => return Ok(run),
            (Some(tests), None) => Filter::from_tests(&tests)?,
            (None, Some(path)) => read_filter(path)?,
            (Some(_), Some(_)) => {
                return Err(Failure::usage(
                    "an event takes one program: put the other sample filters' tests into that of --bpf-filter",
                ));
            }
        };
        let suited = needs.requests.iter().filter(|request| filter.suits(request));
        let names = suited.map(|request| request.name()).collect::<Vec<_>>().join(", ");
        if names.is_empty() {
            return Err(Failure::usage(format!(
                "the filter is for {}, which this command does not watch",
                filter.purpose()
            )));
        }
        if filter.is_for_tracepoints() {
            tell(Notice::new(
                "filter_hides_events",
                format!(
                    "while this runs, the kernel hides what the filter drops from everybody who traces {names} with perf"
                ),
            ));
        }
        if self.irqs_disabled == Some(true) {
            tell(Notice::new(
                "no_cycle_counter",
                "only a cycle counter's NMI can sample with interrupts off; without one, use `perfscope irq-off`",
            ));
        }
        Ok(run.bpf_filter(filter))
    }
}
