//! One field of an event, and its typed value.

use super::handle::Extent;
use super::{IntField, Layout, TextField};

/// One field of an event's payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    name: String,
    type_name: String,
    offset: u32,
    size: u32,
    signed: bool,
    pub(crate) shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Int(IntField),
    /// The `IntField` reads its bits.
    Float(IntField),
    Text(TextField),
    /// The `IntField` reads one element at offset 0.
    Array(Extent, IntField),
}

/// A field's value, borrowed from a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Value<'a> {
    /// A signed integer.
    Signed(i64),
    /// An unsigned integer or a pointer.
    Unsigned(u64),
    /// A floating-point number.
    Float(Float),
    /// A string without its NUL. It need not be UTF-8.
    Text(&'a [u8]),
    /// An array of bytes, or a structure.
    Bytes(&'a [u8]),
    /// An array of wider integers.
    Array(IntArray<'a>),
}

/// A `float` or a `double`. Two are equal if their bits are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Float {
    bits: u64,
    is_double: bool,
}

impl Float {
    /// The number.
    pub fn get(self) -> f64 {
        match self.is_double {
            true => f64::from_bits(self.bits),
            false => f32::from_bits(self.bits as u32).into(),
        }
    }
}

/// The fewest digits that tell it from its neighbours.
impl std::fmt::Display for Float {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.is_double {
            true => write!(out, "{:?}", self.get()),
            false => write!(out, "{:?}", f32::from_bits(self.bits as u32)),
        }
    }
}

/// An array of integers in a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IntArray<'a> {
    bytes: &'a [u8],
    element: IntField,
}

impl<'a> IntArray<'a> {
    /// The elements, sign- or zero-extended.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = i64> + use<'a> {
        let element = self.element;
        self.bytes.chunks_exact(element.size.into()).map(move |bytes| element.read(bytes))
    }

    /// One element.
    pub fn get(&self, index: usize) -> Option<i64> {
        self.element.get(self.bytes.get(index.checked_mul(self.element.size.into())?..)?)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes.len() / usize::from(self.element.size)
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the elements are signed.
    pub fn is_signed(&self) -> bool {
        self.element.signed
    }
}

impl Field {
    /// The field's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The C type as declared: `pid_t`, `char[16]`, `__data_loc char[]`.
    pub fn type_name(&self) -> &str {
        &self.type_name
    }

    /// The offset in the payload.
    pub fn offset(&self) -> usize {
        self.offset as usize
    }

    /// The bytes taken at that offset: 4 for a dynamic array, 0 for one that runs to the payload's end.
    pub fn size(&self) -> usize {
        self.size as usize
    }

    /// Whether the field, or each element, is signed.
    pub fn is_signed(&self) -> bool {
        self.signed
    }

    /// Whether the field is declared as a pointer.
    pub fn is_pointer(&self) -> bool {
        self.type_name.ends_with('*')
    }

    /// A handle, if the field is an integer or a pointer.
    pub fn as_int(&self) -> Option<IntField> {
        if let Shape::Int(handle) = self.shape { Some(handle) } else { None }
    }

    /// A handle, if the field is a string.
    pub fn as_text(&self) -> Option<TextField> {
        if let Shape::Text(handle) = self.shape { Some(handle) } else { None }
    }

    /// The field's value. What a short payload lacks reads as zero or as empty.
    #[inline]
    pub fn value<'a>(&self, payload: &'a [u8]) -> Value<'a> {
        match self.shape {
            Shape::Int(handle) if handle.signed => Value::Signed(handle.read(payload)),
            Shape::Int(handle) => Value::Unsigned(handle.read(payload) as u64),
            Shape::Float(handle) => Value::Float(Float {
                bits: handle.read(payload) as u64,
                is_double: handle.size == 8,
            }),
            Shape::Text(handle) => Value::Text(handle.read(payload)),
            Shape::Array(extent, element) if element.size == 1 => {
                Value::Bytes(extent.bytes(payload))
            }
            Shape::Array(extent, element) => {
                Value::Array(IntArray { bytes: extent.bytes(payload), element })
            }
        }
    }

    /// The field's bytes as they lie in the payload; for a dynamic array, those that it points to.
    pub fn bytes<'a>(&self, payload: &'a [u8]) -> &'a [u8] {
        self.extent().bytes(payload)
    }

    pub(crate) fn extent(&self) -> Extent {
        match self.shape {
            Shape::Int(_) | Shape::Float(_) => {
                Extent::Fixed { offset: self.offset, size: self.size }
            }
            Shape::Text(TextField(extent)) | Shape::Array(extent, _) => extent,
        }
    }

    /// Takes an integer for the bits of a floating-point number, if it has the size of one.
    pub(super) fn make_float(&mut self) {
        if let Shape::Int(handle @ IntField { size: 4 | 8, .. }) = self.shape {
            self.shape = Shape::Float(handle);
            self.type_name = if handle.size == 8 { "double" } else { "float" }.into();
        }
    }

    /// Parses what follows `field:`, as in `char comm[16]; offset:8; size:16; signed:0;`.
    pub(crate) fn parse(line: &str, layout: Layout) -> Result<Self, String> {
        let split = line.rfind("offset:").ok_or("a field has no offset")?;
        let (declaration, attributes) = line.split_at(split);
        let attribute = |key: &str| {
            let value = attributes.split(';').find_map(|part| part.trim().strip_prefix(key))?;
            value.trim().parse::<u32>().ok().filter(|&number| number < 1 << 24)
        };
        let offset = attribute("offset:").ok_or("a field's offset is not a number below 16 MiB")?;
        let size = attribute("size:").ok_or("a field's size is not a number below 16 MiB")?;
        let (base, name, bounds) = split_declaration(declaration).ok_or("a field has no name")?;

        let located =
            ["__data_loc", "__rel_loc"].into_iter().find(|prefix| base.starts_with(prefix));
        let element_type = base[located.map_or(0, str::len)..].trim_end_matches("[]").trim();
        let known = integer_type(element_type, layout);
        // Kernels before 2.6.33 do not say.
        let signed =
            attribute("signed:").map_or(known.is_some_and(|(_, signed)| signed), |flag| flag != 0);
        let int = |offset, size, signed| IntField {
            offset,
            size,
            signed,
            big_endian: layout.is_big_endian(),
        };

        let shape = if located.is_none()
            && bounds.is_empty()
            && !base.ends_with(']')
            && matches!(size, 1 | 2 | 4 | 8)
        {
            Shape::Int(int(offset, size as u8, signed))
        } else {
            let extent = match located {
                Some("__rel_loc") => {
                    Extent::Located { word: int(offset, 4, false), base: offset + 4 }
                }
                Some(_) => Extent::Located { word: int(offset, 4, false), base: 0 },
                None if size == 0 => Extent::Tail { offset },
                None => Extent::Fixed { offset, size },
            };
            let count =
                bounds.trim_matches(['[', ']']).parse::<u32>().ok().filter(|_| located.is_none());
            let by_count = count
                .and_then(|count| size.checked_div(count))
                .filter(|size| matches!(size, 1 | 2 | 4 | 8));
            let element_size =
                by_count.map(|size| size as u8).or(known.map(|(size, _)| size)).unwrap_or(1);
            if matches!(element_type, "char" | "const char" | "") && element_size == 1 {
                Shape::Text(TextField(extent))
            } else {
                // The `signed` of a dynamic array describes `char`, whatever its elements are.
                let signed = if located.is_some() {
                    known.is_some_and(|(_, signed)| signed)
                } else {
                    signed
                };
                Shape::Array(extent, int(0, element_size, signed))
            }
        };
        Ok(Self {
            name: name.to_owned(),
            type_name: format!("{base}{bounds}"),
            offset,
            size,
            signed,
            shape,
        })
    }
}

/// Splits `u8 addr[sizeof(x[0])];` into type, name and bounds.
fn split_declaration(declaration: &str) -> Option<(&str, &str, &str)> {
    let declaration = declaration.trim().trim_end_matches(';').trim_end();
    let mut head = declaration;
    while head.ends_with(']') {
        let mut depth = 0;
        let open = head.bytes().rposition(|byte| {
            depth += i32::from(byte == b']') - i32::from(byte == b'[');
            depth == 0
        })?;
        head = head[..open].trim_end();
    }
    // Some drivers name a field after a member, as in `stats.rx`.
    let base = head.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '.'));
    let name = &head[base.len()..];
    (!name.is_empty()).then(|| (base.trim(), name, declaration[head.len()..].trim()))
}

/// The size and sign of a C or kernel integer type, or of a pointer.
pub(crate) fn integer_type(name: &str, layout: Layout) -> Option<(u8, bool)> {
    let long = layout.long_size() as u8;
    if name.ends_with('*') {
        return Some((long, false));
    }
    let (mut size, mut signed) = (None, true);
    for word in name.split_ascii_whitespace() {
        let bare = word.trim_start_matches('_');
        (size, signed) = match bare {
            "const" | "volatile" => continue,
            "unsigned" => (size.or(Some(4)), false),
            "signed" | "int" => (size.or(Some(4)), signed),
            "char" => (Some(1), signed),
            "short" => (Some(2), signed),
            "long" => (Some(if name.matches("long").count() > 1 { 8 } else { long }), signed),
            "u8" | "uint8_t" | "bool" | "Bool" | "u_char" => (Some(1), false),
            "s8" | "int8_t" => (Some(1), true),
            "u16" | "uint16_t" | "le16" | "be16" | "umode_t" | "ushort" => (Some(2), false),
            "s16" | "int16_t" => (Some(2), true),
            "u32" | "uint32_t" | "le32" | "be32" | "uint" | "gfp_t" | "dev_t" | "kernel_dev_t"
            | "uid_t" | "gid_t" | "fmode_t" | "blk_opf_t" | "slab_flags_t" | "isolate_mode_t"
            | "req_flags_t" => (Some(4), false),
            "s32" | "int32_t" | "pid_t" | "clockid_t" => (Some(4), true),
            "u64" | "uint64_t" | "le64" | "be64" | "sector_t" => (Some(8), false),
            "s64" | "int64_t" | "loff_t" | "ktime_t" | "time64_t" => (Some(8), true),
            "size_t" | "uintptr_t" | "ulong" | "pgoff_t" | "vm_flags_t" => (Some(long), false),
            "ssize_t" | "intptr_t" | "ptrdiff_t" | "off_t" => (Some(long), true),
            _ => return None,
        };
    }
    Some((size?, signed))
}
