//! Whole stacks for the context switches that were not unwound.
//!
//! Copying the stack at every switch would swamp a thread that switches often, so only some are copied.
//! The rest borrow the user frames last found at the same instruction and the same stack pointer.

use rustc_hash::FxHashMap;

use crate::{Context, StackEntry, StackId};

/// Each new process has other stack pointers, so only two generations of sites are kept. One ends at this size.
const MAX_GENERATION: usize = 1 << 16;
/// It also ends with a report, unless it is smaller than this.
const MIN_GENERATION: usize = 1 << 11;
/// The cache of joined stacks starts afresh at this size.
const MAX_JOINED: usize = 1 << 17;

/// The instruction that entered the kernel, and the stack pointer then.
pub(super) type Site = (StackEntry, u64);

/// How many of a stack's frames are the kernel's.
pub(super) fn kernel_depth(entries: &[StackEntry]) -> usize {
    entries.iter().take_while(|entry| entry.location.is_kernel()).count()
}

/// Whether two waits are in one call of the program. A borrowed stack has the kernel frames of another event than an
/// unwound one, so those cannot tell.
pub(super) fn is_same_call(one: StackId, other: StackId, cx: &Context<'_>) -> bool {
    let [own, others] = [one, other].map(|stack| cx.stack_entries(stack));
    let [own, others] = [&own, &others].map(|entries| &entries[kernel_depth(entries)..]);
    one == other || !own.is_empty() && own == others
}

#[derive(Debug, Default)]
pub(super) struct Twins {
    unwound: FxHashMap<Site, StackId>,
    /// The generation before.
    earlier: FxHashMap<Site, StackId>,
    joined: FxHashMap<(StackId, StackId), StackId>,
}

impl Twins {
    pub(super) fn learn(&mut self, site: Site, unwound: StackId) {
        self.age_at(MAX_GENERATION);
        self.unwound.insert(site, unwound);
    }

    pub(super) fn reported(&mut self) {
        self.age_at(MIN_GENERATION);
    }

    fn age_at(&mut self, sites: usize) {
        if self.unwound.len() >= sites {
            std::mem::swap(&mut self.unwound, &mut self.earlier);
            self.unwound.clear();
        }
    }

    pub(super) fn release_stacks(&mut self) -> impl Iterator<Item = StackId> {
        self.joined.clear();
        self.unwound.values().chain(self.earlier.values()).copied()
    }

    /// The kernel frames of `stack` on the user frames that are known for its site.
    pub(super) fn complete(
        &mut self,
        site: Site,
        stack: StackId,
        cx: &mut Context<'_>,
    ) -> Option<StackId> {
        let twin = *self.unwound.get(&site).or_else(|| self.earlier.get(&site))?;
        if self.joined.len() >= MAX_JOINED {
            self.joined.clear();
        }
        Some(*self.joined.entry((stack, twin)).or_insert_with(|| {
            let (own, twin) = (cx.stack_entries(stack), cx.stack_entries(twin));
            cx.store_stack(&[&own[..kernel_depth(&own)], &twin[kernel_depth(&twin)..]].concat())
        }))
    }
}
