use perfscope_analyzers::report::{HeatMap, Timeline, Unit};

#[test]
fn a_heat_map_coarsens_and_keeps_every_point_in_its_place() {
    let (mut map, mut late) = (HeatMap::new("a", Unit::Count), HeatMap::new("a", Unit::Count));
    (0..100_000).for_each(|n| map.record(n * 36_000_000, 1000));
    late.record_signed(7_200_000_000_000, -5000);
    map.merge(&late);
    let cells = map.cells();
    assert!((40..=160).contains(&cells.len()), "{}", cells.len());
    assert_eq!(map.count(), 100_001);
    let last = cells.last().unwrap();
    assert!(last.time_ns.contains(&7_200_000_000_000) && last.values.contains(&-5000));
    assert_eq!(cells[0].count, cells[0].time_ns.end.div_ceil(36_000_000));
}

#[test]
fn a_long_timeline_merges_short_spans_and_keeps_long_ones() {
    let mut timeline = Timeline::new("state");
    timeline.span(1, 0, 1_000_000_000, "io");
    for start in (0..150_000).map(|n| 1_000_000_000 + n * 10_000) {
        timeline.span(1, start, start + 1000, "sleep");
        timeline.span(1, start + 1000, start + 10_000, "running");
    }
    let spans = &timeline.tracks().next().unwrap().spans;
    assert!(spans.len() <= 200_000 && timeline.resolution_ns() > 0);
    assert_eq!((spans[0].end_ns, spans[0].merged), (1_000_000_000, false));
    assert!(spans[1].merged && timeline.labels()[spans[1].label] == b"running");
    assert_eq!(spans.iter().map(|span| span.end_ns - span.start_ns).sum::<u64>(), 2_500_000_000);
}
