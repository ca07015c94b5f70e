//! Probes as they are typed: inline after `-e`, or in `perf probe`'s words.

use std::fmt;

use perfscope_core::{Error, Result};

use super::value_spec::ValueSpec;

const SOURCE_ENDINGS: [&str; 16] = [
    "c", "h", "cc", "hh", "cpp", "hpp", "cxx", "hxx", "C", "inc", "rs", "go", "zig", "d", "S", "s",
];

/// The code that a probe is in.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Code {
    /// The running kernel, with its modules.
    Kernel,
    /// The running kernel, described by this vmlinux file.
    Vmlinux(String),
    /// A kernel module, by name or by the path of its `.ko` file.
    Module(String),
    /// A program or library, by path or by a name such as `libc`.
    User(String),
}

/// Where in the code.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) enum Place {
    /// The entry of every copy of a function, or a line counted from its declaration.
    Function {
        name: String,
        file: Option<String>,
        line: u32,
    },
    Offset {
        symbol: String,
        offset: u64,
    },
    Address(u64),
    Line {
        file: String,
        line: u32,
    },
    Static {
        provider: Option<String>,
        name: String,
    },
}

/// A probe that has been read, but not yet looked up.
///
/// ```
/// use perfscope_analyzers::probes::{Code, ProbeSpec};
///
/// let inline = ProbeSpec::parse("uprobe:parse(len,name:string)@./app")?;
/// let like_perf = ProbeSpec::parse_definition("parse len name:string", Code::User("./app".into()))?;
/// assert_eq!(inline, like_perf);
/// # Ok::<(), perfscope_core::Error>(())
/// ```
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct ProbeSpec {
    pub(super) group: Option<String>,
    pub(super) event: Option<String>,
    pub(super) code: Code,
    pub(super) place: Place,
    pub(super) on_return: bool,
    /// `None` asks for whichever arguments can be had.
    pub(super) values: Option<Vec<ValueSpec>>,
    pub(super) with_inlined: bool,
    pub(super) only_site: Option<u64>,
    /// Whether the returns of the same functions are probed too, so that each entry has to say which call it is.
    pub(super) is_paired: bool,
    pub(super) is_lasting: bool,
    /// The target's files, into which a tail call may lead.
    pub(super) mapped: Vec<std::path::PathBuf>,
}

impl ProbeSpec {
    /// Reads `KIND:PLACE[(VALUE,...)][@PATH]`.
    pub fn parse(text: &str) -> Result<Self> {
        Self::inline(text).map_err(|why| Error::usage(format!("{text}: {why}")))
    }

    /// Reads `[[GROUP:]EVENT=]PLACE[%return] [VALUE]...`.
    pub fn parse_definition(text: &str, code: Code) -> Result<Self> {
        Self::definition(text, code).map_err(|why| Error::usage(format!("'{text}': {why}")))
    }

    fn inline(text: &str) -> Result<Self, String> {
        let (kind, rest) = text.split_once(':').unwrap_or((text, ""));
        let (head, path) = match outside_brackets(rest).find(|&(_, c)| c == '@') {
            Some((at, _)) => (&rest[..at], Some(&rest[at + 1..]).filter(|path| !path.is_empty())),
            None => (rest, None),
        };
        let (mut place, values) = split_values(head.trim())?;
        let code = match (kind, path) {
            ("uprobe" | "uretprobe" | "usdt", Some(path)) => Code::User(path.into()),
            ("uprobe" | "uretprobe" | "usdt", None) => {
                return Err(format!("name the program or library: {kind}:{head}@PATH"));
            }
            ("kprobe" | "kretprobe", Some(path)) if path.contains("vmlinux") => {
                Code::Vmlinux(path.into())
            }
            ("kprobe" | "kretprobe", Some(module)) => Code::Module(module.into()),
            ("kprobe" | "kretprobe", None) => match place.split_once(':') {
                Some((module, rest)) if rest.starts_with(|c: char| !c.is_ascii_digit()) => {
                    place = rest;
                    Code::Module(module.into())
                }
                _ => Code::Kernel,
            },
            _ => return Err("a probe is a kprobe, kretprobe, uprobe, uretprobe or usdt".into()),
        };
        let place = if kind == "usdt" { Place::marker(place)? } else { Place::parse(place)? };
        let on_return = kind.ends_with("retprobe");
        Self::new(code, place, on_return, values)
    }

    fn definition(text: &str, code: Code) -> Result<Self, String> {
        let mut words = split_outside_brackets(text, char::is_whitespace).filter(|w| !w.is_empty());
        let first = words.next().ok_or("name a function or a source line")?;
        let is_name = |name: &str| name.chars().all(|c| is_word_char(c) || c == ':');
        let (name, place) = match first.split_once('=') {
            Some((name, place)) if is_name(name) && !name.ends_with("operator") => {
                (Some(name), place)
            }
            _ => (None, first),
        };
        let (group, event) = match name.and_then(|name| name.split_once(':')) {
            Some((group, event)) => (Some(group.into()), Some(event.into())),
            None => (None, name.map(Into::into)),
        };
        let on_return = place.contains("%return");
        let place = place.replacen("%return", "", 1);
        let marker = place.strip_prefix('%').or_else(|| {
            let is_marker = |rest: &&str| {
                rest.split_once(':').is_some_and(|(_, name)| name.parse::<u32>().is_err())
            };
            place.strip_prefix("sdt_").filter(is_marker)
        });
        let values = words.map(ValueSpec::parse).collect::<Result<Vec<_>, _>>()?;
        let (place, values) = match marker {
            Some(marker) => (
                Place::marker(marker.strip_prefix("sdt_").unwrap_or(marker))?,
                Some(values).filter(|values| !values.is_empty()),
            ),
            None => (Place::parse(&place)?, Some(values)),
        };
        Ok(Self { group, event, ..Self::new(code, place, on_return, values)? })
    }

    fn new(
        code: Code,
        place: Place,
        on_return: bool,
        values: Option<Vec<ValueSpec>>,
    ) -> Result<Self, String> {
        if on_return && !place.is_entry() {
            return Err("a return probe takes a function, with no line or offset".into());
        }
        if matches!(place, Place::Static { .. }) && !matches!(code, Code::User(_)) {
            return Err("a static probe is in a program or library: name it with -x".into());
        }
        Ok(Self {
            group: None,
            event: None,
            code,
            place,
            on_return,
            values,
            with_inlined: true,
            only_site: None,
            is_paired: false,
            is_lasting: false,
            mapped: Vec::new(),
        })
    }

    /// Whether the inlined copies of a function are probed too, as they are by default.
    #[must_use]
    pub fn with_inlined(self, with_inlined: bool) -> Self {
        Self { with_inlined, ..self }
    }

    /// Of a static probe's sites, takes only the one at this address.
    #[must_use]
    pub fn only_site(self, address: impl Into<Option<u64>>) -> Self {
        Self { only_site: address.into(), ..self }
    }

    /// Says that other tools will count its hits, so that each has to be an entry or a return.
    #[must_use]
    pub fn lasting(self) -> Self {
        Self { is_lasting: true, ..self }
    }

    /// Says which probes it is used with. An entry whose return is among them gets the fields that pair the two.
    #[must_use]
    pub fn among(self, others: &[Self]) -> Self {
        let function = |spec: &Self| match &spec.place {
            Place::Offset { symbol, offset: 0 } => symbol.clone(),
            place => place.to_string(),
        };
        let is_its_return = |other: &Self| {
            other.on_return && other.code == self.code && function(other) == function(&self)
        };
        Self { is_paired: others.iter().any(is_its_return), ..self }
    }

    /// The name of its event, unless another has taken it.
    pub fn event_name(&self) -> String {
        if let Some(event) = &self.event {
            return event.clone();
        }
        let (stem, ending) = match &self.place {
            Place::Function { name, line: 0, .. }
            | Place::Offset { symbol: name, .. }
            | Place::Static { name, .. } => (name.clone(), String::new()),
            Place::Function { name, line, .. } => (name.clone(), format!("_L{line}")),
            Place::Address(address) => (format!("abs_{address:x}"), String::new()),
            Place::Line { file, line } => {
                (file.rsplit('/').next().unwrap_or(file).into(), format!("_L{line}"))
            }
        };
        identifier(&stem, 40) + &ending + if self.on_return { "__return" } else { "" }
    }
}

impl Place {
    /// Whether it can mean the calls of a function.
    pub(super) fn is_entry(&self) -> bool {
        matches!(
            self,
            Self::Function { line: 0, .. } | Self::Offset { offset: 0, .. } | Self::Address(_)
        )
    }

    pub(super) fn parse(text: &str) -> Result<Self, String> {
        if text.contains(';') {
            return Err("lines cannot be chosen by a pattern: find one with `probe -L`, and give its number".into());
        }
        if text.starts_with(|c: char| c.is_ascii_digit())
            && let Some(address) = number(text)
        {
            return Ok(Self::Address(address));
        }
        let (name, file) = text.split_once('@').map_or((text, None), |(n, f)| (n, Some(f)));
        let ((name, line), file) = (split_line(name)?, file.map(split_line).transpose()?);
        let line = line.or(file.and_then(|(_, line)| line));
        if name.is_empty() {
            return Err("name a function or a source line".into());
        }
        if let Some((symbol, offset)) = name.rsplit_once('+')
            && offset.starts_with(|c: char| c.is_ascii_digit())
        {
            return match (number(offset), line, file) {
                (None, ..) => Err(format!("'{offset}' is not an offset, such as 16 or 0x10")),
                (Some(offset), None, None) => Ok(Self::Offset { symbol: symbol.into(), offset }),
                _ => Err("an offset goes with neither a line nor a file".into()),
            };
        }
        Ok(match line {
            Some(line) if is_source_file(name) => Self::Line { file: name.into(), line },
            _ => Self::Function {
                name: name.into(),
                file: file.map(|(file, _)| file.into()),
                line: line.unwrap_or(0),
            },
        })
    }

    fn marker(text: &str) -> Result<Self, String> {
        let (provider, name) = text.split_once(':').map_or((None, text), |(p, n)| (Some(p), n));
        if name.is_empty() {
            return Err("name a static probe as PROVIDER:NAME; `usdt list PATH` shows them".into());
        }
        Ok(Self::Static { provider: provider.map(Into::into), name: name.into() })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Function { name, line: 0, .. } | Self::Static { provider: None, name } => {
                f.write_str(name)
            }
            Self::Function { name, line, .. } | Self::Line { file: name, line } => {
                write!(f, "{name}:{line}")
            }
            Self::Offset { symbol, offset } => write!(f, "{symbol}+{offset}"),
            Self::Address(address) => write!(f, "{address:#x}"),
            Self::Static { provider: Some(provider), name } => write!(f, "{provider}:{name}"),
        }
    }
}

pub(super) fn is_source_file(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, ending)| SOURCE_ENDINGS.contains(&ending))
}

fn split_line(text: &str) -> Result<(&str, Option<u32>), String> {
    match text.rsplit_once(':') {
        Some((name, line)) if !name.ends_with(':') => {
            Ok((name, Some(line.parse().map_err(|_| format!("'{line}' is not a line number"))?)))
        }
        _ => Ok((text, None)),
    }
}

/// The last pair of parentheses holds the values, so `area(int)(side)` names one overload.
fn split_values(text: &str) -> Result<(&str, Option<Vec<ValueSpec>>), String> {
    let Some(inside) = text.strip_suffix(')') else { return Ok((text, None)) };
    let (open, _) =
        outside_brackets(inside).filter(|&(_, c)| c == '(').last().ok_or("a ) has no (")?;
    let list = inside[open + 1..].trim();
    let values = split_outside_brackets(list, |c| c == ',').filter(|_| !list.is_empty());
    let values = values.map(|value| ValueSpec::parse(value.trim())).collect::<Result<_, _>>()?;
    Ok((inside[..open].trim_end(), Some(values)))
}

/// The characters that no parenthesis or square bracket encloses. An opening one counts as outside.
fn outside_brackets(text: &str) -> impl Iterator<Item = (usize, char)> {
    let mut depth = 0usize;
    text.char_indices().filter(move |&(_, c)| {
        let was_outside = depth == 0;
        match c {
            '(' | '[' => depth += 1,
            ')' | ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        was_outside
    })
}

pub(super) fn split_outside_brackets(
    text: &str,
    is_separator: impl Fn(char) -> bool,
) -> impl Iterator<Item = &str> {
    let mut start = 0;
    let separators = outside_brackets(text).filter(move |&(_, c)| is_separator(c));
    separators.chain([(text.len(), ' ')]).map(move |(at, separator)| {
        &text[std::mem::replace(&mut start, at + separator.len_utf8())..at]
    })
}

pub(super) fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// The nearest thing to `text` that the kernel takes as a name.
pub(super) fn identifier(text: &str, longest: usize) -> String {
    let words: Vec<_> = text.split(|c| !is_word_char(c)).filter(|word| !word.is_empty()).collect();
    let mut name = words.join("_");
    if !name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') {
        name.insert(0, '_');
    }
    name.truncate(longest);
    name
}

pub(super) fn number(text: &str) -> Option<u64> {
    text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn function(name: &str, line: u32) -> Place {
        Place::Function { name: name.into(), file: None, line }
    }

    #[test]
    fn places_are_told_apart() {
        for (text, place, values, event) in [
            ("kprobe:tcp_sendmsg(size)", function("tcp_sendmsg", 0), Some(1), "tcp_sendmsg"),
            ("kretprobe:ext4:ext4_sync", function("ext4_sync", 0), None, "ext4_sync__return"),
            ("kprobe:f:3(a,b->c[2])", function("f", 3), Some(2), "f_L3"),
            (
                "uprobe:shape::area(int)(w)@a",
                function("shape::area(int)", 0),
                Some(1),
                "shape_area_int",
            ),
            ("uprobe:f(x=@counter:u8)@/a@b", function("f", 0), Some(1), "f"),
            ("uprobe:f+0x10()@a", Place::Offset { symbol: "f".into(), offset: 16 }, Some(0), "f"),
            ("uprobe:0x1130@a", Place::Address(0x1130), None, "abs_1130"),
            ("uprobe:src/a.c:7@a", Place::Line { file: "src/a.c".into(), line: 7 }, None, "a_c_L7"),
        ] {
            let spec = ProbeSpec::parse(text).unwrap();
            assert_eq!(spec.event_name(), event);
            assert_eq!((spec.place, spec.values.map(|values| values.len())), (place, values));
        }
    }

    #[test]
    fn definitions_take_names_files_and_returns() {
        let spec = ProbeSpec::parse_definition("g:e=f@a.c:2 x y", Code::Kernel).unwrap();
        assert_eq!((spec.group.as_deref(), &*spec.event_name()), (Some("g"), "e"));
        assert_eq!(
            spec.place,
            Place::Function { name: "f".into(), file: Some("a.c".into()), line: 2 }
        );
        assert!(ProbeSpec::parse_definition("f%return $retval", Code::Kernel).unwrap().on_return);
    }

    #[test]
    fn mistakes_are_named() {
        for (text, expected) in [
            ("uprobe:f", "@PATH"),
            ("uretprobe:f:3@a", "no line or offset"),
            ("uprobe:f(a,)@a", "missing"),
            ("uprobe:f(a:strng)@a", "not a type"),
            ("uprobe:f(arg0)@a", "arg1"),
            ("uprobe:f(a+1)@a", "member"),
            ("uprobe:f:x@a", "line number"),
            ("kprobe:(a)", "name a function"),
        ] {
            let message = ProbeSpec::parse(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{text}: {message}");
        }
    }
}
