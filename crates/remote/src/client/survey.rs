//! The tables of tasks and hosts.

use perfscope_analyzers::render::printable;
use perfscope_analyzers::report::{Column, Table};
use perfscope_analyzers::row;

use crate::moment::show;
use crate::wire::{Fleet, Task, TaskProgress};

/// The failures of one task that get a note.
const MAX_FAILURES: usize = 5;

pub(super) fn tasks(fleet: &Fleet) -> Table {
    let mut table = Table::new("task")
        .column(Column::key("id"))
        .with_columns(["state", "start", "end"].map(Column::detail))
        .with_columns(["running", "done", "failed"].map(Column::gauge))
        .with_columns(["rate", "hosts", "target"].map(Column::detail));
    for task in &fleet.tasks {
        let progress = fleet.hosts.iter().filter_map(|host| {
            host.tasks
                .iter()
                .find(|progress| progress.id == task.id)
                .map(|progress| (&host.name, progress))
        });
        let (failed, fine): (Vec<_>, Vec<_>) =
            progress.partition(|(_, progress)| !progress.error.is_empty());
        let done = fine.iter().filter(|(_, progress)| progress.ended).count();
        table.push(row![
            &task.id,
            if task.remaining_ns > 0 { "running" } else { "ended" },
            show(task.start_unix_ns),
            show(task.end_unix_ns),
            (fine.len() - done) as u64,
            done as u64,
            failed.len() as u64,
            if task.period > 0 {
                format!("1 in {}", task.period)
            } else {
                format!("{} Hz", task.frequency_hz)
            },
            if task.hosts.is_empty() { "*".into() } else { task.hosts.join(",") },
            target(task),
        ]);
        for (host, TaskProgress { id, error, .. }) in failed.into_iter().take(MAX_FAILURES) {
            table.note(printable(format!("{id} failed on {host}: {error}").as_bytes()));
        }
    }
    table
}

fn target(task: &Task) -> String {
    let pids = task.pids.iter().map(|pid| format!("pid {pid}"));
    let processes = task.processes.iter().map(|name| format!("process {name}"));
    let parts: Vec<_> = pids
        .chain(processes)
        .chain(task.cgroups.iter().map(|path| format!("cgroup {path}")))
        .collect();
    if parts.is_empty() { "machine".into() } else { parts.join(", ") }
}

pub(super) fn hosts(mut fleet: Fleet) -> Table {
    let mut table = Table::new("host")
        .with_columns(["host", "mode"].map(Column::key))
        .with_columns(["seen", "takes_tasks", "arch", "kernel", "version"].map(Column::detail));
    fleet.hosts.sort_by(|a, b| (&a.name, &a.mode).cmp(&(&b.name, &b.mode)));
    for host in fleet.hosts {
        let seen = show(host.seen_unix_ns);
        table.push(row![
            host.name,
            host.mode,
            seen,
            host.takes_tasks,
            host.arch,
            host.kernel_release,
            host.agent_version
        ]);
    }
    table
}
