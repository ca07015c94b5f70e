//! The step from one frame to the next, for a walker that has no copy of the stack.

use super::Symbolizer;
use super::guide::Modules;
use crate::Arch;
use crate::unwind::{FrameRule, Guidance, Guide, Rule};

impl Symbolizer {
    /// The step that [`unwind`](Self::unwind) takes from the frame at `address`, which is a return address if
    /// `is_caller`. `None` unless that is x86-64 code in a file, and the step is a plain one.
    pub fn frame_rule(&mut self, pid: u32, address: u64, is_caller: bool) -> Option<FrameRule> {
        let location = self.locate(pid, address.wrapping_sub(is_caller.into()));
        if self.arch != Arch::X86_64
            || location.is_unknown()
            || location.module.jit_index().is_some()
        {
            return None;
        }
        let mut modules = Modules {
            arch: self.arch,
            files: &mut self.files,
            jits: &self.jits,
            notices: &mut self.notices,
            early_dwarf_left: &mut self.early_dwarf_left,
        };
        let mut rule = Rule::default();
        match modules.rule(location, !is_caller, &mut rule) {
            Guidance::Rule(()) => FrameRule::of(&rule),
            Guidance::NoRule => Some(FrameRule::FRAME_RECORD),
            Guidance::NoFile => None,
        }
    }
}
