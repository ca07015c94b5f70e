//! The instructions that can be reached from a function's entry.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::body::Body;
use super::step::{Isa, Kind, Step, UNKNOWN};
use super::{Destination, Jump};
use crate::{Binary, Error};

/// More than a function has, even with a section for each of its blocks.
const MAX_PARTS: usize = 1024;
const LONGEST_INSTRUCTION: u64 = 15;
/// The most padding between two functions.
const LONGEST_PADDING: u64 = 64;

pub(super) struct Walk<'a> {
    pub(super) binary: &'a mut Binary,
    pub(super) isa: Isa,
    entry: u64,
    /// The function's first part, then those that were split from it.
    pub(super) parts: Vec<Body>,
    pub(super) steps: BTreeMap<u64, Step>,
    /// The instructions that are reached other than from the one before.
    pub(super) targets: FxHashSet<u64>,
    pending: Vec<u64>,
    /// What follows a call is taken last, when all the addresses of data are known.
    after_calls: Vec<u64>,
    pub(super) references: FxHashSet<u64>,
    /// The jumps to computed addresses that are yet to be understood.
    pub(super) indirect: Vec<u64>,
    /// Whether control may reach code that the walk did not.
    pub(super) is_in_doubt: bool,
    pub(super) exits: Vec<Jump>,
    pub(super) restarts: Vec<Jump>,
    /// Why the returns and exits that were found may not be all.
    pub(super) trouble: Option<String>,
}

impl<'a> Walk<'a> {
    pub(super) fn entered_at(binary: &'a mut Binary, address: u64) -> Result<Self, Error> {
        binary.isa()?;
        let body = Body::at(binary, address).ok_or_else(|| {
            Error::Unprobeable(format!(
                "no symbol or unwind table says where the code at {address:#x} ends"
            ))
        })?;
        Self::new(binary, body, address, Vec::new())
    }

    /// From where a proved jump leads, even if nothing else tells of that code.
    pub(super) fn jumped_to(binary: &'a mut Binary, address: u64) -> Result<Self, Error> {
        let (isa, is_known) = (binary.isa()?, Body::at(binary, address).is_some());
        match (!is_known).then(|| Body::before_next_symbol(binary, isa, address)).flatten() {
            Some(body) => Self::new(binary, body, address, Vec::new()),
            None => Self::entered_at(binary, address),
        }
    }

    /// All of `body`. A split part has many ways in, but only compilers make those, and put no data there.
    pub(super) fn whole(binary: &'a mut Binary, body: Body) -> Result<Self, Error> {
        let is_split = body.is_fragment() || body.name.is_none() && binary.has_frame_at(body.start);
        let (isa, start) = (binary.isa()?, body.start);
        let seeds = body.sweep(isa, start).take_while(|_| is_split).map(|step| step.address);
        let seeds = seeds.collect();
        Self::new(binary, body, start, seeds)
    }

    fn new(binary: &'a mut Binary, body: Body, entry: u64, seeds: Vec<u64>) -> Result<Self, Error> {
        let recovery = binary.go_table().and_then(|table| table.function_at(entry)?.recovery);
        let mut walk = Self {
            isa: binary.isa()?,
            binary,
            entry,
            parts: Vec::new(),
            steps: BTreeMap::new(),
            targets: FxHashSet::default(),
            pending: seeds,
            after_calls: Vec::new(),
            references: FxHashSet::default(),
            indirect: Vec::new(),
            is_in_doubt: false,
            exits: Vec::new(),
            restarts: Vec::new(),
            trouble: None,
        };
        walk.adopt(body);
        walk.pending.push(entry);
        recovery.into_iter().for_each(|address| walk.reach(address));
        walk.run();
        Ok(walk)
    }

    fn run(&mut self) {
        let mut unexplained = Vec::new();
        loop {
            if let Some(address) = self.pending.pop() {
                self.visit(address);
            } else if let Some(address) = self.after_calls.pop() {
                // After a call that never returns, assembly may keep its data.
                if self.references.contains(&address) {
                    self.is_in_doubt = true;
                } else {
                    self.visit(address);
                }
            } else if !self.indirect.is_empty() {
                unexplained.extend(self.follow_tables());
            } else {
                break;
            }
        }
        for address in unexplained {
            self.complain(address, "jumps to addresses that cannot be listed");
        }
        // A label whose address is taken while the frame stands is one that `__builtin_longjmp` comes to.
        let labels: Vec<_> =
            self.references.iter().copied().filter(|&at| self.part(at).is_some()).collect();
        self.is_in_doubt |= labels.into_iter().any(|label| self.binary.has_frame_at(label));
        if let Some(address) = self.is_in_doubt.then(|| self.unreached_ending()).flatten() {
            self.complain(address, "may be code that returns, or may be data");
        }
        self.exits.sort_by_key(|jump| jump.address);
    }

    pub(super) fn part(&self, address: u64) -> Option<&Body> {
        self.parts.iter().find(|part| part.holds(address))
    }

    pub(super) fn adopt(&mut self, body: Body) {
        if self.parts.len() == MAX_PARTS {
            return self.complain(self.entry, "has too many parts");
        }
        let pads = body.landing_pads(self.binary);
        self.is_in_doubt |= pads.is_none();
        let own: Vec<_> = pads.into_iter().flatten().filter(|&pad| body.holds(pad)).collect();
        self.parts.push(body);
        own.into_iter().for_each(|pad| self.reach(pad));
    }

    pub(super) fn reach(&mut self, address: u64) {
        if self.targets.insert(address) {
            self.pending.push(address);
        }
    }

    fn complain(&mut self, address: u64, what: &str) {
        if self.trouble.is_none() {
            self.trouble = Some(format!("{} {what}", self.binary.place(address)));
        }
    }

    fn visit(&mut self, address: u64) {
        let Some(part) = self.part(address).filter(|_| !self.steps.contains_key(&address)) else {
            return;
        };
        let (start, end) = (part.start, part.end());
        let Some(step) = part.step(self.isa, address) else {
            return self.complain(address, UNKNOWN);
        };
        self.steps.insert(address, step);
        self.references.extend(step.reference);
        match step.kind {
            Kind::Return | Kind::Stop => {}
            Kind::Indirect => self.indirect.push(address),
            Kind::Jump(target) => self.jump(step, target, None),
            Kind::Call(Some(target)) if (start + 1..end).contains(&target) => {
                self.complain(
                    address,
                    "calls into its own function, whose returns may go anywhere",
                );
                self.reach(target);
            }
            Kind::Call(_) => self.after_calls.extend(Some(step.end()).filter(|&next| next < end)),
            Kind::Next | Kind::Padding | Kind::Branch(_) => {
                let next = Some(step.end()).filter(|&next| next < end);
                if let Kind::Branch(target) = step.kind {
                    self.jump(step, target, next);
                }
                match next {
                    Some(next) => self.pending.push(next),
                    None => self.run_over(step),
                }
            }
        }
    }

    fn jump(&mut self, step: Step, target: u64, otherwise: Option<u64>) {
        let jump = |to| Jump { address: step.address, otherwise, to };
        if target == self.entry {
            return self.restarts.push(jump(Destination::Address(target)));
        }
        if self.part(target).is_some() {
            return self.reach(target);
        }
        let (linkage, elf) = self.binary.linkage();
        if let Some(to) = linkage.through_stub(elf, target) {
            return self.exits.push(jump(to));
        }
        let body = Body::at(self.binary, target);
        // A compiler puts the label of what cannot happen at the function's very end.
        if self.parts.iter().any(|part| part.end() == target && !part.is_unbounded)
            && (body.is_none() || otherwise.is_some() && self.binary.has_frame_at(step.address))
            && !body.as_ref().is_some_and(Body::is_fragment)
        {
            return;
        }
        match body {
            Some(body) if self.is_own(&body, step.address, target) => {
                self.adopt(body);
                self.reach(target);
            }
            _ if self.binary.has_frame_at(target) => {
                self.complain(step.address, "jumps into another function's frame");
            }
            _ => self.exits.push(jump(Destination::Address(target))),
        }
    }

    /// Whether `body`, which `from` jumps into at `target`, was split from this function.
    pub(super) fn is_own(&mut self, body: &Body, from: u64, target: u64) -> bool {
        let first = &self.parts[0];
        if body.name.is_some() || !first.holds(from) {
            return body.is_fragment();
        }
        let comes_back = |step: Step| matches!(step.kind, Kind::Jump(to) | Kind::Branch(to) if to != first.start && first.holds(to));
        body.sweep(self.isa, body.start).any(comes_back) || self.binary.has_frame_at(target)
    }

    /// Assembly can run on into the next function, which is a tail call without a jump.
    fn run_over(&mut self, last: Step) {
        // Back over the padding, to where a breakpoint can go.
        let (mut place, mut real) = (None, None);
        for (_, step) in self.steps.range(..=last.address).rev() {
            place = place.or(Some(step.address).filter(|_| step.hazard.is_none()));
            if step.kind != Kind::Padding || self.targets.contains(&step.address) {
                real = Some(step.kind);
                break;
            }
        }
        if matches!(real, Some(Kind::Call(_))) || self.binary.has_frame_at(last.address) {
            return;
        }
        let mut next = last.end();
        while next.wrapping_sub(last.end()) < LONGEST_PADDING
            && Body::at(self.binary, next).is_none()
        {
            let code = self.binary.elf.bytes_from(next).unwrap_or_default();
            match self.isa.decode(&code, 0, next) {
                Some(step) if step.kind == Kind::Padding => next = step.end(),
                Some(step) if step.kind == Kind::Stop => return,
                _ => break,
            }
        }
        let address = place.unwrap_or(last.address);
        self.exits.push(Jump { address, otherwise: None, to: Destination::Address(next) });
    }

    /// A place that was not reached, and that could end the function if it were.
    fn unreached_ending(&self) -> Option<u64> {
        self.parts.iter().find_map(|part| {
            let mut address = part.start;
            while address < part.end() {
                address = match (self.steps.get(&address), part.step(self.isa, address)) {
                    (Some(step), _) => step.end(),
                    (None, Some(step)) if !self.could_end(step) => step.end(),
                    _ => return Some(address),
                };
            }
            None
        })
    }

    fn could_end(&self, step: Step) -> bool {
        let is_out_of_step =
            self.steps.range(step.address..step.end().max(step.address)).count() > 0;
        match step.kind {
            Kind::Return | Kind::Indirect => true,
            Kind::Jump(target) | Kind::Branch(target) if self.part(target).is_none() => true,
            _ => is_out_of_step,
        }
    }

    /// The instruction that `address` is in the middle of.
    pub(super) fn holder(&self, address: u64) -> Option<u64> {
        let mut earlier = self.steps.range(address.saturating_sub(LONGEST_INSTRUCTION)..address);
        earlier.find(|(_, step)| step.end() > address).map(|(&start, _)| start)
    }

    /// Fails unless a breakpoint at `address` is safe.
    pub(super) fn check(&mut self, address: u64) -> Result<(), Error> {
        let hazard = match self.steps.get(&address).copied() {
            Some(step) => step.hazard.or(self.binary.patch_hazard(step)),
            None => Some(UNKNOWN),
        };
        match hazard.or(self.holder(address).map(|_| "is also the middle of another")) {
            Some(hazard) => Err(self.binary.unsteppable(address, hazard)),
            None => Ok(()),
        }
    }

    /// The first safe place from `address` on that runs as often, with the same registers.
    pub(super) fn slide(&mut self, address: u64) -> Result<u64, Error> {
        let mut place = address;
        while let Some(step) = self.steps.get(&place)
            && step.hazard.is_some()
            && step.keeps_registers
            && !self.targets.contains(&step.end())
        {
            place = step.end();
        }
        self.check(place).map(|()| place)
    }
}
