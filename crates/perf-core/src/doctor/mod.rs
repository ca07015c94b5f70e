//! What this kernel and user can do, and the command that mends each lack.
//!
//! ```
//! use perfscope_core::doctor::{self, Status};
//!
//! for check in doctor::examine()?.iter().filter(|check| check.status == Status::Lacking) {
//!     println!("no {}: {}", check.name, check.detail);
//! }
//! # Ok::<(), perfscope_core::Error>(())
//! ```

mod check;
#[cfg(feature = "bpf")]
mod ebpf;
mod leftovers;
mod limits;
mod machine;
mod sampling;
mod tracing;

pub use self::check::{Check, Status};
use self::machine::Machine;
use crate::Result;

/// Tries each thing that perfscope uses, and takes it away again.
///
/// The trials watch only the calling thread. Probes go in a group of their own, and ftrace is driven in a private
/// instance. What killed runs have left behind is told, and swept away. With the feature `bpf`, the eBPF programs are tried too.
pub fn examine() -> Result<Vec<Check>> {
    let machine = Machine::new()?;
    // Opening events raises the soft limit, so it is read first.
    let descriptors = machine.descriptors();
    let own = sampling::open_own();
    // The trials sweep too.
    let leftovers = machine.leftovers();
    Ok(vec![
        Check::fact("kernel", machine.kernel()),
        Check::fact("paranoid", machine.paranoia()),
        Check::fact("capabilities", machine.privileges()),
        Check::need(
            "own-programs",
            "profile, record and stat of your own programs",
            machine.own_programs(&own),
        ),
        Check::need("kernel-samples", "kernel functions in profiles", machine.kernel_samples(&own)),
        Check::need("all-tasks", "-a, -C and --cgroups", machine.all_tasks()),
        Check::need("tracefs", "tracepoints and probes", machine.tracefs()),
        Check::need(
            "tracepoints",
            "trace, syscalls, the scheduler's analyzers, and most of diagnose",
            machine.tracepoints(),
        ),
        Check::need("uprobes", "uprobe: and usdt: events, and --malloc", machine.uprobes()),
        Check::need("kprobes", "kprobe: events", machine.kprobes()),
        Check::need("ftrace", "the function tracers of ftrace", machine.ftrace()),
        Check::need(
            "pmu",
            "cycles, instructions and cache events; profile uses a timer without them",
            sampling::hardware(&own),
        ),
        Check::need("btf", "eBPF, and argument names in kprobes", tracing::btf()),
        #[cfg(feature = "bpf")]
        Check::need(
            "ebpf",
            "--engine bpf; without it, the same tables come from rings at a higher cost",
            ebpf::summaries(),
        ),
        #[cfg(feature = "bpf")]
        Check::need("sample-filters", "--nr_running_min, --prio and the like", ebpf::filters()),
        Check::need("kallsyms", "names for kernel addresses", machine.kallsyms()),
        Check::limit(
            "locked-memory",
            "rings that hold a burst without loss",
            machine.locked_memory(),
        ),
        Check::limit("descriptors", "following processes with many threads", descriptors),
        Check::limit("sample-rate", "profile at its usual 997 Hz", limits::sample_rate()),
        leftovers,
    ])
}
