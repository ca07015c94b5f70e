//! From a probe as it was typed to the kernel's definitions.

use perfscope_core::{Error, Result};
use perfscope_symbols::Binary;
use perfscope_tracefs::{Probe, ProbeKind};

use super::file::{self, KernelPath};
use super::machine::Machine;
use super::spec::{Code, Place, ProbeSpec};
use super::value_spec::{Root, ValueSpec};

/// A probe that has been looked up: one event, in one place or several.
#[derive(Debug)]
pub struct ResolvedProbe {
    name: String,
    places: Vec<Probe>,
    notices: Vec<String>,
    _path: Option<KernelPath>,
}

impl ResolvedProbe {
    /// Looks the probe up. Nothing is added to the kernel.
    pub fn new(spec: &ProbeSpec) -> Result<Self> {
        let Place::Function { name, line: 0, .. } = &spec.place else {
            return Err(Error::usage("only a function can be probed"));
        };
        let (kind, machine, locations, path) = match &spec.code {
            Code::User(path) => {
                let path = file::find(path)?;
                let mut binary = Binary::open(&path).map_err(Error::input)?;
                let path = KernelPath::new(&path)?;
                let offsets =
                    binary.functions_named(name).into_iter().filter_map(|f| f.file_offset);
                let locations = offsets.map(|at| format!("{}:{at:#x}", path.text)).collect();
                (ProbeKind::User, Machine::of_elf(binary.bytes()), locations, Some(path))
            }
            _ => (ProbeKind::Kernel, Machine::of_kernel(), vec![name.clone()], None),
        };
        if locations.is_empty() {
            return Err(Error::usage(format!("there is no function '{name}'")));
        }
        let values = spec.values.clone().unwrap_or_else(|| match spec.on_return {
            true => vec![ValueSpec::of(Root::Returned)],
            false => (0..6).map(|index| ValueSpec::of(Root::Argument(index))).collect(),
        });
        let mut arguments = Vec::new();
        for (position, value) in values.iter().enumerate() {
            let fetch = match &value.root {
                _ if !value.steps.is_empty() => None,
                Root::Argument(index) if !spec.on_return => machine.argument(*index),
                Root::Returned => Some("$retval".into()),
                Root::Raw(raw) => Some(raw.clone()),
                _ => None,
            };
            let name = value.field_name(position);
            let fetch = fetch.ok_or_else(|| Error::usage(format!("{name} cannot be fetched")))?;
            arguments.push(match value.as_type.as_deref() {
                Some("string") => format!("{name}=+0({fetch}):string"),
                Some(as_type) => format!("{name}={fetch}:{as_type}"),
                None => format!("{name}={fetch}"),
            });
        }
        let place = |location| {
            let probe = Probe::new(kind, "", location).on_return(spec.on_return);
            arguments.iter().fold(probe, Probe::argument)
        };
        let places = locations.into_iter().map(place).collect();
        Ok(Self { name: spec.event_name(), places, notices: Vec::new(), _path: path })
    }

    /// What the user should know about it.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    pub(super) fn free_name(&self, is_taken: impl Fn(&str) -> bool) -> String {
        let numbered = (1..).map(|number| format!("{}_{number}", self.name));
        std::iter::once(self.name.clone())
            .chain(numbered)
            .find(|n| !is_taken(n))
            .unwrap_or_default()
    }

    pub(super) fn definitions(&self, group: &str, name: &str) -> Vec<Probe> {
        let mut places = self.places.clone();
        for probe in &mut places {
            (probe.group, probe.name) = (group.into(), name.into());
        }
        places
    }
}
