//! Gives the files of a profile their ids, and says which may leave the host.

use std::collections::{HashMap, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use perfscope_symbols::{Binary, DebugSearch};

use super::sampler::Batch;
use crate::file_key::{FileId, FileKey};
use crate::task::is_chosen;
use crate::wire::Profile;

/// How long a file that is no longer sampled is held, to spare hashing it again.
const HELD_FOR: Duration = Duration::from_secs(600);

/// A file that the collector may have if it wants it.
pub(super) struct Offer {
    pub(super) key: FileKey,
    /// The program or library that it is, or is the debug file of.
    pub(super) origin: PathBuf,
    pub(super) binary: Binary,
}

impl Clone for Offer {
    fn clone(&self) -> Self {
        Self { key: self.key.clone(), origin: self.origin.clone(), binary: self.binary.share() }
    }
}

impl Offer {
    /// The file, and its separate debug file if there is one.
    pub(super) fn all_of(mut binary: Binary) -> Vec<Self> {
        let origin = binary.path().to_owned();
        // Only a build id could tie the two together at the collector.
        let debug = binary.build_id().and_then(|_| binary.debug_file());
        let debug = debug.and_then(|path| Binary::open_with(path, DebugSearch::only([])).ok());
        let offer = |binary: Binary| {
            // The hash of a file that has been rewritten would stand for another build than the one that ran.
            let key = FileKey::of(&binary)
                .filter(|_| binary.build_id().is_some() || !binary.has_changed())?;
            Some(Self { key, origin: origin.clone(), binary })
        };
        [Some(binary), debug].into_iter().flatten().filter_map(offer).collect()
    }
}

/// The binaries that stay on the host.
#[derive(Clone, Debug, Default)]
pub(super) struct DenyList {
    globs: Vec<String>,
    /// So that a copy under another name stays too.
    ids: HashSet<FileId>,
}

impl DenyList {
    pub(super) fn add(&mut self, pattern: &str) {
        // The kernel names a file by where its links lead.
        let real = Path::new(pattern).canonicalize().ok();
        let binary =
            real.as_ref().and_then(|real| Binary::open_with(real, DebugSearch::only([])).ok());
        self.ids.extend(binary.as_ref().map(FileId::of).into_iter().chain(pattern.parse().ok()));
        self.globs.extend(real.and_then(|real| real.to_str().map(Into::into)));
        self.globs.push(pattern.trim_end_matches('/').into());
    }

    /// A folder stands for all that is below it.
    pub(super) fn denies(&mut self, offer: &Offer) -> bool {
        let names = offer.origin.ancestors().map(Path::as_os_str).chain(offer.origin.file_name());
        if !self.globs.is_empty()
            && names.into_iter().any(|name| is_chosen(&self.globs, name.as_bytes()))
        {
            self.ids.insert(offer.key.id.clone());
        }
        self.ids.contains(&offer.key.id)
    }
}

/// Files by where we have them mapped. Each entry keeps its mapping, so no other file can get that address.
#[derive(Default)]
pub(super) struct Identities(HashMap<usize, (Instant, Vec<Offer>)>);

impl Identities {
    pub(super) fn complete(&mut self, batch: Batch) -> (Profile, Vec<Offer>) {
        let (Batch { mut profile, binaries }, mut offered) = (batch, Vec::new());
        for (module, binary) in binaries {
            let address = binary.bytes().as_ptr().addr();
            let known = self.0.remove(&address).map(|(_, offers)| offers);
            let offers = known.unwrap_or_else(|| Offer::all_of(binary));
            let Some(first) = offers.first() else { continue };
            profile.modules[module as usize].build_id = first.key.id.to_string();
            offered.extend(offers.iter().cloned());
            if first.binary.bytes().as_ptr().addr() == address {
                self.0.insert(address, (Instant::now(), offers));
            }
        }
        self.0.retain(|_, (used, _)| used.elapsed() < HELD_FOR);
        (profile, offered)
    }
}
