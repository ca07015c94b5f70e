//! The tasks and mappings that exist already, read from `/proc` and told as side-band records.

use perfscope_base::proc::{self, Region};
pub(crate) use perfscope_base::proc::{processes, threads as threads_of};

use crate::{Mapping, SideBand, Sink};

pub(super) fn process_of(tid: u32) -> Option<u32> {
    Some(proc::status(tid).ok()?.tgid as u32)
}

pub(super) fn tell_names(pid: u32, time_ns: u64, sink: &mut dyn Sink) {
    for tid in threads_of(pid) {
        if let Some(name) = &proc::name(tid) {
            sink.side_band(time_ns, &SideBand::Name { pid, tid, name, exec: false });
        }
    }
}

pub(super) fn tell_mappings(pid: u32, with_data: bool, time_ns: u64, sink: &mut dyn Sink) {
    let regions = proc::regions(pid).unwrap_or_default();
    let mut mappings: Vec<_> = regions.iter().map(|region| mapping(pid, region)).collect();
    mappings.extend(super::moved::moved_code(&mappings));
    for mapping in mappings {
        if mapping.executable || with_data {
            sink.side_band(time_ns, &SideBand::Map(mapping));
        }
    }
}

fn mapping(pid: u32, region: &Region) -> Mapping<'_> {
    let &Region { start, len, file_offset, executable, inode, ref path, .. } = region;
    Mapping {
        pid,
        tid: pid,
        start,
        len,
        file_offset,
        path,
        inode,
        executable,
        ..Mapping::default()
    }
}
