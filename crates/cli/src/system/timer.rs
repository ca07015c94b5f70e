//! The commands that run a timer on each CPU: `hrcount` and `hrtimer`.

use perfscope_analyzers::TypedEvent;
use perfscope_analyzers::stat::MAX_SLICES;
use perfscope_analyzers::system::{Hrcount, Hrtimer};

use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};
use crate::values::nanoseconds;

const SECOND_NS: u64 = 1_000_000_000;
const SHORTEST_PERIOD_NS: u64 = 20_000;

/// How often a timer fires.
#[derive(clap::Args)]
pub(crate) struct TimerArgs {
    /// The time between ticks (a bare number is nanoseconds)
    #[arg(long, value_name = "TIME", value_parser = period)]
    period: Option<u64>,
    /// Ticks a second, in place of --period
    #[arg(short = 'F', long, value_name = "HZ", conflicts_with = "period", value_parser = clap::value_parser!(u64).range(1..=SECOND_NS / SHORTEST_PERIOD_NS))]
    freq: Option<u64>,
}

fn period(text: &str) -> perfscope_core::Result<u64> {
    match nanoseconds(text)? {
        period_ns @ SHORTEST_PERIOD_NS.. => Ok(period_ns),
        _ => Err(perfscope_core::Error::usage(
            "it must be 20us or more; a bare number is nanoseconds",
        )),
    }
}

impl TimerArgs {
    pub(crate) fn period_ns(&self) -> Option<u64> {
        self.period.or(self.freq.map(|hz| SECOND_NS / hz))
    }
}

/// A timer belongs to a CPU, so a command only bounds the run.
pub(crate) fn watch_whole_cpus(command: &str, shared: &mut Shared) -> Result<(), Failure> {
    let target = &mut shared.target;
    if !(target.pids.is_empty() && target.tids.is_empty() && target.cgroups.is_empty()) {
        return Err(Failure::usage(format!(
            "{command} watches whole CPUs, so it takes -C and not -p, -t or --cgroups"
        )));
    }
    target.all_cpus |= !shared.words.is_empty();
    Ok(())
}

/// For analyzers to which a tick that was left out would look late.
pub(crate) fn keep_every_tick(command: &str, shared: &Shared) -> Result<(), Failure> {
    shared.filters.refuse("a tick that is dropped would look late")?;
    match shared.target.exclude()? {
        Some(_) => {
            Err(Failure::usage(format!("{command} needs every tick, so none can be excluded")))
        }
        None => Ok(()),
    }
}

fn counted(lists: &[String], command: &str) -> Result<Vec<TypedEvent>, Failure> {
    let parsed = lists.iter().map(|list| TypedEvent::parse_list(list, command, &[]));
    Ok(parsed.collect::<Result<Vec<_>, _>>()?.concat())
}

#[derive(clap::Args)]
pub(crate) struct HrcountArgs {
    /// The tracepoints or probes to count
    #[arg(short, long = "event", value_name = "LIST", required = true)]
    events: Vec<String>,
    #[command(flatten)]
    timer: TimerArgs,
    /// Give each CPU its own rows
    #[arg(long)]
    perins: bool,
    #[command(flatten)]
    shared: Shared,
}

/// The longest period that ends both each interval and the run with a tick.
fn usual_period_ns(interval_ns: Option<u64>, duration_ns: Option<u64>) -> u64 {
    let longest_ns = interval_ns.unwrap_or(SECOND_NS);
    let (mut common_ns, mut rest_ns) = (longest_ns, duration_ns.unwrap_or(0));
    while rest_ns > 0 {
        (common_ns, rest_ns) = (rest_ns, common_ns % rest_ns);
    }
    if common_ns >= (longest_ns / 1000).max(SHORTEST_PERIOD_NS) { common_ns } else { longest_ns }
}

impl HrcountArgs {
    pub(super) fn run(mut self) -> Outcome {
        watch_whole_cpus("hrcount", &mut self.shared)?;
        keep_every_tick("hrcount", &self.shared)?;
        let (asked_ns, interval_ns) = (self.timer.period_ns(), self.shared.interval.take());
        let duration_ns = self.shared.duration.filter(|_| self.shared.files.input.is_none());
        let period_ns = asked_ns.unwrap_or_else(|| usual_period_ns(interval_ns, duration_ns));
        if period_ns < SHORTEST_PERIOD_NS {
            return Err(Failure::usage("the interval must be 20us or more"));
        }
        // The tick that ends the last slice comes a moment after its time.
        self.shared.duration =
            self.shared.duration.map(|ns| ns.saturating_add((period_ns / 2).min(SECOND_NS / 50)));
        let slices = match interval_ns {
            Some(all_ns) if all_ns % period_ns != 0 || all_ns / period_ns > MAX_SLICES => {
                return Err(Failure::usage(format!(
                    "the interval must be 1 to {MAX_SLICES} whole periods"
                )));
            }
            Some(all_ns) => all_ns / period_ns,
            None if asked_ns.is_some() || self.shared.output.prometheus.is_some() => {
                SECOND_NS.div_ceil(period_ns)
            }
            None => MAX_SLICES,
        };
        let counts = Hrcount::new(counted(&self.events, "hrcount")?, period_ns)?;
        self.shared.run(counts.slices_each_report(slices).per_cpu(self.perins))
    }
}

#[derive(clap::Args)]
#[command(mut_arg("words", |arg| arg.trailing_var_arg(false).last(true)))]
pub(crate) struct HrtimerArgs {
    /// The tracepoints or probes to count
    #[arg(short, long = "event", value_name = "LIST")]
    events: Vec<String>,
    #[command(flatten)]
    timer: TimerArgs,
    /// Print the ticks at which this holds. An event's name is its count since the last tick, and `period` that time
    #[arg(value_name = "CONDITION", default_value = "1")]
    condition: String,
    #[command(flatten)]
    shared: Shared,
}

impl HrtimerArgs {
    pub(super) fn run(mut self) -> Outcome {
        watch_whole_cpus("hrtimer", &mut self.shared)?;
        if self.condition == "help" {
            self.shared.words = vec!["help".into()];
        }
        let (events, period_ns) = (counted(&self.events, "hrtimer")?, self.timer.period_ns());
        let timer = Hrtimer::new(events, period_ns.unwrap_or(SECOND_NS / 100), &self.condition)?;
        self.shared.run(timer.stacks(self.shared.wants_stacks()))
    }
}
