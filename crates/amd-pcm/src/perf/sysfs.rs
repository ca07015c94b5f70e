//! What the kernel says about the processor and its PMUs.

use std::fs;
use std::path::{Path, PathBuf};

use super::Error;

const DEVICES: &str = "sys/bus/event_source/devices";

/// The generations whose server parts have known events. Desktop parts have another fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Generation {
    Zen2Or3,
    Zen4,
    Zen5,
}

pub(super) fn generation(root: &Path) -> Result<Generation, Error> {
    let cpuinfo = read(&root.join("proc/cpuinfo"))?;
    let field = |name: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
    };
    let number = |name| field(name).parse::<u32>().unwrap_or_default();
    match (field("vendor_id"), number("cpu family"), number("model")) {
        ("AuthenticAMD", 0x17, 0x30..=0x3f) | ("AuthenticAMD", 0x19, 0x00..=0x0f) => {
            Ok(Generation::Zen2Or3)
        }
        ("AuthenticAMD", 0x19, 0x10..=0x1f | 0xa0..=0xaf) => Ok(Generation::Zen4),
        ("AuthenticAMD", 0x1a, 0x00..=0x1f) => Ok(Generation::Zen5),
        (vendor, family, model) => {
            Err(Error::UnknownModel { vendor: vendor.to_owned(), family, model })
        }
    }
}

pub(super) struct Pmu {
    folder: PathBuf,
    pub(super) name: String,
    pub(super) kind: u32,
    /// The CPUs to open it on, each with its package.
    pub(super) cpus: Vec<(u32, u32)>,
}

impl Pmu {
    /// The PMU called `name`, or all that are called `name` and a number.
    pub(super) fn find(root: &Path, name: &str) -> Result<Vec<Self>, Error> {
        let is_wanted = |found: &String| {
            let rest = found.strip_prefix(name);
            rest.is_some_and(|rest| {
                rest.is_empty() || rest.strip_prefix('_').is_some_and(|n| n.parse::<u32>().is_ok())
            })
        };
        let entries = fs::read_dir(root.join(DEVICES)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(is_wanted)
            .collect();
        names.sort();
        names.into_iter().map(|name| Self::read(root, name)).collect()
    }

    fn read(root: &Path, name: String) -> Result<Self, Error> {
        let folder = root.join(DEVICES).join(&name);
        let with_package = |cpu| {
            let path =
                root.join(format!("sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id"));
            Ok((cpu, parse(&path, |text| text.parse().ok())?))
        };
        let cpus = parse(&folder.join("cpumask"), list)?
            .into_iter()
            .map(with_package)
            .collect::<Result<_, Error>>()?;
        Ok(Self {
            kind: parse(&folder.join("type"), |text| text.parse().ok())?,
            cpus,
            name,
            folder,
        })
    }

    /// The three config words. Each term's bits go where `format/` says, which differs between generations.
    pub(super) fn encode(&self, terms: &[(&str, u64)]) -> Result<[u64; 3], Error> {
        let mut config = [0; 3];
        for &(term, value) in terms {
            let (word, bits) = parse(&self.folder.join("format").join(term), |text| {
                let (word, bits) = text.split_once(':')?;
                let word =
                    ["config", "config1", "config2"].iter().position(|name| *name == word)?;
                Some((word, list(bits).filter(|bits| bits.iter().all(|&bit| bit < 64))?))
            })?;
            let mut rest = value;
            for bit in bits {
                config[word] |= (rest & 1) << bit;
                rest >>= 1;
            }
            if rest != 0 {
                return Err(Error::FieldTooNarrow {
                    pmu: self.name.clone(),
                    term: term.to_owned(),
                    value,
                });
            }
        }
        Ok(config)
    }
}

/// Expands `0-7,32`.
fn list(text: &str) -> Option<Vec<u32>> {
    let mut numbers = Vec::new();
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        numbers.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).map(u32::from));
    }
    Some(numbers)
}

fn read(path: &Path) -> Result<String, Error> {
    fs::read_to_string(path).map_err(|source| Error::Read { path: path.to_owned(), source })
}

fn parse<T>(path: &Path, parser: impl FnOnce(&str) -> Option<T>) -> Result<T, Error> {
    let text = read(path)?;
    let unexpected =
        || std::io::Error::other(format!("{:?} is not what the kernel writes there", text.trim()));
    parser(text.trim()).ok_or_else(|| Error::Read { path: path.to_owned(), source: unexpected() })
}
