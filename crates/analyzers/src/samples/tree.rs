//! Call trees, grown one level at a time.

use rustc_hash::FxHashMap;

use super::{Entry, Ranking, Weight};
use crate::report::{Frame, FrameId};

/// Which way a call tree grows.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Direction {
    /// From each caller to what it calls.
    Callees,
    /// From each function to what called it.
    Callers,
}

/// A node of a call tree.
#[derive(Clone, Debug)]
pub struct Branch {
    frame: FrameId,
    weight: Weight,
    direction: Direction,
    /// The rows whose stacks pass through it, and at which depth from the leaf.
    cursors: Vec<(u32, u32)>,
}

impl Branch {
    /// The samples whose stacks pass through it.
    pub fn weight(&self) -> Weight {
        self.weight
    }
}

impl<'a> Ranking<'a> {
    /// The root of an entry's tree.
    ///
    /// With `own_only` it has just the samples taken in the entry. As that calls nothing in them,
    /// [`Direction::Callees`] then runs from the outermost caller down to the entry.
    pub fn tree(&self, entry: &Entry, direction: Direction, own_only: bool) -> Branch {
        let mut root = Branch {
            frame: entry.frame,
            weight: Weight::default(),
            direction,
            cursors: Vec::new(),
        };
        let is_entry = |frame: &FrameId| self.code_of[frame.index()] == entry.code;
        for (index, row) in self.samples.rows.iter().enumerate() {
            if self.context_of[index] != entry.context || row.weight.samples == 0 {
                continue;
            }
            let frames = self.samples.frames(row);
            let own = own_only.then(|| self.own_depth(row));
            let depth = match (own, direction) {
                (Some(own), _) if !is_entry(&frames[own]) => None,
                (Some(own), Direction::Callers) => Some(own),
                (Some(_), Direction::Callees) => Some(frames.len()),
                // Of a recursion, the end that leaves the whole of it in view.
                (None, Direction::Callers) => frames.iter().position(is_entry),
                (None, Direction::Callees) => frames.iter().rposition(is_entry),
            };
            if let Some(depth) = depth {
                root.cursors.push((index as u32, depth as u32));
                root.weight += row.weight;
            }
        }
        root
    }

    /// The next level, heaviest first.
    pub fn branches(&self, parent: &Branch) -> Vec<Branch> {
        let direction = parent.direction;
        let (mut branches, mut numbers) = (Vec::new(), FxHashMap::default());
        for &(index, depth) in &parent.cursors {
            let row = &self.samples.rows[index as usize];
            let depth =
                depth.wrapping_add_signed(if direction == Direction::Callers { 1 } else { -1 });
            let Some(&frame) = self.samples.frames(row).get(depth as usize) else { continue };
            let number = *numbers.entry(self.function_of[frame.index()]).or_insert_with(|| {
                let weight = Weight::default();
                branches.push(Branch { frame, weight, direction, cursors: Vec::new() });
                branches.len() - 1
            });
            branches[number].weight += row.weight;
            branches[number].cursors.push((index, depth));
        }
        branches.sort_by_key(|branch| {
            (std::cmp::Reverse(branch.weight.rank()), &self.frame(branch).name)
        });
        branches
    }

    /// A branch's function.
    pub fn frame(&self, branch: &Branch) -> &'a Frame {
        self.samples.names.resolve(branch.frame)
    }
}
