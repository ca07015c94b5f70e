//! Removes what has grown old. Any number of collectors may do so at once.

use std::ops::Range;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use object_store::path::Path;
use perfscope_core::Result;

use super::profiles::HOUR_NS;
use super::{Store, failed, modified_ns};
use crate::moment::{nanos, now_ns};

/// An unfinished write this old was left by a collector that died.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

impl Store {
    /// Gives the number of objects removed. An agent's use of a file is noted up to twice `slack` late.
    pub(in crate::collector) async fn sweep(
        &self,
        retention: Duration,
        slack: Duration,
    ) -> Result<u64> {
        let before = |age: Duration| now_ns().saturating_sub(nanos(age));
        let (mut removed, old) = (0, 0..before(retention));
        for folder in self.profile_folders(&old).await? {
            removed += self.remove_all(self.profiles_in(&folder, &old).await?).await?;
        }
        let unused_ns = before(retention.saturating_add(slack * 3));
        for build in self.folders_in(&"v1/files".into()).await? {
            let objects = self.list(&build).await?;
            if objects.iter().all(|object| modified_ns(object) < unused_ns) {
                removed += self
                    .remove_all(objects.into_iter().map(|object| object.location).collect())
                    .await?;
            }
        }
        let mut hosts = self.list(&"v1/hosts".into()).await?;
        hosts.retain(|host| modified_ns(host) < before(retention.max(Duration::from_secs(300))));
        removed += self.remove_all(hosts.into_iter().map(|host| host.location).collect()).await?;
        let tasks = self.tasks(true).await?.into_iter().filter(|task| task.end_unix_ns < old.end);
        let tasks = tasks.map(|task| Path::from_iter(["v1", "tasks", &task.id])).collect();
        removed += self.remove_all(tasks).await?;
        if let Some(folder) = self.folder.clone() {
            // The hours between hold nearly all the files, and wait until they expire.
            let settled = old.end / HOUR_NS + 1..(now_ns() / HOUR_NS).saturating_sub(3);
            let _ = tokio::task::spawn_blocking(move || tidy(&folder.join("v1"), &settled)).await;
        }
        Ok(removed)
    }

    async fn remove_all(&self, paths: Vec<Path>) -> Result<u64> {
        let mut outcomes = self.objects.delete_stream(stream::iter(paths).map(Ok).boxed());
        let mut removed = 0;
        while let Some(outcome) = outcomes.next().await {
            match outcome {
                Ok(_) => removed += 1,
                Err(object_store::Error::NotFound { .. }) => {}
                Err(cause) => return Err(failed(cause)),
            }
        }
        Ok(removed)
    }
}

/// Removes the empty folders and unfinished writes, `NAME#NUMBER`, that listings do not show.
fn tidy(folder: &std::path::Path, spared_hours: &Range<u64>) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_old = || {
            let modified = entry.metadata().and_then(|about| about.modified());
            modified.is_ok_and(|when| when.elapsed().is_ok_and(|age| age > ABANDONED_AFTER))
        };
        let hour = || entry.file_name().to_str()?.parse().ok();
        if folder.ends_with("profiles") && hour().is_some_and(|hour| spared_hours.contains(&hour)) {
            continue;
        }
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            tidy(&entry.path(), spared_hours);
            let _ = is_old().then(|| std::fs::remove_dir(entry.path()));
        } else if entry.file_name().as_encoded_bytes().contains(&b'#') && is_old() {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}
