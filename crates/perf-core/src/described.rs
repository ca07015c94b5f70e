//! Events as the `perf-event2` crate describes them.

use perf_event::Builder;
use perf_event::events::{Breakpoint, Cache, Dynamic, Hardware, Raw, Software, Tracepoint};

use crate::Attr;

/// Its probes are left out: they hold pointers, and the kernel's return probe changes the program.
macro_rules! from_events {
    ($($event:ty),*) => {$(
        impl From<$event> for Attr {
            /// Only what the event itself says. Its builder's defaults, such as `exclude_kernel`, are not taken.
            fn from(event: $event) -> Self {
                of(&Builder::new(event))
            }
        }
    )*};
}

from_events!(Breakpoint, Cache, Dynamic, Hardware, Raw, Software, Tracepoint);

fn of(builder: &Builder<'_>) -> Attr {
    let theirs = builder.attrs();
    let mut attr = Attr::new(theirs.type_, theirs.config);
    (attr.config1, attr.config2, attr.config3) = (theirs.config1, theirs.config2, theirs.config3);
    attr.bp_type = theirs.bp_type;
    attr
}

#[cfg(test)]
mod tests {
    use perf_event::events::{CacheId, CacheOp, CacheResult};

    use super::*;
    use crate::EventKind;
    use crate::counters::Pmus;

    #[test]
    fn an_event_of_perf_event2_is_the_one_that_its_name_gives() {
        let misses =
            Cache { which: CacheId::LL, operation: CacheOp::WRITE, result: CacheResult::MISS };
        for (attr, name, numbers) in [
            (Attr::from(Software::PAGE_FAULTS_MAJ), "major-faults", (1, 6, 0)),
            (misses.into(), "LLC-store-misses", (3, 0x1_0102, 0)),
            (Breakpoint::write(0x1000, 4).into(), "mem:0x1000:w", (5, 0, 0x1000)),
        ] {
            assert_eq!((attr.pmu, attr.config, attr.config1), numbers);
            let parsed = Pmus::this_machine().parse(name).unwrap().remove(0).request.kind;
            assert_eq!(parsed, EventKind::Pmu(Box::new(attr)));
        }
    }
}
