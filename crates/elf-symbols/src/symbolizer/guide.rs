//! What the unwinder asks of files and of generated code.

use super::files::Files;
use crate::jit::Jits;
use crate::notices::Notices;
use crate::unwind::{Call, Guidance, Guide, Rule};
use crate::{Arch, Location};

pub(super) struct Modules<'a> {
    pub(super) arch: Arch,
    pub(super) files: &'a mut Files,
    pub(super) jits: &'a Jits,
    pub(super) notices: &'a mut Notices,
    pub(super) early_dwarf_left: &'a mut u8,
}

impl Guide for Modules<'_> {
    fn rule(&mut self, location: Location, is_exact: bool, rule: &mut Rule) -> Guidance {
        if location.module.jit_index().is_some() {
            let found = self.jits.unwind_rule(location, self.arch, rule);
            return if found { Guidance::Rule(()) } else { Guidance::NoFile };
        }
        let binary = self.files.binary(location.module, self.notices);
        let Some(binary) = binary.filter(|binary| binary.elf.has_code()) else {
            return Guidance::NoFile;
        };
        if *self.early_dwarf_left > 0 && binary.expect_dwarf() {
            *self.early_dwarf_left -= 1;
        }
        let address = binary.address_of_offset(location.offset);
        let found = address.map_or(Guidance::NoRule, |at| binary.unwind_rule(at, is_exact, rule));
        self.files.account(location.module, self.notices);
        found
    }

    fn call_before(&mut self, location: Location) -> Option<Call> {
        Call::before(self.files.binary(location.module, self.notices)?, location)
    }
}
