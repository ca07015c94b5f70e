//! The starts that wait for their ends.

use std::ops::Range;

use perfscope_core::Loss;
use rustc_hash::FxHashMap;

use crate::report::Table;

/// Past this many, the older half is dropped.
const MAX_OPEN: usize = 1 << 20;
const FIRST_SWEEP: usize = 4096;

#[derive(Debug, Default)]
struct Entry<V> {
    key: u64,
    is_open: bool,
    start_ns: u64,
    value: V,
}

/// One open start for each key. Entries and their values are reused, so steady pairing allocates nothing.
///
/// No pair spans a gap: a loss voids what is open, and nothing opens until the gap is over.
#[derive(Debug, Default)]
pub(crate) struct OpenPairs<V> {
    entries: Vec<Entry<V>>,
    places: FxHashMap<u64, u32>,
    free: Vec<u32>,
    /// An end nearly always follows its start directly, which spares it the hash table.
    latest: Option<(u64, u32)>,
    sweep_at: usize,
    gap_end_ns: u64,
    gaps_ns: u64,
    voided: u64,
    evicted: u64,
}

impl<V: Default> OpenPairs<V> {
    #[inline]
    fn find(&mut self, key: u64) -> Option<usize> {
        if self.latest.is_none_or(|(latest, _)| latest != key) {
            self.latest = Some((key, *self.places.get(&key)?));
        }
        self.latest.map(|(_, place)| place as usize)
    }

    /// Opens a start in place of any other with its key, and gives its value, which is stale, to overwrite.
    /// Inside a gap it gives `None`.
    #[inline]
    pub(crate) fn open(&mut self, key: u64, start_ns: u64) -> Option<&mut V> {
        if start_ns < self.gap_end_ns {
            self.voided += 1;
            return None;
        }
        let place = self.find(key).unwrap_or_else(|| self.add(key));
        let entry = &mut self.entries[place];
        (entry.is_open, entry.start_ns) = (true, start_ns);
        Some(&mut entry.value)
    }

    /// The open start with this key: its time and its value.
    #[inline]
    pub(crate) fn get(&mut self, key: u64) -> Option<(u64, &mut V)> {
        let place = self.find(key)?;
        let entry = &mut self.entries[place];
        entry.is_open.then_some((entry.start_ns, &mut entry.value))
    }

    /// As `get`, and the start is open no longer.
    #[inline]
    pub(crate) fn close(&mut self, key: u64) -> Option<(u64, &mut V)> {
        let place = self.find(key)?;
        let entry = &mut self.entries[place];
        std::mem::take(&mut entry.is_open).then_some((entry.start_ns, &mut entry.value))
    }

    #[cold]
    fn add(&mut self, key: u64) -> usize {
        if self.places.len() >= self.sweep_at.max(FIRST_SWEEP) {
            self.sweep();
        }
        let place = self.free.pop().unwrap_or_else(|| {
            self.entries.push(Entry::default());
            self.entries.len() as u32 - 1
        });
        self.entries[place as usize].key = key;
        self.places.insert(key, place);
        self.latest = Some((key, place));
        place as usize
    }

    /// Frees the entries of keys that have nothing open, as addresses come and go.
    fn sweep(&mut self) {
        if self.iter().count() >= MAX_OPEN {
            let mut ages: Vec<_> = self.entries.iter_mut().filter(|entry| entry.is_open).collect();
            let half = ages.len() / 2;
            ages.select_nth_unstable_by_key(half, |entry| entry.start_ns)
                .0
                .iter_mut()
                .for_each(|entry| entry.is_open = false);
            self.evicted += half as u64;
        }
        self.places.retain(|_, &mut place| {
            let is_open = self.entries[place as usize].is_open;
            self.free.extend((!is_open).then_some(place));
            is_open
        });
        self.latest = None;
        self.sweep_at = (2 * self.places.len()).min(MAX_OPEN + MAX_OPEN / 4);
    }

    /// The open starts, in no order: key, time and value.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u64, u64, &V)> {
        self.entries
            .iter()
            .filter(|entry| entry.is_open)
            .map(|entry| (entry.key, entry.start_ns, &entry.value))
    }

    /// Voids every open start.
    pub(crate) fn lost(&mut self, loss: &Loss) {
        for entry in &mut self.entries {
            self.voided += u64::from(std::mem::take(&mut entry.is_open));
        }
        self.gaps_ns += loss.end_ns.saturating_sub(loss.start_ns.max(self.gap_end_ns));
        self.gap_end_ns = self.gap_end_ns.max(loss.end_ns);
    }

    /// Voids one start, where the key is the CPU that lost events and no other can be affected.
    pub(crate) fn lost_on_key(&mut self, key: u64) {
        self.voided += u64::from(self.close(key).is_some());
    }

    /// Says under a table what was dropped since the last call, and how much of `span` the table covers.
    pub(crate) fn add_notes(&mut self, table: &mut Table, span: &Range<u64>) {
        let ahead_ns = self.gap_end_ns.saturating_sub(span.end).min(self.gaps_ns);
        let gaps_ns = std::mem::replace(&mut self.gaps_ns, ahead_ns) - ahead_ns;
        let voided = std::mem::take(&mut self.voided);
        if gaps_ns > 0 {
            let whole_ns = span.end.saturating_sub(span.start);
            let (covered, whole) =
                (whole_ns.saturating_sub(gaps_ns) as f64 / 1e6, whole_ns as f64 / 1e6);
            table.note(format!(
                "this table covers {covered:.3} ms of {whole:.3} ms; in the rest, events were lost"
            ));
        }
        if voided > 0 {
            table.note(format!(
                "{voided} pairs were dropped because events were lost while they were open"
            ));
        }
        if let evicted @ 1.. = std::mem::take(&mut self.evicted) {
            table.note(format!(
                "more than {MAX_OPEN} pairs were open at once; the oldest {evicted} were dropped"
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_come_and_go_reuse_their_entries() {
        let mut pairs = OpenPairs::<u64>::default();
        *pairs.open(u64::MAX, 1).unwrap() = 7;
        for key in 0..100_000 {
            *pairs.open(key, key).unwrap() = key;
            assert_eq!(pairs.close(key).map(|(start, value)| (start, *value)), Some((key, key)));
        }
        assert_eq!(pairs.entries.len(), FIRST_SWEEP);
        assert_eq!(pairs.iter().collect::<Vec<_>>(), [(u64::MAX, 1, &7)]);
    }

    #[test]
    fn past_the_cap_the_oldest_go_and_are_counted() {
        let mut pairs = OpenPairs::<()>::default();
        for key in 0..=MAX_OPEN as u64 {
            pairs.open(key, key);
        }
        assert!(pairs.get(0).is_none() && pairs.get(MAX_OPEN as u64 / 2).is_some());
        assert_eq!(pairs.evicted + pairs.iter().count() as u64, MAX_OPEN as u64 + 1);
    }
}
