//! Memory bandwidth over time, as SVG.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::time::Duration;

use crate::metric::{Kind, words};
use crate::{Sample, Scope};

const WIDTH: f64 = 1000.0;
const PANEL_HEIGHT: f64 = 280.0;
const LEFT: f64 = 70.0;
const PLOT_WIDTH: f64 = 800.0;
const PLOT_HEIGHT: f64 = 190.0;
const PLOT_BOTTOM: f64 = 230.0;
/// More dots than this would hide the line.
const MAX_DOTS: usize = 200;

/// Collects the total, read and write bandwidth of each scope, and draws a panel for each on one scale.
#[derive(Debug, Default)]
pub struct BandwidthChart {
    panels: BTreeMap<Scope, BTreeMap<Kind, Line>>,
}

#[derive(Debug)]
struct Line {
    /// The section it is taken from, where several report the same figure.
    section: String,
    points: Vec<Point>,
}

#[derive(Debug)]
struct Point {
    index: u64,
    elapsed: Option<Duration>,
    gbps: Option<f64>,
}

impl BandwidthChart {
    /// An empty chart.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the samples that are memory bandwidths, and ignores the rest.
    pub fn add(&mut self, samples: &[Sample]) {
        for Sample { index, elapsed, metric, value } in samples {
            let Some((kind, factor)) = metric.bandwidth() else { continue };
            let line = self.panels.entry(metric.scope.clone()).or_default().entry(kind);
            let line = line
                .or_insert_with(|| Line { section: metric.section.clone(), points: Vec::new() });
            if line.section == metric.section {
                line.points.push(Point {
                    index: *index,
                    elapsed: *elapsed,
                    gbps: value.map(|value| value * factor),
                });
            }
        }
    }

    /// The picture, or `None` if there was no bandwidth. Samples without timestamps are `interval` apart, or just numbered.
    pub fn to_svg(&self, interval: Option<Duration>) -> Option<String> {
        let points =
            || self.panels.values().flat_map(BTreeMap::values).flat_map(|line| &line.points);
        let highest = points().filter_map(|point| point.gbps).reduce(f64::max)?;
        let is_stamped = points().all(|point| point.elapsed.is_some());
        let position = |point: &Point| match (point.elapsed.filter(|_| is_stamped), interval) {
            (Some(elapsed), _) => elapsed.as_secs_f64(),
            (None, Some(interval)) => (point.index + 1) as f64 * interval.as_secs_f64(),
            (None, None) => point.index as f64,
        };
        // A cumulative report's one value covers the whole run, whatever its interval.
        let is_timed = is_stamped || (interval.is_some() && points().any(|point| point.index > 0));
        let position = |point: &Point| if is_timed { position(point) } else { point.index as f64 };
        let plot = Plot {
            x: Axis::up_to(points().map(position).fold(if is_timed { 0.0 } else { 5.0 }, f64::max)),
            y: Axis::up_to(highest),
            x_title: if is_timed { "seconds" } else { "sample" },
            position: &position,
        };
        let mut svg = String::new();
        self.draw(&mut svg, &plot).ok()?;
        Some(svg)
    }

    fn draw(&self, svg: &mut String, plot: &Plot<'_>) -> fmt::Result {
        let height = PANEL_HEIGHT * self.panels.len() as f64;
        writeln!(
            svg,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13">"#
        )?;
        writeln!(
            svg,
            r#"<title>Memory bandwidth</title><rect width="100%" height="100%" fill="white"/>"#
        )?;
        for (row, (scope, lines)) in self.panels.iter().enumerate() {
            let scope: String = words(&scope.to_string()).collect();
            writeln!(svg, r#"<g transform="translate(0 {})">"#, row as f64 * PANEL_HEIGHT)?;
            writeln!(
                svg,
                r#"<text x="{LEFT}" y="24" font-size="15" font-weight="bold">Memory bandwidth of {scope}, GB/s</text>"#
            )?;
            plot.grid(svg)?;
            lines.iter().try_for_each(|(kind, line)| plot.line(svg, *kind, &line.points))?;
            svg.push_str("</g>\n");
        }
        svg.write_str("</svg>\n")
    }
}

/// From zero, in round steps.
struct Axis {
    step: f64,
    steps: u32,
}

impl Axis {
    fn up_to(highest: f64) -> Self {
        let highest = if highest > 0.0 { highest.clamp(1e-3, 1e18) } else { 1.0 };
        let decade = 10f64.powf((highest / 6.0).log10().floor());
        let step = [1.0, 2.0, 5.0]
            .map(|factor| factor * decade)
            .into_iter()
            .find(|step| highest / step <= 6.0);
        let step = step.unwrap_or(10.0 * decade);
        Self { step, steps: (highest / step).ceil() as u32 }
    }

    fn share(&self, value: f64) -> f64 {
        (value / (self.step * f64::from(self.steps))).clamp(0.0, 1.0)
    }

    /// The share and label of each step.
    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        (0..=self.steps)
            .map(|n| f64::from(n) * self.step)
            .map(move |value| (self.share(value), format!("{value:.decimals$}")))
    }
}

struct Plot<'a> {
    x: Axis,
    y: Axis,
    x_title: &'static str,
    position: &'a dyn Fn(&Point) -> f64,
}

impl Plot<'_> {
    fn grid(&self, svg: &mut String) -> fmt::Result {
        for (share, label) in self.y.ticks() {
            let y = PLOT_BOTTOM - share * PLOT_HEIGHT;
            writeln!(svg, r##"<path d="M{LEFT} {y:.1}h{PLOT_WIDTH}" stroke="#ddd"/>"##)?;
            writeln!(
                svg,
                r#"<text x="{}" y="{:.1}" text-anchor="end">{label}</text>"#,
                LEFT - 8.0,
                y + 4.0
            )?;
        }
        let labels = self.x.ticks().map(|(share, label)| (share, 18.0, label));
        for (share, below, label) in labels.chain([(0.5, 36.0, self.x_title.to_owned())]) {
            let (x, y) = (LEFT + share * PLOT_WIDTH, PLOT_BOTTOM + below);
            writeln!(svg, r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{label}</text>"#)?;
        }
        Ok(())
    }

    fn line(&self, svg: &mut String, kind: Kind, points: &[Point]) -> fmt::Result {
        let (colour, legend_y) = match kind {
            Kind::Total => ("#333333", 60),
            Kind::Read => ("#0072b2", 82),
            Kind::Write => ("#d55e00", 104),
        };
        let (label, legend_x) = (kind.label(), LEFT + PLOT_WIDTH + 24.0);
        writeln!(
            svg,
            r#"<g fill="{colour}"><text x="{}" y="{}">{label}</text>"#,
            legend_x + 28.0,
            legend_y + 4
        )?;
        let (mut path, mut pen) = (format!("M{legend_x} {legend_y}h20"), 'M');
        for point in points {
            // A missing value leaves a gap.
            let Some(gbps) = point.gbps else {
                pen = 'M';
                continue;
            };
            let x = LEFT + self.x.share((self.position)(point)) * PLOT_WIDTH;
            let y = PLOT_BOTTOM - self.y.share(gbps) * PLOT_HEIGHT;
            write!(path, "{}{x:.1} {y:.1}", std::mem::replace(&mut pen, 'L'))?;
            if points.len() <= MAX_DOTS {
                writeln!(
                    svg,
                    r#"<circle cx="{x:.1}" cy="{y:.1}" r="3"><title>{label}: {gbps:.2} GB/s</title></circle>"#
                )?;
            }
        }
        writeln!(svg, r#"<path d="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/></g>"#)
    }
}
