//! `perfscope symbolize`: addr2line's options and output.

use std::io::{self, BufReader, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::report::{Column, Table};
use perfscope_analyzers::row;
use perfscope_base::files::is_same;
use perfscope_core::Notice;
use perfscope_symbols::{Binary, BuildId, DebugSearch, Frame};

use super::{parse_address, printable, read_line};
use crate::failure::{Failure, Outcome};
use crate::notices::{self, tell};
use crate::results::open_output;

/// The addresses that one read brings are looked up together.
const BATCH_BYTES: usize = 2 << 20;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Addresses in hex, or SYMBOL+OFFSET [default: read from stdin]
    #[arg(value_name = "ADDRESS")]
    wanted: Vec<String>,
    /// The ELF file
    #[arg(short, long, value_name = "FILE", default_value = "a.out")]
    exe: PathBuf,
    /// Find the file by its build id instead
    #[arg(long, value_name = "HEX", conflicts_with = "exe")]
    build_id: Option<BuildId>,
    /// Show function names
    #[arg(short, long)]
    functions: bool,
    /// Show the functions that an address was inlined into
    #[arg(short, long)]
    inlines: bool,
    /// Demangle C++ and Rust names
    #[arg(short = 'C', long)]
    demangle: bool,
    /// Show each address before its answer
    #[arg(short, long)]
    addresses: bool,
    /// Put each frame on one line
    #[arg(short, long)]
    pretty_print: bool,
    /// Leave out the folders of source files
    #[arg(short = 's', long)]
    basenames: bool,
    /// Look for debug files under this folder first
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,
    /// text, json or csv
    #[arg(long, default_value_t)]
    format: Format,
    /// Write to this file instead of stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

enum Output {
    Text(BufWriter<Box<dyn Write>>),
    Rows(Box<Renderer<Box<dyn Write>>>, Table),
}

pub(super) fn run(options: &Options) -> Outcome {
    let binary = options.open()?;
    if options.output.as_ref().is_some_and(|output| is_same(output, binary.path())) {
        return Err(Failure::usage(format!("-o would overwrite {}", binary.path().display())));
    }
    let writer = open_output(options.output.as_deref())?;
    let output = match options.format {
        Format::Text => Output::Text(BufWriter::with_capacity(64 << 10, writer)),
        format => {
            let columns = ["address", "function", "offset", "file", "line", "column", "inlined"]
                .map(Column::detail);
            Output::Rows(
                Box::new(Renderer::new(writer, format)),
                Table::new("frame").with_columns(columns),
            )
        }
    };
    let mut session =
        Session { options, binary, output, waiting: Vec::new(), status: ExitCode::SUCCESS };
    options.wanted.iter().for_each(|text| session.ask(text));
    let (mut input, mut line) =
        (BufReader::with_capacity(BATCH_BYTES, io::stdin().lock()), Vec::new());
    while options.wanted.is_empty() && read_line(&mut input, &mut line)? {
        session.ask(String::from_utf8_lossy(&line).trim_start_matches('\u{feff}').trim());
        // A program that drives us through pipes waits for each answer.
        if !input.buffer().contains(&b'\n') {
            session.answer()?;
        }
    }
    session.answer()?;
    // The process is ending, so freeing the tables is wasted time.
    std::mem::forget(session.binary);
    Ok(session.status)
}

struct Session<'a> {
    options: &'a Options,
    binary: Binary,
    output: Output,
    /// `None` for a line that was not understood.
    waiting: Vec<Option<u64>>,
    status: ExitCode,
}

impl Session<'_> {
    fn ask(&mut self, text: &str) {
        let address = parse_address(text).or_else(|| symbol_plus_offset(&mut self.binary, text));
        // A comma is how perf asks addr2line to mark the end of an answer.
        if address.is_none() && !text.is_empty() && text != "," {
            let path = self.binary.path().display();
            tell(Notice::new(
                "bad_address",
                format!("{text:?} is neither an address in hex nor a symbol of {path}"),
            ));
            self.status = ExitCode::FAILURE;
        }
        self.waiting.push(address);
    }

    fn answer(&mut self) -> io::Result<()> {
        let (options, digits) = (self.options, if self.binary.is_64_bit() { 16 } else { 8 });
        let addresses: Vec<u64> = self.waiting.iter().flatten().copied().collect();
        let (mut answers, unknown) =
            (self.binary.resolve_all(&addresses).into_iter(), [Frame::default()]);
        self.binary.take_notices().into_iter().for_each(tell);
        if let Output::Rows(renderer, _) = &mut self.output {
            notices::write(renderer)?;
        }
        for address in self.waiting.drain(..) {
            let frames = address.and_then(|_| answers.next());
            let frames = frames.as_deref().unwrap_or(&unknown);
            let shown = if options.inlines { frames } else { &frames[..1] };
            match &mut self.output {
                Output::Text(out) => {
                    options.write_text(out, address.unwrap_or(0), digits, shown)?
                }
                Output::Rows(renderer, table) => {
                    for frame in shown {
                        let (address, name) =
                            (address.map(|address| format!("{address:#x}")), options.name(frame));
                        let (line, column) =
                            (frame.line().map(u64::from), frame.column().map(u64::from));
                        let cells = row![
                            address.as_deref(),
                            name.as_deref(),
                            frame.offset(),
                            options.file(frame),
                            line,
                            column,
                            frame.is_inlined()
                        ];
                        renderer.row(table, &cells)?;
                    }
                }
            }
        }
        self.output.flush()
    }
}

fn symbol_plus_offset(binary: &mut Binary, text: &str) -> Option<u64> {
    let offset =
        |text: &str| if text.starts_with("0x") { parse_address(text) } else { text.parse().ok() };
    let split =
        text.rsplit_once('+').and_then(|(name, after)| Some((name.trim(), offset(after.trim())?)));
    let (name, offset) =
        Some(split.unwrap_or((text, 0))).filter(|(name, _)| !["", ","].contains(name))?;
    binary
        .symbol_address(name)
        .or_else(|| Some(binary.functions_named(name).first()?.address))?
        .checked_add(offset)
}

impl Output {
    fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::Text(out) => out.flush(),
            Self::Rows(renderer, _) => renderer.flush(),
        }
    }
}

impl Options {
    fn open(&self) -> Result<Binary, Failure> {
        if let Some(folder) = self.symfs.as_ref().filter(|folder| !folder.is_dir()) {
            return Err(Failure::new(format!("--symfs {} is not a folder", folder.display())));
        }
        let search =
            self.symfs.iter().fold(DebugSearch::default(), |search, folder| search.symfs(folder));
        match self.build_id {
            None => Ok(Binary::open_with(&self.exe, search)?),
            Some(id) => Binary::find(id, search).ok_or_else(|| {
                Failure::new(format!("no file with build id {id} was found; add it with `perfscope buildid add`, or set DEBUGINFOD_URLS"))
            }),
        }
    }

    fn name<'a>(&self, frame: &'a Frame) -> Option<std::borrow::Cow<'a, str>> {
        if self.demangle { frame.full_name() } else { frame.raw_name().map(Into::into) }
    }

    fn file<'a>(&self, frame: &'a Frame) -> Option<&'a str> {
        frame
            .file()
            .and_then(|path| if self.basenames { path.rsplit('/').next() } else { Some(path) })
    }

    fn write_text(
        &self,
        out: &mut impl Write,
        address: u64,
        digits: usize,
        frames: &[Frame],
    ) -> io::Result<()> {
        let separator = |pretty: &'static [u8]| if self.pretty_print { pretty } else { b"\n" };
        if self.addresses {
            write!(out, "0x{address:0digits$x}")?;
            out.write_all(separator(b": "))?;
        }
        for (depth, frame) in frames.iter().enumerate() {
            if self.pretty_print && depth > 0 {
                out.write_all(b" (inlined by) ")?;
            }
            if self.functions {
                out.write_all(printable(self.name(frame).as_deref().unwrap_or("??")).as_bytes())?;
                let is_unknown = frame.raw_name().is_none() && frame.file().is_none();
                out.write_all(separator(if is_unknown { b" " } else { b" at " }))?;
            }
            out.write_all(printable(self.file(frame).unwrap_or("??")).as_bytes())?;
            writeln!(out, ":{}", frame.line().unwrap_or(0))?;
        }
        Ok(())
    }
}
