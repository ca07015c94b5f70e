//! The CPUs that go and come.
//!
//! When a CPU goes offline, as most do for a suspend, the kernel ends for good the events that watch all its tasks
//! or a cgroup. An event on a task survives that, and can even be opened for a CPU that is offline.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};

use crate::CpuSet;

const SYSFS_MAGIC: rustix::fs::FsWord = 0x6265_6572;

#[derive(Debug)]
pub(crate) struct Hotplug {
    online: Vec<Cpu>,
    online_file: File,
    online_text: Vec<u8>,
    /// The kernel's announcements of devices. A suspend makes none, and some containers get none.
    pub(super) announcements: Option<OwnedFd>,
}

/// sysfs makes a CPU's `topology` folder anew each time that it comes online. So its inode shows an
/// absence that fell between two looks.
#[derive(Debug)]
struct Cpu {
    id: u32,
    folder: CString,
    inode: Option<u64>,
}

impl Cpu {
    fn new(id: u32) -> Self {
        let folder = format!("/sys/devices/system/cpu/cpu{id}/topology");
        let folder = CString::new(folder).unwrap_or_default();
        Self { id, inode: inode(&folder), folder }
    }
}

impl Hotplug {
    /// `None` under a container's stand-in for sysfs, whose changes say nothing of the kernel's events.
    pub(crate) fn new(online: &CpuSet) -> Option<Self> {
        let online_file = File::open(CpuSet::ONLINE_PATH).ok()?;
        (rustix::fs::fstatfs(&online_file).ok()?.f_type == SYSFS_MAGIC).then_some(())?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(KOBJECT_UEVENT));
        let from_kernel = |socket: &OwnedFd| bind(socket, &SocketAddrNetlink::new(0, 1)).is_ok();
        Some(Self {
            online: online.iter().map(Cpu::new).collect(),
            online_file,
            online_text: Vec::new(),
            announcements: socket.ok().filter(from_kernel),
        })
    }

    pub(super) fn online(&self) -> CpuSet {
        self.online.iter().map(|cpu| cpu.id).collect()
    }

    /// The CPUs that have left since the last look and those that have come; one can be among both. Only a
    /// `thorough` look finds an unannounced return. It allocates nothing while nothing changes.
    pub(super) fn look(&mut self, thorough: bool) -> Option<(CpuSet, CpuSet)> {
        let mut buffer = [0; 4096];
        let mut is_announced = false;
        while let Some(Ok(len)) =
            self.announcements.as_ref().map(|socket| rustix::io::read(socket, &mut buffer))
        {
            is_announced |= buffer[..len].starts_with(b"online@/devices/system/cpu/");
        }
        let len = self.online_file.read_at(&mut buffer, 0).ok()?;
        let has_returned = |cpu: &Cpu| inode(&cpu.folder) != cpu.inode;
        if buffer[..len] == self.online_text
            && !((thorough || is_announced) && self.online.iter().any(has_returned))
        {
            return None;
        }
        self.online_text = buffer[..len].to_vec();
        let now: CpuSet = str::from_utf8(&self.online_text).ok()?.parse().ok()?;
        let left = self.online.extract_if(.., |cpu| !now.contains(cpu.id) || has_returned(cpu));
        let left = left.map(|cpu| cpu.id).collect();
        let stayed = self.online();
        let came: CpuSet = now.iter().filter(|&cpu| !stayed.contains(cpu)).collect();
        self.online.extend(came.iter().map(Cpu::new));
        Some((left, came))
    }
}

fn inode(path: &CStr) -> Option<u64> {
    rustix::fs::stat(path).ok().map(|about| about.st_ino)
}

/// The CPUs that are offline and could come online at any time. Those of a disabled SMT could not.
pub(super) fn spare_cpus(online: &CpuSet) -> CpuSet {
    let smt = std::fs::read("/sys/devices/system/cpu/smt/control").unwrap_or_default();
    let present = CpuSet::listed("present").filter(|_| !smt.ends_with(b"off\n"));
    present.unwrap_or_default().iter().filter(|&cpu| !online.contains(cpu)).collect()
}
