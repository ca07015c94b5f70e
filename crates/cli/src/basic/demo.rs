//! The `demo` command: perfscope on a workload of its own.

use std::ffi::OsString;
use std::hint::black_box;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use perfscope_analyzers::pairing::MultiTrace;
use perfscope_analyzers::{Analyzer, CpuProfile};
use perfscope_core::Notice;
use perfscope_core::recording::Recording;

use crate::analyze::Shared;
use crate::failure::Outcome;
use crate::notices::tell;

const FLAME_GRAPH: &str = "perfscope-demo";
const SLEEPS: [&str; 2] =
    ["syscalls:sys_enter_clock_nanosleep", "syscalls:sys_exit_clock_nanosleep"];

/// `tests/record/demo.rs` makes these.
const RECORDING: &[u8] = include_bytes!("../record/demo.data");
const RECORDED_NAMES: &str = include_str!("../record/demo.map");
const RECORDED_NAMES_PATH: &str = "tmp/perf-100.map";

#[derive(clap::Args)]
pub(crate) struct DemoArgs {
    /// Be the workload
    #[arg(long, hide = true)]
    workload: bool,
}

impl DemoArgs {
    pub(super) fn run(self) -> Outcome {
        if self.workload {
            serve_requests();
            return Ok(ExitCode::SUCCESS);
        }
        let words: Vec<OsString> =
            vec![std::env::current_exe()?.into(), "demo".into(), "--workload".into()];
        let mut out = std::io::stdout();
        writeln!(
            out,
            "The workload serves 50 requests. Each parses for 6 ms, renders for 2 ms and sleeps for 10 ms."
        )?;

        writeln!(
            out,
            "\nWhere does its CPU time go?\n$ perfscope profile -g --flame-graph {FLAME_GRAPH} -- WORKLOAD\n"
        )?;
        let profile = || Ok(CpuProfile::new(CpuProfile::DEFAULT_HZ).stacks(true));
        live_or_recorded("the profile", &words, Some(FLAME_GRAPH), profile)?;

        writeln!(
            out,
            "\nHow long does it sleep?\n$ perfscope multi-trace -e {} -e {} -- WORKLOAD\n",
            SLEEPS[0], SLEEPS[1]
        )?;
        live_or_recorded("the latency table", &words, None, || MultiTrace::parse(&SLEEPS, false))?;

        writeln!(
            out,
            "\nOpen {FLAME_GRAPH}.svg in a browser. `perfscope --help` lists the other commands."
        )?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Runs an analyzer on the workload or, if the kernel refuses, on a recording of it.
fn live_or_recorded<A: Analyzer>(
    what: &str,
    words: &[OsString],
    flame_graph: Option<&str>,
    analyzer: impl Fn() -> perfscope_core::Result<A>,
) -> Outcome {
    let drawing = |mut shared: Shared| {
        shared.output.flame_graph = flame_graph.map(Into::into);
        shared
    };
    let refusal = match drawing(Shared::launching(words.to_vec())).run(analyzer()?) {
        Err(failure) if failure.is_refusal() => failure,
        live => return live,
    };
    tell(Notice::new("demo_recorded", format!("{what} cannot be taken here: {refusal}")));
    tell(Notice::new(
        "demo_recorded",
        "what follows is from a recording of the same workload, made on another machine",
    ));

    // Its functions are named by a perf map, as the binary that was recorded is not this one.
    let root = tempfile::tempdir()?;
    std::fs::create_dir(root.path().join("tmp"))?;
    std::fs::write(root.path().join(RECORDED_NAMES_PATH), RECORDED_NAMES)?;
    let mut shared = drawing(Shared::default());
    shared.stacks.symfs = Some(root.path().into());
    let recording = Box::new(Recording::from_bytes(RECORDING, "the demo's recording")?);
    shared.run_with(&mut analyzer()?, Some(recording))
}

#[inline(never)]
fn serve_requests() {
    for _ in 0..50 {
        black_box(parse_request());
        black_box(render_reply());
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[inline(never)]
fn parse_request() -> u64 {
    compute_for(6_000_000)
}

#[inline(never)]
fn render_reply() -> u64 {
    compute_for(2_000_000)
}

/// Counts CPU time, so that the shares hold on a busy machine.
#[inline(always)]
fn compute_for(length_ns: i64) -> u64 {
    let used_ns = || {
        let used = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
        Duration::try_from(used).map_or(i64::MAX, |used| used.as_nanos() as i64)
    };
    let (start_ns, mut state) = (used_ns(), 1u64);
    while used_ns() - start_ns < length_ns {
        let mut round = 0;
        while round < 50_000 {
            state = (state ^ state >> 7 ^ state << 9) & 0xffff_ffff_ffff;
            round += 1;
        }
        black_box(state);
    }
    state
}
