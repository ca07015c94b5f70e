//! One trace buffer with its settings: the top level, or a directory of `instances`.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::{held, refused};
use crate::control_file::{self, Mode};
use crate::recording::dat::{chosen_clock, lost_in_stats};
use crate::tracefs::{is_file_name, subdirectories};
use crate::{Error, Result, TraceFs, owner};

const DEFAULT_BUFFER_KB: u64 = 1408;

/// One trace buffer with its own events, tracer and clock.
#[derive(Clone, Debug)]
pub struct Instance {
    pub(super) tracefs: TraceFs,
    name: String,
    path: PathBuf,
}

/// What an instance is doing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Whether events are written to the buffer.
    pub tracing: bool,
    /// The tracer; `nop` for none.
    pub tracer: String,
    /// The trace clock.
    pub clock: String,
    /// Each CPU's buffer size in KiB, if they are all the same.
    pub buffer_kb: Option<u64>,
    /// The threads that events are limited to.
    pub pids: Vec<u32>,
    /// The functions that the function tracers are limited to.
    pub functions: Vec<String>,
    /// The events that are enabled or have a filter or trigger.
    pub events: Vec<EventStatus>,
    /// The counters of each CPU's buffer.
    pub cpus: Vec<CpuStats>,
}

/// How one event is set up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EventStatus {
    /// `system:name`.
    pub name: String,
    /// Whether it is recorded.
    pub enabled: bool,
    /// Its filter.
    pub filter: Option<String>,
    /// Its triggers.
    pub triggers: Vec<String>,
}

/// The counters of one CPU's buffer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CpuStats {
    /// The CPU.
    pub cpu: u32,
    /// Events waiting in the buffer.
    pub entries: u64,
    /// Events overwritten or dropped.
    pub lost: u64,
    pub(super) text: String,
}

impl TraceFs {
    /// The top-level buffer, which other tools share.
    pub fn top_instance(&self) -> Instance {
        Instance { tracefs: self.clone(), name: String::new(), path: self.path().to_owned() }
    }

    fn instance_named(&self, name: &str) -> Result<Instance> {
        if !is_file_name(name) {
            return Err(refused(format!(
                "{name:?} cannot name an instance: it must be a file name"
            )));
        }
        Ok(Instance {
            tracefs: self.clone(),
            name: name.to_owned(),
            path: self.path().join("instances").join(name),
        })
    }

    /// An instance that exists.
    pub fn instance(&self, name: &str) -> Result<Instance> {
        let instance = self.instance_named(name)?;
        match instance.path.try_exists() {
            Ok(true) => Ok(instance),
            Ok(false) => Err(refused(format!(
                "there is no instance `{name}`; `perfscope ftrace list -B` shows those there are"
            ))),
            Err(cause) => Err(Error::tracefs("read", &instance.path, cause)),
        }
    }

    /// Makes an instance, which stays until it is removed.
    pub fn create_instance(&self, name: &str) -> Result<Instance> {
        let instance = self.instance_named(name)?;
        fs::create_dir(&instance.path).map_err(|cause| match cause.kind() {
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => refused(format!(
                "cannot create {}: {cause}; this needs root, a writable tracefs and a kernel that is not locked down",
                instance.path.display()
            )),
            _ => Error::io("create", &instance.path, cause),
        })?;
        Ok(instance)
    }

    /// Every instance but the top level, by name.
    pub fn instances(&self) -> Result<Vec<Instance>> {
        let mut names = subdirectories(&self.path().join("instances"), "*")?;
        names.sort();
        names.iter().map(|name| self.instance_named(name)).collect()
    }

    /// Removes the private instances of recorders that are gone, and nobody else's. Gives their number.
    /// It also puts back the shared settings that they changed, unless somebody has changed those since.
    pub fn sweep_instances(&self) -> Result<usize> {
        let mut stale = self.instances()?;
        stale.retain(|instance| owner::is_stale(&instance.name));
        // Without the shared limits, their tracers would write down every function.
        stale.iter().for_each(|instance| drop(instance.set_tracing(false)));
        super::undo::sweep(self);
        Ok(stale.iter().filter(|instance| instance.remove().is_ok()).count())
    }
}

/// The entries of a list file. An empty list reads as a comment, or as `no pid`.
pub(super) fn entries(text: &str) -> impl Iterator<Item = &str> {
    text.lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#') && *line != "no pid")
}

/// Until it is first used a buffer is tiny, and reads as `7 (expanded: 1408)`.
pub(super) fn buffer_kb(text: &str) -> Option<u64> {
    text.trim().trim_end_matches(')').rsplit(' ').next()?.parse().ok()
}

impl Instance {
    /// The name; empty for the top level.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it is the private instance of some [`Recorder`](super::Recorder).
    pub fn is_private(&self) -> bool {
        owner::is_temporary(&self.name)
    }

    pub(super) fn has(&self, file: &str) -> bool {
        self.path.join(file).exists()
    }

    pub(super) fn read(&self, file: &str) -> Result<String> {
        control_file::read(&self.path.join(file))
    }

    /// As [`Self::read`], for a file that only some kernels have.
    pub(super) fn read_if_there(&self, file: &str) -> Result<String> {
        match self.read(file) {
            Err(Error::Io { source, .. }) if source.kind() == ErrorKind::NotFound => {
                Ok(String::new())
            }
            other => other,
        }
    }

    pub(super) fn write(&self, file: &str, text: &str, mode: Mode) -> Result<()> {
        control_file::write(&self.path, file, text, mode)
    }

    fn words(&self, file: &str) -> Result<Vec<String>> {
        Ok(self
            .read_if_there(file)?
            .split_whitespace()
            .map(|word| word.trim_matches(['[', ']']).to_owned())
            .collect())
    }

    /// The tracers that this instance can run.
    pub fn tracers(&self) -> Result<Vec<String>> {
        self.words("available_tracers")
    }

    /// The clocks on offer.
    pub fn clocks(&self) -> Result<Vec<String>> {
        self.words("trace_clock")
    }

    /// The trace options; one that is off starts with `no`.
    pub fn options(&self) -> Result<Vec<String>> {
        self.words("trace_options")
    }

    /// The functions that the function tracers can trace.
    pub fn functions(&self) -> Result<Vec<String>> {
        let top = self.tracefs.top_instance();
        if top.has("trace") && !top.has("available_filter_functions") {
            return Err(refused(
                "this kernel cannot trace functions; boot one built with CONFIG_DYNAMIC_FTRACE=y",
            ));
        }
        Ok(entries(&top.read("available_filter_functions")?).map(str::to_owned).collect())
    }

    /// The tracer in use; `nop` for none.
    pub fn tracer(&self) -> Result<String> {
        Ok(self.words("current_tracer")?.pop().unwrap_or_else(|| "nop".to_owned()))
    }

    /// The clock in use.
    pub fn clock(&self) -> Result<String> {
        Ok(chosen_clock(&self.read("trace_clock")?).to_owned())
    }

    /// Whether events are written to the buffer.
    pub(crate) fn is_tracing(&self) -> Result<bool> {
        Ok(self.read("tracing_on")?.trim() != "0")
    }

    /// Starts or stops writing to the buffer. The settings and the contents stay.
    pub fn set_tracing(&self, on: bool) -> Result<()> {
        self.write("tracing_on", if on { "1" } else { "0" }, Mode::Replace)
    }

    /// Empties the buffer, with what an unfinished [`extract`](super::extract) had taken from it.
    pub fn clear(&self) -> Result<()> {
        held::discard(self);
        self.write("trace", "", Mode::Replace)
    }

    /// Writes a marker into the buffer.
    pub fn mark(&self, text: &str) -> Result<()> {
        if !self.is_tracing()? {
            return Err(refused(
                "tracing is off, so the marker would be lost; turn it on with `perfscope ftrace start`",
            ));
        }
        self.write("trace_marker", text, Mode::Append)
    }

    /// The kernel's text of the buffer, or of one CPU's part. Reading it takes nothing away.
    pub fn open_text(&self, cpu: Option<u32>) -> Result<File> {
        self.open(cpu, "trace", 0)
    }

    /// The same text as a stream that waits for events, and consumes them.
    pub fn open_pipe(&self, cpu: Option<u32>) -> Result<File> {
        self.open(cpu, "trace_pipe", 0)
    }

    pub(super) fn open(&self, cpu: Option<u32>, file: &str, flags: u32) -> Result<File> {
        let path = cpu
            .map_or(self.path.clone(), |cpu| self.path.join(format!("per_cpu/cpu{cpu}")))
            .join(file);
        File::options()
            .read(true)
            .custom_flags(flags as i32)
            .open(&path)
            .map_err(|cause| Error::tracefs("read", &path, cause))
    }

    pub(super) fn cpus(&self) -> Result<Vec<u32>> {
        let names = subdirectories(&self.path.join("per_cpu"), "cpu*")?;
        let mut cpus: Vec<u32> = names.iter().filter_map(|name| name[3..].parse().ok()).collect();
        cpus.sort_unstable();
        Ok(cpus)
    }

    /// The counters of each CPU's buffer.
    pub(crate) fn cpu_stats(&self) -> Result<Vec<CpuStats>> {
        let stats = |cpu| {
            let text = self.read(&format!("per_cpu/cpu{cpu}/stats"))?;
            let entries = text
                .lines()
                .find_map(|line| line.strip_prefix("entries: ")?.parse().ok())
                .unwrap_or(0);
            Ok(CpuStats { cpu, entries, lost: lost_in_stats(&text), text })
        };
        self.cpus()?.into_iter().map(stats).collect()
    }

    /// The enabled events, as `system:name`.
    pub(crate) fn enabled_events(&self) -> Result<Vec<String>> {
        self.words("set_event")
    }

    fn event_statuses(&self) -> Result<Vec<EventStatus>> {
        let enabled = self.enabled_events()?;
        let mut statuses = Vec::new();
        for (system, event) in TraceFs::at(&self.path).event_names()? {
            let read = |file| self.read_if_there(&format!("events/{system}/{event}/{file}"));
            let name = format!("{system}:{event}");
            let filter = Some(read("filter")?.trim().to_owned())
                .filter(|filter| !matches!(filter.as_str(), "" | "none"));
            let triggers: Vec<_> = entries(&read("trigger")?).map(str::to_owned).collect();
            let enabled = enabled.contains(&name);
            if enabled || filter.is_some() || !triggers.is_empty() {
                statuses.push(EventStatus { name, enabled, filter, triggers });
            }
        }
        Ok(statuses)
    }

    /// Everything that is set.
    pub fn status(&self) -> Result<Status> {
        Ok(Status {
            tracing: self.is_tracing()?,
            tracer: self.tracer()?,
            clock: self.clock()?,
            buffer_kb: buffer_kb(&self.read("buffer_size_kb")?),
            pids: self.words("set_event_pid")?.iter().filter_map(|pid| pid.parse().ok()).collect(),
            functions: entries(&self.read_if_there("set_ftrace_filter")?)
                .map(str::to_owned)
                .collect(),
            events: self.event_statuses()?,
            cpus: self.cpu_stats()?,
        })
    }

    /// Turns off the tracer and every event, filter and trigger, and empties the buffer. Clock, buffer size and
    /// `tracing_on` become as at boot. If a step fails the rest are still tried.
    pub fn reset(&self) -> Result<()> {
        self.set_tracing(false)?;
        held::discard(self);
        let mut outcome = Ok(());
        let mut set = |file: &str, text: &str, mode| {
            if self.has(file) {
                let step = self.write(file, text, mode);
                outcome = std::mem::replace(&mut outcome, Ok(())).and(step);
            }
        };
        set("current_tracer", "nop", Mode::Replace);
        // A histogram cannot go while another uses its variables, so what is refused is tried once more.
        for last_try in [false, true] {
            let mut refusals = 0;
            for event in self.event_statuses()? {
                let folder = format!("events/{}", event.name.replacen(':', "/", 1));
                for trigger in event.triggers.iter().rev() {
                    let (file, removal) = (format!("{folder}/trigger"), trigger_removal(trigger));
                    match last_try {
                        true => set(&file, &removal, Mode::Append),
                        false => {
                            refusals +=
                                usize::from(self.write(&file, &removal, Mode::Append).is_err())
                        }
                    }
                }
                if event.filter.is_some() {
                    set(&format!("{folder}/filter"), "0", Mode::Replace);
                }
            }
            if refusals == 0 {
                break;
            }
        }
        for list in [
            "event",
            "event_pid",
            "event_notrace_pid",
            "ftrace_pid",
            "ftrace_notrace_pid",
            "ftrace_filter",
            "ftrace_notrace",
            "graph_function",
            "graph_notrace",
        ] {
            set(&format!("set_{list}"), "", Mode::Replace);
        }
        for zero in [
            "max_graph_depth",
            "options/stacktrace",
            "options/func_stack_trace",
            "options/event-fork",
            "options/function-fork",
        ] {
            set(zero, "0", Mode::Replace);
        }
        set("tracing_cpumask", &super::settings::cpu_mask(&self.cpus()?), Mode::Replace);
        set("trace_clock", "local", Mode::Replace);
        if buffer_kb(&self.read("buffer_size_kb")?)
            .is_none_or(|size| size.abs_diff(DEFAULT_BUFFER_KB) > 4)
        {
            set("buffer_size_kb", &DEFAULT_BUFFER_KB.to_string(), Mode::Replace);
        }
        set("trace", "", Mode::Replace);
        set("tracing_on", "1", Mode::Replace);
        outcome
    }

    /// Removes the instance, with all that it holds.
    pub fn remove(&self) -> Result<()> {
        if self.name.is_empty() {
            return Err(refused("the top-level buffer cannot be removed"));
        }
        fs::remove_dir(&self.path).map_err(|cause| Error::io("remove", &self.path, cause))?;
        held::discard(self);
        Ok(())
    }
}

/// The command that removes a trigger, from the way it was written or the way the kernel lists it.
pub(super) fn trigger_removal(trigger: &str) -> String {
    let trigger = trigger.trim_end_matches(" [active]").trim_end_matches(" [paused]");
    if trigger.starts_with("hist:") {
        return format!("!{trigger}");
    }
    let command = trigger.split(' ').next().unwrap_or_default();
    format!(
        "!{}",
        command.trim_end_matches(":unlimited").split(":count=").next().unwrap_or_default()
    )
}
