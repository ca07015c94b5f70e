//! BTF, the kernel's own description of its types and functions.

use std::path::Path;

use super::convention::{number_arguments, passed_in};
use super::scope::{Role, Scope, Variable};
use super::value::{MAX_TYPE_DEPTH, Member, Shape, TypeId, Types};
use crate::Error;
use crate::elf::split_c_string;

const FOLDER: &str = "/sys/kernel/btf";
const MAGIC: u16 = 0xeb9f;
const ENTRY_BYTES: usize = 12;

mod kind {
    pub(super) const INT: u32 = 1;
    pub(super) const POINTER: u32 = 2;
    pub(super) const ARRAY: u32 = 3;
    pub(super) const STRUCT: u32 = 4;
    pub(super) const UNION: u32 = 5;
    pub(super) const ENUM: u32 = 6;
    pub(super) const FORWARD: u32 = 7;
    pub(super) const TYPEDEF: u32 = 8;
    pub(super) const VOLATILE: u32 = 9;
    pub(super) const CONST: u32 = 10;
    pub(super) const RESTRICT: u32 = 11;
    pub(super) const FUNCTION: u32 = 12;
    pub(super) const PROTOTYPE: u32 = 13;
    pub(super) const VARIABLE: u32 = 14;
    pub(super) const SECTION: u32 = 15;
    pub(super) const FLOAT: u32 = 16;
    pub(super) const DECLARATION_TAG: u32 = 17;
    pub(super) const TYPE_TAG: u32 = 18;
    pub(super) const ENUM64: u32 = 19;
}

/// The types of a kernel, and perhaps of one module, in this machine's byte order.
#[derive(Debug, Default)]
pub struct KernelTypes {
    /// A module's type numbers and string offsets go on from the kernel's, so they are appended.
    types: Vec<u8>,
    strings: Vec<u8>,
    starts: Vec<usize>,
    word_bytes: u64,
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    name: u32,
    kind: u32,
    flag: bool,
    count: usize,
    size_or_type: u32,
    rest: &'a [u8],
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes.get(index * 4..)?.first_chunk().map(|word| u32::from_ne_bytes(*word))
}

impl<'a> Entry<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let info = word(bytes, 1)?;
        let (kind, count) = (info >> 24 & 0x1f, (info & 0xffff) as usize);
        let length = match kind {
            kind::INT | kind::VARIABLE | kind::DECLARATION_TAG => 4,
            kind::ARRAY => 12,
            kind::STRUCT | kind::UNION | kind::SECTION | kind::ENUM64 => 12 * count,
            kind::ENUM | kind::PROTOTYPE => 8 * count,
            1..=kind::ENUM64 => 0,
            _ => return None,
        };
        Some(Self {
            name: word(bytes, 0)?,
            kind,
            flag: info >> 31 != 0,
            count,
            size_or_type: word(bytes, 2)?,
            rest: bytes.get(ENTRY_BYTES..ENTRY_BYTES + length)?,
        })
    }

    /// Type 0 is `void`.
    fn target(&self) -> Option<TypeId> {
        (self.size_or_type != 0).then(|| u64::from(self.size_or_type).into())
    }
}

impl KernelTypes {
    /// The running kernel's, with those of `module` if it has any. `None` if the kernel has no BTF.
    pub fn running(module: Option<&str>) -> Result<Option<Self>, Error> {
        let mut types = Self::default();
        for name in ["vmlinux"].into_iter().chain(module.filter(|name| !name.contains('/'))) {
            let path = Path::new(FOLDER).join(name);
            match std::fs::read(&path) {
                Ok(bytes) => types.append(&bytes, &path)?,
                Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => break,
                Err(cause) => return Err(Error::read(&path, cause)),
            }
        }
        Ok(Some(types).filter(|types| !types.starts.is_empty()))
    }

    /// Reads the content of a `.BTF` section.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let mut types = Self::default();
        types.append(bytes, Path::new("[memory]"))?;
        Ok(types)
    }

    fn append(&mut self, bytes: &[u8], path: &Path) -> Result<(), Error> {
        let section = |index| {
            let body = bytes.get(word(bytes, 1)? as usize..)?;
            body.get(word(bytes, index)? as usize..)?.get(..word(bytes, index + 1)? as usize)
        };
        let (true, Some(types), Some(strings)) =
            (bytes.starts_with(&MAGIC.to_ne_bytes()), section(2), section(4))
        else {
            return Err(Error::malformed(
                path,
                "its BTF header is damaged or of another byte order",
            ));
        };
        let mut start = self.types.len();
        self.types.extend(types);
        self.strings.extend(strings);
        while start < self.types.len() {
            let entry = Entry::parse(&self.types[start..]).ok_or_else(|| {
                Error::malformed(path, "a BTF type is cut short or of an unknown kind")
            })?;
            self.starts.push(start);
            start += ENTRY_BYTES + entry.rest.len();
        }
        // BTF does not say how wide a pointer is, but a `long` is as wide.
        let is_long = |entry: &Entry<'_>| {
            entry.kind == kind::INT && matches!(self.text(entry.name), b"long int" | b"long")
        };
        let long = self.entries().find(is_long).map(|long| long.size_or_type);
        self.word_bytes = if long == Some(4) { 4 } else { 8 };
        Ok(())
    }

    /// The parameters and result of a function at its entry. `None` if it is not described.
    pub fn scope(&self, function: &str) -> Option<Scope<'_>> {
        let is_it = |entry: &Entry<'_>| {
            entry.kind == kind::FUNCTION && self.text(entry.name) == function.as_bytes()
        };
        let prototype = self.entry(self.entries().filter(is_it).last()?.target()?)?;
        let parameter = |bytes: &[u8]| {
            Some(Variable {
                name: self.string(word(bytes, 0)?),
                role: Role::Parameter,
                type_id: Some(u64::from(word(bytes, 1).filter(|&id| id != 0)?).into()),
                parts: Err("is passed in a way that cannot be told from BTF"),
                argument: None,
            })
        };
        let variables = prototype.rest.chunks(8).map_while(parameter).collect();
        let mut scope = Scope { types: Box::new(self), variables, returns: prototype.target() };
        number_arguments(&mut scope, self.word_bytes, true);
        for variable in &mut scope.variables {
            let bytes = variable.type_id.and_then(|id| Types::size(&self, id));
            if let Some((first, bytes)) = variable.argument.zip(bytes) {
                variable.parts = Ok(passed_in(first, bytes, self.word_bytes));
            }
        }
        Some(scope)
    }

    fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.starts.iter().filter_map(|&start| Entry::parse(&self.types[start..]))
    }

    fn entry(&self, id: TypeId) -> Option<Entry<'_>> {
        let index = usize::try_from(id.number.checked_sub(1)?).ok()?;
        Entry::parse(&self.types[*self.starts.get(index)?..])
    }

    fn text(&self, offset: u32) -> &[u8] {
        split_c_string(self.strings.get(offset as usize..).unwrap_or_default()).0
    }

    fn string(&self, offset: u32) -> String {
        String::from_utf8_lossy(self.text(offset)).into_owned()
    }

    fn spell(&self, id: Option<TypeId>, depth: usize) -> String {
        let Some(entry) = id.and_then(|id| self.entry(id)).filter(|_| depth < MAX_TYPE_DEPTH)
        else {
            return "void".into();
        };
        let (name, inner) = (self.string(entry.name), || self.spell(entry.target(), depth + 1));
        match entry.kind {
            kind::POINTER => format!("{} *", inner()).replace("* *", "**"),
            kind::ARRAY => {
                let element = word(entry.rest, 0).map(|id| u64::from(id).into());
                format!("{}[{}]", self.spell(element, depth + 1), word(entry.rest, 2).unwrap_or(0))
            }
            kind::STRUCT | kind::FORWARD => format!("struct {name}"),
            kind::UNION => format!("union {name}"),
            kind::ENUM | kind::ENUM64 => format!("enum {name}"),
            kind::VOLATILE | kind::CONST | kind::RESTRICT | kind::TYPE_TAG => inner(),
            kind::PROTOTYPE => "(function)".into(),
            _ => name,
        }
    }
}

impl Types for &KernelTypes {
    fn shape(&self, mut id: TypeId) -> Shape {
        for _ in 0..MAX_TYPE_DEPTH {
            let Some(entry) = self.entry(id) else { break };
            let bytes = entry.size_or_type.into();
            let extra = |index| word(entry.rest, index).unwrap_or(0);
            return match entry.kind {
                kind::INT => Shape::Integer { bytes, signed: extra(0) >> 24 & 1 != 0 },
                kind::ENUM | kind::ENUM64 => Shape::Integer { bytes, signed: entry.flag },
                kind::FLOAT => Shape::Float { bytes },
                kind::POINTER => Shape::Pointer { bytes: self.word_bytes, to: entry.target() },
                kind::ARRAY => Shape::Array {
                    element: u64::from(extra(0)).into(),
                    count: Some(extra(2).into()),
                },
                kind::STRUCT | kind::UNION => Shape::Record { bytes: Some(bytes), id },
                kind::TYPEDEF..=kind::RESTRICT | kind::TYPE_TAG => {
                    id = bytes.into();
                    continue;
                }
                _ => break,
            };
        }
        Shape::Unknown
    }

    fn members(&self, record: TypeId) -> Vec<Member> {
        let Some(entry) = self.entry(record) else { return Vec::new() };
        let member = |bytes: &[u8]| {
            let offset = u64::from(word(bytes, 2)?);
            let (bits, bit_offset) =
                if entry.flag { (offset >> 24, offset & 0xff_ffff) } else { (0, offset) };
            let type_id = u64::from(word(bytes, 1)?).into();
            Some(Member { name: self.string(word(bytes, 0)?), type_id, bit_offset, bits })
        };
        entry.rest.chunks(12).take(entry.count).filter_map(member).collect()
    }

    fn name(&self, id: TypeId) -> String {
        self.spell(Some(id), 0)
    }

    fn is_big_endian(&self) -> bool {
        cfg!(target_endian = "big")
    }
}
