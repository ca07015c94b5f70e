//! What this kernel and user can do. Where it can be tried without harm, it is tried.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;

use perfscope_core::attr::{flag, pmu};
use perfscope_core::{Attr, Error, ErrorKind, EventRequest, LiveSource, Origin, Source, Target};
use perfscope_tracefs::TraceFs;
use rustix::fs::Access;
use rustix::process::{Resource, getegid, geteuid, getrlimit};
use rustix::thread::CapabilitySet;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Status {
    Ok,
    /// A fact that is neither good nor bad in itself.
    Info,
    /// It works, with less.
    Limited,
    Lacking,
}

pub(super) struct Check {
    pub(super) name: &'static str,
    pub(super) status: Status,
    pub(super) detail: String,
    pub(super) needed_by: &'static str,
    /// A shell command, where one can mend it.
    pub(super) fix: Option<String>,
}

/// What is wrong, and the command that mends it.
struct Lack(String, Option<String>);

type Finding = Result<String, Lack>;

fn check(name: &'static str, needed_by: &'static str, finding: Finding) -> Check {
    let (status, detail, fix) = match finding {
        Ok(detail) => (Status::Ok, detail, None),
        Err(Lack(detail, fix)) => (Status::Lacking, detail, fix),
    };
    Check { name, status, detail, needed_by, fix }
}

fn limit(name: &'static str, needed_by: &'static str, finding: Finding) -> Check {
    let status = if finding.is_ok() { Status::Ok } else { Status::Limited };
    Check { status, ..check(name, needed_by, finding) }
}

fn info(name: &'static str, detail: String) -> Check {
    Check { status: Status::Info, ..check(name, "", Ok(detail)) }
}

fn beyond_repair<T>(detail: impl Into<String>) -> Result<T, Lack> {
    Err(Lack(detail.into(), None))
}

fn sysctl(name: &str) -> Option<i64> {
    fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

struct Machine {
    origin: Origin,
    paranoid: Option<i64>,
    capabilities: CapabilitySet,
    tracefs: Result<TraceFs, perfscope_tracefs::Error>,
}

pub(super) fn all() -> Result<Vec<Check>, Error> {
    let capabilities = rustix::thread::capabilities(None);
    let machine = Machine {
        origin: Origin::this_machine()?,
        paranoid: sysctl("perf_event_paranoid"),
        capabilities: capabilities.map_or(CapabilitySet::empty(), |sets| sets.effective),
        tracefs: TraceFs::find_or_mount(),
    };
    // Opening events raises the soft limit, so it is read first.
    let descriptors = machine.descriptors();
    let own = open(Target::process(std::process::id()), EventRequest::cpu_time(99));
    Ok(vec![
        info("kernel", machine.kernel()),
        info(
            "paranoid",
            machine.paranoid.map_or("there is no kernel.perf_event_paranoid".into(), |level| {
                format!("kernel.perf_event_paranoid is {level}")
            }),
        ),
        info("capabilities", machine.privileges()),
        check(
            "own-programs",
            "profile, record and stat of your own programs",
            machine.own_programs(&own),
        ),
        check("kernel-samples", "kernel functions in profiles", machine.kernel_samples(&own)),
        check("all-tasks", "-a, -C and --cgroups", machine.all_tasks()),
        check("tracefs", "tracepoints and probes", machine.tracefs()),
        check(
            "tracepoints",
            "trace, syscalls, the scheduler's analyzers, and most of diagnose",
            machine.tracepoints(),
        ),
        check(
            "uprobes",
            "uprobe: and usdt: events, and --malloc",
            machine.control("uprobe_events", "CONFIG_UPROBE_EVENTS"),
        ),
        check(
            "kprobes",
            "kprobe: events",
            machine.control("kprobe_events", "CONFIG_KPROBE_EVENTS"),
        ),
        check(
            "ftrace",
            "the function tracers of ftrace",
            machine.control("set_ftrace_filter", "CONFIG_DYNAMIC_FTRACE"),
        ),
        check(
            "pmu",
            "cycles, instructions and cache events; profile uses a timer without them",
            hardware(&own),
        ),
        check("btf", "eBPF, and argument names in kprobes", btf()),
        check("ebpf", "summaries and filters in the kernel", machine.ebpf()),
        check("kallsyms", "names for kernel addresses", machine.kallsyms()),
        limit("locked-memory", "rings that hold a burst without loss", machine.locked_memory()),
        limit("descriptors", "following processes with many threads", descriptors),
        limit("sample-rate", "profile at its usual 997 Hz", sample_rate()),
    ])
}

/// Opens an event and closes it again, without ever enabling it.
fn open(target: Target, request: EventRequest) -> Result<Attr, Error> {
    let source = LiveSource::builder(target).ring_pages(Some(1)).open(&[request])?;
    Ok(source.catalog().events.first().map(|event| event.attr).unwrap_or_default())
}

impl Machine {
    fn has(&self, any: CapabilitySet) -> bool {
        self.capabilities.intersects(any)
    }

    fn kernel(&self) -> String {
        let Origin { kernel_release, arch, online_cpus, in_pid_namespace, .. } = &self.origin;
        let place = if *in_pid_namespace { ", seen from a pid namespace" } else { "" };
        format!("Linux {kernel_release} on {arch}, {} CPUs{place}", online_cpus.len())
    }

    fn privileges(&self) -> String {
        use CapabilitySet as Set;
        let known =
            [Set::SYS_ADMIN, Set::PERFMON, Set::BPF, Set::SYS_PTRACE, Set::SYSLOG, Set::IPC_LOCK];
        let held = self.capabilities & known.into_iter().collect();
        let names: Vec<_> = held.iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
        let names =
            if names.is_empty() { "none that matter here".into() } else { names.join(", ") };
        format!("uid {}; {names}", geteuid().as_raw())
    }

    /// The lack behind a refused event that is allowed at paranoid `level` and below.
    fn refused(&self, error: &Error, level: i64) -> Lack {
        let is_privileged = self.has(CapabilitySet::SYS_ADMIN | CapabilitySet::PERFMON);
        match self.paranoid {
            Some(now) if now > level && !is_privileged && error.kind() == ErrorKind::Permission => {
                Lack(
                    format!("refused at paranoid level {now}"),
                    Some(format!("sudo sysctl kernel.perf_event_paranoid={level}")),
                )
            }
            _ => Lack(error.to_string(), None),
        }
    }

    fn own_programs(&self, own: &Result<Attr, Error>) -> Finding {
        own.as_ref().map(|_| "they can be sampled".into()).map_err(|error| self.refused(error, 2))
    }

    fn kernel_samples(&self, own: &Result<Attr, Error>) -> Finding {
        match own {
            Ok(attr) if !attr.has(flag::EXCLUDE_KERNEL) => {
                Ok("samples reach into the kernel".into())
            }
            Ok(_) => {
                Err(self
                    .refused(&Error::new(ErrorKind::Permission, "a security module forbids it"), 1))
            }
            Err(error) => Err(self.refused(error, 1)),
        }
    }

    fn all_tasks(&self) -> Finding {
        let opened = open(Target::machine(), EventRequest::cpu_time(99));
        opened.map(|_| "every CPU can be watched".into()).map_err(|error| self.refused(&error, 0))
    }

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

    fn tracefs(&self) -> Finding {
        self.readable_tracefs().map(|tracefs| format!("readable at {}", tracefs.path().display()))
    }

    fn tracepoints(&self) -> Finding {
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

    /// A file of tracefs that the kernel has only with `option`, and that must be writable.
    fn control(&self, file: &str, option: &str) -> Finding {
        let as_root =
            |detail: String| Err(Lack(detail, (!geteuid().is_root()).then(|| "sudo -s".into())));
        let Ok(tracefs) = &self.tracefs else {
            return as_root("they need tracefs, and root".into());
        };
        let path = tracefs.path().join(file);
        let lockdown = fs::read_to_string("/sys/kernel/security/lockdown").unwrap_or_default();
        match rustix::fs::access(&path, Access::WRITE_OK) {
            _ if lockdown.contains("[confidentiality]") => {
                beyond_repair("kernel lockdown forbids them")
            }
            Ok(()) => Ok(format!("{file} is writable; nothing was written to try it")),
            Err(rustix::io::Errno::NOENT) => {
                beyond_repair(format!("this kernel was built without {option}"))
            }
            Err(rustix::io::Errno::ROFS) => {
                let fix = format!("sudo mount -o remount,rw {}", tracefs.path().display());
                Err(Lack("tracefs is read-only".into(), Some(fix)))
            }
            Err(_) => as_root(format!("only root may write {file}")),
        }
    }

    fn ebpf(&self) -> Finding {
        let is_capable = self.has(CapabilitySet::SYS_ADMIN)
            || self.capabilities.contains(CapabilitySet::BPF | CapabilitySet::PERFMON);
        match sysctl("unprivileged_bpf_disabled") {
            None => beyond_repair("this kernel was built without CONFIG_BPF_SYSCALL"),
            Some(_) if is_capable => {
                Ok("the kernel has it and the capabilities suffice; no program was loaded".into())
            }
            Some(_) => {
                let fix = (!geteuid().is_root()).then(|| "sudo -s".into());
                Err(Lack("it needs root, or CAP_BPF and CAP_PERFMON".into(), fix))
            }
        }
    }

    fn kallsyms(&self) -> Finding {
        let Ok(file) = fs::File::open("/proc/kallsyms") else {
            return beyond_repair("/proc/kallsyms cannot be read (CONFIG_KALLSYMS)");
        };
        let mut lines = BufReader::new(file).lines().map_while(Result::ok);
        // Per-CPU symbols come first, and some of them are at 0 anyway.
        let function = lines.find(|line| line.contains(" T ")).unwrap_or_default();
        if !function.trim_start_matches('0').starts_with(' ') && !function.is_empty() {
            return Ok("addresses are shown".into());
        }
        let fix = match (self.has(CapabilitySet::SYSLOG), self.paranoid) {
            (true, _) => "kernel.kptr_restrict=1",
            (false, Some(2..)) => "kernel.kptr_restrict=0 kernel.perf_event_paranoid=1",
            (false, _) => "kernel.kptr_restrict=0",
        };
        Err(Lack("addresses are hidden".into(), Some(format!("sudo sysctl {fix}"))))
    }

    fn locked_memory(&self) -> Finding {
        /// About 40,000 events.
        const ENOUGH_KIB: u64 = 4 << 10;
        let own = getrlimit(Resource::Memlock).current;
        let Some(own) =
            own.filter(|_| !self.has(CapabilitySet::IPC_LOCK) && self.paranoid != Some(-1))
        else {
            return Ok("rings are not limited".into());
        };
        let each = sysctl("perf_event_mlock_kb").unwrap_or(0).max(0) as u64;
        let kib = each + own / 1024 / self.origin.online_cpus.len().max(1) as u64;
        let detail = format!("rings may take {kib} KiB for each CPU");
        match kib >= ENOUGH_KIB {
            true => Ok(detail),
            false => Err(Lack(detail, Some("sudo sysctl kernel.perf_event_mlock_kb=8192".into()))),
        }
    }

    fn descriptors(&self) -> Finding {
        const THREADS: u64 = 1000;
        let Some(most) = getrlimit(Resource::Nofile).maximum else { return Ok("no limit".into()) };
        // One descriptor for samples and one for names, for each thread and CPU.
        let each = 2 * self.origin.online_cpus.len().max(1) as u64;
        let detail =
            format!("the hard limit of {most} follows one event in about {} threads", most / each);
        if most / each >= THREADS {
            return Ok(detail);
        }
        let wanted = (THREADS * each).next_power_of_two();
        Err(Lack(detail, Some(format!("sudo prlimit --pid $$ --nofile={wanted}"))))
    }
}

fn hardware(own: &Result<Attr, Error>) -> Finding {
    let devices = fs::read_dir("/sys/bus/event_source/devices").into_iter().flatten().flatten();
    let mut cores =
        devices.filter(|device| device.file_name() == "cpu" || device.path().join("cpus").exists());
    match (own, cores.next()) {
        (Ok(attr), _) if attr.pmu == pmu::HARDWARE => Ok("cycles can be sampled".into()),
        (Ok(_), Some(_)) => beyond_repair("there is one, but it cannot sample cycles"),
        (Err(_), Some(_)) => beyond_repair("there is one; mend own-programs to use it"),
        (_, None) => beyond_repair("there is none; a hypervisor has to pass it through"),
    }
}

fn btf() -> Finding {
    match Path::new("/sys/kernel/btf/vmlinux").exists() {
        true => Ok("the kernel describes its types".into()),
        false => beyond_repair("this kernel was built without CONFIG_DEBUG_INFO_BTF"),
    }
}

fn sample_rate() -> Finding {
    match sysctl("perf_event_max_sample_rate") {
        Some(rate @ ..1000) => Err(Lack(
            format!("the kernel allows only {rate} Hz"),
            Some("sudo sysctl kernel.perf_event_max_sample_rate=10000".into()),
        )),
        Some(rate) => Ok(format!("up to {rate} Hz")),
        None => beyond_repair("this kernel has no perf events"),
    }
}
