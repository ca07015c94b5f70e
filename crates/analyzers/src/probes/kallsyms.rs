//! The running kernel's symbols, by name.

use perfscope_base::kallsyms::{self, Symbol};
use perfscope_core::{Error, Result};

pub(super) struct Kallsyms(Vec<u8>);

pub(super) struct KernelSymbol<'a> {
    /// 0 without the privilege to see it.
    pub(super) address: u64,
    pub(super) name: &'a str,
    pub(super) module: Option<&'a str>,
    pub(super) is_function: bool,
}

/// Those of one module, or else of the kernel and all modules.
fn of_module<'a>(
    symbols: impl Iterator<Item = Symbol<'a>>,
    wanted: Option<&str>,
) -> impl Iterator<Item = KernelSymbol<'a>> {
    symbols.filter_map(move |symbol| {
        let module = symbol.module.and_then(|module| str::from_utf8(module).ok());
        let module = module.map(|module| module.trim_matches(['[', ']']));
        let (name, is_function) = (str::from_utf8(symbol.name).ok()?, symbol.is_function());
        (wanted.is_none() || module == wanted).then_some(KernelSymbol {
            address: symbol.address,
            name,
            module,
            is_function,
        })
    })
}

impl Kallsyms {
    pub(super) fn read() -> Result<Self> {
        kallsyms::read().map(Self).map_err(|e| Error::io(format!("read {}", kallsyms::PATH), e))
    }

    pub(super) fn functions(&self, module: Option<&str>) -> impl Iterator<Item = KernelSymbol<'_>> {
        // `__pfx_` marks the padding before a function.
        of_module(kallsyms::symbols(&self.0), module)
            .filter(|symbol| symbol.is_function && !symbol.name.starts_with("__pfx_"))
    }

    pub(super) fn named(&self, name: &str, module: Option<&str>) -> Vec<KernelSymbol<'_>> {
        of_module(kallsyms::named(&self.0, name), module).collect()
    }
}
