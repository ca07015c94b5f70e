//! The eBPF side: loading the walkers, telling them of processes, and taking in what they send.

mod captures;
mod descriptions;
mod mirror;

use perfscope_core::bpf::{Companion, Hook, Relay};
use perfscope_core::{CatalogEvent, Error, ErrorKind, Result, monotonic_ns};

pub(crate) use self::captures::{Capture, Captures, Order};
pub(crate) use self::descriptions::Descriptions;
pub(crate) use self::mirror::{Mirror, Thread};
use crate::sample::takes_user_stack;

// `walk.h` has the same numbers.
const MAX_SETTINGS: usize = 63;
const CAPTURE: u8 = 1;
const DESCRIPTION: u8 = 2;
const PROGRAM: u64 = 1 << 63;

/// `struct process`.
pub(crate) type Settings = [u64; 1 + MAX_SETTINGS];

/// Whom a walker's settings are for.
#[derive(Clone, Copy)]
pub(crate) enum Key {
    Process(u32),
    /// The processes of the program with this inode, until each has settings of its own.
    Program(u64),
}

impl Key {
    fn number(self) -> u64 {
        match self {
            Self::Process(pid) => pid.into(),
            Self::Program(inode) => PROGRAM | inode,
        }
    }
}

pub(crate) struct Walker {
    companion: Companion,
    /// For each event of the catalog, when its captures are taken, if it has any.
    pub(crate) orders: Vec<Option<Order>>,
    /// The events that want frames and get none, each with the cause.
    pub(crate) refusals: Vec<(String, Error)>,
    pub(crate) captures: Captures,
    pub(crate) descriptions: Descriptions,
    ring_bytes: usize,
    drained_ns: u64,
}

impl Walker {
    /// `events` has `None` for those that want no frames.
    pub(crate) fn load<'a>(
        events: impl Iterator<Item = Option<&'a CatalogEvent>>,
        relay: Option<&Relay>,
        everyone: bool,
    ) -> Result<Self> {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let ring_bytes = (cpus << 19).next_power_of_two().clamp(8 << 20, 64 << 20);
        let events: Vec<_> = events.collect();
        let wants_leaf = !events.iter().flatten().any(|event| takes_user_stack(&event.attr));
        let is_arm64 = cfg!(target_arch = "aarch64");
        let settings = [("everyone", everyone), ("is_arm64", is_arm64), ("wants_leaf", wants_leaf)];
        let settings = settings.map(|(name, value)| (name, value.into()));
        let mut companion =
            Companion::load(include_bytes!("walker.o"), &settings, ring_bytes as u32)?;
        let sleeps = relay.filter(|relay| relay.is_of_sleeps());
        sleeps.map_or(Ok(()), |relay| companion.follow(relay, "on_sleep"))?;
        let mut refusals = Vec::new();
        let attach = |event: Option<&CatalogEvent>| {
            let (event, hook) = (event?, Hook::of(event?));
            let attached = match (hook, relay) {
                (Hook::Sample, Some(relay)) => companion.follow(relay, "on_sample"),
                (Hook::Sample, None) => {
                    Err(Error::new(ErrorKind::Unsupported, "it has another eBPF program"))
                }
                (Hook::Tracepoint, _) => companion.attach(event, "on_tracepoint"),
                (Hook::SystemCall, _) => companion.attach(event, "on_system_call"),
                (Hook::Probe, _) => companion.attach(event, "on_probe"),
            };
            attached.map_err(|cause| refusals.push((event.name.clone(), cause))).ok()?;
            Some(if hook == Hook::Tracepoint { Order::After } else { Order::Before })
        };
        let orders = events
            .into_iter()
            .map(|event| event.filter(|_| sleeps.is_none()))
            .map(attach)
            .collect();
        let (captures, descriptions) = Default::default();
        Ok(Self { companion, orders, refusals, captures, descriptions, ring_bytes, drained_ns: 0 })
    }

    /// Walker 0 walks nothing. It lets a process's descendants, or a program's forks, be walked before they are known.
    pub(crate) fn set(&mut self, key: Key, walker: u32, tag: u32, settings: &[u64]) -> Result<()> {
        let mut value = [0; 1 + MAX_SETTINGS];
        value[0] = u64::from(tag) << 32 | u64::from(walker);
        value[1..][..settings.len()].copy_from_slice(settings);
        self.companion.put("processes", key.number(), value)
    }

    pub(crate) fn settings(&self, pid: u32) -> Option<Settings> {
        self.companion.find("processes", Key::Process(pid).number())
    }

    pub(crate) fn forget(&mut self, key: Key) {
        self.companion.remove::<{ 1 + MAX_SETTINGS }>("processes", key.number());
    }

    /// Takes in at least what was sent up to a little after `time_ns`.
    #[inline]
    pub(crate) fn reach(&mut self, time_ns: u64) {
        if time_ns + captures::MAX_DELAY_NS > self.drained_ns {
            self.drain();
        }
    }

    pub(crate) fn drain(&mut self) {
        self.drained_ns = monotonic_ns();
        let (captures, descriptions) = (&mut self.captures, &mut self.descriptions);
        let epoch = descriptions.epoch();
        let drained = self.companion.drain(2 * self.ring_bytes, |record| match record.first() {
            Some(&CAPTURE) => captures.add(record),
            Some(&DESCRIPTION) => descriptions.add(record),
            _ => {}
        });
        if descriptions.epoch() != epoch {
            let _ = self.companion.put("epoch", 0, [descriptions.epoch()]);
        }
        if drained > 0
            && let Some([first_ns @ (1..), last_ns]) = self.companion.get::<2>("gaps", 0)
        {
            let _ = self.companion.put("gaps", 0, [0; 2]);
            captures.add_gap(first_ns..=last_ns.max(first_ns));
        }
    }
}
