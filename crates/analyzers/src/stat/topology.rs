//! Which CPUs share a core or a socket.

use std::collections::BTreeMap;

use super::CpuGroup;
use perfscope_core::{CpuSet, Error, Result};

impl CpuGroup {
    /// `cpus` by their socket, and with `by_core` by their die and core too.
    pub fn of(cpus: &CpuSet, by_core: bool) -> Result<Vec<Self>> {
        let mut members = BTreeMap::<_, Vec<u32>>::new();
        for cpu in cpus.iter() {
            // Dies are listed from Linux 5.3 on, and not on every architecture.
            let die = id(cpu, "die_id").unwrap_or(0);
            let core = if by_core { Some((die, id(cpu, "core_id")?)) } else { None };
            members.entry((id(cpu, "physical_package_id")?, core)).or_default().push(cpu);
        }
        let group = |((socket, die_and_core), cpus)| CpuGroup {
            socket,
            die_and_core,
            cpus: CpuSet::from_iter::<Vec<u32>>(cpus),
        };
        Ok(members.into_iter().map(group).collect())
    }
}

/// The kernel gives -1 where the firmware does not tell the parts apart.
fn id(cpu: u32, file: &str) -> Result<u32> {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}");
    let text = std::fs::read_to_string(&path)
        .map_err(|cause| Error::io(format!("read {path} (is CPU {cpu} online?)"), cause))?;
    Ok(text.trim().parse().unwrap_or(0))
}
