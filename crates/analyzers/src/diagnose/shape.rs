//! What a stack says of a thread: how it entered the kernel, and what it waits in.
//!
//! Only the kernel's own entry points and wait routines are known here. No name in a program decides anything.

use perfscope_symbols::Location;
use rustc_hash::{FxHashMap, FxHashSet};

use super::cause::Activity;
use super::twins::kernel_depth;
use crate::{Context, StackEntry, StackId};

const CALL_PREFIXES: [&str; 10] = [
    "__x64_sys_",
    "__sys_",
    "ksys_",
    "__ia32_sys_",
    "__arm64_sys_",
    "__riscv_sys_",
    "__se_sys_",
    "__do_sys_",
    "SyS_",
    "sys_",
];
/// The beginnings of kernel functions' names.
const MARKS: [(Mark, &[&str]); 8] = [
    (
        Mark::Entry(Activity::Syscall),
        &[
            "entry_SYSCALL",
            "do_syscall_",
            "do_fast_syscall",
            "syscall_return",
            "system_call",
            "el0_svc",
        ],
    ),
    (
        Mark::Entry(Activity::Fault),
        &[
            "asm_exc_page_fault",
            "exc_page_fault",
            "page_fault",
            "do_page_fault",
            "do_mem_abort",
            "el0_da",
        ],
    ),
    (
        Mark::Entry(Activity::Kernel),
        &["asm_sysvec_", "asm_common_interrupt", "ret_from_intr", "el1h_64_irq", "el0t_64_irq"],
    ),
    (Mark::Wait(Wait::Disk), &["io_schedule", "bit_wait_io", "submit_bio_wait", "blk_io_schedule"]),
    (
        Mark::Wait(Wait::Lock),
        &[
            "__mutex_lock",
            "rwsem_down_",
            "rt_mutex_",
            "percpu_rwsem_wait",
            "locks_lock_",
            "do_lock_file_wait",
            "fcntl_setlk",
        ],
    ),
    (Mark::Wait(Wait::Futex), &["futex_wait", "futex_do_wait", "__futex_wait", "do_futex"]),
    (Mark::Wait(Wait::Timer), &["do_nanosleep"]),
    (Mark::Wait(Wait::Child), &["do_wait", "kernel_clone"]),
];

/// `/proc` leaves the scheduler's own functions off a stack, and with them most of those above. These call them.
const LEAF_WAITS: [(Wait, &[&str]); 3] = [
    (Wait::Timer, &["hrtimer_nanosleep"]),
    (
        Wait::Disk,
        &[
            "folio_wait_",
            "wait_on_page_",
            "__folio_lock",
            "__lock_page",
            "__wait_on_buffer",
            "__lock_buffer",
            "__iomap_dio_rw",
            "iomap_dio_rw",
            "rq_qos_wait",
            "blk_mq_get_tag",
        ],
    ),
    (Wait::Lock, &["posix_lock_inode_wait"]),
];

/// What a blocked thread waits in.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Wait {
    Disk,
    Lock,
    Futex,
    Timer,
    Child,
}

/// What one kernel function tells.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Mark {
    Nameless,
    Nothing,
    Entry(Activity),
    /// A place in [`Shapes::calls`].
    Call(usize),
    Wait(Wait),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    /// As a sample: the innermost way into the kernel decides.
    activity: Activity,
    pub(super) wait: Option<Wait>,
    call: Option<usize>,
    pub(super) user_leaf: Option<StackEntry>,
}

/// Which of a thread's last eight samples were in a system call or a page fault, one bit each.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RecentSamples {
    calls: u8,
    faults: u8,
    /// Where the latest fault was taken.
    fault_site: Option<Location>,
}

#[derive(Debug, Default)]
pub(super) struct Shapes {
    of_stacks: Vec<Option<Shape>>,
    marks: FxHashMap<StackEntry, Mark>,
    calls: Vec<String>,
    /// The instructions that system calls return to.
    call_sites: FxHashSet<Location>,
    /// The calls of the functions that hold those.
    stub_calls: FxHashSet<Location>,
}

impl Shapes {
    #[inline]
    pub(super) fn of(&mut self, stack: StackId, cx: &mut Context<'_>) -> Shape {
        match self.of_stacks.get(stack.index()) {
            Some(&Some(shape)) => shape,
            _ => self.work_out(stack, cx),
        }
    }

    /// What a thread that is sampled with this stack is doing.
    ///
    /// The way out of the kernel runs with interrupts off and leaves the predictors cold, so its cost is
    /// sampled on the first instructions after it. Those samples belong to the call or the fault.
    pub(super) fn activity(
        &mut self,
        stack: StackId,
        recent: &mut RecentSamples,
        cx: &mut Context<'_>,
    ) -> Activity {
        let shape = self.of(stack, cx);
        let (leaf, is_fault) =
            (shape.user_leaf.map(|leaf| leaf.location), shape.activity == Activity::Fault);
        recent.calls = recent.calls << 1 | u8::from(shape.activity == Activity::Syscall);
        recent.faults = recent.faults << 1 | u8::from(is_fault);
        recent.fault_site = leaf.filter(|_| is_fault).or(recent.fault_site);
        let Some(leaf) = leaf.filter(|_| shape.activity == Activity::User) else {
            return shape.activity;
        };
        // Outside a storm, a hot loop may just happen to lie there.
        let is_storm = |history: u8| history.count_ones() >= 3;
        if self.call_sites.contains(&leaf)
            || is_storm(recent.calls) && just_before(leaf).any(|at| self.stub_calls.contains(&at))
        {
            Activity::Syscall
        } else if is_storm(recent.faults)
            && just_before(leaf).any(|at| Some(at) == recent.fault_site)
        {
            Activity::Fault
        } else {
            Activity::User
        }
    }

    /// Drops what can be worked out again.
    pub(super) fn forget_stacks(&mut self) {
        self.of_stacks.clear();
        self.marks.clear();
    }

    /// The system call that a stack shows.
    pub(super) fn call(&mut self, stack: StackId, cx: &mut Context<'_>) -> Option<String> {
        self.of(stack, cx).call.map(|call| self.calls[call].clone())
    }

    #[cold]
    fn work_out(&mut self, stack: StackId, cx: &mut Context<'_>) -> Shape {
        let entries = cx.stack_entries(stack);
        let depth = kernel_depth(&entries);
        let marks: Vec<_> = entries[..depth].iter().map(|&entry| self.mark(entry, cx)).collect();
        let entry = marks.iter().find_map(|mark| match *mark {
            Mark::Entry(activity) => Some(activity),
            Mark::Call(_) => Some(Activity::Syscall),
            _ => None,
        });
        let call = marks.iter().rev().find_map(|mark| match *mark {
            Mark::Call(call) => Some(call),
            _ => None,
        });
        let wait = marks.iter().find_map(|mark| match *mark {
            Mark::Wait(wait) => Some(wait),
            _ => None,
        });
        let user_leaf = entries.get(depth).copied().filter(|&entry| entry != StackEntry::CUT);
        let is_hidden = marks.iter().all(|&mark| mark == Mark::Nameless) || entries.len() == 1;
        let activity = match entry {
            Some(activity) => activity,
            None if depth == 0 => Activity::User,
            None if is_hidden => Activity::HiddenKernel,
            None => Activity::Kernel,
        };
        if activity == Activity::Syscall {
            self.call_sites.extend(user_leaf.map(|leaf| leaf.location));
            self.stub_calls
                .extend(entries.get(depth + 1).filter(|it| it.is_caller).map(|it| it.location));
        }
        let wait = wait.or(call.filter(|&call| self.calls[call] == "flock").map(|_| Wait::Lock));
        let wait = wait.or_else(|| {
            let leaf = cx.symbolizer().resolve(entries[..depth].first()?.location);
            let name = leaf.function().name()?;
            let found =
                LEAF_WAITS.iter().find(|(_, all)| all.iter().any(|it| name.starts_with(it)));
            found.map(|&(wait, _)| wait)
        });
        let shape = Shape { activity, wait, call, user_leaf };
        if self.of_stacks.len() <= stack.index() {
            self.of_stacks.resize(stack.index() + 1, None);
        }
        self.of_stacks[stack.index()] = Some(shape);
        shape
    }

    fn mark(&mut self, entry: StackEntry, cx: &mut Context<'_>) -> Mark {
        if let Some(&mark) = self.marks.get(&entry) {
            return mark;
        }
        let frames = cx.symbolizer().resolve(entry.location);
        let mark = frames.function().name().map_or(Mark::Nameless, |name| self.mark_of(name));
        self.marks.insert(entry, mark);
        mark
    }

    fn mark_of(&mut self, function: &str) -> Mark {
        if let Some(call) = CALL_PREFIXES.iter().find_map(|prefix| function.strip_prefix(prefix)) {
            // The compiler adds such endings as `.cold`, and the kernel has its own names for a few calls.
            let call = match call.split('.').next().unwrap_or(call) {
                call @ ("newstat" | "newlstat" | "newfstat" | "newuname") => &call[3..],
                "sendfile64" => "sendfile",
                call => call,
            };
            return Mark::Call(self.calls.iter().position(|known| known == call).unwrap_or_else(
                || {
                    self.calls.push(call.into());
                    self.calls.len() - 1
                },
            ));
        }
        let found =
            MARKS.iter().find(|(_, names)| names.iter().any(|name| function.starts_with(name)));
        found.map_or(Mark::Nothing, |&(mark, _)| mark)
    }
}

/// An address and those of the bytes before it, as far as an instruction or two reach.
pub(super) fn just_before(location: Location) -> impl Iterator<Item = Location> {
    std::iter::successors(Some(location), |location| Some(location.caller())).take(10)
}
