//! A collector, an agent and a report, all in one process: the three parts of a fleet.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use perfscope_analyzers::Output;
use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::samples::{Filter, View};
use perfscope_core::{Rate, Result, Target};
use perfscope_remote::{Agent, Client, Collector, CollectorOptions, Query};

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let folder = std::env::temp_dir().join(format!("perfscope-example-{}", std::process::id()));
    let mut options = CollectorOptions::new(folder.join("store"));
    options.listen.set_port(0);
    let collector = Collector::bind(options)?;
    let (url, stop) = (collector.url(), AtomicBool::new(false));

    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| collector.serve(&stop, |_notice| {}));
        let outcome = profile_and_report(&url, &folder.join("spool"));
        stop.store(true, Ordering::Relaxed);
        outcome
    });
    std::fs::remove_dir_all(folder)?;
    Ok(outcome?)
}

fn profile_and_report(url: &str, spool: &std::path::Path) -> Result<()> {
    let mut output = Renderer::new(std::io::stdout(), Format::Text);

    // Only the first host has to send the shell and its libraries.
    for host in ["web-1", "web-2"] {
        let counting = "i=0; while [ $i -lt 100000 ]; do i=$((i + 1)); done";
        Agent::new(Client::builder(url).build()?)
            .host_name(host)
            .target(Target::command(["sh", "-c", counting]))
            .rate(Rate::Frequency(997))
            .spool(spool.to_owned())
            .once(true)
            .run(&mut output)?;
    }

    // The collector adds the hosts up, and names the addresses from the files that it was sent.
    let mut query = Query::last(Duration::from_secs(3600));
    query.hosts.push("web-*".into());
    let merged = Client::builder(url).build()?.merge(&query)?;
    let mut view = View::default();
    (view.children, view.top) = (false, Some(5));
    let mut report = view.report(&merged.samples(&Filter::default())?);
    report.note(merged.describe());
    merged.notices().iter().for_each(|notice| Output::notice(&mut output, notice));
    Output::report(&mut output, &report)?;
    Output::flush(&mut output)
}
