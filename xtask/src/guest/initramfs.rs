//! The guest's first file system: busybox, the modules that reach the host, and two scripts.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use perfscope_testkit::need;

use super::kernel::Kernel;

/// Those that a kernel has built in are simply not found.
const BOOT_MODULES: [&str; 6] =
    ["virtio_pci", "virtio_console", "virtio_blk", "9pnet_virtio", "9p", "overlay"];

/// `settings` is read by `init.sh`, and `job` by `session.sh`.
pub(super) fn build(kernel: &Kernel, settings: &str, job: &str) -> Result<Vec<u8>> {
    let busybox = need::which("busybox").context("busybox is missing; run cargo xtask setup")?;
    let mut archive = Cpio::default();
    archive.file("busybox", &fs::read(&busybox)?);
    archive.file("init", include_bytes!("init.sh"));
    archive.file("session", include_bytes!("session.sh"));
    archive.file("settings", settings.as_bytes());
    archive.file("job", job.as_bytes());

    let index = fs::read_to_string(kernel.modules().join("modules.dep"))?;
    for (position, module) in load_order(&index, &BOOT_MODULES).into_iter().enumerate() {
        let path = kernel.modules().join(module);
        let image = if module.ends_with(".xz") {
            let output = Command::new(&busybox).arg("xzcat").arg(&path).output()?;
            ensure!(output.status.success(), "cannot decompress {}", path.display());
            output.stdout
        } else {
            fs::read(path)?
        };
        archive.file(&format!("{position:02}.ko"), &image);
    }
    Ok(archive.finish())
}

/// The files of `wanted` and of what they need, each after its needs.
fn load_order<'a>(modules_dep: &'a str, wanted: &[&str]) -> Vec<&'a str> {
    let needs = |file: &str| {
        let line = modules_dep.lines().find_map(|line| line.strip_prefix(file)?.strip_prefix(':'));
        line.unwrap_or_default().split_whitespace()
    };
    let mut files = Vec::new();
    for file in modules_dep.lines().filter_map(|line| line.split(':').next()) {
        if file
            .rsplit('/')
            .next()
            .and_then(|name| name.split('.').next())
            .is_some_and(|name| wanted.contains(&name))
        {
            files.extend(needs(file).chain([file]));
        }
    }
    // Each line lists indirect needs too, so a module has more of them than anything it needs.
    files.sort_by_cached_key(|file| (needs(file).count(), *file));
    files.dedup();
    files
}

/// An archive in the "newc" format, of executable files in its top folder.
#[derive(Default)]
struct Cpio {
    bytes: Vec<u8>,
    inodes: usize,
}

impl Cpio {
    fn file(&mut self, name: &str, content: &[u8]) {
        self.inodes += 1;
        self.bytes.extend(b"070701");
        // Inode, mode, user, group, links, time, size, four device numbers, name size, checksum.
        for field in
            [self.inodes, 0o100_755, 0, 0, 1, 0, content.len(), 0, 0, 0, 0, name.len() + 1, 0]
        {
            self.bytes.extend(format!("{field:08x}").bytes());
        }
        for part in [format!("{name}\0").as_bytes(), content] {
            self.bytes.extend(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
    }

    fn finish(mut self) -> Vec<u8> {
        self.file("TRAILER!!!", &[]);
        self.bytes
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn modules_load_after_what_they_need() {
        let index = "fs/9p.ko.xz: fs/netfs.ko.xz net/9pnet.ko.xz\nnet/9pnet.ko.xz: fs/netfs.ko.xz\nfs/netfs.ko.xz:\nx/other.ko:\n";
        assert_eq!(
            super::load_order(index, &["9p", "builtin"]),
            ["fs/netfs.ko.xz", "net/9pnet.ko.xz", "fs/9p.ko.xz"]
        );
    }
}
