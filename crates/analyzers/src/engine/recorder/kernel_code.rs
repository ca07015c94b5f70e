//! Names for the kernel code that was made before a recording began: eBPF programs and trampolines.
//!
//! No file holds those, and by the time of a replay they are gone or elsewhere.

use std::ops::Range;

use perfscope_base::kallsyms::{self, Symbol};
use perfscope_core::{Event, Privilege, Result, SideBand};

/// The list gives no sizes. This is as far as a live run lets such a name reach.
const MAX_LEN: u64 = 8192;

/// Waits for the first address outside the kernel and its modules, since the list takes tens of milliseconds to read.
#[derive(Debug, Default)]
pub(super) struct KernelCode {
    pub(super) mapped: Vec<Range<u64>>,
}

impl KernelCode {
    fn is_outside(&self, address: u64) -> bool {
        !self.mapped.iter().any(|range| range.contains(&address))
    }

    #[inline]
    pub(super) fn is_needed_by(&self, event: &Event<'_>) -> bool {
        let marker = |entry| Privilege::from_callchain_marker(entry);
        let mut chain = event.callchain.iter();
        let has_kernel_part = chain.next().and_then(marker) == Some(Privilege::Kernel);
        let frames = chain.take_while(|&entry| has_kernel_part && marker(entry).is_none());
        let leaf = (event.privilege == Privilege::Kernel && event.ip != 0).then_some(event.ip);
        frames.chain(leaf).any(|address| self.is_outside(address))
    }

    #[cold]
    pub(super) fn tell(&self, each: impl FnMut(&SideBand<'_>) -> Result<()>) -> Result<()> {
        self.tell_from(&kallsyms::read().unwrap_or_default(), each)
    }

    fn tell_from(
        &self,
        list: &[u8],
        mut each: impl FnMut(&SideBand<'_>) -> Result<()>,
    ) -> Result<()> {
        let is_made = |symbol: &Symbol<'_>| {
            symbol.module.is_some_and(|of| of == b"[bpf]" || of.starts_with(b"[__builtin__"))
        };
        let mut symbols: Vec<_> =
            kallsyms::symbols(list).filter(is_made).filter(Symbol::is_place).collect();
        symbols.sort_by_key(|symbol| symbol.address);
        for (position, &Symbol { address, name, .. }) in symbols.iter().enumerate() {
            let later = symbols.get(position + 1).map(|next| next.address).into_iter();
            let later = later.chain(self.mapped.iter().map(|range| range.start));
            let len = later.filter_map(|start| start.checked_sub(address)).fold(MAX_LEN, u64::min);
            each(&SideBand::KernelSymbol { address, len: len as u32, name, removed: false })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_reaches_to_the_next_one_or_to_a_module() -> Result<()> {
        let code = KernelCode { mapped: vec![0x1000..0x2000, 0x9300..0xa000] };
        let list = b"1000 T _text\n9300 t read\t[ext4]\n9100 t bpf_prog_b\t[bpf]\n9000 t bpf_prog_a\t[bpf]\n";
        let mut told = Vec::new();
        code.tell_from(list, |record| {
            if let SideBand::KernelSymbol { address, len, name, .. } = *record {
                told.push((address, len, name.to_vec()));
            }
            Ok(())
        })?;
        assert_eq!(
            told,
            [(0x9000, 0x100, b"bpf_prog_a".into()), (0x9100, 0x200, b"bpf_prog_b".into())]
        );
        let mut event = Event::new(0, 0, 0, 1, 1, &[]);
        for (privilege, ip, expected) in [
            (Privilege::Kernel, 0x1800, false),
            (Privilege::User, 0x9010, false),
            (Privilege::Kernel, 0x9010, true),
        ] {
            (event.privilege, event.ip) = (privilege, ip);
            assert_eq!(code.is_needed_by(&event), expected);
        }
        Ok(())
    }
}
