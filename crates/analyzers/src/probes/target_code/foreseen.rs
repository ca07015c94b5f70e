//! The files that a command will probably run, from its words, its scripts and its programs' headers.
//!
//! The kernel holds a new program for nobody but its debugger, so a probe that is to see its first
//! instruction must be there beforehand. A file that is foreseen in vain costs a little time at the start.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use perfscope_symbols::{Binary, DebugSearch};
use rustc_hash::{FxHashMap, FxHashSet};

use super::TargetCode;
use crate::probes::altered::Mover;
use crate::probes::file::{CodeFile, Root, add_distinct, folders_in};

/// Past these, a file is probed only once the target has mapped it.
const MAX_FILES: usize = 512;
const MAX_WORDS: usize = 4096;
const MAX_FOLDERS: usize = 32;
const MAX_SCRIPT_BYTES: u64 = 256 << 10;
/// A folder with more entries is no script's own.
const MAX_FOLDER_ENTRIES: usize = 128;

/// A program that has none of these runs no code but its own and its libraries'.
const STARTERS: [&[u8]; 6] = [b"exec", b"fexecve", b"posix_spawn", b"system", b"popen", b"dlopen"];

#[derive(Default)]
struct Search {
    files: Vec<CodeFile>,
    /// How many of `files` have had their libraries added.
    linked: usize,
    /// Scripts and other files that are no code.
    read: Vec<CodeFile>,
    /// Where a relative path may start, and where libraries may be.
    folders: Vec<PathBuf>,
    library_folders: Vec<PathBuf>,
    installed: FxHashMap<OsString, Vec<PathBuf>>,
    words: VecDeque<Vec<u8>>,
    seen: FxHashSet<Vec<u8>>,
    /// Whether some name is put together as the command runs.
    is_computed: bool,
    movers: Vec<&'static Mover>,
}

pub(super) fn of_command(command: &[OsString]) -> TargetCode {
    let mut search = Search { library_folders: folders_in("LD_LIBRARY_PATH"), ..Search::default() };
    search.folders.extend(std::env::current_dir());
    for path in Root::Ours.libraries() {
        search.installed.entry(path.file_name().unwrap_or_default().into()).or_default().push(path);
    }
    let program = command.first().and_then(|name| match name.as_bytes().contains(&b'/') {
        true => CodeFile::at(name.as_ref()),
        false => Root::Ours.program(name),
    });
    program.iter().for_each(|file| search.take(file, true));
    let starts_others = search.files.first().is_none_or(starts_others);
    if !search.files.is_empty() {
        let preloaded = std::env::var_os("LD_PRELOAD").unwrap_or_default();
        let everywhere = fs::read("/etc/ld.so.preload").unwrap_or_default();
        for name in [preloaded.as_bytes(), &everywhere].into_iter().flat_map(words) {
            search.library(OsStr::from_bytes(name).as_ref(), &[], None);
        }
        search.link();
    }
    let used = search.files.len();
    if starts_others {
        command.iter().skip(1).for_each(|word| search.text(word.as_bytes()));
        search.follow_words();
        if search.is_computed {
            search.follow_environment();
        }
        search.link();
        // Every word has been seen by now, so a folder in `LD_LIBRARY_PATH=` counts wherever it stands.
        search.library_folders.extend(search.folders.iter().skip(1).cloned());
        search.linked = 0;
        search.link();
    }
    search.movers.extend(Mover::of_php(&search.files));
    let foreseen = search.files.split_off(used);
    let roots = starts_others.then_some(Root::Ours).into_iter().collect();
    let settings = std::env::vars_os().map(|(name, value)| [name, value].join(OsStr::new("=")));
    for setting in settings.chain([command.join(OsStr::new(" "))]) {
        search.movers.extend(Mover::among(setting.as_bytes()));
    }
    TargetCode {
        used: search.files,
        foreseen,
        roots,
        movers: search.movers,
        ..TargetCode::default()
    }
}

fn open(file: &CodeFile) -> Option<Binary> {
    Binary::open_with(&file.path, DebugSearch::beside_binary()).ok()
}

fn starts_others(program: &CodeFile) -> bool {
    let is_starter = |name: &[u8]| STARTERS.iter().any(|starter| name.starts_with(starter));
    open(program).is_none_or(|binary| match binary.dependencies().interpreter {
        Some(_) => binary.imports(is_starter),
        None => !binary.has_symbol_table() || binary.defines(|name| name.ends_with(b"execve")),
    })
}

/// The runs of bytes that could be a path, in any language.
fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_separator =
        |byte: &u8| byte.is_ascii_whitespace() || b"\"'`=:;,&|<>(){}[]!\0".contains(byte);
    text.split(is_separator).filter(|word| !word.is_empty())
}

impl Search {
    fn text(&mut self, text: &[u8]) {
        self.is_computed |= text.iter().any(|byte| b"$`*".contains(byte));
        // A whole argument may be a path with spaces in it.
        for word in [text].into_iter().filter(|text| text.len() < 4096).chain(words(text)) {
            if self.seen.len() < MAX_WORDS && self.seen.insert(word.into()) {
                self.words.push_back(word.into());
            }
        }
    }

    fn follow_words(&mut self) {
        while let Some(word) = self.words.pop_front() {
            let whole = Path::new(OsStr::from_bytes(&word));
            // What a variable stands for is not known, and is often one of the folders that are.
            let variable = word.iter().rposition(|&byte| byte == b'$').unwrap_or(0);
            let slash = word[variable..].iter().position(|&byte| byte == b'/');
            let tail =
                slash.map(|slash| Path::new(OsStr::from_bytes(&word[variable + slash + 1..])));
            let tail = tail.filter(|_| word.contains(&b'$') || whole.has_root() && !whole.exists());
            let mut paths: Vec<_> =
                self.folders.iter().map(|folder| folder.join(tail.unwrap_or(whole))).collect();
            paths.dedup();
            for path in paths {
                match CodeFile::at(&path) {
                    Some(file) => self.take(&file, true),
                    None => self.add_folder(&path),
                }
            }
            if !word.contains(&b'/') {
                Root::Ours.program(whole.as_ref()).inspect(|file| self.take(file, false));
                self.library(whole, &[], None);
            }
        }
        for folder in self.folders.clone().iter().filter(|_| self.is_computed).collect::<Vec<_>>() {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            let paths: Vec<_> = entries.take(MAX_FOLDER_ENTRIES + 1).map(|it| it.path()).collect();
            for path in paths.iter().filter(|_| paths.len() <= MAX_FOLDER_ENTRIES) {
                CodeFile::at(path).inspect(|file| self.take(file, false));
            }
        }
    }

    /// A script can take what it runs from a variable.
    fn follow_environment(&mut self) {
        for (_, value) in std::env::vars_os().filter(|(name, _)| name != "_") {
            CodeFile::at(value.as_ref()).inspect(|file| self.take(file, false));
        }
        self.follow_words();
    }

    fn add_folder(&mut self, path: &Path) {
        if let Ok(folder) = path.canonicalize()
            && folder.is_dir()
            && !["/proc", "/sys", "/dev"].iter().any(|special| folder.starts_with(special))
            && self.folders.len() < MAX_FOLDERS
            && !self.folders.contains(&folder)
        {
            self.folders.push(folder);
        }
    }

    /// Adds a file of code, or the words of a script. Only what is `named` by its path is read though it is not
    /// executable: a shell may be told to run it.
    fn take(&mut self, file: &CodeFile, is_named: bool) {
        // Reading one of the kernel's own files can block, or consume what it holds. They have no size.
        let Some(about) = file.path.metadata().ok().filter(|about| about.len() > 0) else { return };
        let is_special = ["/proc", "/sys"].iter().any(|folder| file.name.starts_with(folder));
        if is_special || self.files.len().max(self.read.len()) >= MAX_FILES {
            return;
        }
        let mut text = Vec::new();
        let mut read = |bytes| {
            text.clear();
            File::open(&file.path).and_then(|it| it.take(bytes).read_to_end(&mut text)).is_ok()
                && text.starts_with(b"\x7fELF")
        };
        if read(4) {
            add_distinct(&mut self.files, file);
        } else if (is_named || about.permissions().mode() & 0o111 != 0)
            && about.len() <= MAX_SCRIPT_BYTES
            && add_distinct(&mut self.read, file)
            && !read(MAX_SCRIPT_BYTES)
            && !text.contains(&0)
        {
            file.name.parent().filter(|_| is_named).inspect(|folder| self.add_folder(folder));
            let lines = text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
            for line in lines.filter(|line| !line.starts_with(b"#") || line.starts_with(b"#!")) {
                self.movers.extend(Mover::among(line));
                self.text(line);
            }
        }
    }

    /// Adds the loaders and libraries of the files so far, and theirs.
    fn link(&mut self) {
        // A program's folders serve its libraries too.
        let mut inherited = Vec::new();
        while let Some(file) = self.files.get(self.linked).cloned() {
            self.linked += 1;
            let Some(binary) = open(&file) else { continue };
            let (dependencies, origin) =
                (binary.dependencies(), file.name.parent().unwrap_or(&file.name));
            let expand = |folder: &PathBuf| {
                let rest =
                    ["$ORIGIN", "${ORIGIN}"].iter().find_map(|it| folder.strip_prefix(it).ok());
                rest.map_or_else(|| folder.clone(), |rest| origin.join(rest))
            };
            inherited.splice(0..0, dependencies.search_paths.iter().map(expand));
            let is_musl = |loader: &PathBuf| loader.to_string_lossy().contains("ld-musl");
            // musl's loader is its C library too.
            let has_libc = dependencies.interpreter.as_ref().is_some_and(is_musl);
            let needed = dependencies
                .needed
                .iter()
                .filter(|name| !(has_libc && name.to_string_lossy().starts_with("libc.")));
            for name in needed.chain(&dependencies.interpreter) {
                self.library(name, &inherited, Some(&binary));
            }
        }
    }

    /// Adds the library that the loader would take for `user`.
    fn library(&mut self, name: &Path, own_folders: &[PathBuf], user: Option<&Binary>) {
        let paths = if name.as_os_str().as_bytes().contains(&b'/') {
            vec![name.into()]
        } else if name.to_string_lossy().contains(".so") {
            let folders = own_folders.iter().chain(&self.library_folders);
            let installed = self.installed.get(name.as_os_str()).into_iter().flatten().cloned();
            folders.map(|folder| folder.join(name)).chain(installed).collect()
        } else {
            return;
        };
        let kind = |binary: &Binary| (binary.arch(), binary.is_64_bit());
        let fits = |file: &CodeFile| {
            open(file).is_some_and(|library| user.is_none_or(|user| kind(user) == kind(&library)))
        };
        if let Some(file) = paths.iter().filter_map(|path| CodeFile::at(path)).find(fits) {
            self.take(&file, false);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_leads_to_its_programs_through_variables_and_other_scripts() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        fs::create_dir_all(path("deep/bin")).unwrap();
        // Scripts in the environment may name `bin`, and all of a named folder is taken.
        fs::create_dir_all(path("only-in-a-comment")).unwrap();
        fs::write(
            path("start"),
            "#!/bin/sh\n# only-in-a-comment/app\n. \"$(dirname $0)/deep/more.sh\"",
        )
        .unwrap();
        fs::write(path("deep/more.sh"), "LD_PRELOAD=${HERE}/bin/preloaded exec $HERE/bin/app $X")
            .unwrap();
        for name in ["beside", "deep/bin/app", "deep/bin/preloaded", "only-in-a-comment/app"] {
            fs::write(path(name), b"\x7fELF").unwrap();
        }
        let code = of_command(&[path("start").into()]);
        let own =
            code.foreseen.iter().filter_map(|file| file.name.strip_prefix(folder.path()).ok());
        let mut own: Vec<_> = own.map(|name| name.to_str().unwrap()).collect();
        own.sort_unstable();
        assert_eq!(own, ["beside", "deep/bin/app", "deep/bin/preloaded"]);
    }
}
