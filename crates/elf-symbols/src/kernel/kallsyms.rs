//! The kernel's own list of its symbols.

use std::ops::Range;

use perfscope_base::kallsyms::{self, Symbol};

/// The last function of a module has no symbol after it to give its size.
const LAST_SYMBOL_REACH: u64 = 8192;

struct Entry {
    address: u64,
    name: Range<u32>,
    /// Empty for the kernel image.
    module: Range<u32>,
}

/// The text of `/proc/kallsyms`, indexed by address.
#[derive(Default)]
pub(super) struct Kallsyms {
    text: Vec<u8>,
    entries: Vec<Entry>,
}

pub(super) struct KernelSymbol<'a> {
    pub(super) address: u64,
    pub(super) name: &'a [u8],
    /// With its brackets; empty for the kernel image.
    pub(super) module: &'a [u8],
}

impl Kallsyms {
    pub(super) fn of_running_kernel() -> std::io::Result<Self> {
        kallsyms::read().map(Self::parse)
    }

    pub(super) fn parse(mut text: Vec<u8>) -> Self {
        text.truncate(u32::MAX as usize);
        let span = |part| kallsyms::span(&text, part);
        let entry = |Symbol { address, name, module, .. }| Entry {
            address,
            name: span(name),
            module: module.map_or(0..0, span),
        };
        let mut entries: Vec<_> =
            kallsyms::symbols(&text).filter(Symbol::is_place).map(entry).collect();
        entries.sort_by_key(|entry| entry.address);
        Self { text, entries }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    fn symbol(&self, entry: &Entry) -> KernelSymbol<'_> {
        let part = |range: &Range<u32>| &self.text[range.start as usize..range.end as usize];
        KernelSymbol {
            address: entry.address,
            name: part(&entry.name),
            module: part(&entry.module),
        }
    }

    /// Of several names for one address this is the last, as in perf.
    pub(super) fn find(&self, address: u64) -> Option<KernelSymbol<'_>> {
        let after = self.entries.partition_point(|entry| entry.address <= address);
        let symbol = self.symbol(&self.entries[after.checked_sub(1)?]);
        let is_bounded = self.entries.get(after).is_some_and(|next| {
            self.symbol(next).module == symbol.module && symbol.module != b"[bpf]"
        });
        let is_end_marker =
            matches!(symbol.name, b"_etext" | b"_einittext" | b"_end" | b"__per_cpu_end");
        (!is_end_marker && (is_bounded || address - symbol.address < LAST_SYMBOL_REACH))
            .then_some(symbol)
    }

    pub(super) fn named(&self, name: &[u8]) -> Option<KernelSymbol<'_>> {
        self.entries.iter().map(|entry| self.symbol(entry)).find(|symbol| symbol.name == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symbol_reaches_to_the_next_but_not_across_a_gap() {
        let table = Kallsyms::parse(b"00000000 A zero\n00100000 T _text\n00100000 T start\n00200000 T _etext\n00900000 t work\t[ext4]\r\n".to_vec());
        let name =
            |address| table.find(address).map(|symbol| [symbol.name, symbol.module].concat());
        assert_eq!(name(0x1f_ffff).unwrap(), b"start");
        assert_eq!(name(0x90_0010).unwrap(), b"work[ext4]");
        assert_eq!([name(0x10), name(0x20_0010), name(0xa0_0000)], [None, None, None]);
        assert_eq!(table.named(b"_text").unwrap().address, 0x10_0000);
    }
}
