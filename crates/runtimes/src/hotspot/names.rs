//! The numbers of Java's frames, by the keys that the walker gives them.

use perfscope_core::Language;
use rustc_hash::FxHashMap;

use super::method::{Method, MethodLayout};
use crate::frames::{FrameNumber, MixedStack};
use crate::memory::Memory;
use crate::sample::Sample;

const MAX_CACHED: usize = 1 << 17;

/// What has no name is not kept, since a description that was lost is sent again.
#[derive(Default)]
pub(super) struct Names {
    /// By a method's key and a position in it.
    methods: FxHashMap<[u64; 2], FrameNumber>,
    sites: FxHashMap<u64, Box<[FrameNumber]>>,
}

impl Names {
    /// Writes a frame, and gives its number if it has a name.
    pub(super) fn method(
        &mut self,
        pair @ [key, position]: [u64; 2],
        layout: &MethodLayout,
        sample: &Sample<'_>,
        out: &mut MixedStack<'_>,
    ) -> Option<FrameNumber> {
        let number = self.methods.get(&pair).copied().or_else(|| {
            let method = Method::of(sample.descriptions.get(key)?, layout, sample.process.memory)?;
            let line = method.line(position as u32).unwrap_or(0);
            let number = out.number(Language::Java, &method.name(), &method.file(), line);
            if self.methods.len() >= MAX_CACHED {
                self.methods.clear();
            }
            self.methods.insert(pair, number);
            Some(number)
        });
        let shown = number.unwrap_or_else(|| out.unnamed(Language::Java));
        out.language(shown);
        number
    }

    /// Writes the methods that a compiled frame runs: those that were inlined, and then its own.
    pub(super) fn site(
        &mut self,
        key: u64,
        layout: &MethodLayout,
        sample: &Sample<'_>,
        out: &mut MixedStack<'_>,
    ) {
        if let Some(numbers) = self.sites.get(&key) {
            return numbers.iter().for_each(|&number| out.language(number));
        }
        let Some(description) = sample.descriptions.get(key) else {
            let unnamed = out.unnamed(Language::Java);
            return out.language(unnamed);
        };
        let pairs = description.chunks(16).filter_map(|pair| Some([pair.u64(0)?, pair.u64(8)?]));
        let numbers: Vec<_> = pairs.map(|pair| self.method(pair, layout, sample, out)).collect();
        if self.sites.len() >= MAX_CACHED {
            self.sites.clear();
        }
        if let Some(numbers) = numbers.into_iter().collect::<Option<Box<[_]>>>() {
            self.sites.insert(key, numbers);
        }
    }
}
