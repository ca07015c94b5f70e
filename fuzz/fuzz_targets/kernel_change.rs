//! One of the records that `misc` prints, whose first byte picks its type.
#![no_main]

use perfscope_analyzers::system::KernelChanges;
use perfscope_analyzers::{Collected, Run};
use perfscope_core::{Catalog, Progress, Result, SideBand, Sink, Source, Target};

struct OneRecord<'a>(Catalog, &'a [u8]);

impl Source for OneRecord<'_> {
    fn catalog(&self) -> &Catalog {
        &self.0
    }

    fn advance(&mut self, sink: &mut dyn Sink, _wanted_ns: u64) -> Result<Progress> {
        let kind = self.1.first().map_or(0, |&kind| kind.into());
        sink.side_band(1, &SideBand::Other { kind, record: self.1 });
        Ok(Progress::Ended(1))
    }

    fn stop(&mut self) {}
}

libfuzzer_sys::fuzz_target!(|record: &[u8]| {
    let (mut source, mut changes) =
        (OneRecord(Catalog::default(), record), KernelChanges::default());
    Run::new(Target::machine())
        .source(&mut source, &mut changes, &mut Collected::default())
        .unwrap();
});
