//! The rules of x86-64 that need no more than the stack and frame pointers.

use super::registers::Roles;
use super::rule::{FrameAddress, FrameKind, Rule, Saved};
use crate::Arch;

/// The way from one frame to its caller's.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FrameRule {
    /// It has no caller.
    Outermost,
    /// The caller's stack pointer is `offset` bytes above one of this frame's registers, with the return address
    /// just below it.
    Call {
        /// Whether that register is the frame pointer, and not the stack pointer.
        from_frame_pointer: bool,
        /// See above.
        offset: u32,
        /// How far below the caller's stack pointer its frame pointer is saved, or 0 if that is left alone.
        saved_frame_pointer: u32,
    },
}

impl FrameRule {
    /// What code without a table is taken to have.
    pub(crate) const FRAME_RECORD: Self =
        Self::Call { from_frame_pointer: true, offset: 16, saved_frame_pointer: 16 };

    pub(crate) fn of(rule: &Rule) -> Option<Self> {
        let roles = Roles::of(Arch::X86_64);
        let saved = |register: u8| rule.saved.iter().find(|it| it.0 == register).map(|it| &it.1);
        let (base, offset) = match (rule.kind, &rule.frame_address) {
            (FrameKind::Outermost, _) => return Some(Self::Outermost),
            (FrameKind::Call | FrameKind::Derived, &FrameAddress::Register(base, offset)) => {
                (base, offset)
            }
            _ => return None,
        };
        let saved_frame_pointer = match saved(roles.frame_pointer) {
            None => 0,
            Some(&Saved::AtOffset(offset @ ..0)) => offset.unsigned_abs().try_into().ok()?,
            Some(_) => return None,
        };
        let is_plain = [roles.frame_pointer, roles.stack_pointer].contains(&base)
            && saved(rule.return_address) == Some(&Saved::AtOffset(-8))
            && saved(roles.stack_pointer).is_none();
        let (from_frame_pointer, offset) = (base == roles.frame_pointer, offset.try_into().ok()?);
        is_plain.then_some(Self::Call { from_frame_pointer, offset, saved_frame_pointer })
    }
}
