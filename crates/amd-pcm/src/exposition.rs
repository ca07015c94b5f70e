//! Prometheus's text format, with the names of AMDuProf_exporter wherever those are unambiguous.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use perfscope_base::metrics::{NO_LABELS, Page};

use crate::Metric;
use crate::metric::words;

const PREFIX: &str = "amd_uprof_";
const BANDWIDTH: &str = "mem_bandwidth_gbps";

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Health {
    pub(crate) running: bool,
    pub(crate) restarts: u64,
    pub(crate) parse_errors: u64,
}

/// Name, unit and section: a metric without its scope.
type Family<'a> = (&'a str, &'a str, &'a str);

pub(crate) fn is_about_memory(metric: &Metric) -> bool {
    let name = metric.name.to_ascii_lowercase();
    ["mem", "bw", "bandwidth", "dram", "df", "umc"].iter().any(|word| name.contains(word))
}

pub(crate) fn render(
    values: &[(Arc<Metric>, Option<f64>)],
    health: Health,
    age: Option<Duration>,
    staleness: Duration,
) -> String {
    let mut page = Page::default();
    let health = [
        (
            "up",
            "1 while the newest sample is fresh.",
            f64::from(age.is_some_and(|age| age <= staleness)),
        ),
        ("process_running", "1 while the source of samples runs.", f64::from(health.running)),
        (
            "snapshot_age_seconds",
            "Age of the newest sample, or -1 before the first.",
            age.map_or(-1.0, |age| age.as_secs_f64()),
        ),
        ("process_restarts_total", "Times the source was started again.", health.restarts as f64),
        (
            "parse_errors_total",
            "Lines or readings that could not be used.",
            health.parse_errors as f64,
        ),
    ];
    for (name, help, value) in health {
        let begin = if name.ends_with("_total") { Page::counter } else { Page::gauge };
        begin(&mut page, &format!("{PREFIX}{name}"), help).value(NO_LABELS, value);
    }

    let mut bandwidths = BTreeMap::new();
    let mut families = BTreeMap::<Family<'_>, Vec<_>>::new();
    for (metric, value) in values {
        let series = families.entry((&metric.name, &metric.unit, &metric.section)).or_default();
        let Some(value) = value else { continue };
        // Scopes are letters and digits only, unless a caller made its own.
        let scope: String = words(&metric.scope.to_string()).collect();
        if let Some((kind, factor)) = metric.bandwidth() {
            // Sections are in order, so the data fabric's count wins over the memory controllers' estimate.
            bandwidths.entry((scope.clone(), kind.label())).or_insert(value * factor);
        }
        series.push((scope, *value));
    }
    let mut family = page.gauge(&format!("{PREFIX}{BANDWIDTH}"), "Memory bandwidth in GB/s.");
    for ((scope, kind), value) in bandwidths {
        family.value([("scope", &*scope), ("kind", kind)], value);
    }

    let reserved = health.iter().map(|(name, ..)| *name).chain([BANDWIDTH]);
    for (name, ((heading, unit, _), series)) in
        names(families.keys().copied(), reserved).iter().zip(&families)
    {
        let unit = if unit.is_empty() { String::new() } else { format!(" ({unit})") };
        let help = format!("AMDuProfPcm's {heading}{unit}.").replace(char::is_control, " ");
        let mut family = page.gauge(&format!("{PREFIX}{name}"), &help);
        series.iter().for_each(|(scope, value)| family.value([("scope", scope)], *value));
    }
    page.finish()
}

/// A distinct name for each family, in order. Those that collide grow more specific until they do not.
fn names<'a>(
    families: impl Iterator<Item = Family<'a>>,
    reserved: impl Iterator<Item = &'a str>,
) -> Vec<String> {
    let choices: Vec<_> = families.map(choices).collect();
    let mut names: Vec<_> = choices.iter().map(|choices| choices[0].clone()).collect();
    for level in 1..3 {
        let mut uses = BTreeMap::<String, usize>::new();
        names.iter().for_each(|name| *uses.entry(name.clone()).or_default() += 1);
        for (name, choices) in names.iter_mut().zip(&choices).filter(|(name, _)| uses[&**name] > 1)
        {
            name.clone_from(&choices[level]);
        }
    }
    let mut taken: BTreeSet<_> = reserved.map(String::from).collect();
    for (position, name) in names.iter_mut().enumerate() {
        while !taken.insert(name.clone()) {
            let _ = write!(name, "_{}", position + 1);
        }
    }
    names
}

/// The short name; with the closing parenthesis kept; and with the section too.
fn choices((name, unit, section): Family<'_>) -> [String; 3] {
    let suffix = match &*unit.to_ascii_lowercase() {
        "gb/s" | "gbps" => "gbps",
        "gib/s" => "gibps",
        "mb/s" => "mbps",
        "mib/s" => "mibps",
        "ghz" => "ghz",
        "mhz" => "mhz",
        "%" | "pct" => "pct",
        _ => "",
    };
    let qualified =
        name.strip_suffix(')').and_then(|open| open.rsplit_once('(')).filter(|_| unit.is_empty());
    let stem = qualified.map_or(name, |(stem, _)| stem);
    let full_unit = if suffix.is_empty() { unit } else { suffix };
    let subject = section.rsplit_once(' ').map_or(section, |(subject, _)| subject);
    [[stem, suffix, ""], [name, full_unit, ""], [subject, name, full_unit]].map(|parts| {
        let name = parts.into_iter().flat_map(words).collect::<Vec<_>>().join("_");
        if name.is_empty() { "unnamed".to_owned() } else { name }
    })
}
