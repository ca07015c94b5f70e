//! The cost of one event in `multi-trace`, from the source's hand to the histogram.
#![allow(missing_docs, clippy::unwrap_used)]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use perfscope_analyzers::pairing::MultiTrace;
use perfscope_analyzers::{Collected, Run};
use perfscope_core::{Catalog, Event, Progress, Result, Script, Sink, Source, Target};

const PAIRS: u64 = 500_000;

/// Opens a pair for each of `threads`, then ends them all, over and over.
struct Rounds {
    script: Script,
    threads: u64,
}

impl Source for Rounds {
    fn catalog(&self) -> &Catalog {
        self.script.catalog()
    }

    fn advance(&mut self, sink: &mut dyn Sink, _wanted_ns: u64) -> Result<Progress> {
        let mut time_ns = 0;
        for stage in (0..2 * PAIRS / self.threads).map(|round| round as usize % 2) {
            for tid in 1..=self.threads as u32 {
                let mut payload = [0; 8];
                payload[4..].copy_from_slice(&tid.to_ne_bytes());
                time_ns += 700;
                let _ = sink.event(&Event::new(stage, time_ns, 0, tid, tid, &payload));
            }
        }
        Ok(Progress::Ended(time_ns))
    }

    fn stop(&mut self) {}
}

fn pairing(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("pairing");
    for threads in [1, 1000] {
        let mut source = Rounds { script: Script::default(), threads };
        ["app:start", "app:end"].iter().for_each(|event| source.script.define(event, &[]).unwrap());
        group.throughput(Throughput::Elements(2 * PAIRS)).bench_function(
            format!("{threads} open"),
            |bencher| {
                bencher.iter(|| {
                    let mut pairs = MultiTrace::parse(&["app:start", "app:end"], false)
                        .unwrap()
                        .key("common_pid");
                    Run::new(Target::machine())
                        .source(&mut source, &mut pairs, &mut Collected::default())
                        .unwrap()
                });
            },
        );
    }
}

criterion_group!(benches, pairing);
criterion_main!(benches);
