//! Jumps to computed addresses: a switch stays in its function, and a tail call leaves it.

use rustc_hash::{FxHashMap, FxHashSet};

use super::body::Body;
use super::step::{Computed, Isa, Table};
use super::walk::Walk;
use super::{Jump, aarch64, x86};

/// More cases than a switch has.
const MAX_CASES: u64 = 1 << 16;

/// What has been worked out for one round of jumps.
#[derive(Default)]
struct Read {
    /// Where each part's instructions start, if it is all instructions.
    boundaries: FxHashMap<u64, FxHashSet<u64>>,
    /// Whether each table leads into the function.
    tables: FxHashMap<(u64, Option<u64>), bool>,
}

impl Walk<'_> {
    /// Follows the jumps in `indirect`, and gives those that stay inside by no table that could be found.
    pub(super) fn follow_tables(&mut self) -> Vec<u64> {
        let listing = self.listing();
        let (mut read, mut unexplained, mut by_any_table) = (Read::default(), Vec::new(), None);
        for address in std::mem::take(&mut self.indirect) {
            let computed = match &listing {
                Some(listing) => listing.computed(address),
                None => self
                    .part(address)
                    .map(|part| aarch64::computed(&part.code, (address - part.start) as usize)),
            };
            let Some(Computed { tables, slot, is_sum, follows_epilogue, to }) = computed else {
                unexplained.push(address);
                continue;
            };
            let (linkage, elf) = self.binary.linkage();
            let fixed = slot.and_then(|slot| linkage.through_slot(elf, slot));
            if fixed.is_none() && self.follow_all(address, tables, &mut read) {
                self.is_in_doubt = true;
            } else if fixed.is_some()
                || !is_sum && (follows_epilogue || !self.binary.has_frame_at(address))
            {
                self.exits.push(Jump { address, otherwise: None, to: fixed.unwrap_or(to) });
            } else if let Some(listing) = &listing {
                self.is_in_doubt = true;
                let follow = || self.follow_all(address, listing.possible_tables(), &mut read);
                unexplained.extend((!*by_any_table.get_or_insert_with(follow)).then_some(address));
            } else {
                self.reach_every_word();
            }
        }
        unexplained
    }

    fn listing(&self) -> Option<x86::Listing> {
        let Isa::X86(bits) = self.isa else { return None };
        let decode = |&address: &u64| {
            let part = self.part(address)?;
            x86::decode(bits, &part.code[(address - part.start) as usize..], address)
        };
        let table = [".got.plt", ".got"].iter().find_map(|name| self.binary.elf.section(name));
        Some(x86::Listing {
            bits,
            instructions: self.steps.keys().filter_map(decode).collect(),
            targets: self.targets.clone(),
            global_offset_table: table.map(|section| section.address),
        })
    }

    /// Instructions of one length need no table to be found, and code reads the data among them by address.
    fn reach_every_word(&mut self) {
        let steps: Vec<_> = self.parts.iter().flat_map(|p| p.sweep(self.isa, p.start)).collect();
        let literals = steps.iter().filter_map(|step| step.reference);
        let data: FxHashSet<_> =
            literals.flat_map(|at| [0, 4, 8, 12].map(|inside| at.wrapping_add(inside))).collect();
        for step in steps.iter().filter(|step| !data.contains(&step.address)) {
            if !self.steps.contains_key(&step.address) {
                self.reach(step.address);
            }
        }
    }

    /// Says whether any of `tables` leads into the function.
    fn follow_all(&mut self, from: u64, tables: Vec<Table>, read: &mut Read) -> bool {
        let mut is_switch = false;
        for table in tables {
            let key = (table.address, table.base);
            let leads_inside = match read.tables.get(&key) {
                Some(&known) => known,
                None => self.follow(from, table, read),
            };
            read.tables.insert(key, leads_inside);
            is_switch |= leads_inside;
        }
        is_switch
    }

    /// A table's length is a guess, so an entry is believed only if an instruction starts there when
    /// the function is read straight through.
    fn follow(&mut self, from: u64, table: Table, read: &mut Read) -> bool {
        let width = if table.base.is_some() { 4 } else { self.binary.elf.word_size() as u64 };
        let mut leads_inside = false;
        for index in 0..MAX_CASES {
            let place = table.address.wrapping_add(index * width);
            let is_counted = table.count.is_some_and(|count| index < count);
            let is_next_table = index > 0 && !is_counted && self.references.contains(&place);
            let Some(target) = self.case(place, table.base).filter(|_| !is_next_table) else {
                break;
            };
            if self.part(target).is_none()
                && let Some(body) = Body::at(self.binary, target)
                && (is_counted || body.name.is_some())
                && self.is_own_case(&body, from, target)
            {
                self.adopt(body);
            }
            // A table of functions may list this one too.
            let is_case =
                self.part(target).filter(|_| target != self.parts[0].start).is_some_and(|part| {
                    let boundaries = read.boundaries.entry(part.start);
                    boundaries.or_insert_with(|| part.boundaries(self.isa)).contains(&target)
                });
            if is_case {
                self.reach(target);
                leads_inside = true;
            } else if !is_counted && self.parts.iter().all(|part| part.end() != target) {
                break;
            }
        }
        leads_inside
    }

    fn case(&mut self, place: u64, base: Option<u64>) -> Option<u64> {
        let (linkage, elf) = self.binary.linkage();
        let Some(base) = base else { return linkage.pointer(elf, place) };
        let distance = i32::from_le_bytes(*elf.bytes_from(place)?.first_chunk()?);
        Some(base.wrapping_add_signed(distance.into()))
    }

    /// The label of a case that cannot happen may fall on another function's `.cold` part.
    fn is_own_case(&mut self, body: &Body, from: u64, target: u64) -> bool {
        match body.owner() {
            Some(owner) => {
                self.parts[0].name.as_deref() == Some(owner)
                    || self.binary.symbol_address(owner) == Some(self.parts[0].start)
            }
            None => self.is_own(body, from, target),
        }
    }
}
