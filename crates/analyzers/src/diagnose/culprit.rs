//! Names for a cause: the function of the program's own code, and the call, device or task that it waited for.

use perfscope_symbols::Location;
use rustc_hash::FxHashMap;

use super::cause::{Activity, Cause, Rival, Until};
use super::shape::{Shapes, just_before};
use super::twins::kernel_depth;
use crate::render::printable;
use crate::report::{Frame, FrameKind};
use crate::{Context, StackEntry, StackId, TaskName};

const LONGEST_NAME: usize = 80;
const SYSTEM_FOLDERS: [&str; 5] = ["/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/", "["];
const RUNTIME_FILES: [&str; 6] = ["libc.so", "libc-", "ld-", "libpthread", "libstdc++", "libgcc_s"];
/// The standard libraries that are linked into Rust, C++ and Go programs, and what a static C library calls its own.
const RUNTIME_NAMES: [&str; 11] = [
    "std::",
    "core::",
    "alloc::",
    "<std::",
    "<core::",
    "<alloc::",
    "runtime.",
    "runtime/",
    "syscall.",
    "internal/",
    "__",
];

/// In the path of a language's standard library or of an installed package.
const PACKAGE_FOLDERS: [&str; 2] = ["/lib/python3", "<frozen "];

fn file_name(frame: &Frame) -> &[u8] {
    frame.module.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

fn has_name(frame: &Frame) -> bool {
    !frame.name.starts_with(b"[")
}

/// This only chooses which frame a finding names.
fn is_own(frame: &Frame) -> bool {
    let begins =
        |text: &[u8], list: &[&str]| list.iter().any(|start| text.starts_with(start.as_bytes()));
    let is_library =
        file_name(frame).windows(3).any(|part| part == b".so") || frame.module.starts_with(b"[");
    !(frame.module.is_empty() && !has_name(frame)
        || is_library && begins(&frame.module, &SYSTEM_FOLDERS)
        || begins(file_name(frame), &RUNTIME_FILES)
        || begins(&frame.name, &RUNTIME_NAMES)
        || frame.name.ends_with(b"@plt"))
}

/// Under a language's own function, the native frames are those of its runtime and of libraries.
fn is_own_source(frame: &Frame) -> bool {
    let is_in = |folder: &&str| memchr::memmem::find(&frame.module, folder.as_bytes()).is_some();
    frame.kind.is_language() && is_own(frame) && !PACKAGE_FOLDERS.iter().any(is_in)
}

fn shown(frame: &Frame) -> String {
    if !has_name(frame) {
        return format!("unnamed code of {}", printable(file_name(frame)));
    }
    let version = memchr::memmem::find(&frame.name, b"@").unwrap_or(frame.name.len());
    let name = printable(&frame.name[..version]);
    // The C library's debug information has its inner names for what programs know by the plain one.
    let inner = ["__GI___", "__GI_", "__libc_"].iter().find_map(|prefix| name.strip_prefix(prefix));
    let name = inner.map_or(name.clone(), |plain| plain.trim_start_matches("libc_").to_owned());
    match name.char_indices().nth(LONGEST_NAME) {
        Some((end, _)) => format!("{}...", &name[..end]),
        None => name,
    }
}

pub(super) fn task(name: TaskName) -> String {
    printable(name.or_unknown())
}

/// What one stack is named by.
#[derive(Clone, Debug, Default)]
pub(super) struct Place {
    /// The innermost function of the program's own, or failing that of any user code, or of the kernel.
    pub(super) function: Option<String>,
    /// The library function that it had called.
    pub(super) library: Option<String>,
    pub(super) call: Option<String>,
}

pub(super) struct Namer<'a> {
    shapes: &'a mut Shapes,
    disks: &'a [(u32, String)],
    frames: FxHashMap<StackEntry, Vec<Frame>>,
    /// The time that each system call was seen to take under each user stack.
    calls: FxHashMap<Vec<Location>, FxHashMap<String, u64>>,
}

/// The user frames, with the first as a caller's would be, so that a stub's return is found under its call.
fn user_part(entries: &[StackEntry]) -> Vec<Location> {
    let as_caller =
        |entry: &StackEntry| if entry.is_caller { entry.location } else { entry.location.caller() };
    entries[kernel_depth(entries)..].iter().map(as_caller).collect()
}

impl<'a> Namer<'a> {
    pub(super) fn new(shapes: &'a mut Shapes, disks: &'a [(u32, String)]) -> Self {
        Self { shapes, disks, frames: FxHashMap::default(), calls: FxHashMap::default() }
    }

    /// Most samples of a short call fall on the way in or out, where the stack does not show which it is.
    /// They are named after the other samples from the same place.
    pub(super) fn learn_call(&mut self, stack: StackId, spent_ns: u64, cx: &mut Context<'_>) {
        if let Some(call) = self.shapes.call(stack, cx) {
            let user = user_part(&cx.stack_entries(stack));
            for key in
                [Some(&user[..]), user.get(1..)].into_iter().flatten().filter(|key| !key.is_empty())
            {
                *self.calls.entry(key.to_vec()).or_default().entry(call.clone()).or_default() +=
                    spent_ns;
            }
        }
    }

    pub(super) fn place(&mut self, cause: &Cause, cx: &mut Context<'_>) -> Place {
        let Some(stack) = cause.stack else { return Place::default() };
        let entries = cx.stack_entries(stack);
        for &entry in entries.iter() {
            self.frames.entry(entry).or_insert_with(|| cx.frames_at(entry));
        }
        let frames = entries.iter().flat_map(|entry| &self.frames[entry]);
        let user = || frames.clone().filter(|frame| frame.kind != FrameKind::Kernel);
        let own = (user().position(is_own_source))
            .or_else(|| user().position(|frame| frame.kind.is_language() && is_own(frame)))
            .or_else(|| user().position(is_own));
        let library = user().take(own.unwrap_or(0)).filter(|frame| has_name(frame)).last();
        let is_kernel_work = cause.activity == Activity::Kernel;
        let function = own
            .and_then(|own| user().nth(own))
            .or_else(|| user().find(|frame| has_name(frame)))
            .or_else(|| frames.clone().find(|frame| is_kernel_work && has_name(frame)));
        // A stripped program still has the names that it exports.
        let named_caller =
            user().skip(own.unwrap_or(usize::MAX)).find(|frame| is_own(frame) && has_name(frame));
        let function = match (function, named_caller) {
            (Some(frame), Some(caller)) if !has_name(frame) => {
                Some(format!("code below {}", shown(caller)))
            }
            _ => function.map(shown),
        };
        let usual_call = || {
            let mut key =
                Some(user_part(&entries)).filter(|_| cause.activity == Activity::Syscall)?;
            let calls = just_before(*key.first()?).find_map(|leaf| {
                key[0] = leaf;
                self.calls.get(&key)
            })?;
            calls
                .iter()
                .max_by_key(|&(call, spent_ns)| (spent_ns, call))
                .map(|(call, _)| call.clone())
        };
        Place {
            function,
            library: library.map(shown),
            call: self.shapes.call(stack, cx).or_else(usual_call),
        }
    }

    pub(super) fn disk(&self, device: u32) -> String {
        let known = self.disks.iter().find(|(number, _)| *number == device);
        known.map_or_else(
            || format!("{}:{}", device >> 20, device & 0xfffff),
            |(_, name)| name.clone(),
        )
    }

    /// What the time went on, as the words that follow a thread's name.
    pub(super) fn predicate(&self, activity: Activity, place: &Place) -> String {
        let within = place.call.as_ref().map(|call| format!(" in {call}")).unwrap_or_default();
        match activity {
            Activity::Unknown => "is not seen".into(),
            Activity::User => "computes".into(),
            Activity::Unsampled => "runs, with no sample to show where".into(),
            Activity::Kernel => "runs interrupts or other kernel code".into(),
            Activity::Syscall => match (&place.call, &place.library) {
                (Some(call), _) => format!("is busy with the system call {call}"),
                (None, Some(library)) => format!("is busy with the system calls of {library}"),
                (None, None) => "is busy with system calls".into(),
            },
            Activity::HiddenKernel => "is busy in the kernel, probably with system calls".into(),
            Activity::Fault => format!("takes page faults{within}"),
            Activity::Queue(Rival::Own(name), _) => {
                format!("waits for a CPU behind the target's own {}", task(name))
            }
            Activity::Queue(Rival::Other(name, Some(pid)), _) => {
                format!("waits for a CPU behind {} (pid {pid})", task(name))
            }
            Activity::Queue(Rival::Other(name, None), _) => {
                format!("waits for a CPU behind {}", task(name))
            }
            Activity::Queue(Rival::Idle, _) => "waits for an idle CPU to wake up".into(),
            Activity::Queue(Rival::Unseen, _) => "waits for a CPU".into(),
            Activity::Throttled => "is held back by its cgroup's CPU quota".into(),
            Activity::Disk(Some(device)) => {
                format!("waits for the disk {}{within}", self.disk(device))
            }
            Activity::Disk(None) => format!("waits for a disk{within}"),
            Activity::Lock(_) => format!("waits for a lock{within}"),
            Activity::Sleep(Until::Timer) => format!("sleeps on a timer{within}"),
            Activity::Sleep(Until::Interrupt) => {
                format!("waits for the network, a device or a timeout{within}")
            }
            Activity::Sleep(Until::Task(name)) => format!("waits for {}{within}", task(name)),
            Activity::Sleep(Until::Continued) => "is stopped by a signal or a debugger".into(),
            Activity::Sleep(Until::Later | Until::Unseen) => format!("is blocked{within}"),
        }
    }
}
