//! `perfscope ftrace`, and the library's control of the kernel. What changes ftrace runs only in guests.

mod analysis;
mod control;
mod faults;
mod filters;
mod leftovers;
mod listen;
mod random_filters;
mod record;
mod report;
mod stored;

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use perfscope_testkit::{Run, Value, perfscope};
use perfscope_tracefs::TraceFs;

/// ftrace is one for the whole machine, so the tests take turns.
fn ftrace() -> (MutexGuard<'static, ()>, TraceFs) {
    static TURN: Mutex<()> = Mutex::new(());
    (
        TURN.lock().unwrap_or_else(PoisonError::into_inner),
        TraceFs::find_or_mount().expect("tracefs"),
    )
}

/// All that a command could leave changed.
fn machine_state(tracefs: &TraceFs) -> Vec<String> {
    let files = "current_tracer tracing_on set_event set_event_pid set_ftrace_pid set_ftrace_notrace_pid set_ftrace_filter \
                 set_graph_function max_graph_depth trace_clock trace_options events/sched/sched_switch/filter \
                 events/sched/sched_switch/trigger";
    let texts = files
        .split(' ')
        .map(|file| std::fs::read_to_string(tracefs.path().join(file)).expect(file));
    texts
        .chain(
            tracefs
                .instances()
                .expect("instances")
                .iter()
                .map(|instance| instance.name().to_owned()),
        )
        .collect()
}

fn events(file: &Path) -> Vec<Value> {
    perfscope!("ftrace", "report", "--format", "json", file).success().table("event")
}

fn trace_cmd_report(file: &Path) -> String {
    Run::new("trace-cmd").words("report -N -i").arg(file).success().stdout
}
