//! AMDuProfPcm's output: no panic, the same result under any chunking, and no series twice.
#![no_main]

use std::collections::HashSet;
use std::time::Duration;

use perfscope_amd_pcm::{BandwidthChart, Event, Latest, Parser, Sample};

fn parse(data: &[u8], chunk: usize) -> (Vec<Sample>, Parser) {
    let (mut parser, mut all) = (Parser::new(), Vec::new());
    let mut keep = |event: Event<'_>| {
        if let Event::Samples(samples) = event {
            all.extend_from_slice(samples);
        }
    };
    data.chunks(chunk).for_each(|bytes| parser.push(bytes, &mut keep));
    let found = parser.finish(&mut keep).is_ok();
    assert_eq!(found, !all.is_empty());
    (all, parser)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (samples, parser) = parse(data, usize::MAX);
    let (again, chunked) = parse(data, 1 + data.len() % 7);
    assert_eq!((&samples, parser.bad_lines()), (&again, chunked.bad_lines()));

    let latest = Latest::new(Duration::MAX).all_metrics(true);
    latest.update(&samples);
    let (text, mut seen) = (latest.to_prometheus(), HashSet::new());
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        assert!(seen.insert(line.split(' ').next()), "{line} is there twice");
    }

    let mut chart = BandwidthChart::new();
    chart.add(&samples);
    chart.to_svg(parser.preamble().sample_interval());
});
