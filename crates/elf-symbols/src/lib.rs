//! Names, lines, inlines and stack unwinding for Linux processes and kernels.
//!
//! ```
//! use perfscope_symbols::Symbolizer;
//!
//! #[inline(never)]
//! fn busy_work() {}
//!
//! let pid = std::process::id();
//! let mut symbolizer = Symbolizer::builder().live(true).build();
//! symbolizer.scan_process(pid)?;
//!
//! let location = symbolizer.locate(pid, busy_work as fn() as usize as u64);
//! let frames = symbolizer.resolve(location);
//! assert!(frames.function().name().is_some_and(|name| name.ends_with("busy_work")));
//! # Ok::<(), perfscope_symbols::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Name and unwind the stacks of processes and the kernel, live or recorded | [`Symbolizer`] |
//! | Ask one ELF file about addresses, functions and static probes | [`Binary`] |
//! | Say where debug files are | [`DebugSearch`] |
//! | Keep files by build id | [`Store`] |

mod arch;
mod binary;
mod build_id;
mod bytes;
mod demangle;
#[cfg(feature = "disassemble")]
mod disassemble;
mod dwarf;
mod elf;
mod error;
mod frame;
mod jit;
mod kernel;
mod location;
mod module;
mod notices;
mod process;
mod search;
mod store;
mod symbolizer;
mod unwind;
pub mod variables;

pub use arch::Arch;
pub use binary::{Binary, Function};
pub use build_id::BuildId;
pub use demangle::{demangle, demangle_full};
#[cfg(feature = "disassemble")]
pub use disassemble::Instruction;
pub use elf::sdt::SdtProbe;
pub use error::Error;
pub use frame::{Frame, Frames};
pub use jit::JitSymbols;
pub use location::Location;
pub use module::Module;
pub use process::mapping::{Mapping, executable_mappings};
pub use search::DebugSearch;
pub use store::{FileKind, Store, StoredFile};
pub use symbolizer::{Symbolizer, SymbolizerBuilder};
pub use unwind::{Registers, Unwound};
