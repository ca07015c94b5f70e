//! The events that this machine has.

use perfscope_core::counters::{EventClass, ListedEvent, Pmus};
use perfscope_core::{Error, ErrorKind, Notice, Result};
use perfscope_tracefs::{TraceFs, glob_match};

use crate::report::{Column, Report, Table};
use crate::row;

const TRACEPOINT: &str = "tracepoint";
/// Each kind, and perf's word for it.
const KINDS: [(&str, &str); 7] = [
    ("hardware", "hw"),
    ("software", "sw"),
    ("cache", "hwcache"),
    ("pmu", "pmu"),
    ("vendor", "vendor"),
    ("metric", "metricgroup"),
    (TRACEPOINT, TRACEPOINT),
];

/// What `perfscope list` shows: the tables `event`, `metric`, `field` and `term`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EventList {
    patterns: Vec<String>,
    fields: bool,
}

fn kind_named(word: &str) -> Option<&'static str> {
    KINDS.iter().find(|(kind, short)| word == *kind || word == *short).map(|(kind, _)| *kind)
}

fn kind_of(event: &ListedEvent) -> &'static str {
    match event.class {
        EventClass::Hardware => "hardware",
        EventClass::Software => "software",
        EventClass::Cache => "cache",
        EventClass::Vendor => "vendor",
        _ => "pmu",
    }
}

impl EventList {
    /// A pattern is a kind such as `hw`, a glob such as `sched:*`, or part of a name. With none, all are listed.
    pub fn new(patterns: Vec<String>) -> Self {
        Self { patterns, fields: false }
    }

    /// Adds tracepoints' fields and PMUs' terms.
    pub fn fields(self, fields: bool) -> Self {
        Self { fields, ..self }
    }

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

    /// Looks at the machine. `tell` hears of what is left out.
    pub fn report(&self, tell: &mut dyn FnMut(Notice)) -> Result<Report> {
        let pmus = Pmus::this_machine();
        let (mut events, unsupported) = self.counters(&pmus);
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
                Err(error) => {
                    tell(Notice::new("event_missing", format!("tracepoints are left out: {error}")))
                }
            }
        }
        let (metrics, terms) = (self.metrics(&pmus), self.terms(&pmus));
        if unsupported > 0 {
            tell(Notice::new(
                "counter_unsupported",
                format!("{unsupported} events are left out, as this machine cannot count them"),
            ));
        } else if events.is_empty() && metrics.is_none() && terms.is_none() {
            let mut nothing = format!("no event matches {}", self.patterns.join(" or "));
            let near = self.patterns.iter().find_map(|pattern| pmus.nearest_event(pattern));
            nothing.extend(near.map(|near| format!("; did you mean '{near}'?")));
            return Err(Error::new(
                ErrorKind::Unsupported,
                typo.map_or(nothing, |typo| typo.to_string()),
            ));
        }
        let events = Some(events).filter(|events| !events.is_empty() || metrics.is_none());
        Ok([events, metrics, fields, terms].into_iter().flatten().fold(Report::new(), Report::with))
    }

    /// The table of events, and how many are left out of it.
    fn counters(&self, pmus: &Pmus) -> (Table, usize) {
        let mut listed = pmus.events();
        listed.retain(|event| {
            event.aliases.iter().chain([&event.name]).any(|name| self.wants(kind_of(event), name))
        });
        let wanted = listed.len();
        let is_vendors = |event: &ListedEvent| event.class == EventClass::Vendor;
        // Whoever types a vendor's name in full wants its encoding, with or without a PMU.
        let is_typed = |event: &ListedEvent| {
            self.patterns.iter().any(|it| it.eq_ignore_ascii_case(&event.name))
        };
        listed.retain(|event| is_vendors(event) && is_typed(event) || pmus.is_supported(event));
        let mut table = Table::new("event").with_columns([
            Column::key("name"),
            Column::detail("kind"),
            Column::detail("about"),
        ]);
        if listed.iter().any(is_vendors) {
            table = table.with_columns([Column::key("pmu"), Column::detail("encoding")]);
        }
        for event in &listed {
            let of_vendor = |text| is_vendors(event).then_some(text);
            let cells = row![
                &event.name,
                kind_of(event),
                about(event),
                of_vendor(&event.pmu),
                of_vendor(&event.terms)
            ];
            table.push(cells.into_iter().take(table.columns().len()));
        }
        (table, wanted - listed.len())
    }

    fn metrics(&self, pmus: &Pmus) -> Option<Table> {
        let mut table = Table::new("metric")
            .with_columns([Column::key("name"), Column::detail("group"), Column::key("pmu")])
            .with_columns(["unit", "formula"].map(Column::detail));
        for metric in pmus.metrics(false) {
            if self.wants("metric", metric.name) || self.wants("metric", metric.group) {
                table.push(row![
                    metric.name,
                    metric.group,
                    metric.pmu,
                    metric.unit,
                    metric.formula
                ]);
            }
        }
        Some(table).filter(|table| !table.is_empty())
    }

    /// Gives the table of their fields, if that is wanted.
    fn add_tracepoints(
        &self,
        mut names: Vec<(String, String)>,
        tracefs: &TraceFs,
        events: &mut Table,
    ) -> Result<Option<Table>> {
        // The tracers' own entries are listed beside the tracepoints, and perf cannot open them.
        names.retain(|(system, name)| {
            system != "ftrace" && self.wants(TRACEPOINT, &format!("{system}:{name}"))
        });
        let mut fields = Table::new("field")
            .with_columns([Column::key("event"), Column::key("field"), Column::detail("type")])
            .with_columns(["offset", "size", "signed"].map(Column::detail));
        for (system, name) in &names {
            let event = format!("{system}:{name}");
            let cells = row![&event, TRACEPOINT, "", None::<&str>, None::<&str>];
            events.push(cells.into_iter().take(events.columns().len()));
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
        ([], "") if event.class == EventClass::Vendor => String::new(),
        ([], unit) if event.class == EventClass::Vendor => format!("in {unit}"),
        ([], "") => event.terms.clone(),
        ([], unit) => format!("{}, in {unit}", event.terms),
        (aliases, _) => format!("or {}", aliases.join(", ")),
    }
}
