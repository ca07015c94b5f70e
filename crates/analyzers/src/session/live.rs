//! A run on this machine's kernel: its probes, its rings, and the frames of languages.

use perfscope_core::{LiveSource, Result, Unwind};
#[cfg(feature = "bpf")]
use perfscope_runtimes::Languages;

use super::calls::Calls;
use crate::probes::{HeapEngine, InstalledProbes};
use crate::{Analyzer, Finished, Output, Run};

impl Run {
    /// Runs on this machine's kernel. If the run fails, a launched command goes on unwatched, and is waited for.
    pub fn live(self, analyzer: &mut dyn Analyzer, output: &mut dyn Output) -> Result<Finished> {
        let mut needs = self.needs(analyzer);
        let calls = Calls::choose(&self, &mut needs, output)?;
        let numbers = needs.peer_numbers();
        let is_local = |&(position, _): &(usize, _)| {
            numbers[position].is_none() && !calls.spared.contains(&position)
        };
        let (places, mut local): (Vec<_>, Vec<_>) =
            needs.requests.iter().cloned().enumerate().filter(is_local).unzip();
        if local.is_empty() && !numbers.is_empty() {
            return self.pull_alone(&needs, analyzer, output);
        }
        let heap = HeapEngine::choose(&self, &needs, &mut local, output)?;
        // Declared before the source, so that the events are closed before their probes are removed.
        let mut probes = InstalledProbes::install_for(&mut local, &self.target)?;
        #[cfg(feature = "bpf")]
        heap.attach(&mut probes)?;
        for (&position, request) in places.iter().zip(&local) {
            needs.requests[position] = request.clone();
        }
        let mut stacks = needs.requests.iter().filter_map(|request| request.stack);
        let copies_stacks = stacks.any(|stack| matches!(stack.unwind, Unwind::Dwarf { .. }));
        #[cfg(feature = "bpf")]
        let languages = (!self.stacks.native_only).then(|| {
            Languages::new(&self.target, &mut local)
                .under_way(needs.under_way)
                .symbols(self.symbols.clone())
        });
        let builder = LiveSource::builder(self.target.clone())
            .ring_pages(self.ring_pages)
            .wakeup_percent(self.wakeup_percent)
            .mappings(needs.mappings || probes.need_mappings())
            .under_way(needs.under_way, needs.requests.iter().find_map(|request| request.stack))
            // perf finds a recording's unwind tables through its data mappings.
            .data_mappings(needs.data_mappings || copies_stacks && !self.taps.is_empty());
        #[cfg(feature = "bpf")]
        let builder = calls.probe.iter().fold(builder, |builder, probe| probe.prepare(builder));
        let mut source = heap.open(builder, &local)?;
        #[cfg(feature = "bpf")]
        let probe =
            calls.probe.map(|mut probe| probe.follow(&source).map(|()| probe)).transpose()?;
        let finished = {
            let mut source = probes.following(&mut source)?;
            #[cfg(feature = "bpf")]
            let mut source =
                perfscope_core::bpf::CallProbe::over(probe, &mut source, self.duration_ns);
            #[cfg(feature = "bpf")]
            let finished = match languages {
                Some(languages) => {
                    let mut source = languages.over(&mut source)?;
                    let mut source = heap.over(&mut source, &self);
                    self.drive_with_peers(&mut source, &needs, analyzer, output)
                }
                None => {
                    let mut source = heap.over(&mut source, &self);
                    self.drive_with_peers(&mut source, &needs, analyzer, output)
                }
            };
            #[cfg(not(feature = "bpf"))]
            let finished = self.drive_with_peers(&mut source, &needs, analyzer, output);
            finished?
        };
        probes.check_were_mapped().map(|()| finished)
    }
}
