//! Makes up a format for an event that is known only as text, and encodes payloads to match.

use std::fmt::Write;

use super::body::{Body, Item, PREEMPTED, STATES};
use super::line::Line;
use crate::{EventFormat, Layout, Result};

pub(super) const MAX_FIELDS: usize = 128;
/// A `__data_loc` has 16 bits for the offset and for the length.
const MAX_PAYLOAD: usize = 0xffff;
/// The whole text of an event whose fields could not all be recovered.
const WHOLE_TEXT: &[u8] = b"text";

/// Text does not name an event's system. The first prefix that fits decides.
const SYSTEMS: [(&str, &str); 17] = [
    ("syscalls", "sys_enter_ sys_exit_"),
    ("raw_syscalls", "sys_enter sys_exit"),
    ("irq", "irq_handler_ softirq_ tasklet_"),
    ("power", "cpu_idle cpu_frequency clock_ suspend_resume"),
    ("timer", "hrtimer_ itimer_ tick_stop"),
    ("ftrace", "print bprint bputs tracing_mark_write func kernel_stack user_stack"),
    ("kmem", "kmalloc kfree_bulk kmem_ mm_page_ rss_stat"),
    ("vmscan", "mm_vmscan_ mm_shrink_"),
    ("filemap", "mm_filemap_"),
    ("compaction", "mm_compaction_"),
    ("skb", "kfree_skb consume_skb"),
    ("kmem", "kfree"),
    ("net", "netif_"),
    ("sock", "inet_sock_"),
    ("exceptions", "page_fault_"),
    ("printk", "console"),
    ("preemptirq", "irq_disable irq_enable preempt_"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Int,
    Text,
    Arguments,
}

impl Kind {
    fn of(item: &Item<'_>) -> Self {
        match item {
            Item::Int(..) => Self::Int,
            Item::Text(_) => Self::Text,
            Item::Arguments(_) => Self::Arguments,
        }
    }

    fn size(self) -> usize {
        if self == Self::Arguments { 48 } else { 8 }
    }
}

/// The fields that every line of one event has. No payload ever holds a value that its line did not.
#[derive(Debug)]
pub(super) struct Schema {
    name: String,
    fields: Vec<(Vec<u8>, Kind)>,
    partial: bool,
}

fn find<'a, 'b>(body: &'b Body<'a>, key: &[u8]) -> Option<&'b Item<'a>> {
    body.fields.iter().find(|field| field.0 == key).map(|field| &field.1)
}

impl Schema {
    pub(super) fn new(body: &Body<'_>) -> Self {
        let fields = body.fields.iter().map(|(key, item)| (key.to_vec(), Kind::of(item))).collect();
        let partial = body.fields.is_empty() && !body.text.is_empty();
        Self { name: String::from_utf8_lossy(&body.name).into_owned(), fields, partial }
    }

    pub(super) fn fits(&self, body: &Body<'_>) -> bool {
        self.fields.iter().all(|(key, kind)| {
            find(body, key).is_some_and(|item| *kind == Kind::Text || Kind::of(item) == *kind)
        })
    }

    pub(super) fn narrow(&mut self, body: &Body<'_>) {
        let before = self.fields.len();
        self.fields.retain_mut(|(key, kind)| match find(body, key).map(Kind::of) {
            Some(seen) if seen == *kind => true,
            Some(seen) if seen != Kind::Arguments && *kind != Kind::Arguments => {
                *kind = Kind::Text;
                true
            }
            _ => false,
        });
        self.partial |= self.fields.len() != before.max(body.fields.len());
    }

    fn columns(&self) -> impl Iterator<Item = (&[u8], Kind)> {
        let whole = self.partial && self.fields.iter().all(|field| field.0 != WHOLE_TEXT);
        self.fields
            .iter()
            .map(|(key, kind)| (key.as_slice(), *kind))
            .chain(whole.then_some((WHOLE_TEXT, Kind::Text)))
    }

    pub(super) fn format(&self, id: usize) -> Result<EventFormat> {
        let mut text = format!("name: {}\nID: {id}\nformat:\n", self.name);
        let mut declare = |declaration: &str, offset: usize, size: usize, signed: bool| {
            let _ = writeln!(
                text,
                "\tfield:{declaration};\toffset:{offset};\tsize:{size};\tsigned:{};",
                u8::from(signed)
            );
        };
        declare("unsigned short common_type", 0, 2, false);
        declare("unsigned char common_flags", 2, 1, false);
        declare("unsigned char common_preempt_count", 3, 1, false);
        declare("int common_pid", 4, 4, true);
        let (mut offset, mut conversions, mut arguments) = (8, Vec::new(), String::new());
        for (key, kind) in self.columns() {
            let key = String::from_utf8_lossy(key);
            let (declaration, conversion, argument) = match kind {
                Kind::Int if self.name == "sched_switch" && key == "prev_state" => {
                    ("s64 prev_state".to_owned(), "%s%s", state_argument())
                }
                Kind::Int => (format!("s64 {key}"), "%lld", format!("REC->{key}")),
                Kind::Text => {
                    (format!("__data_loc char[] {key}"), "%s", format!("__get_str({key})"))
                }
                Kind::Arguments => {
                    (format!("u64 {key}[6]"), "%s", format!("__print_array(REC->{key}, 6, 8)"))
                }
            };
            declare(
                &declaration,
                offset,
                if kind == Kind::Text { 4 } else { kind.size() },
                kind == Kind::Int,
            );
            offset += kind.size();
            conversions.push(format!("{key}={conversion}"));
            arguments += &format!(", {argument}");
        }
        text += &format!("\nprint fmt: \"{}\"{arguments}\n", conversions.join(" "));
        let listed = SYSTEMS
            .iter()
            .find(|(_, prefixes)| prefixes.split(' ').any(|prefix| self.name.starts_with(prefix)));
        let system = listed
            .map_or_else(|| self.name.split('_').next().unwrap_or_default(), |system| system.0);
        EventFormat::parse(system, text.as_bytes(), Layout::new(false, 8))
    }

    pub(super) fn encode(
        &self,
        id: usize,
        line: &Line<'_>,
        body: &Body<'_>,
        payload: &mut Vec<u8>,
    ) {
        payload.clear();
        payload.extend(
            (id as u16)
                .to_le_bytes()
                .into_iter()
                .chain(line.common_bytes())
                .chain(line.tid.to_le_bytes()),
        );
        let mut at = payload.len();
        payload.resize(at + self.columns().map(|column| column.1.size()).sum::<usize>(), 0);
        for (key, kind) in self.columns() {
            match (find(body, key).copied().unwrap_or(Item::Text(body.text)), kind) {
                (Item::Int(value, _), Kind::Int) => {
                    payload[at..at + 8].copy_from_slice(&value.to_le_bytes())
                }
                (Item::Int(_, text) | Item::Text(text), _) => {
                    let text = &text[..text.len().min(MAX_PAYLOAD - payload.len())];
                    let location = (text.len() << 16 | payload.len()) as u32;
                    payload[at..at + 4].copy_from_slice(&location.to_le_bytes());
                    payload.extend_from_slice(text);
                }
                (Item::Arguments(values), _) => {
                    let places = payload[at..at + kind.size()].chunks_exact_mut(8);
                    places
                        .zip(values)
                        .for_each(|(place, value)| place.copy_from_slice(&value.to_le_bytes()));
                }
            }
            at += kind.size();
        }
    }
}

/// In the shape that kernels use, so that `flag_table` finds the letters and the preempt bit.
fn state_argument() -> String {
    let table: String = STATES
        .iter()
        .map(|&(letter, bit)| format!(", {{ {bit}, \"{}\" }}", char::from(letter)))
        .collect();
    let letters = format!("REC->prev_state & {}", PREEMPTED - 1);
    format!(
        "{letters} ? __print_flags({letters}, \"|\"{table}) : \"R\", REC->prev_state & {PREEMPTED} ? \"+\" : \"\""
    )
}
