//! The running kernel's symbols, by name.

use perfscope_core::{Error, Result};

const PATH: &str = "/proc/kallsyms";

pub(super) struct Kallsyms(String);

pub(super) struct KernelSymbol<'a> {
    /// In hex. All zeros without the privilege to see it.
    pub(super) address: &'a str,
    pub(super) name: &'a str,
    pub(super) module: Option<&'a str>,
    pub(super) is_function: bool,
}

impl<'a> KernelSymbol<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.split_ascii_whitespace();
        let (address, kind, name) = (words.next()?, words.next()?, words.next()?);
        let module = words.next().map(|module| module.trim_matches(['[', ']']));
        Some(Self { address, name, module, is_function: matches!(kind, "t" | "T" | "w" | "W") })
    }
}

impl Kallsyms {
    pub(super) fn read() -> Result<Self> {
        std::fs::read_to_string(PATH).map(Self).map_err(|e| Error::io(format!("read {PATH}"), e))
    }

    /// Those of one module, or else of the kernel and all modules.
    pub(super) fn functions(&self, module: Option<&str>) -> impl Iterator<Item = KernelSymbol<'_>> {
        // `__pfx_` marks the padding before a function.
        self.0.lines().filter_map(KernelSymbol::parse).filter(move |symbol| {
            symbol.is_function
                && !symbol.name.starts_with("__pfx_")
                && (module.is_none() || symbol.module == module)
        })
    }

    pub(super) fn named(&self, name: &str, module: Option<&str>) -> Vec<KernelSymbol<'_>> {
        let text = &self.0;
        let line_at =
            |at: usize| text[text[..at].rfind('\n').map_or(0, |end| end + 1)..].lines().next();
        let needle = format!(" {name}");
        let found = memchr::memmem::find_iter(text.as_bytes(), &needle).filter_map(line_at);
        found
            .filter_map(KernelSymbol::parse)
            .filter(|symbol| symbol.name == name && (module.is_none() || symbol.module == module))
            .collect()
    }
}
