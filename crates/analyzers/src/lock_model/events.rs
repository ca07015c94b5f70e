//! The events that show waits for locks. None fires on a lock that nobody waits for, but those of file locks.

use perfscope_core::{
    Error, EventKind, EventRequest, LiveSource, Notice, Result, Scope, Slot, StackRequest, Target,
};
use perfscope_symbols::{Arch, Registers};
use perfscope_tracefs::IntField;

use super::LockFamily;
use super::files::FileFields;
use crate::probes::go_locks;
use crate::{Context, StackOptions};

const MOST_STACK_BYTES: u32 = 16 << 10;

/// What a slot's events mean.
#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    Unused,
    /// The address, the operation and the value.
    FutexCall([IntField; 3]),
    FutexReturn(IntField),
    FileLock(FileFields),
    OthersFileLock(FileFields),
    FileLockFailure,
    /// The address and the flags.
    KernelWait([IntField; 2]),
    KernelWaitEnd(IntField),
    KernelRelease(IntField),
    /// The goroutine, the address, and whether it has waited for this turn before.
    GoWait([IntField; 3]),
    GoWaitEnd(IntField),
    GoRelease(IntField),
}

/// One request. Its family cannot be followed without those that are needed.
struct Wanted {
    family: LockFamily,
    is_needed: bool,
    role: fn(&Slot) -> Result<Role>,
    request: EventRequest,
}

fn field(slot: &Slot, name: &str) -> Result<IntField> {
    Ok(slot.require_format()?.int_field(name)?)
}

fn wanted(families: &[LockFamily], target: &Target) -> Vec<Wanted> {
    // A lock is known by the functions that wait for it, and C libraries keep no frame pointers.
    let mut whole = StackRequest::default();
    if Registers::perf_mask(Arch::host()) != 0 {
        let bytes = LiveSource::stack_size_for_bursts().min(MOST_STACK_BYTES);
        whole.unwind = StackOptions::dwarf(Some(bytes));
    }
    let (mut user, mut kernel) = (whole, StackRequest::default());
    (user.kernel, kernel.user) = (false, false);
    let (whole, user, kernel) = (Some(whole), Some(user), Some(kernel));
    // A wait that begins on a watched CPU can end on another.
    let end = |mut request: EventRequest| {
        if target.cpus.is_some() || !target.is_tasks() {
            request.scope = Scope::Machine;
        }
        request
    };
    let probe = |name: &str| {
        let mut request = EventRequest::new(EventKind::Probe(name.into()));
        request.label = Some(name.into());
        request
    };
    let (tracepoint, mut all) = (EventRequest::tracepoint, Vec::new());
    let mut add = |family, is_needed, request: EventRequest, role: fn(&Slot) -> Result<Role>| {
        if families.contains(&family) {
            all.push(Wanted { family, is_needed, role, request: request.optional() });
        }
    };

    add(
        LockFamily::Futex,
        true,
        tracepoint("syscalls", "sys_enter_futex").with_stack(user),
        |it| Ok(Role::FutexCall([field(it, "uaddr")?, field(it, "op")?, field(it, "val")?])),
    );
    add(LockFamily::Futex, true, end(tracepoint("syscalls", "sys_exit_futex")), |it| {
        field(it, "ret").map(Role::FutexReturn)
    });

    for (name, call) in
        [("flock_lock_inode", "sys_exit_flock"), ("posix_lock_inode", "sys_exit_fcntl")]
    {
        add(LockFamily::File, true, tracepoint("filelock", name).with_stack(user), |it| {
            FileFields::new(it).map(Role::FileLock)
        });
        // The holder is often another program, which pays for no stack.
        let others = tracepoint("filelock", name).with_filter("ret == 0").machine_wide();
        add(LockFamily::File, false, others, |it| FileFields::new(it).map(Role::OthersFileLock));
        let failure = end(tracepoint("syscalls", call).with_filter("ret < 0"));
        add(LockFamily::File, true, failure, |_| Ok(Role::FileLockFailure));
    }

    // Copying a user stack while the CPU spins, or while the lock is held, would add to the contention.
    for (filter, stack) in [("flags & 1", kernel), ("!(flags & 1)", whole)] {
        let begin = tracepoint("lock", "contention_begin").with_filter(filter).with_stack(stack);
        add(LockFamily::Kernel, true, begin, |it| {
            Ok(Role::KernelWait([field(it, "lock_addr")?, field(it, "flags")?]))
        });
    }
    add(LockFamily::Kernel, true, end(tracepoint("lock", "contention_end")), |it| {
        field(it, "lock_addr").map(Role::KernelWaitEnd)
    });
    add(
        LockFamily::Kernel,
        false,
        tracepoint("lock", "contended_release").with_stack(kernel),
        |it| field(it, "lock_addr").map(Role::KernelRelease),
    );

    let [wait_end, release, wait] = go_locks::EVENTS;
    // A goroutine may go on in any thread.
    let wait_end =
        if target.tids.is_empty() { end(probe(wait_end)) } else { probe(wait_end).machine_wide() };
    add(LockFamily::Go, true, wait_end, |it| field(it, "g").map(Role::GoWaitEnd));
    add(LockFamily::Go, false, probe(release).with_stack(user), |it| {
        field(it, "address").map(Role::GoRelease)
    });
    add(LockFamily::Go, true, probe(wait).with_stack(user), |it| {
        Ok(Role::GoWait([field(it, "g")?, field(it, "address")?, field(it, "again")?]))
    });
    all
}

/// The events for these families. All are optional.
pub(crate) fn requests(families: &[LockFamily], target: &Target) -> Vec<EventRequest> {
    wanted(families, target).into_iter().map(|wanted| wanted.request).collect()
}

/// The role of each slot, and the families that have all the events that they need.
pub(super) fn assign(
    families: &[LockFamily],
    slots: &[Slot],
    cx: &mut Context<'_>,
) -> Result<(Vec<Role>, Vec<LockFamily>)> {
    let wanted = wanted(families, &Target::machine());
    let (mut whole, mut lacks) = (Vec::new(), Vec::new());
    for &family in LockFamily::ALL.iter().filter(|family| families.contains(family)) {
        let is_missing = |(number, it): &(usize, &Wanted)| {
            it.family == family && it.is_needed && slots.iter().all(|slot| slot.request != *number)
        };
        let locks = match family {
            LockFamily::Futex => "futexes",
            LockFamily::Go => "Go's mutexes",
            LockFamily::File => "file locks",
            LockFamily::Kernel => "the kernel's locks",
        };
        match wanted.iter().enumerate().find(is_missing) {
            None => whole.push(family),
            // Most targets have no Go in them.
            Some(_) if family == LockFamily::Go && families.len() > 1 => {}
            Some((_, it)) => {
                lacks.push(format!("{locks} are not seen without {}", it.request.name()));
            }
        }
    }
    let lacks = lacks.join(", and ");
    if whole.is_empty() {
        let fix =
            if cx.origin().live { "" } else { "; `perfscope locks --record FILE` records it" };
        return Err(Error::input(format!("{lacks}{fix}")));
    } else if !lacks.is_empty() {
        cx.notice(Notice::new("event_missing", lacks));
    }
    let role = |slot: &Slot| match wanted.get(slot.request) {
        Some(it) if whole.contains(&it.family) => (it.role)(slot),
        _ => Ok(Role::Unused),
    };
    let roles = slots.iter().map(role).collect::<Result<_>>()?;
    Ok((roles, whole))
}
