//! Writes the tables of vendors' event names, from those in Linux's `tools/perf/pmu-events`.
//!
//! Only names and encodings are taken. `crates/perf-core/src/counters/vendor` describes the format.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::places;

const TABLES: &str = "crates/perf-core/src/counters/vendor/tables.zst";

/// Each field of an event, the term that it becomes, and whether that is written in hex.
const FIELDS: [(&str, &str, bool); 12] = [
    ("UMask", "umask", true),
    ("CounterMask", "cmask", false),
    ("Invert", "inv", false),
    ("EdgeDetect", "edge", false),
    ("AnyThread", "any", false),
    ("PortMask", "ch_mask", true),
    ("FCMask", "fc_mask", true),
    ("RdWrMask", "rdwrmask", true),
    ("EnAllCores", "enallcores", false),
    ("EnAllSlices", "enallslices", false),
    ("SliceId", "sliceid", true),
    ("ThreadMask", "threadmask", true),
];
/// Intel lists these under their fixed counters. perf gives them the numbers that any counter takes.
const FIXED: [(&str, &str); 6] = [
    ("inst_retired.any", "event=0xc0"),
    ("inst_retired.any_p", "event=0xc0"),
    ("cpu_clk_unhalted.ref", "event=0x0,umask=0x3"),
    ("cpu_clk_unhalted.thread", "event=0x3c"),
    ("cpu_clk_unhalted.core", "event=0x3c"),
    ("cpu_clk_unhalted.thread_any", "event=0x3c,any=1"),
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A tree of Linux's source. Only its Makefile and tools/perf/pmu-events are read
    linux: PathBuf,
    /// Write here, and not into the workspace. `zstd -dc` shows the text
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let makefile = read(&options.linux.join("Makefile"))?;
    let part = |name: &str| makefile.lines().find_map(|line| line.strip_prefix(name));
    let version =
        part("VERSION = ").zip(part("PATCHLEVEL = ")).context("the Makefile has no version")?;
    let mut text = format!("Names and encodings as in Linux {}.{}\n", version.0, version.1);
    for architecture in ["x86", "arm64"] {
        let folder = options.linux.join("tools/perf/pmu-events/arch").join(architecture);
        let standard =
            events_in(&folder)?.into_iter().filter_map(|event| Some((name(&event)?, event)));
        let standard: BTreeMap<_, _> = standard.collect();
        for (model, patterns) in models(&folder)? {
            let short = model.rsplit('/').next().unwrap_or_default();
            writeln!(text, "={short} {}", patterns.join(" "))?;
            text +=
                &table(&folder.join(&model), &standard).with_context(|| format!("in {model}"))?;
        }
    }
    let packed = zstd::bulk::compress(text.as_bytes(), 19)?;
    let output = options.output.clone().unwrap_or_else(|| places::workspace().join(TABLES));
    fs::write(&output, &packed).with_context(|| format!("cannot write {}", output.display()))?;
    println!("{}: {} lines in {} bytes", output.display(), text.lines().count(), packed.len());
    Ok(())
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Each model's folder and the processors that it is for, in the order in which they are tried.
fn models(folder: &Path) -> Result<Vec<(String, Vec<String>)>> {
    let mut models = Vec::<(String, Vec<String>)>::new();
    for line in read(&folder.join("mapfile.csv"))?.lines().filter(|line| !line.starts_with('#')) {
        let [pattern, _, model, "core"] = line.split(',').collect::<Vec<_>>()[..] else { continue };
        if pattern.starts_with("0x") && !model.starts_with("arm/neoverse") {
            continue;
        }
        match models.iter_mut().find(|(known, _)| known == model) {
            Some((_, patterns)) => patterns.push(pattern.into()),
            None => models.push((model.into(), vec![pattern.into()])),
        }
    }
    Ok(models)
}

fn events_in(folder: &Path) -> Result<Vec<Value>> {
    let mut events = Vec::new();
    for entry in
        fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?
    {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "json")
            && let Value::Array(found) = serde_json::from_str(&read(&path)?)?
        {
            events.extend(found);
        }
    }
    Ok(events)
}

fn name(event: &Value) -> Option<String> {
    event["EventName"].as_str().map(str::to_ascii_lowercase)
}

fn table(folder: &Path, standard: &BTreeMap<String, Value>) -> Result<String> {
    let mut pmus = BTreeMap::<String, BTreeMap<String, String>>::new();
    for own in events_in(folder)? {
        let shared =
            own["ArchStdEvent"].as_str().and_then(|name| standard.get(&name.to_ascii_lowercase()));
        let event = shared.unwrap_or(&own);
        let Some(name) = name(&own).or_else(|| name(event)) else { continue };
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        ensure!(is_plain, "the name {name} cannot be typed");
        let mut line = terms(&name, event).with_context(|| format!("in {name}"))?;
        // The other units are those of a metric, which would divide the count by something.
        if let Some(scale) = event["ScaleUnit"].as_str().and_then(|unit| unit.strip_suffix("Bytes"))
        {
            write!(line, " {scale} Bytes")?;
        }
        let earlier = pmus.entry(pmu(event)).or_default().insert(name.clone(), line.clone());
        ensure!(earlier.is_none_or(|earlier| earlier == line), "{name} has two encodings");
    }
    let mut text = String::new();
    for (pmu, events) in pmus {
        writeln!(text, "@{pmu}")?;
        events.iter().try_for_each(|(name, line)| writeln!(text, "{name} {line}"))?;
    }
    Ok(text)
}

/// The kernel's name for the PMU, without the number of a box.
fn pmu(event: &Value) -> String {
    match event["Unit"].as_str() {
        None => "cpu".into(),
        Some("L3PMC") => "amd_l3".into(),
        Some("DFPMC") => "amd_df".into(),
        Some("UMCPMC") => "amd_umc".into(),
        Some(core) if core.starts_with("cpu_") => core.into(),
        Some(unit) => format!("uncore_{}", unit.to_ascii_lowercase()),
    }
}

/// A field's number, or the first of its list. One that is missing is 0.
fn number(event: &Value, field: &str) -> Result<u64> {
    let text = event[field].as_str().and_then(|list| list.split(',').next()).unwrap_or("0").trim();
    let parsed = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    parsed.with_context(|| format!("{field} is {text}"))
}

fn terms(name: &str, event: &Value) -> Result<String> {
    if let Some((_, terms)) = FIXED.iter().find(|(fixed, _)| *fixed == name) {
        return Ok((*terms).into());
    }
    let mut terms = match event.get("ConfigCode") {
        Some(_) => format!("config={:#x}", number(event, "ConfigCode")?),
        None => format!("event={:#x}", number(event, "EventCode")? | number(event, "ExtSel")? << 8),
    };
    for (field, term, in_hex) in FIELDS {
        match number(event, field)? {
            0 => {}
            value if in_hex => write!(terms, ",{term}={value:#x}")?,
            value => write!(terms, ",{term}={value}")?,
        }
    }
    if let Some(filter) = event["Filter"].as_str() {
        write!(terms, ",{}", filter.replace(' ', ""))?;
    }
    let term = match number(event, "MSRIndex")? {
        0 => return Ok(terms),
        0x1a6 | 0x1a7 => "offcore_rsp",
        0x3e0..=0x3e3 => "offmodule_rsp",
        0x3f6 => "ldlat",
        0x3f7 => "frontend",
        other => bail!("no term is known for the register {other:#x}"),
    };
    Ok(format!("{terms},{term}={:#x}", number(event, "MSRValue")?))
}
