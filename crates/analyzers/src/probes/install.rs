//! Probes that last as long as one run.

use perfscope_core::{Error, ErrorKind, EventKind, EventRequest, Notice, Result, Target};
use perfscope_tracefs::{ProbeKind, TraceFs};

use super::placed::{Group, Placed};
use super::subject::Subject;
use super::target_code::TargetCode;
use super::{Code, ProbeSpec, ResolvedProbe, heap};

/// The probes of a list of requests, removed on drop. Close their events first.
#[derive(Debug, Default)]
pub struct InstalledProbes {
    /// Before `group`, whose events these hold open.
    pub(super) placed: Vec<Placed>,
    pub(super) group: Option<Group>,
    code: Option<TargetCode>,
    notices: Vec<Notice>,
    /// Whether every file that the target mapped was seen.
    pub(super) is_followed: bool,
    has_kprobes: bool,
    #[cfg(feature = "bpf")]
    pub(super) heap_hooks: Option<perfscope_core::bpf::HeapHooks>,
}

impl InstalledProbes {
    /// Adds each [`EventKind::Probe`] to tracefs, and makes its request one for the new tracepoint,
    /// labelled as the probe was typed. It also removes the probes that killed runs left behind.
    ///
    /// A path means the file that is there now. [`install_for`](Self::install_for) takes the target's.
    pub fn install(requests: &mut [EventRequest]) -> Result<Self> {
        Self::add_all(requests, None)
    }

    /// As [`install`](Self::install), in the files that `target` really has: replaced, deleted, in a container
    /// or in another folder.
    pub fn install_for(requests: &mut [EventRequest], target: &Target) -> Result<Self> {
        Self::add_all(requests, Some(target))
    }

    fn add_all(requests: &mut [EventRequest], target: Option<&Target>) -> Result<Self> {
        let mut installed = Self::default();
        check_lasting_kprobes(requests)?;
        let spec = |request: &EventRequest| match &request.kind {
            EventKind::Probe(text) => ProbeSpec::parse(text).ok(),
            _ => None,
        };
        let specs: Vec<_> = requests.iter().filter_map(spec).collect();
        for request in requests {
            let EventKind::Probe(text) = request.kind.clone() else { continue };
            let name = match installed.add(&text, &specs, target) {
                Ok(name) => name,
                // No event has this name, and a missing optional tracepoint is passed over.
                Err(_) if request.optional => "0".into(),
                Err(error) => return Err(error),
            };
            let system = installed.group.as_ref().map_or("probe", |it| it.probes.group()).into();
            request.kind = EventKind::Tracepoint { system, name };
            request.label.get_or_insert(text);
        }
        if installed.group.is_none() {
            // A run with no probes of its own has no reason to mount tracefs, or to fail for want of it.
            let _ = TraceFs::at("/sys/kernel/tracing").sweep_probes();
        }
        Ok(installed)
    }

    /// What the user should know, such as that inlined copies have no return to probe.
    pub fn notices(&self) -> &[Notice] {
        &self.notices
    }

    /// Whether some probe follows a function's jumps, so that its samples can be counted and its hits cannot.
    pub fn needs_samples(&self) -> bool {
        self.placed.iter().flat_map(|placed| &placed.parts[0].events).any(|event| event.is_followed)
    }

    /// Whether some probe is in a file that the target does not hold from the start. Only a run that follows files
    /// can then tell a count of 0 from a probe that could not fire, and leave a file that is being overwritten.
    pub fn awaits_files(&self) -> bool {
        let Some(code) = &self.code else { return false };
        let in_programs = self.placed.iter().filter(|placed| placed.subject.is_some());
        let mut files = in_programs.flat_map(|placed| &placed.parts[0].files);
        files.any(|file| !code.is_named || code.used.iter().all(|used| !used.is(file)))
    }

    /// What the user should know once the run is over: that the kernel missed some hits, or that a probe's file
    /// was not in use.
    pub fn final_notices(&self) -> Vec<Notice> {
        let Some(group) = &self.group else { return Vec::new() };
        let missed = |placed: &Placed| {
            let notice = match group.probes.missed(&placed.parts[0].events[0].name) {
                Ok(0) => return None,
                Ok(hits) => Notice::loss(
                    "probe_missed",
                    format!(
                        "the kernel missed {hits} hits on the whole machine, so counts may be low; \
                         they came inside another probe, or too many calls were under way at once"
                    ),
                ),
                Err(error) => Notice::new(
                    "probe_missed",
                    format!("cannot tell whether hits were missed: {error}"),
                ),
            };
            Some(notice.about(&placed.title))
        };
        let mut notices: Vec<_> = self.placed.iter().filter_map(missed).collect();
        if self.has_kprobes
            && let Err(error) = TraceFs::check_kprobes_fire()
        {
            notices.push(Notice::loss(
                "probe_missed",
                format!("they were switched off during the run, and {error}"),
            ));
        }
        let when = if self.is_followed { "during the run" } else { "when the run began" };
        notices.extend(self.unmapped().filter(|_| !self.is_strict()).map(|(title, files)| {
            let text =
                format!("{title} never fired, and the target did not have {files} mapped {when}");
            Notice::new("probe_file_unused", text)
        }));
        notices
    }

    /// Fails if, now that the run is over, a probe turns out to have had no way to fire.
    pub(crate) fn check_were_mapped(&self) -> Result<()> {
        self.unmapped().find(|_| self.is_strict()).map_or(Ok(()), |(title, files)| {
            let message = format!(
                "{title} could not fire: the target never mapped {files}. /proc/PID/maps lists the files of a process"
            );
            Err(Error::new(ErrorKind::NoTarget, message))
        })
    }

    /// A cgroup or a machine may well not run a program for a while.
    pub(super) fn is_strict(&self) -> bool {
        self.is_followed && self.code.as_ref().is_some_and(|code| code.is_named)
    }

    /// Whether the target had a thread of this process at the start. Any of its threads may map code for that one.
    pub(super) fn has_process(&self, pid: u32) -> bool {
        self.code.as_ref().is_some_and(|code| code.is_named && code.pids.contains(&pid))
    }

    /// The title and the files of each probe that the target is not known to have had in it.
    fn unmapped(&self) -> impl Iterator<Item = (&str, String)> {
        let was_hit = |placed: &Placed| {
            let mut events = placed.parts.iter().flat_map(|part| &part.events);
            let hits = |name| self.group.as_ref()?.probes.hits(name).ok();
            events.any(|event| hits(&event.name) != Some(0))
        };
        self.placed.iter().filter(move |placed| !placed.is_mapped && !was_hit(placed)).map(
            |placed| {
                let files = match (&placed.subject, placed.parts[0].files.first()) {
                    (Some(Subject::Named { .. }), Some(file)) => file.name.display().to_string(),
                    // Its file has been taken out of it, for being written to.
                    (Some(Subject::Named { name, .. }), None) => name.clone(),
                    (Some(Subject::Heap(..)), _) => "a file with a malloc".into(),
                    _ => "a file that it can be put in".into(),
                };
                (&*placed.title, files)
            },
        )
    }

    /// Gives the name of the probe's event.
    fn add(&mut self, text: &str, all: &[ProbeSpec], target: Option<&Target>) -> Result<String> {
        if let Some(event) = super::go_locks::EVENTS.iter().position(|own| *own == text) {
            return self.add_go_locks(event, target);
        }
        let of_heap = heap::parse(text);
        let (title, event) = of_heap.as_ref().map_or((text, 0), |(event, ..)| ("--malloc", *event));
        if let Some(placed) = self.placed.iter().find(|placed| placed.title == title) {
            return Ok(placed.parts[0].events[event].name.clone());
        }
        let mut notices = Vec::new();
        let placed = match of_heap {
            Some((_, files, layout)) => {
                self.in_programs(title, target, &mut notices, |_| Subject::Heap(files, layout))
            }
            None => self.typed(title, ProbeSpec::parse(text)?.among(all), target, &mut notices),
        };
        let placed = placed.map_err(|error| error.about(title))?;
        self.notices.extend(notices.iter().map(|notice| notice.about(title)));
        let name = placed.parts[0].events[event].name.clone();
        self.placed.push(placed);
        Ok(name)
    }

    fn add_go_locks(&mut self, event: usize, target: Option<&Target>) -> Result<String> {
        const TITLE: &str = "Go's mutexes";
        // The first of the events places them all.
        if event == 0 {
            let placed = self.in_programs(TITLE, target, &mut Vec::new(), |_| Subject::GoLocks)?;
            // Nobody named a file, so it is no fault if none is run.
            self.placed.push(Placed { is_mapped: true, ..placed });
        }
        let placed = self.placed.iter().find(|placed| placed.title == TITLE);
        let name = placed.map(|placed| placed.parts[0].events[event].name.clone());
        name.ok_or_else(|| Error::new(ErrorKind::Unsupported, "the target has no Go program"))
    }

    fn typed(
        &mut self,
        title: &str,
        spec: ProbeSpec,
        target: Option<&Target>,
        notices: &mut Vec<Notice>,
    ) -> Result<Placed> {
        if let Code::User(name) = spec.code.clone() {
            return self
                .in_programs(title, target, notices, |code| Subject::named(spec, name, code));
        }
        let mut resolved = ResolvedProbe::new(&spec)?;
        notices.append(&mut resolved.notices);
        self.has_kprobes = true;
        Placed::in_kernel(title, &resolved, Group::made(&mut self.group)?)
    }

    fn in_programs(
        &mut self,
        title: &str,
        target: Option<&Target>,
        notices: &mut Vec<Notice>,
        subject: impl FnOnce(&TargetCode) -> Subject,
    ) -> Result<Placed> {
        let code = match &mut self.code {
            Some(code) => code,
            empty => {
                empty.insert(target.map_or_else(|| Ok(TargetCode::unknown()), TargetCode::of)?)
            }
        };
        let placed = Placed::in_programs(title, subject(code), code, &mut self.group, notices)?;
        Ok(Placed { is_mapped: placed.is_mapped || target.is_none(), ..placed })
    }
}

/// Refuses the kprobes that others have added, while kprobes are switched off.
fn check_lasting_kprobes(requests: &[EventRequest]) -> Result<()> {
    let Err(refusal) = TraceFs::check_kprobes_fire() else { return Ok(()) };
    let mut probes =
        TraceFs::find_or_mount().and_then(|tracefs| tracefs.probes()).unwrap_or_default();
    probes.retain(|probe| probe.kind == ProbeKind::Kernel);
    let matches = |pattern: &str, name: &str| {
        perfscope_tracefs::glob_match(pattern.as_bytes(), name.as_bytes())
    };
    let is_kprobe = |request: &&EventRequest| match &request.kind {
        EventKind::Tracepoint { system, name } => {
            probes.iter().any(|probe| matches(system, &probe.group) && matches(name, &probe.name))
        }
        _ => false,
    };
    requests
        .iter()
        .find(is_kprobe)
        .map_or(Ok(()), |request| Err(Error::from(refusal).about(request.name())))
}
