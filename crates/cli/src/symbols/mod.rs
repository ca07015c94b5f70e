//! The `symbolize` and `buildid` commands.

mod build_id;
mod pprof;
mod symbolize;

use std::borrow::Cow;
use std::io::{BufRead, Read};

use crate::failure::{Failure, Outcome};

const MAX_LINE_BYTES: usize = 1 << 20;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Turn addresses into functions and source lines, as addr2line does
    Symbolize(symbolize::Options),
    /// Show build ids, and keep binaries so that recordings outlive them
    #[command(subcommand)]
    Buildid(build_id::Command),
    /// Name the addresses on stdin, by pprof's --symbols protocol
    #[command(long_flag = "symbols")]
    Symbols(pprof::Options),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Symbolize(options) => symbolize::run(&options),
            Self::Buildid(command) => command.run(),
            Self::Symbols(options) => pprof::run(&options),
        }
    }
}

/// False at the end of the input.
fn read_line(input: &mut impl BufRead, line: &mut Vec<u8>) -> Result<bool, Failure> {
    line.clear();
    match input.take(MAX_LINE_BYTES as u64).read_until(b'\n', line)? {
        MAX_LINE_BYTES => Err(Failure::new(format!(
            "a line of input passes {MAX_LINE_BYTES} bytes; give one address a line"
        ))),
        size => Ok(size > 0),
    }
}

/// An address in hex, with or without `0x`.
fn parse_address(text: &str) -> Option<u64> {
    u64::from_str_radix(
        text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")).unwrap_or(text),
        16,
    )
    .ok()
}

/// A name from a binary must not add a line to our output, or steer the terminal.
fn printable(text: &str) -> Cow<'_, str> {
    let is_plain =
        text.bytes().fold(true, |is_plain, byte| is_plain & (b' '..=b'~').contains(&byte));
    if is_plain { text.into() } else { text.replace(char::is_control, "\u{fffd}").into() }
}
