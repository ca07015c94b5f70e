//! The values that options of several commands take.

use std::ops::RangeInclusive;
use std::time::Duration;

use perfscope_analyzers::StackOptions;
use perfscope_core::{Error, Result, TimeUnit, Unwind, parse_duration_ns};

/// The kernel's limit: a record's size has 16 bits.
const MAX_STACK_COPY: u32 = 65_528;

/// A time whose bare number is nanoseconds, as `--than` takes it.
pub(crate) fn nanoseconds(text: &str) -> Result<u64> {
    parse_duration_ns(text, TimeUnit::Nanoseconds)
}

/// A length of time whose bare number is seconds.
pub(crate) fn seconds(text: &str) -> Result<u64> {
    parse_duration_ns(text, TimeUnit::Seconds).and_then(not_zero)
}

/// The same, as a `Duration`.
pub(crate) fn duration(text: &str) -> Result<Duration> {
    seconds(text).map(Duration::from_nanos)
}

/// A period whose bare number is milliseconds.
pub(crate) fn milliseconds(text: &str) -> Result<u64> {
    parse_duration_ns(text, TimeUnit::Milliseconds).and_then(not_zero)
}

/// A size of at least one byte.
pub(crate) fn size(text: &str) -> Result<u64> {
    perfscope_base::parse_size(text).map_err(Error::usage).and_then(not_zero)
}

fn not_zero(value: u64) -> Result<u64> {
    if value == 0 { Err(Error::usage("it must be above 0")) } else { Ok(value) }
}

/// `START,STOP` in seconds, of which either can be left out.
pub(crate) fn time_range(text: &str) -> Result<RangeInclusive<u64>> {
    let (start, stop) = text.split_once(',').unwrap_or((text, ""));
    let time = |text: &str, open: u64| match text {
        "" => Ok(open),
        _ => parse_duration_ns(text, TimeUnit::Seconds),
    };
    let range = time(start, 0)?..=time(stop, u64::MAX)?;
    if range.is_empty() { Err(Error::usage("it ends before it starts")) } else { Ok(range) }
}

/// What `--call-graph` says.
#[derive(Clone, Copy)]
pub(crate) struct CallGraph {
    pub(crate) unwind: Unwind,
    pub(crate) max_depth: Option<u16>,
}

/// Reads a method. A bare `dwarf` copies `usual_copy` bytes of the stack, or else what the analyzers do.
pub(crate) fn call_graph(text: &str, usual_copy: Option<u32>) -> Result<CallGraph> {
    let (method, number) =
        text.split_once(',').map_or((text, None), |(method, n)| (method, Some(n)));
    let (unwind, max_depth) = match (method, number.map(str::parse::<u32>)) {
        ("fp", None) => (Unwind::FramePointers, None),
        ("fp", Some(Ok(depth @ 1..=0xffff))) => (Unwind::FramePointers, Some(depth as u16)),
        ("lbr", None) => (Unwind::Lbr, None),
        ("dwarf", None) => (StackOptions::dwarf(usual_copy), None),
        ("dwarf", Some(Ok(size @ 1..=MAX_STACK_COPY))) => {
            (StackOptions::dwarf(Some(size.next_multiple_of(8))), None)
        }
        _ => {
            let methods = "the methods are fp, fp,DEPTH, lbr, dwarf and dwarf,BYTES";
            return Err(Error::usage(format!("{methods} with at most {MAX_STACK_COPY} bytes")));
        }
    };
    Ok(CallGraph { unwind, max_depth })
}
