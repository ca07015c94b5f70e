//! `kcore`.

use std::path::PathBuf;
use std::process::ExitCode;

use perfscope_analyzers::render::Format;
use perfscope_analyzers::system::KernelMemory;
use perfscope_base::files::is_same;
use perfscope_base::{parse_number, split_offset};

use crate::analyze::OutputOptions;
use crate::failure::{Failure, Outcome};

#[derive(clap::Args)]
pub(crate) struct KcoreArgs {
    /// Read bytes
    #[arg(short = '1', group = "size")]
    one: bool,
    /// Read 2-byte items
    #[arg(short = '2', group = "size")]
    two: bool,
    /// Read 4-byte items
    #[arg(short = '4', group = "size")]
    four: bool,
    /// Read 8-byte items (the default)
    #[arg(short = '8', group = "size")]
    _eight: bool,
    /// Read text, up to its NUL or COUNT bytes
    #[arg(long, group = "size")]
    string: bool,
    /// A hexadecimal address, or SYMBOL[+OFFSET]
    #[arg(value_name = "ADDRESS")]
    place: String,
    /// How many items [default: 1]
    #[arg(value_parser = count)]
    count: Option<u64>,
    /// Read a crash dump in ELF form, by address, in place of /proc/kcore
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// text, json or csv
    #[arg(long, default_value_t)]
    format: Format,
    /// Write the results to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn count(text: &str) -> Result<u64, &'static str> {
    parse_number(text).filter(|&count| count > 0).ok_or("give a number above 0")
}

impl KcoreArgs {
    fn address(&self) -> Result<u64, Failure> {
        let (name, offset) = split_offset(&self.place);
        let literal = || u64::from_str_radix(name.strip_prefix("0x").unwrap_or(name), 16).ok();
        let is_symbol = self.input.is_none() && !name.starts_with("0x");
        let found = if is_symbol { KernelMemory::address_of(name)? } else { None }.or_else(literal);
        found.map(|address| address.wrapping_add(offset)).ok_or_else(|| {
            Failure::usage(match self.input {
                Some(_) => format!("'{name}' is not an address, and a dump has no symbols"),
                None => format!("'{name}' is not an address, and /proc/kallsyms gives none for it; variables need CONFIG_KALLSYMS_ALL"),
            })
        })
    }

    pub(super) fn run(self) -> Outcome {
        let mut memory = match &self.input {
            Some(path) => KernelMemory::open(path)?,
            None => KernelMemory::running()?,
        };
        let address = self.address()?;
        let output = self.output.as_deref().filter(|path| *path != "-");
        if self.input.as_deref().zip(output).is_some_and(|(input, path)| is_same(input, path)) {
            return Err(Failure::usage("--input and -o name the same file"));
        }
        let (format, file) = (self.format, self.output.clone());
        let mut outputs = OutputOptions { format, file, ..<_>::default() }.open(false, false)?;
        let sizes = [(self.one, 1), (self.two, 2), (self.four, 4)];
        let size = sizes.into_iter().find_map(|(asked, size)| asked.then_some(size)).unwrap_or(8);
        let outcome = match self.string {
            true => memory.print_string(address, self.count, &mut outputs),
            false => memory.print_items(address, size, self.count.unwrap_or(1), &mut outputs),
        };
        outcome.and(outputs.close())?;
        Ok(ExitCode::SUCCESS)
    }
}
