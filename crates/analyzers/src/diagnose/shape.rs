//! What a stack says of a thread: how it entered the kernel, and what it waits in.
//!
//! Only the kernel's own entry points and wait routines are known here. No name in a program decides anything.

use rustc_hash::{FxHashMap, FxHashSet};

use super::cause::Activity;
use crate::{Context, StackEntry, StackId};

const CALL_PREFIXES: [&str; 8] = [
    "__x64_sys_",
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
    user_leaf: Option<StackEntry>,
}

#[derive(Debug, Default)]
pub(super) struct Shapes {
    of_stacks: Vec<Option<Shape>>,
    marks: FxHashMap<StackEntry, Mark>,
    calls: Vec<String>,
    /// The instructions that system calls return to.
    call_sites: FxHashSet<StackEntry>,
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
    pub(super) fn activity(&mut self, stack: StackId, cx: &mut Context<'_>) -> Activity {
        let shape = self.of(stack, cx);
        // The way in and out of the kernel runs with interrupts off, so its samples land on the next instruction.
        let returns = || shape.user_leaf.is_some_and(|leaf| self.call_sites.contains(&leaf));
        if shape.activity == Activity::User && returns() {
            Activity::Syscall
        } else {
            shape.activity
        }
    }

    /// The system call that a stack shows.
    pub(super) fn call(&mut self, stack: StackId, cx: &mut Context<'_>) -> Option<String> {
        self.of(stack, cx).call.map(|call| self.calls[call].clone())
    }

    #[cold]
    fn work_out(&mut self, stack: StackId, cx: &mut Context<'_>) -> Shape {
        let entries = cx.stack_entries(stack);
        let depth = entries.iter().take_while(|entry| entry.location.is_kernel()).count();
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
        self.call_sites.extend(user_leaf.filter(|_| activity == Activity::Syscall));
        let wait = wait.or(call.filter(|&call| self.calls[call] == "flock").map(|_| Wait::Lock));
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
