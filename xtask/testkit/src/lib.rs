//! Support for the tests that run perfscope against real kernels.
//!
//! | To | Use |
//! |---|---|
//! | skip, with a reason, where something is missing | [`require!`], [`skip!`] |
//! | read public test files | [`corpus!`], [`unpack`] |
//! | plant a known answer | [`Workload`], [`Guard`], [`kernel_module`] |
//! | run the built binary | [`perfscope!`], [`Run`] |
//! | measure again if the machine spoiled a run | [`undisturbed`] |
//! | limit memory and time | [`within`], [`Run::within`] |
//! | count allocations | [`CountingAllocator`], [`allocations_during`] |
//!
//! ```
//! use perfscope_testkit::{Run, Workload, require};
//!
//! fn a_workload_prints_its_rows() {
//!     require!(program("cc"), cpus(1));
//!     let source = r#"int puts(const char *); int main(void) { puts("{\"table\":\"t\",\"n\":3}"); }"#;
//!     let output = Run::new(Workload::c("rows", source).flag("-O2").build()).success();
//!     assert_eq!(output.row("t")["n"], 3);
//! }
//! # a_workload_prints_its_rows();
//! ```
//!
//! Everything here panics on failure, with a message meant for the test's author.

mod allocator;
mod cache;
mod corpus;
mod disturbance;
mod guard;
#[doc(hidden)]
pub mod host;
mod limits;
pub mod need;
mod output;
mod run;
mod skip;
mod workload;

pub use allocator::{
    CountingAllocator, allocations_during, process_allocations, thread_allocations,
};
pub use corpus::{corpus, files_in, unpack};
pub use disturbance::{Doubt, undisturbed};
pub use guard::{Guard, Signal, guest_kernel, patience, wait_until};
pub use limits::within;
pub use output::Output;
pub use run::{Run, Running};
pub use serde_json::{Value, json};
#[doc(hidden)]
pub use skip::{SkipKind, record_skip};
pub use tempfile::TempDir;
pub use workload::{Workload, kernel_module};

/// A fresh folder, removed on drop, that an [unprivileged](Run::unprivileged) run can write to.
pub fn scratch() -> TempDir {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::Builder::new()
        .prefix("perfscope-test-")
        .tempdir()
        .expect("create a temporary folder");
    std::fs::set_permissions(folder.path(), std::fs::Permissions::from_mode(0o1777))
        .expect("open up the folder");
    folder
}
