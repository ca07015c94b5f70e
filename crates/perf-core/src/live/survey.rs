//! Finds what the target's threads are doing, without stopping them, and tells it in time order with the events.
//!
//! It reads a slice at a time while the rings are being drained, as a target may have many thousands of threads.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use procfs::FromRead;
use procfs::process::Stat;

use super::existing;
use super::watched::Watched;
use crate::{SideBand, Sink, StackRequest, UnderWay};

/// A slice is long, as the consumer may take seconds over the first stack, and a short run would be over by then.
const SLICE_NS: u64 = 500_000_000;
const LEAST_SLICE_NS: u64 = 2_000_000;
/// After lost events it begins again, but for at most one part in this many of the time.
const REST: u64 = 10;
const STACK_COPY_BYTES: u64 = 32 << 10;
/// With the copy of the stack, this fits one record of a recording.
const MAX_KERNEL_FRAME_BYTES: usize = 16 << 10;
/// Pointer authentication signs a return address in the bits above these.
const ADDRESS_BITS: u64 = (1 << 48) - 1;

#[derive(Debug)]
struct Finding {
    time_ns: u64,
    thread: UnderWay<'static>,
    kernel_frames: Vec<u8>,
    user_stack: Vec<u8>,
}

#[derive(Debug)]
struct Memory {
    file: File,
    /// The mappings in order, each with whether it holds code.
    regions: Vec<(Range<u64>, bool)>,
}

#[derive(Debug, Default)]
pub(super) struct Survey {
    is_wanted: bool,
    stack: Option<StackRequest>,
    /// Only that of a target that was named. Opening every process's on a machine is slow, and sets off its alarms.
    reads_memory: bool,
    /// Threads still to be read or, if `by_process`, processes.
    pending: BTreeSet<u32>,
    by_process: bool,
    /// The process in hand, those of its threads that are left, and its memory once a thread has shown it.
    pid: u32,
    threads: Vec<u32>,
    memory: Option<Memory>,
    findings: VecDeque<Finding>,
    is_stale: bool,
    rests_until_ns: u64,
}

impl Survey {
    pub(super) fn new(stack: Option<StackRequest>) -> Self {
        Self { is_wanted: true, stack, ..Self::default() }
    }

    /// A command that has not begun has nothing under way.
    pub(super) fn begin(&mut self, watched: &Watched) {
        if self.is_wanted && watched.followed_command().is_none() {
            self.list(watched);
        }
    }

    /// Events were lost, so nobody knows any more what the threads are doing.
    pub(super) fn lost(&mut self) {
        self.is_stale = self.is_wanted;
    }

    fn list(&mut self, watched: &Watched) {
        self.reads_memory = watched.target.is_tasks();
        let ids;
        (ids, self.by_process) = match watched.followed_command() {
            Some(_) => (watched.roster.processes(&[]), true),
            None if watched.target.is_tasks() => (watched.threads(), false),
            None => (existing::processes(), true),
        };
        self.pending = ids.into_iter().collect();
        if self.by_process {
            self.pending.remove(&std::process::id());
        }
    }

    pub(super) fn is_reading(&self) -> bool {
        !(self.pending.is_empty() && self.threads.is_empty())
    }

    /// Reads the next threads, if any are left, until the rings need draining.
    pub(super) fn read(
        &mut self,
        watched: &Watched,
        now_ns: impl Fn() -> u64,
        mut must_drain: impl FnMut() -> bool,
    ) {
        let began_ns = now_ns();
        if self.is_stale && !self.is_reading() && began_ns >= self.rests_until_ns {
            self.is_stale = false;
            self.list(watched);
        }
        if !self.is_reading() {
            return;
        }
        while let Some(tid) = self.next_thread() {
            let finding = self.look_at(tid, &now_ns);
            self.findings.extend(finding);
            if now_ns() - began_ns >= SLICE_NS
                || now_ns() - began_ns >= LEAST_SLICE_NS && must_drain()
            {
                break;
            }
        }
        self.memory.take_if(|_| self.threads.is_empty());
        self.rests_until_ns = self.rests_until_ns.max(began_ns) + REST * (now_ns() - began_ns);
    }

    fn next_thread(&mut self) -> Option<u32> {
        while self.threads.is_empty() {
            let id = self.pending.pop_first()?;
            let pid = if self.by_process { Some(id) } else { existing::process_of(id) };
            let Some(pid) = pid else { continue };
            (self.pid, self.threads, self.memory) = (pid, existing::threads_of(pid), None);
            self.threads.retain(|&tid| self.by_process || tid == id || self.pending.remove(&tid));
        }
        self.threads.pop()
    }

    /// `None` if the thread is gone, or has moved meanwhile and so tells of itself.
    fn look_at(&mut self, tid: u32, now_ns: impl Fn() -> u64) -> Option<Finding> {
        let (pid, mut kernel_frames, mut user_stack) = (self.pid, Vec::new(), Vec::new());
        let read = |file: &str| fs::read(format!("/proc/{pid}/task/{tid}/{file}")).ok();
        let stat =
            Stat::from_read(&read("stat")?[..]).ok().filter(|it| !"ZXx".contains(it.state))?;
        let (state, cpu) = (stat.state as u8, stat.processor? as u32);
        let mut thread = UnderWay { pid, tid, state, cpu, ..UnderWay::default() };
        if state == b'R' {
            return Some(Finding { time_ns: now_ns(), thread, kernel_frames, user_stack });
        }
        // Only who may trace a thread can read this, and only root its kernel stack.
        let registers = read("syscall");
        if let Some(line) = &registers {
            parse_syscall(line, &mut thread)?;
        }
        let stack =
            self.stack.unwrap_or(StackRequest { user: false, kernel: false, ..<_>::default() });
        if stack.kernel {
            kernel_frames = function_names(&read("stack").unwrap_or_default());
        }
        if !stack.user {
            (thread.stack_pointer, thread.program_counter) = (0, 0);
        } else if thread.stack_pointer != 0 && self.reads_memory {
            self.memory = self.memory.take().or_else(|| Memory::open(pid, tid));
            let copy = self.memory.as_ref().and_then(|it| it.copy_stack(thread.stack_pointer));
            user_stack = copy.unwrap_or_default();
            let owner =
                self.memory.as_ref().zip(thread.call).and_then(|(it, call)| it.lock_owner(call));
            let is_sibling =
                |owner: &u32| fs::exists(format!("/proc/{pid}/task/{owner}")).unwrap_or(false);
            thread.lock_owner = owner.filter(is_sibling);
        }
        if thread.stack_pointer != 0 {
            thread.switches = switches_of_blocked(tid).unwrap_or(0);
        }
        let time_ns = now_ns();
        (read("syscall") == registers).then_some(Finding {
            time_ns,
            thread,
            kernel_frames,
            user_stack,
        })
    }

    #[inline]
    pub(super) fn has_findings(&self) -> bool {
        !self.findings.is_empty()
    }

    #[cold]
    pub(super) fn deliver(&mut self, until_ns: u64, sink: &mut dyn Sink) {
        while let Some(found) = self.findings.pop_front_if(|found| found.time_ns <= until_ns) {
            let (kernel_frames, user_stack) = (&found.kernel_frames[..], &found.user_stack[..]);
            let thread = UnderWay { kernel_frames, user_stack, ..found.thread };
            sink.side_band(found.time_ns, &SideBand::UnderWay(thread));
        }
    }
}

/// Tells at once, as of `time_ns`, what these threads are blocked in. Each id follows that of its process.
#[cfg(feature = "bpf")]
pub(crate) fn tell_of(
    mut threads: Vec<(u32, u32)>,
    stack: StackRequest,
    time_ns: u64,
    sink: &mut dyn Sink,
) {
    let mut survey = Survey { reads_memory: true, ..Survey::new(Some(stack)) };
    threads.sort_unstable();
    for (pid, tid) in threads {
        if std::mem::replace(&mut survey.pid, pid) != pid {
            survey.memory = None;
        }
        let finding = survey.look_at(tid, || time_ns);
        survey.findings.extend(finding);
        survey.deliver(time_ns, sink);
    }
}

impl UnderWay<'_> {
    /// The call and the registers in a thread's `/proc/PID/syscall`. `None` if it is running, or the text is not that.
    pub fn from_syscall_file(text: &[u8]) -> Option<Self> {
        let mut thread = Self::default();
        parse_syscall(text, &mut thread).map(|()| thread)
    }

    /// Whether a thread that a live source found blocked has not run since, so that its stack is still the same.
    pub fn is_unmoved(&self) -> bool {
        switches_of_blocked(self.tid) == Some(self.switches)
    }
}

fn switches_of_blocked(tid: u32) -> Option<u64> {
    let status = perfscope_base::proc::status(tid).ok().filter(|it| !it.state.starts_with('R'))?;
    Some(status.voluntary_ctxt_switches? + status.nonvoluntary_ctxt_switches?)
}

impl Memory {
    fn open(pid: u32, tid: u32) -> Option<Self> {
        let mappings = perfscope_base::proc::regions(pid).ok()?.into_iter();
        Some(Self {
            regions: mappings.map(|map| (map.start..map.start + map.len, map.executable)).collect(),
            file: File::open(format!("/proc/{pid}/task/{tid}/mem")).ok()?,
        })
    }

    fn region(&self, address: u64) -> Option<&(Range<u64>, bool)> {
        let place = self.regions.partition_point(|(range, _)| range.end <= address);
        self.regions.get(place).filter(|(range, _)| range.contains(&address))
    }

    /// The thread that the word of a `futex` call, or the mutex around it, may name.
    fn lock_owner(
        &self,
        (number, [address, operation, value, ..]): (i64, [u64; 6]),
    ) -> Option<u32> {
        const TID_BITS: u32 = 0x3fff_ffff;
        #[allow(clippy::useless_conversion, reason = "it is 32 bits wide on some targets")]
        let is_futex = number == i64::from(libc::SYS_futex);
        let offset = match (operation & 127, value as u32) {
            _ if !is_futex => return None,
            // A mutex that lends its priority, or a robust one.
            (6 | 13, _) | (0, 0x8000_0000..) => 0,
            // glibc's ordinary mutex, whose third number is its owner.
            (0, 2) => 8,
            _ => return None,
        };
        let mut bytes = [0; 4];
        self.file.read_exact_at(&mut bytes, address.checked_add(offset)?).ok()?;
        Some(u32::from_ne_bytes(bytes) & TID_BITS)
    }

    /// It keeps only what an unwinder needs, so the program's data stays out of recordings.
    fn copy_stack(&self, stack_pointer: u64) -> Option<Vec<u8>> {
        // A 32-bit program's stack cannot be unwound.
        self.regions.last().filter(|(range, _)| range.end > 1 << 32)?;
        let (stack, _) = self.region(stack_pointer)?;
        let mut copy = vec![0; (stack.end - stack_pointer).min(STACK_COPY_BYTES) as usize & !7];
        self.file.read_exact_at(&mut copy, stack_pointer).ok()?;
        for word in copy.as_chunks_mut().0 {
            let address = u64::from_ne_bytes(*word);
            let is_code = || self.region(address & ADDRESS_BITS).is_some_and(|region| region.1);
            if address != 0 && !(stack_pointer..stack.end).contains(&address) && !is_code() {
                *word = [0; 8];
            }
        }
        Some(copy)
    }
}

/// `NUMBER SIX_ARGUMENTS SP PC` in a call, `-1 SP PC` outside one, and otherwise `running`.
/// procfs refuses the second form, which is that of a thread in a page fault.
fn parse_syscall(line: &[u8], thread: &mut UnderWay<'_>) -> Option<()> {
    let mut words = str::from_utf8(line).ok()?.split_ascii_whitespace();
    let number: i64 = words.next()?.parse().ok()?;
    let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
    let words: Vec<u64> = words.map(hex).collect::<Option<_>>()?;
    let (arguments, &[stack_pointer, program_counter]) = words.split_last_chunk()?;
    (thread.stack_pointer, thread.program_counter) = (stack_pointer, program_counter);
    // A kernel thread has no user registers, and seems to be in call 0.
    thread.call = arguments.try_into().ok().filter(|_| program_counter != 0).map(|it| (number, it));
    Some(())
}

/// From lines of `[<0>] function+0x1d3/0x2a0 [module]`.
fn function_names(stack: &[u8]) -> Vec<u8> {
    let mut names = Vec::new();
    for line in stack.split(|&byte| byte == b'\n') {
        let place = line.split(|&byte| byte == b' ').nth(1).unwrap_or_default();
        if let Some(end) = memchr::memchr(b'+', place)
            && names.len() + end < MAX_KERNEL_FRAME_BYTES
        {
            names.extend(place[..end].iter().chain(b"\n"));
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_lines_are_read() {
        let call = |line: &str| {
            let mut thread = UnderWay::default();
            parse_syscall(line.as_bytes(), &mut thread)
                .map(|()| (thread.call, thread.stack_pointer))
        };
        let blocked = call("230 0x1 0x2 0x3 0x4 0x5 0x6 0x7f00 0x4000\n");
        assert_eq!(blocked, Some((Some((230, [1, 2, 3, 4, 5, 6])), 0x7f00)));
        assert_eq!(call("-1 0x7f00 0x4000\n"), Some((None, 0x7f00)));
        assert_eq!(call("0 0x0 0x0 0x0 0x0 0x0 0x0 0x0 0x0\n"), Some((None, 0)));
        assert_eq!(call("running\n"), None);

        let stack = b"[<0>] wait+0x1d/0x2a [ext4]\n[<0>] 0xffffffffffffffff\n[<0>] sync+0x1/0x2\n";
        assert_eq!(function_names(stack), b"wait\nsync\n");
    }
}
