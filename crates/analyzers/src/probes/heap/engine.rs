//! The choice between following a heap in the kernel and reading every call from rings.

#[cfg(feature = "bpf")]
use perfscope_core::bpf::HeapPrograms;
use perfscope_core::{
    Error, EventKind, EventRequest, LiveBuilder, LiveSource, Notice, Result, Unwind,
};

use super::{FREE, Layout, RETURN};
use crate::{Needs, Output, Run};

/// How a live run follows its heap, if it has one.
#[derive(Default)]
pub(crate) struct HeapEngine {
    #[cfg(feature = "bpf")]
    pub(super) programs: Option<HeapPrograms>,
    #[cfg(feature = "bpf")]
    pub(super) sample_bytes: Option<u32>,
}

impl HeapEngine {
    /// Chooses, and has the heap's `requests` ask for the places that suit the choice.
    pub(crate) fn choose(
        run: &Run,
        needs: &Needs,
        requests: &mut [EventRequest],
        output: &mut dyn Output,
    ) -> Result<Self> {
        let Some(wishes) = needs.heap else { return Ok(Self::default()) };
        let stack = |name| requests.iter().find(|it| it.label.as_deref() == Some(name))?.stack;
        let unwind = stack(RETURN).filter(|stack| stack.user).map(|stack| stack.unwind);
        let free_stacks = stack(FREE).is_some();
        let is_forced = wishes.in_kernel == Some(true);
        let obstacles = [
            (run.max_events.is_some(), "-N"),
            (run.verbosity > 1, "-vv"),
            (requests.iter().any(EventRequest::has_program), "--bpf-filter"),
            (!run.taps.is_empty() && wishes.sample_bytes.is_none() && !is_forced, "recording"),
        ];
        let engine = match obstacles.iter().find(|obstacle| obstacle.0) {
            _ if wishes.in_kernel == Some(false) => Err(Error::usage("that was asked for")),
            Some((_, what)) => Err(Error::usage(format!("{what} needs every event"))),
            // A recording can be read with other intervals, so no block may stay in the kernel.
            None => {
                let taught = unwind.filter(|_| run.taps.is_empty());
                Self::load(run, taught, wishes.sample_bytes, free_stacks)
            }
        };
        let (engine, why_not) = match engine {
            Ok(engine) => (engine, None),
            Err(cause) if is_forced => return Err(cause.about("--engine bpf")),
            Err(cause) => (Self::default(), Some(cause)),
        };
        if let (Some(cause), Some(_), None) = (&why_not, wishes.sample_bytes, wishes.in_kernel) {
            let text = format!(
                "blocks are sampled only once they are read, which spares the target nothing: {cause}"
            );
            output.notice(&Notice::new("sampled_late", text));
        } else if run.verbosity > 0 {
            let text = match &why_not {
                Some(cause) => format!("engine: ring, because {cause}"),
                None => "engine: bpf, because the kernel can follow the blocks".into(),
            };
            output.notice(&Notice::progress("engine", text));
        }
        let by_dwarf = matches!(unwind, Some(Unwind::Dwarf { .. }));
        let layout = Layout {
            in_kernel: why_not.is_none(),
            by_dwarf,
            // Only at a function's first instruction does the kernel look for a caller that made no frame.
            moves_frees: by_dwarf || !free_stacks,
        };
        for request in requests {
            if let EventKind::Probe(text) = &mut request.kind {
                layout.apply(text);
            }
        }
        Ok(engine)
    }

    /// Opens the source of the run's samples.
    pub(crate) fn open(
        &self,
        builder: LiveBuilder,
        requests: &[EventRequest],
    ) -> Result<LiveSource> {
        #[cfg(feature = "bpf")]
        if let Some(programs) = &self.programs {
            return programs.open_source(builder, requests);
        }
        builder.open(requests)
    }

    #[cfg(feature = "bpf")]
    fn load(
        run: &Run,
        unwind: Option<Unwind>,
        sample_bytes: Option<u32>,
        free_stacks: bool,
    ) -> Result<Self> {
        let programs = HeapPrograms::load(&run.target, unwind, sample_bytes, free_stacks)?;
        Ok(Self { programs: Some(programs), sample_bytes })
    }

    #[cfg(not(feature = "bpf"))]
    fn load(_: &Run, _: Option<Unwind>, _: Option<u32>, _: bool) -> Result<Self> {
        Err(Error::usage("this was built without the feature bpf"))
    }
}
