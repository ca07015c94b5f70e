//! A made-up run that every format is given.

use std::path::{Path, PathBuf};

use perfscope_report::export::Exporter;
use perfscope_report::model::{
    Cell, Column, EventRow, Frame, FrameKind, HeatMap, Histogram, Profile, Report, StackFrame,
    Table, Timeline, Unit, WallClock,
};
use perfscope_report::row;

/// Breaks out of every format that does not escape it.
pub(crate) const HOSTILE: &[u8] =
    b"=x;\",'\\]]></title></script><!--<script>window.owned=1</script><img src=x onerror=window.owned=1>\n\x1b[2J\xff";

/// 100 samples: 75 in `parse`, 20 in the kernel, and 5 in a hostile task.
pub(crate) fn profile() -> Profile {
    let mut profile = Profile::new("cpu", Unit::Samples);
    let user = |name: &str| Frame::new(name).module("/bin/app").source("app.c", 7);
    let kernel = Frame::new("vfs_read").module("[kernel.kallsyms]").kind(FrameKind::Kernel);
    let app = Frame::task("app");
    let stacks = [
        (
            75,
            10,
            vec![user("next").kind(FrameKind::Inlined), user("parse"), user("main"), app.clone()],
        ),
        (20, 11, vec![kernel, user("main"), app]),
        (5, 12, vec![Frame::new(HOSTILE).module(HOSTILE), Frame::task(HOSTILE)]),
    ];
    for (count, tid, frames) in stacks {
        let stack = profile.add_frames(frames, 0);
        (0..count)
            .for_each(|n| profile.add_sample(stack, 1, 1_000_000_000 + n * 1_000_000, 10, tid));
    }
    profile
}

pub(crate) fn heat_map() -> HeatMap {
    let mut map = HeatMap::new(String::from_utf8_lossy(HOSTILE), Unit::Nanoseconds);
    (0..1000).for_each(|n| map.record(n * 1_000_000, 100_000));
    map.record(500_000_000, 20_000_000);
    map
}

/// 50 reads of 20 ms with 3 errors, and one hostile call of 1 us.
pub(crate) fn syscalls() -> Table {
    let columns = [Column::key("name"), Column::counter("errors")];
    let mut table = Table::new("syscall").with_columns(columns).latency_columns();
    for (name, errors, count, nanos) in [(&b"read"[..], 3, 50, 20_000_000), (HOSTILE, 0, 1, 1000)] {
        let mut latency = Histogram::new();
        latency.record_n(nanos, count);
        table.push_latency(row![name, errors], &latency);
    }
    table
}

pub(crate) fn report() -> Report {
    let columns = ["kind", "summary", "share", "next"].map(Column::detail);
    let mut findings = Table::new("finding").with_columns(columns);
    findings.push(row!["cpu", HOSTILE, Cell::Share(0.75), "perfscope profile -g"]);
    let mut timeline = Timeline::new("state");
    timeline.name_thread(10, 12, HOSTILE);
    timeline.span(12, 1_000_000_000, 1_030_000_000, "running");
    timeline.span(12, 1_030_000_000, 1_100_000_000, HOSTILE);
    let mut summary = Table::new("summary").with_columns(["events", "lost"].map(Column::counter));
    summary.push(row![100, 2]);
    let mut report = Report::new().with(findings).with(syscalls()).with(profile());
    report.note(String::from_utf8_lossy(HOSTILE));
    report.span = Some(1_000_000_000..3_000_000_000);
    report.wall_clock = Some(WallClock::from_unix_ns(1_767_330_783_539_772_000));
    report.with(heat_map()).with(timeline).with(summary)
}

pub(crate) fn with_event<T>(number: u64, comm: &[u8], take: impl FnOnce(&EventRow<'_>) -> T) -> T {
    take(&EventRow {
        time_ns: 1_000_000_000 + number * 1000,
        cpu: Some(1),
        pid: Some(10),
        tid: 12,
        comm,
        event: "sys:enter",
        fields: Some(&|sink| {
            sink.field("id", number.into());
            sink.field("path", comm.into());
            sink.list("args", &mut [-1, 2].into_iter().map(Cell::Int));
        }),
        stack: Some(&|frame| {
            frame(StackFrame {
                address: 0x1234,
                name: b"read",
                offset: 0x13,
                module: b"libc.so",
                ..StackFrame::default()
            });
            frame(StackFrame { address: 0x40, ..StackFrame::default() });
        }),
        ..EventRow::default()
    })
}

/// Exports `events` hostile events and then a report.
pub(crate) fn export(folder: &Path, name: &str, events: u64, report: &Report) -> PathBuf {
    let path = folder.join(name);
    let mut exporter = Exporter::new(&path).unwrap().title(String::from_utf8_lossy(HOSTILE));
    (0..events).for_each(|n| with_event(n, HOSTILE, |event| exporter.event(event)).unwrap());
    exporter.report(report).unwrap();
    assert_eq!(exporter.finish().unwrap().paths[0], path);
    path
}
