//! `misc`: what the kernel tells of changes to itself.

use perfscope_core::attr::events::Software;
use perfscope_core::attr::flag;
use perfscope_core::{Attr, Event, EventRequest, Notice, Result, SideBand, Slot, Target};

use crate::report::{Cell, Column, Report, Table};
use crate::{Analyzer, Context, Needs, row};

/// `PERF_RECORD_BPF_EVENT`, `PERF_RECORD_CGROUP` and `PERF_RECORD_TEXT_POKE`.
const BPF_EVENT: u32 = 18;
const CGROUP: u32 = 19;
const TEXT_POKE: u32 = 20;
const HEADER_SIZE: usize = 8;
/// Each kind of record, the bit that asks for it, and the Linux version that brought it.
const KINDS: [(&str, u64, &str); 3] = [
    ("bpf", flag::BPF_EVENT, "5.1"),
    ("cgroup", flag::CGROUP, "5.7"),
    ("text_poke", flag::TEXT_POKE, "5.9"),
];

/// Prints new kernel symbols, BPF programs, cgroups and patches to kernel code, as rows of the table `change`.
#[derive(Debug)]
pub struct KernelChanges {
    schema: Table,
}

impl Default for KernelChanges {
    fn default() -> Self {
        let columns = [("time_ns", 16), ("kind", 9), ("action", 7), ("address", 18), ("bytes", 6)];
        let columns = columns.into_iter().chain([("id", 8), ("name", 0), ("detail", 0)]);
        let columns = columns.map(|(name, width)| Column::detail(name).width(width));
        Self { schema: Table::new("change").with_columns(columns) }
    }
}

#[derive(Default)]
struct Change {
    kind: &'static str,
    action: &'static str,
    address: Option<u64>,
    bytes: Option<u32>,
    id: Option<u64>,
    name: Option<Vec<u8>>,
    detail: Option<String>,
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn take<const N: usize>(body: &mut &[u8]) -> Option<[u8; N]> {
    body.split_off(..N)?.try_into().ok()
}

impl Change {
    fn of(record: &SideBand<'_>) -> Option<Self> {
        let (kind, body) = match *record {
            SideBand::KernelSymbol { address, len, name, removed } => {
                let action = if removed { "remove" } else { "add" };
                let (address, bytes, name) = (Some(address), Some(len), Some(name.into()));
                return Some(Self {
                    kind: "symbol",
                    action,
                    address,
                    bytes,
                    name,
                    ..Self::default()
                });
            }
            SideBand::Other { kind, record } => (kind, &mut record.get(HEADER_SIZE..)?),
            _ => return None,
        };
        let mut change = Self::default();
        match kind {
            BPF_EVENT => {
                let (action, _flags) = (u16::from_ne_bytes(take(body)?), take::<2>(body)?);
                change.kind = "bpf";
                change.action = ["unknown", "load", "unload"].get(usize::from(action))?;
                change.id = Some(u32::from_ne_bytes(take(body)?).into());
                change.detail = Some(format!("tag {}", hex(&take::<8>(body)?)));
            }
            CGROUP => {
                (change.kind, change.action) = ("cgroup", "add");
                change.id = Some(u64::from_ne_bytes(take(body)?));
                change.name = body.split(|&byte| byte == 0).next().map(Into::into);
            }
            TEXT_POKE => {
                (change.kind, change.action) = ("text_poke", "patch");
                change.address = Some(u64::from_ne_bytes(take(body)?));
                let [old, new] = [take(body)?, take(body)?].map(u16::from_ne_bytes);
                change.bytes = Some(old.max(new).into());
                let (old, new) = (body.split_off(..old.into())?, body.split_off(..new.into())?);
                change.detail = Some(format!("{} -> {}", hex(old), hex(new)));
            }
            _ => return None,
        }
        Some(change)
    }
}

impl Analyzer for KernelChanges {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES
    }

    fn needs(&self, _target: &Target) -> Needs {
        // The kernel sends nothing to an event that asks for cgroups alone. So one event asks for all that it can.
        let request = |last: usize| {
            let mut attr = Attr::from(Software::DUMMY);
            attr.flags = KINDS[..=last].iter().map(|kind| kind.1).sum();
            EventRequest::pmu(KINDS[last].0, attr).fallback()
        };
        // Symbols come with the mappings.
        let mut needs = Needs::events((0..KINDS.len()).rev().map(request));
        needs.mappings = true;
        needs
    }

    fn bind(&mut self, _slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        for (name, bit, version) in KINDS {
            if !cx.catalog().events.iter().any(|event| event.attr.has(bit)) {
                cx.notice(Notice::new(
                    "event_missing",
                    match cx.origin().live {
                        true => {
                            format!(
                                "this kernel gives no {name} records; they need Linux {version}"
                            )
                        }
                        false => format!("{name} records were not asked for in this recording"),
                    },
                ));
            }
        }
        Ok(())
    }

    fn event(&mut self, _slot: &Slot, _event: &Event<'_>, _cx: &mut Context<'_>) {}

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        // What was there before the run has the time 0.
        let Some(change) = Change::of(record).filter(|_| time_ns > 0) else { return };
        let Change { kind, action, address, bytes, id, name, detail } = change;
        let name = name.or_else(|| {
            let location = cx.symbolizer().locate_kernel(address?);
            let frames = cx.symbolizer().resolve(location);
            Some(format!("{}+{:#x}", frames.function().name()?, frames.function().offset()).into())
        });
        let address = address.map(Cell::Address);
        let cells = row![Cell::Time(time_ns), kind, action, address, bytes, id, name, detail];
        cx.print_row(&self.schema, &cells);
    }

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        Report::new()
    }
}
