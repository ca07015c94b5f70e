//! Analyzers that stand in an event list and feed their samples to another, as in `profile/-F 500 -g/untraced/`.

use perfscope_core::attr::events::Software;
use perfscope_core::attr::sample;
use perfscope_core::{Attr, Error, EventRequest, EventSpec, Rate, Result, StackRequest};

use crate::CpuProfile;

/// The events that the analyzer named by `spec` would watch, with the options that stand in its filter's place.
pub(super) fn requests(spec: &EventSpec) -> Result<Vec<EventRequest>> {
    let mut requests = match spec.name() {
        "profile" => vec![EventRequest::cpu_time(CpuProfile::DEFAULT_HZ)],
        "page-faults" => {
            let mut attr = Attr::from(Software::PAGE_FAULTS);
            attr.sample_type = sample::ADDR;
            vec![EventRequest::pmu("page-faults", attr)]
        }
        "task-state" => ["sched_switch", "sched_wakeup", "sched_wakeup_new"]
            .map(|name| EventRequest::tracepoint("sched", name))
            .into(),
        name => {
            return Err(Error::usage(format!(
                "'{name}' is not an event: write it as system:name, such as sched:sched_switch (`perfscope list` shows them). \
                 The analyzers that can stand here are profile, page-faults and task-state"
            )));
        }
    };
    let refuse = |word: &str| {
        Error::usage(format!(
            "in '{spec}': cannot use '{word}'; the options are -g, -F HZ, -m PAGES, --exclude-user and --exclude-kernel"
        ))
    };
    let (is_profile, has_levels) = (spec.name() == "profile", spec.name() != "task-state");
    let mut settings = requests[0].clone();
    settings.stack = spec.has("stack").then(StackRequest::default);
    settings.cpus = spec.value("cpus").map(str::parse).transpose()?;
    let mut words = spec.filter().unwrap_or_default().split_whitespace();
    while let Some(word) = words.next() {
        let mut number = |joined: &str| {
            let digits = if joined.is_empty() { words.next() } else { Some(joined) };
            digits
                .and_then(|digits| digits.parse().ok())
                .filter(|&number: &u64| number > 0)
                .ok_or_else(|| refuse(word))
        };
        match word {
            "-g" | "--call-graph" => settings.stack = Some(StackRequest::default()),
            "--exclude-user" if has_levels => settings.exclude.user = true,
            "--exclude-kernel" if has_levels => settings.exclude.kernel = true,
            _ if is_profile && word.starts_with("-F") => {
                settings.rate = Rate::Frequency(number(&word[2..])?)
            }
            // It has no ring of its own: it shares its parent's, which is sized for both.
            _ if word.starts_with("-m") => _ = number(&word[2..])?,
            _ => return Err(refuse(word)),
        }
    }
    if let Some(depth) = spec.value("max-stack") {
        settings.stack.get_or_insert_default().max_depth =
            Some(depth.parse().map_err(|_| refuse(depth))?);
    }
    for request in &mut requests {
        (request.stack, request.rate, request.exclude) =
            (settings.stack, settings.rate, settings.exclude);
        request.cpus.clone_from(&settings.cpus);
    }
    Ok(requests)
}
