//! Heat maps: time across, value up, and darker where there are more points.

use super::flame_svg::blend;
use super::markup::{SVG_STYLE, escape, grouped, put};
use super::run_notices::RunNotices;
use crate::model::{HeatCell, HeatMap, Unit};
use crate::render::number::scaled;

pub(super) const SCRIPT: &str = include_str!("heat.js");
pub(super) const STYLE: &str = "svg.heat .cells rect{shape-rendering:crispEdges}\
    svg.heat .cells rect:hover{stroke:#14181f}svg.heat line{stroke:#e3e7ed}";

const HEIGHT: usize = 400;
const LEFT: f64 = 90.0;
const TOP: f64 = 60.0;
const PLOT_WIDTH: f64 = 1080.0;
const PLOT_HEIGHT: f64 = 280.0;
const RAMP: [u32; 4] = [0xfc_d17a, 0xf5_8a3c, 0xcf_2f3f, 0x4d_1250];

/// A file with the maps one above another. None of them is empty.
pub(super) fn document(maps: &[HeatMap], notices: &RunNotices) -> String {
    let mut out = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n");
    begin(&mut out, HEIGHT * maps.len() + notices.height());
    maps.iter().enumerate().for_each(|(index, map)| panel(&mut out, map, index));
    notices.draw(&mut out, HEIGHT * maps.len());
    put!(
        &mut out,
        "<style>{SVG_STYLE}{STYLE}</style><script><![CDATA[\n{SCRIPT}]]></script></svg>\n"
    );
    out
}

pub(super) fn element(out: &mut String, map: &HeatMap) {
    begin(out, HEIGHT);
    panel(out, map, 0);
    out.push_str("</svg>\n");
}

fn begin(out: &mut String, height: usize) {
    put!(
        out,
        r##"<svg xmlns="http://www.w3.org/2000/svg" class="picture heat" viewBox="0 0 1200 {}" style="width:100%;height:auto"><rect width="100%" height="100%" fill="#fff"/>"##,
        height
    );
}

/// Counts span decades, so colour follows their logarithm: a lone outlier stays visible.
fn color(count: u64, most: u64) -> u32 {
    ramp((count as f64).ln() / (most.max(2) as f64).ln())
}

fn ramp(place: f64) -> u32 {
    let place = place * (RAMP.len() - 1) as f64;
    let step = (place as usize).min(RAMP.len() - 2);
    blend(RAMP[step], RAMP[step + 1], place - step as f64)
}

fn panel(out: &mut String, map: &HeatMap, index: usize) {
    let cells = map.cells();
    let (Some(first), Some(last)) = (cells.first(), cells.last()) else { return };
    let (start, length) = (first.time_ns.start, (last.time_ns.end - first.time_ns.start).max(1));
    let row = |cell: &HeatCell| HeatMap::row_of(*cell.values.start());
    let lowest = cells.iter().map(row).min().unwrap_or(0);
    let highest = cells.iter().map(row).max().unwrap_or(0);
    // Some room above and below, so that a narrow band does not fill the picture.
    let lowest = (lowest - 4).max(if lowest < 0 { -HeatMap::TOP_ROW } else { 0 });
    let highest = (highest + 4).min(HeatMap::TOP_ROW);
    let row_height = PLOT_HEIGHT / f64::from(highest - lowest + 1);
    let x = |time: u64| LEFT + PLOT_WIDTH * (time - start) as f64 / length as f64;
    let y = |row: i16| TOP + f64::from(highest - row) * row_height;
    let most = cells.iter().map(|cell| cell.count).max().unwrap_or(1);
    let (unit, bottom, right) = (map.unit(), TOP + PLOT_HEIGHT, LEFT + PLOT_WIDTH);

    put!(
        out,
        r#"<g transform="translate(0 {})"><text class="title" x="10" y="24">{}</text><text class="quiet" x="10" y="44">{} points · logarithmic scale · time from {:.6} s, in columns of {}</text><text class="details" x="{LEFT}" y="385"></text>"#,
        index * HEIGHT,
        escape(map.name()),
        grouped(map.count()),
        start as f64 / 1e9,
        scaled((first.time_ns.end - start).into(), Unit::Nanoseconds),
    );
    legend(out, most);
    let mut last_y = f64::MAX;
    for value in value_ticks(unit, lowest, highest) {
        let row = HeatMap::row_of(value);
        let values = HeatMap::row_values(row);
        let within =
            ((value - values.start()) as f64 + 0.5) / (values.end() - values.start() + 1) as f64;
        let y = y(row) + row_height * (1.0 - within);
        if last_y - y >= 16.0 {
            last_y = y;
            put!(
                out,
                r#"<line x1="{LEFT}" x2="{right}" y1="{y:.1}" y2="{y:.1}"/><text class="quiet" x="{}" y="{:.1}" text-anchor="end">{}</text>"#,
                LEFT - 8.0,
                y + 4.0,
                tick_label(value, unit),
            );
        }
    }
    let step = round_numbers().find(|&step| step * 10 >= i128::from(length)).unwrap_or(1) as u64;
    for offset in (0..=length / step).map(|tick| tick * step) {
        put!(
            out,
            r#"<line x1="{x:.1}" x2="{x:.1}" y1="{TOP}" y2="{}"/><text class="quiet" x="{x:.1}" y="{}" text-anchor="middle">{}</text>"#,
            bottom + 4.0,
            bottom + 18.0,
            tick_label(offset.into(), Unit::Nanoseconds),
            x = x(start + offset),
        );
    }
    out.push_str("<g class=\"cells\">\n");
    for cell in &cells {
        put!(
            out,
            r##"<rect x="{:.2}" y="{:.2}" width="{:.2}" height="{row_height:.2}" fill="#{:06x}"><title>{} between {} and {}, at {}</title></rect>"##,
            x(cell.time_ns.start),
            y(row(cell)),
            x(cell.time_ns.end) - x(cell.time_ns.start),
            color(cell.count, most),
            grouped(cell.count),
            scaled(*cell.values.start(), unit),
            scaled(*cell.values.end(), unit),
            scaled((cell.time_ns.start - start).into(), Unit::Nanoseconds),
        );
    }
    put!(
        out,
        r##"</g><rect x="{LEFT}" y="{TOP}" width="{PLOT_WIDTH}" height="{PLOT_HEIGHT}" fill="none" stroke="#c5ccd6"/></g>"##
    );
}

fn legend(out: &mut String, most: u64) {
    for step in 0..12 {
        let (x, color) = (990 + 10 * step, ramp(f64::from(step) / 11.0));
        put!(out, r##"<rect x="{x}" y="35" width="10.5" height="10" fill="#{color:06x}"/>"##);
    }
    put!(
        out,
        r#"<text class="quiet" x="984" y="44" text-anchor="end">points in a cell: 1</text><text class="quiet" x="1116" y="44">{}</text>"#,
        grouped(most.max(2))
    );
}

/// 1, 2, 5, 10, 20 and so on, past the largest 64-bit number.
fn round_numbers() -> impl Iterator<Item = i128> {
    (0..20).flat_map(|power| [1, 2, 5].map(|digit| digit * 10i128.pow(power)))
}

/// Round values within the rows, rising: the sparsest series that gives a few.
fn value_ticks(unit: Unit, lowest: i16, highest: i16) -> Vec<i128> {
    let range = *HeatMap::row_values(lowest).start()..=*HeatMap::row_values(highest).end();
    let series: [Vec<i128>; 3] = if unit == Unit::Bytes {
        [4, 2, 1].map(|step| (0..64).step_by(step).map(|power| 1 << power).collect())
    } else {
        let every_digit = (0..20).flat_map(|power| (1..10).map(move |d| d * 10i128.pow(power)));
        [round_numbers().step_by(3).collect(), round_numbers().collect(), every_digit.collect()]
    };
    let mut ticks = Vec::new();
    for sizes in series {
        let values = sizes.iter().rev().map(|size| -size).chain([0]).chain(sizes.iter().copied());
        ticks = values.filter(|value| range.contains(value)).collect();
        if ticks.len() >= 4 {
            break;
        }
    }
    ticks
}

fn tick_label(value: i128, unit: Unit) -> String {
    match scaled(value, unit) {
        _ if value == 0 => "0".to_owned(),
        _ if matches!(unit, Unit::Count | Unit::Samples) && value.abs() >= 1_000_000_000 => {
            format!("{:e}", value as f64)
        }
        label => label.replace(".00 ", " ").replace(".0 ", " "),
    }
}
