//! The records that are not samples, as `perf script --show-task-events` and its kin print them.

use std::io::Write;

use super::digits::{decimal, pad};
use crate::Context;
use crate::render::escape;

/// `PERF_RECORD_*`.
const MMAP: u32 = 1;
const LOST: u32 = 2;
const COMM: u32 = 3;
const EXIT: u32 = 4;
const FORK: u32 = 7;
const MMAP2: u32 = 10;
const SWITCH: u32 = 14;
const SWITCH_CPU_WIDE: u32 = 15;
const NAMESPACES: u32 = 16;
const KSYMBOL: u32 = 17;
const BPF_EVENT: u32 = 18;
const CGROUP: u32 = 19;
const TEXT_POKE: u32 = 20;
pub(super) const FINISHED_ROUND: u32 = 68;

/// A kind of records that can be printed among the samples.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum ScriptRecords {
    /// Forks, new names and exits.
    Task,
    /// Mappings.
    Mmap,
    /// Context switches.
    Switch,
    /// Losses.
    Lost,
    /// The ends of the writer's passes over its rings.
    Round,
    /// The namespaces of tasks.
    Namespace,
    /// New cgroups.
    Cgroup,
    /// BPF programs, and the kernel's new symbols.
    Bpf,
    /// Changes to the kernel's code, and its new symbols.
    TextPoke,
}

impl ScriptRecords {
    pub(super) fn has(self, kind: u32) -> bool {
        match self {
            Self::Task => matches!(kind, COMM | FORK | EXIT),
            Self::Mmap => matches!(kind, MMAP | MMAP2),
            Self::Switch => matches!(kind, SWITCH | SWITCH_CPU_WIDE),
            Self::Lost => kind == LOST,
            Self::Round => kind == FINISHED_ROUND,
            Self::Namespace => kind == NAMESPACES,
            Self::Cgroup => kind == CGROUP,
            Self::Bpf => matches!(kind, BPF_EVENT | KSYMBOL),
            Self::TextPoke => matches!(kind, TEXT_POKE | KSYMBOL),
        }
    }
}

struct Body<'a>(&'a [u8]);

impl<'a> Body<'a> {
    fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn u16(&mut self) -> Option<u16> {
        Some(u16::from_ne_bytes(self.bytes(2)?.try_into().ok()?))
    }

    fn i32(&mut self) -> Option<i32> {
        Some(i32::from_ne_bytes(self.bytes(4)?.try_into().ok()?))
    }

    fn u64(&mut self) -> Option<u64> {
        Some(u64::from_ne_bytes(self.bytes(8)?.try_into().ok()?))
    }

    fn put_text(&self, out: &mut Vec<u8>) {
        escape::terminal(out, self.0.split(|&byte| byte == 0).next().unwrap_or_default());
    }
}

/// C's `%#x`, which gives 0 no prefix.
struct Hex(u64);

impl std::fmt::Display for Hex {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.0 == 0 { f.write_str("0") } else { write!(f, "{:#x}", self.0) }
    }
}

/// The process and thread that a record is about, if it names them itself.
pub(super) fn subject(kind: u32, record: &[u8]) -> Option<(u32, u32)> {
    let mut body = Body(record.get(8..)?);
    let [pid, second] = [body.i32()?, body.i32()?];
    let tid = match kind {
        MMAP | MMAP2 | COMM | NAMESPACES => second,
        FORK | EXIT => body.i32()?,
        _ => return None,
    };
    Some((pid as u32, tid as u32))
}

/// Appends what follows the time on a record's line. `None` if the record is too short.
pub(super) fn put(kind: u32, record: &[u8], cx: &mut Context<'_>, out: &mut Vec<u8>) -> Option<()> {
    let body = &mut Body(record.get(4..)?);
    let (misc, _size) = (body.u16()?, body.u16()?);
    // They mean data, exec or leaving, and a build id or preemption.
    let [first_flag, second_flag] = [13, 14].map(|bit| misc >> bit & 1 != 0);
    out.extend_from_slice(b"PERF_RECORD_");
    match kind {
        MMAP | MMAP2 => put_mapping(kind, [first_flag, second_flag], body, out)?,
        LOST => write!(out, "LOST lost {}", [body.u64()?, body.u64()?][1]).ok()?,
        COMM => {
            let (pid, tid) = (body.i32()?, body.i32()?);
            out.extend_from_slice(if first_flag { b"COMM exec: " } else { b"COMM: " });
            body.put_text(out);
            write!(out, ":{pid}/{tid}").ok()?;
        }
        FORK | EXIT => {
            let [pid, parent_pid, tid, parent_tid] =
                [body.i32()?, body.i32()?, body.i32()?, body.i32()?];
            let name = if kind == FORK { "FORK" } else { "EXIT" };
            write!(out, "{name}({pid}:{tid}):({parent_pid}:{parent_tid})").ok()?;
        }
        SWITCH | SWITCH_CPU_WIDE => {
            let (way, other) = match (first_flag, second_flag) {
                (false, _) => ("IN", "prev"),
                (true, false) => ("OUT", "next"),
                (true, true) => ("OUT preempt", "next"),
            };
            if kind == SWITCH {
                write!(out, "SWITCH {way:11}").ok()?;
            } else {
                let (pid, tid) = (body.i32()?, body.i32()?);
                write!(out, "SWITCH_CPU_WIDE {way:11}  {other} pid/tid: {pid:5}/{tid:<5}").ok()?;
            }
        }
        NAMESPACES => put_namespaces(body, out)?,
        KSYMBOL => {
            let (address, len, class, flags) = (body.u64()?, body.i32()?, body.u16()?, body.u16()?);
            let len = len as u32;
            write!(out, "KSYMBOL addr {address:x} len {len} type {class} flags {flags:#x} name ")
                .ok()?;
            body.put_text(out);
        }
        BPF_EVENT => {
            let (action, flags, id) = (body.u16()?, body.u16()?, body.i32()? as u32);
            write!(out, "BPF_EVENT type {action}, flags {flags}, id {id}").ok()?;
        }
        CGROUP => {
            write!(out, "CGROUP cgroup: {} ", body.u64()?).ok()?;
            body.put_text(out);
        }
        TEXT_POKE => put_text_poke(body, cx, out)?,
        FINISHED_ROUND => out.extend_from_slice(b"FINISHED_ROUND"),
        _ => return None,
    }
    out.push(b'\n');
    Some(())
}

fn put_mapping(
    kind: u32,
    [is_data, has_build_id]: [bool; 2],
    body: &mut Body<'_>,
    out: &mut Vec<u8>,
) -> Option<()> {
    let (pid, tid) = (body.i32()?, body.i32()?);
    let [start, len, offset] = [body.u64()?, body.u64()?, body.u64()?].map(Hex);
    let name = if kind == MMAP { "MMAP" } else { "MMAP2" };
    write!(out, "{name} {pid}/{tid}: [{start}({len}) @ {offset}").ok()?;
    if kind == MMAP {
        out.extend_from_slice(if is_data { b"]: r " } else { b"]: x " });
    } else {
        let mut identity = Body(body.bytes(24)?);
        if has_build_id {
            let len = usize::from(identity.bytes(4)?[0]).min(20);
            out.extend_from_slice(b" <");
            identity.bytes(len)?.iter().try_for_each(|byte| write!(out, "{byte:02x}")).ok()?;
            out.push(b'>');
        } else {
            let (major, minor) = (identity.i32()?, identity.i32()?);
            write!(out, " {major:02x}:{minor:02x} {} {}", identity.u64()?, identity.u64()?).ok()?;
        }
        let (protection, flags) = (body.i32()?, body.i32()?);
        let letter = |bit: i32, letter| if protection & bit != 0 { letter } else { b'-' };
        out.extend_from_slice(b"]: ");
        out.extend([letter(1, b'r'), letter(2, b'w'), letter(4, b'x')]);
        out.extend_from_slice(if flags & 1 != 0 { b"s " } else { b"p " });
    }
    body.put_text(out);
    Some(())
}

fn put_namespaces(body: &mut Body<'_>, out: &mut Vec<u8>) -> Option<()> {
    const NAMES: [&str; 7] = ["net", "uts", "ipc", "pid", "user", "mnt", "cgroup"];
    let (pid, tid, count) = (body.i32()?, body.i32()?, body.u64()?);
    write!(out, "NAMESPACES {pid}/{tid} - nr_namespaces: {count}\n\t\t[").ok()?;
    for index in 0..usize::try_from(count).ok()? {
        let before = match index {
            0 => "",
            _ if index % 4 == 0 => ", \n\t\t ",
            _ => ", ",
        };
        let name = NAMES.get(index).unwrap_or(&"UNKNOWN");
        write!(out, "{before}{index}/{name}: {}/{}", body.u64()?, Hex(body.u64()?)).ok()?;
    }
    out.push(b']');
    Some(())
}

fn put_text_poke(body: &mut Body<'_>, cx: &mut Context<'_>, out: &mut Vec<u8>) -> Option<()> {
    let (address, old_len, new_len) = (body.u64()?, body.u16()?, body.u16()?);
    write!(out, "TEXT_POKE {address:x} ").ok()?;
    if let Some((name, offset)) = cx.environment().kernel_symbol(address) {
        escape::terminal(out, name.as_bytes());
        write!(out, "+{offset:#x}").ok()?;
    }
    out.extend_from_slice(b" old len ");
    decimal(out, old_len, 0);
    out.extend_from_slice(b" new len ");
    decimal(out, new_len, 0);
    for (which, len) in [("Old", old_len), ("New", new_len)] {
        for line in body.bytes(len.into())?.chunks(16) {
            out.push(b'\n');
            pad(out, 0, 12);
            write!(out, "{which} bytes:").ok()?;
            line.iter().try_for_each(|byte| write!(out, " {byte:02x}")).ok()?;
        }
    }
    Some(())
}
