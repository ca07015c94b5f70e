//! Metrics: figures that are worked out from several counts.

mod formula;
mod top_down;

use super::vendor::CORE;
use super::{Counter, Pmus};
use crate::error::nearest;
use crate::{Error, ErrorKind, Result};

const TOP_DOWN: &str = "TopdownL1";
/// Each has its name, group, unit and formula. The kernel maps their events to every processor's own.
const GENERIC: [[&str; 4]; 6] = [
    ["ipc", "", "insn per cycle", "instructions / cycles"],
    ["cpi", "", "cycles per insn", "cycles / instructions"],
    ["branch_miss_rate", "Branch", "%", "100 * branch-misses / branches"],
    ["cache_miss_rate", "Cache", "%", "100 * cache-misses / cache-references"],
    ["l1d_miss_rate", "Cache", "%", "100 * L1-dcache-load-misses / L1-dcache-loads"],
    ["llc_miss_rate", "Cache", "%", "100 * LLC-load-misses / LLC-loads"],
];
/// What perf calls the same things on one processor or another. Intel's also begin with `tma_`.
const SYNONYMS: [(&str, &str); 6] = [
    ("insn_per_cycle", "ipc"),
    ("info_thread_ipc", "ipc"),
    ("info_thread_cpi", "cpi"),
    ("topdown", "topdownl1"),
    ("topdown_l1", "topdownl1"),
    ("pipelinel1", "topdownl1"),
];
/// A larger group may never get onto the counters, as the kernel's watchdog holds one.
const LARGEST_GROUP: usize = 3;

/// A figure that is worked out from several counts, such as instructions a cycle.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Metric {
    /// As `ipc` or `frontend_bound`.
    pub name: &'static str,
    /// The name that stands for it and its kin, or nothing.
    pub group: &'static str,
    /// As `%`.
    pub unit: &'static str,
    /// The kind of core that it is about, if the processor has several and it is not about all.
    pub pmu: Option<&'static str>,
    /// How it follows from events.
    pub formula: String,
}

impl Metric {
    fn operand(&self, event: &str) -> String {
        self.pmu.map_or_else(|| event.into(), |pmu| format!("{pmu}/{event}/"))
    }

    fn operands(&self) -> Vec<String> {
        formula::events(&self.formula).into_iter().map(|event| self.operand(event)).collect()
    }

    /// Whether `counter` is one of those that [`Pmus::add_metrics`] chose for it.
    pub fn uses(&self, counter: &Counter) -> bool {
        counter.operand.as_ref().is_some_and(|operand| self.operands().contains(operand))
    }

    /// Its value, from counters and their counts. It has none if a count is missing or a divisor is 0.
    pub fn value(&self, counts: &[(&Counter, u64)]) -> Option<f64> {
        formula::evaluate(&self.formula, &|event| {
            let operand = Some(self.operand(event));
            counts
                .iter()
                .find(|(counter, _)| counter.operand == operand)
                .map(|found| found.1 as f64)
        })
    }
}

impl Pmus {
    /// The metrics of this processor. `whole_cores` says that all threads of each core are counted together, which
    /// gives older Intel processors an exact number of cycles to divide by.
    pub fn metrics(&self, whole_cores: bool) -> Vec<Metric> {
        let mut metrics = generic();
        let sharing = match (self.cores_have_threads(), whole_cores) {
            (false, _) => top_down::Sharing::None,
            (true, false) => top_down::Sharing::OneThread,
            (true, true) => top_down::Sharing::AllThreads,
        };
        for (pmu, formulas) in top_down::of(self.vendor(), sharing) {
            let is_here = self.all.iter().any(|core| self.serves(core, pmu));
            if is_here || !self.all.iter().any(|pmu| pmu.is_core()) {
                metrics.extend(top_down::NAMES.into_iter().zip(formulas).map(|(name, formula)| {
                    Metric {
                        name,
                        group: TOP_DOWN,
                        unit: "%",
                        pmu: (pmu != CORE).then_some(pmu),
                        formula: format!("100 * ({formula})"),
                    }
                }));
            }
        }
        metrics
    }

    /// Gives the metrics and groups of metrics in a comma list, and adds the events that they need to `counters`.
    pub fn add_metrics(
        &self,
        names: &str,
        whole_cores: bool,
        counters: &mut Vec<Counter>,
    ) -> Result<Vec<Metric>> {
        let mut chosen = Vec::new();
        for typed in names.split(',').map(str::trim) {
            for metric in self.metrics_named(typed, whole_cores)? {
                if !chosen.contains(&metric) {
                    chosen.push(metric);
                }
            }
        }
        let mut extended = counters.clone();
        for metric in &chosen {
            self.add_operands(metric, &mut extended).map_err(|error| error.about(metric.name))?;
        }
        *counters = extended;
        Ok(chosen)
    }

    fn metrics_named(&self, typed: &str, whole_cores: bool) -> Result<Vec<Metric>> {
        let lower = typed.to_ascii_lowercase();
        let name = lower.strip_prefix("tma_").unwrap_or(&lower);
        let name = SYNONYMS.iter().find(|pair| pair.0 == name).map_or(name, |pair| pair.1);
        let is_named = |metric: &Metric| {
            metric.name == name || !name.is_empty() && metric.group.eq_ignore_ascii_case(name)
        };
        // The generic ones need no vendor's table.
        let mut found: Vec<_> = generic().into_iter().filter(is_named).collect();
        if found.is_empty() {
            found.extend(self.metrics(whole_cores).into_iter().filter(is_named));
        }
        if !found.is_empty() {
            return Ok(found);
        }
        if name.eq_ignore_ascii_case(TOP_DOWN) || top_down::NAMES.contains(&name) {
            let vendor = self.vendor();
            let why = vendor.absence().unwrap_or_else(|| {
                format!("the processor {} has no events for it here", vendor.model)
            });
            let text = format!(
                "{typed} cannot be measured, as {why}; `perfscope list metric` shows what can"
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let all = self.metrics(whole_cores);
        let known = all.iter().flat_map(|metric| [metric.name, metric.group]);
        Err(Error::usage(match nearest(name, known.filter(|known| !known.is_empty())) {
            Some(near) => format!("there is no metric '{typed}'; did you mean '{near}'?"),
            None => format!("there is no metric '{typed}'; `perfscope list metric` shows them"),
        }))
    }

    fn add_operands(&self, metric: &Metric, counters: &mut Vec<Counter>) -> Result<()> {
        let mut events = formula::events(&metric.formula);
        let is_counted = |counters: &[Counter], event: &str| {
            counters.iter().any(|counter| counter.operand == Some(metric.operand(event)))
        };
        // Intel's shares of the slots can be read only in a group that the slots lead.
        if events.contains(&top_down::SLOT_SHARES[1])
            && !is_counted(counters, top_down::SLOT_SHARES[1])
        {
            for (position, event) in top_down::SLOT_SHARES.into_iter().enumerate() {
                counters
                    .push(Counter { joins_group: position > 0, ..self.operand(metric, event)? });
            }
        }
        events.retain(|event| !is_counted(counters, event));
        let mut added = Vec::new();
        for event in events {
            let needed = self.operand(metric, event)?;
            let is_same = |typed: &&mut Counter| {
                typed.request == needed.request && typed.parts == needed.parts
            };
            match counters.iter_mut().find(is_same) {
                Some(typed) => typed.operand = needed.operand,
                None => added.push(needed),
            }
        }
        let is_grouped = added.len() <= LARGEST_GROUP;
        counters.extend(added.into_iter().enumerate().map(|(position, counter)| Counter {
            joins_group: is_grouped && position > 0,
            weak: true,
            ..counter
        }));
        Ok(())
    }

    fn operand(&self, metric: &Metric, event: &str) -> Result<Counter> {
        let (operand, listed) = (metric.operand(event), metric.pmu.unwrap_or(CORE));
        let has_core = self.all.iter().any(|pmu| pmu.is_core());
        let position = top_down::SLOT_SHARES.iter().position(|&share| share == event);
        let mut counter = match (has_core, position) {
            (true, None) => self.parse(&operand)?.remove(0),
            (true, Some(_)) => self.parse(&operand).map_err(|_| {
                let text = format!("the kernel offers no event {operand}; it takes Linux 5.10, and few virtual machines have it");
                Error::new(ErrorKind::Unsupported, text)
            })?.remove(0),
            (false, None) if metric.group != TOP_DOWN => self.parse(event)?.remove(0),
            // The kernel will say that it is not supported.
            (false, _) => {
                let terms = position.map_or(event, |at| top_down::SLOT_SHARE_TERMS[at]);
                self.on_pmus(&[&self.absent_core(listed)], terms).map_err(Error::usage)?
            }
        };
        counter.request.label = Some(operand.clone());
        counter.operand = Some(operand);
        Ok(counter)
    }
}

fn generic() -> Vec<Metric> {
    let metric = |[name, group, unit, formula]: [&'static str; 4]| Metric {
        name,
        group,
        unit,
        pmu: None,
        formula: formula.into(),
    };
    GENERIC.map(metric).into()
}
