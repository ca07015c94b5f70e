//! The runtime of a command or process, found before the run starts, so that its first events have frames too.
//! A wrong guess costs nothing but those: the mappings decide.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use goblin::elf::dynamic::{DT_NEEDED, DT_RPATH, DT_RUNPATH};
use perfscope_core::{Target, TargetTasks};
use perfscope_symbols::Binary;
use rustc_hash::FxHashSet;

use crate::files::{Build, Files, is_wanted_library};
use crate::image::Image;
use crate::launchers;

/// The target's processes that are running already.
pub(crate) fn processes(target: &Target, tasks: &TargetTasks) -> Vec<u32> {
    if target.follows_command() {
        return Vec::new();
    }
    let listed = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = listed.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    pids.filter(|&pid| tasks.has_thread(pid)).chain(target.tids.iter().copied()).collect()
}

/// The inode of each program that has a runtime or links to one, and that runtime.
pub(crate) fn runtimes(
    command: &[OsString],
    pids: &[u32],
    files: &mut Files,
) -> Vec<(u64, Rc<Build>)> {
    let (mut found, mut seen) = (Vec::new(), FxHashSet::default());
    launchers::visit(command, &mut |path| {
        inspect(path, Path::new("/"), files).map(|runtime| found.push(runtime)).is_some()
    });
    found.extend(pids.iter().filter_map(|&pid| of_process(pid, &mut seen, files)));
    found
}

/// `None` too if its program's inode has been `seen`.
fn of_process(pid: u32, seen: &mut FxHashSet<u64>, files: &mut Files) -> Option<(u64, Rc<Build>)> {
    let [program, root] = ["exe", "root"].map(|link| PathBuf::from(format!("/proc/{pid}/{link}")));
    seen.insert(program.metadata().ok()?.ino()).then(|| inspect(&program, &root, files))?
}

fn inspect(path: &Path, root: &Path, files: &mut Files) -> Option<(u64, Rc<Build>)> {
    let (inode, mut binary) = (path.metadata().ok()?.ino(), Binary::open(path).ok()?);
    let build = files.inspect(&mut binary, inode).or_else(|| {
        let library = library(path, root, &Image::new(&mut binary)?)?;
        files.inspect(&mut Binary::open(&library).ok()?, library.metadata().ok()?.ino())
    });
    Some((inode, build?))
}

fn library(program: &Path, root: &Path, image: &Image<'_>) -> Option<PathBuf> {
    let name = image.dynamic_strings(DT_NEEDED).into_iter().find_map(|name| match name {
        // Java's launcher loads its JVM by hand.
        b"libjli.so" => Some(&b"server/libjvm.so"[..]),
        _ => is_wanted_library(name).then_some(name),
    })?;
    let program = program.canonicalize().or_else(|_| program.read_link()).ok()?;
    let (origin, arch) = (program.parent()?.to_string_lossy(), std::env::consts::ARCH);
    let own = |tag| String::from_utf8_lossy(&image.dynamic_strings(tag).join(&b':')).into_owned();
    let folders = [
        own(DT_RPATH),
        std::env::var("LD_LIBRARY_PATH").unwrap_or_default(),
        own(DT_RUNPATH),
        format!("/usr/local/lib:/usr/lib/{arch}-linux-gnu:/usr/lib64:/usr/lib"),
    ];
    let folders = folders.join(":").replace("$ORIGIN", &origin);
    let folders = folders.split(':').filter_map(|folder| folder.strip_prefix('/'));
    folders
        .map(|folder| root.join(folder).join(OsStr::from_bytes(name)))
        .find(|path| path.is_file())
}
