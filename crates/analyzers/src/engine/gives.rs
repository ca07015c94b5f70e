//! What an analyzer can give besides tables, so that a file which could never be filled is refused before the run.

use crate::export::ExportFormat;

/// The kinds of results that a run may have.
///
/// ```
/// use perfscope_analyzers::{Gives, export::ExportFormat};
///
/// let latencies = Gives::TABLES.heat_points();
/// assert_eq!(latencies.lack_for(ExportFormat::Svg), None);
/// assert!(latencies.lack_for(ExportFormat::Perfetto).is_some());
/// ```
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[must_use]
pub struct Gives {
    stacks: bool,
    takes_stacks: bool,
    heat_points: bool,
    moments: bool,
}

impl Gives {
    /// Tables and rows alone.
    pub const TABLES: Self =
        Self { stacks: false, takes_stacks: true, heat_points: false, moments: false };
    /// Every kind.
    pub const ANYTHING: Self = Self::TABLES.events(true).heat_points();

    /// Also a profile, if its events take stacks.
    pub const fn stacks(self) -> Self {
        Self { stacks: true, ..self }
    }

    /// Also [points for a heat map](crate::Context::heat_point).
    pub const fn heat_points(self) -> Self {
        Self { heat_points: true, ..self }
    }

    /// Also a timeline, or the time of each sample.
    pub const fn timeline(self) -> Self {
        Self { moments: true, ..self }
    }

    /// Also events, with the stacks that they take, if it prints any.
    pub const fn events(self, prints: bool) -> Self {
        if prints { self.stacks().timeline() } else { self }
    }

    pub(super) const fn taking_stacks(self, takes_stacks: bool) -> Self {
        Self { takes_stacks, ..self }
    }

    /// Whether there may be points for a heat map.
    pub fn has_heat_points(self) -> bool {
        self.heat_points
    }

    /// Why a file of this format would stay empty, and what to do about it.
    pub fn lack_for(self, format: ExportFormat) -> Option<&'static str> {
        let has_stacks = self.stacks && self.takes_stacks;
        let (has_other, lack) = match format {
            ExportFormat::Perfetto if self.moments => return None,
            ExportFormat::Perfetto => {
                return Some("this run gives no events or timeline; export .html or .parquet");
            }
            ExportFormat::Folded | ExportFormat::Pprof => {
                (false, "this run gives no stacks; export .html or .parquet")
            }
            ExportFormat::Svg => (
                self.heat_points,
                "this run gives neither stacks nor latencies to draw; export .html or .parquet",
            ),
            ExportFormat::Firefox => (
                self.moments,
                "this run gives no stacks, events or timeline; export .html or .parquet",
            ),
            _ => return None,
        };
        let lack = if self.stacks { "it is made of stacks, which -g takes" } else { lack };
        (!has_stacks && !has_other).then_some(lack)
    }
}
