//! The calls of people: merged profiles, listings and tasks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use object_store::path::Path;
use perfscope_core::Notice;
use tokio::task::{block_in_place, spawn_blocking};
use tonic::{Request, Response, Status};

use super::Service;
use super::ingest::{Answer, as_of_now};
use super::merge::Merger;
use super::metrics::Refusal;
use crate::file_key::FileId;
use crate::moment::{nanos, now_ns, show};
use crate::token::{hex, random_id};
use crate::wire::inquiry_server::Inquiry;
use crate::wire::{CodeAddress, Empty, Fleet, Listing, MergeReply, MergeRequest, Profile, Task};

const MAX_RUNNING_TASKS: usize = 64;
const READS_AT_ONCE: usize = 8;
/// Missing files that a reply names one by one.
const MAX_MISSING_NOTES: usize = 5;
/// The age at which the start of a selection is worth a word on retention.
const RETENTION_MARGIN: Duration = Duration::from_secs(1);
/// A living agent's entry in the store is written anew each minute.
const SILENT_AFTER: Duration = Duration::from_secs(180);

#[tonic::async_trait]
impl Inquiry for Service {
    async fn merge(&self, request: Request<MergeRequest>) -> Answer<MergeReply> {
        let request = request.into_inner();
        let _turn = self.queries.acquire().await;
        self.metrics.queries.add(1);
        let mut reply = self.add_up(&request).await?;
        let mut missing = BTreeMap::new();
        for profile in &mut reply.events {
            self.name(profile, &request, &mut missing).await?;
        }
        reply.add_notices(missing_notes(missing));
        Ok(Response::new(reply))
    }

    async fn disassemble(&self, request: Request<CodeAddress>) -> Answer<Listing> {
        let CodeAddress { build_id, address } = request.into_inner();
        let id: FileId =
            build_id.parse().map_err(|why: String| self.refuse(Refusal::Invalid, why))?;
        let _turn = self.queries.acquire().await;
        self.metrics.queries.add(1);
        let symbols = self.symbols(&id).await.map_err(|error| self.failure(error))?;
        let symbols = symbols
            .ok_or_else(|| Status::not_found(format!("the collector lacks the build {id}")))?;
        let instructions =
            block_in_place(|| symbols.disassemble(address)).map_err(Status::not_found)?;
        Ok(Response::new(Listing { instructions }))
    }

    async fn start_task(&self, request: Request<Task>) -> Answer<Task> {
        let mut task = request.into_inner();
        crate::Task::from_wire(&task).map_err(|why| self.refuse(Refusal::Invalid, why))?;
        let known = self.store.tasks(true).await.map_err(|error| self.failure(error))?;
        if known.iter().filter(|task| task.end_unix_ns > now_ns()).count() >= MAX_RUNNING_TASKS {
            return Err(self.refuse(
                Refusal::Rate,
                format!("{MAX_RUNNING_TASKS} tasks are running; stop one"),
            ));
        }
        task.id = hex(&random_id().map_err(|error| self.failure(error))?[..6]);
        task.start_unix_ns = now_ns();
        task.end_unix_ns = task.start_unix_ns + task.remaining_ns;
        self.store.put_task(&task).await.map_err(|error| self.failure(error))?;
        Ok(Response::new(task))
    }

    async fn stop_task(&self, request: Request<Task>) -> Answer<Task> {
        let mut task = self.task(&request.into_inner().id).await?;
        (task.end_unix_ns, task.remaining_ns) = (task.end_unix_ns.min(now_ns()), 0);
        self.store.put_task(&task).await.map_err(|error| self.failure(error))?;
        Ok(Response::new(task))
    }

    async fn survey(&self, _: Request<Empty>) -> Answer<Fleet> {
        let tasks = self.store.tasks(true).await.map_err(|error| self.failure(error))?;
        let mut hosts = self.store.hosts().await.map_err(|error| self.failure(error))?;
        let silent_ns = now_ns().saturating_sub(nanos(SILENT_AFTER));
        for host in hosts.iter_mut().filter(|host| host.seen_unix_ns < silent_ns) {
            for progress in host.tasks.iter_mut().filter(|progress| !progress.ended) {
                progress.error = format!("its agent was last seen at {}", show(host.seen_unix_ns));
            }
        }
        Ok(Response::new(Fleet { tasks: tasks.iter().map(as_of_now).collect(), hosts }))
    }
}

impl Service {
    async fn task(&self, id: &str) -> Result<Task, Status> {
        let known = self.store.tasks(true).await.map_err(|error| self.failure(error))?;
        let found = known.iter().find(|task| task.id == id).map(as_of_now);
        found.ok_or_else(|| {
            Status::not_found("there is no task with that id; `perfscope task list` shows them")
        })
    }

    /// A damaged profile gives its path and what is wrong.
    async fn read_profile(&self, path: Path) -> Result<Option<Result<Profile, String>>, Status> {
        let Some(packed) = self.store.read(&path).await.map_err(|error| self.failure(error))?
        else {
            return Ok(None);
        };
        let unpack = move || Profile::unpack(&packed).map_err(|why| format!("{path}: {why}"));
        spawn_blocking(unpack).await.map(Some).map_err(|cause| self.failure(cause))
    }

    async fn add_up(&self, request: &MergeRequest) -> Result<MergeReply, Status> {
        let selection = request.selection.clone().unwrap_or_default();
        let mut times = selection.since_unix_ns..selection.until_unix_ns;
        if times.end == 0 {
            times.end = u64::MAX;
        }
        let (mut notes, mut start_ns) = (Vec::new(), times.start);
        if !selection.task.is_empty() {
            let task = self.task(&selection.task).await?;
            start_ns = start_ns.max(task.start_unix_ns);
            // The margin is for the clocks of its hosts.
            times.start = times
                .start
                .max(task.start_unix_ns.saturating_sub(nanos(Duration::from_secs(3600))));
            times.end =
                times.end.min(task.end_unix_ns.saturating_add(nanos(Duration::from_secs(3600))));
            notes.extend(
                (task.remaining_ns > 0)
                    .then(|| Notice::new("task_running", "the task is still running")),
            );
        }
        if now_ns().saturating_sub(start_ns)
            > nanos(self.options.retention.saturating_add(RETENTION_MARGIN))
        {
            let text = "the selection reaches further back than the collector keeps profiles";
            notes.push(Notice::new("past_retention", text));
        }
        let (mut merger, mut damaged) = (Merger::new(request.clone()), Vec::new());
        for folder in
            self.store.profile_folders(&times).await.map_err(|error| self.failure(error))?
        {
            let paths = self
                .store
                .profiles_in(&folder, &times)
                .await
                .map_err(|error| self.failure(error))?;
            // Folders go by a hash, so it takes one profile to learn whose they are.
            if let Some(first) = paths.first().filter(|_| !selection.hosts.is_empty())
                && let Some(Ok(profile)) = self.read_profile(first.clone()).await?
                && !merger.wants_host(&profile.host)
            {
                continue;
            }
            let mut profiles =
                stream::iter(paths).map(|path| self.read_profile(path)).buffered(READS_AT_ONCE);
            while let Some(profile) = profiles.next().await {
                match profile? {
                    Some(Ok(profile)) => {
                        merger.add(profile).map_err(|why| self.refuse(Refusal::Size, why))?
                    }
                    Some(Err(why)) => damaged.push(why),
                    None => {}
                }
            }
        }
        if let Some(first) = damaged.first() {
            let count = damaged.len();
            let text = format!(
                "{count} stored profiles cannot be read, and are left out, such as {first}"
            );
            notes.push(Notice::loss("profile_damaged", text));
        }
        let mut reply = block_in_place(|| merger.finish());
        reply.add_notices(notes);
        Ok(reply)
    }

    /// Adds to `missing` the samples that pass through each file that the store lacks.
    async fn name(
        &self,
        profile: &mut Profile,
        request: &MergeRequest,
        missing: &mut Missing,
    ) -> Result<(), Status> {
        let mut by_module: Vec<_> = profile.modules.iter().map(|_| Vec::new()).collect();
        for location in &mut profile.locations {
            by_module[location.module as usize].push(location);
        }
        let mut lacking = BTreeSet::new();
        for (index, (module, mut locations)) in profile.modules.iter().zip(by_module).enumerate() {
            let Ok(id) = module.build_id.parse() else { continue };
            match self.symbols(&id).await.map_err(|error| self.failure(error))? {
                Some(symbols) => block_in_place(|| {
                    locations.sort_unstable_by_key(|location| location.address);
                    locations.into_iter().for_each(|location| {
                        symbols.name(location, request.inlines, request.lines)
                    });
                }),
                None => drop(lacking.insert(index as u32)),
            }
        }
        for stack in profile.stacks.iter().filter(|_| !lacking.is_empty()) {
            let modules =
                stack.locations.iter().map(|&index| profile.locations[index as usize].module);
            for index in modules.filter(|index| lacking.contains(index)).collect::<BTreeSet<_>>() {
                let module = &profile.modules[index as usize];
                let samples =
                    missing.entry((module.path.clone(), module.build_id.clone())).or_default();
                *samples = samples.saturating_add(stack.samples);
            }
        }
        Ok(())
    }
}

/// Samples, by path and build id.
type Missing = BTreeMap<(Vec<u8>, String), u64>;

fn missing_notes(missing: Missing) -> Vec<Notice> {
    let mut missing = Vec::from_iter(missing);
    missing.sort_by_key(|&(_, samples)| std::cmp::Reverse(samples));
    let note = |((path, id), samples): &((Vec<u8>, String), u64)| {
        format!(
            "the collector lacks {} ({id}), so {samples} samples have frames with no name; \
             `perfscope agent --upload FILE` sends it",
            String::from_utf8_lossy(path)
        )
    };
    let mut notes: Vec<_> = missing.iter().take(MAX_MISSING_NOTES).map(note).collect();
    if let more @ 1.. = missing.len() - notes.len() {
        notes.push(format!("it lacks {more} more files"));
    }
    notes.into_iter().map(|text| Notice::new("binary_missing", text)).collect()
}
