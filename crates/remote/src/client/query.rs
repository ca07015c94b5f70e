//! Which profiles are wanted, and in what detail.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use perfscope_core::{Error, Result};

use crate::moment::{show, unix_ns};
use crate::wire::{MergeRequest, Selection};

/// Which profiles to merge, and what to keep apart in them. An empty list lets all through.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Query {
    /// A profile is taken whole, or not at all, by the moment at which it ends.
    pub since: SystemTime,
    /// Up to the newest, if `None`.
    pub until: Option<SystemTime>,
    /// Globs for the names of hosts.
    pub hosts: Vec<String>,
    /// Globs for containers, or the starts of their ids.
    pub containers: Vec<String>,
    /// Globs for cgroups, each with all below it.
    pub cgroups: Vec<String>,
    /// Globs for the names of processes, or pids.
    pub processes: Vec<String>,
    /// The profiles of this task, and not those that agents take by themselves.
    pub task: Option<String>,
    /// Keep hosts apart.
    pub by_host: bool,
    /// Keep containers apart.
    pub by_container: bool,
    /// Keep pids and tids apart. Threads' names always are.
    pub by_thread: bool,
    /// Show inlined functions as frames.
    pub inlines: bool,
    /// Find source lines.
    pub lines: bool,
}

impl Query {
    /// Everything from so long ago until now.
    pub fn last(span: Duration) -> Self {
        Self {
            since: SystemTime::now().checked_sub(span).unwrap_or(UNIX_EPOCH),
            until: None,
            hosts: Vec::new(),
            containers: Vec::new(),
            cgroups: Vec::new(),
            processes: Vec::new(),
            task: None,
            by_host: false,
            by_container: false,
            by_thread: false,
            inlines: false,
            lines: false,
        }
    }

    pub(super) fn to_wire(&self) -> Result<MergeRequest> {
        let (since, until) = (unix_ns(self.since), self.until.map_or(u64::MAX, unix_ns));
        if until <= since {
            return Err(Error::usage(format!(
                "the selection ends at {}, before it starts at {}",
                show(until),
                show(since)
            )));
        }
        let selection = Selection {
            since_unix_ns: since,
            until_unix_ns: until,
            hosts: self.hosts.clone(),
            containers: self.containers.clone(),
            cgroups: self.cgroups.clone(),
            processes: self.processes.clone(),
            task: self.task.clone().unwrap_or_default(),
        };
        let Self { by_host, by_container, by_thread, inlines, lines, .. } = *self;
        Ok(MergeRequest {
            selection: Some(selection),
            by_host,
            by_container,
            by_thread,
            inlines,
            lines,
        })
    }
}
