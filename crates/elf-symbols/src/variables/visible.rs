//! The variables of a site, from its function's DWARF entries.

use gimli::AttributeValue;

use super::Site;
use super::entry::Entry;
use super::location::Moment;
use super::scope::{Role, Variable};
use super::value::{Base, Part};

pub(super) const NOT_YET_STORED: &str = "is not in its place until the function's prologue has run";
const NOT_YET_SET: &str = "has no value yet; probe a line after its declaration";
const MAX_NESTED_BLOCKS: usize = 256;

pub(super) struct Reading<'r> {
    pub(super) site: &'r Site,
    pub(super) moment: Moment<'r>,
    /// Whether a register can hold an argument, by its DWARF number.
    pub(super) is_argument_register: &'r dyn Fn(u16) -> bool,
    /// Whether offsets count from the caller's stack pointer, which no prologue moves.
    pub(super) frame_base_is_fixed: bool,
    pub(super) has_prologue: &'r dyn Fn() -> bool,
}

impl Reading<'_> {
    /// The globals, the parameters, and the locals from the outermost block in.
    pub(super) fn variables(&self, function: &Entry<'_, '_>) -> Vec<Variable> {
        let globals = function.root().map(|root| root.children()).unwrap_or_default();
        let is_defined = |entry: &&Entry<'_, '_>| {
            entry.tag() == gimli::DW_TAG_variable && entry.own(gimli::DW_AT_location).is_some()
        };
        let mut variables: Vec<_> =
            globals.iter().filter(is_defined).map(|e| self.variable(e, Role::Global)).collect();
        let mut blocks = vec![function.clone()];
        for _ in 0..MAX_NESTED_BLOCKS {
            let Some(block) = blocks.pop() else { break };
            for entry in contents(&block) {
                let variable = match entry.tag() {
                    gimli::DW_TAG_formal_parameter => self.variable(&entry, Role::Parameter),
                    gimli::DW_TAG_variable => self.variable(&entry, Role::Local),
                    gimli::DW_TAG_lexical_block if self.is_inside(&entry) => {
                        blocks.push(entry);
                        continue;
                    }
                    _ => continue,
                };
                // Until it is declared, a name still means what it did outside.
                let is_early = variable.parts.as_ref().is_err_and(|why| *why == NOT_YET_SET);
                if !is_early || variables.iter().all(|outer| outer.name != variable.name) {
                    variables.push(variable);
                }
            }
        }
        variables
    }

    fn is_inside(&self, block: &Entry<'_, '_>) -> bool {
        let ranges = block.ranges().unwrap_or_default();
        let holds =
            |range: &gimli::Range| (range.begin..range.end).contains(&self.site.own_instruction);
        !self.site.is_entry && (ranges.is_empty() || ranges.iter().any(holds))
    }

    fn variable(&self, entry: &Entry<'_, '_>, role: Role) -> Variable {
        let mut parts = self.moment.locate(entry);
        let is_static = |parts: &[Part]| {
            parts.iter().all(|part| part.in_memory && matches!(part.storage.base, Base::Address(_)))
        };
        let has_one_place =
            matches!(entry.own(gimli::DW_AT_location), Some(AttributeValue::Exprloc(_)));
        if role == Role::Local
            && !parts.as_deref().is_ok_and(is_static)
            && (self.site.is_entry
                || self.site.line != 0 && entry.declared_line() >= self.site.line)
        {
            parts = Err(NOT_YET_SET);
        } else if self.moment.is_call
            && has_one_place
            && parts.as_ref().is_ok_and(|parts| !parts.iter().all(|part| self.is_callers(part)))
            && (self.has_prologue)()
        {
            parts = Err(NOT_YET_STORED);
        }
        let type_id = entry.type_id().map(Into::into);
        Variable { name: entry.name(), role, type_id, parts, argument: None }
    }

    /// Whether the caller filled this place. A place given for a whole function is otherwise right
    /// only after the prologue.
    fn is_callers(&self, part: &Part) -> bool {
        match part.storage.base {
            Base::Register(register)
                if !part.in_memory || (self.is_argument_register)(register) =>
            {
                (self.is_argument_register)(register) && part.storage.loads.is_empty()
            }
            Base::Register(_) if !self.frame_base_is_fixed => false,
            Base::Register(_) => (self.moment.frame_address)().is_some_and(|frame| {
                let Part { storage, .. } = part;
                frame.base == storage.base && storage.loads.is_empty() && storage.plus >= frame.plus
            }),
            _ => true,
        }
    }
}

/// The children of a block, in the order of the source. A copy may list its own in another order,
/// and leaves out those that it has nothing to say about.
fn contents<'u, 'a>(block: &Entry<'u, 'a>) -> Vec<Entry<'u, 'a>> {
    let mut own = block.children();
    let is_origin = |entry: &Entry<'_, '_>| entry.own(gimli::DW_AT_abstract_origin).is_none();
    let origin = block.origins().find(is_origin).filter(|origin| origin.id() != block.id());
    let mut contents = Vec::new();
    for original in origin.map(|origin| origin.children()).unwrap_or_default() {
        let is_copy = |entry: &Entry<'_, '_>| entry.origins().any(|e| e.id() == original.id());
        if original.tag() != gimli::DW_TAG_lexical_block {
            contents.push(own.iter().position(is_copy).map_or(original, |at| own.remove(at)));
        }
    }
    contents.extend(own);
    contents
}
