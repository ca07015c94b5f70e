//! `perfscope script`.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::ExitCode;

use perfscope_analyzers::record::{PerfScript, ScriptFields, ScriptFilter, ScriptRecords};
use perfscope_analyzers::render::{Format, printable};
use perfscope_analyzers::{Output, Run};
use perfscope_base::files::is_same;
use perfscope_core::attr::sample;
use perfscope_core::recording::{self, Recording};
use perfscope_core::{CpuSet, Source, Target};
use perfscope_symbols::{Symbolizer, SymbolizerBuilder};

use super::files;
use crate::analyze::OutputOptions;
use crate::failure::{Failure, Outcome};
use crate::values::time_range;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  perfscope script | stackcollapse-perf.pl
  perfscope script -i trace.dat --ns -F comm,pid,time,event,trace
  perfscope script --format json --comms nginx")]
pub(crate) struct ScriptArgs {
    /// A perf.data, trace.dat or ftrace text file, or - for standard input [default: a pipe on standard input, or perf.data]
    #[arg(short, long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// From comm, pid, tid, cpu, time, period, event, trace, addr, weight, ip, sym, symoff, dso and brstack;
    /// +FIELD and -FIELD change the usual ones, and hw:, sw: or trace: in front picks the events
    #[arg(short = 'F', long, value_name = "LIST", allow_hyphen_values = true)]
    fields: Vec<ScriptFields>,
    /// Print times to the nanosecond
    #[arg(long)]
    ns: bool,
    /// Count times from the first line, and those of --time from the first sample
    #[arg(long)]
    reltime: bool,
    /// First print what the recording says of its machine and run
    #[arg(long)]
    header: bool,
    /// Print only that
    #[arg(long)]
    header_only: bool,
    /// text, json or csv
    #[arg(long, default_value_t)]
    format: Format,
    /// Write to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Read a file of any owner (always done)
    #[arg(short = 'f', long = "force")]
    _force: bool,

    /// Only these processes
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Filters")]
    pid: Vec<u32>,
    /// Only these threads
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Filters")]
    tid: Vec<u32>,
    /// Only tasks of these names
    #[arg(short, long, value_name = "LIST", value_delimiter = ',', help_heading = "Filters")]
    comms: Vec<OsString>,
    /// Only these CPUs, as 0-3,7
    #[arg(short = 'C', long, value_name = "LIST", help_heading = "Filters")]
    cpu: Option<CpuSet>,
    /// Only this time, in the seconds that are printed; either end may be left out
    #[arg(long, value_name = "START,END", value_parser = time_range, help_heading = "Filters")]
    time: Option<RangeInclusive<u64>>,

    /// Leave stacks out
    #[arg(short = 'G', long, help_heading = "Stacks")]
    hide_call_graph: bool,
    /// Print at most this many addresses of a stack
    #[arg(long, value_name = "N", help_heading = "Stacks")]
    max_stack: Option<usize>,
    /// Show inlined functions [default: where stacks were recorded for DWARF]
    #[arg(long, overrides_with = "no_inline", help_heading = "Stacks")]
    inline: bool,
    /// Count inlined code with the function that holds it
    #[arg(long, help_heading = "Stacks")]
    no_inline: bool,
    /// Look for binaries and debug files under this folder
    #[arg(long, value_name = "DIR", value_parser = crate::analyze::StackArgs::folder, help_heading = "Stacks")]
    symfs: Option<PathBuf>,
    /// Take kernel names from this copy of /proc/kallsyms
    #[arg(long, value_name = "FILE", value_parser = crate::analyze::StackArgs::file, help_heading = "Stacks")]
    kallsyms: Option<PathBuf>,

    /// Show forks, new names and exits
    #[arg(long, help_heading = "Other records")]
    show_task_events: bool,
    /// Show mappings
    #[arg(long, help_heading = "Other records")]
    show_mmap_events: bool,
    /// Show context switches
    #[arg(long, help_heading = "Other records")]
    show_switch_events: bool,
    /// Show losses
    #[arg(long, help_heading = "Other records")]
    show_lost_events: bool,
    /// Show the ends of rounds, and leave all in the file's order
    #[arg(long, help_heading = "Other records")]
    show_round_events: bool,
    /// Show tasks' namespaces
    #[arg(long, help_heading = "Other records")]
    show_namespace_events: bool,
    /// Show new cgroups
    #[arg(long, help_heading = "Other records")]
    show_cgroup_events: bool,
    /// Show BPF programs that come and go
    #[arg(long, help_heading = "Other records")]
    show_bpf_events: bool,
    /// Show changes to the kernel's code
    #[arg(long, help_heading = "Other records")]
    show_text_poke_events: bool,
}

impl ScriptArgs {
    pub(crate) fn run(self) -> Outcome {
        let is_text = self.format == Format::Text;
        let shapes_text =
            self.header || self.header_only || self.max_stack.is_some() || self.reltime;
        let shows_records = !self.records().is_empty();
        if !is_text && (shapes_text || shows_records || !self.fields.is_empty()) {
            return Err(Failure::usage(
                "-F, --header, --reltime, --show-*-events and --max-stack shape the text; JSON and CSV have every column",
            ));
        }
        let input = self.input.clone().unwrap_or_else(files::usual_input);
        if self.output.as_ref().is_some_and(|output| is_same(output, &input)) {
            return Err(Failure::usage("-o would overwrite the recording"));
        }
        let mut recording = recording::open(input)?;
        if shows_records {
            recording = recording.with_records(self.show_round_events)?;
        }
        let options =
            OutputOptions { format: self.format, file: self.output.clone(), ..Default::default() };
        let mut outputs = options.open(false, false)?;
        if self.header || self.header_only {
            outputs.raw(header(&recording).as_bytes())?;
        }
        let mut outcome = Ok(());
        if !self.header_only {
            let mut script =
                self.script().rows(!is_text).printk_formats(recording.printk_formats());
            let run = Run::new(Target::machine()).symbols(self.symbols(&recording));
            outcome = run
                .source(&mut files::with_progress(recording), &mut script, &mut outputs)
                .map(drop);
        }
        let closed = outputs.close().map_err(Failure::from);
        outcome?;
        closed.map(|()| ExitCode::SUCCESS)
    }

    fn script(&self) -> PerfScript {
        let mut filter = ScriptFilter::default();
        (filter.pids, filter.tids) = (self.pid.clone(), self.tid.clone());
        (filter.cpus, filter.time_ns) = (self.cpu.clone(), self.time.clone());
        filter.comms = self.comms.iter().cloned().map(OsString::into_vec).collect();
        let max_stack = if self.hide_call_graph { Some(0) } else { self.max_stack };
        PerfScript::new()
            .fields(self.fields.clone())
            .filter(filter)
            .nanosecond_times(self.ns)
            .relative_times(self.reltime)
            .records(self.records())
            .max_depth(max_stack)
    }

    fn records(&self) -> Vec<ScriptRecords> {
        let all = [
            (self.show_task_events, ScriptRecords::Task),
            (self.show_mmap_events, ScriptRecords::Mmap),
            (self.show_switch_events, ScriptRecords::Switch),
            (self.show_lost_events, ScriptRecords::Lost),
            (self.show_round_events, ScriptRecords::Round),
            (self.show_namespace_events, ScriptRecords::Namespace),
            (self.show_cgroup_events, ScriptRecords::Cgroup),
            (self.show_bpf_events, ScriptRecords::Bpf),
            (self.show_text_poke_events, ScriptRecords::TextPoke),
        ];
        all.into_iter().filter_map(|(is_shown, records)| is_shown.then_some(records)).collect()
    }

    fn symbols(&self, recording: &Recording) -> SymbolizerBuilder {
        let has_dwarf =
            recording.catalog().events.iter().any(|event| event.attr.samples(sample::STACK_USER));
        let symbols = Symbolizer::builder().inlines(self.inline || has_dwarf && !self.no_inline);
        let symbols = self.symfs.iter().fold(symbols, SymbolizerBuilder::symfs);
        self.kallsyms.iter().fold(symbols, SymbolizerBuilder::kallsyms)
    }
}

fn header(recording: &Recording) -> String {
    let facts = recording.header().map(|(name, value)| format!("{name} : {value}"));
    let events =
        recording.catalog().events.iter().map(|event| format!("event : name = {}", event.name));
    let lines: String =
        facts.chain(events).map(|line| format!("# {}\n", printable(line.as_bytes()))).collect();
    format!("# ========\n{lines}# ========\n#\n")
}
