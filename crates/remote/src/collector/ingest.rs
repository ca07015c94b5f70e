//! The calls of agents.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tonic::{Request, Response, Status, Streaming};

use super::Service;
use super::metrics::Refusal;
use super::store::Claim;
use crate::file_key::FileKey;
use crate::moment::{nanos, now_ns, show};
use crate::task::is_chosen;
use crate::wire::ingest_server::Ingest;
use crate::wire::{
    self, ElfFile, Empty, FileAnswer, FileQuestion, FileState, Host, MAX_FILES_IN_QUESTION,
    PackedProfile, Profile, TaskList,
};

const MAX_HOST_BYTES: usize = 64 << 10;
const MAX_CLOCK_AHEAD: Duration = Duration::from_secs(3600);
const MAX_RATED_HOSTS: usize = 100_000;

pub(super) type Answer<T> = Result<Response<T>, Status>;

/// The profiles of each host in the current minute.
#[derive(Default)]
pub(super) struct Rates(Mutex<(Option<Instant>, HashMap<String, u32>)>);

impl Rates {
    fn count(&self, host: &str) -> u32 {
        let (since, counts) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if since.is_none_or(|since| since.elapsed().as_secs() >= 60)
            || counts.len() > MAX_RATED_HOSTS
        {
            *since = Some(Instant::now());
            counts.clear();
        }
        let count = counts.entry(host.into()).or_default();
        *count = count.saturating_add(1);
        *count
    }
}

#[tonic::async_trait]
impl Ingest for Service {
    async fn heartbeat(&self, request: Request<Host>) -> Answer<TaskList> {
        let host = request.into_inner();
        wire::check_name("a host's name", &host.name)
            .map_err(|why| self.refuse(Refusal::Invalid, why))?;
        if host.encoded_len() > MAX_HOST_BYTES {
            return Err(self
                .refuse(Refusal::Size, format!("a heartbeat has {MAX_HOST_BYTES} bytes at most")));
        }
        self.store.put_host(&host).await.map_err(|error| self.failure(error))?;
        let tasks = self.store.tasks(false).await.map_err(|error| self.failure(error))?;
        let is_due = |task: &wire::Task| {
            host.takes_tasks
                && task.remaining_ns > 0
                && is_chosen(&task.hosts, host.name.as_bytes())
        };
        let tasks = tasks.iter().map(as_of_now).filter(is_due).collect();
        Ok(Response::new(TaskList { tasks, now_unix_ns: now_ns() }))
    }

    async fn put_profile(&self, request: Request<PackedProfile>) -> Answer<Empty> {
        let packed = request.into_inner().zstd;
        let _turn = self.profiles.acquire().await;
        let mut profile =
            Profile::unpack(&packed).map_err(|why| self.refuse(Refusal::Invalid, why))?;
        self.admit_profile(&profile)?;
        let (samples, is_counted) = (profile.samples(), !profile.is_blank());
        // Only the packed bytes wait for the store.
        (profile.modules, profile.locations, profile.threads, profile.stacks, profile.caveats) =
            Default::default();
        profile.caveat_codes = Vec::new();
        self.store.put_profile(&profile, packed).await.map_err(|error| self.failure(error))?;
        self.metrics.profiles.add(is_counted.into());
        self.metrics.samples.add(samples);
        self.metrics.lost.add(profile.lost);
        self.metrics.dropped.add(profile.dropped_profiles);
        Ok(Response::new(Empty {}))
    }

    async fn find_missing(&self, request: Request<FileQuestion>) -> Answer<FileAnswer> {
        let FileQuestion { files, agent } = request.into_inner();
        if files.len() > MAX_FILES_IN_QUESTION || ![0, 16].contains(&agent.len()) {
            let why = format!(
                "a question has {MAX_FILES_IN_QUESTION} files at most, and an agent's id 16 bytes"
            );
            return Err(self.refuse(Refusal::Invalid, why));
        }
        let keys = files.iter().map(|file| FileKey::from_wire(&file.build_id, file.kinds));
        let keys: Vec<_> =
            keys.collect::<Result<_, _>>().map_err(|why| self.refuse(Refusal::Invalid, why))?;
        let states = stream::iter(keys).map(|key| self.state_of(key, &agent)).buffered(8);
        Ok(Response::new(FileAnswer {
            states: states
                .map_ok(i32::from)
                .try_collect()
                .await
                .map_err(|error| self.failure(error))?,
            valid_ns: nanos(self.options.slack()),
            max_file_bytes: self.options.max_file_bytes,
        }))
    }

    async fn upload(&self, request: Request<Streaming<ElfFile>>) -> Answer<Empty> {
        self.receive(request.into_inner()).await.map(|()| Response::new(Empty {}))
    }
}

pub(super) fn as_of_now(task: &Arc<wire::Task>) -> wire::Task {
    wire::Task {
        remaining_ns: task.end_unix_ns.saturating_sub(now_ns()),
        ..wire::Task::clone(task)
    }
}

impl Service {
    fn admit_profile(&self, Profile { host, end_unix_ns, .. }: &Profile) -> Result<(), Status> {
        let (now_ns, limit) = (now_ns(), self.options.max_profiles_per_minute);
        let misdated = |how| {
            format!("a profile of {host} ends at {}, {how}; check the clocks", show(*end_unix_ns))
        };
        if end_unix_ns.saturating_sub(now_ns) > nanos(MAX_CLOCK_AHEAD) {
            Err(self.refuse(Refusal::Invalid, misdated("over an hour from now")))
        } else if now_ns.saturating_sub(*end_unix_ns) > nanos(self.options.retention) {
            Err(self.refuse(Refusal::Invalid, misdated("longer ago than the collector's --retain")))
        } else if self.rates.count(host) > limit {
            let why = format!(
                "{host} has sent its {limit} profiles for this minute; raise the collector's --max-rate"
            );
            Err(self.refuse(Refusal::Rate, why))
        } else {
            Ok(())
        }
    }

    async fn state_of(&self, key: FileKey, agent: &[u8]) -> perfscope_core::Result<FileState> {
        let build = self.store.build(&key.id).await?;
        self.store.touch(&key.id, &build, self.options.slack()).await?;
        if build.covers(key.kinds) {
            return Ok(FileState::Stored);
        } else if agent.is_empty() {
            return Ok(FileState::Missing);
        }
        Ok(match self.store.claim(&key, agent, self.options.upload_lease).await? {
            Claim::Stored => FileState::Stored,
            Claim::Granted(_) => FileState::Missing,
            Claim::Taken => FileState::Claimed,
        })
    }
}
