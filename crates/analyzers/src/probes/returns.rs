//! The returns of user functions, found in their code.
//!
//! The kernel's own return probe rewrites the return address, which aborts exceptions and sends
//! coroutines astray. These are ordinary breakpoints: on each return instruction, and where a function
//! ends in a jump, on that jump and in the functions that it leads to.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use perfscope_core::calls::{field, step};
use perfscope_core::{Error, ErrorKind, Result};
use perfscope_symbols::{Binary, Destination, Jump};
use rustc_hash::{FxHashMap, FxHashSet};

use super::file::KernelPath;
use super::image::Image;
use super::sites::{Site, Sites};
use super::target_code::TargetCode;

/// The most functions that one may lead to by jumps.
const MAX_FOLLOWED: usize = 256;

/// The number of a file, and the address that some code of it is entered at.
type Key = (usize, u64);

/// How the code at a [`Key`] ends.
struct Piece {
    returns: Vec<u64>,
    tails: Vec<Tail>,
}

struct Tail {
    jump: Jump,
    targets: Vec<Key>,
    /// The versions of an IFUNC. Only one is in use, so one that cannot be followed is passed over.
    versions: Vec<Key>,
    /// Why no list of its targets can be made.
    blindness: Option<String>,
}

/// One breakpoint of a return probe.
#[derive(Debug)]
pub(super) struct ReturnPlace {
    /// In the kernel's words.
    pub(super) location: String,
    /// Which function it serves, counted in the order in which they were added.
    pub(super) root: usize,
    /// Whether it is in another file than that function.
    pub(super) is_elsewhere: bool,
    /// The fields that it needs beside the values.
    pub(super) arguments: Vec<String>,
}

/// The functions whose returns make one event.
///
/// Give each of its [`places`](Self::places) an ordinary probe with the same values, such as
/// [`Machine::result`](super::machine::Machine::result). A live source then delivers one sample for
/// each return, whose [`Call`](perfscope_core::calls::Call) names the function.
#[derive(Default)]
pub(super) struct Returns {
    files: Vec<((u64, u64), Image)>,
    /// The files that an imported function may be in, by the number of the file that imports it.
    libraries: FxHashMap<usize, Vec<usize>>,
    /// The files that the target maps, if they are known.
    mapped: Vec<PathBuf>,
    pieces: FxHashMap<Key, Result<Rc<Piece>, String>>,
    /// Each function, then all that it leads to.
    roots: Vec<Vec<Key>>,
    takes_blind_jumps: bool,
}

impl Returns {
    /// A jump into another file is followed into any of `mapped`, or into the libraries that the loader would choose.
    pub(super) fn among(mapped: Vec<PathBuf>) -> Self {
        Self { mapped, ..Self::default() }
    }

    /// Takes functions that jump through a pointer too. Such a call's return is seen if the pointer
    /// leads to another of the functions, and is otherwise counted as lost.
    pub(super) fn with_blind_jumps(self, takes_blind_jumps: bool) -> Self {
        Self { takes_blind_jumps, ..self }
    }

    /// Adds the function at `address` in the file at `path`, or says why its returns cannot all be found.
    pub(super) fn add(&mut self, path: &Path, address: u64) -> Result<()> {
        let root = (self.open(path)?, address);
        let followed = self.followed_from(root, true);
        self.roots.push(followed.map_err(|why| Error::new(ErrorKind::Unsupported, why))?);
        Ok(())
    }

    /// The names of the functions that are probed only because a jump leads to them.
    pub(super) fn bystanders(&mut self) -> Vec<String> {
        let asked: FxHashSet<_> = self.roots.iter().map(|keys| keys[0]).collect();
        let others: Vec<_> =
            self.roots.concat().into_iter().filter(|key| !asked.contains(key)).collect();
        let mut names: Vec<_> = others.into_iter().map(|key| self.name(key)).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// Whether no function has a return to probe.
    pub(super) fn never_come(&self) -> bool {
        let is_endless = |key| self.known(key).returns.is_empty() && !self.is_blind(key);
        self.roots.iter().flatten().all(is_endless)
    }

    /// Whether some function ends in a jump.
    pub(super) fn has_jumps(&self) -> bool {
        self.roots.iter().any(|keys| !self.known(&keys[0]).tails.is_empty())
    }

    /// The breakpoints, and the paths that their locations need until the kernel has them.
    pub(super) fn places(mut self) -> Result<(Vec<ReturnPlace>, Vec<KernelPath>)> {
        let sites = self.sites();
        let Some(machine) = self.files.first().map(|(_, image)| image.machine) else {
            return Ok(Default::default());
        };
        let mut places = Vec::new();
        for ((&(file, address), site), arguments) in
            sites.0.iter().zip(sites.arguments(machine, field::RETURN_ADDRESS))
        {
            let location = self.files[file].1.user_location(address)?;
            let is_elsewhere = file != self.roots[site.root][0].0;
            places.push(ReturnPlace { location, root: site.root, is_elsewhere, arguments });
        }
        Ok((places, self.files.into_iter().filter_map(|(_, image)| image.user_path).collect()))
    }

    fn sites(&mut self) -> Sites {
        let asked = self.roots.iter().enumerate().map(|(root, keys)| (keys[0], root));
        let led_to = self
            .roots
            .iter()
            .enumerate()
            .flat_map(|(root, keys)| keys.iter().map(move |&key| (key, root)));
        let mut seen = FxHashSet::default();
        let all: Vec<_> = asked.chain(led_to).filter(|(key, _)| seen.insert(*key)).collect();
        let tails = all.iter().flat_map(|(key, _)| &self.known(key).tails);
        let targets: FxHashSet<_> =
            tails.flat_map(|tail| tail.targets.iter().chain(&tail.versions)).copied().collect();
        let any_is_target = all.iter().any(|(key, _)| self.is_blind(key));
        let mut sites = Sites::default();
        for &(key @ (file, function), root) in &all {
            let convention = self.files[file].1.convention(function);
            let mut like = Site { function, root, convention, ..Site::default() };
            like.step = if self.roots[root][0] == key { step::OWN } else { 0 };
            if any_is_target || targets.contains(&key) {
                like.step |= step::TARGET;
                match self.arrival(key) {
                    Some(address) => _ = sites.add(file, address, &like, step::ARRIVE),
                    None => like.step |= step::UNANNOUNCED,
                }
            }
            let Ok(piece) = self.piece(key) else { continue };
            for &address in &piece.returns {
                sites.add(file, address, &like, step::RETURN);
            }
            for Tail { jump, .. } in &piece.tails {
                let kind = match jump.to {
                    Destination::Address(to) if self.binary(file).is_function_start(to) => 0,
                    Destination::Address(_) => step::MIDWAY,
                    _ => step::UNCERTAIN,
                };
                sites.add_jump(file, jump, &like, kind);
            }
        }
        // An event needs a place, though it never occurs.
        if let Some(&(key @ (file, function), root)) = all.first().filter(|_| sites.0.is_empty())
            && let Ok(entry) = self.binary(file).entry(key.1)
        {
            sites.add(file, entry.address, &Site { function, root, ..Site::default() }, 0);
        }
        sites
    }

    /// The instruction that runs once as the function at `key` begins, if there is one.
    fn arrival(&mut self, (file, address): Key) -> Option<u64> {
        let binary = self.binary(file);
        let entry = binary.entry(address).ok().filter(|entry| entry.restarts.is_empty())?;
        binary.is_function_start(address).then_some(entry.address)
    }

    /// `start`, then all that it leads to.
    fn followed_from(&mut self, start: Key, is_root: bool) -> Result<Vec<Key>, String> {
        let convention = self.files[start.0].1.convention(start.1);
        let (mut keys, mut next) = (vec![start], 0);
        while let Some(&key) = keys.get(next) {
            next += 1;
            let piece = self.piece(key).and_then(|piece| {
                let is_tolerant = self.takes_blind_jumps || !is_root;
                let blindness = piece.tails.iter().find_map(|tail| tail.blindness.clone());
                match blindness.filter(|_| !is_tolerant) {
                    Some(why) => Err(why),
                    None if self.files[key.0].1.convention(key.1) == convention => Ok(piece),
                    None => Err("that has another calling convention".into()),
                }
            });
            let piece = piece.map_err(|why| match key == start {
                true => why,
                false => format!("it jumps on to {}, and {why}", self.name(key)),
            })?;
            for tail in &piece.tails {
                let mut targets = tail.targets.clone();
                for &version in tail.versions.iter().filter(|_| is_root) {
                    targets.extend(self.followed_from(version, false).unwrap_or_default());
                }
                for target in targets {
                    keys.extend((!keys.contains(&target)).then_some(target));
                }
            }
            if keys.len() > MAX_FOLLOWED {
                return Err(format!("its jumps lead on to more than {MAX_FOLLOWED} functions"));
            }
        }
        Ok(keys)
    }

    fn piece(&mut self, key @ (file, address): Key) -> Result<Rc<Piece>, String> {
        if let Some(known) = self.pieces.get(&key) {
            return known.clone();
        }
        let endings = self.binary(file).endings(address).map_err(|why| why.to_string());
        let piece = endings.map(|endings| {
            let tails = endings.jumps.into_iter().map(|jump| self.tail(file, jump)).collect();
            Rc::new(Piece { returns: endings.returns, tails })
        });
        self.pieces.insert(key, piece.clone());
        piece
    }

    fn tail(&mut self, file: usize, jump: Jump) -> Tail {
        let (mut targets, mut resolvers) = (Vec::new(), Vec::new());
        let what = match &jump.to {
            Destination::Address(address) => {
                targets.push((file, *address));
                String::new()
            }
            Destination::Chosen(resolver) => {
                resolvers.push((file, *resolver));
                "to a function that is chosen at run time".into()
            }
            Destination::Import(name) | Destination::WeakImport(name) => {
                for library in self.libraries_of(file) {
                    for function in self.files[library].1.functions_named(name) {
                        let list = if function.is_indirect { &mut resolvers } else { &mut targets };
                        list.push((library, function.address));
                    }
                }
                format!("to {name}, whose code was not found")
            }
            _ => "through a pointer, which may lead anywhere".into(),
        };
        let versions_of = |(file, resolver): Key| {
            self.binary(file).versions(resolver).into_iter().map(move |version| (file, version))
        };
        let versions: Vec<_> = resolvers.into_iter().flat_map(versions_of).collect();
        // Code tests whether a weak function exists before it jumps there.
        let is_blind = targets.is_empty()
            && versions.is_empty()
            && !matches!(jump.to, Destination::WeakImport(_));
        let blindness = is_blind.then(|| {
            let place = self.files[file].1.spot(jump.address, None).describe();
            format!("{place} jumps {what}. Probe that jump, or the function that it leads to")
        });
        Tail { jump, targets, versions, blindness }
    }

    /// Any file that defines a name may be the one that the loader chose. To probe them all does no harm.
    fn libraries_of(&mut self, file: usize) -> Vec<usize> {
        if !self.libraries.contains_key(&file) {
            let paths = match &self.mapped[..] {
                [] => TargetCode::loaded_with(self.binary(file).path()),
                mapped => mapped.to_vec(),
            };
            let mut numbers: Vec<_> =
                paths.iter().filter_map(|path| self.open(path).ok()).collect();
            numbers.extend((!numbers.contains(&file)).then_some(file));
            numbers.retain(|&other| self.files[other].1.machine == self.files[file].1.machine);
            self.libraries.insert(file, numbers);
        }
        self.libraries[&file].clone()
    }

    fn open(&mut self, path: &Path) -> Result<usize> {
        let file = path
            .metadata()
            .map_err(|cause| Error::io(format!("open {}", path.display()), cause))?;
        let identity = (file.dev(), file.ino());
        if let Some(number) = self.files.iter().position(|(other, _)| *other == identity) {
            return Ok(number);
        }
        self.files.push((identity, Image::of_file(Some(path), true)?));
        Ok(self.files.len() - 1)
    }

    fn binary(&mut self, file: usize) -> &mut Binary {
        self.files[file].1.binary.as_mut().expect("an image that was opened by its path has a file")
    }

    fn known(&self, key: &Key) -> &Piece {
        self.pieces[key].as_deref().expect("a root leads only to code that was read")
    }

    fn is_blind(&self, key: &Key) -> bool {
        self.known(key).tails.iter().any(|tail| tail.blindness.is_some())
    }

    fn name(&mut self, (file, address): Key) -> String {
        perfscope_symbols::demangle(&self.files[file].1.spot(address, None).symbol).into_owned()
    }
}
