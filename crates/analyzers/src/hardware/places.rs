//! Finds the address of a symbol in a process, in a command that is yet to start, or in the kernel.

#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

use perfscope_base::{parse_number, split_offset};
use perfscope_core::{Error, ErrorKind, Notice, Result, Target};
use perfscope_symbols::{Binary, Mapping, executable_mappings};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::machine::KernelMemory;

/// A file of a process, and what to add to its addresses.
type Loaded = (Binary, u64);

/// The addresses of symbols, for breakpoints.
pub struct Places {
    notices: Vec<Notice>,
    target: Target,
    is_live: bool,
    /// The files of each of the target's processes, once a symbol has been asked for.
    processes: Option<Vec<Vec<Loaded>>>,
}

impl Places {
    /// In `target`, or in a recording of it.
    pub fn new(target: Target, is_live: bool) -> Self {
        Self { target, is_live, processes: None, notices: Vec::new() }
    }

    /// What finding them has changed for a command that is yet to start.
    pub fn notices(&self) -> &[Notice] {
        &self.notices
    }

    /// That of `ADDRESS` or `SYMBOL[+OFFSET]`.
    ///
    /// The target's own symbols come before the kernel's. For a recording a symbol is 0, as the recording knows.
    pub fn find(&mut self, place: &str) -> Result<u64> {
        let (name, offset) = split_offset(place);
        let bare_hex = u64::from_str_radix(name, 16).ok().filter(|_| name.len() >= 8);
        let address = match parse_number(name).or(bare_hex) {
            Some(address) => address,
            None if !self.is_live => return Ok(0),
            None => match self.in_target(name)? {
                Some(address) => address,
                None => KernelMemory::address_of(name)?.ok_or_else(|| self.unknown(name))?,
            },
        };
        Ok(address.wrapping_add(offset))
    }

    fn unknown(&self, name: &str) -> Error {
        Error::usage(match () {
            () if self.target.follows_command() => format!(
                "neither the command's own file nor the kernel has the symbol '{name}'; for one in a library, attach with -p"
            ),
            () if self.processes.iter().flatten().next().is_some() => {
                format!(
                    "neither the target nor the kernel has the symbol '{name}'; is the program stripped?"
                )
            }
            () => format!(
                "/proc/kallsyms gives no address for '{name}'; for a program's symbol, name the program with -p or after --"
            ),
        })
    }

    fn in_target(&mut self, name: &str) -> Result<Option<u64>> {
        let target = &self.target;
        let processes = match &mut self.processes {
            Some(processes) => processes,
            None if target.follows_command() => {
                self.processes.insert(vec![files_at_start(&target.command[0])?])
            }
            None => {
                let each = target.pids.iter().chain(&target.tids).map(|&pid| files_of(pid));
                self.processes.insert(each.collect::<Result<_, _>>()?)
            }
        };
        let in_file = |(binary, bias): &mut Loaded| {
            let function =
                |binary: &mut Binary| Some(binary.functions_named(name).first()?.address);
            Some(binary.symbol_address(name).or_else(|| function(binary))?.wrapping_add(*bias))
        };
        let mut found: Vec<_> =
            processes.iter_mut().map(|files| files.iter_mut().find_map(in_file)).collect();
        found.dedup();
        match found[..] {
            [] => Ok(None),
            [only] => {
                if only.is_some() && target.follows_command() {
                    // It is inherited by the command, whose layout is then that of the trial.
                    fix_layout()
                        .map_err(|cause| Error::io("fix the command's addresses", cause))?;
                    self.notices.push(Notice::new(
                        "no_address_randomization",
                        format!(
                            "the command runs without address randomization, so that {name} can be found"
                        ),
                    ));
                }
                Ok(only)
            }
            _ => Err(Error::usage(format!(
                "'{name}' is not at one address in all those processes; watch one at a time"
            ))),
        }
    }
}

/// The program comes first, as its copy of a library's variable is the one in use.
fn files_of(pid: u32) -> Result<Vec<Loaded>> {
    let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    let mut mappings =
        executable_mappings(pid).map_err(|cause| Error::new(ErrorKind::NoTarget, cause))?;
    mappings.sort_by_key(|mapping| {
        !program
            .as_os_str()
            .as_encoded_bytes()
            .starts_with(mapping.path().as_os_str().as_encoded_bytes())
    });
    let load = |mapping: Mapping| {
        let (start, end) = (mapping.start(), mapping.start() + mapping.size());
        let binary = Binary::open(format!("/proc/{pid}/map_files/{start:x}-{end:x}"))
            .or_else(|_| Binary::open(format!("/proc/{pid}/root{}", mapping.path().display())))
            .ok()?;
        with_bias(binary, &mapping)
    };
    Ok(mappings.into_iter().filter_map(load).collect())
}

/// A mapping is rounded to pages, so its ends can belong to the segments beside it. A function cannot.
fn with_bias(mut binary: Binary, mapping: &Mapping) -> Option<Loaded> {
    let functions = binary.functions();
    let by_function = functions.iter().find_map(|function| {
        let within =
            binary.offset_of_address(function.address)?.checked_sub(mapping.file_offset())?;
        (within < mapping.size()).then(|| (mapping.start() + within).wrapping_sub(function.address))
    });
    let middle = mapping.size() / 2;
    let bias = by_function.or_else(|| {
        Some(
            (mapping.start() + middle)
                .wrapping_sub(binary.address_of_offset(mapping.file_offset() + middle)?),
        )
    })?;
    Some((binary, bias))
}

/// Switches address randomization off for the programs that this thread starts.
fn fix_layout() -> io::Result<()> {
    // SAFETY: the call takes only integers. All ones asks for the current value.
    let status = unsafe {
        libc::personality(
            (libc::personality(0xffff_ffff) | libc::ADDR_NO_RANDOMIZE) as libc::c_ulong,
        )
    };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Has the kernel load the program, and ends it before its first instruction.
fn files_at_start(program: &OsStr) -> Result<Vec<Loaded>> {
    let mut command = Command::new(program);
    // SAFETY: between fork and exec it only makes system calls, which take no pointers.
    unsafe {
        command.pre_exec(|| match libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize) {
            0 => fix_layout(),
            _ => Err(io::Error::last_os_error()),
        });
    }
    let mut child = command.spawn().map_err(|cause| {
        let text = format!("cannot load {} to find its symbols: {cause}", program.display());
        match cause.kind() {
            io::ErrorKind::NotFound => Error::new(ErrorKind::CommandNotFound, text),
            _ => Error::new(ErrorKind::Io, format!("{text}; start it first, and attach with -p")),
        }
    })?;
    // A traced program stops once it is loaded.
    let _ = waitpid(Some(Pid::from_child(&child)), WaitOptions::UNTRACED);
    let mode =
        fs::metadata(format!("/proc/{}/exe", child.id())).map(|about| about.permissions().mode());
    let files = files_of(child.id());
    child
        .kill()
        .and_then(|()| child.wait())
        .map_err(|cause| Error::io("end the trial run", cause))?;
    if mode.is_ok_and(|mode| mode & 0o6000 != 0) {
        return Err(Error::new(
            ErrorKind::Io,
            "a set-id program's addresses cannot be foreseen; start it first, and attach with -p",
        ));
    }
    files
}
