//! Runs compiled code.

use std::cell::RefCell;

use super::code::{Int, Lookup, Place, Text};
use super::{Environment, EvalError, Input, MAX_SLOTS, exit_reason};
use crate::format::handle::until_nul;
use crate::glob_match;
use crate::print::digits::{decimal, hex, hex_byte, prefixed_hex};

type Outcome<T> = Result<T, EvalError>;

pub(crate) struct Machine<'a> {
    input: &'a Input<'a>,
    pub(crate) environment: &'a mut dyn Environment,
    slots: [i64; MAX_SLOTS],
}

/// Lends an empty buffer that keeps its capacity from one event to the next.
fn with_scratch<T>(work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    thread_local!(static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) });
    let mut buffer = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
    let result = work(&mut buffer);
    buffer.clear();
    SPARE.with_borrow_mut(|spare| spare.push(buffer));
    result
}

impl<'a> Machine<'a> {
    #[inline]
    pub(crate) fn new(input: &'a Input<'a>, environment: &'a mut dyn Environment) -> Self {
        Self { input, environment, slots: [0; MAX_SLOTS] }
    }

    /// Leaves are run in the caller, which saves most calls.
    #[inline(always)]
    pub(crate) fn int(&mut self, code: &Int) -> Outcome<i64> {
        match code {
            Int::Const(value) => Ok(*value),
            Int::Field(field) => field.get(self.input.payload).ok_or(EvalError::OutOfBounds),
            _ => self.branch(code),
        }
    }

    fn branch(&mut self, code: &Int) -> Outcome<i64> {
        match code {
            Int::FieldOp(op, signed, field, value) => op.apply(
                *signed,
                field.get(self.input.payload).ok_or(EvalError::OutOfBounds)?,
                *value,
            ),
            Int::Binary(op, signed, both) => {
                let left = self.int(&both[0])?;
                op.apply(*signed, left, self.int(&both[1])?)
            }
            Int::Wrap(width, value) => Ok(width.wrap(self.int(value)?)),
            Int::All(list) | Int::Any(list) => {
                let decisive = matches!(code, Int::Any(_));
                for test in list {
                    if (self.branch(test)? != 0) == decisive {
                        return Ok(decisive.into());
                    }
                }
                Ok((!decisive).into())
            }
            _ => self.rare(code),
        }
    }

    #[inline(never)]
    fn rare(&mut self, code: &Int) -> Outcome<i64> {
        let payload = self.input.payload;
        Ok(match code {
            Int::Const(_) | Int::Field(_) => self.int(code)?,
            Int::FieldOp(..) | Int::Binary(..) | Int::Wrap(..) | Int::All(_) | Int::Any(_) => {
                self.branch(code)?
            }
            Int::Cpu => self.input.cpu.into(),
            Int::Pid => self.input.pid.into(),
            Int::Variable(index) => {
                *self.input.variables.get(*index).ok_or(EvalError::MissingVariable)?
            }
            Int::Slot(slot) => self.slots[*slot],
            Int::Store(slot, value) => {
                self.slots[*slot] = self.branch(value)?;
                self.slots[*slot]
            }
            Int::OffsetOf(extent) => extent.claimed(payload).0 as i64,
            Int::LengthOf(extent) => extent.claimed(payload).1 as i64,
            Int::Load(place, element) => {
                element.get(self.bytes(place)?).ok_or(EvalError::OutOfBounds)?
            }
            Int::ByteOf(text, index) => {
                let index =
                    usize::try_from(self.branch(index)?).map_err(|_| EvalError::OutOfBounds)?;
                let byte = self
                    .with_text(text, |_, text| Ok(text.iter().chain(&[0]).nth(index).copied()))?;
                byte.ok_or(EvalError::OutOfBounds)?.into()
            }
            Int::SwapBytes(size, value) => {
                ((self.branch(value)? as u64).swap_bytes() >> (64 - 8 * size)) as i64
            }
            Int::Choice(three) => {
                let taken = if self.branch(&three[0])? != 0 { 1 } else { 2 };
                self.branch(&three[taken])?
            }
            Int::Sequence(list) => list.iter().try_fold(0, |_, step| self.branch(step))?,
            Int::Compare(both, most) => {
                let most = usize::try_from(self.int(most)?).unwrap_or(usize::MAX);
                self.with_texts(both, |a, b| {
                    a[..a.len().min(most)].cmp(&b[..b.len().min(most)]) as i64
                })?
            }
            Int::Glob(both) => {
                self.with_texts(both, |text, pattern| glob_match(pattern, text).into())?
            }
            Int::Printf(template) => with_scratch(|text| {
                template.write(self, text)?;
                self.environment.print(text);
                Ok(text.len() as i64)
            })?,
            Int::System(words) => {
                let mut argv = vec![Vec::new(); words.len()];
                words.iter().zip(&mut argv).try_for_each(|(word, text)| word.write(self, text))?;
                self.environment.run(&argv).ok_or(EvalError::CannotRun)?.into()
            }
        })
    }

    #[inline]
    pub(crate) fn bytes(&mut self, place: &Place) -> Outcome<&'a [u8]> {
        let offset =
            usize::try_from(self.int(&place.offset)?).map_err(|_| EvalError::OutOfBounds)?;
        place.within.bytes(self.input.payload).get(offset..).ok_or(EvalError::OutOfBounds)
    }

    fn with_texts(
        &mut self,
        both: &[Text; 2],
        work: impl FnOnce(&[u8], &[u8]) -> i64,
    ) -> Outcome<i64> {
        self.with_text(&both[0], |machine, a| machine.with_text(&both[1], |_, b| Ok(work(a, b))))
    }

    fn with_text<T>(
        &mut self,
        code: &Text,
        work: impl FnOnce(&mut Self, &[u8]) -> Outcome<T>,
    ) -> Outcome<T> {
        match code {
            Text::Literal(text) => work(self, text),
            Text::At(place) => {
                let text = until_nul(self.bytes(place)?);
                work(self, text)
            }
            _ => with_scratch(|text| {
                if let Text::Lookup(Lookup::KernelString, address) = code {
                    // Printing can show the address instead, but comparing with that would be a wrong answer.
                    let address = self.branch(address)? as u64;
                    text.extend_from_slice(
                        self.environment.kernel_string(address).ok_or(EvalError::UnknownString)?,
                    );
                } else {
                    self.text(code, text)?;
                }
                work(self, text)
            }),
        }
    }

    /// Appends the text to `out`.
    #[inline]
    pub(crate) fn text(&mut self, code: &Text, out: &mut Vec<u8>) -> Outcome<()> {
        match code {
            Text::Literal(text) => out.extend_from_slice(text),
            Text::At(place) => out.extend_from_slice(until_nul(self.bytes(place)?)),
            _ => self.computed_text(code, out)?,
        }
        Ok(())
    }

    fn computed_text(&mut self, code: &Text, out: &mut Vec<u8>) -> Outcome<()> {
        match code {
            Text::Literal(_) | Text::At(_) => self.text(code, out)?,
            Text::Choice(test, both) => {
                let taken = usize::from(self.branch(test)? == 0);
                self.text(&both[taken], out)?;
            }
            Text::After(first, then) => {
                self.branch(first)?;
                self.text(then, out)?;
            }
            Text::Lookup(kind, key) => {
                let key = self.branch(key)?;
                self.look_up(*kind, key, out);
            }
            Text::ExitReason(both) => {
                let (isa, code) = (self.branch(&both[0])?, self.branch(&both[1])?);
                match exit_reason::name(isa, code) {
                    Some(name) => out.extend_from_slice(name.as_bytes()),
                    None => prefixed_hex(code as u64, out),
                }
            }
            Text::Flags(value, separator, table) => {
                flags(self.branch(value)?, separator, table, out)
            }
            Text::Symbolic(value, table) => {
                let value = self.branch(value)?;
                match table.iter().find(|entry| entry.0 == value) {
                    Some((_, name)) => out.extend_from_slice(name.as_bytes()),
                    None => prefixed_hex(value as u64, out),
                }
            }
            Text::Hex(place, count, spaced) => {
                let count = usize::try_from(self.branch(count)?).unwrap_or(0);
                for (index, &byte) in self.bytes(place)?.iter().take(count).enumerate() {
                    out.extend((*spaced && index > 0).then_some(b' '));
                    hex_byte(byte, out);
                }
            }
            Text::Array(place, count, element) => {
                let count = usize::try_from(self.branch(count)?).unwrap_or(0);
                out.push(b'{');
                for (index, bytes) in
                    self.bytes(place)?.chunks_exact(element.size.into()).take(count).enumerate()
                {
                    out.extend((index > 0).then_some(b','));
                    prefixed_hex(element.read(bytes) as u64, out);
                }
                out.push(b'}');
            }
            Text::Bitmask(extent, long) => {
                let start = out.len();
                for word in extent.bytes(self.input.payload).chunks_exact(long.size.into()).rev() {
                    for group in long.read(word).to_be_bytes()[8 - word.len()..].chunks(4) {
                        out.extend((out.len() > start).then_some(b','));
                        group.iter().for_each(|&byte| hex_byte(byte, out));
                    }
                }
            }
        }
        Ok(())
    }

    fn look_up(&mut self, kind: Lookup, key: i64, out: &mut Vec<u8>) {
        let environment = &mut *self.environment;
        let found = match kind {
            Lookup::KernelSymbol => {
                environment.kernel_symbol(key as u64).map(|(name, _)| name.as_bytes())
            }
            Lookup::KernelString => environment.kernel_string(key as u64),
            Lookup::TaskName => i32::try_from(key).ok().and_then(|pid| environment.task_name(pid)),
            Lookup::SyscallName => environment.syscall_name(key).map(str::as_bytes),
        };
        match (found, kind) {
            (Some(text), _) => out.extend_from_slice(text),
            (None, Lookup::KernelSymbol) => prefixed_hex(key as u64, out),
            (None, Lookup::KernelString) if key == 0 => out.extend_from_slice(b"(null)"),
            (None, Lookup::KernelString) => hex(key as u64, out),
            (None, Lookup::TaskName) => out.extend_from_slice(b"<...>"),
            (None, Lookup::SyscallName) => decimal(key, out),
        }
    }
}

fn flags(mut left: i64, separator: &[u8], table: &[(i64, String)], out: &mut Vec<u8>) {
    let mut before: &[u8] = &[];
    for (mask, name) in table {
        if left == 0 {
            return;
        }
        if *mask != 0 && left & mask == *mask {
            out.extend_from_slice(std::mem::replace(&mut before, separator));
            out.extend_from_slice(name.as_bytes());
            left &= !mask;
        }
    }
    if left != 0 {
        out.extend_from_slice(before);
        prefixed_hex(left as u64, out);
    }
}
