//! One event as it was typed, and the PMUs that count it.

use crate::attr::pmu;
use crate::{Attr, CpuSet, EventKind, EventRequest, Rate};

/// One event of a list in perf's syntax. [`Pmus::parse`](super::Pmus::parse) makes them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Counter {
    /// The event, with its name, filter, CPUs and privilege levels.
    pub request: EventRequest,
    /// Whether it is in the same `{group}` as the counter before it.
    pub joins_group: bool,
    /// The rate that a `period=` or `freq=` term asks for.
    pub rate: Option<Rate>,
    /// What one count is in `unit`s.
    pub scale: f64,
    /// As `Joules` or `MiB`; empty for a plain count.
    pub unit: String,
    /// Count it in this cgroup, in place of the target's tasks.
    pub cgroup: Option<String>,
    /// With `:W`, it leaves its group if the group does not fit the PMU.
    pub(super) weak: bool,
    /// Empty if `request` says it all.
    pub(super) parts: Vec<Part>,
    /// What the metrics that use it call it.
    pub(super) operand: Option<String>,
}

/// One PMU's share of a counter: a kind of core of a hybrid CPU, or one of several memory controllers.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Part {
    pub(super) attr: Attr,
    pub(super) cpus: Option<CpuSet>,
    /// It counts for a package or device, and knows nothing of tasks.
    pub(super) uncore: bool,
}

impl Part {
    pub(super) fn anywhere(attr: Attr) -> Self {
        Self { attr, cpus: None, uncore: false }
    }
}

impl From<EventRequest> for Counter {
    fn from(request: EventRequest) -> Self {
        Self {
            request,
            joins_group: false,
            rate: None,
            scale: 1.0,
            unit: String::new(),
            cgroup: None,
            weak: false,
            parts: Vec::new(),
            operand: None,
        }
    }
}

impl Counter {
    /// The name as it was typed, or its `name=` or `alias=`.
    pub fn name(&self) -> String {
        self.request.name()
    }

    /// Whether it counts for a package or device, and so knows nothing of tasks or privilege levels.
    pub fn is_uncore(&self) -> bool {
        self.parts.iter().any(|part| part.uncore)
    }

    /// What to ask of a [`LiveSource`](crate::LiveSource) to sample it: one request for each PMU that has it.
    pub fn requests(&self) -> Vec<EventRequest> {
        let request =
            EventRequest { rate: self.rate.unwrap_or(self.request.rate), ..self.request.clone() };
        // A live source finds each CPU's PMU for a generic event by itself.
        let is_generic = matches!(&request.kind,
            EventKind::Pmu(attr) if matches!(attr.pmu, pmu::HARDWARE | pmu::HW_CACHE) && attr.config >> 32 == 0);
        if is_generic && self.parts.len() > 1 || self.parts.is_empty() {
            return vec![request];
        }
        let for_part = |(position, part): (usize, &Part)| {
            let mut request = request.clone();
            request.kind = EventKind::Pmu(Box::new(part.attr));
            request.cpus = part.cpus.clone();
            if self.parts.len() > 1 {
                request.label = Some(format!("{}#{position}", self.name()));
            }
            if part.uncore { request.machine_wide() } else { request }
        };
        self.parts.iter().enumerate().map(for_part).collect()
    }
}
