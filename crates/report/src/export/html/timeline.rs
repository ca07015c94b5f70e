//! The data that `timeline.js` draws.

use std::collections::BTreeMap;

use crate::export::markup::{escape, put, script_data};
use crate::export::pictures::timeline_notice;
use crate::model::{Profile, Timeline, Track};
use crate::render::{escape::json as json_string, json, number, printable};

const MAX_THREADS: usize = 300;
const SAMPLE_COLUMNS: usize = 500;

struct Lane<'a> {
    name: &'a [u8],
    tid: u32,
    /// Start, length, label and whether it is merged. An instant has no length.
    spans: Vec<[u64; 4]>,
    /// The weight of samples in each column.
    heat: Vec<u64>,
}

pub(super) fn element(out: &mut String, timeline: &Timeline) {
    let spans = |track: &Track| -> Vec<[u64; 4]> {
        let spans = track.spans.iter();
        let spans =
            spans.map(|s| [s.start_ns, s.end_ns - s.start_ns, s.label as u64, s.merged.into()]);
        spans.chain(track.marks.iter().map(|m| [m.time_ns, 0, m.label as u64, 0])).collect()
    };
    let lane = |track| {
        let spans = spans(track);
        Lane { name: &track.name, tid: track.tid, spans, heat: Vec::new() }
    };
    let lanes: Vec<_> = timeline.tracks().map(lane).filter(|lane| !lane.spans.is_empty()).collect();
    let all = lanes.iter().flat_map(|lane| &lane.spans);
    let start = all.clone().map(|span| span[0]).min().unwrap_or(0);
    let end = all.map(|span| span[0] + span[1]).max().unwrap_or(0);
    write(out, lanes, timeline.labels(), start, end);
    if let Some(notice) = timeline_notice(timeline) {
        put!(out, "<p class=\"note\">In this long run, {}.</p>", escape(notice.as_str()));
    }
}

/// When each thread's samples were taken, summed in columns, so that their number does not matter.
pub(super) fn samples(out: &mut String, profile: &Profile) {
    let times = profile.samples().iter().map(|sample| sample.time_ns);
    let (start, end) = (times.clone().min().unwrap_or(0), times.max().unwrap_or(0));
    let mut lanes = BTreeMap::new();
    for sample in profile.samples() {
        let new = || Lane { name: b"", tid: sample.tid, spans: Vec::new(), heat: Vec::new() };
        let lane = lanes.entry(sample.tid).or_insert_with(new);
        lane.name = profile.task_name(sample.stack);
        let place = (sample.time_ns - start) as f64 / (end - start).max(1) as f64;
        let column = ((place * SAMPLE_COLUMNS as f64) as usize).min(SAMPLE_COLUMNS - 1);
        lane.heat.resize(SAMPLE_COLUMNS, 0);
        lane.heat[column] = lane.heat[column].saturating_add(sample.weight);
    }
    write(out, lanes.into_values().collect(), &[], start, end);
    put!(out, "<p class=\"note\">Taller bars hold more of “{}”.</p>", escape(profile.name()));
    if profile.untimed_samples() > 0 {
        let count = profile.untimed_samples();
        put!(out, "<p class=\"notice\">The last {count} samples are in the flame graph only.</p>");
    }
}

fn write(out: &mut String, mut lanes: Vec<Lane<'_>>, labels: &[Vec<u8>], start: u64, end: u64) {
    let threads = lanes.len();
    let activity = |lane: &Lane<'_>| {
        lane.heat.iter().fold(lane.spans.len() as u64, |a, &b| a.saturating_add(b))
    };
    lanes.sort_by_cached_key(|lane| std::cmp::Reverse(activity(lane)));
    lanes.truncate(MAX_THREADS);
    lanes.sort_by_key(|lane| lane.tid);

    let mut data = b"{".to_vec();
    json::member(&mut data, "length", &(end - start).max(1).into());
    json::key(&mut data, "labels");
    json::array(&mut data, labels, |out, label| json_string(out, printable(label).as_bytes()));
    data.extend_from_slice(b",\"threads\":");
    json::array(&mut data, &lanes, |out, lane| {
        out.push(b'{');
        json::member(out, "name", &printable(lane.name).into());
        json::member(out, "tid", &lane.tid.into());
        json::key(out, "spans");
        let spans = lane
            .spans
            .iter()
            .flat_map(|&[at, length, label, merged]| [at - start, length, label, merged]);
        json::array(out, spans, number::integer);
        out.extend_from_slice(b",\"heat\":");
        json::array(out, lane.heat.iter().copied(), number::integer);
        out.push(b'}');
    });
    data.push(b'}');
    put!(
        out,
        r#"<div class="timeline"><div class="legend"></div><canvas class="axis"></canvas><div class="scroll"><canvas class="lanes"></canvas></div><p class="details note">The timeline needs scripts.</p><script type="application/json">{}</script></div><p class="note">Times count from {:.6} s on the events' clock.</p>"#,
        script_data(data),
        start as f64 / 1e9,
    );
    if threads > MAX_THREADS {
        put!(
            out,
            "<p class=\"notice\">These are the {MAX_THREADS} most active of {threads} threads.</p>"
        );
    }
}
