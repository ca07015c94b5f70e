//! What trace-cmd's state letters mean.
//!
//! Older versions of its scheduler plugin print the bits of `prev_state` as `SDTtZXxW`, whatever the kernel. Since Linux 4.14
//! they mean `SDTtXZPI`. The text names neither version, so the meaning is worked out from all of its lines.

use super::body::{Body, Item, state_bits};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Letters {
    /// Only the old table gives a lone `W`, and only on a new kernel.
    has_idle_as_w: bool,
    /// An old kernel's tasks end as `x`, never as `X` or `Z`, and its wakeups have the field `success`.
    is_of_new_kernel: bool,
}

impl Letters {
    pub(super) fn learn(&mut self, body: &Body<'_>) {
        if !body.is_plugins {
            return;
        }
        let field = |name: &[u8]| body.fields.iter().find(|field| field.0 == name);
        match field(b"prev_state") {
            Some((_, Item::Int(_, b"W"))) => {
                (self.has_idle_as_w, self.is_of_new_kernel) = (true, true)
            }
            Some((_, Item::Int(_, b"X" | b"Z"))) => self.is_of_new_kernel = true,
            Some(_) => {}
            None => self.is_of_new_kernel |= field(b"success").is_none(),
        }
    }

    /// Gives `prev_state` the letters that the kernel would have printed.
    pub(super) fn correct(self, body: &mut Body<'_>) {
        let state = body.fields.iter_mut().find(|field| field.0 == b"prev_state");
        let (true, Some((_, Item::Int(bits, letters)))) = (body.is_plugins, state) else { return };
        let bit = |letter: u8| state_bits(&[letter]).unwrap_or_default();
        *bits = match **letters {
            [b'W'] => bit(b'I'),
            [b'x'] if self.is_of_new_kernel => bit(b'P'),
            [b'X'] if self.has_idle_as_w => bit(b'Z'),
            [b'Z'] if self.has_idle_as_w => bit(b'X'),
            // Beside another letter it is an old kernel's bit for a sleep that a fatal signal ends.
            [.., b'|', b'W'] => *bits & !bit(b'W') | bit(b'K'),
            _ => *bits,
        };
    }
}
