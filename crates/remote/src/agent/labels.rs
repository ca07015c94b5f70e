//! The cgroup and container of each process.

use perfscope_base::proc;
use perfscope_core::SideBand;
use procfs::ProcessCGroup;
use rustc_hash::FxHashMap;

/// A process may be gone by the time that its sample is read, so the last answer, or its parent's, is kept.
#[derive(Debug, Default)]
pub(super) struct Cgroups {
    /// With whether it was read in this interval.
    known: FxHashMap<u32, (String, bool)>,
    exited: [Vec<u32>; 2],
}

impl Cgroups {
    pub(super) fn of(&mut self, pid: u32) -> &str {
        let (cgroup, is_fresh) = self.known.entry(pid).or_default();
        if !std::mem::replace(is_fresh, true)
            && let Ok(all) = proc::cgroups(pid)
        {
            *cgroup = String::from_utf8_lossy(&proc::unveil(choose(&all))).into();
        }
        cgroup
    }

    pub(super) fn observe(&mut self, record: &SideBand<'_>) {
        match *record {
            SideBand::Fork { pid, parent_pid, .. } if pid != parent_pid => {
                let inherited = self.of(parent_pid).to_owned();
                self.known.insert(pid, (inherited, false));
            }
            // A runtime moves a process into its container, and then starts the program.
            SideBand::Name { pid, exec: true, .. } => {
                self.known.entry(pid).or_default().1 = false;
                self.of(pid);
            }
            SideBand::Exit { pid, tid } if pid == tid => self.exited[0].push(pid),
            _ => {}
        }
    }

    pub(super) fn next_interval(&mut self) {
        self.exited[1].drain(..).for_each(|pid| drop(self.known.remove(&pid)));
        self.exited.swap(0, 1);
        self.known.values_mut().for_each(|(_, is_fresh)| *is_fresh = false);
    }
}

/// With cgroup v1 there is a line for each hierarchy, and some leave every process at the root.
fn choose(all: &[ProcessCGroup]) -> &str {
    let paths = all.iter().map(|cgroup| (cgroup.hierarchy == 0, &*cgroup.pathname));
    let best = paths.max_by_key(|&(is_unified, path)| (path != "/", is_unified, path.len()));
    best.map_or("", |(_, path)| path.trim_end_matches(" (deleted)"))
}

pub(crate) fn is_container_id(word: &str) -> bool {
    word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The id that Docker, containerd, CRI-O and Podman put in a cgroup's path, or the name that LXC and nspawn do.
pub(super) fn container_in(cgroup: &str) -> &str {
    fn named(part: &str) -> Option<&str> {
        (part.split(['-', '.', ':']).find(|word| is_container_id(word)))
            .or_else(|| part.strip_prefix("lxc.payload."))
            .or_else(|| part.strip_prefix("machine-")?.strip_suffix(".scope"))
            .or_else(|| part.strip_prefix("systemd-nspawn@")?.strip_suffix(".service"))
    }
    cgroup.rsplit('/').find_map(named).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containers_are_found_in_the_paths_of_each_runtime() {
        let id = "0123456789abcdef".repeat(4);
        for text in [
            format!("0::/system.slice/docker-{id}.scope\n"),
            format!("0::/kubepods.slice/kubepods-pod1a2b.slice/cri-containerd-{id}.scope/init\n"),
            format!("5:cpuset:/\n4:cpu,cpuacct:/docker/{id}\n0::/\n"),
        ] {
            let procfs::ProcessCGroups(all) = procfs::FromRead::from_read(text.as_bytes()).unwrap();
            assert_eq!(container_in(choose(&all)), id, "{text}");
        }
        assert_eq!(container_in("/lxc.payload.web/system.slice"), "web");
        assert_eq!(container_in("/system.slice/docker.service"), "");
    }
}
