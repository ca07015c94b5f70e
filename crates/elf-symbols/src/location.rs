//! An address, freed from the process that it was seen in.

/// An index into the symbolizer's modules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ModuleId(pub(crate) u32);

impl ModuleId {
    /// A user address that no mapping covers.
    pub(crate) const NONE: Self = Self(u32::MAX);
    /// The kernel and its modules, which are told apart only when a name is needed.
    pub(crate) const KERNEL: Self = Self(u32::MAX - 1);
    /// Code that the kernel announced while we ran, such as BPF programs.
    pub(crate) const KERNEL_ANNOUNCED: Self = Self(u32::MAX - 2);
    /// Files are numbered from 0, and the generated code of processes from here.
    const FIRST_JIT: u32 = 1 << 31;

    pub(crate) fn jit(index: usize) -> Self {
        Self(Self::FIRST_JIT + index as u32)
    }

    pub(crate) fn jit_index(self) -> Option<usize> {
        (Self::FIRST_JIT..Self::KERNEL_ANNOUNCED.0)
            .contains(&self.0)
            .then(|| (self.0 - Self::FIRST_JIT) as usize)
    }
}

/// A place in a module, or an address that lies in none.
///
/// It stays meaningful after its process has gone, for as long as the
/// [`Symbolizer`](crate::Symbolizer) that made it, and is the same in all processes that map one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    pub(crate) module: ModuleId,
    pub(crate) offset: u64,
    /// Which of the functions that held a generated address in turn, counted from 1. 0 is the latest.
    pub(crate) version: u32,
}

/// One word, as every frame of every sample is hashed.
impl std::hash::Hash for Location {
    #[inline]
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        state.write_u64(self.offset ^ u64::from(self.module.0) << 32);
    }
}

impl Location {
    /// A user address about which nothing is known.
    #[inline]
    pub const fn unknown(address: u64) -> Self {
        Self { module: ModuleId::NONE, offset: address, version: 0 }
    }

    /// Steps a return address back into its call instruction. Use it on every frame but the leaf:
    /// the next instruction may belong to another line, inline or function.
    #[must_use]
    #[inline]
    pub fn caller(self) -> Self {
        if self.is_unknown() {
            self
        } else {
            Self { offset: self.offset.saturating_sub(1), ..self }
        }
    }

    /// Whether no mapping covered the address.
    #[inline]
    pub fn is_unknown(self) -> bool {
        self.module == ModuleId::NONE
    }

    /// Whether both lie in one module.
    #[inline]
    pub fn is_in_module_of(self, other: Self) -> bool {
        self.module == other.module && !self.is_unknown()
    }

    /// Whether this is in the kernel, a kernel module or a BPF program.
    #[inline]
    pub fn is_kernel(self) -> bool {
        matches!(self.module, ModuleId::KERNEL | ModuleId::KERNEL_ANNOUNCED)
    }

    /// The offset in the module's file. For the kernel image, JIT code and unknown places, the address.
    #[inline]
    pub fn offset(self) -> u64 {
        self.offset
    }
}
