use std::fs;
use std::path::Path;

use perfscope_report::export::{Exporter, FlameGraphFiles, HeatMapFiles};
use perfscope_report::model::{Frame, HeatMap, Profile, Report, Unit, WallClock};
use perfscope_testkit::{allocations_during, scratch};

use crate::synthetic::{self, export, with_event};

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

#[test]
fn a_bad_name_or_folder_is_refused_before_the_run() {
    let folder = scratch();
    fs::create_dir(folder.path().join("folder.svg")).unwrap();
    let error = |name: &str| Exporter::new(folder.path().join(name)).unwrap_err().to_string();
    assert!(error("out.png").contains(".folded, .svg, .html, .pb.gz"));
    assert!(error("missing/out.svg").contains("missing/out.svg: No such file"));
    assert!(error("folder.svg").contains("not a regular file"));
}

#[test]
fn nothing_to_show_is_an_error_and_spares_the_old_file() {
    let parquet = cfg!(feature = "parquet").then_some("parquet");
    for extension in
        ["folded", "svg", "html", "pb.gz", "json.gz", "pftrace"].into_iter().chain(parquet)
    {
        let (folder, name) = (scratch(), format!("out.{extension}"));
        let path = folder.path().join(&name);
        fs::write(&path, "old").unwrap();
        let mut exporter = Exporter::new(&path).unwrap();
        let empty = Report::new().with(Profile::new("cpu", Unit::Samples));
        exporter.report(&empty.with(HeatMap::new("latency", Unit::Nanoseconds))).unwrap();
        assert!(
            exporter.finish().unwrap_err().to_string().contains("was not written: the run gave")
        );
        assert_eq!((read(&path), names_in(folder.path())), ("old".into(), vec![name]));
    }
}

#[test]
fn an_export_that_is_abandoned_or_killed_leaves_no_file() {
    let folder = scratch();
    let mut exporter = Exporter::new(folder.path().join("out.pftrace")).unwrap();
    (0..2000).for_each(|n| with_event(n, b"app", |event| exporter.event(event)).unwrap());
    let flags = rustix::fs::OFlags::TMPFILE | rustix::fs::OFlags::RDWR;
    if rustix::fs::open(folder.path(), flags, rustix::fs::Mode::RUSR).is_ok() {
        assert_eq!(names_in(folder.path()), [""; 0], "a kill would leave this");
    }
    drop(exporter);
    assert_eq!(names_in(folder.path()), [""; 0]);
}

#[test]
fn folded_stacks_keep_hostile_names_within_their_frame() {
    let folder = scratch();
    let text = read(export(folder.path(), "out.folded", 3, &synthetic::report()));
    let lines: Vec<_> = text.lines().collect();
    assert_eq!(lines[1..], ["app;main;parse;next 75", "app;main;vfs_read 20"]);
    assert!(lines[0].matches(';').count() == 1 && lines[0].ends_with("\\xff 5"), "{text}");
}

#[test]
fn streamed_stacks_are_counted_without_allocating() {
    let folder = scratch();
    let parquet = cfg!(feature = "parquet").then_some("out.parquet");
    for name in ["out.folded", "out.pftrace"].into_iter().chain(parquet) {
        let mut exporter = Exporter::new(folder.path().join(name)).unwrap();
        let mut add = |number| with_event(number, b"app", |event| exporter.event(event)).unwrap();
        add(1_000_000);
        assert_eq!(allocations_during(|| (1..1000).for_each(&mut add)).1, 0, "{name}");
        exporter.finish().unwrap();
    }
    assert_eq!(read(folder.path().join("out.folded")), "app;[unknown];read 1000\n");
}

#[test]
fn a_differential_profile_folds_to_two_weights_and_says_what_vanished() {
    let (mut before, mut after) =
        (Profile::new("a", Unit::Samples), Profile::new("b", Unit::Samples));
    before.add_frames([Frame::new("kept")], 30);
    before.add_frames([Frame::new("leaf"), Frame::new("gone")], 10);
    after.add_frames([Frame::new("kept")], 50);
    after.add_frames([Frame::new("new")], 50);
    after.compare_with(&before);
    let (folder, report) = (scratch(), Report::new().with(after));
    let folded = read(export(folder.path(), "d.folded", 0, &report));
    assert_eq!(folded, "gone;leaf 10 0\nkept 30 50\nnew 0 50\n");
    let svg = read(export(folder.path(), "d.svg", 0, &report));
    assert!(svg.contains("25.00% of before was in call paths that are gone"));
    let is_red = |name: &str| {
        let line = svg.lines().find(|line| line.contains(&format!("<title>{name} ("))).unwrap();
        let color = line.split_once("fill=\"#").unwrap().1;
        color[..2] > color[4..6]
    };
    // `kept` has more samples than before, but a smaller share.
    assert!(is_red("new") && !is_red("kept"));
}

#[test]
fn extreme_values_and_depths_draw() {
    let mut map = HeatMap::new("edges", Unit::Count);
    map.record(u64::MAX, u64::MAX);
    map.record_signed(0, i64::MIN);
    let mut deep = Profile::new("deep", Unit::Bytes);
    deep.add_frames(std::iter::repeat_n(Frame::new("again"), 20_000), u64::MAX);
    deep.add_frames([], u64::MAX);
    let folder = scratch();
    let html = read(export(folder.path(), "edges.html", 0, &Report::new().with(map).with(deep)));
    assert!(html.contains("2 points") && !html.contains("NaN"));
}

#[test]
fn dated_flame_graph_files_append_each_period_and_keep_the_old_file() {
    let folder = scratch();
    let path = |name: &str| folder.path().join(name);
    fs::write(path("v1.2.folded"), "old").unwrap();
    let mut files = FlameGraphFiles::new(path("v1.2")).unwrap().dated(true);
    for (second, events) in [(1, 2), (2, 3)] {
        (0..events).for_each(|number| with_event(number, b"app", |event| files.event(event)));
        let mut report = Report::new();
        report.wall_clock = Some(WallClock::from_unix_ns(second * 1_000_000_000));
        files.report(&report).unwrap();
    }
    let expected =
        "1970-01-01;00:00:01;app;[unknown];read 2\n1970-01-01;00:00:02;app;[unknown];read 3\n";
    assert_eq!(read(path("v1.2.folded")), expected);
    files.finish().unwrap();
    assert_eq!(
        (read(path("v1.2.folded")), read(path("v1.2.folded.old"))),
        (expected.into(), "old".into())
    );
    assert!(read(path("v1.2.svg")).contains("<title>read (5, 100.00%)"));
}

#[test]
fn heat_map_files_list_every_point_and_stay_in_their_folder() {
    let folder = scratch();
    let mut files = HeatMapFiles::new(folder.path().join("h")).unwrap();
    files.point("a-b", Unit::Nanoseconds, 10, u64::MAX).unwrap();
    files.point("/../x", Unit::Count, 20, -7i64).unwrap();
    files.point("a-b", Unit::Nanoseconds, 30, 5u64).unwrap();
    files.point("", Unit::Count, 40, 0u64).unwrap();
    assert_eq!(files.finish().unwrap().paths.len(), 4);
    assert_eq!(names_in(folder.path()), ["h-____x.lat", "h-a-b.lat", "h.lat", "h.svg"]);
    assert_eq!(read(folder.path().join("h-a-b.lat")), "10 18446744073709551615\n30 5\n");
    assert_eq!(read(folder.path().join("h-____x.lat")), "20 -7\n");
}
