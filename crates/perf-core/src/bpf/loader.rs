//! Loading an object, and saying why that failed.

use std::fmt::Write;
use std::io;

use aya::{Btf, Ebpf, EbpfLoader, VerifierLogLevel};
use rustix::thread::CapabilitySet;

use crate::{Error, ErrorKind, Origin, Result};

const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";

/// The values of a program's `SETTING`s, and the sizes of its maps.
#[derive(Debug, Default)]
pub(super) struct Settings {
    values: Vec<(&'static str, Vec<u8>)>,
    entries: Vec<(&'static str, u32)>,
}

impl Settings {
    /// With the reader's pid namespace, which every program takes. It fails where our programs cannot run.
    pub(super) fn new() -> Result<Self> {
        check_machine()?;
        let mut settings = Self::default();
        if Origin::this_machine()?.in_pid_namespace {
            let namespace = rustix::fs::stat("/proc/self/ns/pid");
            let namespace =
                namespace.map_err(|cause| Error::io("find our pid namespace", cause))?;
            settings.set("pid_namespace", namespace.st_ino);
        }
        Ok(settings)
    }

    pub(super) fn set(&mut self, name: &'static str, value: impl Into<u64>) {
        self.set_words(name, &[value.into()]);
    }

    pub(super) fn set_words(&mut self, name: &'static str, words: &[u64]) {
        self.set_bytes(name, words.iter().flat_map(|word| word.to_ne_bytes()).collect());
    }

    pub(super) fn set_bytes(&mut self, name: &'static str, bytes: Vec<u8>) {
        self.values.push((name, bytes));
    }

    pub(super) fn size(&mut self, map: &'static str, entries: u32) {
        self.entries.push((map, entries));
    }

    /// Makes the object's maps, and fits its programs to this kernel. They are not loaded yet.
    pub(super) fn open(&self, object: &[u8]) -> Result<Ebpf> {
        let mut loader = EbpfLoader::new();
        loader.allow_unsupported_maps().verifier_log_level(VerifierLogLevel::DEBUG);
        for (name, bytes) in &self.values {
            loader.override_global(name, &bytes[..], true);
        }
        for &(map, entries) in &self.entries {
            loader.map_max_entries(map, entries);
        }
        // The ELF reader needs its input aligned, as a copy on the heap is.
        let aligned = Vec::from(object);
        loader.load(&aligned).map_err(|cause| refused("load the eBPF object", &cause))
    }
}

pub(super) fn kernel_types() -> Result<Btf> {
    Btf::from_sys_fs().map_err(|cause| refused("read the kernel's types", &cause))
}

fn check_machine() -> Result<()> {
    let unsupported = |why: &str| Err(Error::new(ErrorKind::Unsupported, why));
    if !cfg!(all(any(target_arch = "x86_64", target_arch = "aarch64"), target_endian = "little")) {
        return unsupported("the eBPF programs are for x86-64 and arm64");
    }
    let held = rustix::thread::capabilities(None).map_or(CapabilitySet::all(), |all| all.effective);
    if !held.contains(CapabilitySet::SYS_ADMIN)
        && !held.contains(CapabilitySet::BPF | CapabilitySet::PERFMON)
    {
        return Err(Error::new(ErrorKind::Permission, NEEDS_PRIVILEGE));
    }
    if !std::path::Path::new(KERNEL_TYPES).exists() {
        return unsupported(&format!(
            "there is no {KERNEL_TYPES}: eBPF needs a kernel that was built with CONFIG_DEBUG_INFO_BTF"
        ));
    }
    Ok(())
}

const NEEDS_PRIVILEGE: &str = "eBPF needs root, or CAP_BPF and CAP_PERFMON";

/// `action` completes "cannot ...". Of the verifier's log, which is long, only the verdict is kept.
pub(super) fn refused(action: &str, cause: &(dyn std::error::Error + 'static)) -> Error {
    let chain = || std::iter::successors(Some(cause), |&cause| cause.source());
    let mut message = format!("cannot {action}");
    for cause in chain() {
        let text = cause.to_string();
        let is_statistics = |line: &&str| {
            ["processed ", "verification time", "stack depth"].iter().any(|s| line.starts_with(s))
        };
        let last = text.lines().rfind(|line| !line.trim().is_empty() && !is_statistics(line));
        if let Some(last) = last.filter(|last| !message.contains(last)) {
            let _ = write!(message, ": {last}");
        }
    }
    let mut errors = chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    if errors.any(|error| error.raw_os_error() == Some(libc::EPERM)) {
        let fix = "and a kernel and container that allow it";
        return Error::new(ErrorKind::Permission, format!("{message}; {NEEDS_PRIVILEGE}, {fix}"));
    }
    Error::new(ErrorKind::Unsupported, message)
}

/// Puts what a kernel has to have in front of its verdict on one of our own programs, which tells a user nothing.
/// `need` follows the version that `what` needs.
pub(super) fn too_much_for_kernel(error: Error, what: &str, need: &str) -> Error {
    if error.kind() != ErrorKind::Unsupported {
        return error;
    }
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let text =
        format!("this kernel ({release}) cannot run {what}, which need Linux {need} ({error})");
    Error::new(ErrorKind::Unsupported, text)
}
