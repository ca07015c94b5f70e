//! A wait's stack in two lines, so that a table of them fits a screen.

use crate::render::{fitted, printable, width_of};
use crate::report::{Frame, FrameKind};

/// A screen's 80 columns, less the indentation of a stack.
const WIDTH: usize = 76;
const LINES: usize = 2;
const LINK: &str = " <- ";
const MORE: &str = " <- ...";

/// Whether every wait, or every wakeup, goes through this kernel function or one like it.
fn is_machinery(frame: &Frame) -> bool {
    const PARTS: [&str; 7] =
        ["schedule", "wake", "ttwu", "perf_", "bpf_", "traceiter", "trace_event"];
    PARTS.iter().any(|part| memchr::memmem::find(&frame.name, part.as_bytes()).is_some())
}

fn is_in_libc(frame: &Frame) -> bool {
    let file = frame.module.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    ["libc.", "libc-", "libpthread", "ld-musl"].iter().any(|name| file.starts_with(name.as_bytes()))
}

/// The kernel function that tells the kind of wait, the call into libc, and then the program's own frames.
fn telling(frames: &[Frame]) -> Vec<&Frame> {
    let (kernel, user) =
        frames.split_at(frames.iter().take_while(|frame| frame.kind == FrameKind::Kernel).count());
    let kernel = &kernel[kernel.iter().position(|frame| !is_machinery(frame)).unwrap_or(0)..];
    if user.iter().all(|frame| frame.name.starts_with(b"[")) {
        return kernel.iter().chain(user).collect();
    }
    let (libc, own) = user.split_at(user.iter().take_while(|frame| is_in_libc(frame)).count());
    // Go's frames are the native ones, and may stand above C's.
    let is_interpreted = |frame: &Frame| frame.kind.is_language() && frame.kind != FrameKind::Go;
    let runtime = own.iter().position(is_interpreted).unwrap_or(0);
    // The runtime's own frames make way, but for the one that the language called.
    let own = own
        .iter()
        .enumerate()
        .filter(|&(depth, frame)| depth + 1 == runtime || depth >= runtime && !is_start(frame));
    kernel.first().into_iter().chain(libc.last()).chain(own.map(|(_, frame)| frame)).collect()
}

/// Whether it is what every program or thread begins in.
fn is_start(frame: &Frame) -> bool {
    const NAMES: [&str; 7] = [
        "_start",
        "__libc_start_main",
        "__libc_start_call_main",
        "start_thread",
        "clone",
        "clone3",
        "__clone3",
    ];
    NAMES.iter().any(|name| frame.name == name.as_bytes())
}

/// `lead`, and the frames that tell most, leaf first.
pub(super) fn lines(lead: &str, frames: &[Frame]) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    let mut frames = telling(frames);
    frames.dedup_by(|a, b| a.name == b.name && a.name == b"[unknown]");
    for frame in frames {
        let (name, count) = (printable(&frame.name), lines.len());
        let room = if count == LINES { WIDTH - MORE.len() } else { WIDTH };
        match lines.last_mut() {
            Some(line) if width_of(line) + LINK.len() + width_of(&name) <= room => {
                line.extend([LINK, name.as_str()]);
            }
            Some(line) if count == LINES => {
                line.push_str(MORE);
                break;
            }
            _ => {
                let lead = if count == 0 { lead } else { LINK.trim_start() };
                let line = fitted(&format!("{lead}{name}"), WIDTH - MORE.len());
                lines.push(line.trim_end().to_owned());
            }
        }
    }
    lines
}
