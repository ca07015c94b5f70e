//! The events that hand out blocks and take them back.

use perfscope_core::{
    Error, Event, EventKind, EventRequest, Notice, Privilege, Result, Scope, Slot, StackRequest,
};
use perfscope_tracefs::Expression;

use crate::engine::{HeapWishes, compile};
use crate::probes::{Heap, HeapChange, HeapMatcher};
use crate::{Context, Needs, TaskName, TypedEvent};

/// `ZERO_SIZE_PTR`, which `kmalloc(0)` gives to every caller.
const EMPTY_BLOCK: u64 = 16;

/// Whose allocations [`Kmemleak`](super::Kmemleak) or [`Kmemprof`](super::Kmemprof) follows.
#[derive(Debug)]
pub struct Allocator {
    kind: Kind,
    free_stacks: bool,
    wishes: HeapWishes,
    readers: Vec<Reader>,
    pub(super) matcher: Option<HeapMatcher>,
    failed: u64,
}

#[derive(Debug)]
enum Kind {
    Kernel,
    Typed { events: Vec<TypedEvent>, allocations: usize, key: Option<String> },
    Heap(Heap),
}

/// How one slot's events are read.
#[derive(Debug)]
struct Reader {
    allocates: bool,
    address: Expression,
    size: Option<Expression>,
    is_system_call: bool,
}

/// What an event did. An address means something only within its `process`; the kernel's have none.
#[derive(Clone, Copy, Debug)]
pub(super) enum Change {
    Allocate {
        process: Option<u32>,
        address: u64,
        size: u64,
        time_ns: u64,
        name: TaskName,
        /// It was sampled once in so many bytes, unless that is 0.
        taken: u32,
    },
    Free {
        process: Option<u32>,
        address: u64,
    },
    /// Some of its blocks were freed, and it is not known which.
    Discard {
        process: Option<u32>,
        time_ns: u64,
    },
}

/// The `_node` events went in Linux 6.1, and the others took over their callers.
const SLAB_ALLOCATIONS: [&str; 4] =
    ["kmalloc", "kmem_cache_alloc", "kmalloc_node", "kmem_cache_alloc_node"];
const SLAB_FREES: [&str; 2] = ["kfree", "kmem_cache_free"];

impl Allocator {
    /// The attributes that its events take.
    pub const ATTRIBUTES: &[&str] = &["key", "ptr", "size"];

    fn of(kind: Kind) -> Self {
        let wishes = HeapWishes::default();
        Self { kind, free_stacks: false, wishes, readers: Vec::new(), matcher: None, failed: 0 }
    }

    /// The kernel's slab allocator: `kmalloc` and the object caches.
    pub fn kernel() -> Self {
        Self::of(Kind::Kernel)
    }

    /// A program's `malloc` and its kin.
    pub fn heap(heap: Heap) -> Self {
        Self::of(Kind::Heap(heap))
    }

    /// Any events. A block's address is its event's `ptr=` or `key=`, or else `key`, or else the field
    /// `ptr`. Its bytes are `size=`, or else the field `bytes_alloc`.
    pub fn events(
        allocations: Vec<TypedEvent>,
        frees: Vec<TypedEvent>,
        key: Option<String>,
    ) -> Result<Self> {
        if allocations.is_empty() || frees.is_empty() {
            return Err(Error::usage("name both the events that allocate and those that free"));
        }
        let allocation_count = allocations.len();
        let events = [allocations, frees].concat();
        for (position, event) in events.iter().enumerate() {
            let spec = event.spec();
            TypedEvent::new(spec.clone(), "following allocations", Self::ATTRIBUTES)?;
            let fault = if spec.has("ptr") && spec.has("key") {
                "ptr= and key= both give the address; keep one"
            } else if position >= allocation_count && spec.has("size") {
                "a free takes no size=, since its bytes are those of the block that it frees"
            } else {
                continue;
            };
            return Err(Error::usage(format!("in '{spec}': {fault}")));
        }
        Ok(Self::of(Kind::Typed { events, allocations: allocation_count, key }))
    }

    /// Takes the stacks of frees too. Those of allocations are always taken.
    #[must_use]
    pub fn free_stacks(self, free_stacks: bool) -> Self {
        Self { free_stacks, ..self }
    }

    /// Follows only some of a [heap](Self::heap)'s blocks: one in so many bytes on average, and every block of that
    /// size or more. The tables then hold unbiased estimates, and say so.
    #[must_use]
    pub fn sample_bytes(mut self, bytes: impl Into<Option<u32>>) -> Self {
        self.wishes.sample_bytes = bytes.into().filter(|&bytes| bytes > 0);
        self
    }

    /// Where a [heap](Self::heap)'s calls are matched and its blocks kept, in a live run.
    #[cfg(feature = "bpf")]
    #[must_use]
    pub fn engine(mut self, engine: crate::in_kernel::Engine) -> Self {
        use crate::in_kernel::Engine;
        self.wishes.in_kernel = (engine != Engine::Auto).then_some(engine == Engine::Bpf);
        self
    }

    /// The bytes for each block that is to be followed, or 0.
    pub(super) fn period(&self) -> u32 {
        self.wishes.sample_bytes.filter(|_| matches!(self.kind, Kind::Heap(_))).unwrap_or(0)
    }

    pub(super) fn needs(&self) -> Needs {
        let stack = Some(StackRequest::default());
        let free_stack = stack.filter(|_| self.free_stacks);
        let mut needs = Needs::default();
        match &self.kind {
            Kind::Kernel => {
                needs.requests.extend(SLAB_ALLOCATIONS.map(|name| {
                    let request = EventRequest::tracepoint("kmem", name).with_stack(stack);
                    if name.ends_with("_node") { request.optional() } else { request }
                }));
                needs.requests.extend(SLAB_FREES.map(|name| {
                    EventRequest::tracepoint("kmem", name).with_stack(free_stack).machine_wide()
                }));
            }
            Kind::Typed { events, allocations, .. } => {
                for (position, event) in events.iter().enumerate() {
                    let request = needs.push_typed(event);
                    if position < *allocations {
                        request.stack = request.stack.or(stack);
                        continue;
                    }
                    request.stack = request.stack.or(free_stack);
                    // Any task or interrupt may free what the target got from the kernel.
                    if !is_of_programs(&request.kind) {
                        request.scope = Scope::Machine;
                    }
                }
            }
            Kind::Heap(heap) => {
                needs.requests = heap.requests(stack, free_stack);
                (needs.prefers_dwarf, needs.copies_in_bursts) = (true, true);
                needs.heap = Some(self.wishes);
            }
        }
        needs
    }

    pub(super) fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        if let Kind::Heap(_) = self.kind {
            self.matcher = Some(HeapMatcher::new(slots)?);
            return Ok(());
        }
        self.readers = slots.iter().map(|slot| self.reader(slot)).collect::<Result<_>>()?;
        let mut allocations = slots.iter().zip(&self.readers).filter(|(_, read)| read.allocates);
        if self.has_sizes()
            && let Some((slot, _)) = allocations.find(|(_, reader)| reader.size.is_none())
        {
            let name = &slot.name;
            return Err(Error::usage(format!(
                "{name} needs a size=, as the other events have one"
            )));
        }
        let is_partial = |slot: &Slot| {
            slot.scope == Scope::Machine
                && cx.catalog().events[slot.index].scope == Scope::Target
                && (cx.origin().target_tids.is_some() || cx.origin().target_cpus.is_some())
        };
        if slots.iter().any(is_partial) {
            cx.notice(Notice::new(
                "fired_elsewhere",
                "frees were recorded only where the target made them, so blocks that others freed \
                 look leaked; record with -a",
            ));
        }
        Ok(())
    }

    fn reader(&self, slot: &Slot) -> Result<Reader> {
        let format = slot.require_format()?;
        let field = |name| format.find_field(name).map(|_| name);
        let (allocates, address, size) = match &self.kind {
            Kind::Typed { events, allocations, key } => {
                let spec = events[slot.request].spec();
                let address = spec.value("ptr").or(spec.value("key")).or(key.as_deref());
                (slot.request < *allocations, address, spec.value("size"))
            }
            _ => (slot.request < SLAB_ALLOCATIONS.len(), None, None),
        };
        let address = address.or(field("ptr")).ok_or_else(|| {
            let fields: Vec<_> = format.fields().iter().map(|field| field.name()).collect();
            Error::usage(format!(
                "{0} has no field 'ptr'; name the address, as in {0}//ptr=FIELD/. Its fields are {1}",
                slot.name,
                fields.join(", ")
            ))
        })?;
        let size = size.or(field("bytes_alloc")).filter(|_| allocates);
        Ok(Reader {
            allocates,
            address: compile("the address", address, slot)?,
            size: size.map(|size| compile("size", size, slot)).transpose()?,
            is_system_call: format.system().ends_with("syscalls"),
        })
    }

    pub(super) fn label<'a>(&'a self, slot: &'a Slot) -> &'a str {
        match &self.kind {
            Kind::Kernel => &slot.name,
            Kind::Typed { events, .. } => events[slot.request].label(slot),
            Kind::Heap(_) => "heap",
        }
    }

    pub(super) fn has_sizes(&self) -> bool {
        self.matcher.is_some() || self.readers.iter().any(|reader| reader.size.is_some())
    }

    /// What an event changed, frees first.
    #[inline]
    pub(super) fn event(
        &mut self,
        slot: &Slot,
        event: &Event<'_>,
        cx: &mut Context<'_>,
    ) -> [Option<Change>; 3] {
        let Some(matcher) = &mut self.matcher else {
            return [self.read(slot, event, cx), None, None];
        };
        let process = Some(event.pid);
        matcher.event(slot, event).map(|change| {
            Some(match change? {
                HeapChange::Allocate { address, size } => {
                    allocation(process, address, size, event, cx)
                }
                HeapChange::Free { address } => Change::Free { process, address },
                HeapChange::Discard => Change::Discard { process, time_ns: event.time_ns },
            })
        })
    }

    #[inline]
    fn read(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) -> Option<Change> {
        let reader = &self.readers[slot.number];
        let address = cx.eval(&reader.address, event)? as u64;
        let process =
            (reader.is_system_call || event.privilege == Privilege::User).then_some(event.pid);
        if !reader.allocates {
            return Some(Change::Free { process, address });
        }
        let size = reader.size.as_ref().map_or(Some(0), |size| cx.eval(size, event))?.max(0) as u64;
        // Null, or an errno: a failed page allocation has the frame number -1.
        if (-4095..=0).contains(&(address as i64)) {
            self.failed += 1;
            return None;
        }
        let is_block = address != EMPTY_BLOCK || size != 0 || reader.size.is_none();
        is_block.then(|| allocation(process, address, size, event, cx))
    }

    pub(super) fn lost(&mut self) {
        self.matcher.iter_mut().for_each(HeapMatcher::lost);
    }

    /// What qualifies the blocks that seem not to have been freed.
    pub(super) fn notes(&self) -> impl Iterator<Item = String> {
        let failed = (self.failed > 0).then(|| {
            format!("{} allocations gave 0 or an errno, and are left out as failed", self.failed)
        });
        let slab = matches!(self.kind, Kind::Kernel).then(|| {
            "caches, and objects that the kernel frees late or in bulk, are listed too; \
             a leak is a row that keeps growing"
                .to_owned()
        });
        [failed, slab].into_iter().flatten()
    }
}

fn allocation(
    process: Option<u32>,
    address: u64,
    size: u64,
    event: &Event<'_>,
    cx: &Context<'_>,
) -> Change {
    let (time_ns, name) = (event.time_ns, cx.task_name(event.tid));
    Change::Allocate { process, address, size, time_ns, name, taken: 0 }
}

/// Whether an event speaks of its own process's memory, by the names that uprobes' groups go by.
fn is_of_programs(kind: &EventKind) -> bool {
    match kind {
        EventKind::Probe(probe) => probe.starts_with('u'),
        EventKind::Tracepoint { system, .. } => {
            system.ends_with("syscalls")
                || ["probe_", "sdt_", "uprobes"].iter().any(|prefix| system.starts_with(prefix))
        }
        _ => false,
    }
}
