//! Programs whose code in memory is not the code in their file.
//!
//! The kernel ties a probe to a file. It sets none in a copy, takes a breakpoint that was copied for the program's own,
//! which is fatal, and runs the file's instruction in place of one that the program has patched.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use perfscope_base::proc::{self, Region};
use perfscope_core::{Error, ErrorKind, Result};
use perfscope_symbols::{Binary, DebugSearch};
use perfscope_tracefs::Probe;

use super::file::{CodeFile, folders_in};
use super::target_code::TargetCode;

/// The kernel's breakpoint: `brk #5` or `int3`.
const TRAP: &[u8] = if cfg!(target_arch = "aarch64") { &[0xa0, 0, 0x20, 0xd4] } else { &[0xcc] };
/// No instruction is longer.
const WINDOW: usize = 16;

/// A setting with which a program moves its own code to huge pages as it starts.
#[derive(Debug)]
pub(super) struct Mover {
    words: &'static str,
    /// What the names of the files that it moves hold. With nothing, it moves any program.
    file: Option<&'static str>,
}

const MOVERS: [Mover; 5] = [
    Mover { words: "--use-largepages", file: Some("node") },
    Mover { words: "--use_largepages", file: Some("node") },
    Mover { words: "opcache.huge_code_pages", file: Some("php") },
    Mover { words: "HUGETLB_ELFMAP", file: None },
    Mover { words: "liblppreload.so", file: None },
];
/// Any other value counts as on, as does one that is not known until the command runs.
const OFF: [&str; 5] = ["0", "off", "no", "none", "false"];
/// Where distributions and PHP's own images keep its settings. Those below `/etc` may have a version in their name.
const PHP_FOLDERS: [&str; 2] = ["/etc", "/usr/local/etc"];
/// As far down as `php/8.2/fpm/conf.d/10-opcache.ini`.
const PHP_DEPTH: u32 = 4;
const MAX_INI_BYTES: u64 = 1 << 20;

impl Mover {
    /// Those that a command line, a variable, or a line of a script or of an ini file turns on.
    pub(super) fn among(text: &[u8]) -> impl Iterator<Item = &'static Self> {
        let is_comment = text.trim_ascii_start().starts_with(b";");
        MOVERS.iter().filter(move |mover| !is_comment && mover.is_on_in(text))
    }

    fn is_on_in(&self, text: &[u8]) -> bool {
        memchr::memmem::find_iter(text, self.words).any(|at| {
            let rest = text[at + self.words.len()..].iter();
            let value = rest.skip_while(|byte| b" \t=\"'".contains(byte));
            let value: Vec<u8> =
                value.take_while(|it| it.is_ascii_alphanumeric()).copied().collect();
            !OFF.iter().any(|off| value.eq_ignore_ascii_case(off.as_bytes()))
        })
    }

    /// Those in the ini files that PHP reads unasked, if it is among `files`.
    pub(super) fn of_php(files: &[CodeFile]) -> Vec<&'static Self> {
        let mut found = Vec::new();
        if files.iter().any(|file| holds(file.file_name(), "php")) {
            let usual = PHP_FOLDERS.iter().flat_map(fs::read_dir).flatten().flatten();
            let usual = usual.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"php"));
            let named = ["PHPRC", "PHP_INI_SCAN_DIR"].into_iter().flat_map(folders_in);
            for path in usual.map(|entry| entry.path()).chain(named) {
                Self::add_from_inis(&path, PHP_DEPTH, &mut found);
            }
        }
        found
    }

    fn add_from_inis(path: &Path, depth: u32, found: &mut Vec<&'static Self>) {
        let is_ini = path.extension().is_some_and(|it| it == "ini")
            && path.metadata().is_ok_and(|about| about.is_file() && about.len() <= MAX_INI_BYTES);
        if is_ini {
            let text = fs::read(path).unwrap_or_default();
            found.extend(text.split(|&byte| byte == b'\n').flat_map(Self::among));
        } else if depth > 0 {
            for entry in fs::read_dir(path).into_iter().flatten().flatten() {
                Self::add_from_inis(&entry.path(), depth - 1, found);
            }
        }
    }

    fn moves(&self, file: &CodeFile) -> bool {
        self.file.map_or(!holds(file.file_name(), ".so"), |part| holds(file.file_name(), part))
    }
}

fn holds(text: &[u8], part: &str) -> bool {
    memchr::memmem::find(text, part.as_bytes()).is_some()
}

/// The places of a probe in one file.
#[derive(Debug)]
pub(super) struct Breakpoints {
    path: PathBuf,
    file: File,
    /// As [`CodeFile::number`] gives it.
    pub(super) number: u32,
    offsets: Vec<u64>,
}

impl Breakpoints {
    pub(super) fn of<'a>(places: impl IntoIterator<Item = &'a Probe>) -> Vec<Self> {
        let mut places: Vec<_> = places.into_iter().filter_map(Probe::file_and_offset).collect();
        places.sort_unstable();
        places.dedup();
        let in_file = |places: &[(&Path, u64)]| {
            let (path, file) = (places[0].0.into(), File::open(places[0].0).ok()?);
            let number = file.metadata().ok()?.ino() as u32;
            Some(Self { path, file, number, offsets: places.iter().map(|it| it.1).collect() })
        };
        places.chunk_by(|one, next| one.0 == next.0).filter_map(in_file).collect()
    }

    /// Fails if a running process of the target has moved or patched this code.
    fn check_running(&self, code: &TargetCode) -> Result<()> {
        for &tid in code.users.get(&self.number).into_iter().flatten() {
            let mut regions = proc::regions(tid).unwrap_or_default();
            regions.retain(|region| {
                region.executable && region.inode.is_some_and(|it| it.2 as u32 == self.number)
            });
            let (Some(first), Ok(memory)) =
                (regions.first(), File::open(format!("/proc/{tid}/mem")))
            else {
                continue;
            };
            let refuse = |offset: u64, what: &str| {
                let name = String::from_utf8_lossy(&first.path);
                let text = format!(
                    "process {tid} {what} (offset {offset:#x} in {name}); sample it with `perfscope profile`, \
                     or probe a function that it has left alone"
                );
                Err(Error::new(ErrorKind::Unsupported, text))
            };
            for &offset in &self.offsets {
                let holds = |region: &&Region| offset.wrapping_sub(region.file_offset) < region.len;
                let mut holders = regions.iter().filter(holds).peekable();
                if holders.peek().is_none() {
                    return refuse(offset, "runs a copy of that code, where no probe can fire");
                }
                for region in holders {
                    if region.writable {
                        return refuse(offset, "has made that code writable, so no probe can fire");
                    }
                    if self.is_patched(
                        &memory,
                        region.start + (offset - region.file_offset),
                        offset,
                    ) {
                        return refuse(offset, "has patched that code, and a probe would undo it");
                    }
                }
            }
        }
        Ok(())
    }

    /// Where `memory` first departs from the file. A breakpoint is no departure: it may be another tracer's.
    fn departure(&self, memory: &File, address: u64, offset: u64) -> Option<usize> {
        let (mut now, mut original) = ([0; WINDOW], [0; WINDOW]);
        let len = memory.read_at(&mut now, address).ok()?;
        let len = len.min(self.file.read_at(&mut original, offset).ok()?);
        let mut pairs = now[..len].chunks(TRAP.len()).zip(original[..len].chunks(TRAP.len()));
        pairs.position(|(now, original)| now != original && now != TRAP).map(|at| at * TRAP.len())
    }

    fn is_patched(&self, memory: &File, address: u64, offset: u64) -> bool {
        let len = || {
            let binary = Binary::open_with(&self.path, DebugSearch::beside_binary()).ok()?;
            binary.instruction_len(binary.address_of_offset(offset)?)
        };
        self.departure(memory, address, offset).is_some_and(|at| at < len().unwrap_or(WINDOW))
    }

    /// Takes our breakpoints out of a copy that now stands at `addresses`, where the file was from `file_offset` on.
    /// Says whether there were any. They would kill the process, even long after the run.
    pub(super) fn clear_copy(&self, pid: u32, addresses: &Range<u64>, file_offset: u64) -> bool {
        let Ok(memory) = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))
        else {
            return false;
        };
        let clear = |&offset: &u64| {
            let address = addresses.start.checked_add(offset.checked_sub(file_offset)?)?;
            let (mut now, mut original) = ([0; TRAP.len()], [0; TRAP.len()]);
            addresses.contains(&address).then_some(())?;
            memory.read_exact_at(&mut now, address).ok()?;
            self.file.read_exact_at(&mut original, offset).ok()?;
            let is_ours = now == TRAP && self.departure(&memory, address, offset).is_none();
            is_ours.then(|| memory.write_all_at(&original, address))
        };
        self.offsets.iter().filter_map(clear).count() > 0
    }
}

/// Fails if probing `file` at `places` would harm the target or count nothing, since the target alters that code.
pub(super) fn check<'a>(
    file: &CodeFile,
    places: impl IntoIterator<Item = &'a Probe>,
    code: &TargetCode,
) -> Result<()> {
    let is_bolted = || {
        let binary = Binary::open_with(&file.path, DebugSearch::beside_binary());
        binary.is_ok_and(|binary| binary.defines(|name| name == b"__bolt_hugify_self"))
    };
    let cause = match code.movers.iter().find(|mover| mover.moves(file)) {
        Some(mover) => mover.words,
        None if is_bolted() => "BOLT's -hugify",
        None => return Breakpoints::of(places).iter().try_for_each(|it| it.check_running(code)),
    };
    let name = file.name.display();
    Err(Error::new(
        ErrorKind::Unsupported,
        format!(
            "with {cause}, {name} copies its own code as it starts, and a probe in the copy would kill it; \
             run it without that, or sample it with `perfscope profile`"
        ),
    ))
}
