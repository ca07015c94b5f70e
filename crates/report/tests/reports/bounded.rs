//! The caps of pictures and exports, each passed under a limit on memory.

use perfscope_report::export::Exporter;
use perfscope_report::model::{Column, Frame, HeatMap, Profile, Report, Table, Timeline, Unit};
use perfscope_report::row;
use perfscope_testkit::{scratch, within};

/// The file, and the notices.
fn exported(name: &str, report: &Report) -> (String, String) {
    let folder = scratch();
    let mut exporter = Exporter::new(folder.path().join(name)).unwrap();
    exporter.report(report).unwrap();
    let exported = exporter.finish().unwrap();
    let bytes = std::fs::read(&exported.paths[0]).unwrap();
    (String::from_utf8_lossy(&bytes).into(), exported.notices.concat())
}

#[test]
fn a_heat_map_coarsens_and_keeps_every_point_in_its_place() {
    within(128, 120, || {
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
    });
}

#[test]
fn a_long_timeline_merges_short_spans_and_keeps_long_ones() {
    within(128, 120, || {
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
        assert_eq!(
            spans.iter().map(|span| span.end_ns - span.start_ns).sum::<u64>(),
            2_500_000_000
        );
    });
}

#[test]
fn samples_past_the_cap_keep_their_weight_and_lose_their_time() {
    within(512, 120, || {
        let mut profile = Profile::new("cpu", Unit::Samples);
        let stack = profile.add_frames([Frame::new("spin")], 0);
        (0..4_000_025).for_each(|time_ns| profile.add_sample(stack, 1, time_ns, 1, 1));
        assert_eq!((profile.samples().len(), profile.total()), (4_000_000, 4_000_025));
        let (page, _) = exported("a.html", &Report::new().with(profile));
        assert!(page.contains("The last 25 samples are in the flame graph only"));
        assert!(page.contains("spin (4,000,025 samples"));

        let mut profile = Profile::new("cpu", Unit::Samples);
        let stack = profile.add_frames([Frame::new("spin")], 1);
        profile.add_sample(stack, 3, 1, 1, 1);
        let (_, notices) = exported("a.pftrace", &Report::new().with(profile));
        assert!(notices.contains("25.00% of the profile has no times"), "{notices}");
    });
}

#[test]
fn a_flame_graph_leaves_out_its_narrowest_boxes() {
    within(128, 120, || {
        let mut profile = Profile::new("cpu", Unit::Samples);
        let again = profile.frame(Frame::new("again"));
        for n in 0..201 {
            let root = profile.frame(Frame::new(format!("f{n}")));
            let stack = profile.stack(&[vec![again; 999], vec![root]].concat());
            profile.add(stack, 3);
        }
        profile.add_frames([Frame::new("wide")], 397);
        let (picture, _) = exported("a.svg", &Report::new().with(profile));
        assert!(picture.contains("boxes of 3 samples or less are left out"));
        assert!(picture.contains("<title>wide (397 samples, 39.70%)"));
        assert_eq!(picture.matches("<g><title>").count(), 2);
    });
}

#[test]
fn a_timeline_counts_the_instants_and_threads_that_it_leaves_out() {
    within(128, 120, || {
        let mut timeline = Timeline::new("state");
        (0..10_003).for_each(|tid| timeline.span(tid, 0, 10, format!("label {tid}")));
        (0..50_004).for_each(|time_ns| timeline.mark(7, time_ns, "one more"));
        assert_eq!((timeline.tracks().count(), timeline.dropped()), (10_000, 3 + 4));
        let marks = &timeline.tracks().nth(7).unwrap().marks;
        assert!(marks.len() == 50_000 && timeline.labels()[marks[0].label] == b"[other]");
        assert_eq!(timeline.labels().len(), 10_001);

        let (page, _) = exported("a.html", &Report::new().with(timeline));
        assert!(page.contains("7 spans and instants are left out"));
        assert!(page.contains("the 300 most active of 10000 threads"));
        assert_eq!(page.matches("\"tid\":").count(), 300);
    });
}

#[test]
fn a_page_keeps_the_first_rows_tables_and_notes_and_the_summary() {
    within(128, 120, || {
        let table = |name: String, rows: u64| {
            let mut table = Table::new(name).column(Column::counter("lost"));
            (0..rows).for_each(|n| _ = table.push(row![n + 7]));
            table
        };
        let mut report = Report::new().with(table("long".into(), 5002));
        (1..=200).for_each(|n| report.push(table(format!("t{n}"), 1)));
        (0..300).for_each(|n| report.note(format!("remark {n}")));
        let (page, _) = exported("a.html", &report.with(table("summary".into(), 1)));
        for text in [
            "the first 5,000 rows; 2 more are left out",
            "Later `t200` tables are left out",
            "Notes after the first 200 are left out",
            "<dt>lost</dt><dd>7</dd>",
        ] {
            assert!(page.contains(text), "{text}");
        }
        let count = |text| page.matches(text).count();
        assert_eq!([count("<section "), count(">remark "), count("<td class")], [200, 199, 5199]);
    });
}
