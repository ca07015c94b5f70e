//! Finding tracefs, and the events it lists.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, mount};

use crate::error::nearest;
use crate::glob::is_glob;
use crate::{Error, EventFormat, Layout, Result, glob_match};

pub(crate) const USUAL_PLACE: &str = "/sys/kernel/tracing";
const DEBUGFS_PLACE: &str = "/sys/kernel/debug";

/// A mounted tracefs, or a copy of one.
#[derive(Clone, Debug)]
pub struct TraceFs {
    path: PathBuf,
}

impl TraceFs {
    /// Finds tracefs, on its own or under debugfs, and mounts it if it is nowhere.
    pub fn find_or_mount() -> Result<Self> {
        if let Some(found) = Self::find()? {
            return Ok(found);
        }
        let source = match mount("nodev", USUAL_PLACE, "tracefs", MountFlags::empty(), None) {
            Ok(()) => return Ok(Self::at(USUAL_PLACE)),
            Err(errno) => errno.into(),
        };
        // Before Linux 4.1 the files are part of debugfs.
        let fallback = Self::at(Path::new(DEBUGFS_PLACE).join("tracing"));
        if mount("nodev", DEBUGFS_PLACE, "debugfs", MountFlags::empty(), None).is_ok()
            && fallback.path.exists()
        {
            return Ok(fallback);
        }
        Err(Error::NotMounted { source })
    }

    fn find() -> Result<Option<Self>> {
        let mut refusal = None;
        let mounts = std::iter::once_with(mount_points);
        for path in std::iter::once(PathBuf::from(USUAL_PLACE)).chain(mounts.flatten()) {
            match fs::metadata(path.join("events")) {
                Ok(_) => return Ok(Some(Self { path })),
                Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                    refusal.get_or_insert(Error::tracefs("read", &path, cause));
                }
                Err(_) => {}
            }
        }
        refusal.map_or(Ok(None), Err)
    }

    /// The tracefs at `path`, the directory that holds `events`. Nothing is checked until it is used.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }

    /// Where it is mounted.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Every event as (system, name), sorted.
    pub fn event_names(&self) -> Result<Vec<(String, String)>> {
        self.matching("*", "*")
    }

    /// The events whose system and name match the [patterns](glob_match), sorted. There may be none.
    pub fn matching(&self, system_glob: &str, name_glob: &str) -> Result<Vec<(String, String)>> {
        let events = self.path.join("events");
        // A missing tracefs must not pass for a missing event.
        fs::metadata(&events).map_err(|cause| Error::tracefs("read", &events, cause))?;
        let mut found = Vec::new();
        for system in subdirectories(&events, system_glob)? {
            for name in subdirectories(&events.join(&system), name_glob)? {
                found.push((system.clone(), name));
            }
        }
        found.sort();
        Ok(found)
    }

    /// Reads and parses one event's format.
    pub fn format(&self, system: &str, name: &str) -> Result<EventFormat> {
        if !is_file_name(system) || !is_file_name(name) {
            return Err(self.unknown_event(system, name));
        }
        let path = self.path.join("events").join(system).join(name).join("format");
        match fs::read(&path) {
            Ok(text) => EventFormat::parse(system, &text, self.layout()),
            Err(cause)
                if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                Err(self.unknown_event(system, name))
            }
            Err(cause) => Err(Error::tracefs("read", &path, cause)),
        }
    }

    /// The kernel's layout, which is not the process's when a 32-bit program runs on a 64-bit kernel.
    pub fn layout(&self) -> Layout {
        if Layout::NATIVE.long_size() == 8 {
            return Layout::NATIVE;
        }
        let print = fs::read(self.path.join("events/ftrace/print/format")).unwrap_or_default();
        let print = EventFormat::parse("ftrace", &print, Layout::NATIVE);
        let long_size = print.and_then(|format| Ok(format.field("ip")?.size()));
        long_size.map_or(Layout::NATIVE, |size| Layout::new(Layout::NATIVE.is_big_endian(), size))
    }

    /// The error for an event, or a pattern, that matches nothing. It names the nearest event.
    pub fn unknown_event(&self, system: &str, name: &str) -> Error {
        let events = match self.event_names() {
            Ok(events) => events,
            Err(unreadable) => return unreadable,
        };
        let names = |same_system: bool| {
            events
                .iter()
                .filter(move |event| !same_system || event.0 == system)
                .map(|event| event.1.as_str())
        };
        let exact = names(false).find(|&other| other == name);
        let best =
            exact.or_else(|| nearest(name, names(true))).or_else(|| nearest(name, names(false)));
        let nearest = events
            .iter()
            .filter(|event| Some(event.1.as_str()) == best)
            .min_by_key(|event| strsim::osa_distance(&event.0, system))
            .map(|(system, name)| format!("{system}:{name}"));
        Error::UnknownEvent { event: format!("{system}:{name}"), nearest }
    }
}

/// Whether `name` stays inside the directory that it is joined to.
pub(crate) fn is_file_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && name.len() < 256 && !name.contains(['/', '\0'])
}

pub(crate) fn subdirectories(parent: &Path, pattern: &str) -> Result<Vec<String>> {
    let listed = if is_glob(pattern) {
        fs::read_dir(parent).map(|entries| {
            entries
                .flatten()
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .filter_map(|entry| entry.file_name().into_string().ok())
                .filter(|name| glob_match(pattern.as_bytes(), name.as_bytes()))
                .collect()
        })
    } else if is_file_name(pattern) {
        fs::metadata(parent.join(pattern))
            .map(|found| found.is_dir().then(|| pattern.to_owned()).into_iter().collect())
    } else {
        Ok(Vec::new())
    };
    match listed {
        // Dynamic events come and go while we look.
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed.map_err(|cause| Error::tracefs("list", parent, cause)),
    }
}

/// The places that /proc/mounts suggests, tracefs before debugfs.
fn mount_points() -> Vec<PathBuf> {
    let mounts = perfscope_base::proc::mounts().unwrap_or_default();
    let of_type = |wanted: &'static str| {
        let found = mounts.iter().filter(move |(mount, _)| mount.fs_vfstype == wanted);
        found.map(|(_, place)| place.clone())
    };
    of_type("tracefs").chain(of_type("debugfs").map(|place| place.join("tracing"))).collect()
}
