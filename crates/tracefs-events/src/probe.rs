//! The entries of `kprobe_events` and `uprobe_events`.

use std::path::Path;
use std::time::Duration;

use crate::control_file::{self, Mode};
use crate::expr::token::is_word_byte;
use crate::ftrace::undo::Undo;
use crate::{Error, EventFormat, Result, TraceFs, owner};

/// Where a probe sits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProbeKind {
    /// A kprobe.
    Kernel,
    /// A uprobe.
    User,
}

impl ProbeKind {
    fn file(self) -> &'static str {
        match self {
            Self::Kernel => "kprobe_events",
            Self::User => "uprobe_events",
        }
    }
}

/// One dynamic probe. Several with one group and name make one event that fires in several places.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probe {
    /// Kernel or user.
    pub kind: ProbeKind,
    /// Whether it fires when the function returns.
    pub on_return: bool,
    /// For a return probe in the kernel, how many calls it can follow at once, if not the kernel's default.
    pub max_active: Option<u32>,
    /// The event's system.
    pub group: String,
    /// The event's name.
    pub name: String,
    /// `[module:]symbol[+offset]` or an address; for a uprobe, `path:0xoffset[(0xsemaphore)]`.
    pub location: String,
    /// What to fetch, each in the kernel's syntax: `size=%dx:u64`.
    pub arguments: Vec<String>,
}

impl Probe {
    /// A probe on entry, with no arguments, in the group `probe`.
    pub fn new(kind: ProbeKind, name: impl Into<String>, location: impl Into<String>) -> Self {
        Self {
            kind,
            on_return: false,
            max_active: None,
            group: "probe".to_owned(),
            name: name.into(),
            location: location.into(),
            arguments: Vec::new(),
        }
    }

    /// Sets the group.
    #[must_use]
    pub fn group(self, group: impl Into<String>) -> Self {
        Self { group: group.into(), ..self }
    }

    /// Sets whether it fires on return.
    #[must_use]
    pub fn on_return(self, on_return: bool) -> Self {
        Self { on_return, ..self }
    }

    /// Sets how many calls a return probe in the kernel can follow at once, from 1 to 4,096. It misses the returns
    /// of any more. The default is 10, or twice the CPUs, and before Linux 4.12 nothing else can be had.
    #[must_use]
    pub fn max_active(self, calls: u32) -> Self {
        Self { max_active: Some(calls), ..self }
    }

    /// Adds an argument.
    #[must_use]
    pub fn argument(mut self, argument: impl Into<String>) -> Self {
        self.arguments.push(argument.into());
        self
    }

    /// Whether it belongs to some process's [`TemporaryProbes`].
    pub fn is_temporary(&self) -> bool {
        owner::is_temporary(&self.group)
    }

    /// A uprobe's file, and the offset in it.
    pub fn file_and_offset(&self) -> Option<(&Path, u64)> {
        let (path, offset) = self.location.rsplit_once(":0x")?;
        let offset = u64::from_str_radix(offset.split('(').next()?, 16).ok()?;
        (self.kind == ProbeKind::User).then_some((Path::new(path), offset))
    }

    fn parse(kind: ProbeKind, line: &str) -> Option<Self> {
        let mut words = line.split_ascii_whitespace();
        let (letter, event) = words.next()?.split_once(':')?;
        let (group, name) = event.split_once('/')?;
        let probe =
            Self::new(kind, name, words.next()?).group(group).on_return(letter.starts_with('r'));
        let max_active = letter.get(1..).and_then(|calls| calls.parse().ok());
        Some(words.fold(Self { max_active, ..probe }, Self::argument))
    }

    /// The kernel splits at white space and stops at `#`, so either would define some other probe.
    fn check(&self) -> Result<()> {
        let is_name =
            |name: &String| (1..64).contains(&name.len()) && name.bytes().all(is_word_byte);
        let breaks = |word: &&String| {
            word.is_empty() || word.contains(|c: char| c.is_whitespace() || matches!(c, '#' | '\0'))
        };
        let message = if let Some(name) =
            [&self.group, &self.name].into_iter().find(|name| !is_name(name))
        {
            format!("{name:?} cannot name a probe: use 1 to 63 letters, digits and underscores")
        } else if let Some(word) =
            std::iter::once(&self.location).chain(&self.arguments).find(breaks)
        {
            format!(
                "a probe cannot hold {word:?}: the kernel takes no spaces or `#`; for a path, probe through a symbolic link"
            )
        } else {
            return Ok(());
        };
        Err(Error::Refused { message })
    }
}

/// Shows the line that defines the probe.
impl std::fmt::Display for Probe {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.on_return, self.max_active.filter(|_| self.kind == ProbeKind::Kernel)) {
            (true, Some(calls)) => write!(out, "r{calls}")?,
            (true, None) => out.write_str("r")?,
            (false, _) => out.write_str("p")?,
        }
        write!(out, ":{}/{} {}", self.group, self.name, self.location)?;
        self.arguments.iter().try_for_each(|argument| write!(out, " {argument}"))
    }
}

impl TraceFs {
    /// Refuses while kprobes are switched off. The kernel then takes a kprobe, and never fires it.
    pub fn check_kprobes_fire() -> Result<()> {
        let switches = ["/proc/sys/kernel/ftrace_enabled", "/sys/kernel/debug/kprobes/enabled"];
        let is_off = |path: &&str| std::fs::read(path).is_ok_and(|text| text.starts_with(b"0"));
        switches.into_iter().find(is_off).map_or(Ok(()), |path| {
            let message = format!(
                "kprobes do not fire while {path} is 0; switch it on with `echo 1 > {path}`"
            );
            Err(Error::Refused { message })
        })
    }

    /// Whether the kernel has this kind of probe.
    pub(crate) fn supports_probes(&self, kind: ProbeKind) -> bool {
        // A refusal to look is not a no: the next call will report it.
        self.path().join(kind.file()).try_exists().unwrap_or(true)
    }

    /// Every kprobe and uprobe on the machine.
    pub fn probes(&self) -> Result<Vec<Probe>> {
        let mut probes = Vec::new();
        for kind in [ProbeKind::Kernel, ProbeKind::User]
            .into_iter()
            .filter(|&kind| self.supports_probes(kind))
        {
            let list = control_file::read(&self.path().join(kind.file()))?;
            probes.extend(list.lines().filter_map(|line| Probe::parse(kind, line)));
        }
        Ok(probes)
    }

    /// Adds a probe that stays until it is removed.
    pub fn add_probe(&self, probe: &Probe) -> Result<()> {
        self.add_probes(std::slice::from_ref(probe))
    }

    /// Adds probes in one system call for each kind, so that no signal can leave an event with only some of its
    /// places. If one is refused, those before it stay.
    pub fn add_probes(&self, probes: &[Probe]) -> Result<()> {
        probes.iter().for_each(|probe| tracing::debug!(%probe, "adding a probe"));
        probes.iter().try_for_each(Probe::check)?;
        // A kernel that does not know the count takes no notice of the name that follows it.
        let takes_count = probes.iter().any(|probe| probe.max_active.is_some())
            && control_file::read(&self.path().join("README"))
                .is_ok_and(|help| help.contains("r[maxactive]"));
        for same_kind in probes.chunk_by(|one, next| one.kind == next.kind) {
            let file = same_kind[0].kind.file();
            if !self.supports_probes(same_kind[0].kind) {
                let message = format!(
                    "this kernel has no {file}; boot one built with CONFIG_{}=y",
                    file.to_uppercase()
                );
                return Err(Error::Refused { message });
            }
            if same_kind[0].kind == ProbeKind::Kernel {
                Self::check_kprobes_fire()?;
            }
            let line = |probe: &Probe| {
                let max_active = probe.max_active.filter(|_| takes_count);
                Probe { max_active, ..probe.clone() }.to_string() + "\n"
            };
            let lines: String = same_kind.iter().map(line).collect();
            control_file::write(self.path(), file, &lines, Mode::Append)?;
        }
        Ok(())
    }

    /// Removes the probe's event, in all its places. The kernel refuses while the event is open or enabled.
    pub fn remove_probe(&self, probe: &Probe) -> Result<()> {
        tracing::debug!(%probe, "removing a probe");
        Probe { location: "-".to_owned(), arguments: Vec::new(), ..probe.clone() }.check()?;
        control_file::write(
            self.path(),
            probe.kind.file(),
            &format!("-:{}/{}\n", probe.group, probe.name),
            Mode::Append,
        )
    }

    /// Removes the temporary probes of processes that are gone, and nobody else's. Gives the number of events removed.
    pub fn sweep_probes(&self) -> Result<usize> {
        let stale = self.probes()?.into_iter().filter(|probe| owner::is_stale(&probe.group));
        Ok(stale.filter(|probe| self.remove_probe(probe).is_ok()).count())
    }
}

/// Probes in a group of their own, removed on drop. Close their events first.
#[derive(Debug)]
pub struct TemporaryProbes {
    tracefs: TraceFs,
    group: String,
    events: Vec<Probe>,
    _journal: Undo,
}

impl TemporaryProbes {
    /// Sweeps away what killed runs left behind, and picks a group name.
    pub fn new(tracefs: &TraceFs) -> Result<Self> {
        tracefs.sweep_probes()?;
        let (group, _journal) = (owner::temporary_name(), Undo::journaled());
        Ok(Self { tracefs: tracefs.clone(), group, events: Vec::new(), _journal })
    }

    /// The system that the events appear in.
    pub fn group(&self) -> &str {
        &self.group
    }

    /// Adds `probe` to this group, whatever its own, and gives its event's format.
    pub fn add(&mut self, probe: Probe) -> Result<EventFormat> {
        let probe = probe.group(&self.group);
        self.tracefs.add_probe(&probe)?;
        let format = self.tracefs.format(&probe.group, &probe.name);
        if self.events.iter().all(|event| event.name != probe.name) {
            self.events.push(probe);
        }
        format
    }

    /// Adds the places of one event to this group at once, and gives its format. If the kernel refuses one, there
    /// is no event.
    pub fn add_all(&mut self, name: &str, places: &[Probe]) -> Result<EventFormat> {
        let own = |probe: &Probe| Probe { name: name.into(), ..probe.clone().group(&self.group) };
        let places: Vec<_> = places.iter().map(own).collect();
        self.events.extend(places.first().cloned());
        let added = self.tracefs.add_probes(&places);
        added
            .and_then(|()| self.tracefs.format(&self.group, name))
            .inspect_err(|_| self.remove(name))
    }

    /// Removes an event now. If it is still open, that is left to the drop.
    pub fn remove(&mut self, name: &str) {
        let folder = self.tracefs.path().join("events").join(&self.group).join(name);
        self.events.retain(|event| {
            event.name != name || self.tracefs.remove_probe(event).is_err() && folder.exists()
        });
    }

    /// How often the kernel could not run the kprobe of this name, on the whole machine: it was hit inside another
    /// probe, or its function had more calls under way than [`Probe::max_active`].
    pub fn missed(&self, name: &str) -> Result<u64> {
        self.count(ProbeKind::Kernel, "kprobe_profile", name)
    }

    /// How often the uprobe of this name was hit, in whatever process.
    pub fn hits(&self, name: &str) -> Result<u64> {
        self.count(ProbeKind::User, "uprobe_profile", name)
    }

    /// The sum of a profile's last column.
    fn count(&self, kind: ProbeKind, profile: &str, name: &str) -> Result<u64> {
        if !self.events.iter().any(|event| event.kind == kind && event.name == name) {
            return Ok(0);
        }
        let read = |file| control_file::read(&self.tracefs.path().join(file));
        // The profile names no groups, but lists the probes in the same order, if none comes or goes meanwhile.
        for _ in 0..10 {
            let (list, profile) = (read(kind.file())?, read(profile)?);
            if list != read(kind.file())? {
                continue;
            }
            let counts = list.lines().zip(profile.lines()).filter_map(|(definition, counts)| {
                Probe::parse(kind, definition)
                    .filter(|probe| probe.group == self.group && probe.name == name)?;
                counts.split_ascii_whitespace().nth(2)?.parse::<u64>().ok()
            });
            return Ok(counts.sum());
        }
        Err(Error::Refused { message: "the machine's probes keep changing".to_owned() })
    }
}

impl Drop for TemporaryProbes {
    fn drop(&mut self) {
        // An event stays busy for a moment if a child that is about to exec still holds its descriptor.
        for _ in 0..20 {
            self.events.retain(|event| self.tracefs.remove_probe(event).is_err());
            if self.events.is_empty() {
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
