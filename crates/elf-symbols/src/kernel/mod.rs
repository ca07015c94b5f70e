//! Names in the kernel, its modules and BPF programs.

mod kallsyms;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustc_hash::FxHashMap;

use self::kallsyms::Kallsyms;
use crate::frame::{Detail, Frame, Name};
use crate::location::ModuleId;
use crate::module::ModuleKind;
use crate::notices::Notices;
use crate::process::address_space::{AddressSpace, Region};
use crate::{Binary, BuildId, DebugSearch, Frames, Location, Mapping, Module, Notice};

pub(crate) const IMAGE_NAME: &str = "[kernel.kallsyms]";
/// Reading kallsyms costs the kernel tens of milliseconds.
const REREAD_AFTER: Duration = Duration::from_secs(5);

/// What a lookup needs from the symbolizer.
pub(crate) struct Context<'a> {
    pub(crate) search: &'a DebugSearch,
    pub(crate) expected: &'a FxHashMap<PathBuf, BuildId>,
    pub(crate) notices: &'a mut Notices,
}

pub(crate) struct Kernel {
    live: bool,
    kallsyms_file: Option<PathBuf>,
    pub(crate) recorded_release: Option<String>,
    pub(crate) recorded_kallsyms: Option<Arc<[u8]>>,
    /// A symbol and where it was in the recording: the kernel moves at each boot.
    anchor: Option<(Vec<u8>, u64)>,
    recorded_modules: Vec<RecordedModule>,
    names: Option<Names>,
    /// Begun at a recording's first kernel address, so that the kernel prints its list while the file is read.
    early_read: OnceLock<Option<JoinHandle<io::Result<Kallsyms>>>>,
    image: Module,
    bpf: Module,
    modules: FxHashMap<Vec<u8>, Module>,
    /// A region's offset holds the index of its name in the upper half.
    announced: AddressSpace,
    announced_names: Vec<(u64, Name)>,
    /// The functions that are known by name alone. They are among the announced, with no region.
    named: FxHashMap<Vec<u8>, Location>,
}

struct RecordedModule {
    mapping: Mapping,
    module: Module,
    source: Option<ModuleSource>,
}

enum ModuleSource {
    /// The same module is loaded now, at this address.
    Loaded(u64),
    File(Box<Binary>),
    Missing,
}

#[derive(Default)]
struct Names {
    table: Kallsyms,
    /// Set if `table` is the running kernel's.
    read_at: Option<Instant>,
    /// What to add to an address to get the table's.
    table_shift: u64,
    vmlinux: Option<(Binary, u64)>,
}

impl Kernel {
    pub(crate) fn new(live: bool, kallsyms_file: Option<PathBuf>) -> Self {
        Self {
            live,
            kallsyms_file,
            recorded_release: None,
            recorded_kallsyms: None,
            anchor: None,
            recorded_modules: Vec::new(),
            names: None,
            early_read: OnceLock::new(),
            image: Module::new(
                ModuleKind::Kernel,
                IMAGE_NAME,
                live.then(BuildId::of_kernel).flatten(),
            ),
            bpf: Module::new(ModuleKind::Kernel, "[bpf]", None),
            modules: FxHashMap::default(),
            announced: AddressSpace::default(),
            announced_names: Vec::new(),
            named: FxHashMap::default(),
        }
    }

    /// perf names the image's mapping after a symbol, whose address it puts in the offset.
    pub(crate) fn map(&mut self, mapping: &Mapping) {
        let path = mapping.path().as_os_str().as_encoded_bytes();
        if self.live {
            return;
        }
        if let Some(symbol) = path.strip_prefix(IMAGE_NAME.as_bytes()) {
            self.anchor = (!symbol.is_empty() && mapping.file_offset() != 0)
                .then(|| (symbol.to_vec(), mapping.file_offset()));
            self.image.build_id = mapping.file_build_id().or(self.image.build_id);
            self.names = None;
        } else if let Some(name) = module_name(mapping.path()) {
            let module = Module::new(ModuleKind::Kernel, mapping.path(), mapping.file_build_id())
                .named(&format!("[{name}]"));
            self.recorded_modules.push(RecordedModule {
                mapping: mapping.clone(),
                module,
                source: None,
            });
        }
    }

    pub(crate) fn announce(&mut self, address: u64, len: u32, name: &[u8]) {
        let offset = (self.announced_names.len() as u64) << 32;
        self.announced_names.push((address, Name::new(name)));
        self.announced.insert(Region {
            start: address,
            end: address.saturating_add(len.into()),
            offset,
            module: ModuleId::KERNEL_ANNOUNCED,
        });
    }

    pub(crate) fn function_named(&mut self, name: &[u8]) -> Location {
        *self.named.entry(name.to_vec()).or_insert_with(|| {
            let offset = (self.announced_names.len() as u64) << 32;
            self.announced_names.push((0, Name::new(name)));
            Location { module: ModuleId::KERNEL_ANNOUNCED, offset, version: 0 }
        })
    }

    pub(crate) fn withdraw(&mut self, address: u64) {
        if let Some(&Region { start, end, .. }) = self.announced.region(address) {
            self.announced.remove(start, end);
        }
    }

    #[inline]
    pub(crate) fn locate(&self, address: u64) -> Location {
        self.early_read.get_or_init(|| self.read_early());
        self.announced.locate(address).unwrap_or(Location {
            module: ModuleId::KERNEL,
            offset: address,
            version: 0,
        })
    }

    #[cold]
    fn read_early(&self) -> Option<JoinHandle<io::Result<Kallsyms>>> {
        let is_likely = !self.live
            && !self.has_own_table()
            && self.names.is_none()
            && self.has_running_release();
        let thread = std::thread::Builder::new().name("perfscope-ksyms".into());
        is_likely.then(|| thread.spawn(Kallsyms::of_running_kernel).ok())?
    }

    /// Whether the table was taken in the recording's own boot, so that all its addresses hold.
    fn has_own_table(&self) -> bool {
        self.kallsyms_file.is_some() || self.carried_table().is_some()
    }

    /// A recording that says where its kernel was has surer ways to the names.
    fn carried_table(&self) -> Option<&[u8]> {
        self.recorded_kallsyms.as_deref().filter(|_| self.anchor.is_none())
    }

    fn has_running_release(&self) -> bool {
        self.recorded_release.as_deref().is_some_and(|release| {
            release.as_bytes() == rustix::system::uname().release().to_bytes()
        })
    }

    fn announced_symbol(&self, location: Location) -> Option<(&(u64, Name), u64)> {
        let symbol = self
            .announced_names
            .get((location.offset >> 32) as usize)
            .filter(|_| location.module == ModuleId::KERNEL_ANNOUNCED)?;
        Some((symbol, location.offset & u64::from(u32::MAX)))
    }

    pub(crate) fn address(&self, location: Location) -> u64 {
        self.announced_symbol(location)
            .map_or(location.offset, |((start, _), offset)| start.wrapping_add(offset))
    }

    pub(crate) fn resolve(
        &mut self,
        location: Location,
        detail: Detail,
        context: &mut Context,
    ) -> Option<Frames> {
        if let Some(((_, name), offset)) = self.announced_symbol(location) {
            return Some(Frames::single(Frame::named(name.clone(), offset)));
        }
        let address = location.offset;
        self.load(detail, context);
        if let Some(index) = self.recorded_module_at(address) {
            return self.resolve_in_recorded_module(index, address, context);
        }
        let has_own_table = self.has_own_table();
        let names = self.names.as_mut()?;
        if let Some((vmlinux, shift)) = &mut names.vmlinux {
            let frames = vmlinux.frames(address.wrapping_add(*shift), detail);
            context.notices.extend(vmlinux.take_notices());
            if frames.function().name().is_some() {
                return Some(frames);
            }
        }
        if self.live
            && names.table.find(address).is_none()
            && names.read_at.is_some_and(|at| at.elapsed() > REREAD_AFTER)
        {
            // A module may have been loaded since.
            names.take_running(Kallsyms::of_running_kernel(), context.notices);
        }
        let address = address.wrapping_add(names.table_shift);
        // Modules and BPF programs move apart from the image, so today's say nothing of a recording's.
        let symbol = names
            .table
            .find(address)
            .filter(|symbol| self.live || symbol.module.is_empty() || has_own_table)?;
        Some(Frames::single(Frame::named(Name::new(symbol.name), address - symbol.address)))
    }

    fn recorded_module_at(&self, address: u64) -> Option<usize> {
        self.recorded_modules.iter().rposition(|recorded| {
            (recorded.mapping.start()..recorded.mapping.end()).contains(&address)
        })
    }

    fn resolve_in_recorded_module(
        &mut self,
        index: usize,
        address: u64,
        context: &mut Context,
    ) -> Option<Frames> {
        let (names, RecordedModule { mapping, module, source }) =
            (self.names.as_ref()?, &mut self.recorded_modules[index]);
        let source = source.get_or_insert_with(|| {
            module.build_id =
                module.build_id.or_else(|| context.expected.get(mapping.path()).copied());
            if self.kallsyms_file.is_some() {
                return ModuleSource::Loaded(mapping.start());
            }
            let name = module.name().trim_matches(['[', ']']);
            let is_same = |id: BuildId| {
                BuildId::of_kernel_module(name).is_some_and(|loaded| loaded.matches(&id))
            };
            let loaded = loaded_module_address(name).filter(|_| {
                module.build_id.map_or(names.read_at.is_some(), is_same) && names.read_at.is_some()
            });
            let file = || {
                let (id, search) = (module.build_id?, context.search);
                let by_path = || {
                    mapping
                        .clone()
                        .build_id(id)
                        .file
                        .without_inode()
                        .open_first(search.places(mapping.path()).into_iter(), None)
                        .ok()
                };
                let elf = search.debug_file_by_id(id, context.notices).or_else(by_path)?;
                Some(ModuleSource::File(Box::new(Binary::new(elf, mapping.path(), search.clone()))))
            };
            loaded.map(ModuleSource::Loaded).or_else(file).unwrap_or(ModuleSource::Missing)
        });
        let offset = address - mapping.start();
        match source {
            ModuleSource::Loaded(base) => {
                let address = base.wrapping_add(offset);
                let symbol = names
                    .table
                    .find(address)
                    .filter(|symbol| symbol.module == module.name().as_bytes())?;
                Some(Frames::single(Frame::named(Name::new(symbol.name), address - symbol.address)))
            }
            ModuleSource::File(binary) => Some(binary.frames(offset, Detail::default())),
            ModuleSource::Missing => None,
        }
    }

    pub(crate) fn module(
        &mut self,
        location: Location,
        detail: Detail,
        context: &mut Context,
    ) -> &Module {
        if let Some(((_, name), _)) = self.announced_symbol(location) {
            return if name.raw.starts_with("bpf_") { &self.bpf } else { &self.image };
        }
        self.load(detail, context);
        if let Some(index) = self.recorded_module_at(location.offset) {
            let module = &mut self.recorded_modules[index].module;
            module.build_id =
                module.build_id.or_else(|| context.expected.get(module.path()).copied());
            return module;
        }
        let symbol = self
            .names
            .as_ref()
            .filter(|_| self.live)
            .and_then(|names| names.table.find(location.offset));
        match symbol.map(|symbol| symbol.module).filter(|name| !name.is_empty()) {
            None => &self.image,
            Some(name) => self.modules.entry(name.to_vec()).or_insert_with(|| {
                let name = String::from_utf8_lossy(name);
                Module::new(
                    ModuleKind::Kernel,
                    &*name,
                    BuildId::of_kernel_module(name.trim_matches(['[', ']'])),
                )
            }),
        }
    }

    pub(crate) fn address_of(
        &mut self,
        name: &str,
        detail: Detail,
        context: &mut Context,
    ) -> Option<u64> {
        self.load(detail, context);
        let names = self.names.as_mut()?;
        let in_table = names
            .table
            .named(name.as_bytes())
            .filter(|symbol| self.live || symbol.module.is_empty());
        in_table.map(|symbol| symbol.address.wrapping_sub(names.table_shift)).or_else(|| {
            let (vmlinux, shift) = names.vmlinux.as_mut()?;
            Some(vmlinux.symbol_address(name)?.wrapping_sub(*shift))
        })
    }

    fn load(&mut self, detail: Detail, context: &mut Context) {
        if self.names.is_some() {
            return;
        }
        self.image.build_id =
            self.image.build_id.or_else(|| context.expected.get(Path::new(IMAGE_NAME)).copied());
        let mut names = self.read_table(context);
        let running_anchor =
            || names.table.named(b"_stext").map(|symbol| (symbol.name.to_vec(), symbol.address));
        let anchor = if self.live { running_anchor() } else { self.anchor.clone() };
        if let Some((symbol, address)) = &anchor {
            match names.table.named(symbol) {
                Some(found) => names.table_shift = found.address.wrapping_sub(*address),
                None => names.table = Kallsyms::default(),
            }
        } else if !self.live && !self.has_own_table() && !names.table.is_empty() {
            context.notices.add(Notice::new("kernel_unnamed", "the recording does not say where the kernel was loaded, so kernel frames have no names; record as root, or with kernel.kptr_restrict=0"));
            names.table = Kallsyms::default();
        }
        // vmlinux takes seconds to read, which only source lines or a lack of names are worth.
        if let (Some(id), Some((symbol, address)), true) =
            (self.image.build_id, anchor, detail.lines || names.table.is_empty())
        {
            names.vmlinux = context.search.debug_file_by_id(id, context.notices).and_then(|elf| {
                let path = elf.path.clone();
                let mut vmlinux = Binary::new(elf, &path, context.search.clone());
                let shift =
                    vmlinux.symbol_address(str::from_utf8(&symbol).ok()?)?.wrapping_sub(address);
                Some((vmlinux, shift))
            });
        }
        if !self.live
            && names.table.is_empty()
            && names.vmlinux.is_none()
            && names.read_at.is_none()
        {
            let id =
                self.image.build_id.map_or_else(|| "not recorded".to_owned(), |id| id.to_string());
            context.notices.add(Notice::new("kernel_unnamed", format!(
                "kernel frames have no names: the recording's kernel (build id {id}) is not known to be the running one; add its vmlinux with `perfscope buildid add`"
            )));
        }
        self.names = Some(names);
    }

    fn read_table(&mut self, context: &mut Context) -> Names {
        let mut names = Names::default();
        let is_running = match self.image.build_id {
            Some(id) => BuildId::of_kernel().is_some_and(|running| running.matches(&id)),
            None => self.has_running_release(),
        };
        if let Some(path) = &self.kallsyms_file {
            match fs::read(path) {
                Ok(text) => names.table = Kallsyms::parse(text),
                Err(cause) => context.notices.add(Notice::new(
                    "kernel_unnamed",
                    crate::Error::read(path, cause).to_string(),
                )),
            }
            if names.table.is_empty() {
                context.notices.add(Notice::new(
                    "kernel_unnamed",
                    format!(
                        "{} holds no kernel addresses, so kernel frames have no names",
                        path.display()
                    ),
                ));
            }
        } else if let Some(text) = self.carried_table() {
            names.table = Kallsyms::parse(text.to_vec());
        } else if self.live || is_running {
            let early = self.early_read.get_mut().and_then(|read| read.take()?.join().ok());
            names.take_running(early.unwrap_or_else(Kallsyms::of_running_kernel), context.notices);
        } else if let Some(text) = self.image.build_id.and_then(|id| context.search.kallsyms(id)) {
            names.table = Kallsyms::parse(text);
        }
        names
    }
}

impl Names {
    fn take_running(&mut self, table: io::Result<Kallsyms>, notices: &mut Notices) {
        self.read_at = Some(Instant::now());
        match table {
            Ok(table) if table.is_empty() => notices.add(Notice::new("kernel_unnamed", "/proc/kallsyms hides its addresses, so kernel frames have no names; run as root, or set kernel.kptr_restrict=0 and kernel.perf_event_paranoid=1")),
            Ok(table) => self.table = table,
            Err(cause) => notices.add(Notice::new("kernel_unnamed", format!("cannot read /proc/kallsyms, so kernel frames have no names: {cause}"))),
        }
    }
}

/// `/lib/modules/6.1/kvm-amd.ko.xz` and `[kvm_amd]` are both `kvm_amd`.
fn module_name(path: &Path) -> Option<String> {
    let file = path.file_name()?.to_str()?;
    let name = file
        .strip_prefix('[')
        .and_then(|name| name.strip_suffix(']'))
        .or_else(|| Some(file.split_once(".ko")?.0))?;
    Some(name.replace('-', "_"))
}

fn loaded_module_address(name: &str) -> Option<u64> {
    let module = perfscope_base::proc::modules().into_iter().find(|module| module.2 == name)?;
    Some(module.0).filter(|&address| address != 0)
}
