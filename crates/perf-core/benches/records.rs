//! The cost of decoding one record and of merging one.
#![allow(missing_docs, clippy::unwrap_used)]

use std::hint::black_box;
use std::ops::ControlFlow;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use perfscope_core::attr::{pmu, sample};
use perfscope_core::{Attr, Catalog, CatalogEvent, Decoder, Lane, Merger, Origin, Record};

const RECORDS: u64 = 100_000;

fn decode(criterion: &mut Criterion) {
    let event = |id| {
        let mut event = CatalogEvent::new("event", Attr::new(pmu::TRACEPOINT, id));
        event.attr.sample_type = sample::IP
            | sample::TID
            | sample::TIME
            | sample::ID
            | sample::CPU
            | sample::PERIOD
            | sample::RAW;
        event.ids = vec![id];
        event
    };
    let decoder = Decoder::new(&Catalog::new(vec![event(1), event(2)], Origin::default())).unwrap();
    const SIZE: u16 = 88;
    let mut bytes = Vec::new();
    for time in 0..RECORDS {
        bytes.extend([&9u32.to_ne_bytes()[..], &1u16.to_ne_bytes(), &SIZE.to_ne_bytes()].concat());
        bytes.extend([0, 7, time, 1 + time % 2, 0, 1].into_iter().flat_map(u64::to_ne_bytes));
        bytes.extend(28u32.to_ne_bytes().into_iter().chain([0; 28]));
    }
    criterion.benchmark_group("decode").throughput(Throughput::Elements(RECORDS)).bench_function(
        "tracepoint",
        |bencher| {
            bencher.iter(|| {
                for record in bytes.chunks(SIZE.into()) {
                    let Ok(Record::Event(event)) = decoder.decode(record) else {
                        panic!("a sample")
                    };
                    black_box((event.index, event.time_ns, event.payload));
                }
            });
        },
    );
}

/// A CPU that fires in turn with all the others, which is the merger's worst case.
struct Cpu {
    time_ns: u64,
}

impl Lane for Cpu {
    fn next_time(&mut self) -> Option<u64> {
        Some(self.time_ns)
    }
}

fn merge(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("merge");
    for cpus in [2, 16, 256] {
        let mut merger = Merger::default();
        group.throughput(Throughput::Elements(RECORDS)).bench_function(
            format!("{cpus} CPUs"),
            |bencher| {
                bencher.iter(|| {
                    let mut lanes: Vec<_> = (0..cpus).map(|time_ns| Cpu { time_ns }).collect();
                    merger.drain(&mut lanes, RECORDS - 1, |lane| {
                        lane.time_ns += black_box(cpus);
                        ControlFlow::<()>::Continue(())
                    })
                });
            },
        );
    }
}

criterion_group!(benches, decode, merge);
criterion_main!(benches);
