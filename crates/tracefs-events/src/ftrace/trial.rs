//! Finding out whether ftrace can hook a function, without disturbing anybody else who uses it.

use super::{Instance, refused};
use crate::control_file::Mode;
use crate::{Result, TraceFs, owner};

impl TraceFs {
    /// Hooks the kernel's `function` in a private instance while `call` runs, and says whether the hook fired.
    pub fn try_function_hook(&self, function: &str, call: impl FnOnce()) -> Result<bool> {
        // Hooks became an instance's own in the release that brought this option. Before, they act on the top level.
        if !self.top_instance().has("options/function-fork") {
            return Err(refused("before Linux 4.12 it cannot be tried without disturbing others"));
        }
        let instance = self.create_instance(&owner::temporary_name())?;
        let fired = instance.is_stopped_by(function, call);
        instance.remove().and(fired)
    }
}

impl Instance {
    /// It sets no tracer, since on older kernels that would leave the top-level buffer at its tiny boot size.
    fn is_stopped_by(&self, function: &str, call: impl FnOnce()) -> Result<bool> {
        self.set_tracing(true)?;
        self.write("set_ftrace_filter", &format!("{function}:traceoff\n"), Mode::Append)?;
        call();
        Ok(!self.is_tracing()?)
    }
}
