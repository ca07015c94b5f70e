//! `syscall()`: the name of a call's number, which depends on the program that made the call.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use perfscope_core::{Event, Slot};
use perfscope_tracefs::IntField;
use rustc_hash::FxHashMap;

use crate::Context;
use crate::engine::syscall_name;

/// Whether a number was used by the machine's own programs, and whether by 32-bit ones.
type Widths = [bool; 2];
/// By number and process, and by number alone.
type Used = FxHashMap<(i64, Option<u32>), Widths>;

/// A function is given values and not rows, so who used each number in this interval is kept beside them.
#[derive(Clone, Debug, Default)]
pub(super) struct CallNames {
    arch: String,
    /// The field `id` of each slot that is of `raw_syscalls`.
    numbers: Vec<Option<IntField>>,
    used: Arc<Mutex<Used>>,
}

impl CallNames {
    pub(super) fn new(slots: &[Slot], cx: &Context<'_>) -> Self {
        let number = |slot: &Slot| {
            slot.format.as_ref().filter(|it| it.system() == "raw_syscalls")?.int_field("id").ok()
        };
        let (arch, numbers) = (cx.origin().arch.clone(), slots.iter().map(number).collect());
        Self { arch, numbers, used: Arc::default() }
    }

    fn used(&self) -> MutexGuard<'_, Used> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(super) fn observe(&self, slot: &Slot, event: &Event<'_>, cx: &Context<'_>) {
        if let Some(field) = self.numbers[slot.number] {
            let (number, width) = (field.read(event.payload), usize::from(cx.is_32_bit(event.pid)));
            let mut used = self.used();
            if !std::mem::replace(
                &mut used.entry((number, Some(event.pid))).or_default()[width],
                true,
            ) {
                used.entry((number, None)).or_default()[width] = true;
            }
        }
    }

    pub(super) fn clear(&self) {
        self.used().clear();
    }

    /// Both names, if both kinds of program used the number.
    pub(super) fn name(&self, number: i64, pid: Option<u32>) -> String {
        let name = |is_32_bit| {
            syscall_name(&self.arch, is_32_bit, number).map_or(number.to_string(), Into::into)
        };
        match self.used().get(&(number, pid)).copied().unwrap_or_default() {
            [true, true] if name(false) != name(true) => {
                format!("{} or {}", name(false), name(true))
            }
            [_, is_32_bit] => name(is_32_bit),
        }
    }
}
