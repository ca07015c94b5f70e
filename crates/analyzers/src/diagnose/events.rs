//! The events that a diagnosis reads. All are optional: what can be had decides how much is seen.
//!
//! System calls and page faults are not traced, since a storm of them would then measure the tracing.

use perfscope_core::attr::events::Software;
use perfscope_core::attr::{flag, pmu, sample, software};
use perfscope_core::{Attr, EventRequest, Rate, Result, Slot, StackRequest, Target, Unwind};
use perfscope_symbols::{Arch, Registers};
use perfscope_tracefs::IntField;

use super::registers;
use crate::StackOptions;
use crate::task_model::leaving::LeavingStacks;
use crate::task_model::{TaskFields, Watch};

/// In a virtual machine each sample costs the program about 35 µs.
const SAMPLES_HZ: u64 = 701;
/// A thread that leaves its CPU more often than this has only some of those stacks unwound by DWARF.
const UNWOUND_SWITCHES_HZ: u64 = 10_000;
const SWITCH_STACK_BYTES: u32 = 8 << 10;
const FAULT_SAMPLES_HZ: u64 = 2000;

/// The model's requests follow these two. The first decides whether anything is allowed at all.
pub(super) const BEFORE_MODEL: usize = 2;

pub(super) fn watch() -> Watch {
    Watch { wakers: true, ..Watch::default() }
}

pub(super) fn requests(target: &Target) -> Vec<EventRequest> {
    let is_program = target.is_tasks() && target.cgroups.is_empty();
    let by_dwarf = is_program && Registers::perf_mask(Arch::host()) != 0;
    let stack = |bytes: Option<u32>| {
        let mut stack = StackRequest::default();
        stack.unwind = if by_dwarf { StackOptions::dwarf(bytes) } else { Unwind::FramePointers };
        Some(stack)
    };
    let software = |name, config, rate| {
        let mut request = EventRequest::pmu(name, Attr::new(pmu::SOFTWARE, config));
        request.rate = rate;
        request
    };
    let clock = software("cpu-clock", software::CPU_CLOCK, Rate::Frequency(SAMPLES_HZ));
    let cycles = EventRequest::cpu_time(SAMPLES_HZ);
    let mut requests =
        vec![clock.with_stack(stack(None)), cycles.with_stack(stack(None)).fallback()];
    requests.extend(watch().requests());

    let mut switches = Attr::from(Software::CONTEXT_SWITCHES);
    switches.sample_regs_user = registers::mask();
    switches.sample_type = if switches.sample_regs_user == 0 { 0 } else { sample::REGS_USER };
    // Not a second `context-switches`: Linux 6.12 mixes up the samples of two events of one software kind.
    let mut unwound = LeavingStacks::request().with_stack(stack(Some(SWITCH_STACK_BYTES)));
    unwound.rate = Rate::Frequency(UNWOUND_SWITCHES_HZ);
    let mut faults = Attr::from(Software::PAGE_FAULTS);
    faults.flags = flag::CONTEXT_SWITCH;
    let mut faults =
        EventRequest::pmu("page-faults", faults).with_stack(stack(Some(SWITCH_STACK_BYTES)));
    faults.rate = Rate::Frequency(FAULT_SAMPLES_HZ);
    let tracepoint = |system, name| EventRequest::tracepoint(system, name).machine_wide();
    requests.extend([
        tracepoint("sched", "sched_migrate_task"),
        // Only for a user who may not open the tracepoint before it.
        faults.fallback(),
        EventRequest::pmu("context-switches", switches).with_stack(Some(StackRequest::default())),
        if by_dwarf { unwound } else { unwound.fallback() },
        tracepoint("timer", "hrtimer_expire_entry"),
        tracepoint("block", "block_bio_queue"),
        tracepoint("block", "block_rq_complete"),
        tracepoint("net", "netif_rx"),
    ]);
    requests.into_iter().map(EventRequest::optional).collect()
}

/// What one slot's events mean.
#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    /// Another slot has the same event.
    Unused,
    Sample,
    /// A place among the model's slots, and whether the event is a birth.
    Model(usize, bool),
    Migration {
        task: TaskFields,
        from_cpu: IntField,
    },
    FaultSample,
    /// A thread leaves its CPU.
    Leaving,
    Timer {
        timer: IntField,
        function: IntField,
        current: IntField,
    },
    Submission {
        device: IntField,
        current: IntField,
    },
    Completion {
        device: IntField,
    },
    Packet {
        current: IntField,
        flags: IntField,
    },
}

/// The role of each slot, and the model's slots, numbered as if they came first.
pub(super) fn assign(slots: &[Slot]) -> Result<(Vec<Role>, Vec<Slot>)> {
    let of_model = BEFORE_MODEL..BEFORE_MODEL + watch().requests().len();
    let (mut roles, mut model_slots) = (Vec::new(), Vec::new());
    for (number, slot) in slots.iter().enumerate() {
        let is_taken = slots[..number].iter().any(|earlier| earlier.index == slot.index);
        let has_clock = slot.request == 1 && slots[0].request == 0;
        let int = |name| Ok::<_, perfscope_core::Error>(slot.require_format()?.int_field(name)?);
        let name = slot.format.as_ref().map(|format| format.name());
        roles.push(match (name, slot.attr.config) {
            _ if is_taken && name != Some("sched_migrate_task") || has_clock => Role::Unused,
            _ if slot.request < BEFORE_MODEL => Role::Sample,
            _ if of_model.contains(&slot.request) => {
                let mut own = slot.clone();
                (own.number, own.request) = (model_slots.len(), slot.request - BEFORE_MODEL);
                model_slots.push(own);
                Role::Model(model_slots.len() - 1, name == Some("sched_wakeup_new"))
            }
            (None, software::PAGE_FAULTS) => Role::FaultSample,
            (None | Some("sched_switch"), _) => Role::Leaving,
            (Some("sched_migrate_task"), _) => Role::Migration {
                task: TaskFields::new(slot.require_format()?, "")?,
                from_cpu: int("orig_cpu")?,
            },
            (Some("hrtimer_expire_entry"), _) => match int("function") {
                Ok(function) => {
                    Role::Timer { timer: int("hrtimer")?, function, current: int("common_pid")? }
                }
                // Old kernels do not say whose timer it is.
                Err(_) => Role::Unused,
            },
            (Some("block_bio_queue"), _) => {
                Role::Submission { device: int("dev")?, current: int("common_pid")? }
            }
            (Some("block_rq_complete"), _) => Role::Completion { device: int("dev")? },
            (Some(_), _) => {
                Role::Packet { current: int("common_pid")?, flags: int("common_flags")? }
            }
        });
    }
    Ok((roles, model_slots))
}
