//! A collector's answer, in the forms that reports are made from.

use std::collections::BTreeMap;

use perfscope_analyzers::render::printable;
use perfscope_analyzers::report::{Frame, FrameKind, Summary, Table};
use perfscope_analyzers::samples::{
    Filter, HotEvent, HotFunction, SampledThread, Samples, SamplesBuilder, Weight,
};
use perfscope_core::{Error, Notice, Result};

use crate::moment::show;
use crate::wire::{CodeKind, Function, Location, MergeReply, Module, NO_ID, Profile, Thread};

/// Many profiles added up, with their functions named.
#[derive(Debug)]
pub struct Merged(MergeReply);

impl Merged {
    pub(crate) fn new(reply: MergeReply) -> Result<Self> {
        reply.events.iter().try_for_each(Profile::check_indexes).map_err(Error::input)?;
        Ok(Self(reply))
    }

    /// Whether the selection matched no profile.
    pub fn is_empty(&self) -> bool {
        self.0.profiles == 0
    }

    /// A line on how many profiles and hosts these are, and the time that they cover.
    pub fn describe(&self) -> String {
        let MergeReply { events, profiles, hosts, .. } = &self.0;
        let start = events.iter().map(|event| event.start_unix_ns).min();
        let span = start.zip(events.iter().map(|event| event.end_unix_ns).max());
        let span = span.map(|(start, end)| format!(", from {} to {}", show(start), show(end)));
        let plural = |count: &u64| if *count == 1 { "" } else { "s" };
        format!(
            "{profiles} profile{} of {hosts} host{}{}",
            plural(profiles),
            plural(hosts),
            span.unwrap_or_default()
        )
    }

    fn sum(&self, count: impl Fn(&Profile) -> u64) -> u64 {
        self.0.events.iter().map(count).fold(0, u64::saturating_add)
    }

    /// What qualifies the numbers: losses, missing files, and profiles that were left out.
    pub fn notices(&self) -> Vec<Notice> {
        let mut notices = Vec::new();
        if let lost @ 1.. = self.sum(|event| event.lost) {
            let text = format!("lost {lost} samples on these hosts, which these results lack");
            notices.push(Notice::loss("events_lost", text));
        }
        if let times @ 1.. = self.sum(|event| event.throttled) {
            let text =
                format!("kernels throttled sampling {times} times, which biases these results");
            notices.push(Notice::loss("throttled", text));
        }
        if let dropped @ 1.. = self.sum(|event| event.dropped_profiles) {
            let text = format!(
                "agents dropped {dropped} profiles in or before this time, which these results lack"
            );
            notices.push(Notice::loss("profile_dropped", text));
        }
        notices.extend(self.0.notices().map(|it| it.with_text(printable(it.as_bytes()))));
        notices
    }

    /// The texts of the [notices](Self::notices).
    pub fn notes(&self) -> Vec<String> {
        self.notices().into_iter().map(String::from).collect()
    }

    /// The table `summary`, as a run over events has it, with `profiles` and `hosts`.
    pub fn summary(&self) -> Table {
        let counts: [fn(&Profile) -> u64; 4] =
            [Profile::samples, |event| event.lost, |event| event.late, |event| event.throttled];
        let [events, lost, late, throttled] = counts.map(|count| self.sum(count));
        let summary = Summary::new(events, lost, late, throttled);
        summary.with("profiles", self.0.profiles).with("hosts", self.0.hosts).table()
    }

    fn events(&self, filter: &Filter) -> Result<Vec<&Profile>> {
        if filter.cpus.is_some() || filter.time_ns.is_some() {
            return Err(Error::usage(
                "a collector's samples carry no CPU or time of their own; --since and --until choose profiles",
            ));
        }
        let is_merged = |event: &Profile| event.threads.iter().any(|thread| thread.pid == NO_ID);
        if !(filter.pids.is_empty() && filter.tids.is_empty())
            && self.0.events.iter().any(is_merged)
        {
            return Err(Error::usage(
                "choosing by pid or tid needs a query that keeps threads apart",
            ));
        }
        let names: Vec<_> = self.0.events.iter().map(|event| event.event.as_str()).collect();
        let chosen = self.0.events.iter().zip(filter.choose_events(&names)?);
        Ok(chosen.filter_map(|(event, is_chosen)| is_chosen.then_some(event)).collect())
    }

    /// The samples of each event, for a [`View`](perfscope_analyzers::samples::View).
    pub fn samples(&self, filter: &Filter) -> Result<Vec<Samples>> {
        let gather = |profile: &Profile| {
            let mut samples = SamplesBuilder::new(&profile.event);
            let intern = |location| {
                frames(profile, location).into_iter().map(|frame| samples.frame(frame)).collect()
            };
            let places: Vec<Vec<_>> = profile.locations.iter().map(intern).collect();
            let mut frames = Vec::new();
            for stack in &profile.stacks {
                frames.clear();
                frames.extend(stack.locations.iter().flat_map(|&index| &places[index as usize]));
                let thread = sampled(&profile.threads[stack.thread as usize]);
                samples.add(&frames, &thread, Weight::new(stack.samples, stack.period));
            }
            samples.finish(filter)
        };
        Ok(self.events(filter)?.into_iter().map(gather).collect())
    }

    /// Each function comes with its build id. Two builds of one program are never mixed.
    pub(super) fn hot_events(&self, filter: &Filter) -> Result<Vec<HotEvent<&str>>> {
        let mut events = Vec::new();
        for profile in self.events(filter)? {
            let (mut whole, mut found) = (Weight::default(), BTreeMap::new());
            for stack in &profile.stacks {
                let weight = Weight::new(stack.samples, stack.period);
                whole += weight;
                let leaf = &profile.locations[stack.locations[0] as usize];
                let module = &profile.modules[leaf.module as usize];
                let Some(function) =
                    leaf.functions.last().filter(|function| !function.name.is_empty())
                else {
                    continue;
                };
                if filter.shows_thread(&sampled(&profile.threads[stack.thread as usize])) {
                    let new = || {
                        HotFunction::new(frame(module, function, false), module.build_id.as_str())
                            .build_id(&module.build_id)
                    };
                    let key =
                        (&module.build_id, &module.path, leaf.function_address, &function.name);
                    found.entry(key).or_insert_with(new).add(leaf.address, weight);
                }
            }
            events.push(HotEvent::new(&profile.event, whole, found.into_values()));
        }
        Ok(events)
    }
}

fn sampled(thread: &Thread) -> SampledThread<'_> {
    let mut sampled = SampledThread::default();
    (sampled.name, sampled.host, sampled.container) =
        (&thread.name, &thread.host, &thread.container);
    [sampled.pid, sampled.tid] = [thread.pid, thread.tid].map(|id| (id != NO_ID).then_some(id));
    sampled
}

/// Innermost inline first.
fn frames(profile: &Profile, location: &Location) -> Vec<Frame> {
    let module = &profile.modules[location.module as usize];
    let Some((real, inlined)) = location.functions.split_last() else {
        return vec![frame(module, &Function::default(), false)];
    };
    inlined
        .iter()
        .map(|function| frame(module, function, true))
        .chain([frame(module, real, false)])
        .collect()
}

fn frame(module: &Module, function: &Function, is_inlined: bool) -> Frame {
    let kind = match module.kind() {
        CodeKind::Kernel => FrameKind::Kernel,
        CodeKind::Jit => FrameKind::Jit,
        CodeKind::Python => FrameKind::Python,
        CodeKind::Java => FrameKind::Java,
        CodeKind::JavaScript => FrameKind::JavaScript,
        CodeKind::Go => FrameKind::Go,
        CodeKind::User if is_inlined => FrameKind::Inlined,
        CodeKind::User => FrameKind::User,
    };
    let name = if function.name.is_empty() { b"[unknown]" } else { &function.name[..] };
    Frame::new(name).kind(kind).module(&module.path).source(&function.file, function.line)
}
