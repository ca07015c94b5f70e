//! `irq-off` and `watchdog`.

use perfscope_analyzers::hardware::{IrqOff, Watchdog};

use crate::analyze::Shared;
use crate::failure::Outcome;
use crate::system::{TimerArgs, keep_every_tick, watch_whole_cpus};
use crate::values::nanoseconds;

const MILLISECOND_NS: u64 = 1_000_000;
const SECOND_NS: u64 = 1_000_000_000;

#[derive(clap::Args)]
pub(crate) struct IrqOffArgs {
    #[command(flatten)]
    timer: TimerArgs,
    /// Report ticks that come more than this after the last [default: 10ms, or two periods]
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    than: Option<u64>,
    #[command(flatten)]
    shared: Shared,
}

impl IrqOffArgs {
    pub(super) fn run(mut self) -> Outcome {
        watch_whole_cpus("irq-off", &mut self.shared)?;
        let (exclude, target) = (self.shared.target.exclude()?, &mut self.shared.target);
        (target.exclude_user, target.exclude_kernel) = (false, false);
        (target.exclude_host, target.exclude_guest) = (false, false);
        keep_every_tick("irq-off", &self.shared)?;
        let usual_ns =
            self.than.map_or(MILLISECOND_NS, |than| (than / 2).clamp(20_000, MILLISECOND_NS));
        let period_ns = self.timer.period_ns().unwrap_or(usual_ns);
        let than_ns = self.than.unwrap_or(period_ns.saturating_mul(2).max(10 * MILLISECOND_NS));
        self.shared.run(IrqOff::new(period_ns, than_ns).exclude(exclude.unwrap_or_default()))
    }
}

#[derive(clap::Args)]
pub(crate) struct WatchdogArgs {
    #[command(flatten)]
    timer: TimerArgs,
    /// Report a CPU that is stuck for this long [default: half the time after which the kernel does]
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    than: Option<u64>,
    #[command(flatten)]
    shared: Shared,
}

impl WatchdogArgs {
    pub(super) fn run(mut self) -> Outcome {
        watch_whole_cpus("watchdog", &mut self.shared)?;
        keep_every_tick("watchdog", &self.shared)?;
        // The kernel declares a hard lockup after this many seconds, and a soft one after twice as many.
        let setting =
            std::fs::read_to_string("/proc/sys/kernel/watchdog_thresh").unwrap_or_default();
        let seconds = setting.trim().parse().ok().filter(|&seconds| seconds > 0).unwrap_or(10u64);
        let soft_ns = self.than.unwrap_or(seconds * SECOND_NS);
        let hard_ns = self.than.unwrap_or(soft_ns / 2);
        let usual_ns = (hard_ns / 5).clamp(MILLISECOND_NS, SECOND_NS / 10);
        self.shared.run(Watchdog::new(self.timer.period_ns().unwrap_or(usual_ns), soft_ns, hard_ns))
    }
}
