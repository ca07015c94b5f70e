//! What an address turns out to be.

use std::borrow::Cow;
use std::ops::Deref;
use std::sync::Arc;

use crate::demangle::{demangle, demangle_full};

/// A name as it is stored and as it is shown.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    pub(crate) raw: Arc<str>,
    pub(crate) shown: Arc<str>,
}

impl Name {
    pub(crate) fn new(raw: &[u8]) -> Self {
        let raw: Arc<str> = String::from_utf8_lossy(raw).into();
        let shown = match demangle(&raw) {
            Cow::Borrowed(_) => raw.clone(),
            Cow::Owned(text) => text.into(),
        };
        Self { raw, shown }
    }
}

/// One function, real or inlined, that an address lies in.
///
/// Names and paths come from the traced program. Bytes that are not UTF-8 are replaced, but
/// control characters are not: escape them for the place where they are shown.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    pub(crate) name: Option<Name>,
    pub(crate) file: Option<Arc<str>>,
    pub(crate) offset: u64,
    pub(crate) line: u32,
    pub(crate) column: u32,
    pub(crate) inlined: bool,
    pub(crate) is_go: bool,
}

impl Frame {
    pub(crate) fn named(name: Name, offset: u64) -> Self {
        Self { name: Some(name), offset, ..Self::default() }
    }

    /// The function's name, demangled, without C++ parameters.
    pub fn name(&self) -> Option<&str> {
        self.name.as_ref().map(|name| &*name.shown)
    }

    /// The demangled name with C++ parameters.
    pub fn full_name(&self) -> Option<Cow<'_, str>> {
        self.raw_name().map(demangle_full)
    }

    /// The name as the file has it, mangled.
    pub fn raw_name(&self) -> Option<&str> {
        self.name.as_ref().map(|name| &*name.raw)
    }

    /// Bytes from the start of the real function that holds the address; 0 if that is unknown.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The source file: of the address in the innermost frame, and of the inlined call in the others.
    pub fn file(&self) -> Option<&str> {
        self.file.as_deref()
    }

    /// The line in [`file`](Self::file), from 1.
    pub fn line(&self) -> Option<u32> {
        (self.line != 0).then_some(self.line)
    }

    /// The column in [`line`](Self::line), from 1.
    pub fn column(&self) -> Option<u32> {
        (self.column != 0).then_some(self.column)
    }

    /// Whether the compiler inlined this function into the next frame.
    pub fn is_inlined(&self) -> bool {
        self.inlined
    }

    /// Whether Go's own table describes it.
    pub fn is_go(&self) -> bool {
        self.is_go
    }
}

/// The frames of one address, innermost inline first and the real function last.
///
/// There is always at least one, which has no name if nothing is known. Clones are cheap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frames(Arc<[Frame]>);

impl Frames {
    /// The real function: the last frame.
    pub fn function(&self) -> &Frame {
        &self.0[self.0.len() - 1]
    }

    /// The innermost frame, which is the real function if nothing is inlined here.
    pub fn innermost(&self) -> &Frame {
        &self.0[0]
    }

    pub(crate) fn single(frame: Frame) -> Self {
        Self(Arc::new([frame]))
    }

    pub(crate) fn unknown() -> Self {
        Self::single(Frame::default())
    }

    /// Empties `frames`, so that its allocation serves the next address.
    pub(crate) fn take(frames: &mut Vec<Frame>) -> Self {
        if frames.is_empty() { Self::unknown() } else { Self(frames.drain(..).collect()) }
    }
}

impl Deref for Frames {
    type Target = [Frame];

    fn deref(&self) -> &[Frame] {
        &self.0
    }
}

impl<'a> IntoIterator for &'a Frames {
    type Item = &'a Frame;
    type IntoIter = std::slice::Iter<'a, Frame>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

/// How much a lookup finds out beyond the function's name.
#[derive(Clone, Copy, Default)]
pub(crate) struct Detail {
    pub(crate) inlines: bool,
    pub(crate) lines: bool,
}
