//! A target's memory, as it is now. It is hostile, and may have changed since the sample.

use std::cell::OnceCell;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// Little-endian memory with 64-bit addresses. A process or a fuzzer stands behind it.
pub(crate) trait Memory {
    /// Fills all of `out`, or fails.
    fn read(&self, address: u64, out: &mut [u8]) -> Option<()>;

    fn u32(&self, address: u64) -> Option<u32> {
        let mut bytes = [0; 4];
        self.read(address, &mut bytes).map(|()| u32::from_le_bytes(bytes))
    }

    fn u64(&self, address: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes).map(|()| u64::from_le_bytes(bytes))
    }
}

/// Reading it does not stop the process, but takes the right to trace it.
pub(crate) struct ProcessMemory {
    pid: u32,
    /// Opened by the first read: most processes never need one.
    file: OnceCell<Option<File>>,
}

impl ProcessMemory {
    pub(crate) fn new(pid: u32) -> Self {
        Self { pid, file: OnceCell::new() }
    }

    /// At most `len` bytes, up to the first that cannot be read.
    pub(crate) fn copy(&self, address: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        let read = self.file().and_then(|file| file.read_at(&mut bytes, address).ok());
        bytes.truncate(read.unwrap_or(0));
        bytes
    }

    fn file(&self) -> Option<&File> {
        self.file.get_or_init(|| File::open(format!("/proc/{}/mem", self.pid)).ok()).as_ref()
    }
}

impl Memory for ProcessMemory {
    fn read(&self, address: u64, out: &mut [u8]) -> Option<()> {
        self.file()?.read_exact_at(out, address).ok()
    }
}

/// Bytes that begin at address 0.
impl Memory for [u8] {
    fn read(&self, address: u64, out: &mut [u8]) -> Option<()> {
        out.copy_from_slice(self.get(usize::try_from(address).ok()?..)?.get(..out.len())?);
        Some(())
    }
}
