//! Merges a profile's stacks into the boxes of a flame graph.

use std::collections::BTreeMap;

use crate::model::{FrameKind, Profile};

/// The narrowest boxes past this many are left out, which keeps a page quick to open.
const MAX_NODES: usize = 200_000;

#[derive(Clone, Copy, Debug)]
pub(super) struct Node {
    pub(super) depth: usize,
    /// The weight to its left.
    pub(super) start: u64,
    pub(super) weight: u64,
    pub(super) baseline: u64,
    /// Its place in [`FlameTree::names`].
    pub(super) name: usize,
}

pub(super) struct FlameTree<'a> {
    pub(super) names: Vec<(&'a [u8], FrameKind)>,
    /// Each parent comes before its children, and the root first.
    pub(super) nodes: Vec<Node>,
    /// Boxes of this weight or less were left out.
    pub(super) pruned_weight: u64,
    /// The baseline weight of call paths that have no weight now, and so no box.
    pub(super) vanished: u64,
}

impl<'a> FlameTree<'a> {
    pub(super) fn new(profile: &'a Profile) -> Self {
        let mut ranks: BTreeMap<_, u32> =
            profile.frames().map(|frame| ((&frame.name[..], frame.kind), 0)).collect();
        let mut names = vec![(&b"all"[..], FrameKind::Task)];
        for (&(name, kind), rank) in &mut ranks {
            *rank = names.len() as u32;
            names.push((if name.is_empty() { b"[unknown]" } else { name }, kind));
        }
        let ranks: Vec<_> = profile.frames().map(|f| ranks[&(&f.name[..], f.kind)]).collect();
        let mut paths: Vec<(Vec<u32>, u64, u64)> = Vec::with_capacity(profile.stacks().len());
        for stack in profile.stacks() {
            let path = stack.frames.iter().rev().map(|frame| ranks[frame.index()]);
            paths.push((std::iter::once(0).chain(path).collect(), stack.weight, stack.baseline));
        }
        paths.sort_unstable();

        // In sorted order a box is a run of neighbours, so no recursion is needed at any depth.
        let (mut nodes, mut open) = (Vec::<Node>::new(), Vec::<usize>::new());
        let mut start = 0u64;
        for (path, weight, baseline) in paths {
            let same = |&(&node, &name): &(&usize, &u32)| nodes[node].name == name as usize;
            let shared = open.iter().zip(&path).take_while(same).count();
            open.truncate(shared);
            for (depth, &name) in path.iter().enumerate().skip(shared) {
                open.push(nodes.len());
                nodes.push(Node { depth, start, weight: 0, baseline: 0, name: name as usize });
            }
            for &index in &open {
                let node = &mut nodes[index];
                node.weight = node.weight.saturating_add(weight);
                node.baseline = node.baseline.saturating_add(baseline);
            }
            start = start.saturating_add(weight);
        }
        let vanished = vanished(&nodes);
        let mut pruned_weight = 0;
        if nodes.len() > MAX_NODES {
            let mut weights: Vec<_> = nodes.iter().map(|node| node.weight).collect();
            pruned_weight = *weights.select_nth_unstable_by(MAX_NODES, |a, b| b.cmp(a)).1;
        }
        nodes.retain(|node| node.weight > pruned_weight || node.depth == 0);
        Self { names, nodes, pruned_weight, vanished }
    }
}

fn vanished(nodes: &[Node]) -> u64 {
    let (mut sum, mut within) = (0u64, usize::MAX);
    for node in nodes {
        if node.depth <= within {
            within = usize::MAX;
            if node.weight == 0 {
                (sum, within) = (sum.saturating_add(node.baseline), node.depth);
            }
        }
    }
    sum
}
