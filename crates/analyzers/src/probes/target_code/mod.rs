//! The files whose code a target runs, and those that it may come to run.

mod foreseen;
mod running;
mod wanted;

use std::path::{Path, PathBuf};

use perfscope_core::{Result, Target};
use rustc_hash::FxHashMap;

pub(super) use self::running::mapped_file;
pub(super) use self::wanted::Wanted;
use super::altered::Mover;
use super::file::{CodeFile, Root};

/// What is known of a target's code before a run.
#[derive(Debug, Default)]
pub(super) struct TargetCode {
    /// What it has mapped, or will as soon as it starts.
    pub(super) used: Vec<CodeFile>,
    /// What its command names, by way of wrappers and scripts.
    pub(super) foreseen: Vec<CodeFile>,
    /// The file systems in which it may find more. A command that can start no program has none.
    pub(super) roots: Vec<Root>,
    /// Its running processes.
    pub(super) pids: Vec<u32>,
    /// A thread of each of those that runs a file, by the file's number.
    pub(super) users: FxHashMap<u32, Vec<u32>>,
    /// The settings of its command that make a program copy its own code.
    pub(super) movers: Vec<&'static Mover>,
    /// Whether the user named its tasks or its command, and not a cgroup or the machine.
    pub(super) is_named: bool,
}

impl TargetCode {
    pub(super) fn of(target: &Target) -> Result<Self> {
        let code = match target.follows_command() {
            true => foreseen::of_command(&target.command),
            false => running::of_processes(&target.processes()?),
        };
        Ok(Self { is_named: target.is_tasks() && target.cgroups.is_empty(), ..code })
    }

    /// A program or library, and the files that the loader would load with it.
    pub(super) fn loaded_with(path: &Path) -> Vec<PathBuf> {
        foreseen::of_command(&[path.into()]).used.into_iter().map(|file| file.path).collect()
    }

    /// For a run whose target is not known: the files of this machine.
    pub(super) fn unknown() -> Self {
        Self { roots: vec![Root::Ours], ..Self::default() }
    }
}
