//! Parameters and variables: where they are at a place in the code, and of what type.
//!
//! A [`Program`] finds [`Site`]s in DWARF by function or by line, and gives the [`Scope`] at each.
//! [`KernelTypes`] gives the scope at a kernel function's entry from BTF.
//!
//! ```no_run
//! use perfscope_symbols::{Binary, variables::Program};
//!
//! let program = Program::read(&mut Binary::open("./app")?)?.ok_or("build it with -g")?;
//! for site in program.entries("parse", &[])? {
//!     let length = program.scope(&site, true)?.variable("len", &[])?;
//!     println!("at {:#x}, len is in {:?}", site.address, length.storage);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod btf;
mod convention;
mod copies;
mod dwarf_types;
mod entry;
mod lines;
mod location;
mod program;
mod relocate;
mod scope;
mod value;
mod visible;

pub use self::btf::KernelTypes;
pub use self::program::{Program, Site};
pub use self::scope::{Role, Scope, Unavailable, Variable};
pub use self::value::{Base, Step, Storage, Value, ValueKind};
