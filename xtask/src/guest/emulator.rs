//! QEMU.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;

use super::Options;
use super::debian::Archive;
use super::kernel::Kernel;
use crate::places;

/// On a busy host the clock source's watchdog would give up the TSC. The rest saves time: the crypto self-tests
/// take seconds, each return thunk costs a look-up of translated code, and closing a tracepoint waits for RCU.
const KERNEL_PARAMETERS: &str = "console=ttyS0 quiet oops=panic panic=-1 tsc=reliable no_timer_check \
    cryptomgr.notests mitigations=off rcupdate.rcu_expedited=1";

/// Without what is slow to emulate: copies by `rep movsb`, a fifth level of page tables, and guarded user access.
const CPU: &str = "max,-erms,-fsrm,-la57,-smap";

/// Debian 12's own QEMU, 7.2, lets one CPU keep its translation of code that another is patching, so a guest soon
/// panics when tracepoints go on and off. The backport runs on the libraries that the installed one has brought.
pub(super) fn fetch() -> Result<Command> {
    let tree = places::cached_folder("qemu", |tree| {
        let packages = ["qemu-system-x86", "qemu-system-data", "seabios"];
        Archive::suite("bookworm-backports")?.unpack(&packages, tree)
    })?;
    let mut qemu = Command::new(tree.join("usr/bin/qemu-system-x86_64"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(tree.join(firmware));
    }
    Ok(qemu)
}

/// How long the virtual CPUs of this QEMU have waited for real ones.
pub(super) fn waited_ns(pid: u32) -> u64 {
    let waited_ns = |thread: fs::DirEntry| {
        let read = |file| fs::read_to_string(thread.path().join(file)).ok();
        read("comm").filter(|name| name.contains("CPU"))?;
        read("schedstat")?.split(' ').nth(1)?.parse::<u64>().ok()
    };
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(waited_ns).sum()
}

pub(super) fn command(
    options: &Options,
    kernel: &Kernel,
    folder: &Path,
    console: &Path,
    share: Option<&Path>,
) -> Result<Command> {
    let escaped = |path: &Path| path.display().to_string().replace(',', ",,");
    let export = |tag: &str, path: &Path, mode: &str| {
        let folder = format!(
            "local,mount_tag={tag},path={},security_model=none,multidevs=remap{mode}",
            escaped(path)
        );
        ["-virtfs".to_owned(), folder]
    };
    let mut qemu = fetch()?;
    qemu.stdin(Stdio::null());
    qemu.args(["-nodefaults", "-no-reboot", "-display", "none", "-nic", "none", "-cpu", CPU]);
    qemu.args(["-accel", "tcg"]);
    if !options.qemu.iter().any(|word| word == "-name") {
        qemu.args(["-name", "guest,debug-threads=on"]);
    }
    qemu.args(["-smp", &options.cpus.to_string(), "-m", &options.memory]);
    qemu.arg("-kernel").arg(kernel.image()).arg("-initrd").arg(folder.join("initramfs"));
    qemu.arg("-append").arg(format!("{KERNEL_PARAMETERS} {}", options.append));
    qemu.arg("-serial").arg(format!("file:{}", console.display()));
    qemu.args(export("root", Path::new("/"), ",readonly=on")).args(export(
        "queue",
        &folder.join("queue"),
        "",
    ));
    qemu.args(share.into_iter().flat_map(|path| export("shared", path, "")));
    qemu.args(["-device", "virtio-serial-pci,id=ports,max_ports=8"]);
    if let Some(milliseconds) = options.disk {
        let latency_ns = u64::from(milliseconds) * 1_000_000;
        qemu.arg("-blockdev").arg(format!(
            "null-co,node-name=vda,size={},read-zeroes=on,latency-ns={latency_ns}",
            1 << 30
        ));
        qemu.args(["-device", "virtio-blk-pci,drive=vda"]);
    }
    // The caller's ports come before ours, so that once `status` has its name they all have.
    qemu.args(&options.qemu);
    for port in ["stdout", "stderr", "status"] {
        qemu.arg("-chardev").arg(format!("file,id={port},path={}", escaped(&folder.join(port))));
        qemu.arg("-device").arg(format!("virtserialport,bus=ports.0,chardev={port},name={port}"));
    }
    Ok(qemu)
}
