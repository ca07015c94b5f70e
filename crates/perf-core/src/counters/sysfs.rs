//! The PMUs that the kernel describes under `/sys/bus/event_source/devices`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use perfscope_tracefs::glob_match;

use super::counter::Part;
use super::vendor::{Identity, Vendor};
use crate::error::nearest;
use crate::{Attr, CpuSet};

/// The suffixes of files that describe a named event, and are not one.
const DESCRIPTIONS: [&str; 4] = [".scale", ".unit", ".per-pkg", ".snapshot"];

/// A machine's performance monitoring units, which give event names their meaning.
#[derive(Clone, Debug)]
pub struct Pmus {
    pub(super) all: Vec<Pmu>,
    pub(super) identity: Identity,
    pub(super) vendor: OnceLock<Vendor>,
    pub(super) folder: PathBuf,
}

#[derive(Clone, Debug)]
pub(super) struct Pmu {
    pub(super) name: String,
    pub(super) number: u32,
    described: Described,
    /// A core PMU that serves only some CPUs lists them in `cpus`.
    core_cpus: Option<CpuSet>,
    /// An uncore PMU names in `cpumask` one CPU for each package, to be read through.
    uncore_cpus: Option<CpuSet>,
}

/// What tells a PMU's terms and events.
#[derive(Clone, Debug)]
enum Described {
    Sysfs(PathBuf),
    /// The machine lacks the PMU. These are its terms and their layouts.
    Absent(&'static [(&'static str, &'static str)]),
}

/// An event that a PMU names.
pub(super) struct Alias {
    pub(super) terms: String,
    pub(super) scale: f64,
    pub(super) unit: String,
}

impl Pmus {
    /// Those of the running kernel, with the vendor's names for its processor, or for the one in `$PERF_CPUID`.
    pub fn this_machine() -> Self {
        let given = std::env::var("PERF_CPUID").ok().filter(|id| !id.is_empty());
        let identity = given.map_or(Identity::ThisMachine, Identity::Given);
        Self { identity, ..Self::at("/sys/bus/event_source/devices") }
    }

    /// Those in a folder that is laid out as `/sys/bus/event_source/devices`. For a vendor's names, see
    /// [`with_cpuid`](Self::with_cpuid).
    pub fn at(folder: impl AsRef<Path>) -> Self {
        let describe = |name: String| {
            let folder = folder.as_ref().join(&name);
            let cpus = |file| read(&folder.join(file))?.parse().ok();
            let (core_cpus, uncore_cpus) = (cpus("cpus"), cpus("cpumask"));
            let number = read(&folder.join("type"))?.parse().ok()?;
            Some(Pmu { name, number, described: Described::Sysfs(folder), core_cpus, uncore_cpus })
        };
        Self {
            all: entries(folder.as_ref()).into_iter().filter_map(describe).collect(),
            identity: Identity::Unknown,
            vendor: OnceLock::new(),
            folder: folder.as_ref().into(),
        }
    }

    /// Whether some core runs several threads at once.
    pub(super) fn cores_have_threads(&self) -> bool {
        let cpus = self.folder.join("../../../devices/system/cpu");
        let siblings = || read(&cpus.join("cpu0/topology/thread_siblings_list"));
        match read(&cpus.join("smt/active")) {
            Some(active) => active == "1",
            None => siblings().is_some_and(|list| list.contains([',', '-'])),
        }
    }

    /// The PMU of each kind of core, if there are several kinds.
    pub(super) fn hybrid_cores(&self) -> Vec<&Pmu> {
        let cores: Vec<_> = self.all.iter().filter(|pmu| pmu.core_cpus.is_some()).collect();
        if cores.len() > 1 { cores } else { Vec::new() }
    }

    pub(crate) fn first_cpu_of_each_kind(&self) -> impl Iterator<Item = u32> {
        self.hybrid_cores().into_iter().filter_map(|core| core.core_cpus.as_ref()?.iter().next())
    }

    /// The PMUs that `name` means. `imc` and `uncore_imc` both mean every `uncore_imc_N`.
    pub(super) fn named(&self, name: &str) -> Result<Vec<&Pmu>, String> {
        if let Some(exact) = self.all.iter().find(|pmu| pmu.name == name) {
            return Ok(vec![exact]);
        }
        let is_box = |pmu: &&Pmu| {
            let family = pmu.family();
            family == name
                || family.strip_prefix("uncore_") == Some(name)
                || glob_match(name.as_bytes(), pmu.name.as_bytes())
        };
        let found = match name {
            "cpu" => self.all.iter().filter(|pmu| pmu.core_cpus.is_some()).collect(),
            _ => self.all.iter().filter(is_box).collect::<Vec<_>>(),
        };
        if !found.is_empty() {
            return Ok(found);
        }
        let names: Vec<_> = self.all.iter().map(|pmu| pmu.name.as_str()).collect();
        Err(match nearest(name, names.iter().copied()) {
            Some(near) => format!("this machine has no PMU '{name}'; did you mean '{near}'?"),
            None => format!("this machine has no PMU '{name}'; it has {}", names.join(", ")),
        })
    }
}

impl Pmu {
    pub(super) fn absent(
        name: &str,
        number: u32,
        layouts: &'static [(&'static str, &'static str)],
    ) -> Self {
        let described = Described::Absent(layouts);
        Self { name: name.into(), number, described, core_cpus: None, uncore_cpus: None }
    }

    fn subfolder(&self, name: &str) -> Option<PathBuf> {
        if let Described::Sysfs(folder) = &self.described { Some(folder.join(name)) } else { None }
    }

    pub(super) fn is_core(&self) -> bool {
        self.name == "cpu" || self.core_cpus.is_some()
    }

    /// The name without the number of its box. PMUs of one family give an event's number one meaning.
    pub(super) fn family(&self) -> &str {
        if self.is_core() {
            return &self.name;
        }
        let family = self.name.trim_end_matches(|c: char| c.is_ascii_digit());
        family.strip_suffix('_').unwrap_or(family)
    }

    /// Whether it is one kind of core of an Intel hybrid CPU.
    pub(super) fn is_intel_core(&self) -> bool {
        self.is_core() && self.name.starts_with("cpu_")
    }

    /// Whether the architecture fixes what this number counts, on every kind of core.
    pub(super) fn is_architectural(&self, config: u64) -> bool {
        match self.is_intel_core() {
            true => matches!(config, 0x3c | 0xc0 | 0xc4 | 0xc5 | 0x13c | 0x412e | 0x4f2e),
            false => {
                let is_arm = self.is_core() && self.name.starts_with("armv");
                is_arm && matches!(config, 0..=0x3f | 0x4000..=0x403f)
            }
        }
    }

    /// `attr` on the CPUs that this PMU serves. A lone core PMU serves them all.
    pub(super) fn part(&self, attr: Attr, is_hybrid: bool) -> Part {
        let cpus = self.uncore_cpus.clone().or(self.core_cpus.clone().filter(|_| is_hybrid));
        Part { attr, cpus, uncore: self.uncore_cpus.is_some() }
    }

    pub(super) fn alias_names(&self) -> Vec<String> {
        let mut names = self.subfolder("events").as_deref().map(entries).unwrap_or_default();
        names.retain(|name| !DESCRIPTIONS.iter().any(|suffix| name.ends_with(suffix)));
        names
    }

    pub(super) fn alias(&self, name: &str) -> Option<Alias> {
        let name = self.alias_names().into_iter().find(|known| known.eq_ignore_ascii_case(name))?;
        let file = |suffix: &str| read(&self.subfolder("events")?.join(format!("{name}{suffix}")));
        Some(Alias {
            terms: file("")?,
            scale: file(".scale").and_then(|scale| scale.parse().ok()).unwrap_or(1.0),
            unit: file(".unit").unwrap_or_default(),
        })
    }

    pub(super) fn term_names(&self) -> Vec<String> {
        self.subfolder("format").as_deref().map(entries).unwrap_or_default()
    }

    /// Where a term's bits go, as `config:0-7,32-35`.
    pub(super) fn term_layout(&self, term: &str) -> Option<String> {
        match &self.described {
            Described::Sysfs(folder) => read(&folder.join("format").join(term)),
            Described::Absent(layouts) => {
                layouts.iter().find(|known| known.0 == term).map(|known| known.1.into())
            }
        }
    }

    /// Spreads `value` over the term's bits, lowest first.
    pub(super) fn set_term(&self, attr: &mut Attr, term: &str, value: u64) -> Result<(), String> {
        let Some(layout) = self.term_layout(term) else {
            let known = [self.term_names(), self.alias_names()].concat();
            let hint = match nearest(term, known.iter().map(String::as_str)) {
                Some(near) => format!("did you mean '{near}'?"),
                None => format!("`perfscope list -v {}/` shows them", self.name),
            };
            return Err(format!("{} has no term or event '{term}'; {hint}", self.name));
        };
        let odd = || format!("sysfs gives {}'s '{term}' the unknown layout '{layout}'", self.name);
        let (word, ranges) = layout.split_once(':').ok_or_else(odd)?;
        let word = config_word(attr, word).ok_or_else(odd)?;
        let (mut rest, mut width) = (value, 0);
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let bit = |text: &str| text.parse::<u32>().ok().filter(|&bit| bit < 64).ok_or_else(odd);
            for bit in bit(first)?..=bit(last)? {
                *word = *word & !(1 << bit) | (rest & 1) << bit;
                (rest, width) = (rest >> 1, width + 1);
            }
        }
        match rest {
            0 => Ok(()),
            _ => Err(format!("{term}={value:#x} does not fit the term's {width} bits")),
        }
    }
}

pub(super) fn config_word<'a>(attr: &'a mut Attr, name: &str) -> Option<&'a mut u64> {
    match name {
        "config" => Some(&mut attr.config),
        "config1" => Some(&mut attr.config1),
        "config2" => Some(&mut attr.config2),
        "config3" => Some(&mut attr.config3),
        _ => None,
    }
}

fn read(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

fn entries(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.flat_map(|entry| entry.file_name().into_string()).collect();
    names.sort();
    names
}
