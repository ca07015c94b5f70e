//! The stacks that the programs can tell without a sample. `programs/heap_stacks.h` has the same numbers.

use std::collections::BTreeSet;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::Unwind;
use crate::bpf::loader::Settings;
use crate::bpf::maps::RawMap;

const MAX_SITES: usize = 1 << 16;
const MAX_FRAMES: usize = 160;
const BUCKETS: u64 = 1 << 16;
const WAYS: usize = 8;
/// Code without frame pointers gives endless stray addresses.
const MAX_ADDRESSES: usize = 1 << 18;
const IS_SITE: u64 = 1 << 63;

/// The way from one frame of an x86-64 stack to its caller's.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FrameStep {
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

impl FrameStep {
    fn bits(self) -> Option<u64> {
        const IS_RULE: u64 = 1 << 31;
        let Self::Call { from_frame_pointer, offset, saved_frame_pointer } = self else {
            return Some(IS_RULE | 1 << 30);
        };
        let words = |bytes: u32, bits: u32| {
            (bytes.is_multiple_of(8) && bytes / 8 < 1 << bits).then_some(u64::from(bytes / 8))
        };
        let (frame, slot) = (words(offset, 18)?, words(saved_frame_pointer, 11)?);
        Some(IS_RULE | u64::from(from_frame_pointer) << 29 | slot << 18 | frame)
    }
}

pub(super) fn mix(hash: u64, word: u64) -> u64 {
    let hash = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    hash ^ hash >> 29
}

#[derive(Debug, Default)]
struct Space {
    sites: FxHashSet<u64>,
    addresses: BTreeSet<u64>,
}

#[derive(Debug)]
pub(super) struct Lessons {
    rules: RawMap,
    sites: RawMap,
    has_rules: bool,
    has_begun: bool,
    spaces: FxHashMap<u64, Space>,
    /// As the kernel has them.
    buckets: FxHashMap<u64, [u64; WAYS]>,
    site_count: usize,
    address_count: usize,
}

impl Lessons {
    /// Says whether stacks that are found in this way can be taught.
    pub(super) fn configure(settings: &mut Settings, unwind: Option<Unwind>) -> bool {
        match unwind {
            Some(Unwind::FramePointers) => settings.set("walk", 1u8),
            Some(Unwind::Dwarf { stack_size, .. }) => {
                settings.set("walk", 2u8);
                settings.set("stack_bytes", stack_size);
                settings.size("rules", BUCKETS as u32);
            }
            _ => return false,
        }
        settings.size("sites", MAX_SITES as u32);
        true
    }

    pub(super) fn new(rules: RawMap, sites: RawMap, unwind: Option<Unwind>) -> Self {
        Self {
            rules,
            sites,
            has_rules: matches!(unwind, Some(Unwind::Dwarf { .. })),
            has_begun: false,
            spaces: FxHashMap::default(),
            buckets: FxHashMap::default(),
            site_count: 0,
            address_count: 0,
        }
    }

    pub(super) fn has_begun(&self) -> bool {
        self.has_begun
    }

    /// `lesson` is the key itself, or for a walk by rules what the key begins with.
    pub(super) fn teach(
        &mut self,
        space: u64,
        lesson: u64,
        frames: &[(u64, FrameStep)],
    ) -> Option<u64> {
        let has_room = self.site_count < MAX_SITES && self.address_count < MAX_ADDRESSES;
        (lesson != 0 && has_room && (1..=MAX_FRAMES).contains(&frames.len())).then_some(())?;
        let key = match self.has_rules {
            true => frames.iter().fold(lesson, |key, frame| mix(key, frame.0)) | IS_SITE,
            false => lesson,
        };
        let taught = self.spaces.entry(space).or_default();
        (!taught.sites.contains(&key)).then_some(())?;
        for &(address, step) in frames {
            if taught.addresses.contains(&address) {
                continue;
            }
            if self.has_rules {
                let (hash, bits) = (mix(space, address), step.bits()?);
                let bucket = self.buckets.entry(hash % BUCKETS).or_default();
                *bucket.iter_mut().find(|rule| **rule == 0)? = hash >> 32 << 32 | bits;
                self.rules.put(hash % BUCKETS, &*bucket).ok()?;
            }
            taught.addresses.insert(address);
            self.address_count += 1;
        }
        self.sites.put(key, &[1]).ok()?;
        taught.sites.insert(key);
        (self.site_count, self.has_begun) = (self.site_count + 1, true);
        Some(key)
    }

    pub(super) fn has_addresses(&self, space: u64, addresses: Range<u64>) -> bool {
        let taught = self.spaces.get(&space).filter(|_| !addresses.is_empty());
        taught.is_some_and(|taught| taught.addresses.range(addresses).next().is_some())
    }

    /// A removal fails only for what is gone already.
    pub(super) fn withdraw(&mut self, space: u64) -> bool {
        let Some(Space { sites, addresses }) = self.spaces.remove(&space) else { return false };
        sites.iter().for_each(|&key| drop(self.sites.remove(key)));
        for hash in addresses.iter().map(|&address| mix(space, address)) {
            let Some(bucket) = self.buckets.get_mut(&(hash % BUCKETS)) else { continue };
            bucket.iter_mut().filter(|rule| **rule >> 32 == hash >> 32).for_each(|rule| *rule = 0);
            let _ = self.rules.put(hash % BUCKETS, &*bucket);
        }
        self.site_count -= sites.len();
        self.address_count -= addresses.len();
        !sites.is_empty()
    }
}
