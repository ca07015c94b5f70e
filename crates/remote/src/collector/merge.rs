//! Adds up profiles, each event apart.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use perfscope_core::Notice;
use prost::Message;

use crate::moment::{now_ns, show};
use crate::task::{is_chosen, is_chosen_process};
use crate::wire::{
    Function, Location, MergeReply, MergeRequest, Module, NO_ID, Numbered, PROFILE_VERSION,
    Profile, Selection, Stack, Thread,
};

/// What one merge may hold, by a rough count.
const MAX_BYTES: usize = if cfg!(test) { 1 << 20 } else { 512 << 20 };
const BYTES_AN_ENTRY: usize = 200;
/// How long a profile may take from its end to the store.
const DELIVERY_NS: u64 = 3_000_000_000;
const MAX_CAVEATS: usize = 32;
const MAX_CAVEAT_BYTES: usize = 1024;

pub(super) struct Merger {
    request: MergeRequest,
    selection: Selection,
    events: BTreeMap<String, Sum>,
    profiles: u64,
    /// For each host, the run and end of its latest profile, and whether that was of the whole machine.
    latest: HashMap<String, (Vec<u8>, u64, bool)>,
    /// With the hosts that each is about.
    caveats: BTreeMap<String, (Notice, BTreeSet<String>)>,
    other_tasks: BTreeSet<String>,
    hosts: BTreeSet<String>,
    /// By the run's id.
    runs: HashMap<Vec<u8>, Sequence>,
}

/// The profiles that came of one run. They are numbered without a gap.
struct Sequence {
    host: String,
    first: u64,
    last: u64,
    count: u64,
    /// The end of the last, and how soon it promised another.
    promise: (u64, u64),
}

impl Sequence {
    /// When it fell silent, if a promised profile should have come by `horizon_ns`.
    fn broken_off_at(&self, horizon_ns: u64) -> Option<u64> {
        let (end_ns, within_ns) = self.promise;
        let due_ns = end_ns.saturating_add(within_ns).saturating_add(DELIVERY_NS);
        (within_ns > 0 && due_ns < horizon_ns).then_some(end_ns)
    }

    fn missing(&self) -> u64 {
        (self.last - self.first).saturating_sub(self.count - 1)
    }
}

#[derive(Default)]
struct Sum {
    /// Only its times and counts are used.
    totals: Profile,
    modules: Numbered<Module>,
    locations: Numbered<Location>,
    threads: Numbered<Thread>,
    /// By the thread, followed by the locations.
    stacks: HashMap<Box<[u32]>, (u64, u64)>,
    frames: usize,
    /// The bytes of the names in the modules, locations and threads.
    text: usize,
}

impl Merger {
    pub(super) fn new(request: MergeRequest) -> Self {
        let (events, latest, caveats, other_tasks, hosts, runs) = Default::default();
        let selection = request.selection.clone().unwrap_or_default();
        Self { request, selection, events, profiles: 0, latest, caveats, other_tasks, hosts, runs }
    }

    pub(super) fn wants_host(&self, host: &str) -> bool {
        is_chosen(&self.selection.hosts, host.as_bytes())
    }

    /// The thread as the result will have it, if it is selected.
    fn reduce(&self, thread: &Thread, host: &str) -> Option<Thread> {
        let Selection { containers, cgroups, processes, .. } = &self.selection;
        // A name such as LXC's is no id: `web` must not choose `web-db`.
        let is_id = || crate::agent::is_container_id(&thread.container);
        let in_container = containers.is_empty()
            || !thread.container.is_empty()
                && (is_chosen(containers, thread.container.as_bytes())
                    || is_id()
                        && containers.iter().any(|start| thread.container.starts_with(start)));
        let cgroup = std::path::Path::new(&thread.cgroup);
        let in_cgroup = || {
            let mut above = cgroup.ancestors().filter_map(|above| above.to_str());
            above.any(|above| {
                is_chosen(cgroups, above.as_bytes())
                    || is_chosen(cgroups, above.trim_start_matches('/').as_bytes())
            })
        };
        let in_process = || {
            is_chosen_process(processes, &thread.process_name)
                || processes.iter().any(|pid| pid.parse() == Ok(thread.pid))
        };
        let MergeRequest { by_host, by_container, by_thread, .. } = self.request;
        (in_container && in_cgroup() && in_process()).then(|| Thread {
            pid: if by_thread { thread.pid } else { NO_ID },
            tid: if by_thread { thread.tid } else { NO_ID },
            name: thread.name.clone(),
            container: if by_container { thread.container.clone() } else { String::new() },
            host: if by_host { host.into() } else { String::new() },
            ..Thread::default()
        })
    }

    /// The profile's indexes must have been checked. Those of one host should come in order of time.
    pub(super) fn add(&mut self, mut profile: Profile) -> Result<(), String> {
        if !self.wants_host(&profile.host) {
            return Ok(());
        } else if profile.task != self.selection.task {
            self.other_tasks.extend(Some(profile.task).filter(|_| self.selection.task.is_empty()));
            return Ok(());
        }
        let number = profile.sequence;
        let promise = (profile.end_unix_ns, profile.next_within_ns);
        let new = || Sequence {
            host: profile.host.clone(),
            first: number,
            last: number,
            count: 0,
            promise,
        };
        let run = self.runs.entry(profile.run.clone()).or_insert_with(new);
        (run.first, run.last) = (run.first.min(number), run.last.max(number));
        run.count += 1;
        if number == run.last {
            run.promise = promise;
        }
        let threads: Vec<_> =
            profile.threads.iter().map(|thread| self.reduce(thread, &profile.host)).collect();
        let Selection { containers, cgroups, processes, .. } = &self.selection;
        let is_narrowed = !(containers.is_empty() && cgroups.is_empty() && processes.is_empty());
        // A profile that lost samples may have lost all those that were wanted.
        let is_whole = profile.lost == 0 && profile.dropped_profiles == 0;
        if is_narrowed && is_whole && threads.iter().all(Option::is_none) {
            return Ok(());
        }
        if !profile.is_blank() {
            self.profiles += 1;
            self.hosts.insert(profile.host.clone());
        }
        let this = (profile.run.clone(), profile.end_unix_ns, profile.whole_machine);
        if let Some((run, end_ns, whole_machine)) = self.latest.insert(profile.host.clone(), this)
            && run != profile.run
            && profile.start_unix_ns < end_ns
            && (whole_machine || profile.whole_machine)
        {
            let text = "two agents sampled at once, so some of that time counts twice";
            profile.add_notice(&Notice::new("agents_overlap", text));
        }
        for caveat in profile.notices() {
            let text = &caveat[..caveat.floor_char_boundary(MAX_CAVEAT_BYTES)];
            if self.caveats.len() < MAX_CAVEATS || self.caveats.contains_key(text) {
                let new = || (caveat.with_text(text), BTreeSet::new());
                self.caveats.entry(text.into()).or_insert_with(new).1.insert(profile.host.clone());
            }
        }
        self.events.entry(profile.event.clone()).or_default().add(profile, threads);
        let sums: usize = self.events.values().map(Sum::bytes).sum();
        if sums + self.runs.len() * BYTES_AN_ENTRY > MAX_BYTES {
            return Err("the selection has too many distinct stacks to merge; narrow it by time, host or process".into());
        }
        Ok(())
    }

    pub(super) fn finish(self) -> MergeReply {
        let mut notes = Vec::new();
        let broken = self.runs.values().filter(|run| run.missing() > 0);
        if let missing @ 1.. = broken.clone().map(Sequence::missing).fold(0, u64::saturating_add) {
            let text = format!(
                "on {}, {missing} profiles from within this time are missing: they wait in a spool, or were dropped",
                some_of(&broken.map(|run| run.host.clone()).collect())
            );
            notes.push(Notice::loss("profiles_missing", text));
        }
        let until_ns = Some(self.selection.until_unix_ns).filter(|&until_ns| until_ns > 0);
        let horizon_ns = until_ns.unwrap_or(u64::MAX).min(now_ns());
        let silent =
            self.runs.values().filter_map(|run| Some((run.broken_off_at(horizon_ns)?, &run.host)));
        if let Some((since_ns, _)) = silent.clone().min() {
            let text = format!(
                "on {}, an agent was killed or cut off in mid-run: what it sampled after {} is missing",
                some_of(&silent.map(|(_, host)| host.clone()).collect()),
                show(since_ns)
            );
            notes.push(Notice::loss("agent_silent", text));
        }
        if !self.other_tasks.is_empty() {
            let tasks = some_of(&self.other_tasks);
            let text = format!("the profiles of tasks are left out; --task shows each of {tasks}");
            notes.push(Notice::new("tasks_left_out", text));
        }
        notes.extend(
            self.caveats
                .values()
                .map(|(it, hosts)| it.with_text(format!("on {}, {it}", some_of(hosts)))),
        );
        let mut reply = MergeReply {
            events: self.events.into_iter().map(|(event, sum)| sum.finish(event)).collect(),
            profiles: self.profiles,
            hosts: self.hosts.len() as u64,
            ..MergeReply::default()
        };
        reply.add_notices(notes);
        reply
    }
}

fn some_of(names: &BTreeSet<String>) -> String {
    const SHOWN: usize = 5;
    let shown = names.iter().take(SHOWN).cloned().collect::<Vec<_>>().join(", ");
    match names.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

impl Sum {
    fn bytes(&self) -> usize {
        let entries =
            self.modules.len() + self.locations.len() + self.threads.len() + self.stacks.len();
        entries * BYTES_AN_ENTRY + self.frames * size_of::<u32>() + self.text
    }

    fn add(&mut self, mut profile: Profile, threads: Vec<Option<Thread>>) {
        let totals = &mut self.totals;
        if totals.end_unix_ns == 0 || profile.start_unix_ns < totals.start_unix_ns {
            totals.start_unix_ns = profile.start_unix_ns;
        }
        totals.end_unix_ns = totals.end_unix_ns.max(profile.end_unix_ns);
        for (sum, more) in [
            (&mut totals.lost, profile.lost),
            (&mut totals.late, profile.late),
            (&mut totals.throttled, profile.throttled),
            (&mut totals.dropped_profiles, profile.dropped_profiles),
        ] {
            *sum = sum.saturating_add(more);
        }
        let text = &mut self.text;
        let number = |thread: Option<Thread>| {
            Some(self.threads.index_noting(thread?, |new| *text += new.encoded_len()))
        };
        let threads: Vec<_> = threads.into_iter().map(number).collect();
        // Only what the selected stacks use is taken over.
        let mut modules = vec![None; profile.modules.len()];
        let mut locations = vec![None; profile.locations.len()];
        let mut key = Vec::new();
        for stack in &profile.stacks {
            let Some(thread) = threads[stack.thread as usize] else { continue };
            key.clear();
            key.push(thread);
            for &index in &stack.locations {
                key.push(*locations[index as usize].get_or_insert_with(|| {
                    let location = std::mem::take(&mut profile.locations[index as usize]);
                    let own = location.module as usize;
                    let module = *modules[own].get_or_insert_with(|| {
                        let module = std::mem::take(&mut profile.modules[own]);
                        self.modules.index_noting(module, |new| *text += new.encoded_len())
                    });
                    self.locations.index_noting(Location { module, ..location }, |new| {
                        *text += new.encoded_len() + new.functions.len() * size_of::<Function>();
                    })
                }));
            }
            match self.stacks.get_mut(&key[..]) {
                Some(sum) => {
                    *sum = (sum.0.saturating_add(stack.samples), sum.1.saturating_add(stack.period))
                }
                None => {
                    self.frames += key.len();
                    self.stacks.insert(key[..].into(), (stack.samples, stack.period));
                }
            }
        }
    }

    fn finish(self, event: String) -> Profile {
        let mut stacks = Vec::from_iter(self.stacks);
        stacks.sort_unstable();
        let stack = |(key, (samples, period)): (Box<[u32]>, _)| Stack {
            thread: key[0],
            locations: key[1..].into(),
            samples,
            period,
        };
        Profile {
            version: PROFILE_VERSION,
            event,
            modules: self.modules.into_list(),
            locations: self.locations.into_list(),
            threads: self.threads.into_list(),
            stacks: stacks.into_iter().map(stack).collect(),
            ..self.totals
        }
    }
}

/// Takes an encoded `Profile` as a collector and then a client would. Gives its samples before and after.
pub fn merge_for_fuzzing(encoded: &[u8]) -> Option<(u64, u64)> {
    let _ = Profile::unpack(encoded);
    let profile = Profile::unpack(&zstd::bulk::compress(encoded, 1).ok()?).ok()?;
    let before = profile.samples();
    let selection = Some(Selection { task: profile.task.clone(), ..Selection::default() });
    let mut merger = Merger::new(MergeRequest {
        selection,
        by_host: true,
        by_thread: true,
        ..MergeRequest::default()
    });
    merger.add(profile).ok()?;
    let after =
        crate::Merged::new(merger.finish()).and_then(|merged| merged.samples(&Default::default()));
    Some((
        before,
        after.map_or(0, |events| events.iter().map(|samples| samples.whole().samples).sum()),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives how many profiles, each with a new function, were taken before one was refused.
    fn taken(name_bytes: usize) -> usize {
        let mut merger = Merger::new(MergeRequest::default());
        let mut outcomes = (0..100_000).map(|address| {
            let functions = vec![Function { name: vec![b'f'; name_bytes], ..Function::default() }];
            merger.add(Profile {
                modules: vec![Module::default()],
                locations: vec![Location { address, functions, ..Location::default() }],
                threads: vec![Thread::default()],
                stacks: vec![Stack { locations: vec![0], samples: 1, ..Stack::default() }],
                ..Profile::default()
            })
        });
        outcomes.position(|outcome| outcome.is_err_and(|why| why.contains("narrow it"))).unwrap()
    }

    #[test]
    fn a_run_that_breaks_its_promise_within_the_selection_is_told() {
        const SECOND: u64 = 1_000_000_000;
        let notes = |promises: &[u64], until: u64| {
            let selection =
                Some(Selection { until_unix_ns: until * SECOND, ..Selection::default() });
            let mut merger = Merger::new(MergeRequest { selection, ..MergeRequest::default() });
            for (sequence, within) in (0..).zip(promises) {
                let (end_unix_ns, next_within_ns) = (10 * SECOND * (sequence + 1), within * SECOND);
                let (host, blank) = ("db".into(), Profile::default());
                merger
                    .add(Profile { host, sequence, end_unix_ns, next_within_ns, ..blank })
                    .unwrap();
            }
            merger.finish().notes.concat()
        };
        assert!(notes(&[10, 10], 60).contains("after 1970-01-01T00:00:20Z is missing"));
        assert_eq!(notes(&[10, 10], 29), "", "the next one ends outside the selection");
        assert_eq!(notes(&[10, 0], 60), "");
    }

    #[test]
    fn a_merge_is_refused_at_its_size_whether_stacks_or_names_fill_it() {
        perfscope_testkit::within(64, 60, || {
            assert!((2000..2600).contains(&taken(1)), "{}", taken(1));
            assert_eq!(taken(100_000), 10);
        });
    }
}
