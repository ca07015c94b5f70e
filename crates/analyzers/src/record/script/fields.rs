//! Which columns `script` prints: perf's defaults, and the changes that `-F` makes.

use perfscope_core::attr::{pmu, sample};
use perfscope_core::{Attr, Error, Result};

pub(super) const COMM: u32 = 1;
pub(super) const PID: u32 = 1 << 1;
pub(super) const TID: u32 = 1 << 2;
pub(super) const CPU: u32 = 1 << 3;
pub(super) const TIME: u32 = 1 << 4;
pub(super) const PERIOD: u32 = 1 << 5;
pub(super) const EVENT: u32 = 1 << 6;
pub(super) const TRACE: u32 = 1 << 7;
pub(super) const ADDRESS: u32 = 1 << 8;
pub(super) const WEIGHT: u32 = 1 << 9;
pub(super) const IP: u32 = 1 << 10;
pub(super) const SYMBOL: u32 = 1 << 11;
pub(super) const OFFSET: u32 = 1 << 12;
pub(super) const MODULE: u32 = 1 << 13;
pub(super) const BRANCHES: u32 = 1 << 14;

const PLACE: u32 = IP | SYMBOL | OFFSET | MODULE;

/// Each field's name, and the sample bits of which an event needs one to have it.
const FIELDS: [(&str, u32, u64); 15] = [
    ("comm", COMM, sample::TID),
    ("pid", PID, sample::TID),
    ("tid", TID, sample::TID),
    ("cpu", CPU, sample::CPU),
    ("time", TIME, sample::TIME),
    ("period", PERIOD, u64::MAX),
    ("event", EVENT, u64::MAX),
    ("trace", TRACE, u64::MAX),
    ("addr", ADDRESS, sample::ADDR),
    ("weight", WEIGHT, sample::WEIGHT | sample::WEIGHT_STRUCT),
    ("ip", IP, sample::IP | sample::CALLCHAIN),
    ("sym", SYMBOL, u64::MAX),
    ("symoff", OFFSET, u64::MAX),
    ("dso", MODULE, u64::MAX),
    ("brstack", BRANCHES, sample::BRANCH_STACK),
];

const CLASSES: [(&str, u32); 5] = [
    ("hw", pmu::HARDWARE),
    ("sw", pmu::SOFTWARE),
    ("trace", pmu::TRACEPOINT),
    ("raw", pmu::RAW),
    ("break", pmu::BREAKPOINT),
];

/// One `-F` option: `[CLASS:]FIELD,...` to name all the fields, or `+FIELD,-FIELD` to change the usual ones.
#[derive(Clone, Copy, Debug)]
pub struct ScriptFields {
    class: Option<u32>,
    replaces: bool,
    added: u32,
    removed: u32,
}

impl std::str::FromStr for ScriptFields {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (class, list) =
            text.split_once(':').map_or((None, text), |(class, list)| (Some(class), list));
        let class = class.map(|class| {
            let known = CLASSES.iter().find(|known| known.0 == class).map(|known| known.1);
            known.ok_or_else(|| {
                Error::usage(format!("'{class}' is not hw, sw, trace, raw or break"))
            })
        });
        let mut fields = Self {
            class: class.transpose()?,
            replaces: !list.starts_with(['+', '-']),
            added: 0,
            removed: 0,
        };
        for word in list.split(',').filter(|word| !word.is_empty()) {
            let name = word.strip_prefix(['+', '-']).unwrap_or(word);
            let Some(&(_, field, _)) = FIELDS.iter().find(|field| field.0 == name) else {
                let names = FIELDS.map(|field| field.0).join(", ");
                return Err(Error::usage(format!("'{name}' is not one of the fields: {names}")));
            };
            if fields.replaces != (name == word) {
                return Err(Error::usage("either name all the fields, or begin each with + or -"));
            }
            *if word.starts_with('-') { &mut fields.removed } else { &mut fields.added } |= field;
        }
        if fields.added == 0 && fields.replaces && fields.class.is_none() {
            return Err(Error::usage("name at least one field"));
        }
        Ok(fields)
    }
}

/// The fields to print for one event. One that was asked for by name and not recorded is an error.
pub(super) fn choose(
    options: &[ScriptFields],
    name: &str,
    attr: &Attr,
    has_stack: bool,
) -> Result<u32> {
    let mut fields = COMM | TID | CPU | TIME | EVENT;
    let options =
        options.iter().filter(|option| option.class.is_none_or(|class| class == attr.pmu));
    // As in perf, a tracepoint's stack is printed unasked only if its fields are left alone.
    fields |= match (attr.pmu, has_stack && options.clone().next().is_none()) {
        (pmu::TRACEPOINT, false) => TRACE,
        (pmu::TRACEPOINT, true) => TRACE | PLACE,
        _ => PERIOD | PLACE,
    };
    let mut named = 0;
    for option in options {
        if option.replaces {
            (fields, named) = (0, 0);
        }
        fields = (fields | option.added) & !option.removed;
        named = (named | option.added) & !option.removed;
    }
    for (field_name, field, needs) in FIELDS {
        if needs != u64::MAX && !attr.samples(needs) {
            if named & field != 0 {
                return Err(Error::input(format!(
                    "{name} was recorded without '{field_name}'; leave it out of -F"
                )));
            }
            fields &= !field;
        }
    }
    if named & (SYMBOL | OFFSET | MODULE) != 0 && fields & (IP | BRANCHES) == 0 {
        return Err(Error::usage("sym, symoff and dso describe an address; add ip to -F"));
    }
    if named & OFFSET != 0 && fields & SYMBOL == 0 {
        return Err(Error::usage("symoff is the offset in a symbol; add sym to -F"));
    }
    Ok(fields)
}
