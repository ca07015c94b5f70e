//! Static probes, whose notes give each argument in the assembler's words.

mod operand;
mod recipe;

use perfscope_core::{Error, Result};
use perfscope_symbols::{Binary, SdtProbe};
use perfscope_tracefs::{EventFormat, Probe};

pub(super) use self::operand::{Address, Operand};
use self::recipe::Argument;
use super::fetch::Fetch;
use super::fields::{Field, Need};
use super::machine::Machine;
use super::spec::{ProbeSpec, split_outside_brackets};
use super::value_spec::{Root, ValueSpec};

/// As many as the eBPF program looks at.
const MAX_RECIPES: usize = 16;
const NOT_FOR_OTHERS: &str =
    "other tools would not see it in a lasting probe; give a run the event usdt:PROVIDER:NAME@PATH";

/// The sites of one static probe.
pub(super) fn sites(binary: &Binary, provider: Option<&str>, name: &str) -> Result<Vec<SdtProbe>> {
    let all = binary.sdt_probes();
    // DTrace writes `function-entry` for `function__entry`.
    let is_it = |site: &&SdtProbe| {
        provider.is_none_or(|provider| provider == site.provider)
            && (site.name == name || site.name == name.replace('-', "__"))
    };
    let mut sites: Vec<_> = all.iter().filter(is_it).cloned().collect();
    sites.sort_by_key(|site| site.file_offset);
    sites.dedup_by_key(|site| site.file_offset);
    let path = binary.path().display();
    let nearest = all.iter().min_by_key(|site| strsim::osa_distance(&site.name, name));
    match (sites.first(), nearest) {
        (Some(first), _) => match sites.iter().find(|site| site.provider != first.provider) {
            Some(other) => Err(Error::usage(format!(
                "both {} and {} have a probe '{name}'; name the provider",
                first.provider, other.provider
            ))),
            None => Ok(sites),
        },
        (None, Some(near)) => Err(Error::usage(format!(
            "{path} has no such static probe; the nearest is {}:{}, and `perfscope usdt list` shows them all",
            near.provider, near.name
        ))),
        (None, None) => Err(Error::usage(format!(
            "{path} has no static probes; they are built in with <sys/sdt.h>, often by --with-dtrace"
        ))),
    }
}

fn arguments(site: &SdtProbe) -> impl Iterator<Item = &str> {
    split_outside_brackets(&site.arguments, char::is_whitespace).filter(|word| !word.is_empty())
}

/// One field at all the sites.
#[derive(Default)]
struct Column {
    fetches: Vec<Fetch>,
    /// One for each site, if the kernel cannot fetch it at some.
    recipes: Option<Vec<u64>>,
    is_float: bool,
}

/// The fields for the probe's values, or else for all arguments. In a raw value, each `%s` is the next argument.
pub(super) fn fields(binary: &mut Binary, sites: &[SdtProbe], spec: &ProbeSpec) -> Vec<Field> {
    let count = sites.iter().map(|site| arguments(site).count()).max().unwrap_or(0);
    let all: Vec<_> = (0..count).map(|index| ValueSpec::of(Root::Argument(index))).collect();
    let need = if spec.values.is_some() { Need::Error } else { Need::Notice };
    let machine = Machine::of_elf(binary.bytes());
    let (mut recipes, mut fields, mut next) = (Vec::<Field>::new(), Vec::<Field>::new(), 0);
    for (position, value) in spec.values.as_deref().unwrap_or(&all).iter().enumerate() {
        let (name, as_type) = (value.field_name(position), value.as_type.as_deref());
        let raw = |raw: String| Fetch::raw(raw, as_type, machine);
        let of_fetches = |fetches| Column { fetches, ..Column::default() };
        let may_compute = || match spec.is_lasting {
            _ if recipes.len() == MAX_RECIPES => {
                Err(format!("a probe has at most {MAX_RECIPES} such"))
            }
            true => Err(NOT_FOR_OTHERS.into()),
            false => check_recipes(),
        };
        let mut at_sites = |index| argument_at_sites(binary, sites, index);
        let column = match &value.root {
            Root::Argument(index) if value.steps.is_empty() => {
                at_sites(*index).and_then(|found| column(&found, as_type, may_compute))
            }
            Root::Raw(text) if text == "%s" => {
                at_sites(next).and_then(|found| column(&found, as_type, may_compute))
            }
            Root::Raw(text) if text.contains("(%s)") => at_sites(next).and_then(|found| {
                let inside = |argument: &Argument<'_>| {
                    let inner = argument.fetch().ok_or_else(|| not_followed(argument))?;
                    Ok(raw(text.replacen("(%s)", &format!("({inner})"), 1)))
                };
                found.iter().map(inside).collect::<Result<_, String>>().map(of_fetches)
            }),
            Root::Raw(text) => Ok(of_fetches(vec![raw(text.clone()); sites.len()])),
            _ => Err("a static probe has only arg1, arg2...; name one with NAME=arg1".into()),
        };
        next +=
            usize::from(matches!(&value.root, Root::Raw(it) if it == "%s" || it.contains("(%s)")));
        let remark = |prefix: &str, constants: &[u64]| {
            let fetch = |constant: &u64| Fetch::typed(format!("\\{constant:#x}"), "x", 64);
            let fetches = Ok(constants.iter().map(fetch).collect());
            Field { name: format!("{prefix}{name}"), need: Need::Error, fetches }
        };
        if let Ok(column) = &column {
            recipes
                .extend(column.recipes.as_ref().map(|it| remark(EventFormat::RECIPE_PREFIX, it)));
            let float = || remark(EventFormat::FLOAT_PREFIX, &vec![0; sites.len()]);
            fields.extend(column.is_float.then(float));
        }
        fields.push(Field { name, need, fetches: column.map(|column| column.fetches) });
    }
    // The program looks for the recipes at the start.
    recipes.into_iter().chain(fields).collect()
}

/// Refuses places that have recipes.
pub(super) fn check_lasting(places: &[Probe]) -> Result<()> {
    let mut arguments = places.iter().flat_map(|place| &place.arguments);
    match arguments.any(|argument| argument.starts_with(EventFormat::RECIPE_PREFIX)) {
        true => {
            Err(Error::usage(format!("an argument is worked out by eBPF, and {NOT_FOR_OTHERS}")))
        }
        false => Ok(()),
    }
}

#[cfg(feature = "bpf")]
fn check_recipes() -> Result<(), String> {
    perfscope_core::bpf::check_recipes().map_err(|error| error.to_string())
}

#[cfg(not(feature = "bpf"))]
fn check_recipes() -> Result<(), String> {
    Err("this was built without the feature bpf".into())
}

fn argument_at_sites<'a>(
    binary: &mut Binary,
    sites: &'a [SdtProbe],
    index: usize,
) -> Result<Vec<Argument<'a>>, String> {
    let at_site = |site: &'a SdtProbe| {
        let text = arguments(site).nth(index);
        let text =
            text.ok_or_else(|| format!("the probe has {} arguments", arguments(site).count()))?;
        Argument::parse(text, site, binary)
    };
    sites.iter().map(at_site).collect()
}

fn not_followed(argument: &Argument<'_>) -> String {
    format!("the operand '{}' can be read only as a whole number or as a string", argument.text)
}

/// `may_compute` says why there can be no recipe.
fn column(
    arguments: &[Argument<'_>],
    as_type: Option<&str>,
    may_compute: impl FnOnce() -> Result<(), String>,
) -> Result<Column, String> {
    let is_float = as_type.is_none() && arguments.iter().any(|it| it.is_float);
    if is_float && arguments.iter().any(|it| !it.is_float || it.bytes != arguments[0].bytes) {
        return Err(
            "its sites give it different types, and one is floating-point; give it a type".into()
        );
    }
    let (bytes, is_signed) = common_type(arguments);
    let letter = if is_signed { "s" } else { "u" };
    let is_sized = as_type.is_some_and(|as_type| as_type.len() > 1);
    let (mut fetches, mut recipes, mut computed) = (Vec::new(), Vec::new(), None);
    for argument in arguments {
        // The kernel would take in the bytes beside a narrower one.
        let fits = is_sized || argument.bytes == bytes || argument.constant().is_some();
        let (expression, recipe) = match (argument.fetch().filter(|_| fits), argument.recipe()) {
            (Some(expression), _) => (expression, recipe::FETCHED),
            (None, Some(recipe)) if !as_type.is_some_and(|it| it.contains(['[', '@'])) => {
                computed = Some(argument.text);
                let is_string = as_type.is_some_and(|as_type| as_type.ends_with("string"));
                ("\\0".into(), recipe | if is_string { recipe::IS_STRING } else { 0 })
            }
            (None, Some(_)) => return Err(not_followed(argument)),
            (None, None) => {
                return Err(format!("the kernel cannot fetch the operand '{}'", argument.text));
            }
        };
        fetches.push(Fetch::typed(expression, as_type.unwrap_or(letter), 8 * u32::from(bytes)));
        recipes.push(recipe);
    }
    if let Some(text) = computed {
        may_compute().map_err(|why| format!("the operand '{text}' takes eBPF, and {why}"))?;
    }
    Ok(Column { fetches, recipes: computed.map(|_| recipes), is_float })
}

/// The bytes and the sign of a type that holds the argument of every site, as far as one can.
fn common_type(arguments: &[Argument<'_>]) -> (u8, bool) {
    let may_be_negative = |it: &Argument<'_>| it.is_signed && it.constant().is_none_or(|it| it < 0);
    let is_signed =
        arguments.iter().all(|it| it.is_signed) || arguments.iter().any(may_be_negative);
    let needed = |it: &Argument<'_>| it.bytes << u8::from(is_signed && !it.is_signed);
    (arguments.iter().map(needed).max().unwrap_or(8).min(8), is_signed)
}
