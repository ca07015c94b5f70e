//! Puts each profile in the spool as soon as it is taken, whatever the network is doing.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender, SyncSender, TrySendError};

use perfscope_core::Notice;

use super::courier::{Desk, Parcel};
use super::offers::{Identities, Offer};
use super::sampler::Batch;
use super::spool::Claimed;
use crate::moment::show;
use crate::wire::Profile;

/// A run of sampling that has not ended.
#[derive(Default)]
struct OpenRun {
    /// Only profiles that are sent get a number, so a gap tells the collector of a missing one.
    next_sequence: u64,
    /// Whether its last profile promised another.
    is_awaited: bool,
    /// What the next agent is to send if this one is killed.
    last_word: Option<Claimed>,
}

/// Runs until the samplers have gone.
pub(super) fn pack(
    desk: &Desk<'_>,
    batches: &Receiver<Batch>,
    uploader: &Sender<Vec<Offer>>,
    courier: &SyncSender<Parcel>,
) {
    let (mut identities, mut runs) = (Identities::default(), HashMap::<_, OpenRun>::new());
    for batch in batches {
        let (mut profile, offers) = identities.complete(batch);
        let _ = uploader.send(offers);
        desk.agent.clock.align(&mut profile);
        let mut run = runs.remove(&profile.run).unwrap_or_default();
        let goes_on = profile.next_within_ns > 0;
        // A blank one is sent only to take back the promise of the one before.
        if !profile.is_blank() || run.is_awaited {
            run.is_awaited = goes_on && !profile.is_blank();
            profile.next_within_ns *= u64::from(run.is_awaited);
            profile.sequence = run.next_sequence;
            run.next_sequence += 1;
            profile.dropped_profiles = desk.untold.swap(0, Ordering::Relaxed);
            hand_over(desk, &profile, courier);
        }
        if goes_on {
            let word = last_word(&profile, run.next_sequence, desk.untold.load(Ordering::Relaxed));
            // Without it, reports still tell that the run broke off.
            let _ = desk.spool.leave_word(&mut run.last_word, &word);
            runs.insert(profile.run, run);
        } else {
            run.last_word.into_iter().for_each(Claimed::remove);
        }
    }
    runs.into_values().filter_map(|run| run.last_word).for_each(Claimed::remove);
}

fn hand_over(desk: &Desk<'_>, profile: &Profile, courier: &SyncSender<Parcel>) {
    let (stands_for, mut dropped) = (profile.stands_for(), Vec::new());
    let packed = match profile.pack() {
        Ok(packed) => packed,
        Err(cause) => {
            return desk.put_off(Parcel { packed: Vec::new(), stands_for, spooled: Err(cause) });
        }
    };
    // One that the spool cannot take may still be sent.
    let spooled = desk.spool.put_profile(profile, &packed, &mut dropped);
    if !dropped.is_empty() {
        desk.teller.notice(Notice::loss(
            "profile_dropped",
            "the spool is full, so its oldest profiles are dropped; see --spool-size",
        ));
    }
    dropped.into_iter().for_each(|stood_for| desk.count_dropped(stood_for));
    if let Err(TrySendError::Full(parcel) | TrySendError::Disconnected(parcel)) =
        courier.try_send(Parcel { packed, stands_for, spooled })
    {
        desk.put_off(parcel);
    }
}

/// A profile that stands for the one which is being taken after `latest`.
fn last_word(latest: &Profile, sequence: u64, untold: u64) -> Profile {
    let since = show(latest.end_unix_ns);
    let mut word = Profile {
        version: latest.version,
        run: latest.run.clone(),
        sequence,
        host: latest.host.clone(),
        task: latest.task.clone(),
        event: latest.event.clone(),
        start_unix_ns: latest.end_unix_ns,
        end_unix_ns: latest.end_unix_ns + 1,
        on_collector_clock: latest.on_collector_clock,
        dropped_profiles: untold + 1,
        ..Profile::default()
    };
    let text = format!("an agent was killed, and lost what it had sampled since {since}");
    word.add_notice(&Notice::loss("agent_killed", text));
    word
}
