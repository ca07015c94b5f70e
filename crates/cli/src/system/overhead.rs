//! The options with which any analyzer shows and bounds its own cost.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use perfscope_analyzers::Tap;
use perfscope_analyzers::system::SampleRate;
use perfscope_core::CpuSet;
use rustix::time::{ClockId, clock_gettime};

use crate::failure::{Failure, notice};
use crate::values::milliseconds;

#[derive(clap::Args, Default)]
pub(crate) struct OverheadOptions {
    /// Tell perfscope's own CPU and memory use this often (a bare number is milliseconds)
    #[arg(long, value_name = "TIME", value_parser = milliseconds, help_heading = "Overhead")]
    usage_self: Option<u64>,
    /// End the run, with its report, once a CPU gives more samples than this within a second
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..), help_heading = "Overhead")]
    sampling_limit: Option<u64>,
    /// Report the sample rates of these CPUs, and apply --sampling-limit only to them
    #[arg(long, value_name = "LIST", help_heading = "Overhead")]
    perfeval_cpus: Option<CpuSet>,
    /// The same for these processes or threads
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Overhead")]
    perfeval_pids: Vec<u32>,
}

impl OverheadOptions {
    /// What measures and limits the sample rate, if that is asked for.
    pub(crate) fn tap(&self, has_samples: bool) -> Result<Option<Box<dyn Tap>>, Failure> {
        if self.sampling_limit.is_none()
            && self.perfeval_cpus.is_none()
            && self.perfeval_pids.is_empty()
        {
            return Ok(None);
        }
        if !has_samples {
            return Err(Failure::usage(
                "this command takes no samples, so --sampling-limit and --perfeval-* do not apply",
            ));
        }
        let rate = SampleRate::new(self.sampling_limit)
            .cpus(self.perfeval_cpus.clone())
            .pids(self.perfeval_pids.clone());
        Ok(Some(Box::new(rate)))
    }

    /// Tells of our own use, until what it returns is dropped.
    pub(crate) fn tell_usage(&self) -> std::io::Result<Option<Sender<()>>> {
        let Some(period) = self.usage_self.map(Duration::from_nanos) else { return Ok(None) };
        let (keep_going, ended) = mpsc::channel();
        let mut last = (Instant::now(), cpu_time());
        std::thread::Builder::new().name("perfscope-usage".into()).spawn(move || {
            while ended.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                let now = (Instant::now(), cpu_time());
                let percent = 100.0 * (now.1 - last.1).div_duration_f64(now.0 - last.0);
                let memory = resident_kib().map(|kib| format!(", {kib} KiB resident"));
                notice(format!("own use: {percent:.1}% of a CPU{}", memory.unwrap_or_default()));
                last = now;
            }
        })?;
        Ok(Some(keep_going))
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

fn resident_kib() -> Option<u64> {
    perfscope_base::proc::own_status().ok()?.vmrss
}
