//! perf's event syntax: `cycles:u`, `{a,b}:k`, `r01c2`, `pmu/term=value/`, `mem:0x1000/8:w`, `sys:name/filter/`.

use super::counter::{Counter, Part};
use super::generic;
use super::sysfs::{Pmu, Pmus, config_word};
use crate::attr::events::Raw;
use crate::attr::{flag, pmu, software};
use crate::live::descriptor::{Descriptor, Place};
use crate::{Attr, Error, EventKind, EventRequest, EventSpec, Rate, Result, SpecKind};

/// Why a text is refused.
type Parsed<T> = Result<T, String>;

const MODIFIERS: &str = "ukhIGHpPDeW";
const PRECISE_SHIFT: u32 = flag::PRECISE_IP.trailing_zeros();

impl Pmus {
    /// Reads a comma list of events as perf's `-e` takes it. Tracepoints are looked up only when opened.
    pub fn parse(&self, text: &str) -> Result<Vec<Counter>> {
        self.parse_list(text).map_err(|why| {
            // The tracepoint grammar quotes its own text.
            Error::usage(if why.starts_with("in '") { why } else { format!("in '{text}': {why}") })
        })
    }

    fn parse_list(&self, text: &str) -> Parsed<Vec<Counter>> {
        let mut counters = Vec::new();
        let mut rest = text.trim_start();
        loop {
            if let Some(inside) = rest.strip_prefix('{') {
                let (members, modifiers, after) = split_group(inside)?;
                for (position, member) in members.into_iter().enumerate() {
                    let counter = self.parse_event(member, modifiers)?;
                    counters.push(Counter { joins_group: position > 0, ..counter });
                }
                rest = after;
            } else {
                let (event, after) = rest.split_at(event_len(rest));
                counters.push(self.parse_event(event.trim(), "")?);
                rest = after;
            }
            match rest.strip_prefix(',') {
                Some(after) => rest = after.trim_start(),
                None if rest.is_empty() => return Ok(counters),
                None => return Err(format!("a comma is missing before '{rest}', or a {{")),
            }
        }
    }

    fn parse_event(&self, text: &str, group_modifiers: &str) -> Parsed<Counter> {
        let (head, tail) = text.split_at(text.find([':', '/']).unwrap_or(text.len()));
        if head.is_empty() {
            return Err("an event is missing".into());
        }
        let (mut counter, modifiers) = if let Some(inside) = tail.strip_prefix('/') {
            let (terms, modifiers) = inside
                .split_once('/')
                .ok_or_else(|| format!("the closing / is missing; write {head}/TERM=VALUE/"))?;
            (self.with_terms(head, terms)?, modifiers.strip_prefix(':').unwrap_or(modifiers))
        } else if let Some(place) = text.strip_prefix("mem:") {
            breakpoint(place)?
        } else {
            let modifiers = tail.get(1..).unwrap_or("");
            let is_modifiers = modifiers.chars().all(|letter| MODIFIERS.contains(letter));
            // `migrations:u` is an event and its modifier, and `migrate:mm_migrate_pages` a tracepoint.
            if tail.is_empty() || generic::find(head).is_some() && !modifiers.contains('_') {
                (self.by_name(head, "")?, modifiers)
            } else {
                let is_no_tracepoint = (1..3).contains(&modifiers.len()) || head.contains('.');
                match is_modifiers.then(|| self.by_name(head, "")) {
                    Some(Ok(found)) => (found, modifiers),
                    Some(Err(why)) if is_no_tracepoint => return Err(why),
                    _ => tracepoint(text)?,
                }
            }
        };
        if matches!(counter.request.kind, EventKind::Pmu(_)) && counter.request.label.is_none() {
            let colon = if modifiers.is_empty() && !text.ends_with('/') { ":" } else { "" };
            let label = match group_modifiers {
                "" => text.to_owned(),
                _ => format!("{text}{colon}{group_modifiers}"),
            };
            counter.request.label = Some(match self.some_kinds_only(head, &counter) {
                Some(kinds) => format!("{kinds}/{label}/"),
                None => label,
            });
        }
        modify(&mut counter, &format!("{modifiers}{group_modifiers}"))?;
        Ok(counter)
    }

    /// The kinds of core that count a vendor's event, if others do not. Its name has to say so.
    fn some_kinds_only(&self, name: &str, counter: &Counter) -> Option<String> {
        let cores = self.hybrid_cores();
        let is_partial =
            (1..cores.len()).contains(&counter.parts.len()) && self.named(name).is_err();
        let has = |core: &&&Pmu| {
            is_partial && core.alias(name).is_none() && self.alias(core, name).is_some()
        };
        let kinds: Vec<_> = cores.iter().filter(has).map(|core| core.name.as_str()).collect();
        (!kinds.is_empty()).then(|| kinds.join("+"))
    }

    fn with_terms(&self, head: &str, terms: &str) -> Parsed<Counter> {
        match self.named(head) {
            Ok(pmus) => self.on_pmus(&pmus, terms),
            Err(_) if self.by_name(head, "").is_ok() => self.by_name(head, terms),
            Err(why) => Err(why),
        }
    }

    /// A generic or raw event, or one that some PMUs name.
    fn by_name(&self, name: &str, terms: &str) -> Parsed<Counter> {
        let raw = || Some(Attr::from(Raw::new(raw_config(name)?)));
        let Some(attr) = generic::find(name).or_else(raw) else {
            let pmus: Vec<_> =
                self.all.iter().filter(|pmu| self.alias(pmu, name).is_some()).collect();
            let terms = format!("{name},{terms}");
            if !pmus.is_empty() {
                return self.on_pmus(&pmus, &terms);
            }
            let stand_in = self.stand_in(name).unwrap_or_else(|| Err(self.unknown(name)))?;
            return self.on_pmus(&[&stand_in], &terms);
        };
        let mut counter = of_attr(attr);
        if let Some((term, _)) = take_general_terms(&mut counter, terms)?.first() {
            return Err(format!("{name} takes the terms name, period and freq, and not '{term}'"));
        }
        match (attr.pmu, attr.config) {
            (pmu::SOFTWARE, software::CPU_CLOCK | software::TASK_CLOCK) => {
                (counter.scale, counter.unit) = (1e-6, "msec".into());
            }
            (pmu::SOFTWARE, _) => {}
            _ => {
                let cores = self.hybrid_cores();
                let parts = cores.iter().map(|core| core.part(on_core(attr, core), true));
                counter.parts = parts.collect();
                if attr.pmu == pmu::RAW {
                    refuse_unrelated(&cores, &counter.parts, name)?;
                }
            }
        }
        Ok(counter)
    }

    pub(super) fn on_pmus(&self, pmus: &[&Pmu], typed: &str) -> Parsed<Counter> {
        let mut counter = of_attr(Attr::default());
        let terms = take_general_terms(&mut counter, typed)?;
        let is_hybrid = !self.hybrid_cores().is_empty();
        for &pmu in pmus {
            let mut attr = Attr::new(pmu.number, 0);
            for &(term, value) in &terms {
                let term = value
                    .filter(|&name| term == "event" && number(name).is_err())
                    .map_or((term, value), |name| (name, None));
                let (name, None) = term else {
                    set_term(pmu, &mut attr, term)?;
                    continue;
                };
                if let Some(alias) = self.alias(pmu, name) {
                    for term in split_terms(&alias.terms) {
                        match term {
                            (needed, Some("?")) if terms.iter().any(|term| term.0 == needed) => {}
                            (needed, Some("?")) => return Err(format!("{name} needs {needed}=")),
                            ("period" | "freq", _) => {}
                            _ => set_term(pmu, &mut attr, term).map_err(|why| {
                                format!(
                                    "{name} is {}, which this kernel cannot take: {why}",
                                    alias.terms
                                )
                            })?,
                        }
                    }
                    (counter.scale, counter.unit) = (alias.scale, alias.unit);
                } else if let Some(found) =
                    generic::find(name).filter(|found| pmu.is_core() && found.pmu != pmu::SOFTWARE)
                {
                    attr = if is_hybrid { on_core(found, pmu) } else { found };
                } else if let Some(config) = raw_config(name) {
                    attr.config = config;
                } else if pmu.term_layout(name).is_none()
                    && name.contains(['.', '_'])
                    && let Some(near) = self.nearest_of_vendor(pmu, name)
                {
                    return Err(format!(
                        "{} has no event '{name}'; did you mean '{near}'?",
                        pmu.name
                    ));
                } else {
                    set_term(pmu, &mut attr, term)?;
                }
            }
            counter.parts.push(pmu.part(attr, is_hybrid));
        }
        if !is_by_name(&terms, |name| self.alias(pmus[0], name).is_some()) {
            refuse_unrelated(pmus, &counter.parts, typed)?;
        }
        counter.request.kind = EventKind::Pmu(Box::new(counter.parts[0].attr));
        Ok(counter)
    }

    fn unknown(&self, name: &str) -> String {
        let no_table = || self.vendor().absence().filter(|_| name.contains(['.', '_']));
        match self.nearest_event(name) {
            Some(near) => format!("there is no event '{name}'; did you mean '{near}'?"),
            None if no_table().is_some() => {
                format!("there is no event '{name}', and {}", no_table().unwrap_or_default())
            }
            None => format!(
                "there is no event '{name}'; `perfscope list` shows them, and a tracepoint is written system:name"
            ),
        }
    }
}

fn of_attr(attr: Attr) -> Counter {
    EventRequest::new(EventKind::Pmu(Box::new(attr))).into()
}

/// A raw event names its PMU in `type`. On Intel a generic one names it in the upper half of `config`. Arm's driver
/// refuses that before Linux 6.6, and has no need of it: each part is opened on its own CPUs, which decide the PMU.
fn on_core(mut attr: Attr, core: &Pmu) -> Attr {
    match attr.pmu {
        pmu::RAW => attr.pmu = core.number,
        _ if core.is_intel_core() => attr.config |= u64::from(core.number) << 32,
        _ => {}
    }
    attr
}

/// Whether a name chooses the event, which each PMU then numbers in its own way.
fn is_by_name(terms: &[Term<'_>], is_alias: impl Fn(&str) -> bool) -> bool {
    let is_name =
        |name: &str| generic::find(name).is_some() || number(name).is_err() && is_alias(name);
    let names = |&term: &Term<'_>| match term {
        ("event", Some(name)) | (name, None) => is_name(name),
        _ => false,
    };
    let renumbers = |term: &Term<'_>| {
        !names(term)
            && (["event", "umask", "config"].contains(&term.0) || raw_config(term.0).is_some())
    };
    terms.iter().any(names) && !terms.iter().any(renumbers)
}

/// The parts of a counter are summed, so a number has to mean one thing to all their PMUs.
fn refuse_unrelated(pmus: &[&Pmu], parts: &[Part], terms: &str) -> Parsed<()> {
    let is_shared = |(pmu, part): (&&Pmu, &Part)| pmu.is_architectural(part.attr.config);
    match pmus.iter().find(|pmu| pmu.family() != pmus[0].family()) {
        Some(other) if !pmus.iter().zip(parts).all(is_shared) => {
            let (one, other) = (pmus[0].family(), other.family());
            Err(format!(
                "that number is one event on {one} and another on {other}, and their sum would mean nothing; \
                 name the PMU, as in {one}/{terms}/ or {other}/{terms}/"
            ))
        }
        _ => Ok(()),
    }
}

/// The members, the modifiers and the rest, from the text after a `{`.
fn split_group(mut rest: &str) -> Parsed<(Vec<&str>, &str, &str)> {
    let mut members = Vec::new();
    loop {
        if rest.trim_start().starts_with('{') {
            return Err("a group cannot hold a group".into());
        }
        let (member, after) = rest.split_at(event_len(rest));
        members.push(member.trim());
        if let Some(after) = after.strip_prefix('}') {
            let Some(modifiers) = after.strip_prefix(':') else { return Ok((members, "", after)) };
            let (modifiers, after) = modifiers.split_at(event_len(modifiers));
            return Ok((members, modifiers.trim(), after));
        }
        rest = after.strip_prefix(',').ok_or("a { is never closed")?;
    }
}

/// How far the first event goes. Commas are its own inside quotes, parentheses and `/.../`.
fn event_len(text: &str) -> usize {
    let head = &text[..text.find(['/', ',']).unwrap_or(text.len())];
    let (mut quote, mut depth, mut slashes, mut previous) = (None, 0usize, 0, 0);
    // The slashes of a breakpoint's length and of a probe's bare path open nothing.
    let mut in_name = head.starts_with("mem:") || head.ends_with('@') || head.contains("@.");
    for (position, byte) in text.bytes().enumerate() {
        match (quote, byte) {
            (Some(_), _) if previous == b'\\' => {}
            (Some(open), _) => quote = quote.filter(|_| byte != open),
            (None, b'"' | b'\'') => quote = Some(byte),
            (None, b'(') => depth += 1,
            (None, b')') => depth = depth.saturating_sub(1),
            (None, _) if depth > 0 => {}
            (None, b'/') => (slashes, in_name) = (slashes + 1, in_name && previous != b'/'),
            (None, b',' | b'}') => {
                let is_closed = slashes >= 2 && (previous == b'/' || !head.contains(':'));
                if slashes == 0 || in_name || is_closed {
                    return position;
                }
            }
            (None, _) => {}
        }
        previous = byte;
    }
    text.len()
}

type Term<'a> = (&'a str, Option<&'a str>);

fn split_terms(text: &str) -> impl Iterator<Item = Term<'_>> {
    let terms = text.split(',').map(str::trim).filter(|term| !term.is_empty());
    terms.map(|term| term.split_once('=').map_or((term, None), |(name, value)| (name, Some(value))))
}

/// Applies the terms that every event has, and gives the others.
fn take_general_terms<'a>(counter: &mut Counter, text: &'a str) -> Parsed<Vec<Term<'a>>> {
    let positive = |term: &str, value| match number(value)? {
        0 => Err(format!("{term} must be above 0")),
        value => Ok(value),
    };
    let mut others = Vec::new();
    for term in split_terms(text) {
        match term {
            ("name", Some(name)) => {
                counter.request.label = Some(name.trim_matches(['\'', '"']).into());
            }
            ("period", Some(value)) => counter.rate = Some(Rate::Period(positive(term.0, value)?)),
            ("freq", Some(value)) => counter.rate = Some(Rate::Frequency(positive(term.0, value)?)),
            _ => others.push(term),
        }
    }
    Ok(others)
}

fn set_term(pmu: &Pmu, attr: &mut Attr, (name, value): Term<'_>) -> Parsed<()> {
    let value = value.map_or(Ok(1), number)?;
    match config_word(attr, name) {
        Some(word) => *word = value,
        None => pmu.set_term(attr, name, value)?,
    }
    Ok(())
}

fn number(text: &str) -> Parsed<u64> {
    let parsed = match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    parsed.map_err(|_| format!("'{text}' is not a number such as 60 or 0x3c"))
}

fn raw_config(name: &str) -> Option<u64> {
    let digits = name.strip_prefix('r')?;
    let digits = digits.strip_prefix("0x").unwrap_or(digits);
    u64::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))
}

/// `ADDRESS[/LENGTH][:ACCESS][:MODIFIERS]`.
fn breakpoint(text: &str) -> Parsed<(Counter, &str)> {
    const EXECUTE: u32 = 4;
    let (place, rest) = text.split_once(':').unwrap_or((text, ""));
    let (access, modifiers) =
        rest.split_at(rest.find(|c| !"rwx".contains(c)).unwrap_or(rest.len()));
    let (address, length) = place.split_once('/').map_or((place, None), |(a, b)| (a, Some(b)));
    let mut attr = Attr::new(pmu::BREAKPOINT, 0);
    let access = if access.is_empty() { "rw" } else { access };
    attr.bp_type = ["r", "w", "x"]
        .iter()
        .enumerate()
        .map(|(bit, letter)| u32::from(access.contains(letter)) << bit)
        .sum();
    let usual = if attr.bp_type == EXECUTE { size_of::<usize>() as u64 } else { 4 };
    (attr.config1, attr.config2) = (number(address)?, length.map_or(Ok(usual), number)?);
    Ok((of_attr(attr), modifiers.strip_prefix(':').unwrap_or(modifiers)))
}

fn tracepoint(text: &str) -> Parsed<(Counter, &str)> {
    let one = |text| match EventSpec::parse_list(text).map(<[_; 1]>::try_from) {
        Ok(Ok([spec])) => Ok(spec),
        Ok(Err(_)) => Err("put the path in quotes".to_owned()),
        Err(error) => Err(error.to_string()),
    };
    let (mut spec, mut modifiers) = (one(text)?, "");
    let has_modifiers =
        matches!(spec.kind(), SpecKind::Tracepoint { name, .. } if name.contains(':'));
    if let Some((event, letters)) = text.rsplit_once(':').filter(|_| has_modifiers) {
        (spec, modifiers) = (one(event)?, letters);
    }
    let usable = ["alias", "cpus", "stack", "max-stack"];
    if let Some((name, _)) = spec.attributes().find(|(name, _)| !usable.contains(name)) {
        return Err(format!("'{name}' has no meaning here; these do: {}", usable.join(", ")));
    }
    let mut request = EventRequest::from_spec(&spec).map_err(|error| error.to_string())?;
    request.label = spec.value("alias").map(Into::into);
    if request.label.is_some() && spec.name().contains(['*', '?', '[']) {
        return Err("an alias names one event, and a pattern can match many".into());
    }
    Ok((request.into(), modifiers))
}

fn modify(counter: &mut Counter, letters: &str) -> Parsed<()> {
    if let Some(letter) = letters.chars().find(|&letter| !MODIFIERS.contains(letter)) {
        return Err(format!("'{letter}' is not a supported modifier; they are {MODIFIERS}"));
    }
    let has = |letter| letters.contains(letter);
    let (by_level, by_side) = (letters.contains(['u', 'k', 'h']), letters.contains(['G', 'H']));
    let exclude = &mut counter.request.exclude;
    (exclude.user, exclude.kernel) = (by_level && !has('u'), by_level && !has('k'));
    (exclude.guest, exclude.host) = (by_side && !has('G'), by_side && !has('H'));
    counter.weak = has('W');
    let precision = letters.matches('p').count() as u64;
    if precision > 3 {
        return Err("the highest precision is ppp".into());
    }
    let bits = [
        (exclude.user, flag::EXCLUDE_USER),
        (exclude.kernel, flag::EXCLUDE_KERNEL),
        (by_level && !has('h'), flag::EXCLUDE_HV),
        (exclude.guest, flag::EXCLUDE_GUEST),
        (exclude.host, flag::EXCLUDE_HOST),
        (has('I'), flag::EXCLUDE_IDLE),
        (has('D'), flag::PINNED),
        (has('e'), flag::EXCLUSIVE),
    ];
    let flags: u64 = bits.iter().map(|&(is_set, bit)| if is_set { bit } else { 0 }).sum();
    let EventKind::Pmu(attr) = &mut counter.request.kind else {
        return match letters.chars().find(|&letter| !"ukGHW".contains(letter)) {
            Some(letter) => Err(format!("'{letter}' does not apply to a tracepoint")),
            None => Ok(()),
        };
    };
    let parts = counter.parts.iter_mut().map(|Part { attr, .. }| attr);
    for attr in parts.chain([&mut **attr]) {
        attr.flags |= flags;
        attr.flags |= if has('P') { highest_precision(*attr) } else { precision } << PRECISE_SHIFT;
    }
    Ok(())
}

/// Only the kernel knows how precisely it can sample an event.
fn highest_precision(attr: Attr) -> u64 {
    let opens = |precision: &u64| {
        let mut attr = attr;
        attr.flags |= flag::DISABLED | flag::EXCLUDE_KERNEL | precision << PRECISE_SHIFT;
        attr.sample_period = 1_000_000;
        Descriptor::open(&attr, Place::THIS_THREAD, None).is_ok()
    };
    (1..=3).rev().find(opens).unwrap_or(0)
}
