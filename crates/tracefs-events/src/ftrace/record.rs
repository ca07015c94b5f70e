//! Recording in a private instance.

use super::describe::Aftermath;
use super::drain::Drain;
use super::instance::entries;
use super::output::Output;
use super::settings::choose;
use super::undo::{Undo, same_list, same_value};
use super::{Destination, Instance, Settings, refused};
use crate::control_file::Mode;
use crate::{Result, TraceFs, owner};

/// What was saved.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Recorded {
    /// The size of the pages, before any compression.
    pub bytes: u64,
    /// The events that the kernel overwrote or dropped.
    pub lost: u64,
}

/// Records in an instance of its own. Finished or dropped, it leaves ftrace as it found it.
///
/// Some tracers run only at the top level, as `function_graph` does before Linux 6.10. The top level is then
/// borrowed, if it is idle and empty. Changes to what others share are noted under `/run/perfscope`, so that the
/// next [sweep](TraceFs::sweep) can take them back if this one is killed.
#[derive(Debug)]
pub struct Recorder {
    // An instance cannot be removed while its files are open, so the drain is dropped first.
    drain: Drain,
    lease: Lease,
    output: Output,
}

#[derive(Debug)]
struct Lease {
    instance: Instance,
    undo: Undo,
    held: bool,
}

impl Lease {
    fn take(tracefs: &TraceFs, settings: &Settings) -> Result<Self> {
        let top = tracefs.top_instance();
        tracefs.sweep_instances()?;
        let lease = |instance| Self { instance, undo: Undo::journaled(), held: true };
        let private = lease(tracefs.create_instance(&owner::temporary_name())?);
        let Some(tracer) = &settings.tracer else { return Ok(private) };
        choose("tracer", tracer, &top.tracers()?)?;
        if tracer == "function_graph" {
            refuse_limits(&top, settings, &["set_graph_function", "max_graph_depth"])?;
        }
        if private.instance.tracers()?.contains(tracer) {
            return Ok(private);
        }
        if top.tracer()? != "nop"
            || !top.enabled_events()?.is_empty()
            || top.cpu_stats()?.iter().any(|cpu| cpu.entries > 0)
        {
            return Err(refused(format!(
                "this kernel runs {tracer} only in the top-level buffer, which is in use; \
                 see `perfscope ftrace status`, and free it with `perfscope ftrace reset`"
            )));
        }
        let lists = ["set_ftrace_filter", "set_ftrace_notrace", "set_ftrace_pid", "set_event_pid"];
        refuse_limits(&top, settings, &lists)?;
        let mut borrowed = lease(top.clone());
        borrowed.undo.remember(&top, "trace", String::new(), Mode::Replace);
        Ok(borrowed)
    }

    fn release(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.held) {
            return Ok(());
        }
        let restored = self.undo.run();
        restored.and(if self.instance.is_private() { self.instance.remove() } else { Ok(()) })
    }
}

/// What somebody else left in one of these files would narrow the recording, and nothing in it would show that.
fn refuse_limits(top: &Instance, settings: &Settings, files: &[&str]) -> Result<()> {
    for file in files.iter().filter(|file| !settings.replaces(file)) {
        if entries(&top.read_if_there(file)?).any(|entry| entry != "0") {
            return Err(refused(format!(
                "something else has set {}, which would limit this recording too; \
                 if nothing is tracing, clear it with `perfscope ftrace reset`",
                top.path().join(file).display()
            )));
        }
    }
    Ok(())
}

impl Drop for Lease {
    fn drop(&mut self) {
        // What cannot be removed now is swept by the next run.
        let _ = self.release();
    }
}

impl Recorder {
    /// Sets everything up, with tracing off: turn it on through [`Self::instance`].
    pub fn new(tracefs: &TraceFs, settings: &Settings, destination: Destination) -> Result<Self> {
        let mut output = Output::open(destination)?;
        let mut lease = Lease::take(tracefs, settings)?;
        let Lease { instance, undo, .. } = &mut lease;
        undo.set(instance, "tracing_on", "0", same_value)?;
        // Moving a page calls enough functions to fill another.
        let traces_everyone = settings.tracer.is_some()
            && settings.pids.is_empty()
            && owner::in_first_pid_namespace();
        if traces_everyone && instance.has("set_ftrace_notrace_pid") {
            let us = rustix::thread::gettid().as_raw_nonzero().to_string();
            undo.set(instance, "set_ftrace_notrace_pid", &us, same_list)?;
        }
        instance.apply_with(settings, undo)?;
        if !instance.is_private() {
            // So that a thread added later through `instance` is taken back too.
            for list in ["set_event_pid", "set_ftrace_pid"] {
                undo.keep(instance, list)?;
            }
        }
        instance.write("trace", "", Mode::Replace)?;
        undo.seal(tracefs);
        let drain = Drain::open(instance)?;
        output.begin_buffer("", &instance.clock()?, drain.pages.page_size)?;
        Ok(Self { drain, lease, output })
    }

    /// The instance being recorded: for turning tracing on, and for markers.
    pub fn instance(&self) -> &Instance {
        &self.lease.instance
    }

    /// Moves full pages to the destination without waiting, and gives the bytes moved. Call it again at once if
    /// that is not 0, and otherwise within a few milliseconds.
    pub fn pump(&mut self) -> Result<u64> {
        self.drain.pump(&mut self.output)
    }

    /// Stops tracing, puts ftrace back, and completes the recording.
    pub fn finish(self) -> Result<Recorded> {
        let Self { mut lease, mut drain, mut output } = self;
        let mut aftermath = Aftermath::default();
        aftermath.only_enabled_events = true;
        let stopped = lease.instance.set_tracing(false).and_then(|()| drain.finish(&mut output));
        let (pages, bytes) = (drain.pages, drain.moved);
        drop(drain);
        stopped.and_then(|()| aftermath.add(&lease.instance, ""))?;
        let released = lease.release();
        let lost = aftermath.lost;
        output.finish(&aftermath.describe(&lease.instance.tracefs, output.event_ids(&pages))?)?;
        released.map(|()| Recorded { bytes, lost })
    }
}
