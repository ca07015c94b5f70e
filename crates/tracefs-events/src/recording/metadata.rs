//! What a recording knows besides its events.

use std::ops::Range;
use std::sync::OnceLock;

use perfscope_base::kallsyms::{self, Symbol};
use rustc_hash::FxHashMap;

use crate::{Environment, EventFormat};

/// One ftrace instance's part of a recording.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Buffer {
    /// The instance's name; empty for the top level.
    pub name: String,
    /// The trace clock, such as `local` or `mono`; empty if the file does not say.
    pub clock: String,
}

impl Buffer {
    /// Whether times are nanoseconds. Some clocks count events, jiffies or cycles.
    pub fn counts_nanoseconds(&self) -> bool {
        !matches!(self.clock.as_str(), "counter" | "uptime" | "x86-tsc" | "ppc-tb")
    }
}

/// The formats, task names and kernel symbols of a recording. A reference to it is an [`Environment`].
#[derive(Debug, Default)]
pub struct Metadata {
    pub(super) formats: Vec<EventFormat>,
    pub(super) buffers: Vec<Buffer>,
    pub(super) cpus: u32,
    pub(super) uname: Option<String>,
    pub(super) task_names: FxHashMap<i32, Vec<u8>>,
    pub(super) processes: FxHashMap<i32, i32>,
    pub(super) kallsyms: Vec<u8>,
    /// Most recordings never need a symbol, and there are a hundred thousand to sort.
    pub(super) symbols: OnceLock<Vec<(u64, Range<u32>)>>,
    pub(super) printk_formats: Vec<u8>,
    pub(super) strings: FxHashMap<u64, Vec<u8>>,
    pub(super) lost: Option<u64>,
    pub(super) warnings: Vec<String>,
}

impl Metadata {
    /// The formats of the events that may occur.
    pub fn formats(&self) -> &[EventFormat] {
        &self.formats
    }

    /// The format whose name `typed` is most likely a slip for.
    pub fn nearest_event(&self, typed: &str) -> Option<&EventFormat> {
        let name = crate::error::nearest(typed, self.formats.iter().map(EventFormat::name))?;
        self.formats.iter().find(|format| format.name() == name)
    }

    /// The instances that were recorded.
    pub fn buffers(&self) -> &[Buffer] {
        &self.buffers
    }

    /// How many CPUs the machine had.
    pub fn cpus(&self) -> u32 {
        self.cpus
    }

    /// The machine's system name, host name, kernel release and architecture.
    pub fn uname(&self) -> Option<&str> {
        self.uname.as_deref()
    }

    /// The last name that a thread was seen with.
    pub fn task_name(&self, tid: i32) -> Option<&[u8]> {
        if tid == 0 { Some(b"<idle>") } else { self.task_names.get(&tid).map(Vec::as_slice) }
    }

    /// Every thread that has a name, in no order.
    pub fn task_names(&self) -> impl Iterator<Item = (i32, &[u8])> {
        self.task_names.iter().map(|(&tid, name)| (tid, name.as_slice()))
    }

    /// The process that a thread belongs to. Few recordings say.
    pub fn process_of(&self, tid: i32) -> Option<i32> {
        self.processes.get(&tid).copied()
    }

    /// The machine's /proc/kallsyms; empty if it was not saved.
    pub fn kallsyms(&self) -> &[u8] {
        &self.kallsyms
    }

    /// The machine's `printk_formats`, which lists the strings that events point to; empty if it was not saved.
    pub fn printk_formats(&self) -> &[u8] {
        &self.printk_formats
    }

    /// The kernel symbol that holds `address`, and the offset into it.
    pub fn kernel_symbol(&self, address: u64) -> Option<(&str, u64)> {
        let symbols = self.symbols.get_or_init(|| index_symbols(&self.kallsyms));
        let after = symbols.partition_point(|symbol| symbol.0 <= address);
        let (start, name) = &symbols[after.checked_sub(1)?];
        // The last symbol has no known end.
        let inside = after < symbols.len() || address == *start;
        Some((
            std::str::from_utf8(&self.kallsyms[name.start as usize..name.end as usize])
                .ok()
                .filter(|_| inside)?,
            address - start,
        ))
    }

    /// The constant string at a kernel address.
    pub fn kernel_string(&self, address: u64) -> Option<&[u8]> {
        self.strings.get(&address).map(Vec::as_slice)
    }

    /// How many events the kernel's own counters say were lost, if they were saved. This takes in the gaps that
    /// [`Missed`](super::Missed) marks, and losses that leave no mark.
    pub fn lost(&self) -> Option<u64> {
        self.lost
    }

    /// What the user should be told: parts that were not understood, or had to be guessed.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub(super) fn warn(&mut self, text: &str) {
        if self.warnings.iter().all(|known| known != text) {
            self.warnings.push(text.to_owned());
        }
    }

    /// Takes `saved_cmdlines`: a thread id and a name on each line.
    pub(super) fn add_task_names(&mut self, text: &[u8]) {
        self.task_names.extend(numbered_lines(text).map(|(tid, name)| (tid, name.to_vec())));
    }

    pub(super) fn add_processes(&mut self, text: &[u8]) {
        let pid = |text: &[u8]| std::str::from_utf8(text).ok()?.trim().parse::<i32>().ok();
        self.processes
            .extend(numbered_lines(text).filter_map(|(tid, rest)| Some((tid, pid(rest)?))));
    }

    /// Takes `printk_formats`, whose lines are `0xaddress : "text"`.
    pub(super) fn add_strings(&mut self, text: &[u8]) {
        self.strings.extend(text.split(|&byte| byte == b'\n').filter_map(|line| {
            let (address, _) = leading_hex(line.strip_prefix(b"0x")?)?;
            let text = line[memchr::memchr(b'"', line)? + 1..].strip_suffix(b"\"")?;
            Some((address, unescaped(text)))
        }));
        self.printk_formats.extend(text);
    }
}

/// The kernel escapes line breaks, tabs and quotes, but not the backslash itself.
fn unescaped(mut text: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(text.len());
    loop {
        let (byte, rest) = match text {
            [b'\\', b'n', rest @ ..] => (b'\n', rest),
            [b'\\', b't', rest @ ..] => (b'\t', rest),
            [b'\\', b'"', rest @ ..] => (b'"', rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => return plain,
        };
        plain.push(byte);
        text = rest;
    }
}

fn numbered_lines(text: &[u8]) -> impl Iterator<Item = (i32, &[u8])> {
    text.split(|&byte| byte == b'\n').filter_map(|line| {
        let space = memchr::memchr(b' ', line)?;
        Some((std::str::from_utf8(&line[..space]).ok()?.parse().ok()?, &line[space + 1..]))
    })
}

fn leading_hex(text: &[u8]) -> Option<(u64, usize)> {
    let digits = text.iter().take(16).map_while(|&byte| char::from(byte).to_digit(16));
    let (value, count) =
        digits.fold((0, 0), |(value, count), digit| (value << 4 | u64::from(digit), count + 1));
    (count > 0).then_some((value, count))
}

fn index_symbols(text: &[u8]) -> Vec<(u64, Range<u32>)> {
    let places = kallsyms::symbols(text).filter(Symbol::is_place);
    let mut symbols: Vec<_> =
        places.map(|place| (place.address, kallsyms::span(text, place.name))).collect();
    symbols.sort_by_key(|symbol| symbol.0);
    // Of several names for one address, the kernel prints the first.
    symbols.dedup_by_key(|symbol| symbol.0);
    symbols
}

impl Environment for &Metadata {
    fn kernel_symbol(&mut self, address: u64) -> Option<(&str, u64)> {
        Metadata::kernel_symbol(self, address)
    }

    fn kernel_string(&mut self, address: u64) -> Option<&[u8]> {
        Metadata::kernel_string(self, address)
    }

    fn task_name(&mut self, pid: i32) -> Option<&[u8]> {
        Metadata::task_name(self, pid)
    }
}
