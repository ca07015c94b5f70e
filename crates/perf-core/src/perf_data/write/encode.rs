//! Events and side-band records as the kernel would have written them.

use crate::attr::{branch, flag, read, sample};
use crate::perf_data::fields::Put;
use crate::record::{Header, kind};
use crate::{Attr, Catalog, Event, Mapping, Privilege, SideBand};

/// What every sample that we write begins with. Other records end in the tid, time, id and CPU.
const ALWAYS: u64 =
    sample::IP | sample::TID | sample::TIME | sample::ID | sample::CPU | sample::PERIOD;
/// What else an [`Event`] and its details can give back.
const KEPT: u64 = sample::CALLCHAIN
    | sample::RAW
    | sample::BRANCH_STACK
    | sample::REGS_USER
    | sample::STACK_USER
    | sample::WEIGHT
    | sample::WEIGHT_STRUCT
    | sample::DATA_SRC
    | sample::REGS_INTR
    | sample::PHYS_ADDR;
/// A record's size is a 16-bit multiple of 8.
const MAX_RECORD: usize = 65_528;
const MISC_KERNEL: u16 = 1;
const MISC_USER: u16 = 2;
const MISC_DATA_EXEC_OR_OUT: u16 = 1 << 13;
const MISC_BUILD_ID_OR_PREEMPTED: u16 = 1 << 14;

/// How one event is stored.
#[derive(Debug)]
pub(super) struct Stored {
    pub(super) attr: Attr,
    /// One id stands for all the event's descriptors.
    pub(super) id: u64,
    /// Where the id is, if the source's records can be copied with nothing else changed.
    copied_id_at: Option<usize>,
}

pub(super) fn plan(catalog: &Catalog) -> Vec<Stored> {
    // perf finds the id at one place in all samples, and the address comes before it.
    let address = catalog.events.iter().fold(0, |bits, event| bits | event.attr.sample_type);
    let address = address & sample::ADDR;
    let stored = catalog.events.iter().zip(1..).map(|(event, id)| {
        let mut attr = event.attr;
        attr.sample_type = ALWAYS | address | attr.sample_type & KEPT;
        attr.sample_type |= if event.format.is_some() { sample::RAW } else { 0 };
        (attr.read_format, attr.sample_period) = (read::ID, attr.sample_period.max(1));
        attr.flags |= flag::SAMPLE_ID_ALL;
        if id == 1 {
            attr.flags |= flag::MMAP | flag::MMAP2 | flag::BUILD_ID | flag::COMM | flag::TASK;
        }
        let id_at = Header::SIZE + if address == 0 { 24 } else { 32 };
        let copied_id_at = (attr.sample_type == event.attr.sample_type).then_some(id_at);
        if copied_id_at.is_none() {
            attr.branch_sample_type &= !(branch::HW_INDEX | branch::COUNTERS);
        }
        Stored { attr, id, copied_id_at }
    });
    stored.collect()
}

impl Stored {
    #[inline]
    pub(super) fn put_sample(&self, event: &Event<'_>, out: &mut Vec<u8>) -> Option<()> {
        let Some((record, id_at)) = event.record().zip(self.copied_id_at) else {
            return self.build_sample(event, out);
        };
        let id_at = out.len() + id_at;
        out.bytes(record).get_mut(id_at..id_at + 8)?.copy_from_slice(&self.id.to_ne_bytes());
        Some(())
    }

    /// A thread's count, from a `PERF_RECORD_READ` of this event.
    pub(super) fn put_count(
        &self,
        record: &[u8],
        stamp: &Event<'_>,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        let ids_and_count = record.get(Header::SIZE..Header::SIZE + 16)?;
        out.record(kind::READ, 0, |out| {
            out.bytes(ids_and_count).u64(self.id);
            out.u32(stamp.pid).u32(stamp.tid).words([stamp.time_ns, self.id]).u32(stamp.cpu).u32(0)
        })
    }

    fn build_sample(&self, event: &Event<'_>, out: &mut Vec<u8>) -> Option<()> {
        let misc = match event.privilege {
            Privilege::Unknown => 0,
            Privilege::Kernel => MISC_KERNEL,
            Privilege::User => MISC_USER,
            Privilege::Hypervisor => 3,
            Privilege::GuestKernel => 4,
            Privilege::GuestUser => 5,
        };
        let (has, details) = (|bits| self.attr.samples(bits), event.details());
        let start = out.len();
        out.record(kind::SAMPLE, misc, |out| {
            out.u64(event.ip).u32(event.pid).u32(event.tid).u64(event.time_ns);
            out.words(has(sample::ADDR).then_some(event.address));
            out.u64(self.id).u32(event.cpu).u32(0).u64(event.period);
            if has(sample::CALLCHAIN) {
                out.u64(event.callchain.len() as u64).bytes(event.callchain.as_bytes());
            }
            if has(sample::RAW) {
                let size = (event.payload.len() + 4).next_multiple_of(8) - 4;
                out.u32(size as u32)
                    .bytes(event.payload)
                    .bytes(&[0; 8][..size - event.payload.len()]);
            }
            if has(sample::BRANCH_STACK) {
                out.u64(details.branches.len() as u64 / 3).bytes(details.branches.as_bytes());
            }
            if has(sample::REGS_USER) {
                let abi = if details.user_is_32_bit { 1 } else { 2 };
                out.u64(if details.user_registers.is_empty() { 0 } else { abi });
                out.bytes(details.user_registers.as_bytes());
            }
            if has(sample::STACK_USER) {
                // The kernel cuts the copy to fill its own record, and ours may have more fields.
                let later = sample::WEIGHT
                    | sample::WEIGHT_STRUCT
                    | sample::DATA_SRC
                    | sample::REGS_INTR
                    | sample::PHYS_ADDR;
                let words_to_come = 2
                    + (self.attr.sample_type & later).count_ones() as usize
                    + details.interrupt_registers.len();
                let room = MAX_RECORD.saturating_sub(out.len() - start + 8 * words_to_come);
                let stack = details.user_stack.get(..room).unwrap_or(details.user_stack);
                let size = stack.len().next_multiple_of(8);
                out.u64(size as u64).bytes(stack).bytes(&[0; 8][..size - stack.len()]);
                out.words((size > 0).then_some(stack.len() as u64));
            }
            out.words(has(sample::WEIGHT | sample::WEIGHT_STRUCT).then_some(details.weight));
            out.words(has(sample::DATA_SRC).then_some(details.data_source));
            if has(sample::REGS_INTR) {
                out.u64(if details.interrupt_registers.is_empty() { 0 } else { 2 });
                out.bytes(details.interrupt_registers.as_bytes());
            }
            out.words(has(sample::PHYS_ADDR).then_some(details.physical_address))
        })
    }
}

/// `struct sample_id`. Id 0 means the first event.
fn trailer(out: &mut Vec<u8>, (pid, tid): (u32, u32), time_ns: u64, cpu: u32) -> &mut Vec<u8> {
    out.u32(pid).u32(tid).u64(time_ns).u64(0).u32(cpu).u32(0)
}

pub(super) fn put_lost(time_ns: u64, cpu: u32, count: u64, out: &mut Vec<u8>) -> Option<()> {
    out.record(kind::LOST, 0, |out| trailer(out.words([1, count]), (0, 0), time_ns, cpu))
}

/// Memberships, what is under way and records of other types have no form here, and are left out.
pub(super) fn put_side_band(time_ns: u64, record: &SideBand<'_>, out: &mut Vec<u8>) -> Option<()> {
    let bit = |wanted: bool, bit: u16| if wanted { bit } else { 0 };
    match *record {
        SideBand::Name { pid, tid, name, exec } => {
            out.record(kind::COMM, bit(exec, MISC_DATA_EXEC_OR_OUT), |out| {
                trailer(out.u32(pid).u32(tid).padded(name), (pid, tid), time_ns, 0)
            })
        }
        SideBand::Map(mapping) => put_mapping(time_ns, &mapping, out),
        SideBand::Fork { pid, tid, parent_pid, parent_tid } => out.record(kind::FORK, 0, |out| {
            out.u32(pid).u32(parent_pid).u32(tid).u32(parent_tid).u64(time_ns);
            trailer(out, (parent_pid, parent_tid), time_ns, 0)
        }),
        SideBand::Exit { pid, tid } => out.record(kind::EXIT, 0, |out| {
            trailer(out.u32(pid).u32(pid).u32(tid).u32(pid).u64(time_ns), (pid, tid), time_ns, 0)
        }),
        SideBand::Switch { pid, tid, cpu, out: leaves, preempted, other_tid } => {
            let kind = if other_tid.is_some() { kind::SWITCH_CPU_WIDE } else { kind::SWITCH };
            let misc =
                bit(leaves, MISC_DATA_EXEC_OR_OUT) | bit(preempted, MISC_BUILD_ID_OR_PREEMPTED);
            out.record(kind, misc, |out| {
                if let Some(other) = other_tid {
                    out.u32(Event::UNKNOWN).u32(other);
                }
                trailer(out, (pid, tid), time_ns, cpu)
            })
        }
        SideBand::KernelSymbol { address, len, name, removed } => {
            const BPF: u16 = 1;
            const OUT_OF_LINE: u16 = 2;
            let class = if name.starts_with(b"bpf_") { BPF } else { OUT_OF_LINE };
            out.record(kind::KSYMBOL, 0, |out| {
                out.u64(address).u32(len).u16(class).u16(removed.into()).padded(name);
                trailer(out, (0, 0), time_ns, 0)
            })
        }
        SideBand::Throttle { started } => {
            let kind = if started { kind::THROTTLE } else { kind::UNTHROTTLE };
            out.record(kind, 0, |out| trailer(out.words([time_ns, 1, 1]), (0, 0), time_ns, 0))
        }
        // BPF programs, cgroups and text pokes are read from the front, so the old trailer is only padding.
        SideBand::Other { kind: kind @ 18..=20, record } if record.len().is_multiple_of(8) => {
            let body = record.get(Header::SIZE..)?;
            out.record(kind, 0, |out| trailer(out.bytes(body), (0, 0), time_ns, 0))
        }
        SideBand::LanguageFrame(_)
        | SideBand::Membership { .. }
        | SideBand::UnderWay(_)
        | SideBand::Other { .. } => Some(()),
    }
}

/// A build id's 24 bytes: `len_at` is where its length goes, and the id follows or precedes it.
pub(super) fn build_id_field(id: &[u8], id_at: usize, len_at: usize) -> [u8; 24] {
    let (id, mut field) = (&id[..id.len().min(20)], [0; 24]);
    field[id_at..][..id.len()].copy_from_slice(id);
    field[len_at] = id.len() as u8;
    field
}

fn put_mapping(time_ns: u64, mapping: &Mapping<'_>, out: &mut Vec<u8>) -> Option<()> {
    let &Mapping { pid, tid, start, len, file_offset, path, inode, build_id, executable, .. } =
        mapping;
    let mut misc = if pid == Event::UNKNOWN { MISC_KERNEL } else { MISC_USER };
    misc |= if executable { 0 } else { MISC_DATA_EXEC_OR_OUT };
    misc |= if build_id.is_some() { MISC_BUILD_ID_OR_PREEMPTED } else { 0 };
    let protection = libc::PROT_READ | if executable { libc::PROT_EXEC } else { libc::PROT_WRITE };
    out.record(kind::MMAP2, misc, |out| {
        out.u32(pid).u32(tid).words([start, len, file_offset]);
        let (major, minor, inode) = inode.unwrap_or_default();
        match build_id {
            Some(id) => out.bytes(&build_id_field(id, 4, 0)),
            None => out.u32(major).u32(minor).words([inode, mapping.inode_generation.unwrap_or(0)]),
        };
        out.u32(protection as u32).u32(libc::MAP_PRIVATE as u32).padded(path);
        trailer(out, (pid, tid), time_ns, 0)
    })
}
