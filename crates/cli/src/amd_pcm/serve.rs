//! The exporter: a source of samples, and /metrics.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use perfscope_amd_pcm::Latest;
use perfscope_amd_pcm::exporter::{Server, Supervisor, Tool};
use perfscope_amd_pcm::perf::{Group, Uncore};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::log::{Level, ToolLog};
use super::{Options, Source};
use crate::failure::{Failure, Outcome};

const PROGRAM: &str = "AMDuProfPcm";

enum Plan {
    Uprof(Tool),
    Perf(Uncore),
}

pub(super) fn run(options: &Options) -> Outcome {
    let plan = match options.source {
        Source::Uprof => Plan::Uprof(tool(options)?),
        Source::Perf => Plan::Perf(Uncore::open(group(options)?)?),
    };
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // A second signal does not wait for the tool to end.
        signal_hook::flag::register_conditional_shutdown(signal, 128 + signal, Arc::clone(&stop))?;
        signal_hook::flag::register(signal, Arc::clone(&stop))?;
    }
    let (host, port) = (options.addr.trim_matches(['[', ']']), options.port);
    let server = Server::bind((host, port)).map_err(|error| {
        Failure::new(format!(
            "cannot listen on {host} port {port}: {error}; choose another --addr or --port"
        ))
    })?;
    let latest = Latest::new(options.staleness).all_metrics(options.all_metrics);
    let _supervisor = match plan {
        Plan::Uprof(tool) => Some(supervise(tool, &latest, options)?),
        Plan::Perf(uncore) => {
            sample_in_background(uncore, latest.clone(), options);
            None
        }
    };
    options
        .log_level
        .log(Level::Info, format_args!("serving http://{}/metrics", server.address()?));
    server.serve(&latest, &stop)?;
    Ok(ExitCode::SUCCESS)
}

fn tool(options: &Options) -> Result<Tool, Failure> {
    let program = options.amduprof_bin.clone().or_else(installed_program).unwrap_or(PROGRAM.into());
    let tool = Tool::new(program).groups(&options.metric).interval_ms(options.interval);
    let tool = tool.msr(!options.no_msr).verbose(!options.no_verbose_tool);
    options
        .extra_args
        .iter()
        .try_fold(tool, |tool, line| tool.extra_args(line))
        .map_err(Failure::usage)
}

/// AMD's packages install into a folder with the version in its name, and leave `PATH` alone.
fn installed_program() -> Option<PathBuf> {
    let on_path =
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
    let folders = fs::read_dir("/opt").into_iter().flatten().flatten();
    let is_uprof =
        |folder: &fs::DirEntry| folder.file_name().to_string_lossy().starts_with("AMDuProf");
    let mut installed: Vec<_> =
        folders.filter(is_uprof).map(|folder| folder.path().join("bin")).collect();
    installed.sort_by(|a, b| b.cmp(a));
    on_path
        .into_iter()
        .chain(installed)
        .map(|folder| folder.join(PROGRAM))
        .find(|program| program.is_file())
}

fn supervise(tool: Tool, latest: &Latest, options: &Options) -> Result<Supervisor, Failure> {
    let mut log = ToolLog {
        threshold: options.log_level,
        command: format!("{} {}", tool.program().display(), tool.arguments().join(" ")),
        staleness: options.staleness,
        dump: options.dump_raw.as_deref().map(open_dump).transpose()?,
        bad_lines: 0,
    };
    Supervisor::start(tool, latest.clone(), move |notice| log.record(notice)).map_err(|error| {
        let remedy = "name AMD uProf's AMDuProfPcm with --amduprof-bin or AMDUPROF_BIN, or use --source perf";
        Failure::new(format!("{error}; {remedy}")).with_status(if error.is_not_found() { 127 } else { 1 })
    })
}

fn open_dump(path: &Path) -> Result<Box<dyn Write + Send>, Failure> {
    if path == "-" {
        return Ok(Box::new(io::stdout()));
    }
    match perfscope_base::files::append(path) {
        Ok(file) => Ok(Box::new(file)),
        Err(error) => Err(Failure::new(format!("cannot write {}: {error}", path.display()))),
    }
}

fn group(options: &Options) -> Result<Group, Failure> {
    let for_the_tool = [
        ("--extra-args", !options.extra_args.is_empty()),
        ("--dump-raw", options.dump_raw.is_some()),
        ("--no-msr", options.no_msr),
        ("--no-verbose-tool", options.no_verbose_tool),
    ];
    if let Some((flag, _)) = for_the_tool.iter().find(|(_, is_given)| *is_given) {
        return Err(Failure::usage(format!(
            "{flag} is about AMDuProfPcm, which --source perf does not run"
        )));
    }
    match &*options.metric {
        "memory" => Ok(Group::Memory),
        "umc" => Ok(Group::Umc),
        other => Err(Failure::usage(format!(
            "--source perf has the metric groups memory and umc, not {other}"
        ))),
    }
}

fn sample_in_background(mut uncore: Uncore, latest: Latest, options: &Options) {
    let (interval, threshold) = (Duration::from_millis(options.interval.into()), options.log_level);
    latest.set_running(true);
    std::thread::spawn(move || {
        let mut failures = 0;
        loop {
            std::thread::sleep(interval);
            let problem = match uncore.sample() {
                Ok(samples) => {
                    latest.update(&samples);
                    if samples.iter().all(|sample| sample.value.is_some()) {
                        continue;
                    }
                    "some counters never ran; raise --interval, or stop other users of the PMU"
                        .to_owned()
                }
                Err(error) => error.to_string(),
            };
            latest.count_parse_error();
            failures += 1;
            threshold.log(Level::of_bad_line(failures), problem);
        }
    });
}
