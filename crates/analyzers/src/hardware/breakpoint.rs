//! `breakpoint`: who touches an address.

use perfscope_core::attr::{pmu, sample};
use perfscope_core::{Attr, Error, Event, EventRequest, Result, Slot, StackRequest, Target};
use perfscope_tracefs::{Expression, Input, Scope};
use rustc_hash::FxHashMap;

use super::{Access, Watchpoint};
use crate::machine::KernelMemory;
use crate::report::{Cell, Column, Report, Table};
use crate::stack_counts::StackCounts;
use crate::{Analyzer, Context, Decoration, HeldEvent, Needs, StackId, TaskName, row};

/// The sixteen general registers of x86-64, as a `sample_regs_intr` mask.
pub(super) const REGISTERS: u64 = 0x00ff_00ff;
const IS_X86: bool = cfg!(any(target_arch = "x86", target_arch = "x86_64"));
/// The two samples of one trap are not further apart than this.
const TWIN_NS: u64 = 50_000_000;

/// A write whose value is known.
#[derive(Clone, Copy, Debug)]
pub(super) struct Store {
    pub(super) address: u64,
    pub(super) len: u64,
    pub(super) data: u64,
}

/// Prints each hit of some hardware breakpoints, and counts them in the table `breakpoint`.
///
/// With the feature `disassemble`, a hit by a plain x86-64 move shows the value that it wrote.
#[derive(Debug, Default)]
pub struct Breakpoints {
    points: Vec<Watchpoint>,
    stacks: bool,
    filter: Option<Expression>,
    kernel: Option<KernelMemory>,
    #[cfg(feature = "disassemble")]
    stores: super::store::Stores,
    /// The attr and the hits of each point.
    hits: Vec<(Attr, u64)>,
    /// x86 cannot trap reads alone. There a second breakpoint traps the writes, and the two samples of a write cancel.
    has_twin: Vec<bool>,
    /// By point and thread, a sample that waits for its twin, and whether it is the write's.
    waiting: FxHashMap<(usize, u32), (HeldEvent, bool)>,
    untested: u64,
    by_stack: StackCounts,
}

impl Breakpoints {
    /// Watches `points`, whose addresses must be known unless the source is a recording.
    pub fn new(points: Vec<Watchpoint>) -> Self {
        Self { points, ..Self::default() }
    }

    /// Takes a stack with each hit.
    #[must_use]
    pub fn stacks(self, stacks: bool) -> Self {
        Self { stacks, ..self }
    }

    /// Where to read the kernel's code, to learn what it writes.
    #[must_use]
    pub fn kernel_code(self, kernel: Option<KernelMemory>) -> Self {
        Self { kernel, ..self }
    }

    /// Keeps only the writes for which an expression over the variable `data` holds.
    pub fn filter(self, source: &str) -> Result<Self> {
        if self.points.iter().any(|point| matches!(point.access, Access::Read | Access::Execute)) {
            return Err(Error::usage("the filter tests the value written, so it needs :w or :rw"));
        }
        let filter = Expression::compile(source, &Scope::empty().with_variable("data"))?;
        Ok(Self { filter: Some(filter), ..self })
    }

    fn store(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) -> Option<Store> {
        #[cfg(feature = "disassemble")]
        return self.stores.find(slot, event, self.kernel.as_mut(), cx);
        #[cfg(not(feature = "disassemble"))]
        return (slot, event, cx, &self.kernel, None).4;
    }

    fn count(&mut self, point: usize, task: TaskName, stack: Option<StackId>) {
        self.hits[point].1 += 1;
        if let Some(stack) = stack.filter(|_| self.stacks) {
            self.by_stack.add(task, stack, 1);
        }
    }

    fn release(&mut self, point: usize, (held, is_write): (HeldEvent, bool), cx: &mut Context<'_>) {
        if !is_write {
            let symbol = symbol(held.stack, cx);
            cx.print_held(&held, Decoration::default().extra(&columns(symbol, None)));
            self.count(point, held.name, held.stack);
        }
    }

    fn release_before(&mut self, time_ns: u64, cx: &mut Context<'_>) {
        let mut due: Vec<_> =
            self.waiting.extract_if(|_, (held, _)| held.time_ns < time_ns).collect();
        due.sort_by_key(|(_, (held, _))| held.time_ns);
        due.into_iter().for_each(|((point, _), waiting)| self.release(point, waiting, cx));
    }
}

fn symbol(stack: Option<StackId>, cx: &mut Context<'_>) -> Option<Vec<u8>> {
    let mut leaf = None;
    cx.visit_frames(stack?, &mut |frame| _ = leaf.get_or_insert_with(|| frame.name.to_vec()));
    leaf.filter(|name| !name.is_empty())
}

fn columns(symbol: Option<Vec<u8>>, store: Option<Store>) -> [(&'static str, Cell<'static>); 4] {
    [
        ("symbol", symbol.into()),
        ("data", store.map(|store| store.data).into()),
        ("data_bytes", store.map(|store| store.len).into()),
        ("data_address", store.map(|store| Cell::Address(store.address)).into()),
    ]
}

impl Analyzer for Breakpoints {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.events(true)
    }

    fn needs(&self, _target: &Target) -> Needs {
        let request = |point: &Watchpoint, name: &str, access: Access| {
            let mut attr = Attr::new(pmu::BREAKPOINT, 0);
            (attr.config1, attr.config2, attr.bp_type) = (point.address, point.len, access as u32);
            attr.sample_type = sample::ADDR;
            if cfg!(target_arch = "x86_64")
                && matches!(point.access, Access::Write | Access::ReadWrite)
            {
                attr.sample_type |= sample::REGS_INTR;
                attr.sample_regs_intr = REGISTERS;
            }
            EventRequest::pmu(name, attr)
        };
        let (mut needs, mut twins) = (Needs::default(), Vec::new());
        for point in &self.points {
            let has_twin = IS_X86 && point.access == Access::Read;
            let access = if has_twin { Access::ReadWrite } else { point.access };
            let stack = self.stacks.then(StackRequest::default);
            needs.requests.push(request(point, &point.name, access).with_stack(stack));
            twins.extend(
                has_twin.then(|| request(point, &format!("{}:writes", point.name), Access::Write)),
            );
        }
        needs.requests.extend(twins);
        needs
    }

    fn bind(&mut self, slots: &[Slot], _cx: &mut Context<'_>) -> Result<()> {
        if slots.len() != self.needs(&Target::machine()).requests.len() {
            return Err(Error::input(
                "the recording has several breakpoints there; name one as it does",
            ));
        }
        self.hits = slots[..self.points.len()].iter().map(|slot| (slot.attr, 0)).collect();
        self.has_twin =
            self.points.iter().map(|point| IS_X86 && point.access == Access::Read).collect();
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let twin = slot.request.checked_sub(self.points.len());
        let twinned = |nth| (0..self.points.len()).filter(|&point| self.has_twin[point]).nth(nth);
        let point = twin.and_then(twinned).unwrap_or(slot.request);
        if self.has_twin[point] {
            match self.waiting.remove(&(point, event.tid)) {
                Some((held, is_write))
                    if is_write != twin.is_some() && held.as_event().ip == event.ip =>
                {
                    return;
                }
                Some(earlier) => self.release(point, earlier, cx),
                None => {}
            }
            let mut held = HeldEvent::default();
            cx.hold(slot, event, &mut held);
            self.waiting.insert((point, event.tid), (held, twin.is_some()));
            return;
        }
        let store = self.store(slot, event, cx);
        if let Some(filter) = &self.filter {
            let verdict = store.and_then(|store| {
                let data = [store.data as i64];
                let input = Input::new(&[]).cpu(event.cpu).pid(event.pid as i32).variables(&data);
                filter.eval(&input, cx.environment()).ok()
            });
            self.untested += u64::from(verdict.is_none());
            if verdict.unwrap_or(0) == 0 {
                return;
            }
        }
        let leaf = cx.leaf(event);
        let extra = columns(symbol(Some(leaf), cx), store);
        cx.print_event(slot, event, Decoration::default().extra(&extra));
        let stack = cx.slot_stack(slot, event);
        self.count(point, cx.task_name(event.tid), stack);
    }

    fn idle(&mut self, cx: &mut Context<'_>) {
        self.release_before(cx.span().end.saturating_sub(TWIN_NS), cx);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        let waiting = self.waiting.values().filter_map(|(held, _)| held.stack);
        Some(waiting.chain(self.by_stack.stacks()).collect())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let mut table = Table::new("breakpoint")
            .with_columns([Column::key("breakpoint"), Column::detail("address")])
            .column(Column::counter("hits"));
        for (point, (attr, hits)) in self.points.iter().zip(&mut self.hits) {
            table.push(row![&point.name, Cell::Address(attr.config1), std::mem::take(hits)]);
        }
        if let untested @ 1.. = std::mem::take(&mut self.untested) {
            table.note(format!(
                "{untested} more hits were left out: the value written is not known, or the filter failed on it"
            ));
        }
        let profile = self.by_stack.take("hits", cx);
        Report::new().with(table).with(profile)
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.release_before(u64::MAX, cx);
        self.tick(cx)
    }
}
