//! From a probe as it was typed to the kernel's definitions.

use perfscope_core::{Error, Notice, Result};
use perfscope_symbols::Binary;
use perfscope_tracefs::{Probe, ProbeKind, TraceFs};

use super::fetch::from_breakpoint;
use super::file::KernelPath;
use super::image::Image;
use super::machine::Machine;
use super::placed::{refusal, try_out};
use super::spec::{Place, ProbeSpec, identifier};
use super::spots::Spot;
use super::value_spec::Root;
use super::{fields, usdt};

/// The kernel compares each new place of an event with all the others.
pub(super) const MAX_PLACES: usize = 4096;
/// The most that the kernel allows. Its default, as few as 10, misses the returns of a function that sleeps.
const MAX_ACTIVE: u32 = 4096;
/// Room for that many calls takes the kernel up to 32 KiB on each CPU, for each place.
const MOST_ROOMY_PLACES: usize = 16;

/// A probe that has been looked up: one event, in one place or several.
#[derive(Debug)]
pub struct ResolvedProbe {
    pub(super) group: String,
    pub(super) name: String,
    pub(super) places: Vec<Probe>,
    pub(super) notices: Vec<Notice>,
    pub(super) paths: Vec<KernelPath>,
}

impl ResolvedProbe {
    /// Looks the probe up. Nothing is added to the kernel.
    pub fn new(spec: &ProbeSpec) -> Result<Self> {
        let mut image = Image::open(&spec.code)?;
        let mut resolved = Self::named(spec.event_name());
        let mut spots = Vec::new();
        let (locations, fields): (Vec<_>, _) =
            match (&spec.place, &mut image.binary, &image.user_path) {
                (Place::Static { provider, name }, Some(binary), Some(path)) => {
                    let mut sites = usdt::sites(binary, provider.as_deref(), name)?;
                    sites.retain(|site| {
                        spec.only_site.is_none_or(|address| address == site.address)
                    });
                    if sites.is_empty() {
                        return Err(Error::usage(format!(
                            "{} has no site at that address",
                            spec.place
                        )));
                    }
                    resolved.group = format!("sdt_{}", identifier(&sites[0].provider, 40));
                    let location = |site: &perfscope_symbols::SdtProbe| {
                        let semaphore =
                            site.semaphore_offset.map(|offset| format!("({offset:#x})"));
                        format!(
                            "{}:{:#x}{}",
                            path.text,
                            site.file_offset,
                            semaphore.unwrap_or_default()
                        )
                    };
                    let fields = usdt::fields(binary, &sites, spec);
                    (sites.iter().map(location).collect(), fields)
                }
                _ => {
                    spots = resolved.spots(spec, &mut image)?;
                    let fields = image.fields(spec, &mut spots)?;
                    (
                        spots
                            .iter()
                            .map(|spot| image.location(spot))
                            .collect::<Result<Vec<_>>>()?,
                        fields,
                    )
                }
            };
        let is_narrow = image.machine == Machine::X86 && Machine::of_kernel() == Machine::X86_64;
        let arguments =
            fields::arguments(fields, is_narrow, locations.len(), &mut resolved.notices)?;
        let kind = if image.is_user() { ProbeKind::User } else { ProbeKind::Kernel };
        let is_roomy = spec.on_return && !image.is_user() && locations.len() <= MOST_ROOMY_PLACES;
        let placed = match image.is_user() && !spots.is_empty() {
            true if spec.on_return => {
                resolved.return_places(spec, &mut image, &spots, &arguments)?
            }
            true => resolved.user_places(spec, &mut image, &spots, &arguments)?,
            false => locations.into_iter().zip(arguments).collect(),
        };
        for (location, arguments) in placed {
            let portable = |argument| from_breakpoint(argument, &location, image.machine);
            let arguments: Vec<String> = arguments.into_iter().map(portable).collect();
            let probe =
                Probe::new(kind, "", location).on_return(spec.on_return && !image.is_user());
            let probe = if is_roomy { probe.max_active(MAX_ACTIVE) } else { probe };
            resolved.places.push(arguments.into_iter().fold(probe, Probe::argument));
        }
        resolved.places.dedup_by(|one, other| one.location == other.location);
        resolved.group = spec.group.clone().unwrap_or(resolved.group);
        resolved.notices.extend(image.binary.iter_mut().flat_map(Binary::take_notices));
        resolved.paths.extend(image.user_path);
        Ok(resolved)
    }

    pub(super) fn named(name: String) -> Self {
        let group = "probe".into();
        Self { group, name, places: Vec::new(), notices: Vec::new(), paths: Vec::new() }
    }

    fn spots(&mut self, spec: &ProbeSpec, image: &mut Image) -> Result<Vec<Spot>> {
        let wants_types = spec.values.as_ref().is_none_or(|values| {
            spec.on_return && values.is_empty()
                || values.iter().any(|value| match value.root {
                    Root::Raw(_) => false,
                    Root::Returned => value.as_type.is_none() || !value.steps.is_empty(),
                    _ => true,
                })
        });
        let mut spots = image.spots(&spec.place, wants_types)?;
        image.check_is_running()?;
        if let (true, Some(binary)) = (image.is_user(), &mut image.binary) {
            let file_name = binary.path().file_name().unwrap_or_default().to_string_lossy();
            let stem = file_name.split(['.', '-']).next().unwrap_or_default();
            self.group = format!("probe_{}", identifier(stem, 40));
        }
        let inlined = spots.iter().filter(|spot| spot.is_inlined()).count();
        if !spec.with_inlined {
            spots.retain(|spot| !spot.is_inlined());
            if spots.is_empty() {
                return Err(Error::usage(format!("{} is always inlined", spec.place)));
            }
        }
        if spec.on_return {
            spots.retain(|spot| !spot.is_inlined() && spot.offset == 0);
            if spots.is_empty() {
                let why =
                    if inlined > 0 { "is always inlined" } else { "is not a function's start" };
                return Err(Error::usage(format!(
                    "{} {why}, so it has no return to probe",
                    spec.place
                )));
            }
            if inlined > 0 {
                self.notices.push(Notice::new("probe_inlined", format!(
                    "{inlined} inlined copies have no return to probe; the entry probe that matches this one is {}+0",
                    spec.place
                )));
            }
        }
        let sites = || spots.iter().filter_map(|spot| spot.site.as_ref());
        if sites().any(|site| site.may_have_copies) {
            self.notices.push(Notice::new("probe_line_copies", "this compiler does not mark the copies of a line, so only the first is probed; if a loop was unrolled, some passes are missed"));
        } else if let inlined @ 1.. =
            sites().filter(|site| site.is_inlined && site.is_entry).count()
        {
            self.notices.push(Notice::new("probe_inlined", format!("{inlined} of its {} places are inlined copies, whose counts can be off where the compiler unrolled or moved them", spots.len())));
        }
        if spots.len() > MAX_PLACES {
            return Err(Error::usage(format!(
                "that is {} places, and a probe can have {MAX_PLACES}; narrow it, or leave inlined copies out with FUNCTION+0",
                spots.len()
            )));
        }
        if spots.is_empty() { Err(image.no_function(&spec.place.to_string())) } else { Ok(spots) }
    }

    /// What the user should know about it.
    pub fn notices(&self) -> &[Notice] {
        &self.notices
    }

    /// Its event's group and name, unless another has taken that name.
    pub fn event(&self) -> (&str, &str) {
        (&self.group, &self.name)
    }

    /// The kernel's definition of each of its places. They hold while this lives.
    pub fn definitions(&self, group: &str, name: &str) -> Vec<Probe> {
        let mut places = self.places.clone();
        for probe in &mut places {
            (probe.group, probe.name) = (group.into(), name.into());
        }
        places
    }

    /// Adds it until it is removed, in all its places or in none. If its name is taken, `may_rename`
    /// lets it have a number added.
    pub fn add(&self, tracefs: &TraceFs, may_rename: bool) -> Result<Vec<Probe>> {
        usdt::check_lasting(&self.places)?;
        let is_taken =
            |name: &str| tracefs.path().join("events").join(&self.group).join(name).exists();
        // The kernel would add our places to the other event.
        if is_taken(&self.name) && !may_rename {
            return Err(Error::usage(format!(
                "{}:{} exists already; delete it, or give the new one another name",
                self.group, self.name
            )));
        }
        let places = self.definitions(&self.group, &self.free_name(is_taken));
        let places = Self::add_places(tracefs, places)?;
        let Some(first) = places.first() else { return Ok(places) };
        let tracepoint = tracefs.format(&first.group, &first.name)?.id().into();
        let refused =
            try_out(tracepoint, &places).and_then(|trial| trial.refused().first().copied());
        let Some(refused) = refused else { return Ok(places) };
        tracefs.remove_probe(first)?;
        Err(refusal(&places[refused]))
    }

    fn add_places(tracefs: &TraceFs, places: Vec<Probe>) -> Result<Vec<Probe>> {
        if let [first, _, ..] = &places[..] {
            if tracefs.add_probes(&places).is_ok() {
                return Ok(places);
            }
            // One at a time they show which was refused, and why. If the first was, there is nothing to remove.
            let _ = tracefs.remove_probe(first);
        }
        for (index, probe) in places.iter().enumerate() {
            if let Err(refusal) = tracefs.add_probe(probe) {
                if index > 0 {
                    tracefs.remove_probe(probe)?;
                }
                return Err(explain(probe, refusal));
            }
        }
        Ok(places)
    }

    pub(super) fn free_name(&self, is_taken: impl Fn(&str) -> bool) -> String {
        let numbered = (1..).map(|number| format!("{}_{number}", self.name));
        std::iter::once(self.name.clone())
            .chain(numbered)
            .find(|n| !is_taken(n))
            .unwrap_or_default()
    }
}

/// The kernel's refusal, with the likely cause where that is the kernel's age or the place.
pub(super) fn explain(probe: &Probe, refusal: perfscope_tracefs::Error) -> Error {
    let (error, has) =
        (Error::from(refusal), |text| probe.arguments.iter().any(|a| a.contains(text)));
    let said = error.to_string();
    let hint = if probe.on_return && has("=$arg") {
        "Arguments at a return need Linux 6.9; fetch them with a probe at the entry"
    } else if said.contains("File exists") || said.contains("Invalid argument") && has("=\\") {
        "Constants, and one event in several places, need Linux 5.4"
    } else if probe.kind == ProbeKind::Kernel && said.contains("Invalid argument") {
        "The kernel lets no probe into the code that probes themselves use, or that is marked notrace"
    } else {
        return error;
    };
    Error::new(error.kind(), format!("{said}\n{hint}"))
}
