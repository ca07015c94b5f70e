//! What can be probed: `-F`, `-V` and `-L`.

use std::path::{Path, PathBuf};

use perfscope_analyzers::probes::{Code, Lines, ProbeSpec};
use perfscope_analyzers::row;
use perfscope_core::Notice;
use perfscope_tracefs::glob_match;

use super::output::Results;
use crate::failure::Failure;
use crate::notices::tell;

/// The path comes from the binary, so it may name anything.
const MAX_SOURCE_BYTES: u64 = 64 << 20;

/// Globs joined by `&` and `|`, each perhaps after a `!`.
pub(super) fn passes(filter: &str, name: &str) -> bool {
    let test = |rule: &str| {
        let glob = rule.trim().strip_prefix('!');
        glob_match(glob.unwrap_or(rule).trim().as_bytes(), name.as_bytes()) != glob.is_some()
    };
    filter.split('|').any(|all| all.split('&').all(test))
}

pub(super) fn functions(code: &Code, is_shown: impl Fn(&str) -> bool) -> Result<Results, Failure> {
    let mut results = Results::new("function", &["name"]);
    for name in code.functions()?.into_iter().filter(|name| is_shown(name)) {
        results.line(&name);
        results.row(row![name]);
    }
    Ok(results)
}

pub(super) fn variables(
    code: &Code,
    place: &str,
    with_globals: bool,
    is_shown: impl Fn(&str) -> bool,
) -> Result<Results, Failure> {
    let mut results = Results::new("variable", &["place", "type", "name"]);
    results.line(format!("Available variables at {place}"));
    for at in ProbeSpec::parse_definition(place, code.clone())?.variables(with_globals)? {
        results.line(format!("        @<{}>", at.place));
        let shown: Vec<_> = at.variables.iter().filter(|(_, name)| is_shown(name)).collect();
        if shown.is_empty() {
            results.line("                (none)");
        }
        for (type_name, name) in shown {
            results.line(format!("                {type_name:<15} {name}"));
            results.row(row![&at.place, type_name, name]);
        }
    }
    Ok(results)
}

pub(super) fn lines(
    code: &Code,
    range: &str,
    source_folder: Option<&Path>,
) -> Result<Results, Failure> {
    let mut results =
        Results::new("line", &["function", "file", "line", "offset", "can_probe", "text"]);
    for Lines { function, file, origin, first, last, with_code, .. } in code.lines(range)? {
        let source = read_source(&file, source_folder).unwrap_or_else(|| {
            tell(Notice::new("source_unreadable", format!(
                "{file} cannot be read or is over 64 MiB, so only numbers are shown; --source names its folder"
            )));
            String::new()
        });
        let texts: Vec<_> = source.lines().collect();
        results.line(match &function {
            Some(function) => format!("<{function}@{file}:{}>", first - origin),
            None => format!("<{file}:{first}>"),
        });
        let mut shown = with_code.clone();
        shown.extend(first..=last.min(texts.len() as u32));
        for line in shown {
            let text = (line as usize).checked_sub(1).and_then(|index| texts.get(index)).copied();
            let (offset, can_probe) = (line - origin, with_code.contains(&line));
            let number = if can_probe { offset.to_string() } else { String::new() };
            results.line(format!(
                "{number:>7}  {}",
                text.unwrap_or_default().replace('\t', "        ")
            ));
            results.row(row![function.as_ref(), &file, line, offset, can_probe, text]);
        }
    }
    Ok(results)
}

/// The file, or the longest ending of its path that `folder` has.
fn read_source(file: &str, folder: Option<&Path>) -> Option<String> {
    let parts: Vec<_> = Path::new(file).iter().collect();
    let endings = (1..=parts.len()).map(|skipped| parts[skipped - 1..].iter().collect::<PathBuf>());
    let moved = endings
        .filter(|ending| ending.is_relative())
        .filter_map(|ending| Some(folder?.join(ending)));
    let is_source =
        |path: &PathBuf| path.metadata().is_ok_and(|m| m.is_file() && m.len() <= MAX_SOURCE_BYTES);
    let bytes = std::fs::read(moved.chain([file.into()]).find(is_source)?).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
