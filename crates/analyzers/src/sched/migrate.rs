//! `sched-migrate`: tasks that move between CPUs, and whether their caches follow.

use std::collections::BTreeMap;

use perfscope_core::{Event, Loss, Result, Slot, StackRequest, Target};
use rustc_hash::FxHashMap;

use super::Caches;
use crate::report::{Cell, Column, Profile, Report, Table, Unit};
use crate::task_model::{Gaps, MigrateFields};
use crate::{Analyzer, Context, Decoration, Needs, StackId, TaskName, row};

/// Past this many names, or stacks, in one report, the rest share a row.
const MAX_KEYS: usize = 1 << 16;
const ROWS_IN_TEXT: usize = 15;

/// How many migrations there were, and how many of them kept each cache, where that is known.
#[derive(Clone, Copy, Debug, Default)]
struct Moves {
    count: u64,
    kept: [Option<u64>; 2],
}

impl Moves {
    fn add(&mut self, shared: [Option<bool>; 2]) {
        for (kept, shared) in self.kept.iter_mut().zip(shared) {
            let before = if self.count == 0 { Some(0) } else { *kept };
            *kept = before.zip(shared).map(|(before, shared)| before + u64::from(shared));
        }
        self.count += 1;
    }

    fn columns() -> [Column; 5] {
        [
            Column::counter("count"),
            Column::counter("same_llc"),
            Column::gauge("same_llc_share").heading("%"),
            Column::counter("same_l2"),
            Column::gauge("same_l2_share").heading("%"),
        ]
    }

    fn cells(self) -> Vec<Cell<'static>> {
        let [llc, l2] = self.kept;
        let share = |kept: Option<u64>| kept.map(|kept| Cell::share(kept, self.count));
        row![self.count, llc, share(llc), l2, share(l2)]
    }
}

/// Counts migrations in all (`migration`), by task name (`migration_task`) and by pair of CPUs (`migration_route`).
#[derive(Debug, Default)]
pub struct Migrations {
    caches: Caches,
    filter: Option<String>,
    detail: bool,
    with_stacks: bool,
    fields: Option<MigrateFields>,
    all: Moves,
    names: BTreeMap<TaskName, Moves>,
    routes: BTreeMap<(u32, u32), Moves>,
    stacks: FxHashMap<(Option<TaskName>, StackId), u64>,
    gaps: Gaps,
}

impl Migrations {
    /// Locality is left empty unless `caches` are those of the machine that the events come from.
    pub fn new(caches: Caches) -> Self {
        Self { caches, ..Self::default() }
    }

    /// Counts only the `sched_migrate_task` events that pass this filter.
    #[must_use]
    pub fn filter(self, filter: Option<String>) -> Self {
        Self { filter, ..self }
    }

    /// Prints each migration, with the nearest cache that the two CPUs share.
    #[must_use]
    pub fn detail(self, detail: bool) -> Self {
        Self { detail, ..self }
    }

    /// Takes the stacks that move tasks, for a profile and for [`detail`](Self::detail).
    #[must_use]
    pub fn stacks(self, with_stacks: bool) -> Self {
        Self { with_stacks, ..self }
    }
}

impl Analyzer for Migrations {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.stacks().events(self.detail)
    }

    fn needs(&self, _target: &Target) -> Needs {
        let mut stack = StackRequest::default();
        stack.user = false;
        let mut request = MigrateFields::request().with_stack(self.with_stacks.then_some(stack));
        request.filter.clone_from(&self.filter);
        Needs::events([request])
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        if !self.caches.describe(cx.origin()) {
            self.caches = Caches::default();
        }
        for slot in slots {
            self.fields = Some(MigrateFields::new(slot.require_format()?)?);
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let Some(fields) = self.fields else { return };
        let Some((from, to)) = fields.route(event) else { return };
        let target = cx.target();
        let on_its_cpus = target.has_cpu(from) || target.has_cpu(to);
        if !(on_its_cpus && target.has_field_pid(fields.task.tid(event))) {
            return;
        }
        let shared =
            [self.caches.share_last_level(from, to), self.caches.share_second_level(from, to)];
        let mut name = TaskName::new(fields.task.name(event));
        if self.names.len() >= MAX_KEYS && !self.names.contains_key(&name) {
            name = TaskName::new(b"[other]");
        }
        self.all.add(shared);
        self.names.entry(name).or_default().add(shared);
        self.routes.entry((from, to)).or_default().add(shared);
        if let Some(stack) = cx.slot_stack(slot, event) {
            let name = (self.stacks.len() < MAX_KEYS).then_some(name);
            *self.stacks.entry((name, stack)).or_default() += 1;
        }
        if self.detail {
            let nearest = match shared {
                [_, Some(true)] => Some("L2"),
                [Some(true), _] => Some("LLC"),
                [Some(false), _] => Some("none"),
                [None, _] => None,
            };
            let extra = [("shared_cache", nearest.into())];
            cx.print_event(slot, event, Decoration::default().extra(&extra));
        }
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        self.gaps.add(loss, cx.span().start);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        Some(self.stacks.keys().map(|&(_, stack)| stack).collect())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let moves = std::mem::take(&mut self.all);
        let mut all = Table::new("migration").with_columns(Moves::columns());
        all.push(moves.cells());
        if moves.count > 0 && moves.kept[0].is_none() {
            all.note("which of these CPUs share a cache is not known");
        }
        let keyed = |name, keys: &[&'static str]| {
            let keys = keys.iter().map(|&key| Column::key(key));
            Table::new(name).top(ROWS_IN_TEXT).with_columns(keys).with_columns(Moves::columns())
        };
        let mut names = keyed("migration_task", &["comm"]);
        for (name, moves) in std::mem::take(&mut self.names) {
            names.push([row![name], moves.cells()].concat());
        }
        let mut routes = keyed("migration_route", &["from_cpu", "to_cpu"]);
        for ((from, to), moves) in std::mem::take(&mut self.routes) {
            routes.push([row![from, to], moves.cells()].concat());
        }
        names.sort_descending("count");
        routes.sort_descending("count");
        let mut report = self.gaps.take(&cx.span()).report([all, names, routes]);
        if self.with_stacks {
            let mut profile = Profile::new("Migrations", Unit::Count);
            let stacks = self.stacks.drain().map(|((name, stack), count)| (name, stack, count));
            cx.add_stacks(&mut profile, stacks);
            report.push(profile);
        }
        report
    }
}
