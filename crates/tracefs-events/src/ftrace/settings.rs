//! What to trace, and applying that in a way that can be taken back.

use std::collections::BTreeMap;

use super::instance::{buffer_kb, trigger_removal};
use super::undo::{Undo, same_list, same_value};
use super::{Instance, refused};
use crate::control_file::Mode;
use crate::error::{did_you_mean, nearest};
use crate::{Expression, Result, TraceFs, owner};

/// Events to enable, with their filter and triggers.
#[derive(Clone, Debug)]
pub struct EventChoice {
    pattern: String,
    filters: Vec<String>,
    triggers: Vec<String>,
    enabled: bool,
}

impl EventChoice {
    /// `system:name`, a system, an event's name, or `all`. Each part may be a glob.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self { pattern: pattern.into(), filters: Vec::new(), triggers: Vec::new(), enabled: true }
    }

    /// Adds a filter in the kernel's grammar. All of them must hold.
    #[must_use]
    pub fn filter(mut self, filter: impl Into<String>) -> Self {
        self.filters.push(filter.into());
        self
    }

    /// Adds a trigger, such as `stacktrace if prio < 100`.
    #[must_use]
    pub fn trigger(mut self, trigger: impl Into<String>) -> Self {
        self.triggers.push(trigger.into());
        self
    }

    /// Leaves these events out, though an earlier choice took them in. Their triggers still fire.
    #[must_use]
    pub fn excluded(self) -> Self {
        Self { enabled: false, ..self }
    }
}

/// What an [`Instance`] should trace. What is not mentioned is left as it is.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    events: Vec<EventChoice>,
    pub(super) tracer: Option<String>,
    clock: Option<String>,
    buffer_kb: Option<u64>,
    cpus: Option<Vec<u32>>,
    pub(super) pids: Vec<u32>,
    follow_children: bool,
    /// By the name of their file.
    function_lists: BTreeMap<&'static str, Vec<String>>,
    max_graph_depth: Option<u32>,
    options: Vec<String>,
}

impl Settings {
    /// Settings that change nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds events.
    #[must_use]
    pub fn event(mut self, choice: EventChoice) -> Self {
        self.events.push(choice);
        self
    }

    /// Sets the tracer, such as `function` or `function_graph`.
    #[must_use]
    pub fn tracer(self, tracer: impl Into<String>) -> Self {
        Self { tracer: Some(tracer.into()), ..self }
    }

    /// Sets the trace clock, such as `mono`. The kernel empties the buffer when it changes.
    #[must_use]
    pub fn clock(self, clock: impl Into<String>) -> Self {
        Self { clock: Some(clock.into()), ..self }
    }

    /// Sets the size of each CPU's buffer, in KiB.
    #[must_use]
    pub fn buffer_kb(self, size: u64) -> Self {
        Self { buffer_kb: Some(size), ..self }
    }

    /// Traces only these CPUs.
    #[must_use]
    pub fn cpus(self, cpus: impl IntoIterator<Item = u32>) -> Self {
        Self { cpus: Some(cpus.into_iter().collect()), ..self }
    }

    /// Traces only this thread, and the others added.
    #[must_use]
    pub fn thread(mut self, tid: u32) -> Self {
        self.pids.push(tid);
        self
    }

    /// Also traces the threads and processes that the chosen threads start.
    #[must_use]
    pub fn follow_children(self, follow_children: bool) -> Self {
        Self { follow_children, ..self }
    }

    /// Limits the function tracers to functions that match this glob, or another one added.
    #[must_use]
    pub fn function(self, glob: impl Into<String>) -> Self {
        self.listed("set_ftrace_filter", glob.into())
    }

    /// Keeps the function tracers from functions that match.
    #[must_use]
    pub fn skip_function(self, glob: impl Into<String>) -> Self {
        self.listed("set_ftrace_notrace", glob.into())
    }

    /// Limits `function_graph` to calls made under functions that match. The kernel keeps one such list for all.
    #[must_use]
    pub fn graph_function(self, glob: impl Into<String>) -> Self {
        self.listed("set_graph_function", glob.into())
    }

    /// Limits how deep `function_graph` goes. The kernel keeps one depth for all.
    #[must_use]
    pub fn max_graph_depth(self, depth: u32) -> Self {
        Self { max_graph_depth: Some(depth), ..self }
    }

    /// Turns a trace option on, such as `stacktrace`; or off, with `no` before its name.
    #[must_use]
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    /// Whether these settings replace what the file holds.
    pub(super) fn replaces(&self, file: &str) -> bool {
        self.function_lists.contains_key(file)
            || (file == "max_graph_depth" && self.max_graph_depth.is_some())
    }

    fn listed(mut self, file: &'static str, glob: String) -> Self {
        self.function_lists.entry(file).or_default().push(glob);
        self
    }
}

impl TraceFs {
    /// The events that an [`EventChoice`]'s pattern names, as (system, name). None is an error.
    pub(crate) fn events_for(&self, pattern: &str) -> Result<Vec<(String, String)>> {
        let (system, name) = pattern
            .split_once([':', '/'])
            .unwrap_or((if pattern == "all" { "*" } else { pattern }, "*"));
        let [system, name] = [system, name].map(|part| if part.is_empty() { "*" } else { part });
        let mut found = if pattern.is_empty() { Vec::new() } else { self.matching(system, name)? };
        if pattern.contains([':', '/']) {
            return if found.is_empty() {
                Err(self.unknown_event(system, name))
            } else {
                Ok(found)
            };
        }
        found.extend(self.matching("*", pattern)?);
        found.sort();
        found.dedup();
        if found.is_empty() { Err(self.unknown_event("*", pattern)) } else { Ok(found) }
    }
}

pub(super) fn cpu_mask(cpus: &[u32]) -> String {
    let word = |index| {
        cpus.iter().filter(|&cpu| cpu / 32 == index).fold(0u32, |word, cpu| word | 1 << (cpu % 32))
    };
    let words = (0..=cpus.iter().max().map_or(0, |cpu| cpu / 32)).rev();
    words.map(|index| format!("{:x}", word(index))).collect::<Vec<_>>().join(",")
}

pub(super) fn choose(kind: &str, wanted: &str, offered: &[String]) -> Result<()> {
    if offered.iter().any(|name| name == wanted) {
        return Ok(());
    }
    let hint =
        did_you_mean(&nearest(wanted, offered.iter().map(String::as_str)).map(str::to_owned));
    Err(refused(format!(
        "there is no {kind} `{wanted}` here; {hint}the kernel offers: {}",
        offered.join(" ")
    )))
}

impl Instance {
    /// Applies the settings: all of them, or on an error none. It does not start or stop tracing.
    pub fn apply(&self, settings: &Settings) -> Result<()> {
        tracing::debug!(instance = self.name(), ?settings, "setting ftrace up");
        let mut undo = Undo::default();
        self.apply_with(settings, &mut undo).map(|()| undo.forget())
    }

    pub(super) fn apply_with(&self, settings: &Settings, undo: &mut Undo) -> Result<()> {
        let events = self.plan_events(&settings.events)?;
        if let Some(tracer) = &settings.tracer {
            choose("tracer", tracer, &self.tracers()?)?;
        }
        if let Some(clock) = &settings.clock {
            choose("clock", clock, &self.clocks()?)?;
            undo.set(self, "trace_clock", clock, |old| {
                crate::recording::dat::chosen_clock(old).to_owned()
            })?;
        }
        if let Some(size) = settings.buffer_kb {
            self.resize(size, undo)?;
        }
        if let Some(cpus) = &settings.cpus {
            let present = self.cpus()?;
            if cpus.is_empty() || cpus.iter().any(|cpu| !present.contains(cpu)) {
                return Err(refused(format!(
                    "choose among this machine's CPUs, 0 to {}",
                    present.last().unwrap_or(&0)
                )));
            }
            undo.set(self, "tracing_cpumask", &cpu_mask(cpus), same_value)?;
        }
        // The limits go in before the tracer, which would otherwise start on every function of every task.
        self.limit_threads(settings, undo)?;
        self.limit_functions(settings, undo)?;
        if let Some(tracer) = &settings.tracer {
            undo.set(self, "current_tracer", tracer, same_value)?;
        }
        settings.options.iter().try_for_each(|option| self.set_option(option, undo))?;
        for (folder, plan) in events {
            if let Some(filter) = plan.filter {
                let same_filter = |old: &str| {
                    if old.starts_with("none") { "0".to_owned() } else { old.trim().to_owned() }
                };
                undo.set(self, &format!("{folder}/filter"), &filter, same_filter)?;
            }
            for trigger in plan.triggers {
                self.write(&format!("{folder}/trigger"), trigger, Mode::Append)?;
                let removal = trigger_removal(trigger);
                undo.remember(self, &format!("{folder}/trigger"), removal, Mode::Append);
            }
            // The tracers' own events have a format and a filter, but no switch.
            if !folder.starts_with("events/ftrace/") {
                undo.set(
                    self,
                    &format!("{folder}/enable"),
                    if plan.enabled { "1" } else { "0" },
                    same_value,
                )?;
            }
        }
        Ok(())
    }

    fn resize(&self, size_kb: u64, undo: &mut Undo) -> Result<()> {
        const FILE: &str = "buffer_size_kb";
        let top = self.tracefs.top_instance();
        let before = top.read(FILE)?;
        undo.set(self, FILE, &size_kb.to_string(), |old| {
            buffer_kb(old).unwrap_or(1408).to_string()
        })?;
        // Older kernels, 6.1 among them, take any instance's resizing for the top level's, whose
        // buffer would then keep its tiny boot size for good.
        let was_cancelled = !self.name().is_empty()
            && before.contains("expanded")
            && !top.read(FILE)?.contains("expanded");
        match buffer_kb(&before).filter(|_| was_cancelled) {
            Some(promised) => top.write(FILE, &promised.to_string(), Mode::Replace),
            None => Ok(()),
        }
    }

    /// Finds every mistake that can be found before anything is changed.
    fn plan_events<'a>(
        &self,
        choices: &'a [EventChoice],
    ) -> Result<BTreeMap<String, EventPlan<'a>>> {
        let mut plans = BTreeMap::<_, EventPlan<'_>>::new();
        for choice in choices {
            for (system, name) in self.tracefs.events_for(&choice.pattern)? {
                let plan = plans.entry(format!("events/{system}/{name}")).or_default();
                plan.enabled = choice.enabled;
                plan.triggers.extend(&choice.triggers);
                for source in &choice.filters {
                    let filter = Expression::filter(source, &self.tracefs.format(&system, &name)?)?;
                    let filter = filter.kernel_filter().ok_or_else(|| {
                        refused(format!(
                            "the kernel cannot run the filter `{source}`: it only compares a field with a constant, \
                             and gets `[!a]` and `CPU & n` wrong; \
                             record without it, then filter with `perfscope ftrace report -F`"
                        ))
                    })?;
                    plan.filter = Some(
                        plan.filter
                            .take()
                            .map_or(filter.to_owned(), |first| format!("({first})&&({filter})")),
                    );
                }
            }
        }
        Ok(plans)
    }

    fn limit_threads(&self, settings: &Settings, undo: &mut Undo) -> Result<()> {
        if !settings.pids.is_empty() {
            if !owner::in_first_pid_namespace() {
                return Err(refused(
                    "ftrace knows tasks by the host's pids, and this is another pid namespace; run on the host",
                ));
            }
            let pids: String = settings.pids.iter().map(|pid| format!("{pid} ")).collect();
            undo.set(self, "set_event_pid", &pids, same_list)?;
            if self.has("set_ftrace_pid") {
                undo.set(self, "set_ftrace_pid", &pids, same_list)?;
            }
        }
        if settings.follow_children {
            self.set_option("event-fork", undo)?;
            if self.has("options/function-fork") {
                self.set_option("function-fork", undo)?;
            }
        }
        Ok(())
    }

    fn limit_functions(&self, settings: &Settings, undo: &mut Undo) -> Result<()> {
        let top = self.tracefs.top_instance();
        for (&file, globs) in &settings.function_lists {
            let holder = if file == "set_graph_function" { &top } else { self };
            if !holder.has(file) {
                return Err(refused(format!(
                    "this kernel has no {file}; it needs CONFIG_DYNAMIC_FTRACE and CONFIG_FUNCTION_GRAPH_TRACER"
                )));
            }
            undo.set(holder, file, "", same_list)?;
            for glob in globs {
                // Without the line break the kernel acts at close, where a refusal is not seen.
                holder.write(file, &format!("{glob}\n"), Mode::Append).map_err(|cause| {
                    refused(format!(
                        "{cause}; `perfscope ftrace list -f` shows the functions that can be traced"
                    ))
                })?;
            }
        }
        settings.max_graph_depth.map_or(Ok(()), |depth| {
            undo.set(&top, "max_graph_depth", &depth.to_string(), same_value)
        })
    }

    fn set_option(&self, option: &str, undo: &mut Undo) -> Result<()> {
        let known = self.options()?;
        let bare = |name: &str| name.strip_prefix("no").unwrap_or(name).to_owned();
        let Some(present) = known.iter().find(|name| bare(name) == bare(option)) else {
            return choose(
                "option",
                &bare(option),
                &known.iter().map(|name| bare(name)).collect::<Vec<_>>(),
            );
        };
        // Even in a private instance: the options of a tracer are shared by all on many kernels.
        undo.remember(self, "trace_options", present.clone(), Mode::Append);
        self.write("trace_options", option, Mode::Append)
    }
}

#[derive(Default)]
struct EventPlan<'a> {
    enabled: bool,
    filter: Option<String>,
    triggers: Vec<&'a String>,
}
