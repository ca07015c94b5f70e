//! Memory bandwidth straight from the kernel's `amd_df` and `amd_umc` PMUs, under uProf's column names.
//!
//! **This has not run on hardware.** The events are those in the kernel's tables, and the encodings are tested against
//! synthetic sysfs trees.

mod plan;
mod sysfs;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use perf_event::events::Raw;
use perf_event::{Builder, Counter};

use self::plan::Planned;
use crate::{Metric, Sample, Scope};

/// Every event counted moves one cache line.
const BYTES_PER_EVENT: f64 = 64.0;

/// Where to count, named as uProf's metric groups are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Group {
    /// The data fabric; from Zen 4 on, without its PMU, the memory controllers.
    Memory,
    /// The memory controllers, from Zen 4 on.
    Umc,
}

/// Why the counters cannot be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says it")]
pub enum Error {
    #[error(
        "unknown processor model ({vendor} family {family:#x}, model {model:#x}): memory events are known for EPYC parts of Zen 2 to 5 only; use AMDuProfPcm as the source"
    )]
    UnknownModel { vendor: String, family: u32, model: u32 },
    #[error(
        "the kernel has no {0} PMU; try `modprobe amd_uncore`. Virtual machines seldom have one"
    )]
    NoPmu(&'static str),
    /// The processor is older than Zen 4.
    #[error("the memory controllers have counters only from Zen 4 on; use the `memory` group")]
    UmcNeedsZen5,
    #[error(
        "{term}={value:#x} does not fit the format of {pmu}; this processor needs a newer kernel"
    )]
    FieldTooNarrow { pmu: String, term: String, value: u64 },
    #[error("cannot read {}: {source}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot count with {pmu} on CPU {cpu}: {source}{}", remedy(source))]
    Counter { pmu: String, cpu: u32, source: io::Error },
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "; this needs root, kernel.perf_event_paranoid at most 0, or CAP_PERFMON; \
             where that sysctl is above 2, as on Debian, it takes CAP_SYS_ADMIN"
        }
        _ => "",
    }
}

/// The open counters of every memory channel.
#[derive(Debug)]
pub struct Uncore {
    section: &'static str,
    counters: Vec<(Planned, Counter, Reading)>,
    index: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Reading {
    count: u64,
    running: Duration,
}

impl Reading {
    /// Counters take turns on the hardware, so the rate is over the time that this one ran.
    fn gbps_since(self, before: Self) -> Option<f64> {
        let running = self.running.checked_sub(before.running).filter(|time| !time.is_zero())?;
        Some(
            self.count.checked_sub(before.count)? as f64 * BYTES_PER_EVENT
                / running.as_secs_f64()
                / 1e9,
        )
    }
}

impl Uncore {
    /// Starts counting.
    ///
    /// # Errors
    /// If the model is unknown, the PMU is missing, or the kernel refuses.
    pub fn open(group: Group) -> Result<Self, Error> {
        Self::open_under(Path::new("/"), group)
    }

    fn open_under(root: &Path, group: Group) -> Result<Self, Error> {
        let (section, plan) = plan::plan(root, group)?;
        let open = |planned: Planned| {
            let [config, config1, config2] = planned.config;
            let mut builder = Builder::new(Raw::new(config).config1(config1).config2(config2));
            builder.attrs_mut().type_ = planned.kind;
            // These PMUs refuse every exclusion. There are more events than counters, so they are not grouped.
            builder
                .any_pid()
                .one_cpu(planned.cpu as usize)
                .exclude_kernel(false)
                .exclude_hv(false)
                .enabled(true);
            let counter = builder.build().map_err(|source| failed(&planned, source))?;
            Ok((planned, counter, Reading::default()))
        };
        Ok(Self {
            section,
            counters: plan.into_iter().map(open).collect::<Result<_, Error>>()?,
            index: 0,
        })
    }

    /// The bandwidth of each package and of the system since the last call.
    ///
    /// A figure has no value if one of its counters never got onto the hardware: a partial sum would be wrong.
    ///
    /// # Errors
    /// If a counter cannot be read.
    pub fn sample(&mut self) -> Result<Vec<Sample>, Error> {
        let mut sums = BTreeMap::new();
        for (planned, counter, before) in &mut self.counters {
            let data = counter.read_full().map_err(|source| failed(planned, source))?;
            let now =
                Reading { count: data.count(), running: data.time_running().unwrap_or_default() };
            let gbps = now.gbps_since(std::mem::replace(before, now));
            for scope in [Scope::System, Scope::Package(planned.package)] {
                for column in planned.columns {
                    let sum = sums.entry((scope.clone(), *column)).or_insert(Some(0.0));
                    *sum = sum.zip(gbps).map(|(sum, gbps)| sum + gbps);
                }
            }
        }
        let index = self.index;
        self.index += 1;
        let sample = |((scope, column), value)| Sample {
            index,
            elapsed: None,
            metric: Arc::new(Metric::new(self.section, scope, column)),
            value,
        };
        Ok(sums.into_iter().map(sample).collect())
    }
}

fn failed(planned: &Planned, source: io::Error) -> Error {
    Error::Counter { pmu: planned.pmu.clone(), cpu: planned.cpu, source }
}
