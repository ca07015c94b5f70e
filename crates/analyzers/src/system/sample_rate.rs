//! How many samples each CPU or process gives in a second, and a ceiling on that.

use std::collections::BTreeMap;

use perfscope_core::{Catalog, CpuSet, Error, ErrorKind, Event, Loss, Result, SideBand};

use crate::report::{Column, Report, Table};
use crate::{Context, Tap, row};

const SECOND_NS: u64 = 1_000_000_000;

/// A [`Tap`] that measures sample rates, and can end a run that costs the machine too much.
///
/// The run is ended, not thinned, so that its report holds no numbers that are too low.
#[derive(Debug, Default)]
pub struct SampleRate {
    limit: Option<u64>,
    cpus: Option<CpuSet>,
    pids: Vec<u32>,
    /// By process if some were named, or else by CPU.
    meters: BTreeMap<u32, Meter>,
}

#[derive(Debug, Default)]
struct Meter {
    second_start_ns: u64,
    in_second: u64,
    peak: u64,
    samples: u64,
}

impl SampleRate {
    /// Measures each CPU, and fails the run once one gives more than `limit` samples within a second.
    pub fn new(limit: Option<u64>) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Measures only the samples on these CPUs.
    #[must_use]
    pub fn cpus(self, cpus: Option<CpuSet>) -> Self {
        Self { cpus, ..self }
    }

    /// Measures each of these processes or threads, in place of each CPU.
    #[must_use]
    pub fn pids(self, pids: Vec<u32>) -> Self {
        Self { pids, ..self }
    }

    fn count(&mut self, instance: u32, cpu: u32, time_ns: u64, samples: u64) -> Result<()> {
        if self.cpus.as_ref().is_some_and(|cpus| !cpus.contains(cpu)) {
            return Ok(());
        }
        let meter = self.meters.entry(instance).or_default();
        if meter.samples == 0 || time_ns.saturating_sub(meter.second_start_ns) >= SECOND_NS {
            (meter.second_start_ns, meter.in_second) = (time_ns, 0);
        }
        meter.in_second = meter.in_second.saturating_add(samples);
        meter.samples = meter.samples.saturating_add(samples);
        meter.peak = meter.peak.max(meter.in_second);
        let Some(limit) = self.limit.filter(|&limit| meter.in_second > limit) else {
            return Ok(());
        };
        let kind = if self.pids.is_empty() { "CPU" } else { "task" };
        Err(Error::new(
            ErrorKind::Unsupported,
            format!(
                "{kind} {instance} gave more than {limit} samples within a second, so the run was ended \
                 early; filter the events, or raise --sampling-limit"
            ),
        ))
    }
}

impl Tap for SampleRate {
    fn begin(&mut self, _catalog: &Catalog) -> Result<()> {
        Ok(())
    }

    fn event(&mut self, event: &Event<'_>) -> Result<()> {
        let instance = match self.pids.is_empty() {
            true => Some(event.cpu),
            false => [event.pid, event.tid].into_iter().find(|id| self.pids.contains(id)),
        };
        instance.map_or(Ok(()), |instance| self.count(instance, event.cpu, event.time_ns, 1))
    }

    fn side_band(&mut self, _time_ns: u64, _record: &SideBand<'_>) -> Result<()> {
        Ok(())
    }

    /// A lost sample has cost the machine too. Its task is not known.
    fn lost(&mut self, loss: &Loss) -> Result<()> {
        if loss.side_band || !self.pids.is_empty() {
            return Ok(());
        }
        let seconds = loss.end_ns.saturating_sub(loss.start_ns).div_ceil(SECOND_NS).max(1);
        let in_first = loss.count / seconds;
        let outcome = self.count(loss.cpu, loss.cpu, loss.start_ns, in_first);
        if let Some(meter) = self.meters.get_mut(&loss.cpu) {
            meter.samples = meter.samples.saturating_add(loss.count - in_first);
        }
        outcome
    }

    fn flush(&mut self, _until_ns: u64) -> Result<()> {
        Ok(())
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let mut table = Table::new("sample_rate").with_columns([
            Column::key(if self.pids.is_empty() { "cpu" } else { "pid" }),
            Column::counter("samples"),
            Column::gauge("peak_per_second"),
        ]);
        for (&instance, meter) in &self.meters {
            table.push(row![instance, meter.samples, meter.peak]);
        }
        let was_asked_for = self.cpus.is_some() || !self.pids.is_empty();
        cx.print_report(&Report::new().with(if was_asked_for {
            table
        } else {
            table.hidden_in_text()
        }));
        Ok(())
    }
}
