//! Tracepoints, probes and ftrace. Each probe is put on a function that is then called, and has to fire.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use perfscope_tracefs::{Probe, ProbeKind, TemporaryProbes, TraceFs};
use rustix::fs::Access;
use rustix::process::{getegid, geteuid};

use super::check::{Finding, Lack, beyond_repair};
use super::machine::Machine;
use super::sampling::open;
use crate::attr::pmu;
use crate::live::descriptor::{Descriptor, Place};
use crate::live::refusal::sysctl;
use crate::{Attr, Error, ErrorKind, EventRequest, Target};

/// Every kernel exports it, few programs reach it, and `sysinfo` calls it once.
const KERNEL_FUNCTION: &str = "si_meminfo";

fn call_kernel_function() {
    rustix::system::sysinfo();
}

#[inline(never)]
fn own_function() {
    std::hint::black_box("a body that no other function shares");
}

impl Machine {
    fn readable_tracefs(&self) -> Result<&TraceFs, Lack> {
        use perfscope_tracefs::Error as Refusal;
        let usual = TraceFs::at("/sys/kernel/tracing");
        let share = |tracefs: &TraceFs| {
            let (gid, path) = (getegid().as_raw(), tracefs.path().display());
            format!("sudo mount -o remount,gid={gid},mode=750 {path}")
        };
        match &self.tracefs {
            Ok(tracefs) => match tracefs.format("sched", "sched_switch") {
                Ok(_) => Ok(tracefs),
                Err(Refusal::Denied { .. }) => {
                    Err(Lack("its files may not be read".into(), Some(share(tracefs))))
                }
                Err(error) => beyond_repair(error.to_string()),
            },
            Err(Refusal::Denied { .. }) => {
                Err(Lack("it may not be read".into(), Some(share(&usual))))
            }
            Err(_) if !usual.path().exists() => {
                beyond_repair("this kernel has none (CONFIG_FTRACE), or a container hides it")
            }
            Err(_) if geteuid().is_root() => beyond_repair(
                "it cannot be mounted here; give the container the host's /sys/kernel/tracing",
            ),
            Err(_) => {
                let mount = format!(
                    "sudo mount -t tracefs nodev {} && {}",
                    usual.path().display(),
                    share(&usual)
                );
                Err(Lack("it is not mounted".into(), Some(mount)))
            }
        }
    }

    pub(super) fn tracefs(&self) -> Finding {
        self.readable_tracefs().map(|tracefs| format!("readable at {}", tracefs.path().display()))
    }

    pub(super) fn tracepoints(&self) -> Finding {
        if let Err(Lack(_, fix)) = self.readable_tracefs() {
            let Lack(_, level) = self.refused(&Error::new(ErrorKind::Permission, ""), -1);
            let both =
                fix.map(|fix| [fix].into_iter().chain(level).collect::<Vec<_>>().join(" && "));
            return Err(Lack("they need tracefs".into(), both));
        }
        let opened = open(Target::machine(), EventRequest::tracepoint("sched", "sched_switch"));
        opened
            .map(|_| "they can be opened on every CPU".into())
            .map_err(|error| self.refused(&error, -1))
    }

    /// tracefs, if `file` in it is writable. The kernel has that file only with `option`.
    fn control(&self, file: &str, option: &str) -> Result<&TraceFs, Lack> {
        let Ok(tracefs) = &self.tracefs else {
            return Err(Lack::unless_root("they need tracefs, and root"));
        };
        let lockdown = fs::read_to_string("/sys/kernel/security/lockdown").unwrap_or_default();
        match rustix::fs::access(tracefs.path().join(file), Access::WRITE_OK) {
            _ if lockdown.contains("[confidentiality]") => {
                beyond_repair("kernel lockdown forbids them")
            }
            Ok(()) => Ok(tracefs),
            Err(rustix::io::Errno::NOENT) => {
                beyond_repair(format!("this kernel was built without {option}"))
            }
            Err(rustix::io::Errno::ROFS) => {
                let fix = format!("sudo mount -o remount,rw {}", tracefs.path().display());
                Err(Lack("tracefs is read-only".into(), Some(fix)))
            }
            Err(_) => Err(Lack::unless_root(format!("only root may write {file}"))),
        }
    }

    pub(super) fn uprobes(&self) -> Finding {
        let tracefs = self.control("uprobe_events", "CONFIG_UPROBE_EVENTS")?;
        let call: fn() = std::hint::black_box(own_function);
        let Some((file, offset)) = place_in_file(call as usize as u64) else {
            return beyond_repair("this program's own file cannot be opened, to try one in it");
        };
        // The kernel takes no path with a space in it.
        let location = format!("/proc/self/fd/{}:{offset:#x}", file.as_raw_fd());
        match self.fires(tracefs, Probe::new(ProbeKind::User, "trial", location), call)? {
            true => Ok("one was set in this program, and it fired".into()),
            false => beyond_repair("one was set in this program, but it did not fire"),
        }
    }

    pub(super) fn kprobes(&self) -> Finding {
        let tracefs = self.control("kprobe_events", "CONFIG_KPROBE_EVENTS")?;
        let probe = Probe::new(ProbeKind::Kernel, "trial", KERNEL_FUNCTION);
        let fired = self.fires(tracefs, probe, call_kernel_function);
        let switch = fs::read_to_string("/sys/kernel/debug/kprobes/enabled").unwrap_or_default();
        if switch.trim() == "0" {
            let fix = "echo 1 | sudo tee /sys/kernel/debug/kprobes/enabled";
            return Err(Lack("they are switched off".into(), Some(fix.into())));
        }
        judge_hook("a kprobe", fired)
    }

    pub(super) fn ftrace(&self) -> Finding {
        let tracefs = self.control("set_ftrace_filter", "CONFIG_DYNAMIC_FTRACE")?;
        let fired = tracefs.try_function_hook(KERNEL_FUNCTION, call_kernel_function);
        let detail = judge_hook("a hook", fired.map_err(Lack::from))?;
        let mut tracers = tracefs.top_instance().tracers()?;
        tracers.retain(|tracer| tracer.starts_with("function"));
        Ok(format!("{detail}; the kernel has {}", tracers.join(" and ")))
    }

    /// Whether the probe counts a call by this thread.
    fn fires(&self, tracefs: &TraceFs, probe: Probe, call: fn()) -> Result<bool, Lack> {
        let mut probes = TemporaryProbes::new(tracefs)?;
        let attr = Attr::new(pmu::TRACEPOINT, probes.add(probe)?.id().into());
        let refused = |cause| self.refused(&Error::io("open the probe", cause), 1);
        let counter = Descriptor::open(&attr, Place::THIS_THREAD, None).map_err(refused)?;
        call();
        let mut count = [0; 8];
        rustix::io::read(&counter, &mut count).map_err(|cause| refused(cause.into()))?;
        Ok(u64::from_ne_bytes(count) > 0)
    }
}

/// A kprobe at the start of a function goes through ftrace too.
fn judge_hook(what: &str, fired: Result<bool, Lack>) -> Finding {
    match fired {
        Ok(true) => Ok(format!("{what} was set on {KERNEL_FUNCTION}, and it fired")),
        _ if sysctl("ftrace_enabled") == Some(0) => Err(Lack(
            "nothing fires while kernel.ftrace_enabled is 0".into(),
            Some("sudo sysctl kernel.ftrace_enabled=1".into()),
        )),
        Ok(false) => {
            beyond_repair(format!("{what} was set on {KERNEL_FUNCTION}, but it did not fire"))
        }
        Err(lack) => Err(lack),
    }
}

/// The file that an address of this process is mapped from, and its offset there.
fn place_in_file(address: u64) -> Option<(File, u64)> {
    let regions = perfscope_base::proc::own_regions();
    let mapping = regions.iter().find(|region| region.contains(address))?;
    let file = File::open(OsStr::from_bytes(&mapping.path)).ok()?;
    Some((file, address - mapping.start + mapping.file_offset))
}

pub(super) fn btf() -> Finding {
    match Path::new("/sys/kernel/btf/vmlinux").exists() {
        true => Ok("the kernel describes its types".into()),
        false => beyond_repair("this kernel was built without CONFIG_DEBUG_INFO_BTF"),
    }
}
