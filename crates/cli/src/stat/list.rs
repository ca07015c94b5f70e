//! `list`.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::report::{Column, Report, Table};
use perfscope_analyzers::row;
use perfscope_core::Error;
use perfscope_core::counters::{EventClass, ListedEvent, Pmus};
use perfscope_tracefs::{TraceFs, glob_match};

use crate::failure::{Failure, Outcome, notice};

const TRACEPOINT: &str = "tracepoint";
/// Each kind, and perf's word for it.
const KINDS: [(&str, &str); 5] = [
    ("hardware", "hw"),
    ("software", "sw"),
    ("cache", "hwcache"),
    ("pmu", "pmu"),
    (TRACEPOINT, TRACEPOINT),
];

#[derive(clap::Args)]
pub(crate) struct ListArgs {
    /// hw, sw, cache, pmu or tracepoint; a pattern such as 'sched:*'; or part of a name
    #[arg(value_name = "WHAT")]
    patterns: Vec<String>,
    /// Also show tracepoints' fields and PMUs' terms (always done for a single tracepoint)
    #[arg(short = 'v', long, aliases = ["details", "long-desc"])]
    fields: bool,
    /// text, json or csv
    #[arg(long, default_value_t)]
    format: Format,
    /// Write to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn kind_named(word: &str) -> Option<&'static str> {
    KINDS.iter().find(|(kind, short)| word == *kind || word == *short).map(|(kind, _)| *kind)
}

fn kind_of(event: &ListedEvent) -> &'static str {
    match event.class {
        EventClass::Hardware => "hardware",
        EventClass::Software => "software",
        EventClass::Cache => "cache",
        _ => "pmu",
    }
}

impl ListArgs {
    fn wants(&self, kind: &str, name: &str) -> bool {
        let name = name.to_ascii_lowercase();
        let matches = |pattern: &String| match (kind_named(pattern), pattern.to_ascii_lowercase()) {
            (Some(named), _) => named == kind,
            (None, glob) if glob.contains(['*', '?', '[']) => {
                glob_match(glob.as_bytes(), name.as_bytes())
            }
            (None, part) => name.contains(&part),
        };
        self.patterns.is_empty() || self.patterns.iter().any(matches)
    }

    pub(super) fn run(self) -> Outcome {
        let pmus = Pmus::this_machine();
        let mut events = Table::new("event").with_columns([
            Column::key("name"),
            Column::detail("kind"),
            Column::detail("about"),
        ]);
        let mut unsupported = 0;
        for event in pmus.events() {
            let kind = kind_of(&event);
            if !event.aliases.iter().chain([&event.name]).any(|name| self.wants(kind, name)) {
            } else if pmus.is_supported(&event) {
                events.push(row![&event.name, kind, about(&event)]);
            } else {
                unsupported += 1;
            }
        }
        let may_be_tracepoint =
            |pattern: &String| kind_named(pattern).is_none_or(|kind| kind == TRACEPOINT);
        let (mut fields, mut typo) = (None, None);
        if self.patterns.is_empty() || self.patterns.iter().any(may_be_tracepoint) {
            match TraceFs::find_or_mount().and_then(|tracefs| Ok((tracefs.event_names()?, tracefs)))
            {
                Ok((names, tracefs)) => {
                    fields = self.add_tracepoints(names, &tracefs, &mut events)?;
                    let full_name =
                        self.patterns.iter().find_map(|pattern| pattern.split_once(':'));
                    typo = full_name.map(|(system, name)| tracefs.unknown_event(system, name));
                }
                Err(error) if events.is_empty() && unsupported == 0 => return Err(error.into()),
                Err(error) => notice(format!("tracepoints are left out: {error}")),
            }
        }
        let terms = self.terms(&pmus);
        if unsupported > 0 {
            notice(format!("{unsupported} events are left out, as this machine cannot count them"));
        } else if events.is_empty() && terms.is_none() {
            let nothing = format!("no event matches {}", self.patterns.join(" or "));
            return Err(Failure::new(typo.map_or(nothing, |typo| typo.to_string())));
        }
        let report =
            [Some(events), fields, terms].into_iter().flatten().fold(Report::new(), Report::with);
        let out: Box<dyn Write> = match self.output.as_ref().filter(|&path| path != "-") {
            Some(path) => Box::new(
                File::create(path)
                    .map_err(|e| Error::io(format!("create {}", path.display()), e))?,
            ),
            None => Box::new(io::stdout()),
        };
        Renderer::new(out, self.format).report(&report)?;
        Ok(ExitCode::SUCCESS)
    }

    /// Gives the table of their fields, if that is wanted.
    fn add_tracepoints(
        &self,
        mut names: Vec<(String, String)>,
        tracefs: &TraceFs,
        events: &mut Table,
    ) -> Result<Option<Table>, Failure> {
        // The tracers' own entries are listed beside the tracepoints, and perf cannot open them.
        names.retain(|(system, name)| {
            system != "ftrace" && self.wants(TRACEPOINT, &format!("{system}:{name}"))
        });
        let mut fields = Table::new("field")
            .with_columns([Column::key("event"), Column::key("field"), Column::detail("type")])
            .with_columns(["offset", "size", "signed"].map(Column::detail));
        for (system, name) in &names {
            let event = format!("{system}:{name}");
            events.push(row![&event, TRACEPOINT, ""]);
            if self.fields || names.len() == 1 || self.patterns.contains(&event) {
                for field in tracefs.format(system, name)?.fields() {
                    fields.push(row![
                        &event,
                        field.name(),
                        field.type_name(),
                        field.offset(),
                        field.size(),
                        field.is_signed()
                    ]);
                }
            }
        }
        Ok(Some(fields).filter(|fields| !fields.is_empty()))
    }

    fn terms(&self, pmus: &Pmus) -> Option<Table> {
        let mut table = Table::new("term").with_columns([
            Column::key("pmu"),
            Column::key("term"),
            Column::detail("bits"),
        ]);
        for (pmu, term, bits) in self.fields.then(|| pmus.terms())? {
            if self.wants("pmu", &format!("{pmu}/{term}/")) {
                table.push(row![pmu, term, bits]);
            }
        }
        Some(table).filter(|table| !table.is_empty())
    }
}

fn about(event: &ListedEvent) -> String {
    match (&event.aliases[..], event.unit.as_str()) {
        ([], "") => event.terms.clone(),
        ([], unit) => format!("{}, in {unit}", event.terms),
        (aliases, _) => format!("or {}", aliases.join(", ")),
    }
}
