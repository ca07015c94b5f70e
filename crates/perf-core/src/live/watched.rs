//! A target made real: its CPUs, threads, cgroups or forked command, and whether it has ended.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use super::cgroup::{Cgroup, CgroupNames};
use super::descriptor::Subject;
use super::existing;
use super::keeper::Site;
use super::launch::Launched;
use super::roster::{Roster, in_order, processes_of};
use crate::{CpuSet, Error, ErrorKind, Result, Target};
use perfscope_base::proc;
use procfs::FromRead;
use procfs::process::Stat;

#[derive(Debug, Default)]
pub(crate) struct Watched {
    pub(crate) target: Target,
    pub(crate) online: CpuSet,
    /// The target's CPUs, or all that are online.
    pub(crate) cpus: CpuSet,
    pub(crate) cgroups: Vec<Cgroup>,
    pub(crate) cgroup_names: Option<CgroupNames>,
    pub(super) roster: Roster,
    pub(crate) command: Option<Launched>,
    /// The `stat` file of each named task, and whether it stands for a whole process.
    /// An open file never comes to mean a later task with the same number.
    stat_files: Vec<(File, bool)>,
}

impl Watched {
    pub(crate) fn new(mut target: Target) -> Result<Self> {
        let online = CpuSet::online()?;
        let cpus = target.cpus.clone().unwrap_or_else(|| online.clone());
        if let Some(cpu) = cpus.iter().find(|&cpu| !online.contains(cpu)) {
            return Err(Error::new(
                ErrorKind::NoTarget,
                format!("CPU {cpu} is not online; this machine has {online}"),
            ));
        }
        if !target.cgroups.is_empty() && target.pids.len() + target.tids.len() > 0 {
            return Err(Error::usage(
                "give cgroups or tasks, not both: a task inside a cgroup would count twice",
            ));
        }
        let gone = |what: &str, id: u32| {
            Error::new(
                ErrorKind::NoTarget,
                format!("there is no {what} {id}; `ps -eLf` lists them"),
            )
        };
        for pid in &mut target.pids {
            *pid = existing::process_of(*pid).ok_or_else(|| gone("process", *pid))?;
        }
        let open =
            |id: u32, is_process: bool| match File::open(format!("/proc/{id}/task/{id}/stat")) {
                Ok(file) => Ok((file, is_process)),
                Err(_) => Err(gone(if is_process { "process" } else { "thread" }, id)),
            };
        let processes = target.pids.iter().map(|&pid| open(pid, true));
        let stat_files = processes
            .chain(target.tids.iter().map(|&tid| open(tid, false)))
            .collect::<Result<_>>()?;
        let found = (!target.cgroups.is_empty()).then(|| CgroupNames::find(&target.cgroups));
        let (cgroup_names, cgroups) = found.transpose()?.unzip();
        let cgroups = cgroups.unwrap_or_default();
        let command =
            if target.command.is_empty() { None } else { Some(Launched::fork(&target.command)?) };
        let roster = match command.as_ref().filter(|_| target.follows_command()) {
            Some(command) => Roster::launched(command.pid()),
            None => Roster::attached(&target.pids, &target.tids),
        };
        Ok(Self { target, online, cpus, cgroups, cgroup_names, roster, command, stat_files })
    }

    /// One site as a target of its own, on those of the `online` CPUs that are among `only`.
    pub(crate) fn part(site: Site<'_>, online: &CpuSet, only: Option<CpuSet>) -> Self {
        let cpus = only.as_ref().map_or_else(|| online.clone(), |only| only.intersection(online));
        let target = Target { cpus: only, ..Target::default() };
        let mut part = Self { target, online: online.clone(), cpus, ..Self::default() };
        match site {
            Site::AllTasks => {}
            Site::Thread(tid) => part.target.tids.push(tid),
            Site::Cgroup(_, cgroup) => {
                part.target.cgroups.push(cgroup.path.display().to_string());
                part.cgroups.push(cgroup.clone());
            }
        }
        part
    }

    /// Whether it is processes, threads or a command, and not cgroups or the machine.
    pub(crate) fn is_threads(&self) -> bool {
        self.target.is_tasks() && self.target.cgroups.is_empty()
    }

    /// The pid of the launched command, if that is what is watched.
    pub(crate) fn followed_command(&self) -> Option<u32> {
        self.command.as_ref().filter(|_| self.target.follows_command()).map(Launched::pid)
    }

    /// The processes that belong to it whole, before the start.
    pub(super) fn processes(&self) -> Vec<u32> {
        self.followed_command().map_or_else(|| self.roster.processes(&[]), |pid| vec![pid])
    }

    /// The threads of its cgroups, or else its threads before the start, in order. Empty for the machine.
    pub(crate) fn threads(&self) -> Vec<u32> {
        match self.followed_command() {
            Some(pid) => vec![pid],
            None if self.is_threads() => self.roster.threads(&[]),
            None => in_order(self.cgroups.iter().flat_map(Cgroup::threads).collect()),
        }
    }

    /// The other threads of the named threads' processes, in order.
    pub(crate) fn neighbours(&self) -> Vec<u32> {
        let Target { pids, tids, .. } = &self.target;
        let shared =
            processes_of(tids.iter().copied()).into_iter().filter(|pid| !pids.contains(pid));
        in_order(shared.flat_map(proc::threads).filter(|tid| !tids.contains(tid)).collect())
    }

    /// Whom to open the target's events on, given its threads.
    pub(crate) fn subjects(&self, threads: &[u32]) -> Vec<Subject> {
        match (self.target.is_tasks(), &self.cgroups[..]) {
            (false, _) => vec![Subject::AllTasks],
            (true, []) => threads.iter().map(|&tid| Subject::Thread(tid)).collect(),
            (true, cgroups) => {
                cgroups.iter().map(|cgroup| Subject::Cgroup(cgroup.folder.as_raw_fd())).collect()
            }
        }
    }

    pub(crate) fn command_has_ended(&mut self) -> bool {
        self.command.as_mut().is_some_and(Launched::has_ended)
    }

    /// Whether tasks were named and all have ended. What they created may live on. It does not allocate.
    pub(crate) fn named_have_ended(&mut self) -> bool {
        while self.stat_files.last().is_some_and(|(file, is_process)| !is_alive(file, *is_process))
        {
            self.stat_files.pop();
        }
        self.stat_files.is_empty() && self.target.pids.len() + self.target.tids.len() > 0
    }
}

impl Target {
    /// The target's running processes, each with those of its threads that the target has.
    pub fn processes(&self) -> Result<Vec<(u32, Vec<u32>)>> {
        let whole = if self.is_tasks() { self.pids.clone() } else { proc::processes() };
        let mut tids: Vec<u32> = whole.into_iter().flat_map(proc::threads).collect();
        tids.extend(&self.tids);
        if !self.cgroups.is_empty() {
            tids.extend(CgroupNames::find(&self.cgroups)?.1.iter().flat_map(Cgroup::threads));
        }
        let mut processes = std::collections::BTreeMap::<u32, Vec<u32>>::new();
        for tid in tids {
            existing::process_of(tid).inspect(|&pid| processes.entry(pid).or_default().push(tid));
        }
        Ok(processes.into_iter().collect())
    }
}

fn is_alive(stat: &File, is_process: bool) -> bool {
    let mut text = [0; 2048];
    let len = stat.read_at(&mut text, 0).unwrap_or(0);
    // A process outlives its main thread.
    Stat::from_read(&text[..len])
        .is_ok_and(|stat| !"ZX".contains(stat.state) || is_process && stat.num_threads > 1)
}
