//! A live source whose samples get their language frames on the way.

use perfscope_core::bpf::Relay;
use perfscope_core::{
    CatalogEvent, EventKind, EventRequest, Result, Source, Staged, Target, TargetTasks,
};
use perfscope_symbols::{Symbolizer, SymbolizerBuilder};

use crate::mixer::Mixer;
use crate::processes::Processes;
use crate::sample::takes_user_stack;

/// Gives the samples of a live source their [`mixed_stack`](perfscope_core::Event::mixed_stack).
///
/// It finds runtimes in the mappings of the target's processes, and loads its eBPF walkers only once it has met one.
#[must_use]
pub struct Languages {
    target: Target,
    relay: Option<Relay>,
    symbols: SymbolizerBuilder,
    /// The names of the events that want only their innermost frame.
    leaves: Vec<String>,
    under_way: bool,
}

impl std::fmt::Debug for Languages {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Languages").finish_non_exhaustive()
    }
}

impl Languages {
    /// Prepares the requests that take user stacks or [name leaves](EventRequest::naming_leaf). Call it before they
    /// are opened.
    pub fn new(target: &Target, requests: &mut [EventRequest]) -> Self {
        let relay = Relay::for_stacks(requests);
        let naming =
            requests.iter().filter(|it| it.names_leaf && it.stack.is_none() && !it.exclude.user);
        let names = |request: &EventRequest| {
            let counter = (request.kind == EventKind::CpuTime).then(|| String::from("cycles"));
            counter.into_iter().chain([request.name()])
        };
        let leaves = naming.flat_map(names).collect();
        Self {
            target: target.clone(),
            relay,
            symbols: Symbolizer::builder(),
            leaves,
            under_way: false,
        }
    }

    /// For a source that sums sleeps in the kernel, and has given this relay.
    pub fn of_sleeps(target: &Target, relay: Relay) -> Self {
        Self { relay: Some(relay), under_way: true, ..Self::new(target, &mut []) }
    }

    /// Says that the source will tell of [blocked threads](perfscope_core::UnderWay). Their frames are read either way,
    /// but with this the slow part is done before the start.
    pub fn under_way(self, under_way: bool) -> Self {
        Self { under_way, ..self }
    }

    /// Where the files for unwinding native frames are looked for.
    pub fn symbols(self, symbols: SymbolizerBuilder) -> Self {
        Self { symbols, ..self }
    }

    /// `source`, with language frames. It must be live, opened with those requests, and not yet started.
    pub fn over(self, source: &mut dyn Source) -> Result<impl Source> {
        let catalog = source.catalog();
        // The walkers take locks of the kernel's, so they must not run inside its locking code.
        let is_safe =
            |event: &CatalogEvent| event.format.as_ref().is_none_or(|it| it.system() != "lock");
        let wanting = |event: &CatalogEvent| {
            let names_leaf = event.format.is_none() && self.leaves.contains(&event.name);
            (names_leaf || takes_user_stack(&event.attr) && is_safe(event)).then(|| event.clone())
        };
        let events: Vec<_> = catalog.events.iter().map(wanting).collect();
        let is_wanted = events.iter().any(Option::is_some);
        let tasks = TargetTasks::new(catalog, &self.target)?;
        let symbolizer = self.symbols.live(true).inlines(false).build();
        let mut processes = Processes::new(events, tasks, self.relay, symbolizer);
        if is_wanted {
            processes
                .foresee(&self.target, catalog.origin.target_tids.as_deref().unwrap_or_default());
        }
        Ok(Staged::new(source, Mixer::new(processes, &self.target, self.under_way)))
    }
}
