//! Tells `perf script` text from folded stacks, and both from anything else.

use super::StackText;
use super::columns::{ADDRESS_WIDTH, decimal, is_source_code, split_address, word};
use super::heading::Heading;
use super::lines::Lines;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Dialect {
    Script,
    Folded,
}

/// A task's name can begin with `#` too, in a heading or at the root of a folded stack.
pub(super) fn is_comment(line: &[u8]) -> bool {
    let is_sample = || {
        line.contains(&b';') && split_weight(line).is_some()
            || Heading::parse(line).is_some_and(|heading| heading.is_full())
    };
    match line {
        [b'#', next, ..] if !next.is_ascii_whitespace() => !is_sample(),
        _ => line.starts_with(b"#"),
    }
}

/// A folded line's stack, which can be empty, its weight, and whether that had to be rounded.
pub(super) fn split_weight(line: &[u8]) -> Option<(&[u8], u64, bool)> {
    let line = line.trim_ascii_end();
    let (stack, weight) = line.split_at(memchr::memrchr2(b' ', b'\t', line)?);
    let (whole, fraction) = match memchr::memchr(b'.', weight) {
        Some(point) => (&weight[1..point], &weight[point + 1..]),
        None => (&weight[1..], &[][..]),
    };
    let up = fraction.first().is_some_and(|&digit| digit >= b'5');
    let weight = decimal(whole).filter(|_| fraction.iter().all(u8::is_ascii_digit))?;
    let is_rounded = fraction.iter().any(|&digit| digit != b'0');
    Some((stack.trim_ascii(), weight.saturating_add(up.into()), is_rounded))
}

impl Dialect {
    /// Judges by the first lines of a file.
    pub(super) fn of(head: &[u8]) -> Option<Self> {
        const LINES_TO_JUDGE: usize = 64;
        let is_whole_file = (head.len() as u64) < StackText::HEAD_BYTES;
        let mut lines = Lines::new(head);
        let (mut judged, mut folded, mut padded, mut after_heading) = (0, 0, 0, false);
        while let Some((line, has_end)) = lines.next().ok()?.filter(|_| judged < LINES_TO_JUDGE) {
            if line.starts_with(b"# tracer:") {
                return None;
            } else if !has_end && !is_whole_file {
                // Only a folded stack makes a first line that fills the head.
                folded +=
                    usize::from(judged == 0 && line.len() > head.len() / 4 && !line.contains(&0));
                break;
            } else if is_comment(line) || line.trim_ascii().is_empty() || is_source_code(line) {
                continue;
            }
            let has_weight = split_weight(line).is_some();
            let heading = Heading::parse(line);
            let is_frame = line[0].is_ascii_whitespace() && split_address(line).is_some();
            let is_perfs_frame =
                line[0] == b'\t' && line.len() - word(line).1.len() == ADDRESS_WIDTH;
            // A line of ftrace's text can end in a number too, but it has a time.
            let is_timed = heading.is_some_and(|heading| heading.time_ns.is_some());
            let heading =
                heading.filter(|heading| !heading.may_be_ftraces() || heading.has_nothing_more());
            let has_place = heading.is_some_and(|it| it.is_padded && it.place().is_some());
            if heading.is_some_and(|it| it.has_task && (is_timed || it.event.is_some()))
                || is_frame && (is_perfs_frame || after_heading && !has_weight)
                || has_place && !has_weight
            {
                return Some(Self::Script);
            }
            after_heading = heading.is_some();
            judged += 1;
            folded += usize::from(has_weight && !is_timed);
            // `-F comm,tid` has no address, and only its padding tells it from folded stacks.
            padded += usize::from(heading.is_some_and(|it| {
                let is_indented = it.comm.is_empty() || line[0] == b' ';
                it.is_padded && is_indented && (has_place || line.ends_with(b" "))
            }));
        }
        match () {
            () if padded > 0 && padded == judged => Some(Self::Script),
            () => (folded > 0 && 2 * folded >= judged).then_some(Self::Folded),
        }
    }
}
