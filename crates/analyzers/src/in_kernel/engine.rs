//! The choice between summing in the kernel and reading rings.

use perfscope_core::bpf::{Filter, Pairs, Summary};
use perfscope_core::{Error, ErrorKind, Notice, Result, Unwind};
use perfscope_runtimes::Languages;

use self::sealed::{Plan, Sealed};
use crate::{Analyzer, Finished, Needs, Output, Run};

/// Where pairs of events are matched and summed.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum Engine {
    /// In the kernel if that gives the same answer and the kernel allows it, and otherwise from rings.
    #[default]
    Auto,
    /// In the kernel, or not at all.
    Bpf,
    /// From every event, read from rings.
    Ring,
}

/// An analyzer whose work the kernel can do.
pub trait Summable: Analyzer + Sealed {}

pub(super) mod sealed {
    #![allow(unreachable_pub, reason = "a public trait names these, and nobody else may")]

    use perfscope_core::bpf::Summary;

    pub trait Sealed {
        fn plan(&self) -> Plan;
    }

    /// How the kernel would do an analyzer's work.
    #[derive(Clone, Debug)]
    pub struct Plan {
        pub(crate) summary: Summary,
        /// What has been asked for that needs every event.
        pub(crate) obstacle: Option<&'static str>,
        /// What the answer would lack.
        pub(crate) shortcoming: Option<&'static str>,
    }
}

impl Plan {
    pub(crate) fn new(pairs: Pairs, than_ns: Option<u64>, by_thread: bool) -> Self {
        let mut summary = Summary::new(pairs);
        (summary.than_ns, summary.by_thread) = (than_ns, by_thread);
        Self { summary, obstacle: None, shortcoming: None }
    }

    /// Rules the kernel out if `is_asked`. `what` completes "... needs every event".
    pub(crate) fn unless(mut self, is_asked: bool, what: &'static str) -> Self {
        self.obstacle = self.obstacle.or(is_asked.then_some(what));
        self
    }
}

impl Run {
    /// Drops in the kernel the samples that fail `filter`, of each event that it suits. It needs a live run.
    pub fn bpf_filter(mut self, filter: Filter) -> Self {
        self.bpf_filter = Some(filter);
        self
    }

    /// How a live run takes single system calls, as for [`CallTrace`](crate::CallTrace), and eBPF's room for threads.
    pub fn call_engine(mut self, engine: Engine, entries: impl Into<Option<u32>>) -> Self {
        self.uses_ebpf = (engine != Engine::Auto).then_some(engine == Engine::Bpf);
        self.bpf_entries = entries.into();
        self
    }
}

/// A live run of a [`Summable`] analyzer.
#[derive(Clone, Debug)]
#[must_use]
pub struct InKernel {
    engine: Engine,
    plan: Plan,
}

impl InKernel {
    /// For this analyzer, as it is set up now, with [`Engine::Auto`].
    pub fn new(analyzer: &impl Summable) -> Self {
        Self { engine: Engine::Auto, plan: analyzer.plan() }
    }

    /// Chooses the engine.
    pub fn engine(self, engine: Engine) -> Self {
        Self { engine, ..self }
    }

    /// The room in the kernel for threads, and for sums. What does not fit is counted as lost.
    pub fn entries(mut self, entries: impl Into<Option<u32>>) -> Self {
        self.plan.summary.entries = entries.into();
        self
    }

    /// As [`Run::live`], with the analyzer that [`new`](Self::new) was given.
    pub fn live(
        self,
        run: Run,
        analyzer: &mut dyn Analyzer,
        output: &mut dyn Output,
    ) -> Result<Finished> {
        let (engine, needs) = (self.engine, run.needs(analyzer));
        let Plan { summary, obstacle, shortcoming } = self.fitted(&run, &needs, output);
        let opened = match (engine, obstacle, shortcoming) {
            (Engine::Ring, ..) => Err(Error::usage("that was asked for")),
            (_, Some(what), _) => Err(Error::usage(format!("{what} needs every event"))),
            (Engine::Auto, _, Some(lack)) => Err(Error::usage(format!("with eBPF, {lack}"))),
            _ => summary.open(run.target.clone()),
        };
        let mut tell = |text: &str| {
            (run.verbosity > 0).then(|| output.notice(&Notice::progress("engine", text)))
        };
        match opened {
            Ok(mut source) => {
                tell(match engine {
                    Engine::Auto => {
                        "engine: bpf, because the kernel can sum all that was asked for"
                    }
                    _ => "engine: bpf, because that was asked for",
                });
                shortcoming.iter().for_each(|lack| {
                    output.notice(&Notice::new("ebpf_answers_less", format!("with eBPF, {lack}")))
                });
                let Some(relay) = source.take_relay().filter(|_| !run.stacks.native_only) else {
                    return run.drive(&mut source, &needs, analyzer, output);
                };
                let languages =
                    Languages::of_sleeps(&run.target, relay).symbols(run.symbols.clone());
                run.drive(&mut languages.over(&mut source)?, &needs, analyzer, output)
            }
            Err(cause) if engine != Engine::Bpf => {
                tell(&format!("engine: ring, because {cause}"));
                run.live(analyzer, output)
            }
            Err(cause) if obstacle.is_some() => Err(Error::new(
                ErrorKind::Usage,
                format!(
                    "{cause}, and eBPF keeps them in the kernel; leave it out, or use --engine ring"
                ),
            )),
            Err(cause) => Err(cause),
        }
    }

    /// The plan, with what the run and its output add to it.
    fn fitted(self, run: &Run, needs: &Needs, output: &dyn Output) -> Plan {
        let (mut plan, wants) = (self.plan, output.wants());
        let Summary { pairs, interval_ns, duration_ns, .. } = &mut plan.summary;
        (*interval_ns, *duration_ns) = (run.interval_ns, run.duration_ns);
        let stack = needs.requests.iter().find_map(|request| request.stack);
        if let (Some(stack), Pairs::Sleeps { kernel_frames, user_frames, .. }) = (stack, pairs) {
            (*kernel_frames, *user_frames) = (stack.kernel, stack.user);
        }
        let is_unwound =
            stack.is_some_and(|stack| stack.user && stack.unwind != Unwind::FramePointers);
        if is_unwound {
            plan.shortcoming =
                Some("user stacks follow frame pointers, not DWARF (--call-graph fp)");
        }
        let sizes_rings = run.ring_pages.is_some() || run.wakeup_percent.is_some();
        plan.unless(is_unwound && run.stacks.unwind.is_some(), "a stack by DWARF or LBR")
            .unless(!run.taps.is_empty(), "recording, forwarding or limiting samples")
            .unless(wants.heat_points, "a heat map")
            .unless(wants.timeline || wants.sample_times, "an export with a timeline")
            .unless(run.max_events.is_some(), "-N")
            .unless(run.verbosity > 1, "-vv")
            .unless(sizes_rings, "a ring that -m or --watermark sets up")
            .unless(run.bpf_filter.is_some(), "--bpf-filter")
    }
}
