//! Disks and partitions, as the block layer's events number them.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use perfscope_core::{Error, Result};

/// Events hold the kernel's own `dev_t`, whose minor number has this many bits.
const MINOR_BITS: u32 = 20;
/// `BLOCK_EXT_MAJOR`, which NVMe disks and their paths have.
const EXTENDED_MAJOR: u32 = 259;

/// A disk, or a partition as a range of its disk's sectors.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct BlockDevice {
    pub(crate) name: String,
    pub(crate) disk: u32,
    pub(super) sectors: Option<Range<u64>>,
    /// With NVMe multipath, a disk hands its bios to hidden disks, whose numbers only the events tell.
    pub(super) may_have_paths: bool,
}

impl BlockDevice {
    /// The whole disk of this number, on whichever machine the events come from.
    pub fn disk(major: u32, minor: u32) -> Result<Self> {
        if major >> (32 - MINOR_BITS) != 0 || minor >> MINOR_BITS != 0 {
            return Err(Error::usage(format!("{major}:{minor} is too large for a device number")));
        }
        let disk = major << MINOR_BITS | minor;
        Ok(Self {
            name: number_text(disk),
            disk,
            sectors: None,
            may_have_paths: major == EXTENDED_MAJOR,
        })
    }

    /// Reads `MAJOR:MINOR` as a whole disk. Other text gives `None`.
    pub fn parse_number(text: &str) -> Option<Result<Self>> {
        let (major, minor) = text.trim().split_once(':')?;
        Some(Self::disk(major.parse().ok()?, minor.parse().ok()?))
    }

    /// Narrows a disk to the requests that begin in a range of 512-byte sectors.
    #[must_use]
    pub fn partition(self, name: impl Into<String>, sectors: Range<u64>) -> Self {
        Self { name: name.into(), sectors: Some(sectors), ..self }
    }

    /// Finds a disk or partition of this machine by its path, its name or `MAJOR:MINOR`.
    pub fn find(text: &str) -> Result<Self> {
        let folder = sysfs_folder(text)?.canonicalize().map_err(|_| {
            Error::usage(format!("there is no block device {text}; `lsblk` lists them"))
        })?;
        let number = |file: &str| read(&folder, file)?.parse::<u64>().ok();
        let sectors = number("start").zip(number("size")).map(|(start, size)| start..start + size);
        let disk_folder = folder.parent().filter(|_| sectors.is_some()).unwrap_or(&folder);
        refuse_stacked(disk_folder, text)?;
        let disk = Self::at(disk_folder).ok_or_else(|| {
            Error::input(format!("{} does not give a device number", disk_folder.display()))
        })?;
        Ok(match sectors {
            Some(sectors) => disk.partition(file_name(&folder), sectors),
            None => disk,
        })
    }

    /// The whole disks of this machine.
    pub fn disks() -> Vec<Self> {
        entries(Path::new("/sys/block")).iter().filter_map(|folder| Self::at(folder)).collect()
    }

    fn at(folder: &Path) -> Option<Self> {
        let disk = Self::parse_number(&read(folder, "dev")?)?.ok()?;
        Some(Self { name: file_name(folder), may_have_paths: has_paths(folder), ..disk })
    }

    /// The kernel's test for the events that may be of this device.
    pub(super) fn filter(&self) -> String {
        let [first, end] = [EXTENDED_MAJOR, EXTENDED_MAJOR + 1].map(|major| major << MINOR_BITS);
        match self.may_have_paths {
            true => format!("(dev>={first}&&dev<{end})"),
            false => format!("dev=={}", self.disk),
        }
    }

    /// A flush has no sector, and belongs to the whole disk.
    pub(super) fn holds(&self, disk: u32, sector: Option<u64>) -> bool {
        let holds = |range: &Range<u64>| sector.is_some_and(|sector| range.contains(&sector));
        self.disk == disk && self.sectors.as_ref().is_none_or(holds)
    }
}

pub(super) fn number_text(disk: u32) -> String {
    format!("{}:{}", disk >> MINOR_BITS, disk & ((1 << MINOR_BITS) - 1))
}

fn sysfs_folder(text: &str) -> Result<PathBuf> {
    if !text.contains('/') && !matches!(text, "" | "." | "..") {
        let class = if text.contains(':') { "/sys/dev/block" } else { "/sys/class/block" };
        return Ok(Path::new(class).join(text));
    }
    let file = fs::metadata(text).map_err(|cause| {
        Error::usage(format!("cannot find the device '{text}': {cause}; `lsblk` lists them"))
    })?;
    if !file.file_type().is_block_device() {
        return Err(Error::usage(format!(
            "{text} is not a block device; `df {text}` names the one that holds it"
        )));
    }
    let (major, minor) = (rustix::fs::major(file.rdev()), rustix::fs::minor(file.rdev()));
    Ok(format!("/sys/dev/block/{major}:{minor}").into())
}

/// Such a disk belongs to its subsystem, and not to one controller.
fn has_paths(disk: &Path) -> bool {
    disk.canonicalize().is_ok_and(|disk| {
        disk.parent().is_some_and(|owner| file_name(owner).starts_with("nvme-subsys"))
    })
}

/// Device-mapper, md and zram devices take bios as they come and never make requests, so they would look idle.
fn refuse_stacked(disk: &Path, text: &str) -> Result<()> {
    let has_scheduler = read(disk, "queue/scheduler").is_some_and(|line| line.contains('['));
    if disk.join("mq").exists() || has_scheduler || has_paths(disk) {
        return Ok(());
    }
    let below: Vec<_> = entries(&disk.join("slaves")).iter().map(|path| file_name(path)).collect();
    let fix = match &below[..] {
        [] => "leave out -d to watch the disks that have one".into(),
        names => format!("watch what lies below it with -d {}", names.join(",")),
    };
    Err(Error::usage(format!("{text} has no request queue; {fix}")))
}

fn read(folder: &Path, file: &str) -> Option<String> {
    Some(fs::read_to_string(folder.join(file)).ok()?.trim().to_owned())
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
