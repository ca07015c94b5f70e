//! `sql`: SQLite over events, with a table for each.

mod addresses;
mod answer;
mod calls;
mod database;
mod functions;
mod indexes;
mod loader;
mod percentile;
mod pushdown;
mod roles;
mod schema;
mod tables;
mod token;

use std::path::PathBuf;

use perfscope_core::{Error, ErrorKind, Event, EventKind, Result, Slot, Target};
use perfscope_tracefs::{EventFormat, Expression};
use rustc_hash::FxHashMap;

use self::answer::FRAME_SEPARATOR;
use self::calls::CallNames;
use self::database::Database;
use self::functions::Functions;
use self::schema::Schema;
use self::tables::{Description, METADATA};
use super::{needs_of, short_name};
use crate::report::{Column, Report, Table};
use crate::{Analyzer, Context, Needs, StackId, TypedEvent, row};

/// The most that one interval's tables hold, most of it in a temporary file.
const MAX_INTERVAL_BYTES: u64 = if cfg!(test) { 64 << 10 } else { 4 << 30 };
const MAX_CACHED_STACKS: usize = 65_536;
const COMMIT_PERIOD_NS: u64 = 1_000_000_000;

/// Runs SQL on each interval's events, giving a table `query` for each statement, and can keep the
/// events in a database file.
///
/// ```
/// use perfscope_analyzers::{Collected, Run, TypedEvent, query::Sql};
/// use perfscope_core::{Script, Target};
///
/// let mut script = Script::default();
/// script.define("app:send", &["bytes"])?;
/// script.event("app:send", 1, 0, 42, &[("bytes", 500.into())])?;
/// let events = TypedEvent::parse_list("app:send", "sql", Sql::ATTRIBUTES)?;
/// let mut sql = Sql::new(events).query("SELECT sum(bytes) AS sent FROM send");
/// let mut output = Collected::default();
/// Run::new(Target::machine()).source(&mut script, &mut sql, &mut output)?;
/// assert_eq!(output.table("query").unwrap().get(0, "sent").unwrap().as_u64(), Some(500));
/// # Ok::<(), perfscope_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Sql {
    events: Vec<TypedEvent>,
    query: String,
    file: Option<PathBuf>,
    verify: bool,
    /// The format of each event that may be given a filter.
    formats: Vec<Option<EventFormat>>,
    bound: Option<Bound>,
}

#[derive(Debug)]
struct Bound {
    descriptions: Vec<Description>,
    functions: Functions,
    database: Database,
    /// To verify: all events in plain tables, and the filter that each slot would have in the kernel.
    plain: Option<(Database, Vec<Option<Expression>>)>,
    wants_stack: Vec<bool>,
    stacks: FxHashMap<StackId, Vec<u8>>,
    /// Once the tables are full, the events that they have turned away.
    dropped: Option<u64>,
    committed_ns: u64,
    has_failed: bool,
}

impl Sql {
    /// The attributes that it reads, for [`TypedEvent::parse_list`].
    pub const ATTRIBUTES: &[&str] = &["index"];

    /// Makes a table of each of these events. It needs a [query](Self::query) or a [file](Self::file).
    pub fn new(events: Vec<TypedEvent>) -> Self {
        let (query, formats) = (String::new(), Vec::new());
        Self { events, query, file: None, verify: false, formats, bound: None }
    }

    /// Adds statements, separated by semicolons, to run at each tick.
    #[must_use]
    pub fn query(mut self, sql: &str) -> Self {
        self.query += sql;
        self.query += "\n;";
        self
    }

    /// Keeps every event in this database. An existing file gains `.old`.
    #[must_use]
    pub fn file(self, path: Option<PathBuf>) -> Self {
        Self { file: path, ..self }
    }

    /// Also runs the query with no filter, index or column left out, and fails if the answers differ.
    #[must_use]
    pub fn verify(self, verify: bool) -> Self {
        Self { verify, ..self }
    }

    /// Lets simple WHERE terms become kernel filters. `format_of` finds a tracepoint by system and name.
    ///
    /// Leave this out if anything else looks at the events, such as a recording or a limit on their number.
    #[must_use]
    pub fn filter_in_kernel(self, format_of: impl Fn(&str, &str) -> Option<EventFormat>) -> Self {
        let format = |event: &TypedEvent| match &event.request().kind {
            EventKind::Tracepoint { system, name } => format_of(system, name),
            _ => None,
        };
        Self { formats: self.events.iter().map(format).collect(), ..self }
    }

    /// The event's own filter together with the query's, if the query has one for it.
    fn pushed_filter(&self, event: &TypedEvent, format: &EventFormat) -> Option<String> {
        let name = event.spec().value("alias").unwrap_or(format.name());
        let schema = Schema::new(name, Some(format), event.request().stack.is_some());
        let filter = pushdown::filter(&token::statements(&self.query), &schema, format)?;
        match &event.request().filter {
            _ if event.spec().has("exec") => None,
            None => Some(filter),
            Some(own) => Some(format!("({own}) && {filter}")).filter(|both| {
                [own, both].iter().all(|text| pushdown::runs_in_kernel(text, format))
            }),
        }
    }

    fn describe(&self, slots: &[Slot], functions: &mut Functions) -> Result<Vec<Description>> {
        let mut descriptions: Vec<Description> = Vec::new();
        for slot in slots {
            let event = &self.events[slot.request];
            let (name, format) = (short_name(event, &slot.name), slot.format.as_deref());
            let is_same = |other: &str| other.eq_ignore_ascii_case(name);
            if is_same(METADATA) || descriptions.iter().any(|other| is_same(&other.schema.name)) {
                return Err(Error::usage(format!(
                    "two tables would be named {name}; name one otherwise, as in {}//alias=NAME/",
                    slot.name
                )));
            }
            let stack = event.request().stack;
            let schema = Schema::new(name, format, stack.is_some());
            let index = event.spec().value("index");
            if let Some(index) = index.filter(|index| schema.column(index).is_none()) {
                let names: Vec<_> = schema.columns.iter().map(|column| &column.name[..]).collect();
                let names = names.join(", ");
                return Err(Error::usage(format!("index={index} is no column of {name}: {names}")));
            }
            format.into_iter().for_each(|format| functions.learn(name, format));
            descriptions.push(Description {
                schema,
                event: slot.name.clone(),
                id: format.map(EventFormat::id),
                field_count: format.map_or(0, |format| format.fields().len()),
                filter: event.request().filter.clone(),
                max_stack: stack.and_then(|stack| stack.max_depth),
                index: index.map(str::to_owned),
                functions: functions.list(name),
            });
        }
        Ok(descriptions)
    }
}

impl Bound {
    fn add(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) -> Result<()> {
        let stack = if self.wants_stack[slot.number] { cx.stack(event) } else { None };
        if self.stacks.len() > MAX_CACHED_STACKS {
            self.stacks.clear();
        }
        let stack = stack.map(|id| &self.stacks.entry(id).or_insert_with(|| spell(id, cx))[..]);
        let mut is_current = self.dropped.is_none();
        if is_current {
            self.functions.calls.observe(slot, event, cx);
        }
        self.dropped = self.dropped.map(|dropped| dropped + 1);
        if let Some((plain, filters)) = self.plain.as_mut().filter(|_| is_current) {
            plain.add(slot.number, event, stack, true)?;
            is_current = filters[slot.number].as_ref().is_none_or(|f| cx.eval(f, event) != Some(0));
        }
        self.database.add(slot.number, event, stack, is_current)
    }

    fn answer(&mut self, query: &str, report: &mut Report, cx: &mut Context<'_>) -> Result<()> {
        self.database.commit()?;
        let statements = token::statements(query);
        let names_symbols =
            statements.iter().flat_map(|s| &s.tokens).any(|t| t.may_name("ksymbol"));
        let mut run = |database: &mut Database| {
            let mut work = || {
                let answers = database.answer(&statements, &self.descriptions)?;
                database.clear().and_then(|()| database.commit()).map(|()| answers)
            };
            if !names_symbols {
                return work();
            }
            let look_up = |at| cx.environment().kernel_symbol(at).map(|(name, _)| name.to_owned());
            self.functions.with_kernel_symbols(look_up, work)
        };
        let answers = run(&mut self.database)?;
        let expected = self.plain.as_mut().map(|(plain, _)| run(plain)).transpose()?;
        self.functions.calls.clear();
        let pairs = answers.iter().zip(expected.iter().flatten());
        let differing = pairs.filter(|(got, expected)| !answer::same_rows(got, expected)).count();
        let count = answers.len();
        answers.into_iter().for_each(|table| report.push(table));
        if let Some(dropped @ 1..) = self.dropped.take() {
            cx.count_lost(dropped);
            report.note(format!(
                "the tables were full for the last {dropped} events; use a shorter -i"
            ));
        }
        if expected.is_some() {
            let mut table =
                Table::new("verify").with_columns(["queries", "differing"].map(Column::counter));
            table.push(row![count, differing]);
            report.push(table.title("verified against plain tables"));
        }
        if differing > 0 {
            return Err(Error::new(
                ErrorKind::Io,
                "an answer differs without filters and indexes; unless the query depends on chance \
                 or on an order that it does not state, this is a bug",
            ));
        }
        Ok(())
    }

    /// After one failure the database is left alone, so that the failure is told once.
    fn attempt(
        &mut self,
        cx: &mut Context<'_>,
        work: impl FnOnce(&mut Self, &mut Context<'_>) -> Result<()>,
    ) {
        if !self.has_failed
            && let Err(error) = work(self, cx)
        {
            self.has_failed = true;
            cx.fail(error);
        }
    }
}

/// A stack's functions, leaf first, as one text.
fn spell(stack: StackId, cx: &mut Context<'_>) -> Vec<u8> {
    let safe = |byte| if byte == FRAME_SEPARATOR { b':' } else { byte };
    let names =
        cx.frames(stack).into_iter().map(|frame| frame.name.into_iter().map(safe).collect());
    names.collect::<Vec<Vec<u8>>>().join(&FRAME_SEPARATOR)
}

impl Analyzer for Sql {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES
    }

    fn needs(&self, _target: &Target) -> Needs {
        let mut needs = needs_of(&self.events);
        let formats = self.formats.iter().filter(|_| self.file.is_none() && !self.verify);
        for ((request, event), format) in needs.requests.iter_mut().zip(&self.events).zip(formats) {
            let pushed = format.as_ref().and_then(|format| self.pushed_filter(event, format));
            request.filter = pushed.or(request.filter.take());
        }
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        let statements = token::statements(&self.query);
        if statements.is_empty() && (self.file.is_none() || self.verify) {
            return Err(Error::usage(
                "there is no query; give one with --query, or keep the events with --output2",
            ));
        }
        let mut functions = Functions::default();
        functions.calls = CallNames::new(slots, cx);
        let descriptions = self.describe(slots, &mut functions)?;
        Database::check(&descriptions, &functions, &statements, self.file.is_some())?;
        let database =
            Database::tuned(&descriptions, &functions, &statements, self.file.as_deref())?;
        let filter = |slot: &Slot| {
            let format = slot.format.as_deref()?;
            Expression::filter(&self.pushed_filter(&self.events[slot.request], format)?, format)
                .ok()
        };
        let plain = self.verify.then(|| Database::plain(&descriptions, &functions)).transpose()?;
        self.bound = Some(Bound {
            wants_stack: (0..slots.len())
                .map(|slot| plain.iter().chain([&database]).any(|d| d.wants_stack(slot)))
                .collect(),
            plain: plain.map(|plain| (plain, slots.iter().map(filter).collect())),
            descriptions,
            functions,
            database,
            stacks: FxHashMap::default(),
            dropped: None,
            committed_ns: 0,
            has_failed: false,
        });
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        if let Some(bound) = &mut self.bound {
            bound.attempt(cx, |bound, cx| bound.add(slot, event, cx));
        }
    }

    fn idle(&mut self, cx: &mut Context<'_>) {
        let Some(bound) = &mut self.bound else { return };
        if bound.database.current_bytes() > MAX_INTERVAL_BYTES {
            bound.dropped.get_or_insert(0);
        }
        let now_ns = cx.span().end;
        if cx.origin().live && now_ns.saturating_sub(bound.committed_ns) >= COMMIT_PERIOD_NS {
            bound.committed_ns = now_ns;
            bound.attempt(cx, |bound, _| bound.database.commit());
        }
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        self.bound.iter_mut().for_each(|bound| bound.stacks.clear());
        Some(Vec::new())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let mut report = Report::new();
        if let Some(bound) = &mut self.bound {
            bound.attempt(cx, |bound, cx| bound.answer(&self.query, &mut report, cx));
        }
        report
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        let mut report = self.tick(cx);
        if let Some(bound) =
            self.bound.take().filter(|bound| !bound.has_failed && self.file.is_some())
        {
            let total: u64 = bound.database.kept_counts().map(|(_, count)| count).sum();
            let mut table = Table::new("inserts")
                .title(format!("Total Inserts: {total}"))
                .column(Column::key("name"))
                .column(Column::counter("rows"));
            bound
                .database
                .kept_counts()
                .for_each(|(name, count)| _ = table.push(row![name, count]));
            report.push(table);
        }
        report
    }

    fn describe_state(&mut self, _cx: &mut Context<'_>) -> Option<String> {
        Some(format!("about {} bytes in tables", self.bound.as_ref()?.database.current_bytes()))
    }
}
