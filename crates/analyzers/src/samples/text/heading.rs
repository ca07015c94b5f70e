//! A sample's first line in the text of `perf script`.
//!
//! `-F` can leave out any field, and none has a label. What tells a thread's id from a period, or the end of a task's
//! name from an id, is the width that perf pads each to. Text that has lost its padding is read by the order alone.

use perfscope_core::Event;

use super::columns::{self, ADDRESS_WIDTH, Place, decimal, word};
use crate::samples::set::Origin;

/// Widths count the space before a field. An id is padded to 5 digits, or by newer perfs to 7.
const ID_WIDTHS: std::ops::RangeInclusive<usize> = 6..=8;
const CPU_WIDTH: usize = 6;
const LATENCY_FORMAT_CPU_WIDTH: usize = 4;
const TIME_WIDTH: usize = 14;
const PERIOD_WIDTH: usize = 11;

/// `comm [pid/]tid [cpu] misc date time: period event: rest`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Heading<'a> {
    /// Empty if the text has none.
    pub(super) comm: &'a [u8],
    pub(super) origin: Origin,
    pub(super) has_task: bool,
    pub(super) time_ns: Option<u64>,
    pub(super) period: Option<u64>,
    pub(super) event: Option<&'a [u8]>,
    /// A tracepoint's fields, other columns, and the sample's place if it has no stack.
    pub(super) rest: &'a [u8],
    /// Whether the fields have the widths that perf gives them.
    pub(super) is_padded: bool,
    /// How many there are after the name.
    fields: usize,
}

fn split_at_byte(text: &[u8], byte: u8) -> Option<(&[u8], &[u8])> {
    memchr::memchr(byte, text).map(|at| (&text[..at], &text[at + 1..]))
}

fn task_ids(word: &[u8]) -> Option<(u32, u32)> {
    let id =
        |id: &[u8]| if id == b"-1" { Some(Event::UNKNOWN) } else { decimal(id)?.try_into().ok() };
    match split_at_byte(word, b'/') {
        Some((pid, tid)) => id(pid).zip(id(tid)),
        None => Some((Event::UNKNOWN, id(word)?)),
    }
}

fn cpu(word: &[u8]) -> Option<u32> {
    match word.strip_prefix(b"[")?.strip_suffix(b"]")? {
        b"-01" => Some(Event::UNKNOWN),
        digits => decimal(digits)?.try_into().ok(),
    }
}

fn time_ns(word: &[u8]) -> Option<u64> {
    let (seconds, fraction) = split_at_byte(word.strip_suffix(b":")?, b'.')?;
    let unit = 10u64.pow(9u32.checked_sub(fraction.len().try_into().ok()?)?);
    decimal(seconds)?.checked_mul(1_000_000_000)?.checked_add(decimal(fraction)? * unit)
}

fn event_name(word: &[u8]) -> Option<&[u8]> {
    word.strip_suffix(b":").filter(|_| time_ns(word).is_none())
}

/// Whether `word` is digits with `mark` at these two places, as a date and a time of day are.
fn is_shaped(word: &[u8], mark: u8, places: [usize; 2]) -> bool {
    word.first().is_some_and(u8::is_ascii_digit)
        && places.iter().all(|&at| word.get(at) == Some(&mark))
}

/// Whether an event's name is `system:name`, and not a name and its modifiers.
pub(super) fn is_tracepoint(event: &[u8]) -> bool {
    let is_modifier = |letter: &u8| b"ukhIGHpPSDWebRX".contains(letter);
    split_at_byte(event, b':')
        .is_some_and(|(system, name)| system != b"mem" && !name.iter().all(is_modifier))
}

/// The part of a line that is still to be read.
struct Fields<'a> {
    rest: &'a [u8],
    /// 1 at the start of a line, where a field has no space before it.
    lead: usize,
    taken: usize,
}

impl<'a> Fields<'a> {
    /// Takes the next word if `parse` can read it, given its width and what follows it.
    fn take<T>(&mut self, parse: impl Fn(&'a [u8], usize, &'a [u8]) -> Option<T>) -> Option<T> {
        let (next, after) = word(self.rest);
        let value = parse(next, self.lead + self.rest.len() - after.len(), after)?;
        (self.rest, self.lead, self.taken) = (after, 0, self.taken + 1);
        Some(value)
    }
}

impl<'a> Heading<'a> {
    /// A name can hold spaces and numbers, so it ends at the word from which the most fields follow.
    pub(super) fn parse(line: &'a [u8]) -> Option<Self> {
        const MAX_WORDS_IN_NAME: usize = 9;
        const MAX_NAME_BYTES: usize = 15;
        if let Some(heading) = Self::of_columns_alone(line) {
            return Some(heading);
        }
        let (mut rest, mut best) = (line, None::<Self>);
        for words in 0..=MAX_WORDS_IN_NAME {
            let name = line[..line.len() - rest.len()].trim_ascii_start();
            if words > 1 && name.len() > MAX_NAME_BYTES && best.is_some_and(|best| best.fields > 0)
            {
                break;
            }
            for is_padded in [true, false] {
                let Some(heading) = Self::after_name(name, rest, is_padded) else { continue };
                if is_padded && heading.is_full() && heading.event.is_some() {
                    return Some(heading);
                } else if best.is_none_or(|best| heading.rank() > best.rank()) {
                    best = Some(heading);
                }
            }
            if rest.trim_ascii().is_empty() || best.is_some_and(|best| best.goes_on_in_columns()) {
                break;
            }
            rest = word(rest).1;
        }
        best
    }

    /// `-F addr,ip,sym` and its like leave no field before the columns.
    fn of_columns_alone(line: &'a [u8]) -> Option<Self> {
        let (first, rest) = columns::split_first_column(line)?;
        let is_name = |it: Self| it.fields > 0 || it.goes_on_in_columns() && it.place().is_some();
        let has_name = !columns::goes_on_without_space(rest)
            && Self::after_name(first, rest, true).is_some_and(is_name);
        (!has_name).then_some(Self {
            comm: b"",
            origin: Origin::UNKNOWN,
            has_task: false,
            time_ns: None,
            period: None,
            event: None,
            rest: line,
            is_padded: true,
            fields: 0,
        })
    }

    /// Padding is worth more than one field, as a name that ends in a number gives one for nothing.
    fn rank(&self) -> (bool, usize, bool) {
        let fields = 2 * self.fields + 3 * usize::from(self.is_padded);
        (self.time_ns.is_some(), fields, self.goes_on_in_columns() || self.has_nothing_more())
    }

    fn after_name(comm: &'a [u8], rest: &'a [u8], is_padded: bool) -> Option<Self> {
        let mut fields = Fields { rest, lead: comm.is_empty().into(), taken: 0 };
        let ids = fields.take(|word, width, _| {
            task_ids(word)
                .filter(|_| !is_padded || ID_WIDTHS.contains(&width) || word.contains(&b'/'))
        });
        let cpu = fields.take(|word, width, _| match cpu(word) {
            None if is_padded && ids.is_some() && width == LATENCY_FORMAT_CPU_WIDTH => {
                decimal(word)?.try_into().ok()
            }
            bracketed => bracketed.filter(|_| !is_padded || width >= CPU_WIDTH),
        });
        // `misc` is some letters, padded on the right to six.
        fields.take(|word, _, after| {
            let is_letters =
                !word.is_empty() && word.iter().all(|letter| b"KUHGgMESp".contains(letter));
            (is_letters && after.starts_with(b"     ".get(word.len() - 1..)?)).then_some(())
        });
        fields.take(|word, _, _| is_shaped(word, b'-', [4, 7]).then_some(()));
        fields.take(|word, _, _| is_shaped(word, b':', [2, 5]).then_some(()));
        let time_ns = fields
            .take(|word, width, _| time_ns(word).filter(|_| !is_padded || width >= TIME_WIDTH));
        let period = fields.take(|digits, width, after| {
            let is_no_address = || width < ADDRESS_WIDTH || event_name(word(after).0).is_some();
            decimal(digits).filter(|_| (!is_padded || width >= PERIOD_WIDTH) && is_no_address())
        });
        let event = fields.take(|word, _, _| event_name(word));
        let (pid, tid) = ids.unwrap_or((Event::UNKNOWN, Event::UNKNOWN));
        let origin = Origin { pid, tid, cpu: cpu.unwrap_or(Event::UNKNOWN) };
        let (has_task, Fields { rest, taken: fields, .. }) = (ids.is_some(), fields);
        Some(Self { comm, origin, has_task, time_ns, period, event, rest, is_padded, fields })
            .filter(Self::is_plausible)
    }

    fn is_plausible(&self) -> bool {
        if !self.is_padded {
            let is_bare = self.has_nothing_more() && self.period.is_none();
            let is_timed_or_named = self.has_task && (self.event.is_some() || is_bare);
            return !self.comm.is_empty() && (self.time_ns.is_some() || is_timed_or_named);
        }
        if self.is_line_start() {
            return self.goes_on_in_columns();
        }
        // perf ends every field with a space.
        self.has_task
            || self.time_ns.is_some()
            || self.origin.cpu != Event::UNKNOWN
            || self.event.is_some_and(is_tracepoint)
            || self.has_nothing_more() && !self.rest.is_empty()
            || self.goes_on_in_columns()
            || self.place().is_some()
    }

    fn is_line_start(&self) -> bool {
        self.comm.is_empty() && self.fields == 0
    }

    pub(super) fn has_nothing_more(&self) -> bool {
        self.rest.trim_ascii().is_empty()
    }

    /// A name is padded to 16, and so is narrower than an address even if it is a hexadecimal number.
    fn goes_on_in_columns(&self) -> bool {
        self.is_padded && columns::starts_with_address(self.rest)
    }

    pub(super) fn is_full(&self) -> bool {
        self.has_task && self.time_ns.is_some()
    }

    /// Whether nothing else, such as a frame or a source line, looks like this.
    pub(super) fn is_certain(&self) -> bool {
        self.time_ns.is_some() || self.has_task && (self.event.is_some() || self.is_padded)
    }

    /// ftrace begins a line with `name-tid [cpu]`.
    pub(super) fn may_be_ftraces(&self) -> bool {
        let tid = memchr::memrchr(b'-', self.comm).and_then(|dash| decimal(&self.comm[dash + 1..]));
        !self.has_task && self.origin.cpu != Event::UNKNOWN && tid.is_some()
    }

    /// Where the sample was taken, if that is on this line.
    pub(super) fn place(&self) -> Option<Place<'a>> {
        let unpadded = || {
            let is_narrow = !self.is_padded || !columns::starts_with_address(self.rest);
            let is_likely = !self.is_padded || self.event.is_some() && self.rest.ends_with(b")");
            columns::split_address(self.rest).filter(|_| is_narrow && is_likely)
        };
        columns::padded_place(self.rest, self.is_line_start()).or_else(unpadded)
    }
}
