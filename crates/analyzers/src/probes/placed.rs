//! A probe that is in the kernel, in all the files that it has been found to belong in.

use perfscope_core::{Error, ErrorKind, Notice, Result, UprobeTrial, calls};
use perfscope_tracefs::{Probe, TemporaryProbes, TraceFs};
use rustc_hash::FxHashSet;

use super::altered::{self, Breakpoints};
use super::file::CodeFile;
use super::heap::NARROW_WORD;
use super::resolve::{MAX_PLACES, explain};
use super::subject::Subject;
use super::target_code::TargetCode;
use super::{Code, ResolvedProbe};

/// One probe of a run.
#[derive(Debug)]
pub(super) struct Placed {
    /// How the user knows it.
    pub(super) title: String,
    /// `None` in the kernel.
    pub(super) subject: Option<Subject>,
    /// The run's requests name the first part's events. The kernel cannot add a place to an open event, so
    /// files that turn up later make further parts.
    pub(super) parts: Vec<Part>,
    /// Whether the target is known to have mapped one of its files.
    pub(super) is_mapped: bool,
    /// The files that it has no business in.
    pub(super) unrelated: Vec<CodeFile>,
    /// Those that it could not be put in, and why.
    pub(super) failed: Vec<(CodeFile, String)>,
}

/// Events with places in the same files.
#[derive(Debug)]
pub(super) struct Part {
    pub(super) events: Vec<Defined>,
    pub(super) files: Vec<CodeFile>,
    /// From when on it sees everything.
    pub(super) since_ns: u64,
}

#[derive(Debug)]
pub(super) struct Defined {
    pub(super) name: String,
    pub(super) tracepoint: u64,
    /// Whether it fires at jumps too.
    pub(super) is_followed: bool,
    /// The values of its first place, whose names and types all places share.
    arguments: Vec<String>,
    pub(super) trial: Option<UprobeTrial>,
    pub(super) breakpoints: Vec<Breakpoints>,
}

/// A probe in one file: the places of each of its events.
pub(super) struct Found {
    pub(super) file: CodeFile,
    pub(super) events: Vec<ResolvedProbe>,
}

/// A run's own group in tracefs.
#[derive(Debug)]
pub(super) struct Group {
    pub(super) probes: TemporaryProbes,
    /// No name is used twice.
    pub(super) names: Vec<String>,
}

impl Placed {
    pub(super) fn in_kernel(title: &str, probe: &ResolvedProbe, group: &mut Group) -> Result<Self> {
        let events = vec![group.define(probe, &probe.places)?];
        let parts = vec![Part { events, files: Vec::new(), since_ns: 0 }];
        Ok(Self {
            title: title.into(),
            subject: None,
            parts,
            is_mapped: true,
            unrelated: Vec::new(),
            failed: Vec::new(),
        })
    }

    /// Puts a probe in the files that the target uses, and as far as it can in those that it may come to use.
    pub(super) fn in_programs(
        title: &str,
        subject: Subject,
        code: &TargetCode,
        group: &mut Option<Group>,
        notices: &mut Vec<Notice>,
    ) -> Result<Self> {
        let mut choice = subject.choose(code)?;
        notices.append(&mut choice.notices);
        let (mut found, mut unrelated, mut failure) = (Vec::<Found>::new(), Vec::new(), None);
        let mut failed = Vec::new();
        let (mut needed, mut places) = (0, 0);
        for (position, file) in choice.files.into_iter().enumerate() {
            let is_used = position < choice.used;
            let resolved = subject.resolve(&file).and_then(|events| {
                let Some(mut events) = events else { return Ok(None) };
                let first = found.first().map(|first| first.events.iter().map(arguments));
                conform(&mut events, first.into_iter().flatten(), &file)?;
                altered::check(&file, events.iter().flat_map(|event| &event.places), code)?;
                let more = events.iter().map(|event| event.places.len()).max().unwrap_or(0);
                if places > 0 && places + more > MAX_PLACES {
                    return Err(Error::usage(format!(
                        "with {} it has more than {MAX_PLACES} places; narrow it, or the target",
                        file.name.display()
                    )));
                }
                places += more;
                Ok(Some(events))
            });
            match resolved {
                Ok(None) => unrelated.push(file),
                Ok(Some(events)) => {
                    needed += usize::from(is_used);
                    found.push(Found { file, events });
                }
                Err(error) if is_used && code.is_named && subject.is_needed(&file, code) => {
                    return Err(error);
                }
                // It is told of if the target maps it.
                Err(error) => {
                    failed.extend(is_used.then(|| (file, error.to_string())));
                    failure.get_or_insert(error);
                }
            }
        }
        if found.is_empty() {
            let none = "the target has no malloc: it is a static program with an allocator of another kind, as Go's are";
            return Err(failure.unwrap_or_else(|| Error::new(ErrorKind::Unsupported, none)));
        }
        let told = found.iter().take(needed.max(1)).flat_map(|found| &found.events);
        for notice in told.flat_map(ResolvedProbe::notices) {
            notices.extend((!notices.contains(notice)).then(|| notice.clone()));
        }
        let part =
            Group::made(group)?.define_part(found, if code.is_named { needed } else { 0 })?;
        let is_mapped = part.files.iter().any(|file| code.used.iter().any(|used| used.is(file)));
        Ok(Self {
            title: title.into(),
            subject: Some(subject),
            parts: vec![part],
            is_mapped,
            unrelated,
            failed,
        })
    }

    pub(super) fn breakpoints(&self) -> impl Iterator<Item = &Breakpoints> {
        self.parts.iter().flat_map(|part| &part.events).flat_map(|event| &event.breakpoints)
    }

    /// The probe in one more file, with the fields that its events have.
    pub(super) fn find_in(&self, file: &CodeFile) -> Result<Option<Found>> {
        let resolved = self.subject.as_ref().map(|subject| subject.resolve(file)).transpose()?;
        let Some(mut events) = resolved.flatten() else { return Ok(None) };
        conform(&mut events, self.parts[0].events.iter().map(|event| &event.arguments[..]), file)?;
        Ok(Some(Found { file: file.clone(), events }))
    }
}

fn arguments(event: &ResolvedProbe) -> &[String] {
    event.places.first().map_or(&[], |place| &place.arguments)
}

/// Gives each event the fields of its model. Where only one file has debug information, the other has more
/// arguments, and whole registers.
fn conform<'a>(
    events: &mut [ResolvedProbe],
    models: impl Iterator<Item = &'a [String]>,
    file: &CodeFile,
) -> Result<()> {
    fn parts(argument: &str) -> Option<(&str, &str, &str)> {
        let (name, rest) = argument.split_once('=')?;
        rest.rsplit_once(':').map(|(fetch, as_type)| (name, fetch, as_type))
    }
    let is_integer =
        |as_type: &str| as_type.get(1..).is_some_and(|bits| bits.parse::<u8>().is_ok());
    let differs = |name: &str| {
        Error::usage(format!(
            "{name} is not in {} as it is in the probe's other files; name one file by its path, or list the values",
            file.name.display()
        ))
    };
    for (event, model) in events.iter_mut().zip(models) {
        let model: Vec<_> = model.iter().filter_map(|argument| parts(argument)).collect();
        for place in &mut event.places {
            let own: Vec<_> =
                place.arguments.iter().filter_map(|argument| parts(argument)).collect();
            // The fields by which calls are followed cannot be dropped.
            if own.iter().any(|own| own.0.starts_with("__") && model.iter().all(|it| it.0 != own.0))
            {
                return Err(differs("the way that the function ends"));
            }
            let like = |&(name, _, as_type): &(&str, &str, &str)| {
                let &(_, fetch, own_type) =
                    own.iter().find(|own| own.0 == name).ok_or_else(|| differs(name))?;
                let is_register =
                    fetch.starts_with('%') && is_integer(own_type) && is_integer(as_type);
                match () {
                    () if [own_type, as_type].contains(&NARROW_WORD) => {
                        Ok(format!("{name}={fetch}:{own_type}"))
                    }
                    () if own_type == as_type || is_register => {
                        Ok(format!("{name}={fetch}:{as_type}"))
                    }
                    () => Err(differs(name)),
                }
            };
            place.arguments = model.iter().map(like).collect::<Result<_>>()?;
        }
    }
    Ok(())
}

impl Group {
    /// It is made only once a probe has been looked up, so that a typo is told as such even without privilege.
    pub(super) fn made(group: &mut Option<Self>) -> Result<&mut Self> {
        Ok(match group {
            Some(group) => group,
            empty => {
                let probes = TemporaryProbes::new(&TraceFs::find_or_mount()?)?;
                empty.insert(Self { probes, names: Vec::new() })
            }
        })
    }

    /// Defines the events of some files. If the kernel refuses a place, the first `needed` files fail it, and
    /// any other is left out.
    pub(super) fn define_part(&mut self, mut found: Vec<Found>, needed: usize) -> Result<Part> {
        let mut events = Vec::new();
        while let Some(probe) = found[0].events.get(events.len()) {
            let of_event = found.iter().enumerate().flat_map(|(owner, found)| {
                found.events[events.len()].places.iter().map(move |place| (owner, place.clone()))
            });
            // Tail calls can lead from two files into the same third.
            let mut seen = FxHashSet::default();
            let (owners, places): (Vec<_>, Vec<_>) =
                of_event.filter(|(_, place)| seen.insert(place.location.clone())).unzip();
            let event = self.define(probe, &places)?;
            let refused = event.trial.as_ref().and_then(|trial| trial.refused().first().copied());
            events.push(event);
            if let Some(refused) = refused {
                self.remove(std::mem::take(&mut events));
                if owners[refused] < needed || found.len() == 1 {
                    return Err(refusal(&places[refused]));
                }
                found.remove(owners[refused]);
            }
        }
        Ok(Part { events, files: found.into_iter().map(|found| found.file).collect(), since_ns: 0 })
    }

    fn define(&mut self, probe: &ResolvedProbe, places: &[Probe]) -> Result<Defined> {
        let name = probe.free_name(|name| self.names.iter().any(|taken| taken == name));
        self.names.push(name.clone());
        let format = self.probes.add_all(&name, places).or_else(|_| {
            // One at a time they show which was refused, and why.
            let add = |place: &Probe| {
                let mut place = place.clone();
                place.name.clone_from(&name);
                self.probes.add(place.clone()).map_err(|refusal| explain(&place, refusal))
            };
            places
                .iter()
                .map(add)
                .reduce(Result::and)
                .unwrap_or_else(|| Err(Error::usage("it has no place")))
        })?;
        let tracepoint = format.id().into();
        Ok(Defined {
            name,
            tracepoint,
            is_followed: calls::is_followed(&format),
            arguments: arguments(probe).to_vec(),
            trial: try_out(tracepoint, places),
            breakpoints: Breakpoints::of(places),
        })
    }

    pub(super) fn remove(&mut self, events: Vec<Defined>) {
        for Defined { name, trial, .. } in events {
            drop(trial);
            self.probes.remove(&name);
        }
    }
}

/// `None` for a probe in the kernel, whose refusals are all told.
pub(super) fn try_out(tracepoint: u64, places: &[Probe]) -> Option<UprobeTrial> {
    let places: Option<Vec<_>> = places.iter().map(Probe::file_and_offset).collect();
    Some(UprobeTrial::new(tracepoint, &places?))
}

pub(super) fn refusal(place: &Probe) -> Error {
    let function =
        Code::place_of(place).map(|function| format!("{function} in ")).unwrap_or_default();
    Error::new(
        ErrorKind::Unsupported,
        format!(
            "the kernel cannot probe the instruction at {function}{}, as it cannot one that is atomic, a \
             breakpoint, or on some kernels AVX; probe another offset or line",
            place.location
        ),
    )
}
