//! The values that can be named at one place.

use super::value::{Base, Member, Part, Shape, Step, Storage, TypeId, Types, Value, ValueKind};

/// More anonymous unions and base classes than any real structure has.
const MAX_NESTED_RECORDS: usize = 1024;
const LISTED_NAMES: usize = 24;

/// Why a value cannot be had.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(String);

/// What sort of variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Of the function.
    Parameter,
    /// Declared in the function.
    Local,
    /// Defined in the function's source file.
    Global,
}

/// A name in a [`Scope`].
#[derive(Clone, Debug)]
pub struct Variable {
    /// Its name in the source.
    pub name: String,
    /// What sort it is.
    pub role: Role,
    pub(super) type_id: Option<TypeId>,
    /// The error completes "it ...".
    pub(super) parts: Result<Vec<Part>, &'static str>,
    /// Its first word among the integer arguments, where the calling convention is known.
    pub(super) argument: Option<usize>,
}

impl Variable {
    /// Whether it has a place here. The compiler may have left it none.
    pub fn is_available(&self) -> bool {
        self.parts.is_ok()
    }
}

/// The variables at a place, and the result of its function.
pub struct Scope<'a> {
    pub(super) types: Box<dyn Types + 'a>,
    /// Of two with one name, the later hides the earlier.
    pub(super) variables: Vec<Variable>,
    pub(super) returns: Option<TypeId>,
}

impl Scope<'_> {
    /// The variables that no other hides, parameters in their order.
    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        let is_seen = |variable: &&Variable| {
            variable.role == Role::Global
                || self.find(&variable.name).is_some_and(|found| std::ptr::eq(found, *variable))
        };
        self.variables.iter().filter(|variable| !variable.name.is_empty()).filter(is_seen)
    }

    /// The type of one of its variables, as the source spells it.
    pub fn type_name(&self, variable: &Variable) -> String {
        variable.type_id.map_or_else(|| "?".into(), |id| self.types.name(id))
    }

    /// A variable, or a part of it.
    pub fn variable(&self, name: &str, steps: &[Step]) -> Result<Value, Unavailable> {
        let variable = self.find(name).ok_or_else(|| {
            let near = self.variables().filter(|v| v.role != Role::Global && v.is_available());
            let names = listing(near.map(|variable| &*variable.name));
            Unavailable(format!("there is no variable '{name}' here; there are: {names}"))
        })?;
        self.read(variable, steps)
    }

    /// The parameter that is, or in a call would be, this word of the integer arguments.
    pub fn argument(&self, index: usize) -> Option<&Variable> {
        self.variables.iter().find(|variable| variable.argument == Some(index))
    }

    /// One of its variables, or a part of it.
    pub fn read(&self, variable: &Variable, steps: &[Step]) -> Result<Value, Unavailable> {
        let parts = variable.parts.clone();
        let parts = parts.map_err(|why| Unavailable(format!("'{}' {why}", variable.name)))?;
        self.follow(parts, variable.type_id, steps)
    }

    /// Like [`read`](Self::read), for a parameter that is taken from the calling convention.
    pub fn read_argument(
        &self,
        index: usize,
        steps: &[Step],
    ) -> Option<Result<Value, Unavailable>> {
        let parts = vec![Part::value(Storage::of(Base::Argument(index)))];
        Some(self.follow(parts, self.argument(index)?.type_id, steps))
    }

    /// What the function returns, or a part of it. `None` if it returns nothing.
    pub fn returned(&self, steps: &[Step]) -> Option<Result<Value, Unavailable>> {
        let id = self.returns?;
        Some(match self.types.shape(id) {
            Shape::Record { .. } if !steps.is_empty() => {
                Err(Unavailable("the members of a returned structure cannot be read".into()))
            }
            _ => self.follow(vec![Part::value(Storage::of(Base::Returned))], Some(id), steps),
        })
    }

    fn find(&self, name: &str) -> Option<&Variable> {
        self.variables.iter().rfind(|variable| variable.name == name)
    }

    fn follow(
        &self,
        mut parts: Vec<Part>,
        id: Option<TypeId>,
        steps: &[Step],
    ) -> Result<Value, Unavailable> {
        let mut id = id.ok_or_else(|| Unavailable("its type is not recorded".into()))?;
        let (mut bit_offset, mut bits) = (0u64, 0);
        for step in steps {
            let (outer, mut shape) = (id, self.types.shape(id));
            let refuse = |what: &str| Unavailable(format!("{} {what}", self.types.name(outer)));
            if let Shape::Pointer { to, bytes } = shape {
                let to = to.ok_or_else(|| refuse("points at no type"))?;
                parts = vec![Part::memory(pick(&parts, bit_offset / 8, Some(bytes))?)];
                bit_offset = 0;
                shape = match step {
                    Step::Index(_) => Shape::Array { element: to, count: None },
                    Step::Member(_) => self.types.shape(to),
                };
            }
            let further = match (step, shape) {
                (Step::Member(name), Shape::Record { id: record, .. }) => {
                    let members = self.all_members(record);
                    let Some(member) = members.iter().find(|member| member.name == *name) else {
                        let names = listing(members.iter().map(|member| &*member.name));
                        return Err(refuse(&format!("has no member '{name}'; it has: {names}")));
                    };
                    (id, bits) = (member.type_id, member.bits);
                    Some(member.bit_offset)
                }
                (&Step::Index(index), Shape::Array { element, count }) => {
                    // An array of 0 or 1 at the end of a structure stands for one of any length.
                    if count.is_some_and(|count| count > 1 && index >= count) {
                        return Err(refuse(&format!("has no element {index}")));
                    }
                    (id, bits) = (element, 0);
                    self.types
                        .size(element)
                        .and_then(|size| size.checked_mul(index)?.checked_mul(8))
                }
                (Step::Member(_), _) => return Err(refuse("has no members")),
                (Step::Index(_), _) => return Err(refuse("is neither an array nor a pointer")),
            };
            bit_offset = further
                .and_then(|further| bit_offset.checked_add(further))
                .ok_or_else(|| refuse("has no known place for that element"))?;
        }
        let (offset, kind) = self.kind(id, bit_offset, bits)?;
        let bytes = match kind {
            ValueKind::BitField { bytes, .. } => Some(bytes.into()),
            _ => self.types.size(id),
        };
        Ok(Value { storage: pick(&parts, offset, bytes)?, kind, type_name: self.types.name(id) })
    }

    /// The offset of the bytes to read, and how to read them.
    fn kind(
        &self,
        id: TypeId,
        bit_offset: u64,
        bits: u64,
    ) -> Result<(u64, ValueKind), Unavailable> {
        let kind = match self.types.shape(id) {
            Shape::Integer { signed, .. } if bits != 0 => {
                let fits =
                    |bytes: &u64| (bit_offset % (bytes * 8)).saturating_add(bits) <= bytes * 8;
                let bytes = [1, 2, 4, 8]
                    .into_iter()
                    .find(fits)
                    .ok_or_else(|| Unavailable("the bit field straddles two words".into()))?;
                let before = bit_offset % (bytes * 8);
                let shift =
                    if self.types.is_big_endian() { bytes * 8 - before - bits } else { before };
                let (bytes, shift, width) = (bytes as u8, shift as u8, bits as u8);
                let kind = ValueKind::BitField { bytes, shift, width, signed };
                return Ok(((bit_offset - before) / 8, kind));
            }
            Shape::Integer { bytes: bytes @ (1 | 2 | 4 | 8), signed } => {
                ValueKind::Integer { bytes: bytes as u8, signed }
            }
            Shape::Pointer { bytes: bytes @ (4 | 8), .. } => {
                ValueKind::Pointer { bytes: bytes as u8 }
            }
            Shape::Float { .. } => ValueKind::Float,
            Shape::Array { .. } => ValueKind::Array,
            _ => ValueKind::Other,
        };
        Ok((bit_offset / 8, kind))
    }

    /// The named members of a record, then those of its base classes and anonymous unions.
    fn all_members(&self, record: TypeId) -> Vec<Member> {
        let (mut named, mut records, mut next) = (Vec::new(), vec![(record, 0u64)], 0);
        while let Some(&(record, start)) = records.get(next).filter(|_| next < MAX_NESTED_RECORDS) {
            next += 1;
            for member in self.types.members(record) {
                let bit_offset = start.saturating_add(member.bit_offset);
                if !member.name.is_empty() {
                    named.push(Member { bit_offset, ..member });
                } else if let Shape::Record { id, .. } = self.types.shape(member.type_id) {
                    records.push((id, bit_offset));
                }
            }
        }
        named
    }
}

/// The way to `bytes` bytes at `offset` in a variable.
fn pick(parts: &[Part], offset: u64, bytes: Option<u64>) -> Result<Storage, Unavailable> {
    let holds = |part: &&Part| {
        let end = offset.saturating_add(bytes.unwrap_or(1));
        offset >= part.offset && part.bytes.is_none_or(|own| end - part.offset <= own)
    };
    match parts.iter().find(holds) {
        Some(part) if part.in_memory => {
            Ok(part.storage.clone().add((offset - part.offset) as i64).load())
        }
        Some(part) if part.offset == offset => Ok(part.storage.clone()),
        Some(_) => Err(Unavailable("it shares a register with other members".into())),
        None => Err(Unavailable("it is in several pieces or optimized out; try one member".into())),
    }
}

fn listing<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let mut names: Vec<_> = names.take(LISTED_NAMES + 1).collect();
    if names.len() > LISTED_NAMES {
        names[LISTED_NAMES] = "...";
    }
    if names.is_empty() { "none".into() } else { names.join(", ") }
}
