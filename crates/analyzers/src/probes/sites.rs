//! The breakpoints of a probe on calls, and the fields by which [`perfscope_core::calls`] follows them.

use std::collections::BTreeMap;

use perfscope_core::calls::{field, step};
use perfscope_symbols::{Destination, Jump};

use super::machine::{Convention, Machine};

/// Where a goroutine's structure has the top of its stack.
const STACK_TOP: u8 = 8;

/// One breakpoint.
#[derive(Clone, Debug, Default)]
pub(super) struct Site {
    /// Its function's address.
    pub(super) function: u64,
    /// The number of the function that was asked for and that it serves, whose values it fetches.
    pub(super) root: usize,
    pub(super) step: u16,
    pub(super) convention: Convention,
    /// Past the prologue, the register and offset that give the stack pointer before the call.
    pub(super) frame_address: Option<(u16, i64)>,
    pub(super) to: Option<Destination>,
}

/// The breakpoints of one event, by the number of their file and their address.
#[derive(Debug, Default)]
pub(super) struct Sites(pub(super) BTreeMap<(usize, u64), Site>);

impl Sites {
    /// One instruction has one breakpoint, whatever its roles, as the kernel keeps no order among several.
    pub(super) fn add(&mut self, file: usize, address: u64, like: &Site, step: u16) -> &mut Site {
        let site = self.0.entry((file, address)).or_insert_with(|| like.clone());
        if like.step & !site.step & step::OWN != 0 {
            (site.function, site.root) = (like.function, like.root);
        }
        site.step |= like.step | step;
        site
    }

    pub(super) fn add_jump(&mut self, file: usize, jump: &Jump, like: &Site, step: u16) {
        let condition = jump.otherwise.map_or(0, |_| step::CONDITIONAL);
        self.add(file, jump.address, like, step::JUMP | condition | step).to =
            Some(jump.to.clone());
        if let Some(otherwise) = jump.otherwise {
            self.add(file, otherwise, like, step::STAY);
        }
    }

    /// Whether some hit is no entry or return.
    pub(super) fn are_followed(&self) -> bool {
        let is_plain = |step| step & step::ENTER != 0 || step == step::OWN | step::RETURN;
        self.0.values().any(|site| site.step & step::JUMP != 0 || !is_plain(site.step))
    }

    /// The fields of each, in the kernel's words. `caller_field` tells a return from an entry.
    pub(super) fn arguments(
        &self,
        machine: Machine,
        caller_field: &str,
    ) -> impl Iterator<Item = Vec<String>> {
        let any = |test: &dyn Fn(&Site) -> bool| self.0.values().any(test);
        let is_followed = self.are_followed();
        let has_goroutines = any(&|site| machine.goroutine(site.convention).is_some());
        let has_origins = has_goroutines || any(&|site| site.frame_address.is_some());
        let has_destinations = any(&|site| destination(site, machine).is_some());
        let word = machine.word_bytes() * 8;
        self.0.values().map(move |site| {
            let pushed = machine.return_address_bytes();
            let (base, offset) = site
                .frame_address
                .and_then(|(base, offset)| Some((machine.register(base)?, offset - pushed)))
                .unwrap_or(("%sp".into(), 0));
            let caller = if pushed == 0 { "%x30".into() } else { format!("{offset:+}({base})") };
            let goroutine = machine.goroutine(site.convention);
            let origin = goroutine
                .as_ref()
                .map_or(format!("\\{}", -offset), |g| format!("+{STACK_TOP}({g})"));
            let or_zero = |fetch: Option<String>| fetch.unwrap_or("\\0".into());
            let fields = [
                (true, field::FUNCTION, format!("\\{:#x}:x64", site.function)),
                (true, field::STACK_POINTER, format!("{base}:x{word}")),
                (true, caller_field, format!("{caller}:x{word}")),
                (has_origins, field::ORIGIN, format!("{origin}:x64")),
                (has_goroutines, field::GOROUTINE, format!("{}:x64", or_zero(goroutine))),
                (is_followed, field::STEP, format!("\\{}:x16", site.step)),
                (
                    has_destinations,
                    field::DESTINATION,
                    format!("{}:x{word}", or_zero(destination(site, machine))),
                ),
            ];
            let needed = fields.into_iter().filter(|(is_needed, ..)| *is_needed);
            needed.map(|(_, name, fetch)| format!("{name}={fetch}")).collect()
        })
    }
}

fn destination(site: &Site, machine: Machine) -> Option<String> {
    match *site.to.as_ref()? {
        Destination::Register(number) => machine.register(number),
        Destination::Memory(number, offset) => {
            Some(format!("{offset:+}({})", machine.register(number)?))
        }
        _ => None,
    }
}
