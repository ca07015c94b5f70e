//! The code that is probed, with whatever describes it: symbols, DWARF, BTF.

use std::path::{Path, PathBuf};

use perfscope_core::{Error, ErrorKind, Result};
use perfscope_symbols::variables::{KernelTypes, Program};
use perfscope_symbols::{Binary, BuildId, DebugSearch, Function};

use super::file::{self, KernelPath};
use super::kallsyms::Kallsyms;
use super::machine::Machine;
use super::spec::Code;

pub(super) struct Image {
    pub(super) machine: Machine,
    /// A user file, or vmlinux or a module's file where one was found.
    pub(super) binary: Option<Binary>,
    pub(super) program: Option<Program>,
    pub(super) kernel_types: Option<KernelTypes>,
    /// The module that `kernel_types` was read for.
    pub(super) types_module: Option<String>,
    pub(super) module: Option<String>,
    /// `None` for the kernel.
    pub(super) user_path: Option<KernelPath>,
    kallsyms: Option<Kallsyms>,
    has_sought_dwarf: bool,
}

impl Image {
    pub(super) fn open(code: &Code) -> Result<Self> {
        let (path, module) = match code {
            Code::Kernel => (None, None),
            Code::Vmlinux(path) => (Some(PathBuf::from(path)), None),
            Code::Module(name) => {
                let file_name = name.rsplit('/').next().unwrap_or(name);
                let stem = file_name.split(".ko").next().unwrap_or(file_name);
                ((stem != name).then(|| name.into()), Some(stem.replace('-', "_")))
            }
            Code::User(name) => (Some(file::find(name)?), None),
        };
        let mut image = Self::of_file(path.as_deref(), matches!(code, Code::User(_)))?;
        image.module = module;
        Ok(image)
    }

    pub(super) fn of_file(path: Option<&Path>, is_user: bool) -> Result<Self> {
        let binary = path.map(Binary::open).transpose().map_err(Error::input)?;
        Ok(Self {
            machine: binary
                .as_ref()
                .map_or_else(Machine::of_kernel, |b| Machine::of_elf(b.bytes())),
            binary,
            program: None,
            kernel_types: None,
            types_module: None,
            module: None,
            user_path: path.filter(|_| is_user).map(KernelPath::new).transpose()?,
            kallsyms: None,
            has_sought_dwarf: false,
        })
    }

    pub(super) fn is_user(&self) -> bool {
        self.user_path.is_some()
    }

    pub(super) fn title(&self) -> String {
        match (&self.binary, &self.module) {
            (Some(binary), _) => binary.path().display().to_string(),
            (None, Some(module)) => format!("the module {module}"),
            (None, None) => "the kernel".into(),
        }
    }

    pub(super) fn kallsyms(&mut self) -> Result<&Kallsyms> {
        let read = self.kallsyms.take().map_or_else(Kallsyms::read, Ok)?;
        Ok(self.kallsyms.insert(read))
    }

    pub(super) fn loaded_kallsyms(&self) -> Option<&Kallsyms> {
        self.kallsyms.as_ref()
    }

    /// The file's own functions of that name. A PLT stub has the name of another file's.
    pub(super) fn functions_named(&mut self, name: &str) -> Vec<Function> {
        let mut functions =
            self.binary.as_mut().map(|b| b.functions_named(name)).unwrap_or_default();
        functions.retain(|function| !function.raw_name.ends_with("@plt"));
        functions
    }

    /// The names of the functions that have a symbol, sorted.
    pub(super) fn function_names(&mut self) -> Result<Vec<String>> {
        let has_module_file =
            self.module.is_some() && self.binary.is_some() && self.load_dwarf()?;
        let mut names: Vec<String> = match &mut self.binary {
            Some(binary) if self.module.is_none() => {
                let own = binary.functions().into_iter().filter(|f| !f.raw_name.ends_with("@plt"));
                own.map(|f| f.name.split('@').next().unwrap_or_default().to_owned()).collect()
            }
            Some(_) if has_module_file => {
                let functions = self.program.iter().flat_map(Program::module_functions);
                functions.map(|(name, _)| name.into()).collect()
            }
            _ => {
                let module = self.module.clone();
                self.kallsyms()?.functions(module.as_deref()).map(|s| s.name.into()).collect()
            }
        };
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    /// Looks for DWARF, once, and says whether there is any.
    pub(super) fn load_dwarf(&mut self) -> Result<bool> {
        if !std::mem::replace(&mut self.has_sought_dwarf, true) {
            if self.binary.is_none() {
                self.binary = self.find_kernel_file();
            }
            let program = self.binary.as_mut().map(Program::read).transpose();
            self.program = program.map_err(Error::input)?.flatten();
        }
        Ok(self.program.is_some())
    }

    pub(super) fn require_dwarf(&mut self) -> Result<&Program> {
        self.load_dwarf()?;
        let missing = || format!("source lines need DWARF, and {}", self.how_to_get_dwarf());
        self.program.as_ref().ok_or_else(|| Error::new(ErrorKind::Unsupported, missing()))
    }

    /// Completes "... and".
    pub(super) fn how_to_get_dwarf(&self) -> String {
        let title = self.title();
        match (&self.program, self.binary.is_some()) {
            (Some(program), _) if program.is_split() => format!(
                "that of {title} is in .dwo files, which probes do not read: build it without -gsplit-dwarf"
            ),
            (Some(_), _) => format!("that of {title} does not cover this code: build it with -g"),
            (None, true) => format!(
                "{title} has none: build it with -g, install its -dbgsym or -debuginfo package, or set DEBUGINFOD_URLS"
            ),
            (None, false) => format!(
                "none was found for {title}: install linux-image-{}-dbg or kernel-debuginfo, or give the path of {}",
                release(),
                if self.module.is_some() { "the .ko file" } else { "vmlinux" }
            ),
        }
    }

    /// Offsets and registers from another build would give wrong values.
    pub(super) fn check_is_running(&self) -> Result<()> {
        let own = self.binary.as_ref().filter(|_| !self.is_user()).and_then(Binary::build_id);
        match own.zip(self.running_build_id()) {
            Some((own, running)) if !own.matches(&running) => Err(Error::input(format!(
                "{} has the build id {own}, but {running} is running; give the file of that build",
                self.title()
            ))),
            _ => Ok(()),
        }
    }

    fn running_build_id(&self) -> Option<BuildId> {
        self.module.as_deref().map_or_else(BuildId::of_kernel, BuildId::of_kernel_module)
    }

    fn find_kernel_file(&self) -> Option<Binary> {
        let (id, release) = (self.running_build_id()?, release());
        let paths = [
            format!("/usr/lib/debug/boot/vmlinux-{release}"),
            format!("/usr/lib/debug/lib/modules/{release}/vmlinux"),
            format!("/lib/modules/{release}/build/vmlinux"),
            format!("/boot/vmlinux-{release}"),
            "vmlinux".into(),
        ];
        let by_path = paths.iter().filter_map(|path| Binary::open(path).ok());
        by_path
            .into_iter()
            .find(|binary| binary.build_id().is_some_and(|own| own.matches(&id)))
            .or_else(|| Binary::find(id, DebugSearch::default()))
    }

    pub(super) fn no_function(&mut self, name: &str) -> Error {
        let (title, names) = (self.title(), self.function_names().unwrap_or_default());
        let is_variant = |other: &&String| {
            other.strip_prefix(name).is_some_and(|rest| rest.starts_with(['.', '<']))
                || other.strip_suffix(name).is_some_and(|rest| rest.ends_with("::"))
        };
        let close = || {
            let similar = names.iter().filter(|other| other.len().abs_diff(name.len()) <= 3);
            let scored = similar.map(|other| (strsim::osa_distance(name, other), other));
            scored.min().filter(|(distance, _)| *distance <= name.len() / 3 + 1).map(|(_, n)| n)
        };
        let is_imported = self.binary.as_mut().is_some_and(|b| !b.functions_named(name).is_empty());
        let hint = match names.iter().find(is_variant).or_else(close) {
            _ if is_imported => "it calls one in a library, so name that library".into(),
            Some(other) => format!("did you mean '{other}'?"),
            None if self.program.is_some() => "`perfscope probe -F` lists them".into(),
            None => format!(
                "`perfscope probe -F` lists them. Inlined and stripped functions need DWARF, and {}",
                self.how_to_get_dwarf()
            ),
        };
        Error::usage(format!("{title} has no function '{name}'; {hint}"))
    }
}

fn release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}
