//! The newest values and the health of their source, shared between a source and a server.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::exposition::{self, Health};
use crate::{Metric, Sample};

const MAX_SERIES: usize = 200_000;

/// The newest value of each metric. Clones share one state, which is never locked across a wait.
#[derive(Clone, Debug)]
pub struct Latest {
    staleness: Duration,
    all_metrics: bool,
    state: Arc<Mutex<State>>,
}

#[derive(Debug, Default)]
struct State {
    values: BTreeMap<Arc<Metric>, (Option<f64>, Instant)>,
    updated: Option<Instant>,
    health: Health,
}

impl Latest {
    /// Holds memory metrics, each until it is `staleness` old.
    pub fn new(staleness: Duration) -> Self {
        Self { staleness, all_metrics: false, state: Arc::default() }
    }

    /// Holds every metric, and not only those about memory.
    #[must_use]
    pub fn all_metrics(self, all_metrics: bool) -> Self {
        Self { all_metrics, ..self }
    }

    /// How long a value is served.
    pub fn staleness(&self) -> Duration {
        self.staleness
    }

    /// Takes new values.
    pub fn update(&self, samples: &[Sample]) {
        let (mut state, now) = (self.state(), Instant::now());
        if state.values.len() >= MAX_SERIES {
            state.values.retain(|_, (_, time)| now - *time <= self.staleness);
        }
        let mut overflowed = false;
        for sample in samples
            .iter()
            .filter(|sample| self.all_metrics || exposition::is_about_memory(&sample.metric))
        {
            if state.values.len() < MAX_SERIES || state.values.contains_key(&sample.metric) {
                state.values.insert(Arc::clone(&sample.metric), (sample.value, now));
            } else {
                overflowed = true;
            }
        }
        state.health.parse_errors += u64::from(overflowed);
        if samples.iter().any(|sample| sample.value.is_some()) {
            state.updated = Some(now);
        }
    }

    /// Says whether the source is running.
    pub fn set_running(&self, running: bool) {
        self.state().health.running = running;
    }

    /// Counts a restart of the source.
    #[cfg(feature = "exporter")]
    pub(crate) fn count_restart(&self) {
        self.state().health.restarts += 1;
    }

    /// Counts a line or a reading that could not be used.
    pub fn count_parse_error(&self) {
        self.state().health.parse_errors += 1;
    }

    /// The fresh values and the health metrics, in Prometheus's text format 0.0.4.
    pub fn to_prometheus(&self) -> String {
        let mut state = self.state();
        state.values.retain(|_, (_, time)| time.elapsed() <= self.staleness);
        let values: Vec<_> =
            state.values.iter().map(|(metric, (value, _))| (Arc::clone(metric), *value)).collect();
        let (health, age) = (state.health, state.updated.map(|time| time.elapsed()));
        drop(state);
        exposition::render(&values, health, age, self.staleness)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
