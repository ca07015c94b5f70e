//! Where a live run gets single system calls from: eBPF, or else the rings.

use std::ops::Range;

use perfscope_core::attr::events::Software;
#[cfg(feature = "bpf")]
use perfscope_core::bpf::CallProbe;
use perfscope_core::system_calls::EVENT;
use perfscope_core::{Error, EventRequest, Notice, Result, StackRequest};

use crate::system_calls::UNDECODED;
use crate::{Needs, Output, Run};

#[derive(Default)]
pub(super) struct Calls {
    #[cfg(feature = "bpf")]
    pub(super) probe: Option<CallProbe>,
    /// The requests that are not to be opened.
    pub(super) spared: Range<usize>,
}

impl Calls {
    pub(super) fn choose(run: &Run, needs: &mut Needs, output: &mut dyn Output) -> Result<Self> {
        let Some((first, _capture)) = needs.calls.take() else { return Ok(Self::default()) };
        let [records, enter, exit, ..] = &mut needs.requests[first..] else {
            return Ok(Self::default());
        };
        #[cfg(not(feature = "bpf"))]
        let cause = Error::usage("it was built without the feature `bpf`");
        #[cfg(feature = "bpf")]
        let cause = match run.uses_ebpf {
            Some(false) => Error::usage("rings were asked for"),
            insists => match CallProbe::load(&_capture, &run.target, records, run.bpf_entries) {
                Ok(probe) => {
                    records.optional = false;
                    return Ok(Self { probe: Some(probe), spared: first + 1..first + 3 });
                }
                Err(cause) if insists.is_some() => return Err(cause),
                Err(cause) => cause,
            },
        };
        output.notice(&Notice::new("calls_undecoded", format!("{UNDECODED}: {cause}")));
        (enter.optional, exit.optional) = (false, false);
        // The rings would copy a stack for every call, picked or not, so that has to be asked for.
        if let (Some(stack), None) = (&mut enter.stack, run.stacks.unwind) {
            stack.unwind = StackRequest::default().unwind;
        }
        // It gives no samples, and tells whoever reads a recording that its events are to be shown as calls.
        *records = EventRequest::pmu(EVENT, Software::DUMMY.into()).without_addresses().optional();
        records.exclude.kernel = true;
        Ok(Self::default())
    }
}
