//! Where a value is and how to read it, in terms that fit DWARF and BTF alike.

/// What the way to a value starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Base {
    /// A register, by its DWARF number.
    Register(u16),
    /// A word of the integer arguments of the calling convention, counted from 0.
    Argument(usize),
    /// The register that a function returns its result in.
    Returned,
    /// A number that the compiler knew.
    Constant(i64),
    /// A virtual address of the file.
    Address(u64),
}

/// The way to a value: take `base`; for each of `loads`, add it and read memory there; add `plus`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Storage {
    /// Where to start.
    pub base: Base,
    /// The offset of each read.
    pub loads: Vec<i64>,
    /// What to add at the end.
    pub plus: i64,
}

impl Storage {
    pub(super) fn of(base: Base) -> Self {
        Self { base, loads: Vec::new(), plus: 0 }
    }

    pub(super) fn add(self, offset: i64) -> Self {
        Self { plus: self.plus.wrapping_add(offset), ..self }
    }

    /// What this value points at.
    #[must_use]
    pub fn load(mut self) -> Self {
        self.loads.push(std::mem::take(&mut self.plus));
        self
    }
}

/// How to read a value's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants name their fields")]
pub enum ValueKind {
    /// An integer, character, boolean or enumeration.
    Integer { bytes: u8, signed: bool },
    /// `width` bits, `shift` up from the lowest bit of a number of `bytes`.
    BitField { bytes: u8, shift: u8, width: u8, signed: bool },
    /// A pointer or reference.
    Pointer { bytes: u8 },
    /// A floating-point number.
    Float,
    /// An array.
    Array,
    /// A structure or union, or a type that is not understood.
    Other,
}

/// A value that can be read at some place.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Value {
    /// Where it is.
    pub storage: Storage,
    /// How to read it.
    pub kind: ValueKind,
    /// Its type as the source spells it.
    pub type_name: String,
}

/// A step from a value to a part of it. Pointers are followed as needed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// `.name` or `->name`
    Member(String),
    /// `[index]`
    Index(u64),
}

/// Types may refer to each other in circles, so every walk stops here.
pub(super) const MAX_TYPE_DEPTH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TypeId {
    pub(super) number: u64,
    /// DWARF has one entry for all the dimensions of an array. This counts those already indexed.
    pub(super) dimension: usize,
}

impl From<u64> for TypeId {
    fn from(number: u64) -> Self {
        Self { number, dimension: 0 }
    }
}

/// A type with its typedefs and qualifiers taken off.
#[derive(Clone, Copy, Debug)]
pub(super) enum Shape {
    Integer { bytes: u64, signed: bool },
    Float { bytes: u64 },
    Pointer { bytes: u64, to: Option<TypeId> },
    Array { element: TypeId, count: Option<u64> },
    Record { bytes: Option<u64>, id: TypeId },
    Unknown,
}

#[derive(Clone, Debug)]
pub(super) struct Member {
    /// Empty for a base class or an anonymous union.
    pub(super) name: String,
    pub(super) type_id: TypeId,
    pub(super) bit_offset: u64,
    /// 0 unless it is a bit field.
    pub(super) bits: u64,
}

pub(super) trait Types {
    fn shape(&self, id: TypeId) -> Shape;
    fn members(&self, record: TypeId) -> Vec<Member>;
    fn name(&self, id: TypeId) -> String;
    fn is_big_endian(&self) -> bool;

    fn size(&self, mut id: TypeId) -> Option<u64> {
        let mut elements = 1u64;
        for _ in 0..MAX_TYPE_DEPTH {
            match self.shape(id) {
                Shape::Integer { bytes, .. }
                | Shape::Float { bytes }
                | Shape::Pointer { bytes, .. } => {
                    return bytes.checked_mul(elements);
                }
                Shape::Record { bytes, .. } => return bytes?.checked_mul(elements),
                Shape::Array { element, count } => {
                    (id, elements) = (element, elements.checked_mul(count?)?);
                }
                Shape::Unknown => return None,
            }
        }
        None
    }
}

/// A run of a variable's bytes that lies in one place.
#[derive(Clone, Debug)]
pub(super) struct Part {
    pub(super) offset: u64,
    /// `None` for all the rest.
    pub(super) bytes: Option<u64>,
    pub(super) storage: Storage,
    /// Whether `storage` gives the address of the bytes, and not the bytes themselves.
    pub(super) in_memory: bool,
}

impl Part {
    pub(super) fn value(storage: Storage) -> Self {
        Self { offset: 0, bytes: None, storage, in_memory: false }
    }

    pub(super) fn memory(address: Storage) -> Self {
        Self { in_memory: true, ..Self::value(address) }
    }
}
