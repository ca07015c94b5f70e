//! The fields of a probe's event, which must be the same in all its places.

use perfscope_core::{Error, Notice, Result};
use perfscope_symbols::variables::{Role, Scope, ValueKind};

use super::fetch::{Fetch, Fetcher, Symbols, symbol_in};
use super::image::Image;
use super::machine::Convention;
use super::spec::ProbeSpec;
use super::spots::Spot;
use super::value_spec::{Root, ValueSpec};

const DEFAULT_ARGUMENTS: usize = 6;

/// What happens if a field cannot be had.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Need {
    Error,
    Notice,
    Nothing,
}

pub(super) struct Field {
    pub(super) name: String,
    pub(super) need: Need,
    /// One for each place.
    pub(super) fetches: Result<Vec<Fetch>, String>,
}

/// The arguments of each of `places` definitions. `is_narrow` says that the program's pointers are
/// narrower than the kernel's, which would read the bytes after one as its upper half.
pub(super) fn arguments(
    fields: Vec<Field>,
    is_narrow: bool,
    places: usize,
    notices: &mut Vec<Notice>,
) -> Result<Vec<Vec<String>>> {
    let (mut arguments, mut names) = (vec![Vec::new(); places], Vec::new());
    for Field { name, need, fetches } in fields {
        let fetches = fetches.and_then(|fetches| match differing_types(&fetches) {
            _ if names.contains(&name) => {
                Err("two fields have this name; rename one with NAME=".into())
            }
            _ if is_narrow
                && fetches.iter().any(|fetch| fetch.expression.matches(['(', '@']).count() > 1) =>
            {
                Err("a 64-bit kernel cannot follow a 32-bit program's pointers through memory"
                    .into())
            }
            Some((one, other)) => {
                Err(format!("it is {one} in one place and {other} in another; give it a type"))
            }
            None => Ok(fetches),
        });
        match (fetches, need) {
            (Ok(fetches), _) => {
                let caveat = fetches.iter().find_map(|fetch| fetch.caveat);
                notices.extend(
                    caveat
                        .filter(|_| need != Need::Nothing || name == "retval")
                        .map(|c| Notice::new("probe_value_doubtful", format!("{name} {c}"))),
                );
                for (list, Fetch { expression, as_type, .. }) in arguments.iter_mut().zip(fetches) {
                    list.push(format!("{name}={expression}:{as_type}"));
                }
                names.push(name);
            }
            (Err(why), Need::Error) => {
                return Err(Error::usage(format!("cannot fetch {name}: {why}")));
            }
            (Err(why), Need::Notice) => notices
                .push(Notice::new("probe_value_left_out", format!("{name} is left out: {why}"))),
            (Err(_), Need::Nothing) => {}
        }
    }
    Ok(arguments)
}

fn differing_types(fetches: &[Fetch]) -> Option<(&str, &str)> {
    let first = &fetches.first()?.as_type;
    fetches.iter().find(|other| other.as_type != *first).map(|other| (&**first, &*other.as_type))
}

impl Image {
    /// The fields of a probe at `spots`. A spot moves past the prologue if its values need that.
    pub(super) fn fields(&mut self, spec: &ProbeSpec, spots: &mut [Spot]) -> Result<Vec<Field>> {
        let symbols = self.symbols_for(spec)?;
        let (image, on_return) = (&*self, spec.on_return);
        let wanted = image.wanted(spec, &spots[0], &symbols)?;
        let fetch_all = |spot: &Spot, is_typed: bool| -> Result<Vec<_>> {
            let scope = if is_typed { image.scope(spot)? } else { None };
            let fetcher =
                Fetcher { image, spot, scope: scope.as_ref(), on_return, symbols: &symbols };
            Ok(wanted.iter().map(|(value, _)| fetcher.fetch(value)).collect())
        };
        let failures = |fetches: &[Result<Fetch, String>]| {
            let asked = fetches.iter().zip(&wanted).filter(|(_, (_, need))| *need != Need::Nothing);
            asked.filter(|(fetch, _)| fetch.is_err()).count()
        };
        let mut by_spot = Vec::new();
        for spot in spots.iter_mut() {
            let mut fetches = fetch_all(spot, true)?;
            if failures(&fetches) > 0
                && !on_return
                && let Some(later) = image.after_prologue(spot)
                && let there = fetch_all(&later, true)?
                && failures(&there) < failures(&fetches)
            {
                (*spot, fetches) = (later, there);
            }
            by_spot.push(fetches);
        }
        let column = |by_spot: &[Vec<Result<Fetch, String>>], index: usize| {
            let at = |(fetches, spot): (&Vec<Result<Fetch, String>>, &Spot)| {
                fetches[index].clone().map_err(|why| match &spot.site {
                    Some(site) if site.is_inlined && site.is_entry && spots.len() > 1 => format!(
                        "in the copy inlined at {}, {why}. {}+0 leaves inlined copies out",
                        spot.describe(),
                        site.function
                    ),
                    _ if spots.len() > 1 => format!("at {}, {why}", spot.describe()),
                    _ => why,
                })
            };
            by_spot.iter().zip(&*spots).map(at).collect::<Result<Vec<_>, _>>()
        };
        let untyped =
            spots.iter().map(|spot| fetch_all(spot, false)).collect::<Result<Vec<_>>>()?;
        let field = |(index, (value, need)): (usize, &(ValueSpec, Need))| {
            let mut fetches = column(&by_spot, index);
            // Functions of several types still have their registers in common.
            if fetches.as_deref().is_ok_and(|fetches| differing_types(fetches).is_some()) {
                fetches = column(&untyped, index).or(fetches);
            }
            Field { name: value.field_name(index), need: *need, fetches }
        };
        Ok(wanted.iter().enumerate().map(field).collect())
    }

    /// The values that were asked for, with defaults added and `$params` and `$vars` spelled out.
    fn wanted(
        &self,
        spec: &ProbeSpec,
        spot: &Spot,
        symbols: &Symbols,
    ) -> Result<Vec<(ValueSpec, Need)>> {
        let scope = self.scope(spot)?;
        let mut wanted = Vec::new();
        for value in spec.values.iter().flatten() {
            let roles: &[Role] = match value.root {
                Root::Parameters => &[Role::Parameter],
                Root::Variables => &[Role::Parameter, Role::Local],
                _ => {
                    wanted.push((value.clone(), Need::Error));
                    continue;
                }
            };
            let Some(scope) = &scope else {
                let fetcher = Fetcher { image: self, spot, scope: None, on_return: false, symbols };
                return Err(Error::usage(fetcher.no_names()));
            };
            let is_entry = spot.site.as_ref().is_none_or(|site| site.is_entry);
            let listed = scope.variables().filter(|variable| {
                roles.contains(&variable.role)
                    && (variable.role == Role::Parameter || !is_entry && variable.is_available())
            });
            wanted.extend(
                listed.map(|v| (ValueSpec::of(Root::Variable(v.name.clone())), Need::Notice)),
            );
        }
        if spec.on_return {
            let is_asked = wanted.iter().any(|(value, _)| value.field_name(0) == "retval");
            // Go's DWARF gives a function no type.
            let is_go = spot.convention == Convention::Go;
            if !is_asked && (is_go || scope.as_ref().is_none_or(returns_number)) {
                wanted.push((ValueSpec::of(Root::Returned), Need::Nothing));
            }
        } else if spec.values.is_none() && spot.site.as_ref().is_none_or(|site| site.is_entry) {
            let parameters = scope.as_ref().map(|scope| {
                let named = scope.variables().filter(|v| v.role == Role::Parameter).count();
                let numbered =
                    (0..DEFAULT_ARGUMENTS).rfind(|&index| scope.argument(index).is_some());
                named.max(numbered.map_or(0, |last| last + 1))
            });
            // Assembly and `-g1` list no parameters, whatever they take.
            let count = parameters.filter(|&count| count > 0).unwrap_or(DEFAULT_ARGUMENTS);
            let arguments = (0..count.min(DEFAULT_ARGUMENTS)).map(Root::Argument);
            wanted.extend(arguments.map(|root| (ValueSpec::of(root), Need::Nothing)));
        }
        Ok(wanted)
    }

    fn symbols_for(&mut self, spec: &ProbeSpec) -> Result<Symbols> {
        let values = || spec.values.iter().flatten();
        if self.module.is_some() && values().any(|value| matches!(value.root, Root::Variable(_))) {
            self.kallsyms()?;
        }
        let names = values().filter_map(|value| match &value.root {
            Root::Raw(raw) => symbol_in(raw),
            _ => None,
        });
        let names = names.chain((!self.is_user()).then_some("_text"));
        let look_up = |name: &str| Some((name.into(), self.binary.as_mut()?.symbol_address(name)?));
        Ok(Symbols { addresses: names.filter_map(look_up).collect() })
    }
}

/// A function that lists no parameters may have no types at all, so its result is taken on trust.
fn returns_number(scope: &Scope<'_>) -> bool {
    match scope.returned(&[]) {
        Some(Ok(value)) => {
            matches!(value.kind, ValueKind::Integer { .. } | ValueKind::Pointer { .. })
        }
        Some(Err(_)) => false,
        None => scope.variables().all(|variable| variable.role != Role::Parameter),
    }
}
