//! A Java method, as the walker described it at the moment of a sample.

use std::borrow::Cow;

use super::tables::Tables;
use crate::memory::Memory;

/// The size of `struct hotspot_method` in `describe.h`, and where its parts' sizes are.
const HEAD_SIZE: usize = 40;
const SIZES_AT: u64 = 24;
const MAX_LINES_SIZE: u64 = 1 << 16;

/// A method's body is its `ConstMethod`, and the pool is its class's `ConstantPool`.
pub(super) struct MethodLayout {
    /// What is added to each byte of a compressed number.
    pub(super) excess: u8,
    method_body: u64,
    body_size: u64,
    body_words: u64,
    body_pool: u64,
    body_flags: u64,
    body_code_size: u64,
    body_name: u64,
    pool_size: u64,
    pool_cache: u64,
    pool_class: u64,
    pool_file: u64,
    class_name: u64,
    symbol_length: u64,
    symbol_text: u64,
}

impl MethodLayout {
    pub(super) fn of(tables: &Tables, excess: u8) -> Option<Self> {
        Some(Self {
            excess,
            method_body: tables.get("Method::_constMethod")?,
            body_size: tables.get("ConstMethod")?,
            body_words: tables.get("ConstMethod::_constMethod_size")?,
            body_pool: tables.get("ConstMethod::_constants")?,
            body_flags: tables.get("ConstMethod::_flags ConstMethod::_flags._flags")?,
            body_code_size: tables.get("ConstMethod::_code_size")?,
            body_name: tables.get("ConstMethod::_name_index")?,
            pool_size: tables.get("ConstantPool")?,
            pool_cache: tables.get("ConstantPool::_cache")?,
            pool_class: tables.get("ConstantPool::_pool_holder")?,
            pool_file: tables.get("ConstantPool::_source_file_name_index")?,
            class_name: tables.get("Klass::_name")?,
            symbol_length: tables.get("Symbol::_length")?,
            symbol_text: tables.get("Symbol::_body")?,
        })
    }

    /// In the order of `state.h`.
    pub(super) fn offsets(&self) -> [u64; 14] {
        [
            self.method_body,
            self.body_size,
            self.body_words,
            self.body_pool,
            self.body_flags,
            self.body_code_size,
            self.body_name,
            self.pool_size,
            self.pool_cache,
            self.pool_class,
            self.pool_file,
            self.class_name,
            self.symbol_length,
            self.symbol_text,
        ]
    }
}

pub(super) struct Method<'a> {
    /// The class's name, the method's, the file's, and the line table. One that could not be read is empty.
    parts: [Cow<'a, [u8]>; 4],
    excess: u8,
}

impl<'a> Method<'a> {
    /// `None` if its name is not sure.
    pub(super) fn of(
        description: &'a [u8],
        layout: &MethodLayout,
        memory: &dyn Memory,
    ) -> Option<Self> {
        let mut rest = description.get(HEAD_SIZE..)?;
        let mut parts = [0, 1, 2, 3].map(|index| {
            let size = description.u32(SIZES_AT + 4 * index).unwrap_or(u32::MAX);
            Cow::Borrowed(rest.split_off(..size as usize).unwrap_or_default())
        });
        if parts.iter().any(|part| part.is_empty())
            && let Some(late) = read_late(description, layout, memory)
        {
            parts = late.map(Cow::Owned);
        }
        (!parts[0].is_empty() && !parts[1].is_empty())
            .then_some(Self { parts, excess: layout.excess })
    }

    /// Such as `java.util.HashMap.get`.
    pub(super) fn name(&self) -> String {
        let [class, method] = [0, 1].map(|index| String::from_utf8_lossy(&self.parts[index]));
        // The name of a hidden class, such as a lambda's, ends in an address that differs from run to run.
        let class = class.rsplit_once("+0x").map_or(&*class, |(stable, _)| stable);
        format!("{}.{method}", class.replace('/', "."))
    }

    /// Such as `java/util/HashMap.java`, or nothing.
    pub(super) fn file(&self) -> String {
        let [class, _, file, _] = &self.parts;
        let package = class.iter().rposition(|&byte| byte == b'/').filter(|_| !file.is_empty());
        let path = [&class[..package.map_or(0, |slash| slash + 1)], &file[..]].concat();
        String::from_utf8_lossy(&path).into_owned()
    }

    /// The table has steps in position and line, in no order: both in one byte, or an escape and two numbers.
    pub(super) fn line(&self, position: u32) -> Option<u32> {
        const ESCAPE: u8 = 0xff;
        let position = u16::try_from(position).ok()?.into();
        let mut bytes = self.parts[3].iter().copied();
        let (mut start, mut line, mut best) = (0u32, 0u32, None);
        loop {
            let [forward, down] = match bytes.next()? {
                0 => return best.map(|(_, line)| line),
                ESCAPE => [self.signed(&mut bytes)?, self.signed(&mut bytes)?],
                byte => [byte >> 3, byte & 7].map(u32::from),
            };
            (start, line) = (start.wrapping_add(forward), line.wrapping_add(down));
            if start == position {
                return Some(line);
            }
            if start < position && best.is_none_or(|(other, _)| other <= start) {
                best = Some((start, line));
            }
        }
    }

    /// In two's complement. It is stored with its sign in the lowest bit, in up to five bytes.
    fn signed(&self, bytes: &mut impl Iterator<Item = u8>) -> Option<u32> {
        const MORE_FOLLOWS: u8 = 192;
        let mut number = 0u32;
        for shift in [0, 6, 12, 18, 24] {
            let byte = bytes.next()?;
            number = number.wrapping_add(u32::from(byte.checked_sub(self.excess)?) << shift);
            if byte < MORE_FOLLOWS {
                break;
            }
        }
        Some((number >> 1) ^ (number & 1).wrapping_neg())
    }
}

/// Reads parts that were too long for the walker or not in memory, as those of the shared archive of classes often are.
/// They count only if the method still has the same body and class afterwards.
fn read_late(
    description: &[u8],
    layout: &MethodLayout,
    memory: &dyn Memory,
) -> Option<[Vec<u8>; 4]> {
    const HAS_LINES: u64 = 1;
    let (method, body, class) = (description.u64(0)?, description.u64(8)?, description.u64(16)?);
    let word = |object: u64, offset: u64| memory.u64(object.wrapping_add(offset));
    let bytes = |address: u64, size: u64| {
        let mut bytes = vec![0; size as usize];
        memory.read(address, &mut bytes).map(|()| bytes)
    };
    let short = |object: u64, offset: u64| {
        let mut bytes = [0; 2];
        memory.read(object.wrapping_add(offset), &mut bytes)?;
        Some(u64::from(u16::from_le_bytes(bytes)))
    };
    let symbol =
        |at: u64| bytes(at.wrapping_add(layout.symbol_text), short(at, layout.symbol_length)?);
    let pool = word(body, layout.body_pool)?;
    let constant = |index: u64| match index {
        0 => Some(Vec::new()),
        _ => symbol(word(pool, layout.pool_size + 8 * index)?),
    };
    let lines_at = layout.body_size + short(body, layout.body_code_size)?;
    let size = 8 * u64::from(memory.u32(body.wrapping_add(layout.body_words))?);
    let lines_size = size.checked_sub(lines_at)? * (short(body, layout.body_flags)? & HAS_LINES);
    let parts = [
        symbol(class)?,
        constant(short(body, layout.body_name)?)?,
        constant(short(pool, layout.pool_file)?)?,
        bytes(body.wrapping_add(lines_at), lines_size.min(MAX_LINES_SIZE))?,
    ];
    // What the walker did read must be there still.
    let (mut sent, mut is_same) = (description.get(HEAD_SIZE..)?, true);
    for (index, part) in (0..3).zip(&parts) {
        let then = sent.split_off(..description.u32(SIZES_AT + 4 * index)? as usize);
        is_same &= then.is_none_or(|then| then.is_empty() || then == part.as_slice());
    }
    let class_now =
        word(word(word(body, layout.body_pool)?, layout.pool_class)?, layout.class_name)?;
    (is_same && word(method, layout.method_body)? == body && class_now == class).then_some(parts)
}
