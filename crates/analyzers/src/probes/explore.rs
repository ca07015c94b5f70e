//! What can be probed: functions, lines, variables and static probes.

use std::collections::BTreeSet;
use std::path::Path;

use perfscope_core::{Error, Result};
use perfscope_symbols::SdtProbe;
use perfscope_symbols::variables::{Role, Scope};
use perfscope_tracefs::{Probe, ProbeKind};

use super::fetch::{Fetcher, Symbols};
use super::image::Image;
use super::spec::{Code, Place, ProbeSpec, is_source_file, number};

/// The lines of a function or a file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lines {
    /// `None` for a range of a file.
    pub function: Option<String>,
    /// The source file, where it was when it was built.
    pub file: String,
    /// The line that counts as 0 in a probe: the function's first, or 0 for a file.
    pub origin: u32,
    /// The first line of the range, in the file.
    pub first: u32,
    /// Its last line.
    pub last: u32,
    /// The lines that can be probed.
    pub with_code: BTreeSet<u32>,
}

/// The variables at one of a probe's places.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Variables {
    /// As `SYMBOL+OFFSET`.
    pub place: String,
    /// The type and name of each.
    pub variables: Vec<(String, String)>,
}

impl Code {
    /// The names of its functions, demangled and sorted.
    pub fn functions(&self) -> Result<Vec<String>> {
        Image::open(self)?.function_names()
    }

    /// The sites of its static probes.
    pub fn static_probes(&self) -> Result<Vec<SdtProbe>> {
        Ok(Image::open(self)?.binary.map(|binary| binary.sdt_probes()).unwrap_or_default())
    }

    /// The lines of `FUNCTION[@FILE][:FIRST[-LAST|+COUNT]]` or `FILE[:FIRST[-LAST|+COUNT]]`.
    pub fn lines(&self, range: &str) -> Result<Vec<Lines>> {
        let (subject, first, last) = parse_range(range).ok_or_else(|| {
            Error::usage(format!(
                "'{range}' is not FUNCTION or FILE, then :FIRST-LAST or :FIRST+COUNT"
            ))
        })?;
        let mut image = Image::open(self)?;
        let (name, file) = subject.split_once('@').map_or((subject, None), |(n, f)| (n, Some(f)));
        let subjects: Vec<_> = if is_source_file(name) {
            vec![(None, name.to_owned(), 0)]
        } else {
            let entries = image.definitions(name, file)?.into_iter();
            entries.map(|site| (Some(site.function), site.file, site.function_line)).collect()
        };
        let mut listings = Vec::new();
        for (function, file, origin) in subjects {
            let (first, last) = (origin.saturating_add(first).max(1), origin.saturating_add(last));
            let mut sites =
                image.require_dwarf()?.lines(&file, first..=last).map_err(Error::input)?;
            sites.retain(|site| {
                function
                    .as_ref()
                    .is_none_or(|name| site.function == *name && site.function_line == origin)
            });
            for file in sites.iter().map(|site| &site.file).collect::<BTreeSet<_>>() {
                let lines = sites.iter().filter(|site| site.file == *file).map(|site| site.line);
                let mut with_code: BTreeSet<_> = lines.collect();
                with_code.extend((first == origin).then_some(origin));
                let last_code = with_code.last().copied().unwrap_or(first);
                let last = if last == u32::MAX || function.is_some() { last_code } else { last };
                let (function, file) = (function.clone(), file.clone());
                listings.push(Lines { function, file, origin, first, last, with_code });
            }
        }
        if listings.is_empty() {
            return Err(Error::usage(format!("{} has no code from {range}", image.title())));
        }
        Ok(listings)
    }

    /// The function that a probe of the kernel's list is in, as `SYMBOL+OFFSET`, where that can be told.
    pub fn place_of(probe: &Probe) -> Option<String> {
        let (path, offset) =
            probe.location.rsplit_once(':').filter(|_| probe.kind == ProbeKind::User)?;
        let offset = number(offset.split('(').next()?)?;
        // Such a path named one of another process's descriptors.
        let path = Some(Path::new(path)).filter(|path| !path.starts_with("/proc/self"))?;
        let mut image = Image::of_file(Some(path), false).ok()?;
        let address = image.binary.as_ref()?.address_of_offset(offset)?;
        Some(image.spot(address, None).describe())
    }
}

impl ProbeSpec {
    /// The variables that can be fetched at each of its places, with the file's globals if asked.
    pub fn variables(&self, with_globals: bool) -> Result<Vec<Variables>> {
        let mut image = Image::open(&self.code)?;
        let spots = image.spots(&self.place, true)?;
        let list = |scope: Scope<'_>| {
            let shown = scope.variables().filter(|variable| {
                variable.is_available() && (with_globals || variable.role != Role::Global)
            });
            shown
                .map(|variable| (scope.type_name(variable), variable.name.clone()))
                .collect::<Vec<_>>()
        };
        let mut places = Vec::new();
        for spot in &spots {
            let Some(scope) = image.scope(spot)? else {
                let symbols = &Symbols::default();
                let fetcher =
                    Fetcher { image: &image, spot, scope: None, on_return: false, symbols };
                return Err(Error::usage(fetcher.no_names()));
            };
            let mut best = Variables { place: spot.describe(), variables: list(scope) };
            if let Some(later) = image.after_prologue(spot)
                && let Some(variables) = image.scope(&later)?.map(list)
                && variables.len() > best.variables.len()
            {
                best = Variables { place: later.describe(), variables };
            }
            places.push(best);
        }
        Ok(places)
    }

    /// One probe for each function that a pattern such as `tcp_*` matches, or else this probe alone.
    pub fn for_each_function(self) -> Result<Vec<Self>> {
        let (Place::Function { name, file: None, line: 0 }, None) = (&self.place, &self.event)
        else {
            return Ok(vec![self]);
        };
        let Some(names) = Image::open(&self.code)?.expand(name)? else { return Ok(vec![self]) };
        let one = |symbol| Self { place: Place::Offset { symbol, offset: 0 }, ..self.clone() };
        Ok(names.into_iter().map(one).collect())
    }
}

/// What is listed, and its first and last lines.
fn parse_range(text: &str) -> Option<(&str, u32, u32)> {
    let Some((subject, range)) =
        text.rsplit_once(':').filter(|(subject, _)| !subject.ends_with(':'))
    else {
        return Some((text, 0, u32::MAX));
    };
    let (first, last) = match (range.split_once('-'), range.split_once('+')) {
        (Some((first, last)), _) => (first.parse().ok()?, last.parse().ok()?),
        (_, Some((first, count))) => {
            let first: u32 = first.parse().ok()?;
            (first, first.checked_add(count.parse().ok()?)?.checked_sub(1)?)
        }
        _ => (range.parse().ok()?, u32::MAX),
    };
    (first <= last).then_some((subject, first, last))
}
