//! `perfscope usdt`, with perf-prof's words.

use std::path::Path;

use perfscope_analyzers::probes::{Code, ProbeSpec, ResolvedProbe};
use perfscope_analyzers::report::Cell;
use perfscope_analyzers::row;
use perfscope_symbols::SdtProbe;
use perfscope_tracefs::{Probe, ProbeKind, glob_match};

use super::lasting;
use super::output::{OutputArgs, Results};
use crate::failure::{Failure, Outcome};
use crate::notices::tell;

#[derive(Clone, Copy, Eq, PartialEq, clap::ValueEnum)]
enum Action {
    /// Show the static probes
    List,
    /// Make each the tracepoint PROVIDER:NAME
    Add,
    /// Remove those tracepoints
    Del,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    action: Action,
    /// Which probes, as [[PROVIDER:]NAME@]PATH[@ADDRESS]; the names may have globs
    #[arg(value_name = "PROBES")]
    subject: String,
    /// For add, the fields in place of arg1, arg2...: NAME=arg1:string, or NAME=+0(%s):string, where
    /// each %s is the next argument
    #[arg(value_name = "FIELD")]
    fields: Vec<String>,
    /// For list, show every site with its address and arguments
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    output: OutputArgs,
}

impl Args {
    pub(super) fn run(self) -> Outcome {
        let is_file =
            |text: &str| Path::new(text.split_once('@').map_or(text, |(_, path)| path)).is_file();
        let (subject, first_fields) = self
            .subject
            .split_once(' ')
            .filter(|_| !is_file(&self.subject))
            .unwrap_or((&self.subject, ""));
        let fields = format!("{first_fields} {}", self.fields.join(" "));
        if self.action == Action::List && !fields.trim().is_empty() {
            return Err(Failure::usage("list takes no fields"));
        }
        if self.action != Action::List && self.verbose {
            return Err(Failure::usage("--verbose goes with list"));
        }
        let chosen = Chosen::find(subject)?;
        self.output.print(|out| {
            match self.action {
                Action::List => out.push(chosen.list(self.verbose)),
                Action::Add => out.push(chosen.add(&fields)?),
                // The fields are passed over, so that the line that added a probe deletes it too.
                Action::Del => lasting::delete(subject, |probe| chosen.holds(probe), false, out)?,
            }
            Ok(())
        })
    }
}

struct Chosen<'a> {
    path: &'a str,
    address: Option<u64>,
    /// By provider and name.
    sites: Vec<SdtProbe>,
}

impl<'a> Chosen<'a> {
    fn find(subject: &'a str) -> Result<Self, Failure> {
        let with_address = subject
            .rsplit_once("@0x")
            .and_then(|(rest, hex)| Some((rest, Some(u64::from_str_radix(hex, 16).ok()?))));
        let (rest, address) = with_address.unwrap_or((subject, None));
        let (names, path) =
            rest.split_once('@').filter(|(names, _)| !names.contains('/')).unwrap_or(("*", rest));
        let (provider, name) = names.split_once(':').unwrap_or(("*", names));
        let mut sites = Code::User(path.into()).static_probes()?;
        if sites.is_empty() {
            return Err(Failure::new(format!(
                "{path} has no static probes; they are built in with <sys/sdt.h>, often by --with-dtrace"
            )));
        }
        sites.retain(|site| {
            glob_match(provider.as_bytes(), site.provider.as_bytes())
                && glob_match(name.as_bytes(), site.name.as_bytes())
                && address.is_none_or(|address| address == site.address)
        });
        if sites.is_empty() {
            return Err(Failure::usage(format!(
                "no static probe matches '{subject}'; `perfscope usdt list -v {path}` shows them"
            )));
        }
        sites.sort_by(|a, b| {
            (&a.provider, &a.name, a.address).cmp(&(&b.provider, &b.name, b.address))
        });
        Ok(Self { path, address, sites })
    }

    fn probes(&self) -> impl Iterator<Item = &[SdtProbe]> {
        self.sites.chunk_by(|a, b| (&a.provider, &a.name) == (&b.provider, &b.name))
    }

    fn list(&self, verbose: bool) -> Results {
        let columns = ["provider", "name", "path", "address", "arguments", "has_semaphore"];
        let (mut results, path) = (Results::new("usdt", &columns), self.path);
        for (index, site) in self.probes().flat_map(|sites| sites.iter().enumerate()) {
            let SdtProbe { provider, name, address, arguments, .. } = site;
            if verbose {
                results
                    .line(format!("{provider}:{name}@{path}@{address:#x} {arguments}").trim_end());
            } else if index == 0 {
                results.line(format!("{provider}:{name}@{path}"));
            }
            let has_semaphore = site.semaphore_offset.is_some();
            results.row(row![
                provider,
                name,
                path,
                Cell::Address(*address),
                arguments,
                has_semaphore
            ]);
        }
        results
    }

    fn add(&self, fields: &str) -> Result<Results, Failure> {
        let mut probes = Vec::new();
        for site in self.probes().filter_map(<[_]>::first) {
            let (event, SdtProbe { provider, name, .. }) = (event_of(site), site);
            let text = format!("{event}=%{provider}:{name} {fields}");
            let spec = ProbeSpec::parse_definition(&text, Code::User(self.path.into()))?;
            let probe = ResolvedProbe::new(&spec.only_site(self.address).lasting())
                .map_err(|e| e.about(&event))?;
            probe.notices().iter().for_each(|line| tell(line.about(&event)));
            probes.push(probe);
        }
        lasting::add(&probes, false)
    }

    /// An event of that name on another file is somebody else's.
    fn holds(&self, probe: &Probe) -> bool {
        let offset = probe
            .location
            .rsplit_once(":0x")
            .and_then(|(_, hex)| u64::from_str_radix(hex.split('(').next()?, 16).ok());
        let event = format!("{}:{}", probe.group, probe.name);
        probe.kind == ProbeKind::User
            && self
                .sites
                .iter()
                .any(|site| Some(site.file_offset) == offset && event_of(site) == event)
    }
}

fn event_of(site: &SdtProbe) -> String {
    let word = |text: &str| text.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    format!("{}:{}", word(&site.provider), word(&site.name))
}
