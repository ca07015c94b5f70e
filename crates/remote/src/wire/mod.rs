//! The messages of `proto/collector.proto`, and the rules that they must keep.

#[rustfmt::skip]
#[allow(missing_docs, unreachable_pub, dead_code, clippy::all, clippy::unwrap_used)]
mod generated;
mod notices;

use std::io::Read;

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost::{DecodeError, Message};

pub(crate) use self::generated::*;

pub(crate) const PROFILE_VERSION: u32 = 1;
/// The most that a profile may unpack to, and so the largest message that a collector reads.
pub(crate) const MAX_PROFILE_BYTES: usize = 32 << 20;
/// Threads, stacks and the like. One can take two bytes in a message, and over a hundred in memory.
const MAX_PROFILE_ENTRIES: usize = 2 << 20;
/// An agent's deepest has 8,192 of the program's, and the kernel's.
const MAX_STACK_FRAMES: usize = 1 << 16;
pub(crate) const MAX_FILES_IN_QUESTION: usize = 256;
/// The longest name of a host, an event or a task.
const MAX_NAME_BYTES: usize = 255;
/// Stands for the pid and tid of merged threads.
pub(crate) const NO_ID: u32 = u32::MAX;

pub(crate) fn check_name(what: &str, name: &str) -> Result<(), String> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        return Err(format!(
            "{what} must have 1 to {MAX_NAME_BYTES} bytes and no control character"
        ));
    }
    Ok(())
}

/// Counts the entries of an encoded profile's lists, or of a location's, until there are too many.
fn count_entries(mut bytes: &[u8], is_profile: bool) -> Result<usize, DecodeError> {
    const LOCATIONS: u32 = 11;
    let mut count = 0;
    while !bytes.is_empty() && count <= MAX_PROFILE_ENTRIES {
        let (field, kind) = decode_key(&mut bytes)?;
        let mut value = bytes;
        skip_field(kind, field, &mut bytes, DecodeContext::default())?;
        count += usize::from(kind == WireType::LengthDelimited);
        if is_profile && (field, kind) == (LOCATIONS, WireType::LengthDelimited) {
            decode_varint(&mut value)?;
            count += count_entries(&value[..value.len() - bytes.len()], false)?;
        }
    }
    Ok(count)
}

impl Profile {
    /// With a checksum, so that damage in a spool or store cannot pass for other numbers.
    pub(crate) fn pack(&self) -> std::io::Result<Vec<u8>> {
        let mut packer = zstd::bulk::Compressor::new(3)?;
        packer.include_checksum(true)?;
        packer.compress(&self.encode_to_vec())
    }

    /// Reads what an agent sent. Every index in the result is in range.
    pub(crate) fn unpack(packed: &[u8]) -> Result<Self, String> {
        let mut bytes = Vec::new();
        zstd::Decoder::with_buffer(packed)
            .and_then(|reader| reader.take(MAX_PROFILE_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| format!("the profile is not zstd, or is damaged: {cause}"))?;
        if bytes.len() > MAX_PROFILE_BYTES {
            return Err(format!("the profile unpacks to more than {MAX_PROFILE_BYTES} bytes"));
        }
        let damaged = |cause| format!("the profile is damaged: {cause}");
        if bytes.len() > 2 * MAX_PROFILE_ENTRIES
            && count_entries(&bytes, true).map_err(damaged)? > MAX_PROFILE_ENTRIES
        {
            return Err(format!("the profile has more than {MAX_PROFILE_ENTRIES} entries"));
        }
        let profile = Self::decode(&bytes[..]).map_err(damaged)?;
        if profile.version != PROFILE_VERSION {
            return Err(format!(
                "the profile has version {}, and this collector reads {PROFILE_VERSION}",
                profile.version
            ));
        }
        check_name("a host's name", &profile.host)?;
        check_name("an event's name", &profile.event)?;
        if !profile.task.is_empty() {
            check_name("a task's id", &profile.task)?;
        }
        if profile.run.len() != 16 || profile.start_unix_ns > profile.end_unix_ns {
            return Err("the profile lacks its run's id, or ends before it starts".into());
        }
        profile.check_indexes().map(|()| profile)
    }

    pub(crate) fn check_indexes(&self) -> Result<(), String> {
        let frames = |&index: &u32| {
            self.locations.get(index as usize).map_or(1, |at| at.functions.len().max(1))
        };
        let depth =
            |stack: &Stack| stack.locations.iter().map(frames).fold(0, usize::saturating_add);
        if self.stacks.iter().any(|stack| depth(stack) > MAX_STACK_FRAMES) {
            return Err(format!("a stack has more than {MAX_STACK_FRAMES} frames"));
        }
        let is_whole = |stack: &Stack| {
            (stack.thread as usize) < self.threads.len()
                && !stack.locations.is_empty()
                && stack.locations.iter().all(|&index| (index as usize) < self.locations.len())
        };
        let has_module = |location: &Location| (location.module as usize) < self.modules.len();
        if self.stacks.iter().all(is_whole) && self.locations.iter().all(has_module) {
            Ok(())
        } else {
            Err("the profile refers to a thread, location or module that it does not hold".into())
        }
    }

    /// Whether it only says something about its run, and so is not counted as a profile.
    pub(crate) fn is_blank(&self) -> bool {
        self.stacks.is_empty() && self.lost == 0 && self.throttled == 0
    }

    /// How many profiles go missing if this one does.
    pub(crate) fn stands_for(&self) -> u64 {
        self.dropped_profiles.saturating_add((!self.is_blank()).into())
    }

    pub(crate) fn samples(&self) -> u64 {
        self.stacks.iter().map(|stack| stack.samples).fold(0, u64::saturating_add)
    }
}

/// Gives each distinct value an index, as the lists of a profile need.
pub(crate) struct Numbered<T>(std::collections::HashMap<T, u32>);

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T: Eq + std::hash::Hash> Numbered<T> {
    pub(crate) fn index(&mut self, value: T) -> u32 {
        self.index_noting(value, |_| {})
    }

    /// Shows `note` a value that is new.
    pub(crate) fn index_noting(&mut self, value: T, note: impl FnOnce(&T)) -> u32 {
        let next = self.0.len() as u32;
        *self.0.entry(value).or_insert_with_key(|value| {
            note(value);
            next
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn into_list(self) -> Vec<T> {
        let mut pairs = Vec::from_iter(self.0);
        pairs.sort_unstable_by_key(|&(_, index)| index);
        pairs.into_iter().map(|(value, _)| value).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_changed_bit_passes_for_another_profile() {
        let profile = Profile {
            version: PROFILE_VERSION,
            run: vec![7; 16],
            host: "web".into(),
            event: "cycles".into(),
            lost: 12_345,
            ..Profile::default()
        };
        let packed = profile.pack().unwrap();
        assert_eq!(Profile::unpack(&packed).unwrap(), profile);
        for bit in 0..8 * packed.len() {
            let mut damaged = packed.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(Profile::unpack(&damaged).ok().is_none_or(|read| read == profile), "bit {bit}");
        }
    }

    #[test]
    fn the_generated_code_is_that_of_the_proto() {
        let hash = crate::token::sha256_hex(include_bytes!("../../proto/collector.proto"));
        assert!(
            include_str!("generated.rs").lines().next().unwrap().contains(&hash),
            "run: cargo run --manifest-path xtask/protogen/Cargo.toml"
        );
    }
}
