//! The tasks and mappings that exist already, read from `/proc` and told as side-band records.

use std::fs;
use std::path::Path;

use crate::{Mapping, SideBand, Sink};

fn numbered_entries(folder: impl AsRef<Path>) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub(super) fn processes() -> Vec<u32> {
    numbered_entries("/proc")
}

/// Empty if the process is gone.
pub(crate) fn threads_of(pid: u32) -> Vec<u32> {
    numbered_entries(format!("/proc/{pid}/task"))
}

fn status_number(tid: u32, key: &[u8]) -> Option<u32> {
    let status = fs::read(format!("/proc/{tid}/status")).ok()?;
    let value = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(key))?;
    str::from_utf8(value).ok()?.trim().parse().ok()
}

pub(super) fn process_of(tid: u32) -> Option<u32> {
    status_number(tid, b"Tgid:")
}

/// `pids` and all processes below them.
pub(super) fn with_descendants(pids: &[u32]) -> Vec<u32> {
    let mut others: Vec<_> = processes()
        .into_iter()
        .filter_map(|pid| Some((pid, status_number(pid, b"PPid:")?)))
        .collect();
    let mut family = pids.to_vec();
    others.retain(|(pid, _)| !pids.contains(pid));
    let mut next = 0;
    while let Some(&ancestor) = family.get(next) {
        family.extend(
            others.extract_if(.., |&mut (_, parent)| parent == ancestor).map(|(pid, _)| pid),
        );
        next += 1;
    }
    family
}

pub(super) fn tell_names(pid: u32, time_ns: u64, sink: &mut dyn Sink) {
    for tid in threads_of(pid) {
        if let Ok(name) = fs::read(format!("/proc/{pid}/task/{tid}/comm")) {
            let name = name.strip_suffix(b"\n").unwrap_or(&name);
            sink.side_band(time_ns, &SideBand::Name { pid, tid, name, exec: false });
        }
    }
}

pub(super) fn tell_mappings(pid: u32, with_data: bool, time_ns: u64, sink: &mut dyn Sink) {
    let read = |tid: u32| {
        fs::read(format!("/proc/{pid}/task/{tid}/maps")).ok().filter(|maps| !maps.is_empty())
    };
    // A main thread that has exited shows no mappings, though the others run on.
    let Some(maps) =
        read(pid).or_else(|| threads_of(pid).into_iter().filter(|&tid| tid != pid).find_map(read))
    else {
        return;
    };
    for mapping in maps.split(|&byte| byte == b'\n').filter_map(|line| parse_mapping(pid, line)) {
        if mapping.executable || with_data {
            sink.side_band(time_ns, &SideBand::Map(mapping));
        }
    }
}

/// `start-end perms offset major:minor inode   path`, where the path may hold spaces and need not be UTF-8.
fn parse_mapping(pid: u32, line: &[u8]) -> Option<Mapping<'_>> {
    let mut columns = line.splitn(6, |&byte| byte == b' ');
    let mut column = || str::from_utf8(columns.next()?).ok();
    let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
    let (start, end) = column()?.split_once('-')?;
    let (executable, file_offset) = (column()?.contains('x'), hex(column()?)?);
    let ((major, minor), inode) = (column()?.split_once(':')?, column()?.parse().ok()?);
    let path = columns.next().unwrap_or_default().trim_ascii_start();
    Some(Mapping {
        pid,
        tid: pid,
        start: hex(start)?,
        len: hex(end)?.checked_sub(hex(start)?)?,
        file_offset,
        path: if path.is_empty() { b"//anon" } else { path },
        inode: Some((hex(major)? as u32, hex(minor)? as u32, inode)).filter(|_| inode != 0),
        inode_generation: None,
        build_id: None,
        executable,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_its_spaces_and_bytes() {
        let mapping =
            parse_mapping(7, b"7f00-7f80 r-xp 00002000 fe:01 99      /a b/\xff (deleted)").unwrap();
        assert_eq!((mapping.start, mapping.len, mapping.file_offset), (0x7f00, 0x80, 0x2000));
        assert_eq!(
            (mapping.path, mapping.inode),
            (&b"/a b/\xff (deleted)"[..], Some((254, 1, 99)))
        );
        assert_eq!(parse_mapping(7, b"1000-2000 rwxp 00000000 00:00 0 ").unwrap().path, b"//anon");
    }
}
