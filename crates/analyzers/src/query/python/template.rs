//! A script to start from.

use std::fmt::Write;

use perfscope_tracefs::EventFormat;

use super::wire::{code, handler_name};
use crate::TypedEvent;

const HEAD: &str = r#"
Every function is optional. Besides its fields, each event has _pid, _tid, _time (ns), _cpu, _period,
_realtime and the common_ fields, and with -g a _callchain.
"""

from collections import Counter
from typing import Any

counts: "Counter[str]" = Counter()


def __init__() -> None:
    """Called before the first event."""
"#;

const TAIL: &str = r#"

def __sample__(event: Any) -> None:
    """Called for events that have no function of their own."""
    counts[event._event] += 1


def __lost__(start: int, end: int) -> None:
    """Called when events between these times were lost."""


def __interval__() -> None:
    """Called every -i."""
    for name, count in counts.most_common():
        print(f"{count:12} {name}")
    counts.clear()


def __print_stat__(indent: int) -> None:
    """Called on SIGUSR2."""
    print(" " * indent + f"{sum(counts.values())} events in this interval")


def __exit__() -> None:
    """Called at the end."""
    __interval__()
"#;

pub(super) fn write(events: &[TypedEvent], formats: &[Vec<EventFormat>]) -> String {
    let list = events.iter().map(|event| event.spec().to_string()).collect::<Vec<_>>().join(",");
    let list = if list.is_empty() { "LIST".into() } else { list };
    let list = list.replace('\'', r"'\''").replace('\n', " ");
    let mut script =
        format!("# perfscope python -e '{list}' SCRIPT.py\n\"\"\"Counts events.\n{HEAD}");
    let mut written = Vec::new();
    for (event, format) in
        events.iter().zip(formats).flat_map(|(e, all)| all.iter().map(move |f| (e, f)))
    {
        let handler = handler_name(&format.to_string(), event.spec().value("alias"));
        // Python's names cannot start with a digit, as the system `9p` does.
        if written.contains(&handler) || handler.starts_with(|c: char| c.is_ascii_digit()) {
            continue;
        }
        // Writing to a string cannot fail.
        let _ = writeln!(script, "\n\ndef {handler}(event: Any) -> None:");
        for field in format.fields() {
            let kind = match code(field) {
                b's' => "str",
                b'b' => "bytes",
                b'd' => "float",
                _ => "int",
            };
            let _ =
                writeln!(script, "    # event.{}: {kind} ({})", field.name(), field.type_name());
        }
        let _ = writeln!(script, "    counts[event._event] += 1");
        written.push(handler);
    }
    script + TAIL
}
