//! `PERF_RECORD_SAMPLE`, whose fields are those of `sample_type` in a fixed order.

use super::Header;
use super::cursor::Cursor;
use crate::attr::{branch, flag, read, sample};
use crate::{Attr, Event, Privilege, Words};

/// The parts of a sample that few consumers read. What was not taken is empty or zero.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Details<'a> {
    /// Counter values, laid out by the event's `read_format`.
    pub counts: Words<'a>,
    /// Branches, newest first, as three words each: from, to and flags.
    pub branches: Words<'a>,
    /// The registers of `sample_regs_user`, lowest bit first. A kernel thread has none.
    pub user_registers: Words<'a>,
    /// Whether those registers are of a 32-bit task.
    pub user_is_32_bit: bool,
    /// The user stack, from the stack pointer up.
    pub user_stack: &'a [u8],
    /// The cost of the sampled operation, such as a load's latency in cycles.
    pub weight: u64,
    /// `union perf_mem_data_src`.
    pub data_source: u64,
    /// The registers of `sample_regs_intr`, lowest bit first.
    pub interrupt_registers: Words<'a>,
    /// The physical address of the data.
    pub physical_address: u64,
}

/// The fields that every live sample begins with.
const USUAL: u64 =
    sample::IP | sample::TID | sample::TIME | sample::ID | sample::CPU | sample::PERIOD;
const FIXED: u64 = USUAL | sample::IDENTIFIER | sample::ADDR | sample::STREAM_ID;

#[derive(Clone, Debug)]
pub(crate) struct SampleLayout {
    pub(super) attr: Attr,
    pub(super) id_at: Option<usize>,
    pub(super) time_at: Option<usize>,
    /// The period of a sample that carries none.
    period: u64,
}

impl SampleLayout {
    pub(super) fn new(attr: &Attr) -> Self {
        let offset = |field, earlier| {
            attr.samples(field)
                .then(|| Header::SIZE + 8 * u64::count_ones(attr.sample_type & earlier) as usize)
        };
        let before_time = sample::IDENTIFIER | sample::IP | sample::TID;
        Self {
            attr: *attr,
            id_at: offset(sample::IDENTIFIER, 0)
                .or(offset(sample::ID, before_time | sample::TIME | sample::ADDR)),
            time_at: offset(sample::TIME, before_time),
            period: if attr.has(flag::FREQ) { 1 } else { attr.sample_period.max(1) },
        }
    }

    #[inline(always)]
    pub(super) fn decode<'a>(
        &'a self,
        record: &'a [u8],
        index: usize,
        misc: u16,
    ) -> Option<Event<'a>> {
        let mut event = Event::new(index, 0, Event::UNKNOWN, Event::UNKNOWN, Event::UNKNOWN, &[]);
        event.privilege = Privilege::from_misc(misc);
        event.period = self.period;
        event.record = Some((record, self));
        let mut cursor = Cursor(record.get(Header::SIZE..)?);
        // With the constant, the compiler turns the common case into one length check and six loads.
        match self.attr.sample_type & FIXED {
            USUAL => read_fixed(&mut cursor, USUAL, &mut event)?,
            other => read_fixed(&mut cursor, other, &mut event)?,
        }
        (_, event.callchain, event.payload) = self.read_variable(&mut cursor)?;
        Some(event)
    }

    /// Reads the counts, the callchain and the payload.
    #[inline(always)]
    fn read_variable<'a>(
        &self,
        cursor: &mut Cursor<'a>,
    ) -> Option<(Words<'a>, Words<'a>, &'a [u8])> {
        let (mut counts, mut callchain, mut payload) =
            (Words::default(), Words::default(), &[][..]);
        if self.attr.samples(sample::READ) {
            counts = self.read_counts(cursor)?;
        }
        if self.attr.samples(sample::CALLCHAIN) {
            let depth = cursor.u64()?;
            callchain = cursor.words(depth)?;
        }
        if self.attr.samples(sample::RAW) {
            let size = cursor.u32()?;
            payload = cursor.bytes(size.into())?;
        }
        Some((counts, callchain, payload))
    }

    fn read_counts<'a>(&self, cursor: &mut Cursor<'a>) -> Option<Words<'a>> {
        let fields = |bits: u64| u64::from((self.attr.read_format & bits).count_ones());
        let times = fields(read::TOTAL_TIME_ENABLED | read::TOTAL_TIME_RUNNING);
        let each = 1 + fields(read::ID | read::LOST);
        if fields(read::GROUP) == 0 {
            return cursor.words(times + each);
        }
        let members = Cursor(cursor.0).u64()?;
        cursor.words(members.checked_mul(each)?.checked_add(1 + times)?)
    }

    pub(crate) fn details<'a>(&self, record: &'a [u8]) -> Option<Details<'a>> {
        let attr = &self.attr;
        let mut cursor = Cursor(record.get(Header::SIZE..)?);
        cursor.words((attr.sample_type & FIXED).count_ones().into())?;
        let mut details =
            Details { counts: self.read_variable(&mut cursor)?.0, ..Details::default() };
        if attr.samples(sample::BRANCH_STACK) {
            let count = cursor.u64()?;
            cursor.words((attr.branch_sample_type & branch::HW_INDEX != 0).into())?;
            details.branches = cursor.words(count.checked_mul(3)?)?;
            cursor.words(if attr.branch_sample_type & branch::COUNTERS != 0 {
                count
            } else {
                0
            })?;
        }
        if attr.samples(sample::REGS_USER) {
            (details.user_is_32_bit, details.user_registers) =
                read_registers(&mut cursor, attr.sample_regs_user)?;
        }
        if attr.samples(sample::STACK_USER)
            && let size @ 1.. = cursor.u64()?
        {
            let stack = cursor.bytes(size)?;
            details.user_stack = Cursor(stack).bytes(cursor.u64()?.min(size))?;
        }
        if attr.samples(sample::WEIGHT | sample::WEIGHT_STRUCT) {
            let weight = cursor.u64()?;
            details.weight =
                if attr.samples(sample::WEIGHT) { weight } else { weight & u64::from(u32::MAX) };
        }
        if attr.samples(sample::DATA_SRC) {
            details.data_source = cursor.u64()?;
        }
        cursor.words(attr.samples(sample::TRANSACTION).into())?;
        if attr.samples(sample::REGS_INTR) {
            (_, details.interrupt_registers) = read_registers(&mut cursor, attr.sample_regs_intr)?;
        }
        if attr.samples(sample::PHYS_ADDR) {
            details.physical_address = cursor.u64()?;
        }
        Some(details)
    }
}

#[inline(always)]
fn read_fixed(cursor: &mut Cursor<'_>, fields: u64, event: &mut Event<'_>) -> Option<()> {
    let mut cursor = Cursor(cursor.bytes(8 * u64::from(fields.count_ones()))?);
    let has = |field| fields & field != 0;
    cursor.words(has(sample::IDENTIFIER).into())?;
    if has(sample::IP) {
        event.ip = cursor.u64()?;
    }
    if has(sample::TID) {
        (event.pid, event.tid) = (cursor.u32()?, cursor.u32()?);
    }
    if has(sample::TIME) {
        event.time_ns = cursor.u64()?;
    }
    if has(sample::ADDR) {
        event.address = cursor.u64()?;
    }
    cursor.words(u64::from(has(sample::ID)) + u64::from(has(sample::STREAM_ID)))?;
    if has(sample::CPU) {
        (event.cpu, _) = (cursor.u32()?, cursor.u32()?);
    }
    if has(sample::PERIOD) {
        event.period = cursor.u64()?;
    }
    Some(())
}

/// The registers follow their ABI, which is 0 when there are none, 1 for 32 bits and 2 for 64.
fn read_registers<'a>(cursor: &mut Cursor<'a>, mask: u64) -> Option<(bool, Words<'a>)> {
    let abi = cursor.u64()?;
    Some((abi == 1, cursor.words(if abi == 0 { 0 } else { mask.count_ones().into() })?))
}
