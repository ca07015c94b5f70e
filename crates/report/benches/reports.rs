//! What recording a value and printing an event cost.
#![allow(missing_docs)]

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use perfscope_report::model::{EventRow, Histogram};
use perfscope_report::render::{Format, Renderer};

fn record(criterion: &mut Criterion) {
    let values: Vec<u64> = (1..=4096u64).map(|n| 500 + n * n * 7919 % 2_000_000).collect();
    let mut histogram = Histogram::new();
    let mut group = criterion.benchmark_group("histogram");
    group.throughput(Throughput::Elements(values.len() as u64));
    group.bench_function("record", |bencher| {
        bencher.iter(|| values.iter().for_each(|&value| black_box(&mut histogram).record(value)));
    });
}

fn print(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("print_event");
    for format in [Format::Text, Format::Json, Format::Csv] {
        let mut renderer = Renderer::new(std::io::sink(), format);
        let event = EventRow {
            time_ns: 86_400_123_456_789,
            cpu: Some(3),
            pid: Some(41_000),
            tid: 41_007,
            comm: b"worker-7",
            event: "sched:sched_wakeup",
            text: Some(&|out| {
                out.extend_from_slice(b"comm=nginx pid=1234 prio=120 target_cpu=002")
            }),
            fields: Some(&|sink| {
                sink.field("comm", "nginx".into());
                sink.field("pid", 1234.into());
                sink.field("prio", 120.into());
                sink.field("target_cpu", 2.into());
            }),
            ..EventRow::default()
        };
        group.bench_function(format.to_string(), |b| b.iter(|| renderer.event(black_box(&event))));
    }
}

criterion_group!(benches, record, print);
criterion_main!(benches);
