//! What to pair in the kernel, and the settings of the program that does it.

use std::sync::Arc;

use perfscope_tracefs::{EventFormat, TraceFs};

use super::SummarySource;
use super::loader::Settings;
use crate::attr::sample;
use crate::{CatalogEvent, Error, ErrorKind, Result, Scope, StackRequest, Target};

/// The system calls that do not simply return to where they were made.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum CallKind {
    /// It does.
    #[default]
    Plain,
    /// It never returns.
    Exit,
    /// It returns into another program.
    Exec,
    /// It returns with the result of the call that a signal broke off.
    SignalReturn,
    /// It carries on a sleep that a signal broke off.
    Restart,
}

/// The pairs of events that the kernel can sum.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Pairs {
    /// From the entry of a system call to its exit. The words of a slow one are its six arguments, its result,
    /// and the CPU of its exit times 2³² plus the number that it was made by.
    Syscalls {
        /// Each call that is not plain: whether its number is a 32-bit program's, the number, and its kind.
        unusual: Vec<(bool, u32, CallKind)>,
    },
    /// From a task's becoming runnable to its running.
    RunDelays,
    /// From a task's blocking to its wakeup, by its name and stack.
    Sleeps {
        /// The states that count, as `ps` shows them: some of `SDTt`.
        states: String,
        /// Only longer sleeps count.
        longer_than_ns: Option<u64>,
        /// Whether to take the kernel's frames.
        kernel_frames: bool,
        /// Whether to take the program's frames, by its frame pointers.
        user_frames: bool,
    },
    /// From the exit of a virtual CPU to its next entry. The words of a slow one are the virtual CPU plus one or
    /// else 0, the guest's instruction pointer, and with `scheduling` how often the thread left its CPU, its time
    /// away, and the part of that spent runnable.
    KvmExits {
        /// Follow the scheduler too.
        scheduling: bool,
    },
}

/// The options of a [`SummarySource`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// What is paired.
    pub pairs: Pairs,
    /// Longer pairs are also sent one by one.
    pub than_ns: Option<u64>,
    /// Keep sums for each thread.
    pub by_thread: bool,
    /// Keep sums for each name of a thread.
    pub by_name: bool,
    /// Keep sums for each stretch of this length from the start.
    pub interval_ns: Option<u64>,
    /// Stop summing this long after the start.
    pub duration_ns: Option<u64>,
    /// The room for threads, and for sums between two readings. By default it suits the machine.
    pub entries: Option<u32>,
}

impl Summary {
    /// One set of sums for all the target's tasks and the whole run.
    pub fn new(pairs: Pairs) -> Self {
        Self {
            pairs,
            than_ns: None,
            by_thread: false,
            by_name: false,
            interval_ns: None,
            duration_ns: None,
            entries: None,
        }
    }

    /// Loads the programs, and forks the target's command. Both begin with [`Source::start`](crate::Source::start).
    pub fn open(self, target: Target) -> Result<SummarySource> {
        SummarySource::open(self, target)
    }

    /// The events that are paired. They are in the catalog for their formats, and give no samples.
    pub(super) fn events(&self) -> Result<Vec<CatalogEvent>> {
        let (system, names): (_, &[_]) = match self.pairs {
            Pairs::Syscalls { .. } => ("raw_syscalls", &["sys_enter", "sys_exit"]),
            Pairs::KvmExits { .. } => ("kvm", &["kvm_exit", "kvm_entry"]),
            _ => ("sched", &["sched_switch", "sched_wakeup", "sched_wakeup_new"]),
        };
        let tracefs = TraceFs::find_or_mount()?;
        let event = |name| {
            let mut event = CatalogEvent::tracepoint(Arc::new(tracefs.format(system, name)?));
            event.scope = Scope::Machine;
            if matches!(self.pairs, Pairs::Sleeps { .. }) {
                event.attr.sample_type |= sample::CALLCHAIN;
            }
            Ok(event)
        };
        names.iter().copied().map(event).collect()
    }

    /// The object, and those of its programs that are wanted. Each but an iterator is named for its event.
    pub(super) fn programs(&self) -> (&'static [u8], &'static [&'static str]) {
        const KVM: &[&str] = &["sched_process_exit", "kvm_entry", "kvm_exit", "sched_switch"];
        // The programs of one event run in the order in which they were attached.
        const SCHEDULER: &[&str] = &[
            "before_sched_switch",
            "sched_switch",
            "sched_wakeup",
            "sched_wakeup_new",
            "find_running",
        ];
        match self.pairs {
            Pairs::Syscalls { .. } => (
                include_bytes!("objects/syscalls.o"),
                &["sched_process_exit", "sys_exit", "sys_enter"],
            ),
            Pairs::RunDelays | Pairs::Sleeps { .. } => (
                include_bytes!("objects/scheduler.o"),
                &SCHEDULER[usize::from(!self.takes_user_frames())..],
            ),
            Pairs::KvmExits { scheduling } => {
                (include_bytes!("objects/kvm.o"), &KVM[..KVM.len() - usize::from(!scheduling)])
            }
        }
    }

    /// Whether it is told what threads have under way, and with what of their stacks.
    pub(super) fn under_way(&self) -> (bool, Option<StackRequest>) {
        match self.pairs {
            Pairs::Sleeps { kernel_frames: kernel, user_frames: user, .. } => {
                (true, Some(StackRequest { kernel, user, ..StackRequest::default() }))
            }
            Pairs::Syscalls { .. } | Pairs::RunDelays => (true, None),
            Pairs::KvmExits { .. } => (false, None),
        }
    }

    pub(super) fn takes_user_frames(&self) -> bool {
        matches!(self.pairs, Pairs::Sleeps { user_frames: true, .. })
    }

    pub(super) fn is_of_scheduler(&self) -> bool {
        matches!(self.pairs, Pairs::RunDelays | Pairs::Sleeps { .. })
    }

    pub(super) fn configure(
        &self,
        settings: &mut Settings,
        target: &Target,
        events: &[CatalogEvent],
    ) -> Result<()> {
        configure_target(settings, target);
        // A command's wait for its first run counts, as it does in the scheduler's events.
        settings.set("starts_on_exec", target.follows_command() && !self.is_of_scheduler());
        settings.set("interval_ns", self.interval_ns.unwrap_or(0));
        settings.set("than_ns", self.than_ns.unwrap_or(u64::MAX));
        settings.set("by_thread", self.by_thread);
        settings.set("by_name", self.by_name);
        match &self.pairs {
            Pairs::Syscalls { unusual } => {
                settings.set("ignored_pid", if target.is_tasks() { 0 } else { std::process::id() });
                configure_calls(settings, unusual);
            }
            Pairs::RunDelays => {}
            Pairs::Sleeps { states, longer_than_ns, kernel_frames, user_frames } => {
                // The lowest bit is no letter's, and keeps an empty list from meaning waits for a CPU.
                let bits = states.bytes().fold(1u64, |bits, letter| bits | 1 << (letter & 63));
                settings.set("sleep_states", bits);
                settings.set("shortest_ns", longer_than_ns.map_or(0, |ns| ns.saturating_add(1)));
                settings.set("kernel_frames", *kernel_frames);
                settings.set("user_frames", *user_frames);
            }
            Pairs::KvmExits { .. } => {
                events[0].format.iter().try_for_each(|exit| configure_exits(settings, exit))?;
            }
        }
        Ok(())
    }
}

pub(super) fn configure_target(settings: &mut Settings, target: &Target) {
    settings.set("target", u8::from(target.is_tasks()) + u8::from(!target.cgroups.is_empty()));
    if let Some(cpus) = &target.cpus {
        let mut bits = [0; 128];
        for cpu in cpus.iter() {
            bits.get_mut(cpu as usize / 64).into_iter().for_each(|word| *word |= 1 << (cpu % 64));
        }
        settings.set("some_cpus", true);
        settings.set_words("cpu_bits", &bits);
    }
}

fn configure_calls(settings: &mut Settings, unusual: &[(bool, u32, CallKind)]) {
    const NUMBERS: usize = 512;
    let mut kinds = vec![0; 2 * NUMBERS];
    for &(narrow, number, kind) in unusual.iter().filter(|call| (call.1 as usize) < NUMBERS) {
        kinds[usize::from(narrow) * NUMBERS + number as usize] = kind as u8;
    }
    settings.set_bytes("call_kinds", kinds);
    configure_registers(settings);
}

pub(super) fn configure_registers(settings: &mut Settings) {
    // The places of the arguments in `struct pt_regs`, which ptrace has made a promise of.
    let places: [[u8; 6]; 2] = if cfg!(target_arch = "aarch64") {
        const TIF_32BIT: u64 = 1 << 22;
        settings.set("narrow_flag", TIF_32BIT);
        settings.set("number_place", 35u8);
        [[34, 1, 2, 3, 4, 5]; 2]
    } else {
        const TS_COMPAT: u64 = 2;
        settings.set("narrow_status", TS_COMPAT);
        settings.set("number_place", 15u8);
        [[14, 13, 12, 7, 9, 8], [5, 11, 12, 13, 14, 4]]
    };
    settings.set_bytes("argument_places", places.concat());
}

fn configure_exits(settings: &mut Settings, exit: &EventFormat) -> Result<()> {
    let offset = |name| exit.find_field(name).map(|field| field.offset() as u64);
    let both = |kind, code| offset(kind).zip(offset(code));
    let reason = |kind: u64, code: u64| kind << 32 | code;
    let ((kind, code), idle) = if let Some(x86) = both("isa", "exit_reason") {
        // VMX's HLT, and SVM's hlt and idle-halt.
        (x86, [reason(1, 12), reason(2, 0x78), reason(2, 0xa6), u64::MAX])
    } else if let Some(arm) = both("ret", "esr_ec") {
        // A trap of the class WFx.
        (arm, [reason(2, 1); 4])
    } else {
        return Err(Error::new(ErrorKind::Unsupported, "kvm:kvm_exit gives no reason here"));
    };
    settings.set("kind_offset", kind);
    settings.set("code_offset", code);
    settings.set("vcpu_offset", offset("vcpu_id").unwrap_or(0));
    settings.set("guest_ip_offset", offset("guest_rip").or(offset("vcpu_pc")).unwrap_or(0));
    settings.set_words("idle_reasons", &idle);
    Ok(())
}
