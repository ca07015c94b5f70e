//! perf.data written by hand, the way that perf writes it, in either byte order.

use perfscope_core::attr::{flag, sample};

pub(crate) struct Synthetic {
    big_endian: bool,
    pub(crate) records: Vec<u8>,
}

impl Synthetic {
    pub(crate) fn new(big_endian: bool) -> Self {
        Self { big_endian, records: Vec::new() }
    }

    /// Numbers, each with its size in bytes.
    fn encode(&self, fields: &[(u64, usize)]) -> Vec<u8> {
        let encode = |&(value, size): &(u64, usize)| match self.big_endian {
            true => value.to_be_bytes()[8 - size..].to_vec(),
            false => value.to_le_bytes()[..size].to_vec(),
        };
        fields.iter().flat_map(encode).collect()
    }

    fn words(&self, words: &[u64]) -> Vec<u8> {
        self.encode(&words.iter().map(|&word| (word, 8)).collect::<Vec<_>>())
    }

    pub(crate) fn record(&mut self, kind: u64, misc: u64, parts: &[&[u8]]) -> &mut Self {
        let body = parts.concat();
        let header = self.encode(&[(kind, 4), (misc, 2), (8 + body.len() as u64, 2)]);
        self.records.extend_from_slice(&header);
        self.records.extend_from_slice(&body);
        self
    }

    fn task_time_cpu(&self, time_ns: u64, cpu: u64) -> Vec<u8> {
        self.encode(&[(40, 4), (41, 4), (time_ns, 8), (cpu, 4), (0, 4)])
    }

    pub(crate) fn sample(&mut self, time_ns: u64, cpu: u64, payload: &[u8]) -> &mut Self {
        let (ip, middle) = (self.words(&[0x1234]), self.task_time_cpu(time_ns, cpu));
        let rest =
            self.encode(&[(2, 8), (-512i64 as u64, 8), (0x1234, 8), (payload.len() as u64, 4)]);
        self.record(9, 2, &[&ip, &middle, &rest, payload])
    }

    /// A `COMM`, an `MMAP2` and a `FORK`.
    pub(crate) fn side_band(&mut self, time_ns: u64) -> &mut Self {
        let (task, trailer) = (self.encode(&[(40, 4), (41, 4)]), self.task_time_cpu(time_ns, 0));
        let place = self.words(&[0x1000, 0x2000, 0x3000]);
        let file = self.encode(&[(8, 4), (1, 4), (99, 8), (0, 8), (5, 4), (2, 4)]);
        let family = self.encode(&[(50, 4), (40, 4), (51, 4), (41, 4), (time_ns, 8)]);
        self.record(3, 0, &[&task, b"worker\0\0", &trailer])
            .record(10, 2, &[&task, &place, &file, b"/bin/sh\0", &trailer])
            .record(7, 0, &[&family, &trailer])
    }

    pub(crate) fn lost(&mut self, time_ns: u64, cpu: u64, count: u64) -> &mut Self {
        self.record(2, 0, &[&self.words(&[1, count]), &self.task_time_cpu(time_ns, cpu)])
    }

    /// The total that perf adds at its end.
    pub(crate) fn lost_total(&mut self, count: u64) -> &mut Self {
        self.record(13, 0, &[&self.words(&[count]), &self.task_time_cpu(0, 0)])
    }

    pub(crate) fn round(&mut self) -> &mut Self {
        self.record(68, 0, &[])
    }

    /// An 80-byte attr for `cpu-clock`.
    fn attr(&self) -> Vec<u8> {
        let fields =
            sample::IP | sample::TID | sample::TIME | sample::CPU | sample::CALLCHAIN | sample::RAW;
        let flags =
            if self.big_endian { flag::SAMPLE_ID_ALL.reverse_bits() } else { flag::SAMPLE_ID_ALL };
        [self.encode(&[(1, 4), (80, 4)]), self.words(&[0, 1000, fields, 0, flags, 0, 0, 0, 0])]
            .concat()
    }

    const MAGIC: u64 = u64::from_le_bytes(*b"PERFILE2");
    pub(crate) const DATA_OFFSET: usize = 200;

    /// A file from a machine whose `long` has `long_size` bytes, with the feature that names its host.
    pub(crate) fn file(&self, long_size: usize) -> Vec<u8> {
        let (data_at, size) = (Self::DATA_OFFSET as u64, self.records.len() as u64);
        let mut header = self.words(&[Self::MAGIC, 104, 96, 104, 96, data_at, size, 0, 0]);
        header.extend(self.encode(&[(1 << 3, long_size)]));
        header.resize(104, 0);
        let feature = self.encode(&[(data_at + size + 16, 8), (12, 8), (8, 4)]);
        [&header[..], &self.attr(), &[0; 16], &self.records, &feature, b"mars\0\0\0\0"].concat()
    }

    pub(crate) fn pipe(&self) -> Vec<u8> {
        let header = self.encode(&[(Self::MAGIC, 8), (16, 8), (64, 4), (0, 2), (88, 2)]);
        [&header[..], &self.attr(), &self.records].concat()
    }
}
