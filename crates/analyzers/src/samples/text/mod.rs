//! Samples from text: what `perf script` prints, and folded stacks.

mod columns;
mod dialect;
mod folded;
mod frames;
mod heading;
mod lines;
mod pile;
mod script;

use std::io::Read;

use perfscope_core::{Error, Notice, Result};

use self::dialect::Dialect;
use self::folded::Folded;
use self::lines::Lines;
use self::script::Script;
use super::{Filter, Samples};
use crate::render::printable;

/// What a text of stacks holds.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct StackText {
    /// The samples of each event, in the order that the events first come.
    pub samples: Vec<Samples>,
    /// How many samples were read, before the filter.
    pub read: u64,
    /// What the user should know.
    pub notices: Vec<Notice>,
    /// Set if some lines could not be read. The samples are those of the others.
    pub damage: Option<Error>,
}

/// Reads one dialect, line by line.
trait Reader {
    /// What to add to the complaint about a line.
    const ADVICE: &str;

    /// Says whether it understood the line.
    fn line(&mut self, line: &[u8]) -> Result<bool>;

    /// Whether a last line that has no end lacks what those before it had. If so, its sample is dropped.
    fn drop_if_cut(&mut self, _line: &[u8]) -> bool {
        false
    }

    /// Whether the last stack lacks the end that the others had.
    fn ends_inside_a_stack(&self) -> bool {
        false
    }

    fn finish(self) -> StackText;
}

impl StackText {
    /// How much of a file [`recognizes`](Self::recognizes) wants to see.
    pub const HEAD_BYTES: u64 = 1 << 20;

    /// Whether a file that begins with `head` is `perf script` text or folded stacks.
    pub fn recognizes(head: &[u8]) -> bool {
        Dialect::of(head).is_some()
    }

    /// Reads either kind. Lines may end in LF, CR LF or CR, and a byte-order mark may announce UTF-16.
    pub fn read(mut text: impl Read, filter: &Filter) -> Result<Self> {
        let mut head = Vec::new();
        let read = text.by_ref().take(Self::HEAD_BYTES).read_to_end(&mut head);
        read.map_err(|cause| Error::io("read it", cause))?;
        let dialect = Dialect::of(&head)
            .ok_or_else(|| Error::input("it is neither `perf script` text nor folded stacks"))?;
        let lines = Lines::new(head.chain(text));
        let mut text = match dialect {
            Dialect::Script => read_lines(lines, Script::new(filter)),
            Dialect::Folded => read_lines(lines, Folded::new(filter)?),
        }?;
        filter.check_events(&text.samples.iter().map(Samples::event).collect::<Vec<_>>())?;
        text.samples.retain(|samples| filter.wants_event(samples.event()));
        let comms = filter.comms.iter().map(|comm| task_name(comm)).collect();
        let filter = Filter { comms, ..filter.clone() };
        text.samples.iter_mut().for_each(|samples| samples.hide(&filter));
        Ok(text)
    }
}

fn read_lines<R: Reader>(mut lines: Lines<impl Read>, mut reader: R) -> Result<StackText> {
    let (mut unread, mut first_unread) = (0u64, None);
    let (mut damage, mut lacks_end) = (None, false);
    for number in 1u64.. {
        let (line, has_end) = match lines.next() {
            Ok(Some(line)) => line,
            Ok(None) => break,
            Err(cause) => {
                damage = Some(Error::io(format!("read line {number}"), cause));
                break;
            }
        };
        let shown = || printable(&line[..line.len().min(60)]);
        if !has_end && reader.drop_if_cut(line) {
            damage = Some(Error::input(format!(
                "it is cut short in line {number} ('{}'); the results lack that sample",
                shown()
            )));
            break;
        }
        lacks_end = !has_end;
        if !reader.line(line).map_err(|error| error.about(format!("line {number}")))? {
            unread += 1;
            first_unread.get_or_insert_with(|| (number, shown()));
        }
    }
    let damage = damage.or(first_unread.map(|(number, text)| {
        let more =
            if unread > 1 { format!(", nor can {} more", unread - 1) } else { String::new() };
        Error::input(format!(
            "line {number} ('{text}') cannot be read{more}; the results lack that{}",
            R::ADVICE
        ))
    }));
    let may_be_cut = lacks_end || reader.ends_inside_a_stack();
    let mut text = reader.finish();
    text.damage = damage.or(text.damage);
    if may_be_cut && text.damage.is_none() {
        let doubt = "the text does not end as a whole one does; if it was cut short, its last stack is incomplete";
        text.notices.push(Notice::new("input_cut", doubt));
    }
    Ok(text)
}

/// As flame graph scripts write it.
fn task_name(comm: &[u8]) -> Vec<u8> {
    comm.iter().map(|&byte| if byte == b' ' { b'_' } else { byte }).collect()
}
