//! `cpu-util`: how the CPUs' time divides between programs, the kernel and guests.

use std::collections::BTreeMap;

use perfscope_core::attr::events::Software;
use perfscope_core::attr::{flag, pmu};
use perfscope_core::{
    Attr, Error, Event, EventKind, EventRequest, Exclude, Privilege, Result, Slot, Target,
};
use rustc_hash::FxHashMap;

use crate::report::{Cell, Column, Report, Table};
use crate::{Analyzer, Context, Needs, StackId, row};

const SECOND_NS: u64 = 1_000_000_000;
const LEVELS: [&str; 4] = ["user", "system", "guest_user", "guest_system"];
/// Parts of the names of the functions in which an idle CPU waits.
const WAITING: [&[u8]; 4] = [b"idle", b"halt", b"mwait", b"[kernel]"];

/// Samples the CPUs, and reports each level's share of the time. Its table is `cpu_util`.
#[derive(Debug)]
pub struct CpuUtil {
    frequency_hz: u64,
    exclude: Exclude,
    /// The time of each of `LEVELS`, by CPU.
    times_ns: BTreeMap<u32, [u64; 4]>,
    is_waiting: FxHashMap<StackId, bool>,
}

impl CpuUtil {
    /// Rare enough to cost little, and out of step with the kernel's tick.
    pub const DEFAULT_HZ: u64 = 199;

    /// Samples each CPU this often. The levels in `exclude` are null; leaving out the host or guests needs a cycle counter.
    pub fn new(frequency_hz: u64, exclude: Exclude) -> Self {
        Self { frequency_hz, exclude, times_ns: BTreeMap::new(), is_waiting: FxHashMap::default() }
    }

    /// The idle task also runs soft interrupts, and in a pid namespace all outside tasks have its id.
    fn is_idle(&mut self, event: &Event<'_>, cx: &mut Context<'_>) -> bool {
        if event.tid != 0 {
            return false;
        }
        let leaf = cx.leaf(event);
        *self.is_waiting.entry(leaf).or_insert_with(|| {
            let frames = cx.frames(leaf);
            let has = |part: &&[u8]| {
                frames.iter().any(|frame| memchr::memmem::find(&frame.name, part).is_some())
            };
            WAITING.iter().any(has)
        })
    }

    fn cells(&self, times_ns: [u64; 4], whole_ns: u64) -> Vec<Cell<'static>> {
        let Exclude { user, kernel, host, guest, .. } = self.exclude;
        let hidden = [user || host, kernel || host, user || guest, kernel || guest];
        let shown = || times_ns.into_iter().zip(hidden).map(|(ns, hidden)| (!hidden).then_some(ns));
        let busy_ns = shown().flatten().fold(0, u64::saturating_add);
        let shares =
            shown().chain([Some(busy_ns)]).map(|ns| ns.map(|ns| Cell::share(ns, whole_ns)));
        let times = shown().map(|ns| ns.map(Cell::Nanos));
        shares.chain(times).chain([Some(Cell::Nanos(busy_ns))]).map(Cell::from).collect()
    }
}

impl Analyzer for CpuUtil {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES
    }

    fn needs(&self, _target: &Target) -> Needs {
        let mut request = EventRequest::cpu_time(self.frequency_hz);
        if !self.exclude.host && !self.exclude.guest {
            request.kind = EventKind::Pmu(Box::new(Attr::from(Software::CPU_CLOCK)));
            request.label = Some("cpu-clock".into());
        }
        request.exclude = self.exclude;
        Needs::events([request])
    }

    fn bind(&mut self, slots: &[Slot], _cx: &mut Context<'_>) -> Result<()> {
        for attr in slots.iter().map(|slot| slot.attr) {
            if attr.pmu != pmu::SOFTWARE && !attr.has(flag::FREQ) {
                return Err(Error::input(
                    "cycles sampled by count do not tell time; record with -F",
                ));
            }
            self.exclude.user |= attr.has(flag::EXCLUDE_USER);
            self.exclude.kernel |= attr.has(flag::EXCLUDE_KERNEL);
            self.exclude.guest |= attr.has(flag::EXCLUDE_GUEST);
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let level = match event.privilege {
            Privilege::User => 0,
            Privilege::GuestUser => 2,
            Privilege::GuestKernel => 3,
            _ if self.is_idle(event, cx) => return,
            _ => 1,
        };
        let time_ns = match slot.attr.pmu {
            pmu::SOFTWARE => event.period,
            _ => SECOND_NS / slot.attr.sample_period.max(1),
        };
        let sum = &mut self.times_ns.entry(event.cpu).or_default()[level];
        *sum = sum.saturating_add(time_ns);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        self.is_waiting.clear();
        Some(Vec::new())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let span_ns = cx.span().end.saturating_sub(cx.span().start);
        let mut times_ns = std::mem::take(&mut self.times_ns);
        crate::machine::watched_cpus(cx).for_each(|cpu| _ = times_ns.entry(cpu).or_default());
        let names = || LEVELS.into_iter().chain(["busy"]);
        let mut table = Table::new("cpu_util")
            .column(Column::key("cpu"))
            .with_columns(names().map(|name| Column::gauge(format!("{name}_share")).heading(name)))
            .with_columns(
                names().map(|name| Column::counter(format!("{name}_ns")).hidden_in_text()),
            )
            .column(Column::gauge("cpus_busy"));
        let mut push = |cpu: Cell<'static>, times_ns, cpus: usize| {
            let cells = self.cells(times_ns, span_ns.saturating_mul(cpus as u64));
            let busy = cells[LEVELS.len()].as_f64().map(|share| share * cpus as f64);
            table.push([row![cpu], cells, row![busy]].concat());
        };
        // Samples that were recorded without their CPU would leave every CPU looking idle.
        let knows_cpus = !times_ns.contains_key(&Event::UNKNOWN);
        let (mut all, mut cpus) = ([0u64; 4], 0);
        for (cpu, times_ns) in times_ns {
            all = std::array::from_fn(|level| all[level].saturating_add(times_ns[level]));
            cpus += usize::from(cpu != Event::UNKNOWN);
            if knows_cpus {
                push(cpu.into(), times_ns, 1);
            }
        }
        push("all".into(), all, cpus.max(1));
        Report::new().with(table)
    }
}
