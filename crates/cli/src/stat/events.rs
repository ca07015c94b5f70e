//! Which events `stat` counts.

use perfscope_core::Exclude;
use perfscope_core::counters::{Counter, Metric, Pmus};

use crate::failure::Failure;

const USUAL: &str =
    "context-switches,cpu-migrations,page-faults,cycles,instructions,branches,branch-misses";
/// What each `-d` adds.
const DETAILS: [&str; 3] = [
    "L1-dcache-loads,L1-dcache-load-misses,LLC-loads,LLC-load-misses",
    "L1-icache-loads,L1-icache-load-misses,dTLB-loads,dTLB-load-misses,iTLB-loads,iTLB-load-misses",
    "L1-dcache-prefetches,L1-dcache-prefetch-misses",
];

#[derive(clap::Args)]
pub(super) struct EventArgs {
    /// Events, as cycles:u, a vendor's name, '{a,b}', r01c2, pmu/term=1/, 'sched:*' or sys:name/filter/; repeatable
    #[arg(short, long = "event", value_name = "LIST")]
    pub(super) events: Vec<String>,
    /// Metrics, as ipc, branch_miss_rate, Cache or TopdownL1; `perfscope list metric` shows them
    #[arg(short = 'M', long, value_name = "LIST", conflicts_with_all = ["input", "record"])]
    metrics: Vec<String>,
    /// Count the last tracepoint of -e only where this holds
    #[arg(long, value_name = "FILTER", requires = "events")]
    filter: Option<String>,
    /// Add cache events; twice, TLB events too; three times, prefetches too
    #[arg(short, long, action = clap::ArgAction::Count)]
    detailed: u8,
    /// Count every event in this cgroup; or with a list, each in the cgroup at its place
    #[arg(short = 'G', long, value_name = "LIST", value_delimiter = ',', conflicts_with_all = ["pids", "tids", "cgroups"])]
    pub(super) cgroup: Vec<String>,
}

impl EventArgs {
    pub(super) fn counters(
        &self,
        of_tasks: bool,
        whole_cores: bool,
        exclude: Option<Exclude>,
    ) -> Result<(Vec<Counter>, Vec<Metric>), Failure> {
        let usual = format!("{},{USUAL}", if of_tasks { "task-clock" } else { "cpu-clock" });
        let mut lists: Vec<&str> = self.events.iter().map(String::as_str).collect();
        lists.extend((lists.is_empty() && self.metrics.is_empty()).then_some(usual.as_str()));
        lists.extend(DETAILS.iter().take(self.detailed.into()));
        let (pmus, mut counters) = (Pmus::this_machine(), Vec::new());
        for (position, list) in lists.into_iter().enumerate() {
            let mut parsed = pmus.parse(list)?;
            if position + 1 == self.events.len() {
                self.apply_filter(&mut parsed)?;
            }
            counters.extend(parsed);
        }
        let metrics = match self.metrics.is_empty() {
            true => Vec::new(),
            false if self.cgroup.len() > 1 => {
                return Err(Failure::usage("with -M, -G takes one cgroup"));
            }
            false => pmus.add_metrics(&self.metrics.join(","), whole_cores, &mut counters)?,
        };
        if self.cgroup.len() > counters.len() {
            return Err(Failure::usage(
                "-G names more cgroups than there are events; name an event once for each",
            ));
        }
        for (position, counter) in counters.iter_mut().enumerate() {
            let cgroup = self.cgroup.get(if self.cgroup.len() == 1 { 0 } else { position });
            counter.cgroup = cgroup.filter(|name| !name.is_empty()).cloned();
            if let Some(exclude) = exclude.filter(|_| counter.request.exclude == Exclude::default())
            {
                counter.request.exclude = exclude;
            }
        }
        Ok((counters, metrics))
    }

    fn apply_filter(&self, counters: &mut [Counter]) -> Result<(), Failure> {
        let (Some(filter), Some(last)) = (&self.filter, counters.last_mut()) else { return Ok(()) };
        // The order of the options is not known here, so with several lists the event would be a guess.
        if self.events.len() > 1 || last.request.filter.is_some() {
            return Err(Failure::usage(
                "--filter goes with a single -e; write each event's as sys:name/FILTER/",
            ));
        }
        last.request.filter = Some(filter.clone());
        Ok(())
    }
}
