//! Receives a file. It has no name until it is whole, checked and on disk.

use std::fs::File;
use std::time::Duration;

use object_store::path::Path;
use perfscope_symbols::{Arch, Binary, DebugSearch};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tonic::{Status, Streaming};

use super::metrics::Refusal;
use super::store::{Claim, path_of};
use super::{MAX_UPLOADS, Service};
use crate::file_key::{FileId, FileKey, Kinds};
use crate::wire::ElfFile;

const CHUNK_PATIENCE: Duration = Duration::from_secs(60);

impl Service {
    pub(super) async fn receive(&self, mut chunks: Streaming<ElfFile>) -> Result<(), Status> {
        let Ok(_turn) = self.uploads.try_acquire() else {
            return Err(self
                .refuse(Refusal::Rate, format!("{MAX_UPLOADS} uploads are under way; try later")));
        };
        let mut head = next_chunk(&mut chunks).await?.unwrap_or_default();
        head.filename = head.filename.chars().take(256).collect();
        let id: FileId =
            head.build_id.parse().map_err(|why: String| self.refuse(Refusal::Invalid, why))?;
        self.check_size(&head, head.size)?;
        let Some(kinds) = Kinds::from_bits(head.kinds).filter(|_| head.agent.len() == 16) else {
            return self.take(head, id, chunks).await;
        };
        let (key, agent) = (FileKey { id, kinds }, head.agent.clone());
        let claim = self.store.claim(&key, &agent, self.options.upload_lease).await;
        let claim = match claim.map_err(|error| self.failure(error))? {
            Claim::Granted(claim) => claim,
            Claim::Stored => return Err(Status::already_exists("the collector has that file")),
            Claim::Taken => return Err(Status::aborted("another agent is sending that file")),
        };
        // If this call is dropped, its claim lapses by itself.
        let outcome = tokio::select! {
            outcome = self.take(head, key.id, chunks) => outcome,
            status = self.hold(&claim, &agent) => Err(status),
        };
        let _ = self.store.release(&claim).await;
        outcome
    }

    /// Renews a claim until that fails.
    async fn hold(&self, claim: &Path, agent: &[u8]) -> Status {
        loop {
            tokio::time::sleep(self.options.upload_lease / 3).await;
            if let Err(error) = self.store.renew(claim, agent).await {
                return self.failure(error);
            }
        }
    }

    fn check_size(&self, head: &ElfFile, size: u64) -> Result<(), Status> {
        let (name, limit) = (&head.filename, self.options.max_file_bytes);
        if size > limit {
            let why = format!(
                "{name} has more than {limit} bytes; raise the collector's --max-file-size"
            );
            return Err(self.refuse(Refusal::Size, why));
        }
        Ok(())
    }

    async fn take(
        &self,
        mut head: ElfFile,
        id: FileId,
        mut chunks: Streaming<ElfFile>,
    ) -> Result<(), Status> {
        let writing = |cause| self.failure(format!("cannot write an upload: {cause}"));
        let file = self.store.scratch_file().map_err(|error| self.failure(error))?;
        let (mut file, mut size) = (tokio::fs::File::from_std(file), 0);
        let mut next = Some(std::mem::take(&mut head.bytes));
        while let Some(bytes) = next {
            size += bytes.len() as u64;
            self.check_size(&head, size)?;
            file.write_all(&bytes).await.map_err(writing)?;
            self.metrics.file_bytes.add(bytes.len() as u64);
            next = next_chunk(&mut chunks).await?.map(|chunk| chunk.bytes);
        }
        if head.size != 0 && head.size != size {
            let why = format!("{size} bytes came of {}, which has {}", head.filename, head.size);
            return Err(Status::data_loss(why));
        }
        file.flush().await.map_err(writing)?;
        let file = file.into_std().await;
        let checked = tokio::task::spawn_blocking(move || {
            let kinds =
                check(&file, &head, &id).map_err(|why| format!("{}: {why}", head.filename))?;
            Ok::<_, String>((file, FileKey { id, kinds }))
        });
        let checked = checked.await.map_err(|cause| self.failure(cause))?;
        let (file, key) = checked.map_err(|why| self.refuse(Refusal::Invalid, why))?;
        let publish = async {
            // What is stored is never replaced.
            if !self.store.build(&key.id).await?.covers(key.kinds) {
                self.store.publish(&key, file).await?;
                self.metrics.files.add(1);
            }
            Ok(())
        };
        publish.await.map_err(|error: perfscope_core::Error| self.failure(error))
    }
}

async fn next_chunk(chunks: &mut Streaming<ElfFile>) -> Result<Option<ElfFile>, Status> {
    let next = timeout(CHUNK_PATIENCE, chunks.message()).await;
    next.map_err(|_| Status::deadline_exceeded("the upload stalled"))?
}

/// Whether the bytes are what they were said to be.
fn check(file: &File, head: &ElfFile, id: &FileId) -> Result<Kinds, String> {
    let binary = Binary::open_with(path_of(file), DebugSearch::only([]));
    let binary = binary.map_err(|_| "it is not an ELF file")?;
    let kinds = Kinds::of(&binary).ok_or("it has no code, symbols or DWARF")?;
    let found = FileId::of(&binary);
    if let Some(damage) = binary.damage() {
        Err(damage.into())
    } else if found != *id {
        Err(format!("its build id is {found}, not {id}"))
    } else if !head.arch.is_empty() && Arch::from_name(&head.arch) != binary.arch() {
        Err(format!("its architecture is {}, not the one given", binary.arch()))
    } else if head.kinds != 0 && head.kinds != kinds.bits() {
        Err(format!("it holds {kinds}, not the kinds given"))
    } else {
        Ok(kinds)
    }
}
