//! What [`require!`](crate::require) can ask for. Each function gives the reason when its need is not met.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::{SkipKind, guest_kernel};

/// Why a test cannot run here.
#[derive(Debug)]
#[non_exhaustive]
pub struct Unmet {
    #[doc(hidden)]
    pub kind: SkipKind,
    /// What is missing.
    pub reason: String,
}

/// Whether a need is met.
pub type Need = Result<(), Unmet>;

/// Any condition: `require!(that(has_btf, "the kernel has no BTF"))`.
pub fn that(condition: bool, reason: impl Into<String>) -> Need {
    if condition { Ok(()) } else { Err(Unmet { kind: SkipKind::Missing, reason: reason.into() }) }
}

/// Effective user id 0.
pub fn root() -> Need {
    that(rustix::process::geteuid().is_root(), "needs root")
}

/// A program on `PATH`.
pub fn program(name: &str) -> Need {
    that(which(name).is_some(), format!("needs `{name}` on PATH"))
}

/// Where `name` is on `PATH`.
pub fn which(name: &str) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| {
        path.metadata().is_ok_and(|m| m.is_file() && m.permissions().mode() & 0o111 != 0)
    };
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(is_program)
}

/// A version of a language's runtime, as a line of `xtask/packages/DOMAIN.runtimes.txt` names it: `python=3.14`.
pub fn runtime(spec: &str) -> Need {
    that(runtime_programs(spec).exists(), format!("needs {spec}: cargo xtask setup"))
}

/// The folder of that runtime's programs.
pub fn runtime_programs(spec: &str) -> PathBuf {
    let chosen = std::env::var_os("XDG_CACHE_HOME").filter(|base| !base.is_empty());
    let base = chosen
        .map_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from);
    base.join("perfscope-dev").join(spec.replace('=', "-")).join("prefix/bin")
}

/// A file or folder.
pub fn path(path: impl AsRef<Path>) -> Need {
    that(path.as_ref().exists(), format!("needs {}", path.as_ref().display()))
}

/// Any guest. Name the test `guest_...`, so that `cargo xtask test --full` runs it there.
pub fn guest() -> Need {
    that(guest_kernel().is_some(), "needs a guest: cargo xtask test --guest 6.12")
}

/// One guest kernel, such as `6.12`. In another guest the test is left out, which is no skip.
pub fn kernel(version: &str) -> Need {
    guest()?;
    if guest_kernel().as_deref() == Some(version) {
        return Ok(());
    }
    Err(Unmet { kind: SkipKind::Elsewhere, reason: format!("runs in the {version} guest only") })
}

/// Linux `version` or later, such as `5.18`. In an older guest the test is left out, which is no skip.
pub fn since(version: &str) -> Need {
    let numbers = |text: &str| -> Vec<u32> {
        text.split(['.', '-']).map_while(|number| number.parse().ok()).collect()
    };
    if numbers(&rustix::system::uname().release().to_string_lossy()) >= numbers(version) {
        return Ok(());
    }
    let kind = if guest_kernel().is_some() { SkipKind::Elsewhere } else { SkipKind::Missing };
    Err(Unmet { kind, reason: format!("needs Linux {version}") })
}

/// At least `count` CPUs that this process may run on.
pub fn cpus(count: usize) -> Need {
    let allowed = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count() as usize);
    that(allowed >= count, format!("needs {count} CPUs"))
}

/// Root, and a readable tracefs, which is mounted if it was not.
pub fn tracepoints() -> Need {
    tracefs().map(drop)
}

/// [`tracepoints`], and this one among them, written `system:name`.
pub fn tracepoint(event: &str) -> Need {
    let folder = tracefs()?.join("events").join(event.replace(':', "/"));
    that(folder.exists(), format!("needs the tracepoint {event}"))
}

pub(crate) fn tracefs() -> Result<&'static Path, Unmet> {
    root()?;
    let places = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"].map(Path::new);
    let find = || places.into_iter().find(|place| place.join("events").is_dir());
    if find().is_none() {
        let _ = rustix::mount::mount(
            "nodev",
            places[0],
            "tracefs",
            rustix::mount::MountFlags::empty(),
            None,
        );
    }
    find().ok_or(Unmet {
        kind: SkipKind::Missing,
        reason: "needs tracefs, which cannot be mounted".into(),
    })
}

/// Leave to sample one's own processes.
pub fn perf_events() -> Need {
    let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").ok();
    let level = level.and_then(|text| text.trim().parse::<i32>().ok());
    let allowed = level.is_some_and(|level| level <= 2 || root().is_ok());
    that(allowed, "needs perf events: root, or kernel.perf_event_paranoid at most 2")
}

/// A module that `python3` can import. `cargo xtask test --full` puts its virtual environment first on `PATH`.
pub fn python(module: &str) -> Need {
    program("python3")?;
    let script =
        "import importlib.util, sys; sys.exit(importlib.util.find_spec(sys.argv[1]) is None)";
    let status =
        Command::new("python3").args(["-c", script, module]).stderr(Stdio::null()).status();
    that(status.is_ok_and(|status| status.success()), format!("needs the Python module {module}"))
}
