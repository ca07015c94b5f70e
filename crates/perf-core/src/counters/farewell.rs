//! Each thread's counts, on a kernel that writes no record of them when the thread ends.
//!
//! Linux 5.13 to 6.18 leave that record out. But from 6.12 on, a sample of an inherited event can carry its own thread's
//! counts so far. So each group of counters gets two more members, which take a sample whenever a thread leaves the
//! CPU, and as it exits. A thread's last sample on a CPU has all that it counted there.
//! Some kernels, such as Debian's 6.12, take no sample at `sched_process_exit`, so that is tried first.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use perfscope_tracefs::TraceFs;

use super::open::Gauge;
use crate::attr::{flag, pmu, read, sample, software};
use crate::live::descriptor::{Descriptor, Place, Subject};
use crate::live::ring::Ring;
use crate::record::{Header, kind};
use crate::{Attr, Error, ErrorKind, Result};

/// Shared among the CPUs. A switch takes about 500 bytes with the usual events.
const PAGES: usize = 4096;
const FEWEST_PAGES: usize = 64;
/// A ring with less room than this may have refused a sample.
const MARGIN: usize = 1 << 10;

/// The count, time enabled and time running of each thread, by gauge.
pub(super) type Parts = BTreeMap<u32, Vec<[u64; 3]>>;

#[derive(Debug)]
pub(super) struct Farewells {
    rings: Vec<Ring>,
    /// By the id that its samples carry.
    samplers: BTreeMap<u64, Sampler>,
    pages: usize,
    width: usize,
    /// Each thread's last values.
    latest: Parts,
    ended: BTreeSet<u32>,
    has_lost: bool,
}

#[derive(Debug)]
struct Sampler {
    _descriptor: Descriptor,
    is_for_exit: bool,
    /// Each gauge of its group, and where its count is among a sample's.
    members: Vec<(usize, usize)>,
}

impl Farewells {
    /// Joins the groups of the command's gauges, which must not have started.
    pub(super) fn open(pid: u32, gauges: &[Gauge]) -> Result<Self> {
        let exit = TraceFs::find_or_mount()?.format("sched", "sched_process_exit")?.id();
        let occasions =
            [(pmu::SOFTWARE, software::CONTEXT_SWITCHES), (pmu::TRACEPOINT, exit.into())];
        let cpus: BTreeSet<_> = gauges.iter().map(|gauge| gauge.place.cpu).collect();
        let mut farewells = Self {
            rings: Vec::new(),
            samplers: BTreeMap::new(),
            pages: (PAGES / cpus.len().next_power_of_two()).max(FEWEST_PAGES),
            width: gauges.len(),
            latest: Parts::new(),
            ended: BTreeSet::new(),
            has_lost: false,
        };
        farewells.join(pid, gauges, occasions).map_err(|cause| Error::io("sample them", cause))?;
        // Now that the tracepoint is in use, closing one more of its events does not wait for the kernel.
        let mut trial = Attr::new(pmu::TRACEPOINT, exit.into());
        (trial.sample_period, trial.flags) = (1, flag::INHERIT);
        match writes_at_exit(&trial).map_err(|cause| Error::io("sample them", cause))? {
            true => Ok(farewells),
            false => Err(Error::new(
                ErrorKind::Unsupported,
                "this one takes no sample as a thread exits",
            )),
        }
    }

    fn join(&mut self, pid: u32, gauges: &[Gauge], occasions: [(u32, u64); 2]) -> io::Result<()> {
        let mut groups = BTreeMap::<usize, Vec<usize>>::new();
        for (at, gauge) in gauges.iter().enumerate() {
            if gauge.place.subject == Subject::Thread(pid) {
                groups.entry(gauge.leader.unwrap_or(at)).or_default().push(at);
            }
        }
        let mut ring_of = BTreeMap::new();
        for (leader, group) in groups {
            let Gauge { place, descriptor: leader, .. } = &gauges[leader];
            let ring = *ring_of.entry(place.cpu).or_insert(self.rings.len());
            if ring == self.rings.len() {
                self.rings.push(Ring::open(&idle(), *place, self.pages)??);
            }
            // A sample is taken before the other events hear of its switch. The first sampler has counted it.
            let position = |(position, &at): (usize, &usize)| {
                let attr = &gauges[at].attr;
                let counts_switches =
                    (attr.pmu, attr.config) == occasions[0] && !attr.has(flag::EXCLUDE_KERNEL);
                (at, if counts_switches { group.len() } else { position })
            };
            let members: Vec<_> = group.iter().enumerate().map(position).collect();
            for (pmu, config) in occasions {
                let mut attr = Attr::new(pmu, config);
                (attr.sample_period, attr.flags) = (1, flag::INHERIT);
                attr.sample_type = sample::TID | sample::ID | sample::READ;
                attr.read_format =
                    read::GROUP | read::TOTAL_TIME_ENABLED | read::TOTAL_TIME_RUNNING;
                let descriptor = Descriptor::open(&attr, *place, Some(leader))?;
                descriptor.set_output(&self.rings[ring].owner)?;
                let id = descriptor.own_id()?;
                self.samplers.insert(
                    id,
                    Sampler {
                        _descriptor: descriptor,
                        is_for_exit: pmu == pmu::TRACEPOINT,
                        members: members.clone(),
                    },
                );
            }
        }
        Ok(())
    }

    /// Takes the samples so far.
    pub(super) fn gather(&mut self) {
        for ring in &mut self.rings {
            let is_full =
                |fullest: usize| fullest + MARGIN > self.pages * rustix::param::page_size();
            self.has_lost |= is_full(ring.exchange());
            while let Some((header, record)) = ring.peek() {
                let words = record[Header::SIZE..].as_chunks::<8>().0;
                let word = |bytes: &[u8; 8]| u64::from_ne_bytes(*bytes);
                if let (
                    kind::SAMPLE,
                    [[_, _, _, _, a, b, c, d], id, _, enabled, running, counts @ ..],
                ) = (header.kind, words)
                    && let Some(sampler) = self.samplers.get(&word(id))
                {
                    let tid = u32::from_ne_bytes([*a, *b, *c, *d]);
                    self.ended.extend(sampler.is_for_exit.then_some(tid));
                    let part = self.latest.entry(tid).or_insert_with(|| vec![[0; 3]; self.width]);
                    for &(at, position) in &sampler.members {
                        let now =
                            [counts.get(position).map_or(0, word), word(enabled), word(running)];
                        // Counts only grow, so a new thread has the number of an old one.
                        self.has_lost |= now[2] < part[at][2];
                        part[at] = now;
                    }
                } else {
                    self.has_lost = true;
                }
                ring.consume(header.size);
            }
            self.has_lost |= is_full(ring.exchange());
        }
    }

    /// The parts of the threads that have ended, but for `pid`, or why they cannot be trusted. The gauges must have been read.
    pub(super) fn parts(mut self, pid: u32, gauges: &[Gauge]) -> Result<Parts, &'static str> {
        // A group that is off the PMU takes no sample.
        let took_turns = |gauge: &Gauge| {
            let wanted_ns = gauge.witness.map_or(0, |witness| gauges[witness].growth[2]);
            gauge.growth[2] < wanted_ns - wanted_ns / 100
        };
        if self.has_lost {
            return Err("they came and went too fast to sample");
        } else if gauges.iter().any(took_turns) {
            return Err("events that take turns on the counters cannot be sampled");
        }
        self.latest.retain(|tid, _| *tid != pid && self.ended.contains(tid));
        Ok(self.latest)
    }
}

/// An event that only owns a ring.
fn idle() -> Attr {
    let mut attr = Attr::new(pmu::SOFTWARE, software::DUMMY);
    attr.flags = flag::DISABLED | flag::EXCLUDE_KERNEL;
    attr
}

/// Whether the kernel writes the record of a thread's counts.
pub(super) fn kernel_tells_parts() -> io::Result<bool> {
    let mut attr = idle();
    attr.flags |= flag::INHERIT | flag::INHERIT_STAT;
    writes_at_exit(&attr)
}

/// Whether an inherited event writes anything by the end of a thread, as tried on one of our own.
fn writes_at_exit(attr: &Attr) -> io::Result<bool> {
    let cpu = rustix::thread::sched_getcpu();
    let place = Place { subject: Subject::ThisThread, cpu: Some(cpu as u32) };
    let mut ring = Ring::open(&idle(), place, 1)??;
    let inherited = Descriptor::open(attr, place, None)?;
    inherited.set_output(&ring.owner)?;
    let thread = std::thread::Builder::new().spawn(move || {
        let mut only = rustix::thread::CpuSet::new();
        // Beyond what the set holds, the thread stays where the scheduler has put it.
        if cpu < rustix::thread::CpuSet::MAX_CPU {
            only.set(cpu);
            let _ = rustix::thread::sched_setaffinity(None, &only);
        }
        rustix::thread::gettid()
    })?;
    let tid = thread.join().map_err(|_| io::Error::other("a thread failed"))?;
    // A thread can be joined before its events end. It leaves /proc after they have.
    let (path, began) = (format!("/proc/self/task/{}", tid.as_raw_nonzero()), Instant::now());
    while std::fs::exists(&path)? && began.elapsed() < Duration::from_secs(1) {
        std::thread::sleep(Duration::from_micros(50));
    }
    ring.exchange();
    Ok(ring.peek().is_some())
}
