//! `perfscope --symbols`: the service that gperftools' heap checker calls through `PPROF_PATH`.
//!
//! It sends a copy of `/proc/PID/maps` and then addresses, one a line, and reads back a name for each.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use perfscope_symbols::{Binary, Mapping, Symbolizer};

use super::{parse_address, printable, read_line};
use crate::failure::{Outcome, notice};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The program. With no maps on stdin, the addresses are its own
    #[arg(value_name = "BINARY")]
    binary: PathBuf,
}

pub(super) fn run(options: &Options) -> Outcome {
    const PID: u32 = 0;
    let mut binary = Binary::open(&options.binary)?;
    let (mut symbolizer, mut addresses) = (Symbolizer::builder().build(), Vec::new());
    let (mut input, mut line) = (io::stdin().lock(), Vec::new());
    // The caller reads nothing until it has written everything, so answering early could block both.
    while read_line(&mut input, &mut line)? {
        if let Some(mapping) = Mapping::from_maps_line(line.trim_ascii()) {
            symbolizer.map(PID, &mapping);
        }
        addresses.extend(parse_address(String::from_utf8_lossy(&line).trim()));
    }
    let mut out = BufWriter::new(io::stdout().lock());
    for address in addresses {
        let frames = if symbolizer.knows_process(PID) {
            symbolizer.resolve(symbolizer.locate(PID, address))
        } else {
            binary.resolve(address)
        };
        writeln!(out, "{}", printable(frames.function().name().unwrap_or("??")))?;
    }
    out.flush()?;
    symbolizer.take_notices().into_iter().chain(binary.take_notices()).for_each(notice);
    Ok(ExitCode::SUCCESS)
}
