//! From the id in a sample to the event that it belongs to.

use rustc_hash::FxHashMap;

use crate::Catalog;

/// The kernel numbers descriptors from one counter, so ids opened together are nearly consecutive.
#[derive(Clone, Debug)]
pub(super) struct IdTable {
    first: u64,
    near: Vec<u32>,
    far: FxHashMap<u64, u32>,
}

impl IdTable {
    const NONE: u32 = u32::MAX;

    pub(super) fn new(catalog: &Catalog) -> Self {
        let ids = || {
            let events = catalog.events.iter().zip(0u32..);
            events.flat_map(|(event, index)| event.ids.iter().map(move |&id| (id, index)))
        };
        let first = ids().map(|(id, _)| id).min().unwrap_or(0);
        let mut table = Self {
            first,
            near: vec![Self::NONE; 4 * ids().count() + 1024],
            far: FxHashMap::default(),
        };
        ids().for_each(|(id, index)| table.set(id, Some(index)));
        table
    }

    pub(super) fn set(&mut self, id: u64, index: Option<u32>) {
        let offset = usize::try_from(id.wrapping_sub(self.first)).ok();
        match (offset.and_then(|offset| self.near.get_mut(offset)), index) {
            (Some(entry), _) => *entry = index.unwrap_or(Self::NONE),
            (None, Some(index)) => drop(self.far.insert(id, index)),
            (None, None) => drop(self.far.remove(&id)),
        }
    }

    #[inline(always)]
    pub(super) fn index(&self, id: u64) -> Option<usize> {
        match usize::try_from(id.wrapping_sub(self.first))
            .ok()
            .and_then(|offset| self.near.get(offset))
        {
            Some(&Self::NONE) => None,
            Some(&index) => Some(index as usize),
            None => self.far_index(id),
        }
    }

    #[cold]
    fn far_index(&self, id: u64) -> Option<usize> {
        self.far.get(&id).map(|&index| index as usize)
    }
}
