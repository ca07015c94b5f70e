//! `/proc`, as the `procfs` crate parses it.
//!
//! That crate takes only UTF-8, and one odd byte in one path would cost a process all its mappings. So such bytes reach
//! it veiled as characters of the private-use area, and [`unveil`] gives them back.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use procfs::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps, Stat, Status};
use procfs::{FromRead, MountEntry, ProcessCGroup, ProcessCGroups};

const VEIL: u32 = 0xf700;
/// Follows each path of a mapping, whose own last spaces would otherwise be trimmed.
const END: char = '\u{f700}';

fn veiled(bytes: &[u8], also: &[u8]) -> String {
    let veil = |&byte: &u8| match byte.is_ascii() && !also.contains(&byte) {
        true => char::from(byte),
        false => char::from_u32(VEIL + u32::from(byte)).unwrap_or_default(),
    };
    bytes.iter().map(veil).collect()
}

/// The bytes that a text from this module stands for.
pub fn unveil(text: &str) -> Vec<u8> {
    text.chars().map(|letter| letter as u8).collect()
}

/// Parses any file that `procfs` knows.
pub fn read<T: FromRead>(path: impl AsRef<Path>) -> io::Result<T> {
    T::from_read(veiled(&fs::read(path)?, b"").as_bytes()).map_err(io::Error::other)
}

/// The `stat` of one thread alone.
pub fn stat(tid: u32) -> io::Result<Stat> {
    read(format!("/proc/{tid}/task/{tid}/stat"))
}

/// The `status` of a thread.
pub fn status(tid: u32) -> io::Result<Status> {
    read(format!("/proc/{tid}/status"))
}

/// The `status` of this process.
pub fn own_status() -> io::Result<Status> {
    read("/proc/self/status")
}

/// A thread's name.
pub fn name(tid: u32) -> Option<Vec<u8>> {
    let mut name = fs::read(format!("/proc/{tid}/comm")).ok()?;
    name.pop_if(|last| *last == b'\n');
    Some(name)
}

/// A process's arguments. Reading them waits for that process's memory.
pub fn arguments(pid: u32) -> Vec<Vec<u8>> {
    let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    line.split(|&byte| byte == 0).map(Vec::from).collect()
}

/// `procfs` would open each of them.
fn numbered_entries(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The id of every process.
pub fn processes() -> Vec<u32> {
    numbered_entries("/proc")
}

/// The ids of a process's threads. Empty if it is gone.
pub fn threads(pid: u32) -> Vec<u32> {
    let folder = format!("/proc/{pid}/task");
    // The kernel cuts a listing short when it comes to a thread that has just exited. The folder has a link for
    // each thread, and two more.
    let links = || fs::metadata(&folder).map_or(0, |about| about.nlink());
    let mut threads = numbered_entries(&folder);
    for _ in 0..8 {
        if threads.len() as u64 + 2 >= links() {
            break;
        }
        threads = numbered_entries(&folder);
    }
    threads
}

/// A process's cgroup in each hierarchy. The paths are veiled.
pub fn cgroups(pid: u32) -> io::Result<Vec<ProcessCGroup>> {
    read(format!("/proc/{pid}/cgroup")).map(|ProcessCGroups(all)| all)
}

/// Every mount that this process sees, and its place.
pub fn mounts() -> io::Result<Vec<(MountEntry, PathBuf)>> {
    let place = |mount: MountEntry| {
        // The one escape that `procfs` leaves in.
        let path = OsString::from_vec(unveil(&mount.fs_file.replace("\\040", " ")));
        (mount, path.into())
    };
    Ok(read::<Vec<MountEntry>>("/proc/self/mounts")?.into_iter().map(place).collect())
}

/// Each loaded module's address, size and name. The address is 0 where it is hidden, and `procfs` leaves it out.
pub fn modules() -> Vec<(u64, u64, String)> {
    let module = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [name, size, _, _, _, address, ..] => {
            Some((crate::parse_number(address)?, size.parse().ok()?, name.to_owned()))
        }
        _ => None,
    };
    fs::read_to_string("/proc/modules").unwrap_or_default().lines().filter_map(module).collect()
}

/// A line of `/proc/PID/maps`.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Region {
    /// Its first address.
    pub start: u64,
    /// Its size in bytes.
    pub len: u64,
    /// Where in the file it starts.
    pub file_offset: u64,
    /// Whether it holds code.
    pub executable: bool,
    /// Whether the process may write to it.
    pub writable: bool,
    /// The file's major and minor device number, and its inode.
    pub inode: Option<(u32, u32, u64)>,
    /// As the kernel's records give it: `//anon` for anonymous memory.
    pub path: Vec<u8>,
}

impl Region {
    fn parse_all(text: &[u8]) -> Vec<Self> {
        text.split(|&byte| byte == b'\n').filter_map(Self::parse).collect()
    }

    /// That of one line.
    pub fn parse(line: &[u8]) -> Option<Self> {
        // It reads a meaning into some paths, and panics on `/SYSV` and on `[stack:`.
        let line = format!("{} {END}", veiled(line.strip_suffix(b"\n").unwrap_or(line), b"/["));
        let MemoryMap { address: (start, end), perms, offset, dev, inode, pathname, .. } =
            MemoryMaps::from_read(line.as_bytes()).ok()?.0.pop()?;
        let MMapPath::Path(path) = pathname else { return None };
        let path = path.to_str()?.strip_suffix(END)?.strip_suffix(' ');
        Some(Self {
            start,
            len: end.checked_sub(start)?,
            file_offset: offset,
            executable: perms.contains(MMPermissions::EXECUTE),
            writable: perms.contains(MMPermissions::WRITE),
            inode: (inode != 0).then_some((dev.0 as u32, dev.1 as u32, inode)),
            path: path.map_or_else(|| b"//anon".into(), unveil),
        })
    }

    /// Whether an address lies in it.
    pub fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.len
    }
}

/// What a process has mapped.
pub fn regions(pid: u32) -> io::Result<Vec<Region>> {
    let mut text = fs::read(format!("/proc/{pid}/maps"))?;
    if text.is_empty() {
        // A main thread that has exited shows no mappings, though the others run on.
        let read = |tid| fs::read(format!("/proc/{pid}/task/{tid}/maps")).ok();
        let others = threads(pid).into_iter().filter(|&tid| tid != pid);
        text = others.filter_map(read).find(|text| !text.is_empty()).unwrap_or_default();
    }
    Ok(Region::parse_all(&text))
}

/// What this process has mapped.
pub fn own_regions() -> Vec<Region> {
    Region::parse_all(&fs::read("/proc/self/maps").unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_its_spaces_and_bytes() {
        for path in [&b"/a b/\xff (deleted)"[..], b"/SYSV", b"[stack:\xc3\xa0", b"/voil\xc3\xa0 "] {
            let line = [b"7f00-7f80 r-xp 00002000 fe:01 99      ", path].concat();
            let region = Region::parse(&line).unwrap();
            assert_eq!((region.start, region.len, region.file_offset), (0x7f00, 0x80, 0x2000));
            assert_eq!((&*region.path, region.inode), (path, Some((254, 1, 99))));
        }
        for line in ["1000-2000 rw-p 00000000 00:00 0 ", "1000-2000 rw-p 00000000 00:00 0"] {
            let region = Region::parse(line.as_bytes()).unwrap();
            assert_eq!((&*region.path, region.executable), (&b"//anon"[..], false));
        }
    }

    #[test]
    fn a_thread_may_have_any_name() {
        let check = || {
            rustix::thread::set_name(c"a) Z \xff:\n").unwrap();
            let tid = rustix::thread::gettid().as_raw_pid() as u32;
            assert_eq!(name(tid).unwrap(), b"a) Z \xff:\n");
            assert_eq!(stat(tid).unwrap().state, 'R');
            assert_eq!(status(tid).unwrap().tgid as u32, std::process::id());
        };
        std::thread::spawn(check).join().unwrap();
    }
}
