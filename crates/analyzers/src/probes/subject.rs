//! What a probe in programs is about, and so which files it belongs in.

use std::path::Path;

use perfscope_core::{Error, ErrorKind, Notice, Result};
use perfscope_symbols::BuildId;

use super::file::{self, CodeFile, add_distinct};
use super::spec::Place;
use super::target_code::{TargetCode, Wanted};
use super::{Code, ProbeSpec, ResolvedProbe, heap};

#[derive(Debug)]
pub(super) enum Subject {
    /// A place in the file that the user named.
    Named { spec: Box<ProbeSpec>, name: String, wanted: Wanted },
    /// Every allocator, and these files beside the target's.
    Heap(Vec<CodeFile>, heap::Layout),
    /// The mutexes of every Go program.
    GoLocks,
}

/// The files to probe at the start.
#[derive(Debug, Default)]
pub(super) struct Choice {
    /// Those that the target uses come first.
    pub(super) files: Vec<CodeFile>,
    pub(super) used: usize,
    pub(super) notices: Vec<Notice>,
}

impl Subject {
    pub(super) fn named(spec: ProbeSpec, name: String, code: &TargetCode) -> Self {
        let wanted = Wanted::new(&name, &code.roots);
        let is_running =
            code.is_named && !code.pids.is_empty() && code.used.iter().any(|it| wanted.is(it));
        let mapped =
            code.used.iter().filter(|_| is_running).map(|file| file.path.clone()).collect();
        Self::Named { wanted, spec: ProbeSpec { mapped, ..spec }.into(), name }
    }

    pub(super) fn choose(&self, code: &TargetCode) -> Result<Choice> {
        let (mut choice, mut spare) = (Choice::default(), Vec::new());
        match self {
            Self::Heap(given, _) => {
                choice.files.clone_from(&code.used);
                spare.extend(given.iter().chain(&code.foreseen).cloned());
                spare.extend(code.roots.iter().flat_map(heap::installed));
            }
            Self::GoLocks => {
                choice.files.clone_from(&code.used);
                spare.clone_from(&code.foreseen);
            }
            Self::Named { name, wanted, .. } => {
                choice.files.extend(code.used.iter().filter(|file| wanted.is(file)).cloned());
                spare.extend(code.foreseen.iter().filter(|file| wanted.is(file)).cloned());
                if choice.files.is_empty() && spare.is_empty() && code.is_named {
                    let alike = code.used.iter().filter(|file| wanted.resembles(&file.name));
                    choice.files.extend(alike.cloned());
                    choice.notices.extend(choice.files.iter().map(|file| {
                        let own = file.name.display();
                        let text =
                            format!("the target has {own} in place of {name}, so that is probed");
                        Notice::new("probe_other_file", text)
                    }));
                }
                spare.extend(wanted.files.iter().cloned());
                if choice.files.is_empty() && spare.is_empty() {
                    let path = file::find(name)?;
                    let why = path
                        .metadata()
                        .map_or_else(|it| it.to_string(), |_| "it is no regular file".into());
                    return Err(Error::input(format!("cannot read {}: {why}", path.display())));
                }
            }
        }
        choice.used = choice.files.len();
        spare.iter().for_each(|file| _ = add_distinct(&mut choice.files, file));
        Ok(choice)
    }

    /// Whether a run is pointless without a file that the target uses. An allocator that cannot be probed may
    /// be that of a wrapper, or of one process among several.
    pub(super) fn is_needed(&self, file: &CodeFile, code: &TargetCode) -> bool {
        let is_alone = code.used.iter().chain(&code.foreseen).all(|other| other.is(file));
        matches!(self, Self::Named { .. }) || is_alone
    }

    /// Whether a file that the target has mapped may matter, by its name and the low half of its inode number.
    pub(super) fn may_concern(&self, path: &Path, number: u32) -> bool {
        let Self::Named { wanted, .. } = self else { return true };
        wanted.is_named(path) || wanted.files.iter().any(|file| file.number() == number)
    }

    pub(super) fn concerns(&self, file: &CodeFile) -> bool {
        let Self::Named { wanted, .. } = self else { return true };
        wanted.is(file)
    }

    /// Whether the user may well have meant this file too.
    pub(super) fn resembles(&self, path: &Path) -> bool {
        matches!(self, Self::Named { wanted, .. } if wanted.resembles(path))
    }

    /// The places of each of its events in `file`, or `None` if it has no business there.
    pub(super) fn resolve(&self, file: &CodeFile) -> Result<Option<Vec<ResolvedProbe>>> {
        let (spec, wanted, name) = match self {
            Self::Named { spec, wanted, name } => (spec, wanted, name),
            Self::Heap(_, layout) => return heap::resolve(file, *layout),
            Self::GoLocks => return super::go_locks::resolve(file),
        };
        let is_by_number =
            matches!(spec.place, Place::Address(_) | Place::Offset { offset: 1.., .. });
        let is_other_build = |named: &CodeFile| match named.is(file) {
            true => !named.has_content_of(file),
            false => build_of(named).is_none_or(|build| Some(build) != build_of(file)),
        };
        if is_by_number && wanted.files.first().is_some_and(is_other_build) {
            return Err(Error::new(
                ErrorKind::Input,
                format!(
                    "the target runs another build than {name}, in which that address means something else; \
                     if it is meant for that build, name {}",
                    file.path.display()
                ),
            ));
        }
        let code = Code::User(file.path.to_string_lossy().into_owned());
        ResolvedProbe::new(&ProbeSpec { code, ..(**spec).clone() }).map(|probe| Some(vec![probe]))
    }
}

fn build_of(file: &CodeFile) -> Option<BuildId> {
    perfscope_symbols::Binary::open(&file.path).ok()?.build_id()
}
