//! From the text of a frame to its function, module and kind.

use std::borrow::Cow;

use crate::report::{Frame, FrameKind};
use crate::samples::set::{CUT, SUFFIXES, UNKNOWN, file_name};

/// Splits off a last word in parentheses, which may hold more of them: `(/a/b (deleted))`.
pub(super) fn split_module(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let inside = text.strip_suffix(b")")?;
    let mut depth = 1usize;
    let open = inside.iter().rposition(|&byte| {
        depth = depth + usize::from(byte == b')') - usize::from(byte == b'(');
        depth == 0
    })?;
    (open == 0 || inside[open - 1] == b' ')
        .then(|| (inside[..open].trim_ascii(), &inside[open + 1..]))
}

fn without_offset(text: &[u8]) -> &[u8] {
    let offset = memchr::memmem::rfind(text, b"+0x");
    let offset = offset.filter(|&at| text[at + 3..].iter().all(u8::is_ascii_hexdigit));
    &text[..offset.unwrap_or(text.len())]
}

/// perf leaves mangled what it cannot read, and with `--no-demangle` everything.
fn demangled(name: &[u8]) -> Cow<'_, [u8]> {
    match str::from_utf8(name).map(perfscope_symbols::demangle) {
        Ok(Cow::Owned(plain)) => plain.into_bytes().into(),
        _ => name.into(),
    }
}

/// A frame of a folded stack, which may end in a mark of its kind such as `_[k]`.
pub(super) fn folded(name: &[u8]) -> Frame {
    let marked = SUFFIXES.iter().find(|(_, _, suffix)| name.ends_with(suffix));
    let (kind, suffix) = marked.map(|&(_, kind, suffix)| (kind, suffix)).unwrap_or_default();
    let plain = [&demangled(&name[..name.len() - suffix.len()]), suffix].concat();
    Frame::new(if name.is_empty() { UNKNOWN } else { &plain }).kind(kind)
}

/// The frames of `symbol+0x10 (module)`, innermost first, under the names that flame graph scripts give them.
pub(super) fn scripted(text: &[u8], is_java: bool) -> Vec<Frame> {
    // It stands for user frames that were deferred, and never came.
    if text.starts_with(b"(cookie)") {
        return vec![Frame::new(CUT)];
    }
    let (symbol, module) = split_module(text).unwrap_or((text, b""));
    let (symbol, module) = (without_offset(symbol), without_offset(module));
    let kind = kind_of(module);
    let module = if module == UNKNOWN || kind == FrameKind::Inlined { b"" } else { module };
    let mut frames = Vec::new();
    // A Java agent writes a method and what is inlined into it as `outer->inner`.
    let mut rest = Some(symbol);
    while let Some(names) = rest {
        let arrow = memchr::memmem::find(names, b"->").filter(|_| kind == FrameKind::Jit);
        rest = arrow.map(|at| &names[at + 2..]);
        let name = tidy(&demangled(&names[..arrow.unwrap_or(names.len())]), is_java);
        let kind = if frames.is_empty() { kind } else { FrameKind::Inlined };
        frames.push(
            Frame::new(if name.is_empty() { UNKNOWN } else { &name }).module(module).kind(kind),
        );
    }
    frames.reverse();
    frames
}

fn kind_of(module: &[u8]) -> FrameKind {
    let name = file_name(module);
    let is_file = |start: &[u8], end: &[u8]| name.starts_with(start) && name.ends_with(end);
    let is_module = name.ends_with(b".ko") || memchr::memmem::find(name, b".ko.").is_some();
    match module {
        b"inlined" => FrameKind::Inlined,
        UNKNOWN | b"[vdso]" | b"[vsyscall]" | b"[heap]" | b"[stack]" => FrameKind::User,
        _ if is_file(b"perf-", b".map") || is_file(b"jitted-", b".so") => FrameKind::Jit,
        _ if module.starts_with(b"[JIT]") => FrameKind::Jit,
        _ if is_file(b"[", b"]") || name.starts_with(b"vmlinux") || is_module => FrameKind::Kernel,
        _ => FrameKind::User,
    }
}

/// Where the parameters begin. Those of a function that a lambda or class is local to are part of its name.
fn parameters(name: &[u8]) -> Option<usize> {
    let (mut depth, mut opened, mut at) = (0usize, None, 0);
    while let Some(&byte) = name.get(at) {
        let (before, rest) = name.split_at(at);
        let operators: [&[u8]; 10] =
            [b"()", b"<=>", b"<<=", b">>=", b"<<", b">>", b"->", b"<", b">", b"[]"];
        if before.ends_with(b"operator")
            && let Some(operator) = operators.iter().find(|operator| rest.starts_with(operator))
        {
            at += operator.len();
            continue;
        }
        // Go writes a method as `package.(*Type).Method`.
        let is_part_of_name =
            || at == 0 || before.ends_with(b".") || rest.starts_with(b"(anonymous namespace)");
        match byte {
            b'(' if depth == 0 && !is_part_of_name() => (depth, opened) = (1, Some(at)),
            b'<' | b'{' | b'[' | b'(' => depth += 1,
            b'>' if before.ends_with(b"-") => {}
            b')' if depth == 1 && opened.is_some() => {
                let after = rest[1..].strip_prefix(b" const").unwrap_or(&rest[1..]);
                if !after.starts_with(b"::") {
                    break;
                }
                (depth, opened) = (0, None);
            }
            b'>' | b'}' | b']' | b')' => depth = depth.saturating_sub(1),
            _ => {}
        }
        at += 1;
    }
    opened
}

/// Drops parameters, quotes and the `L` of a Java class.
fn tidy(name: &[u8], is_java: bool) -> Vec<u8> {
    let name = &name[..parameters(name).unwrap_or(name.len())];
    let name = name.strip_prefix(b"L").filter(|_| is_java && name.contains(&b'/')).unwrap_or(name);
    name.iter().copied().filter(|byte| !b"\"'".contains(byte)).collect()
}
