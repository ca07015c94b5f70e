//! Where a function is entered and left, and where a breakpoint is safe.
//!
//! A breakpoint inside an instruction, or in data among the code, changes what the program does,
//! and the kernel cannot tell. So an address counts as an instruction only if the function's own
//! jumps, jump tables or exception tables lead to it.

mod aarch64;
mod body;
mod emulated;
mod patches;
mod step;
mod tables;
mod walk;
mod x86;

use self::body::Body;
pub(crate) use self::body::Linkage;
pub use self::emulated::LastJump;
use self::step::{Isa, Kind, Step};
use self::walk::Walk;
use crate::{Binary, Error};

/// The most instructions in the stack check that opens a Go function.
const LONGEST_STACK_CHECK: usize = 8;

/// Where a jump leads.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Destination {
    /// To this address in the same file.
    Address(u64),
    /// To the function that the loader finds under this name.
    Import(String),
    /// The same, for a name that need not be defined anywhere.
    WeakImport(String),
    /// To the function that the IFUNC at this address chose: one of its [`versions`](Binary::versions).
    Chosen(u64),
    /// To the address in the register with this DWARF number.
    Register(u16),
    /// To the address that is stored at an offset from that register.
    Memory(u16, i64),
    /// To an address that is computed in some other way.
    Unknown,
}

/// An instruction that passes control on, with the stack as it was at the function's entry.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Jump {
    /// Its address.
    pub address: u64,
    /// For a conditional jump, the instruction that runs if it is not taken.
    pub otherwise: Option<u64>,
    /// Where it leads.
    pub to: Destination,
}

/// The place for a breakpoint that sees each call of a function.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Entry {
    /// The first instruction that can take one. The arguments and the stack are still as the call left
    /// them. In Go it follows the stack check, which runs again whenever the stack has grown.
    pub address: u64,
    /// The jumps of a loop that begins at the first instruction. Each hits the breakpoint, and is no call.
    pub restarts: Vec<Jump>,
}

/// All the ways in which a call of a function ends, but for exceptions and `longjmp`.
///
/// A breakpoint is safe at each address here. A function that never returns has none.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Endings {
    /// Its return instructions, with those of its `.cold` part.
    pub returns: Vec<u64>,
    /// Its tail calls. The function that one leads to returns in its place.
    pub jumps: Vec<Jump>,
}

impl Binary {
    /// How the code that is entered at `address` ends, or why that cannot be proved.
    /// It needs the `disassemble` feature, and reads x86-64, 32-bit x86 and aarch64.
    ///
    /// ```
    /// let mut binary = perfscope_symbols::Binary::open("/proc/self/exe")?;
    /// let main = binary.functions_named("main").remove(0);
    /// let endings = binary.endings(main.address)?;
    /// assert!(endings.returns.len() + endings.jumps.len() > 0);
    /// # Ok::<(), perfscope_symbols::Error>(())
    /// ```
    pub fn endings(&mut self, address: u64) -> Result<Endings, Error> {
        Self::endings_of(Walk::entered_at(self, address)?)
    }

    /// As [`endings`](Self::endings), for the [`Destination::Address`] of a jump that it gave. That code needs no
    /// symbol or unwind entry, but without them its neighbours' endings may be among its own.
    pub fn endings_after_jump(&mut self, address: u64) -> Result<Endings, Error> {
        Self::endings_of(Walk::jumped_to(self, address)?)
    }

    fn endings_of(mut walk: Walk<'_>) -> Result<Endings, Error> {
        if let Some(trouble) = walk.trouble.take() {
            return Err(Error::Unprobeable(trouble));
        }
        let returns = walk.steps.values().filter(|step| step.kind == Kind::Return);
        let endings = Endings {
            returns: returns.map(|step| step.address).collect(),
            jumps: std::mem::take(&mut walk.exits),
        };
        let places = endings.returns.iter().copied().chain(places_of(&endings.jumps));
        places.into_iter().try_for_each(|place| walk.check(place))?;
        Ok(endings)
    }

    /// Where to see the calls of the function at `address`. It needs the `disassemble` feature.
    pub fn entry(&mut self, address: u64) -> Result<Entry, Error> {
        if Isa::of(&self.elf).is_none() || Body::at(self, address).is_none() {
            return Ok(Entry { address: self.breakpoint_for(address)?, restarts: Vec::new() });
        }
        let mut walk = Walk::entered_at(self, address)?;
        let checked = after_stack_check(&walk, address).filter(|_| walk.parts[0].is_go);
        let restarts =
            if checked.is_some() { Vec::new() } else { std::mem::take(&mut walk.restarts) };
        places_of(&restarts).try_for_each(|place| walk.check(place))?;
        Ok(Entry { address: walk.slide(checked.unwrap_or(address))?, restarts })
    }

    /// Where to break for the instruction at `address`: there, or if the kernel cannot step over that one, at
    /// a later one that runs as often and sees the same registers. It needs the `disassemble` feature.
    pub fn breakpoint_for(&mut self, address: u64) -> Result<u64, Error> {
        let Some(isa) = Isa::of(&self.elf) else { return Ok(address) };
        let body = Body::at(self, address);
        let step = match &body {
            Some(body) => body.step(isa, address),
            None => self.elf.bytes_from(address).and_then(|code| isa.decode(&code, 0, address)),
        };
        match (step.map_or(Some(step::UNKNOWN), |step| step.hazard), body) {
            (None, _) => match step.and_then(|step| self.patch_hazard(step)) {
                Some(hazard) => Err(self.unsteppable(address, hazard)),
                None => Ok(address),
            },
            (Some(_), Some(body)) => Walk::whole(self, body)?.slide(address),
            (Some(hazard), None) => Err(self.unsteppable(address, hazard)),
        }
    }

    /// Fails unless an instruction is proved to start at `address`. It needs the `disassemble` feature.
    pub fn check_instruction(&mut self, address: u64) -> Result<(), Error> {
        let is_start = |body: &Body| body.is_code && body.start == address;
        let body = Body::at(self, address);
        if body.as_ref().is_some_and(is_start) || self.elf.entry == address {
            return Ok(());
        }
        let isa = self.isa()?;
        let mut holder = None;
        if let Some(body) = body.filter(|body| body.is_code || isa.is_called(&self.elf, body.start))
        {
            let walk = Walk::whole(self, body)?;
            holder = walk.holder(address);
            if holder.is_none() && walk.steps.contains_key(&address) {
                return Ok(());
            }
        }
        Err(Error::Unprobeable(match holder {
            Some(holder) => format!(
                "that is inside the instruction at {}, where a probe would corrupt the program",
                self.place(holder)
            ),
            None if isa.is_called(&self.elf, address) => return Ok(()),
            None => format!(
                "no call, jump or table is known to lead to {}, so it may be data, which a probe would corrupt",
                self.place(address)
            ),
        }))
    }

    /// The bytes that the instruction at `address` takes. It needs the `disassemble` feature.
    pub fn instruction_len(&self, address: u64) -> Option<usize> {
        let code = self.elf.bytes_from(address)?;
        Some(Isa::of(&self.elf)?.decode(&code, 0, address)?.len.into())
    }

    /// Whether calls can enter at `address`: it is not inside a function, nor the start of a `.cold` part.
    /// It needs the `disassemble` feature.
    pub fn is_function_start(&mut self, address: u64) -> bool {
        let is_inside = |body: Body| body.start != address || body.is_fragment();
        !Body::at(self, address).is_some_and(is_inside) && !self.has_frame_at(address)
    }

    /// The functions that the IFUNC at `address` chooses from, as far as its code shows them.
    /// It needs the `disassemble` feature.
    pub fn versions(&mut self, address: u64) -> Vec<u64> {
        let steps = Walk::entered_at(self, address).map(|walk| walk.steps).unwrap_or_default();
        let mut versions: Vec<_> = steps.values().filter_map(|step| step.reference).collect();
        versions.sort_unstable();
        versions.dedup();
        versions.retain(|&version| Body::at(self, version).is_some_and(|b| b.start == version));
        versions
    }

    /// What the stack pointer was before the call of the function that is now at `address`: a register,
    /// by its DWARF number, plus an offset. It needs the `disassemble` feature.
    pub fn frame_address(&mut self, address: u64) -> Option<(u16, i64)> {
        self.eh_frame()?.frame_address(address)
    }

    /// Whether the unwind table says that the function has put something on the stack.
    fn has_frame_at(&mut self, address: u64) -> bool {
        let is_covered = self.eh_frame().is_some_and(|frames| frames.extent(address).is_some());
        let bare = Isa::of(&self.elf).map(Isa::bare_frame);
        is_covered && bare.is_some() && self.frame_address(address) != bare
    }

    fn isa(&self) -> Result<Isa, Error> {
        Isa::of(&self.elf).ok_or_else(|| {
            Error::Unprobeable("only the instructions of x86 and aarch64 can be read".into())
        })
    }

    /// As `parse+12`.
    fn place(&mut self, address: u64) -> String {
        self.function_at(address).map_or_else(
            || format!("{address:#x}"),
            |function| format!("{}+{}", function.name, address - function.address),
        )
    }

    fn patch_hazard(&mut self, step: Step) -> Option<&'static str> {
        self.linkage().0.patches.touch(step.address..step.end()).then_some(step::PATCHED)
    }

    fn unsteppable(&mut self, address: u64, hazard: &str) -> Error {
        Error::Unprobeable(format!("the instruction at {} {hazard}", self.place(address)))
    }
}

fn places_of(jumps: &[Jump]) -> impl Iterator<Item = u64> {
    jumps.iter().flat_map(|jump| [Some(jump.address), jump.otherwise]).flatten()
}

/// A Go function opens with branches to code that calls the runtime for a larger stack, and starts over.
fn after_stack_check(walk: &Walk<'_>, start: u64) -> Option<u64> {
    let starts_over = |from: u64| {
        let mut kinds = walk.steps.range(from..).map(|(_, step)| step.kind);
        let mut next = || kinds.find(|kind| !matches!(kind, Kind::Next | Kind::Padding));
        matches!(next(), Some(Kind::Call(_))) && next() == Some(Kind::Jump(start))
    };
    let mut after = None;
    for (_, step) in walk.steps.range(start..).take(LONGEST_STACK_CHECK) {
        match step.kind {
            Kind::Branch(target) if starts_over(target) => after = Some(step.end()),
            Kind::Next | Kind::Padding => {}
            _ => break,
        }
    }
    after
}
