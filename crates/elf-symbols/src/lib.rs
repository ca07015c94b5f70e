#![doc = include_str!("../README.md")]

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
#[cfg(feature = "disassemble")]
mod flow;
mod frame;
mod go;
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
#[doc(hidden)]
pub mod variables;

pub use arch::Arch;
pub use binary::{Binary, Function};
pub use build_id::BuildId;
pub use demangle::{demangle, demangle_full};
#[cfg(feature = "disassemble")]
pub use disassemble::Instruction;
pub use elf::dependencies::Dependencies;
pub use elf::digest::{file_digest, rewritten_unix_ns};
pub use elf::sdt::SdtProbe;
pub use error::Error;
#[cfg(feature = "disassemble")]
pub use flow::{Destination, Endings, Entry, Jump, LastJump};
pub use frame::{Frame, Frames};
pub use go::{GoCall, GoFunction, GoTable};
#[doc(hidden)]
pub use jit::JitSymbols;
pub use location::Location;
pub use module::Module;
pub use perfscope_base::Notice;
pub use process::mapping::{Mapping, executable_mappings};
pub use search::DebugSearch;
pub use store::{FileKind, Store, StoredFile};
pub use symbolizer::{Symbolizer, SymbolizerBuilder};
pub use unwind::{FrameRule, NativeFrame, Registers, Unwound};
