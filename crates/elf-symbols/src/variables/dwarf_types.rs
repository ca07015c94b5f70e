//! Types from DWARF.

use gimli::AttributeValue;

use super::entry::{Entry, Units};
use super::value::{MAX_TYPE_DEPTH, Member, Shape, TypeId, Types};

pub(super) struct DwarfTypes<'a> {
    pub(super) units: Units<'a>,
    pub(super) is_big_endian: bool,
}

impl DwarfTypes<'_> {
    fn spell(&self, id: Option<TypeId>, depth: usize) -> String {
        let Some(id) = id.filter(|_| depth < MAX_TYPE_DEPTH) else { return "void".into() };
        let Ok(entry) = self.units.entry(id.number) else { return "?".into() };
        let name = entry.name();
        let inner = || self.spell(entry.type_id().map(Into::into), depth + 1);
        match entry.tag() {
            gimli::DW_TAG_structure_type => format!("struct {name}"),
            gimli::DW_TAG_union_type => format!("union {name}"),
            gimli::DW_TAG_enumeration_type => format!("enum {name}"),
            _ if !name.is_empty() => name,
            gimli::DW_TAG_pointer_type => format!("{} *", inner()).replace("* *", "**"),
            gimli::DW_TAG_reference_type | gimli::DW_TAG_rvalue_reference_type => {
                format!("{} &", inner())
            }
            gimli::DW_TAG_subroutine_type => "(function)".into(),
            gimli::DW_TAG_array_type => {
                dimensions(&entry).iter().skip(id.dimension).fold(inner(), |text, count| {
                    format!("{text}[{}]", count.map(|count| count.to_string()).unwrap_or_default())
                })
            }
            _ => inner(),
        }
    }

    fn member(&self, entry: &Entry<'_, '_>) -> Option<Member> {
        let is_stored = matches!(entry.tag(), gimli::DW_TAG_member | gimli::DW_TAG_inheritance)
            && entry.own(gimli::DW_AT_declaration).is_none();
        let type_id = TypeId::from(entry.type_id().filter(|_| is_stored)?);
        let bits = entry.number(gimli::DW_AT_bit_size).unwrap_or(0);
        let byte_offset = match entry.own(gimli::DW_AT_data_member_location) {
            None => 0,
            // DWARF 2 has only expressions. A longer one finds a virtual base class at run time.
            Some(AttributeValue::Exprloc(code)) => {
                let mut operations = code.operations(entry.unit().encoding());
                match (operations.next().ok()??, operations.next().ok()?) {
                    (gimli::Operation::PlusConstant { value }, None) => value,
                    _ => return None,
                }
            }
            Some(value) => value.udata_value()?,
        };
        let inside = match entry.own(gimli::DW_AT_bit_offset) {
            None => entry.number(gimli::DW_AT_data_bit_offset).unwrap_or(0),
            // The older attribute counts from the highest bit of the containing word.
            Some(from_top) if self.is_big_endian => from_top.udata_value()?,
            Some(from_top) => {
                let bytes = entry.number(gimli::DW_AT_byte_size).or_else(|| self.size(type_id))?;
                bytes.checked_mul(8)?.checked_sub(from_top.udata_value()?)?.checked_sub(bits)?
            }
        };
        let bit_offset = byte_offset.checked_mul(8)?.checked_add(inside)?;
        Some(Member { name: entry.name(), type_id, bit_offset, bits })
    }
}

fn dimensions(array: &Entry<'_, '_>) -> Vec<Option<u64>> {
    let count = |range: &Entry<'_, '_>| {
        let from_bound = || range.number(gimli::DW_AT_upper_bound)?.checked_add(1);
        range.number(gimli::DW_AT_count).or_else(from_bound)
    };
    array.children().iter().filter(|e| e.tag() == gimli::DW_TAG_subrange_type).map(count).collect()
}

impl Types for DwarfTypes<'_> {
    fn shape(&self, mut id: TypeId) -> Shape {
        for _ in 0..MAX_TYPE_DEPTH {
            let Ok(entry) = self.units.entry(id.number) else { break };
            let (bytes, target) =
                (entry.number(gimli::DW_AT_byte_size), entry.type_id().map(TypeId::from));
            let encoding = match entry.own(gimli::DW_AT_encoding) {
                Some(AttributeValue::Encoding(encoding)) => encoding,
                _ => gimli::DW_ATE_signed,
            };
            return match (entry.tag(), bytes, target) {
                (
                    gimli::DW_TAG_typedef
                    | gimli::DW_TAG_const_type
                    | gimli::DW_TAG_volatile_type
                    | gimli::DW_TAG_restrict_type
                    | gimli::DW_TAG_atomic_type
                    | gimli::DW_TAG_enumeration_type,
                    _,
                    Some(target),
                ) => {
                    id = target;
                    continue;
                }
                (gimli::DW_TAG_base_type | gimli::DW_TAG_enumeration_type, Some(bytes), _) => {
                    match encoding {
                        gimli::DW_ATE_signed | gimli::DW_ATE_signed_char => {
                            Shape::Integer { bytes, signed: true }
                        }
                        gimli::DW_ATE_unsigned
                        | gimli::DW_ATE_unsigned_char
                        | gimli::DW_ATE_boolean
                        | gimli::DW_ATE_UTF => Shape::Integer { bytes, signed: false },
                        gimli::DW_ATE_float => Shape::Float { bytes },
                        _ => break,
                    }
                }
                (
                    gimli::DW_TAG_pointer_type
                    | gimli::DW_TAG_reference_type
                    | gimli::DW_TAG_rvalue_reference_type,
                    ..,
                ) => Shape::Pointer { bytes: entry.unit().address_size().into(), to: target },
                (gimli::DW_TAG_array_type, _, Some(target)) => {
                    let (counts, dimension) = (dimensions(&entry), id.dimension + 1);
                    let element =
                        if dimension < counts.len() { TypeId { dimension, ..id } } else { target };
                    Shape::Array { element, count: counts.get(id.dimension).copied().flatten() }
                }
                (
                    gimli::DW_TAG_structure_type
                    | gimli::DW_TAG_class_type
                    | gimli::DW_TAG_union_type,
                    ..,
                ) => Shape::Record { bytes, id },
                _ => break,
            };
        }
        Shape::Unknown
    }

    fn members(&self, record: TypeId) -> Vec<Member> {
        let children = self.units.entry(record.number).map(|entry| entry.children());
        children.unwrap_or_default().iter().filter_map(|entry| self.member(entry)).collect()
    }

    fn name(&self, id: TypeId) -> String {
        self.spell(Some(id), 0)
    }

    fn is_big_endian(&self) -> bool {
        self.is_big_endian
    }
}
