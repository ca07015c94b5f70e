//! A file's fields: read with bounds checks in its own byte order, and written in ours.

use crate::Attr;
use crate::attr::flag;

/// The part of a header, feature or record that is still to be read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Fields<'a> {
    pub(super) rest: &'a [u8],
    /// Whether the writer's byte order differs from ours.
    pub(super) foreign: bool,
}

impl<'a> Fields<'a> {
    pub(super) fn new(rest: &'a [u8], foreign: bool) -> Self {
        Self { rest, foreign }
    }

    pub(super) fn bytes(&mut self, len: impl TryInto<usize>) -> Option<&'a [u8]> {
        let (head, rest) = self.rest.split_at_checked(len.try_into().ok()?)?;
        self.rest = rest;
        Some(head)
    }

    pub(super) fn part(&mut self, len: impl TryInto<usize>) -> Option<Self> {
        Some(Self::new(self.bytes(len)?, self.foreign))
    }

    fn number<const N: usize>(&mut self) -> Option<[u8; N]> {
        let mut bytes: [u8; N] = self.bytes(N)?.try_into().ok()?;
        if self.foreign {
            bytes.reverse();
        }
        Some(bytes)
    }

    pub(super) fn u16(&mut self) -> Option<u16> {
        self.number().map(u16::from_ne_bytes)
    }

    pub(super) fn u32(&mut self) -> Option<u32> {
        self.number().map(u32::from_ne_bytes)
    }

    pub(super) fn u64(&mut self) -> Option<u64> {
        self.number().map(u64::from_ne_bytes)
    }

    pub(super) fn words(mut self) -> Vec<u64> {
        std::iter::from_fn(|| self.u64()).collect()
    }

    /// Up to the next NUL, which is stepped over, or to the end.
    pub(super) fn c_string(&mut self) -> &'a [u8] {
        let len = memchr::memchr(0, self.rest).unwrap_or(self.rest.len());
        let text = &self.rest[..len];
        self.rest = self.rest.get(len + 1..).unwrap_or_default();
        text
    }

    /// A length, then that many bytes of text and padding.
    pub(super) fn string(&mut self) -> Option<String> {
        let len = self.u32()?;
        Some(String::from_utf8_lossy(self.part(len)?.c_string()).into_owned())
    }

    /// A `perf_event_attr` of `size` bytes. What an older one lacks is zero.
    pub(super) fn attr(&mut self, size: impl TryInto<usize>) -> Option<Attr> {
        let stored = self.bytes(size)?;
        let mut whole = [0; size_of::<Attr>()];
        let known = stored.len().min(whole.len());
        whole[..known].copy_from_slice(&stored[..known]);
        let mut fields = Fields::new(&whole, self.foreign);
        let (pmu, _size) = (fields.u32()?, fields.u32()?);
        let mut attr = Attr::new(pmu, fields.u64()?);
        (attr.sample_period, attr.sample_type) = (fields.u64()?, fields.u64()?);
        (attr.read_format, attr.flags) = (fields.u64()?, fields.u64()?);
        if self.foreign {
            // Big-endian compilers fill a bit field from its top, and keep each member's own bits in order.
            let flags = attr.flags.reverse_bits();
            let precise = (flags >> 15 & 1) << 16 | (flags >> 16 & 1) << 15;
            attr.flags = flags & !flag::PRECISE_IP | precise;
        }
        (attr.wakeup, attr.bp_type) = (fields.u32()?, fields.u32()?);
        (attr.config1, attr.config2) = (fields.u64()?, fields.u64()?);
        (attr.branch_sample_type, attr.sample_regs_user) = (fields.u64()?, fields.u64()?);
        (attr.sample_stack_user, attr.clockid) = (fields.u32()?, fields.u32()? as i32);
        (attr.sample_regs_intr, _) = (fields.u64()?, fields.u32()?);
        (attr.sample_max_stack, _) = (fields.u16()?, fields.bytes(18)?);
        attr.config3 = fields.u64()?;
        Some(attr)
    }
}

fn whole_attr(attr: &Attr, size: u32) -> Vec<u8> {
    let mut out = Vec::new();
    out.u32(attr.pmu).u32(size).words([attr.config, attr.sample_period, attr.sample_type]);
    out.words([attr.read_format, attr.flags]).u32(attr.wakeup).u32(attr.bp_type);
    out.words([attr.config1, attr.config2, attr.branch_sample_type, attr.sample_regs_user]);
    out.u32(attr.sample_stack_user).u32(attr.clockid as u32).u64(attr.sample_regs_intr);
    out.u32(0).u16(attr.sample_max_stack).bytes(&[0; 18]).u64(attr.config3);
    out
}

/// The smallest `PERF_ATTR_SIZE_VER*` that holds all that is set. perf refuses an attr larger than its own.
pub(super) fn smallest_size(attr: &Attr) -> u32 {
    let used =
        whole_attr(attr, 0).iter().rposition(|&byte| byte != 0).map_or(0, |last| last as u32 + 1);
    [64, 72, 80, 96, 104, 112]
        .into_iter()
        .find(|&size| used <= size)
        .unwrap_or(size_of::<Attr>() as u32)
}

/// Appends fields in this machine's byte order.
pub(super) trait Put {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self;

    /// Text with a NUL, padded to whole words.
    fn padded(&mut self, text: &[u8]) -> &mut Self {
        self.bytes(text).bytes(&[0; 8][text.len() % 8..])
    }

    fn u16(&mut self, value: u16) -> &mut Self {
        self.bytes(&value.to_ne_bytes())
    }

    fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_ne_bytes())
    }

    fn u64(&mut self, value: u64) -> &mut Self {
        self.bytes(&value.to_ne_bytes())
    }

    fn words(&mut self, words: impl IntoIterator<Item = u64>) -> &mut Self {
        words.into_iter().fold(self, Self::u64)
    }

    fn string(&mut self, text: &str) -> &mut Self {
        self.u32((text.len() / 8 * 8 + 8) as u32).padded(text.as_bytes())
    }

    /// The first `size` bytes of a `perf_event_attr`.
    fn attr(&mut self, attr: &Attr, size: u32) -> &mut Self {
        self.bytes(&whole_attr(attr, size)[..size as usize])
    }

    /// A record with the body that `body` appends. `None`, and nothing appended, if it passes 64 KiB.
    fn record(
        &mut self,
        kind: u32,
        misc: u16,
        body: impl FnOnce(&mut Self) -> &mut Self,
    ) -> Option<()>;
}

impl Put for Vec<u8> {
    #[inline]
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.extend_from_slice(bytes);
        self
    }

    fn record(
        &mut self,
        kind: u32,
        misc: u16,
        body: impl FnOnce(&mut Self) -> &mut Self,
    ) -> Option<()> {
        let start = self.len();
        body(self.u32(kind).u16(misc).u16(0));
        let size = u16::try_from((self.len() - start).next_multiple_of(8)).ok();
        self.resize(start + usize::from(size.unwrap_or(0)), 0);
        self.get_mut(start + 6..start + 8)?.copy_from_slice(&size?.to_ne_bytes());
        Some(())
    }
}
