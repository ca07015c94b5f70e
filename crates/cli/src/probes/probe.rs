//! `perfscope probe`, with perf's options.

use std::path::PathBuf;

use clap::ArgGroup;
use perfscope_analyzers::probes::LastingProbes;
use perfscope_analyzers::probes::{Code, ProbeSpec, ResolvedProbe};
use perfscope_analyzers::row;
use perfscope_core::{ErrorKind, Notice};

use super::output::{OutputArgs, Results};
use super::{lasting, listing};
use crate::failure::{Failure, Outcome};
use crate::notices::tell;

const SYNTAX: &str = "\
A probe is [[GROUP:]EVENT=]PLACE [[NAME=]VALUE[:TYPE]]...
  PLACE  FUNC[@FILE][:LINE|+OFFSET|%return], FILE:LINE, 0xADDRESS or %PROVIDER:NAME
  VALUE  var, var->member, var[3], arg1, $retval, $params, $vars, %di, +8(%di) or @symbol
  TYPE   u8..u64, s8..s64, x8..x64, string, ustring, symbol, or an array such as u8[4]

  perfscope probe -x ./app -L parse
  perfscope probe -x ./app 'parse:4 len name:string'
  perfscope probe --del 'probe_app:*'";

#[derive(clap::Args)]
#[command(after_help = SYNTAX, arg_required_else_help = true)]
#[command(group = ArgGroup::new("code").args(["exec", "module", "vmlinux"]))]
#[command(group = ArgGroup::new("adding").multiple(true).args(["add", "words"]))]
#[command(group = ArgGroup::new("defining").multiple(true).args(["add", "words", "definition"]))]
#[command(group = ArgGroup::new("changing").multiple(true).args(["add", "words", "del"]))]
#[command(group = ArgGroup::new("showing").args(["list", "funcs", "vars", "line", "definition"]).conflicts_with("changing"))]
#[command(group = ArgGroup::new("named").args(["funcs", "vars"]))]
#[command(group = ArgGroup::new("action").required(true).multiple(true).args(["add", "words", "del", "list", "funcs", "vars", "line", "definition"]))]
pub(crate) struct Args {
    /// Add a probe
    #[arg(short, long, value_name = "PROBE")]
    add: Vec<String>,
    /// Delete the probes that match [GROUP:]EVENT, which may have globs
    #[arg(short, long, value_name = "EVENT")]
    del: Vec<String>,
    /// List the probes on this machine
    #[arg(short, long, value_name = "EVENT", num_args = 0..=1, default_missing_value = "*", conflicts_with = "code")]
    list: Option<String>,
    /// List the functions
    #[arg(short = 'F', long, value_name = "FILTER", num_args = 0..=1, default_missing_value = "*")]
    funcs: Option<String>,
    /// List the variables at a place
    #[arg(short = 'V', long, value_name = "PLACE")]
    vars: Option<String>,
    /// Show which lines can be probed: FUNC[:FIRST[-LAST|+COUNT]] or FILE:FIRST[-LAST|+COUNT]
    #[arg(short = 'L', long, value_name = "RANGE")]
    line: Option<String>,
    /// Show a probe in the kernel's words, without adding it
    #[arg(short = 'D', long, value_name = "PROBE")]
    definition: Vec<String>,

    /// The program or library to probe, and not the kernel
    #[arg(short = 'x', long, value_name = "PATH")]
    exec: Option<String>,
    /// The kernel module to probe, by name or by its .ko file
    #[arg(short, long, value_name = "MODULE")]
    module: Option<String>,
    /// The running kernel's file, with its DWARF
    #[arg(short = 'k', long, value_name = "PATH")]
    vmlinux: Option<String>,
    /// Where the sources are, for -L
    #[arg(short, long, value_name = "DIR", requires = "line")]
    source: Option<PathBuf>,
    /// With -V, also the globals of the source file
    #[arg(long, requires = "vars")]
    externs: bool,
    /// With -F or -V, only these names: globs joined by & and |, each perhaps after a !
    #[arg(long, value_name = "FILTER", requires = "named")]
    filter: Option<String>,
    /// Leave inlined copies out
    #[arg(long, requires = "defining")]
    no_inlines: bool,
    /// If an event's name is taken, add a number to it
    #[arg(short, long, requires = "adding")]
    force: bool,
    /// Say what would be added or deleted, and change nothing
    #[arg(short = 'n', long, requires = "changing")]
    dry_run: bool,
    /// Print nothing but errors
    #[arg(short, long, requires = "changing")]
    quiet: bool,
    #[command(flatten)]
    output: OutputArgs,

    /// A probe to add
    #[arg(value_name = "PROBE")]
    words: Vec<String>,
}

impl Args {
    pub(super) fn run(self) -> Outcome {
        self.output.print(|out| {
            let outcome = self.act(out);
            out.retain(|_| !self.quiet);
            outcome
        })
    }

    fn act(&self, out: &mut Vec<Results>) -> Result<(), Failure> {
        let code = match (&self.exec, &self.module, &self.vmlinux) {
            (Some(path), ..) => Code::User(path.clone()),
            (_, Some(module), _) => Code::Module(module.clone()),
            (.., Some(path)) => Code::Vmlinux(path.clone()),
            _ => Code::Kernel,
        };
        let is_shown =
            |name: &str| self.filter.iter().chain(&self.funcs).all(|f| listing::passes(f, name));
        if let Some(pattern) = &self.list {
            let mut probes = LastingProbes::open()?.places()?;
            probes.retain(|probe| LastingProbes::matches(pattern, probe));
            out.push(lasting::describe("probe", None, &probes));
        } else if self.funcs.is_some() {
            out.push(listing::functions(&code, is_shown)?);
        } else if let Some(place) = &self.vars {
            out.push(listing::variables(&code, place, self.externs, is_shown)?);
        } else if let Some(range) = &self.line {
            out.push(listing::lines(&code, range, self.source.as_deref())?);
        } else if !self.definition.is_empty() {
            let mut results = Results::new("definition", &["definition"]);
            for probe in self.resolve(&self.definition, &code)?.iter().flat_map(definitions) {
                results.line(probe.to_string());
                results.row(row![probe.to_string()]);
            }
            out.push(results);
        } else {
            self.change(&code, out)?;
        }
        Ok(())
    }

    /// New probes are looked up first, so that a mistake in one deletes nothing.
    fn change(&self, code: &Code, out: &mut Vec<Results>) -> Result<(), Failure> {
        let mut texts = self.add.clone();
        texts.extend((!self.words.is_empty()).then(|| self.words.join(" ")));
        let probes = self.resolve(&texts, code)?;
        for pattern in &self.del {
            lasting::delete(
                pattern,
                |probe| LastingProbes::matches(pattern, probe),
                self.dry_run,
                out,
            )?;
        }
        if self.dry_run && !probes.is_empty() {
            let places: Vec<_> = probes.iter().flat_map(definitions).collect();
            out.push(lasting::describe("added", Some("Would add:".into()), &places));
        } else if !probes.is_empty() {
            out.push(lasting::add(&probes, self.force)?);
        }
        Ok(())
    }

    fn resolve(&self, texts: &[String], code: &Code) -> Result<Vec<ResolvedProbe>, Failure> {
        let parse = |text: &String| ProbeSpec::parse_definition(text, code.clone());
        let (all, mut probes) =
            (texts.iter().map(parse).collect::<Result<Vec<_>, _>>()?, Vec::new());
        for (text, spec) in texts.iter().zip(&all) {
            let spec = spec.clone().with_inlined(!self.no_inlines).lasting().among(&all);
            let (specs, before) = (spec.for_each_function()?, probes.len());
            for (number, spec) in specs.iter().enumerate() {
                // A pattern fails only if none of its functions can be probed.
                let has_others = number + 1 < specs.len() || probes.len() > before;
                let probe = match ResolvedProbe::new(spec) {
                    Err(why) if why.kind() == ErrorKind::Unsupported && has_others => {
                        if !self.quiet {
                            let text = format!("{} is left out: {why}", spec.event_name());
                            tell(Notice::new("probe_functions_left_out", text));
                        }
                        continue;
                    }
                    other => other.map_err(|error| error.about(format!("'{text}'")))?,
                };
                for line in probe.notices().iter().filter(|_| !self.quiet) {
                    tell(line.about(probe.event().1));
                }
                probes.push(probe);
            }
        }
        Ok(probes)
    }
}

fn definitions(probe: &ResolvedProbe) -> Vec<perfscope_tracefs::Probe> {
    let (group, name) = probe.event();
    probe.definitions(group, name)
}
