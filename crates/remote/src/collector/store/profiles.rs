//! Profiles, by the hour in which they end and by host.

use std::ops::Range;

use object_store::path::Path;
use perfscope_core::Result;

use super::{Store, host_part, name_of};
use crate::token::hex;
use crate::wire::Profile;

pub(super) const HOUR_NS: u64 = 3_600_000_000_000;

impl Store {
    /// A copy lands on the same path, and so never counts twice.
    pub(in crate::collector) async fn put_profile(
        &self,
        profile: &Profile,
        packed: Vec<u8>,
    ) -> Result<()> {
        let Profile { end_unix_ns: end, sequence, .. } = profile;
        let (hour, host, run) = (end / HOUR_NS, host_part(&profile.host), hex(&profile.run));
        self.write(&format!("v1/profiles/{hour}/{host}/{end}-{run}-{sequence}").into(), packed)
            .await
    }

    /// The folders that may have profiles from `times`, oldest first. Each is of one host.
    pub(in crate::collector) async fn profile_folders(
        &self,
        times: &Range<u64>,
    ) -> Result<Vec<Path>> {
        let wanted = times.start / HOUR_NS..=times.end / HOUR_NS;
        let mut hours = self.folders_in(&"v1/profiles".into()).await?;
        hours.retain(|hour| name_of(hour).parse().is_ok_and(|hour| wanted.contains(&hour)));
        hours.sort();
        let mut folders = Vec::new();
        for hour in hours {
            folders.extend(self.folders_in(&hour).await?);
        }
        Ok(folders)
    }

    /// Those that end in `times`, oldest first.
    pub(in crate::collector) async fn profiles_in(
        &self,
        folder: &Path,
        times: &Range<u64>,
    ) -> Result<Vec<Path>> {
        let end_ns = |path: &Path| name_of(path).split('-').next()?.parse().ok();
        let mut paths: Vec<_> =
            self.list(folder).await?.into_iter().map(|object| object.location).collect();
        paths.retain(|path| end_ns(path).is_some_and(|end_ns| times.contains(&end_ns)));
        paths.sort();
        Ok(paths)
    }
}
