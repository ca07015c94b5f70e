//! Recovers an event's name and fields from its text.

use std::borrow::Cow;

use super::line::{number, rsplit_once, split_once};
use crate::expr::token::is_word_byte;

/// The letters of `prev_state`. The bits are this reader's own, and the made-up `print fmt` declares them.
pub(super) const STATES: [(u8, i64); 12] = [
    (b'S', 1),
    (b'D', 2),
    (b'T', 4),
    (b't', 8),
    (b'X', 16),
    (b'Z', 32),
    (b'P', 64),
    (b'I', 128),
    (b'x', 256),
    (b'K', 512),
    (b'W', 1024),
    (b'N', 2048),
];
pub(super) const PREEMPTED: i64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Item<'a> {
    /// The value and, for when other lines make the field text, its spelling.
    Int(i64, &'a [u8]),
    Text(&'a [u8]),
    Arguments([i64; 6]),
}

#[derive(Debug, Default)]
pub(super) struct Body<'a> {
    pub(super) name: Cow<'a, [u8]>,
    pub(super) text: &'a [u8],
    pub(super) fields: Vec<(&'a [u8], Item<'a>)>,
    /// `prev_state` was a number, whose meaning depends on the kernel.
    pub(super) guessed_state: bool,
    /// A switch or wakeup in the words of trace-cmd's plugin, not the kernel's.
    pub(super) is_plugins: bool,
}

fn hex(text: &[u8]) -> Option<i64> {
    let text = text.trim_ascii();
    u64::from_str_radix(std::str::from_utf8(text.strip_prefix(b"0x").unwrap_or(text)).ok()?, 16)
        .ok()
        .map(|value| value as i64)
}

fn integer(text: &[u8]) -> Option<i64> {
    // Sixteen digits with no `0x` are a hashed pointer, even if they happen to be all decimal.
    if text.starts_with(b"0x")
        || (text.len() == 16 && (text[0] == b'0' || text.iter().any(u8::is_ascii_alphabetic)))
    {
        return hex(text);
    }
    number(text).or_else(|| number::<u64>(text).map(|value| value as i64))
}

fn word_length(text: &[u8]) -> usize {
    text.iter().take_while(|&&byte| is_word_byte(byte)).count()
}

impl<'a> Body<'a> {
    /// Fills `self`, whose list of fields is reused from line to line. `None` if the line is broken.
    pub(super) fn parse(&mut self, rest: &'a [u8]) -> Option<()> {
        self.fields.clear();
        self.is_plugins = false;
        let (name, after) = rest.split_at(word_length(rest));
        (self.name, self.text, self.guessed_state) = (name.into(), after.trim_ascii_start(), false);
        let syscall = |prefix: &[u8]| Some([prefix, name.strip_prefix(b"sys_")?].concat());
        match after {
            [b':', text @ ..] if !name.is_empty() => {
                self.text = text.trim_ascii_start();
                self.named(name)?;
            }
            [b'(', arguments @ .., b')'] if name.starts_with(b"sys_") => {
                (self.name, self.text) = (syscall(b"sys_enter_")?.into(), arguments);
                self.syscall_arguments();
            }
            [b' ', b'-', b'>', b' ', value @ ..] if name.starts_with(b"sys_") => {
                (self.name, self.text) = (syscall(b"sys_exit_")?.into(), value);
                self.push_with("ret", value, hex)?;
            }
            _ => {
                self.text = rest;
                if let Some((function, caller)) = split_once(rest, " <-") {
                    self.name = b"function".into();
                    self.fields.extend([
                        (&b"function"[..], Item::Text(function)),
                        (b"caller", Item::Text(caller)),
                    ]);
                } else {
                    let stacks = [
                        (&b"<stack trace>"[..], &b"kernel_stack"[..]),
                        (b"<user stack trace>", b"user_stack"),
                    ];
                    self.name = stacks.into_iter().find(|stack| stack.0 == rest)?.1.into();
                }
            }
        }
        Some(())
    }

    fn named(&mut self, name: &[u8]) -> Option<()> {
        let text = self.text;
        let known = match name {
            // Analyzers rest on these, so a line that does not fit is not passed off as an event.
            b"sched_switch" => return self.switch(),
            b"sched_wakeup" | b"sched_wakeup_new" | b"sched_waking" => return self.wakeup(),
            b"print" | b"bprint" | b"bputs" | b"tracing_mark_write" | b"0" => {
                self.fields.push((b"buf", Item::Text(text)));
                Some(())
            }
            b"sys_enter" => self.raw_syscall_entry(),
            b"sys_exit" => split_once(text, " = ").and_then(|(id, value)| {
                self.push("id", id.strip_prefix(b"NR ")?)?;
                self.push("ret", value)
            }),
            _ if name.starts_with(b"sys_exit_") => self.push_with("ret", text, hex),
            _ if name.starts_with(b"sys_enter_") => self.syscall_arguments(),
            _ if name.starts_with(b"block_") => self.block_request(),
            _ => None,
        };
        if known.is_none() {
            self.fields.clear();
            self.pairs(text);
        }
        Some(())
    }

    fn push(&mut self, key: &'static str, text: &'a [u8]) -> Option<()> {
        self.push_with(key, text, integer)
    }

    fn push_with(
        &mut self,
        key: &'static str,
        text: &'a [u8],
        read: fn(&[u8]) -> Option<i64>,
    ) -> Option<()> {
        self.fields.push((key.as_bytes(), Item::Int(read(text)?, text)));
        Some(())
    }

    /// `key=value`, where a value runs to the next key.
    fn pairs(&mut self, text: &'a [u8]) {
        let mut keys = memchr::memchr_iter(b'=', text)
            .filter_map(|equals| {
                let start = equals
                    - text[..equals].iter().rev().take_while(|&&byte| is_word_byte(byte)).count();
                let stands_alone = start == 0 || b" \t[(,".contains(&text[start - 1]);
                (start < equals && stands_alone && !text[start].is_ascii_digit())
                    .then_some((start, equals))
            })
            .take(super::schema::MAX_FIELDS)
            .peekable();
        while let Some((start, equals)) = keys.next() {
            let key = &text[start..equals];
            let mut value =
                text[equals + 1..keys.peek().map_or(text.len(), |next| next.0)].trim_ascii_end();
            let bracketed = start > 0 && text[start - 1] == b'[';
            for mark in ["[", "[ns]", ",", if bracketed { "]" } else { "" }] {
                value = value.strip_suffix(mark.as_bytes()).unwrap_or(value).trim_ascii_end();
            }
            let is_name = key.ends_with(b"comm") || key.ends_with(b"name");
            if self.fields.iter().all(|field| field.0 != key) && !key.starts_with(b"common_") {
                self.fields.push((
                    key,
                    integer(value)
                        .filter(|_| !is_name)
                        .map_or(Item::Text(value), |int| Item::Int(int, value)),
                ));
            }
        }
    }

    /// `comm=a b pid=1 prio=2 rest`, or trace-cmd's `a b:1 [2] rest`. Gives the rest.
    fn task(&mut self, text: &'a [u8], [comm, pid, prio]: [&'static str; 3]) -> Option<&'a [u8]> {
        let keyed = |text: &'a [u8], key: &str| {
            let (before, value) = rsplit_once(text, key)?;
            Some((before.strip_suffix(b" ")?, value.strip_prefix(b"=")?))
        };
        let (name, id, priority, rest) =
            match text.strip_prefix(comm.as_bytes()).and_then(|rest| rest.strip_prefix(b"=")) {
                Some(text) => {
                    let (before, after) = keyed(text, prio)?;
                    let ((name, id), (priority, rest)) =
                        (keyed(before, pid)?, split_once(after, " ").unwrap_or((after, b"")));
                    (name, id, priority, rest)
                }
                None => {
                    self.is_plugins = true;
                    let (before, after) = rsplit_once(text, " [")?;
                    let ((name, id), (priority, rest)) =
                        (rsplit_once(before, ":")?, split_once(after, "]")?);
                    (name, id, priority, rest)
                }
            };
        self.fields.push((comm.as_bytes(), Item::Text(name)));
        self.push(pid, id)?;
        self.push(prio, priority).map(|()| rest.trim_ascii())
    }

    fn switch(&mut self) -> Option<()> {
        let text = self.text;
        let keyed =
            split_once(text, " next_comm=").map(|(before, _)| text.split_at(before.len() + 1));
        let (before, after) = keyed.or_else(|| split_once(text, " ==> "))?;
        let state = self.task(
            before.strip_suffix(b"==> ").unwrap_or(before),
            ["prev_comm", "prev_pid", "prev_prio"],
        )?;
        let state = state.strip_prefix(b"prev_state=").unwrap_or(state);
        self.guessed_state = integer(state).is_some_and(|state| state > 8);
        self.push_with("prev_state", state, |state| {
            integer(state).map(guess_state).or_else(|| state_bits(state))
        })?;
        self.task(after, ["next_comm", "next_pid", "next_prio"]).map(drop)
    }

    fn wakeup(&mut self) -> Option<()> {
        let rest = self.task(self.text, ["comm", "pid", "prio"])?;
        match split_once(rest, "CPU:") {
            Some((pairs, cpu)) => {
                self.pairs(pairs);
                self.push("target_cpu", cpu)
            }
            None => {
                self.pairs(rest);
                Some(())
            }
        }
    }

    /// `NR 1 (3, 7ffd0, 10, 0, 0, 0)`
    fn raw_syscall_entry(&mut self) -> Option<()> {
        let (id, list) = split_once(self.text.strip_prefix(b"NR ")?, " (")?;
        let mut words = list.strip_suffix(b")")?.split(|&byte| byte == b',');
        let mut arguments = [0; 6];
        for argument in &mut arguments {
            *argument = hex(words.next()?)?;
        }
        self.push("id", id)?;
        self.fields.push((b"args", Item::Arguments(arguments)));
        Some(())
    }

    /// `fd: 3, count: 1f`, in hexadecimal with or without `0x`.
    fn syscall_arguments(&mut self) -> Option<()> {
        for argument in self.text.split(|&byte| byte == b',').take(6) {
            let (key, value) = split_once(argument.trim_ascii(), ": ")
                .filter(|(key, _)| !key.is_empty() && word_length(key) == key.len())?;
            let value = &value[..word_length(value)];
            self.fields.push((key, Item::Int(hex(value)?, value)));
        }
        Some(())
    }

    /// `8,0 WS 4096 () 123 + 8 [comm]`, of which the size and the parentheses may be absent.
    fn block_request(&mut self) -> Option<()> {
        let (before, after) = split_once(self.text, " + ")?;
        let mut words = before.split(|&byte| byte == b' ');
        self.push_with("dev", words.next()?, |device| {
            let (major, minor) = split_once(device, ",")?;
            Some(i64::from(number::<u32>(major)?) << 20 | i64::from(number::<u32>(minor)?))
        })?;
        self.fields.push((b"rwbs", Item::Text(words.next()?)));
        self.push("sector", words.next_back()?)?;
        self.push("nr_sector", &after[..word_length(after)])?;
        words.next().and_then(|bytes| self.push("bytes", bytes));
        if let Some(last) = split_once(after, " [").and_then(|(_, last)| last.strip_suffix(b"]")) {
            if self.name.ends_with(b"complete") || self.name.ends_with(b"requeue") {
                self.push("error", last)?;
            } else {
                self.fields.push((b"comm", Item::Text(last)));
            }
        }
        Some(())
    }
}

pub(super) fn state_bits(letters: &[u8]) -> Option<i64> {
    let bit = |letter: u8| match letter {
        b'R' | b'|' => Some(0),
        b'+' => Some(PREEMPTED),
        _ => STATES.iter().find(|state| state.0 == letter).map(|state| state.1),
    };
    letters
        .iter()
        .try_fold(0, |bits, &letter| Some(bits | bit(letter)?))
        .filter(|_| !letters.is_empty())
}

/// The low four bits mean the same on every kernel. The others are given their commonest meaning.
fn guess_state(raw: i64) -> i64 {
    match raw {
        64 => 256,
        0x402 => 128,
        256 | 512 | 1024 | 2048 | 4096 => PREEMPTED,
        _ if raw & 15 != 0 => raw & 15,
        _ => raw & 0xff,
    }
}
