//! The records that are not samples.

use super::cursor::Cursor;
use super::{Header, Record, SampleLayout, Trailer, kind};
use crate::attr::flag;
use crate::{Event, Mapping, SideBand};

/// This bit of `misc` means data for a mapping, exec for a name, and leaving for a switch.
const MISC_DATA_EXEC_OR_OUT: u16 = 1 << 13;
/// This one means a build id for a mapping, and preemption for a switch.
const MISC_BUILD_ID_OR_PREEMPTED: u16 = 1 << 14;

pub(super) fn decode<'a>(
    record: &'a [u8],
    header: Header,
    writer: &SampleLayout,
) -> Option<Record<'a>> {
    let trailer = Trailer::of(writer);
    let from_end = |back: Option<usize>| {
        Cursor(back.and_then(|back| record.get(record.len().checked_sub(back)?..)).unwrap_or(&[]))
    };
    let cpu = from_end(trailer.cpu_back).u32().unwrap_or(Event::UNKNOWN);
    let first_flag = header.misc & MISC_DATA_EXEC_OR_OUT != 0;
    let second_flag = header.misc & MISC_BUILD_ID_OR_PREEMPTED != 0;
    let mut body = Cursor(record.get(Header::SIZE..)?);

    Some(Record::SideBand(match header.kind {
        kind::LOST | kind::LOST_SAMPLES => {
            body.words((header.kind == kind::LOST).into())?;
            return Some(Record::Lost { count: body.u64()?, cpu });
        }
        kind::MMAP | kind::MMAP2 => {
            let (pid, tid, start, len, file_offset) =
                (body.u32()?, body.u32()?, body.u64()?, body.u64()?, body.u64()?);
            let mut mapping = Mapping {
                pid,
                tid,
                start,
                len,
                file_offset,
                executable: !first_flag,
                ..Mapping::default()
            };
            if header.kind == kind::MMAP2 {
                let identity = body.bytes(24)?;
                // Some kernels leak the build id bit from one tracer's records into another's, and
                // the ones that perf makes up have no inode.
                let has_build_id = second_flag
                    && (writer.attr.has(flag::BUILD_ID) || looks_like_build_id(identity));
                if has_build_id {
                    mapping.build_id =
                        identity.get(4..4 + usize::from(identity[0])).filter(|id| !id.is_empty());
                } else {
                    let mut identity = Cursor(identity);
                    mapping.inode = Some((identity.u32()?, identity.u32()?, identity.u64()?))
                        .filter(|id| id.2 != 0);
                    mapping.inode_generation = identity.u64().filter(|&generation| generation != 0);
                }
                let _protection_and_flags = body.u64()?;
            }
            SideBand::Map(Mapping { path: body.text(), ..mapping })
        }
        kind::COMM => SideBand::Name {
            pid: body.u32()?,
            tid: body.u32()?,
            name: body.text(),
            exec: first_flag,
        },
        kind::FORK => SideBand::Fork {
            pid: body.u32()?,
            parent_pid: body.u32()?,
            tid: body.u32()?,
            parent_tid: body.u32()?,
        },
        kind::EXIT => {
            let (pid, _parent_pid, tid) = (body.u32()?, body.u32()?, body.u32()?);
            SideBand::Exit { pid, tid }
        }
        kind::THROTTLE | kind::UNTHROTTLE => {
            SideBand::Throttle { started: header.kind == kind::THROTTLE }
        }
        kind::SWITCH | kind::SWITCH_CPU_WIDE => {
            let other_tid =
                if header.kind == kind::SWITCH { None } else { Some((body.u32()?, body.u32()?).1) };
            let mut task = from_end(trailer.tid_back);
            let (pid, tid) =
                (task.u32().unwrap_or(Event::UNKNOWN), task.u32().unwrap_or(Event::UNKNOWN));
            SideBand::Switch { pid, tid, cpu, out: first_flag, preempted: second_flag, other_tid }
        }
        kind::KSYMBOL => {
            let (address, len, _type) = (body.u64()?, body.u32()?, body.array::<2>()?);
            let removed = u16::from_ne_bytes(body.array()?) & 1 != 0;
            SideBand::KernelSymbol { address, len, name: body.text(), removed }
        }
        kind => SideBand::Other { kind, record },
    }))
}

/// A build id is 20 bytes of hash, where an inode has a device's minor number of 20 bits.
fn looks_like_build_id(identity: &[u8]) -> bool {
    let minor = Cursor(&identity[4..]).u32().unwrap_or(0);
    (1..=20).contains(&identity[0]) && identity[1..4] == [0; 3] && minor >> 20 != 0
}
