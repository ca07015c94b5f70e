//! What a piece of code belongs to.

use std::path::{Path, PathBuf};

use crate::BuildId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ModuleKind {
    User,
    Jit,
    Kernel,
}

/// A program, a library, the vDSO, a process's JIT code, the kernel or a kernel module.
#[derive(Clone, Debug)]
pub struct Module {
    path: PathBuf,
    name: Box<str>,
    pub(crate) build_id: Option<BuildId>,
    kind: ModuleKind,
}

impl Module {
    pub(crate) fn new(
        kind: ModuleKind,
        path: impl Into<PathBuf>,
        build_id: Option<BuildId>,
    ) -> Self {
        let path = path.into();
        let name = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into();
        Self { path, name, build_id, kind }
    }

    pub(crate) fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The path as the process saw it, or one of `[vdso]`, `/tmp/perf-PID.map`,
    /// `[kernel.kallsyms]`, `[MODULE]` and `[bpf]`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The last part of the path; `[MODULE]` for a kernel module.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The build id, if the records gave one or the file has been opened.
    pub fn build_id(&self) -> Option<BuildId> {
        self.build_id
    }

    /// Whether this is the kernel, a kernel module or a BPF program.
    pub fn is_kernel(&self) -> bool {
        self.kind == ModuleKind::Kernel
    }

    /// Whether this is code that a process generated.
    pub fn is_jit(&self) -> bool {
        self.kind == ModuleKind::Jit
    }
}
