//! Hosts and tasks.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use perfscope_core::{Error, Result};
use prost::Message;
use tokio::sync::Mutex;

use super::{Store, host_part};
use crate::moment::now_ns;
use crate::wire::{Host, Task};

/// A heartbeat that tells nothing new is written this often.
const REWRITE_AFTER: Duration = Duration::from_secs(60);
/// How long another collector's task can go unnoticed.
const TASKS_FRESH_FOR: Duration = Duration::from_secs(1);
const MAX_REMEMBERED_HOSTS: usize = 100_000;

/// Spares the store a read and a write for each heartbeat. Nothing is lost with it.
#[derive(Default)]
pub(super) struct Remembered {
    hosts: Mutex<HashMap<Path, (Instant, Host)>>,
    tasks: Mutex<Tasks>,
}

#[derive(Default)]
struct Tasks {
    listed: Option<Instant>,
    /// By path and entity tag.
    known: HashMap<(Path, Option<String>), Arc<Task>>,
}

impl Store {
    pub(in crate::collector) async fn put_host(&self, host: &Host) -> Result<()> {
        // A single run must not take the place of the host's standing agent.
        let suffix = if host.mode == "once" { "-once" } else { "" };
        let path = Path::from(format!("v1/hosts/{}{suffix}", host_part(&host.name)));
        let is_fresh =
            |(when, known): &(Instant, Host)| when.elapsed() < REWRITE_AFTER && known == host;
        if self.remembered.hosts.lock().await.get(&path).is_some_and(is_fresh) {
            return Ok(());
        }
        self.write(&path, Host { seen_unix_ns: now_ns(), ..host.clone() }.encode_to_vec()).await?;
        let mut hosts = self.remembered.hosts.lock().await;
        if hosts.len() >= MAX_REMEMBERED_HOSTS {
            hosts.clear();
        }
        hosts.insert(path, (Instant::now(), host.clone()));
        Ok(())
    }

    /// How many agents this collector has heard from in the last two minutes or so.
    pub(in crate::collector) async fn recent_hosts(&self) -> usize {
        let mut hosts = self.remembered.hosts.lock().await;
        hosts.retain(|_, (when, _)| when.elapsed() < REWRITE_AFTER * 2);
        hosts.len()
    }

    pub(in crate::collector) async fn hosts(&self) -> Result<Vec<Host>> {
        let listed = stream::iter(self.list(&"v1/hosts".into()).await?);
        let read = listed.map(|object| async move { self.message(&object.location).await });
        Ok(read.buffered(16).try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    /// The id must be one that a collector made.
    pub(in crate::collector) async fn put_task(&self, task: &Task) -> Result<()> {
        self.write(&Path::from_iter(["v1", "tasks", &task.id]), task.encode_to_vec()).await?;
        self.remembered.tasks.lock().await.listed = None;
        Ok(())
    }

    /// Oldest first. With `at_once`, another collector's are seen without delay.
    pub(in crate::collector) async fn tasks(&self, at_once: bool) -> Result<Vec<Arc<Task>>> {
        let mut tasks = self.remembered.tasks.lock().await;
        if at_once || tasks.listed.is_none_or(|when| when.elapsed() > TASKS_FRESH_FOR) {
            let mut known = HashMap::new();
            for object in self.list(&"v1/tasks".into()).await? {
                let key = (object.location, object.e_tag);
                let task = match tasks.known.get(&key).filter(|_| key.1.is_some()) {
                    Some(task) => Some(Arc::clone(task)),
                    None => self.message(&key.0).await?.map(Arc::new),
                };
                known.extend(task.map(|task| (key, task)));
            }
            *tasks = Tasks { listed: Some(Instant::now()), known };
        }
        let mut all: Vec<_> = tasks.known.values().cloned().collect();
        all.sort_by_key(|task| task.start_unix_ns);
        Ok(all)
    }

    async fn message<M: Message + Default>(&self, path: &Path) -> Result<Option<M>> {
        let decoded = self.read(path).await?.map(M::decode).transpose();
        decoded.map_err(|cause| {
            Error::input(format!("{path} in the store is damaged, so remove it: {cause}"))
        })
    }
}
