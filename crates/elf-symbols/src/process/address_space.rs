//! Which module lies at which address.

use std::sync::Arc;

use crate::location::{Location, ModuleId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Region {
    pub(crate) start: u64,
    pub(crate) end: u64,
    /// The offset in the module of `start`.
    pub(crate) offset: u64,
    pub(crate) module: ModuleId,
}

/// Sorted regions that do not overlap. A child shares its parent's until either maps something.
#[derive(Clone, Default)]
pub(crate) struct AddressSpace(Arc<Vec<Region>>);

impl AddressSpace {
    /// Adds a region in place of whatever it overlaps.
    pub(crate) fn insert(&mut self, region: Region) {
        if region.start < region.end {
            let index = self.remove(region.start, region.end);
            Arc::make_mut(&mut self.0).insert(index, region);
        }
    }

    /// Clears a range, and returns the index of the region after it.
    pub(crate) fn remove(&mut self, start: u64, end: u64) -> usize {
        let first = self.0.partition_point(|old| old.end <= start);
        let last = self.0.partition_point(|old| old.start < end);
        if first >= last {
            return first;
        }
        let (low, high) = (self.0[first], self.0[last - 1]);
        let head = (low.start < start).then_some(Region { end: start, ..low });
        let tail = (high.end > end).then(|| Region {
            start: end,
            offset: high.offset.wrapping_add(end - high.start),
            ..high
        });
        Arc::make_mut(&mut self.0).splice(first..last, head.into_iter().chain(tail));
        first + usize::from(head.is_some())
    }

    #[inline]
    pub(crate) fn region(&self, address: u64) -> Option<&Region> {
        self.0
            .get(self.0.partition_point(|region| region.end <= address))
            .filter(|region| region.start <= address)
    }

    #[inline]
    pub(crate) fn locate(&self, address: u64) -> Option<Location> {
        self.region(address).map(|region| region.locate(address))
    }

    pub(crate) fn modules(&self) -> impl Iterator<Item = ModuleId> {
        self.0.iter().map(|region| region.module)
    }

    pub(crate) fn replace_module(&mut self, old: ModuleId, new: ModuleId) {
        Arc::make_mut(&mut self.0)
            .iter_mut()
            .filter(|region| region.module == old)
            .for_each(|region| region.module = new);
    }
}

impl Region {
    #[inline]
    pub(crate) fn locate(&self, address: u64) -> Location {
        Location {
            module: self.module,
            offset: self.offset.wrapping_add(address - self.start),
            version: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_mapping_cuts_a_hole_and_offsets_stay_right() {
        let mut space = AddressSpace::default();
        space.insert(Region { start: 100, end: 200, offset: 1000, module: ModuleId(0) });
        let parent = space.clone();
        space.insert(Region { start: 120, end: 150, offset: 0, module: ModuleId(1) });
        let at = |space: &AddressSpace, address| {
            space.locate(address).map(|found| (found.module.0, found.offset))
        };
        let found = [99, 119, 120, 149, 150, 200].map(|address| at(&space, address));
        assert_eq!(
            found,
            [None, Some((0, 1019)), Some((1, 0)), Some((1, 29)), Some((0, 1050)), None]
        );
        assert_eq!(at(&parent, 120), Some((0, 1020)));
        space.insert(Region { start: 0, end: 300, offset: 0, module: ModuleId(2) });
        assert_eq!(space.modules().collect::<Vec<_>>(), [ModuleId(2)]);
    }
}
