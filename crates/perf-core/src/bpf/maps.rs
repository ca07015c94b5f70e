//! The `bpf` calls that aya does not make: batches, and the count of times that a program was skipped.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use aya::maps::{Map, MapData};

use crate::live::gate::bpf;
use crate::{Error, Result};

const UPDATE: u32 = 2;
const REMOVE: u32 = 3;
const GET_INFO: u32 = 15;
const LOOKUP_BATCH: u32 = 24;
const LOOKUP_AND_DELETE_BATCH: u32 = 25;

/// A map whose keys and values are known to have certain sizes.
#[derive(Debug)]
pub(super) struct RawMap {
    data: MapData,
    key_size: usize,
    value_size: usize,
}

impl RawMap {
    pub(super) fn new(map: Option<Map>) -> Result<Self> {
        let Some(
            Map::HashMap(data)
            | Map::Array(data)
            | Map::ArrayOfMaps(data)
            | Map::ProgramArray(data),
        ) = map
        else {
            return Err(Error::input("the eBPF object lacks one of its maps"));
        };
        let info = data.info().map_err(|cause| failed(io::Error::other(cause)))?;
        Ok(Self {
            key_size: info.key_size() as usize,
            value_size: info.value_size() as usize,
            data,
        })
    }

    pub(super) fn descriptor(&self) -> u32 {
        self.data.fd().as_fd().as_raw_fd() as u32
    }

    /// A key or value of 32 bits is the low half of a word.
    pub(super) fn put(&self, key: u64, value: &[u64]) -> Result<()> {
        assert!(self.key_size <= size_of_val(&key) && self.value_size <= size_of_val(value));
        let mut attr = [self.descriptor().into(), &raw const key as u64, value.as_ptr() as u64, 0];
        // SAFETY: the kernel reads a key and a value, which have been checked to be long enough.
        unsafe { bpf(UPDATE, &mut attr) }.map(drop).map_err(failed)
    }

    pub(super) fn remove(&self, key: u64) -> Result<()> {
        assert!(self.key_size <= size_of_val(&key));
        // SAFETY: the kernel reads a key, which has been checked to be long enough.
        unsafe { bpf(REMOVE, &mut [self.descriptor().into(), &raw const key as u64]) }
            .map(drop)
            .map_err(failed)
    }

    /// Calls `each` with every value, in order for an array, and with `remove` empties the map. An entry that stays in it
    /// throughout is given once, whatever the programs add or remove meanwhile.
    pub(super) fn read(&self, remove: bool, mut each: impl FnMut(&[u64])) -> Result<()> {
        const BATCH: usize = 512;
        let [key_words, value_words] =
            [self.key_size, self.value_size].map(|size| size.div_ceil(8));
        let (mut keys, mut values) = (vec![0u64; BATCH * key_words], vec![0; BATCH * value_words]);
        let command = if remove { LOOKUP_AND_DELETE_BATCH } else { LOOKUP_BATCH };
        let mut position = 0u64;
        let (mut from, to) = (0, &raw mut position as u64);
        loop {
            let count = u64::from(self.descriptor()) << 32 | BATCH as u64;
            let mut attr = [from, to, keys.as_mut_ptr() as u64, values.as_mut_ptr() as u64, count];
            // SAFETY: there is room for `BATCH` keys and values, and for a position, which is at most a word.
            let is_last = match unsafe { bpf(command, &mut attr) } {
                Ok(_) => false,
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => true,
                Err(cause) => return Err(failed(cause)),
            };
            values.chunks(value_words).take(attr[4] as u32 as usize).for_each(&mut each);
            if is_last {
                return Ok(());
            }
            from = to;
        }
    }
}

fn failed(cause: io::Error) -> Error {
    Error::io("use an eBPF map", cause)
}

/// How often the kernel did not run a program, because it was running on that CPU already.
pub(super) fn times_skipped(program: BorrowedFd<'_>) -> u64 {
    /// The place of `recursion_misses` in `struct bpf_prog_info`.
    const MISSES: usize = 26;
    let mut info = [0u64; MISSES + 1];
    let sized = (size_of_val(&info) as u64) << 32 | program.as_raw_fd() as u64;
    // SAFETY: the kernel writes no more than the size given, and the lengths of the lists that it could fill are 0.
    let _ = unsafe { bpf(GET_INFO, &mut [sized, info.as_mut_ptr() as u64]) };
    info[MISSES]
}
