//! The very files that running processes have mapped, whatever has become of their names.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use perfscope_symbols::Mapping;
use rustc_hash::FxHashSet;

use super::TargetCode;
use crate::probes::file::{CodeFile, Root, add_distinct};

pub(super) fn of_processes(processes: &[(u32, Vec<u32>)]) -> TargetCode {
    let mut code = TargetCode::unknown();
    let (mut seen, mut views) = (FxHashSet::default(), vec![view("self")]);
    for (pid, tids) in processes {
        code.pids.push(*pid);
        // A main thread that has exited shows no mappings, though the others run on.
        let read = |&tid| Some((tid, fs::read(format!("/proc/{tid}/maps")).ok()?));
        let Some((tid, maps)) = tids.iter().filter_map(read).find(|(_, maps)| !maps.is_empty())
        else {
            continue;
        };
        let own = view(&tid.to_string());
        if own.is_some() && !views.contains(&own) {
            views.push(own);
            code.roots.push(Root::Foreign(format!("/proc/{tid}/root").into()));
        }
        for mapping in maps.split(|&byte| byte == b'\n').filter_map(Mapping::from_maps_line) {
            if let Some((_, _, inode)) = mapping.file_inode() {
                let users = code.users.entry(inode as u32).or_default();
                users.extend((users.last() != Some(&tid)).then_some(tid));
            }
            if let Some(id @ (_, _, inode)) = mapping.file_inode()
                && !seen.contains(&id)
                && let addresses = (mapping.start()..mapping.start() + mapping.size())
                && let Some(file) = mapped_file(tid, addresses, mapping.path(), inode)
            {
                seen.insert(id);
                add_distinct(&mut code.used, &file);
            }
        }
    }
    code
}

/// What tells one process's file system from another's.
fn view(process: &str) -> Option<(u64, u64, u64)> {
    let about = |link| fs::metadata(format!("/proc/{process}/{link}")).ok();
    let root = about("root")?;
    Some((about("ns/mnt").map_or(0, |namespace| namespace.ino()), root.dev(), root.ino()))
}

/// The file that thread `tid` has mapped under `name`. Real paths come first, since debug files are looked for
/// beside them. The links in `/proc` lead to a file that is deleted too.
pub(in crate::probes) fn mapped_file(
    tid: u32,
    addresses: Range<u64>,
    name: &Path,
    inode: u64,
) -> Option<CodeFile> {
    let process = PathBuf::from(format!("/proc/{tid}"));
    let open = |path: PathBuf| {
        CodeFile::new(path, name.into()).filter(|file| file.number() == inode as u32)
    };
    let links = [format!("map_files/{:x}-{:x}", addresses.start, addresses.end), "exe".into()];
    let linked = links.into_iter().find_map(|link| open(process.join(link)));
    let inside = process.join("root").join(name.strip_prefix("/").ok()?);
    let mut named = [name.into(), inside].into_iter().filter_map(open);
    let is_better =
        |file: &CodeFile| linked.as_ref().is_none_or(|it| it.is(file) && name.to_str().is_some());
    named.find(is_better).or(linked)
}
