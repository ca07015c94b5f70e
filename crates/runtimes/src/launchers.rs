//! The programs that a command may end up running: through `env`, `sh -c`, a wrapper script or a version manager's shim.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashSet;

/// Launchers such as `env` and `taskset` name their program among their first words.
const WORDS_TRIED: usize = 8;
const MAX_LOOKUPS: usize = 1024;
const MAX_FILES: usize = 128;
const MAX_SCRIPT_BYTES: u64 = 64 << 10;

/// Shows each such program to `is_runtime`, once. Nothing is run.
pub(crate) fn visit(command: &[OsString], is_runtime: &mut dyn FnMut(&Path) -> bool) {
    let mut search = Search { is_runtime, looked_up: FxHashSet::default(), files: Vec::new() };
    for word in command.iter().take(WORDS_TRIED) {
        // A runtime's arguments are its own.
        if search.word(word.as_bytes()) || search.shell_text(word.as_bytes(), Path::new(".")) {
            return;
        }
    }
}

struct Search<'a> {
    is_runtime: &'a mut dyn FnMut(&Path) -> bool,
    looked_up: FxHashSet<PathBuf>,
    /// The device and inode of each file seen, and whether it leads to a runtime.
    files: Vec<([u64; 2], bool)>,
}

/// Each method says whether it has come to a runtime.
impl Search<'_> {
    fn word(&mut self, word: &[u8]) -> bool {
        let path = Path::new(OsStr::from_bytes(word));
        if self.looked_up.len() >= MAX_LOOKUPS || !self.looked_up.insert(path.into()) {
            return false;
        }
        if word.contains(&b'/') {
            self.file(path)
        } else {
            on_path(path).next().is_some_and(|it| self.file(&it))
        }
    }

    fn file(&mut self, path: &Path) -> bool {
        let Some(identity) = program(path) else { return false };
        if let Some(&(_, is_runtime)) = self.files.iter().find(|(other, _)| *other == identity) {
            return is_runtime;
        }
        let place = self.files.len();
        if place >= MAX_FILES {
            return false;
        }
        self.files.push((identity, false));
        let is_runtime = self.shim(path).unwrap_or_else(|| self.content(path));
        self.files[place].1 = is_runtime;
        is_runtime
    }

    fn content(&mut self, path: &Path) -> bool {
        let Some(script) = script(path) else { return (self.is_runtime)(path) };
        let mut lines = script.split(|&byte| byte == b'\n');
        let mut interpreter = lines.next().unwrap_or_default().split(u8::is_ascii_whitespace);
        if interpreter.any(|word| self.word(word)) {
            return true;
        }
        let real = path.canonicalize().unwrap_or_default();
        let folder = real.parent().unwrap_or(path);
        // A wrapper's last lines matter most, and each branch may start another program.
        let code = lines.rev().filter(|line| !line.trim_ascii().starts_with(b"#"));
        code.filter(|line| self.shell_text(line, folder)).count() > 0
    }

    /// pyenv and its kin keep each version in `versions` beside `shims`, and asdf and mise in `installs/TOOL`. Which of
    /// them will run is not worked out, so all count, as does the system's own.
    fn shim(&mut self, path: &Path) -> Option<bool> {
        let root = path.parent().filter(|folder| folder.ends_with("shims"))?.parent()?;
        let name = Path::new(path.file_name()?);
        let tools = entries(root.join("installs")).chain([root.join("versions")]);
        let versions = tools.flat_map(entries).map(|version| version.join("bin").join(name));
        Some(versions.chain(on_path(name)).take(MAX_LOOKUPS).filter(|it| self.file(it)).count() > 0)
    }

    fn shell_text(&mut self, text: &[u8], folder: &Path) -> bool {
        let bare: Vec<u8> = text.iter().copied().filter(|byte| !b"\"'{}".contains(byte)).collect();
        let words = bare.split(|byte| byte.is_ascii_whitespace() || b"`;|&()<>=".contains(byte));
        let found =
            words.filter(|word| !word.is_empty()).filter(|word| self.shell_word(word, folder));
        found.count() > 0
    }

    /// What stands before its first slash is mostly a variable: one of the environment, or the script's own folder.
    fn shell_word(&mut self, word: &[u8], folder: &Path) -> bool {
        let Some(slash) = word.iter().position(|&byte| byte == b'/') else {
            return self.word(word);
        };
        let name =
            word[..slash].strip_prefix(b"$").filter(|name| !name.is_empty() && !name.contains(&0));
        let variable = name.and_then(|name| std::env::var_os(OsStr::from_bytes(name)));
        let mut starts = variable.as_deref().into_iter().chain([folder.as_os_str()]);
        self.word(word)
            || starts.any(|start| self.word(&[start.as_bytes(), &word[slash..]].concat()))
    }
}

/// The device and inode of a file that can be run.
fn program(path: &Path) -> Option<[u64; 2]> {
    let about = path.metadata().ok().filter(|it| it.is_file() && it.mode() & 0o111 != 0)?;
    Some([about.dev(), about.ino()])
}

fn on_path(name: &Path) -> impl Iterator<Item = PathBuf> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let paths: Vec<_> = std::env::split_paths(&folders).map(|folder| folder.join(name)).collect();
    paths.into_iter().filter(|path| program(path).is_some())
}

fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// What follows a script's `#!`.
fn script(path: &Path) -> Option<Vec<u8>> {
    let (mut file, mut mark, mut text) = (File::open(path).ok()?, [0; 2], Vec::new());
    file.read_exact(&mut mark).ok().filter(|()| mark == *b"#!")?;
    file.take(MAX_SCRIPT_BYTES).read_to_end(&mut text).ok().map(|_| text)
}
