//! Where a JVM keeps its code, and the offsets that the walker needs. `state.h` has them in the same order.

use std::ops::Range;

use super::method::MethodLayout;
use super::tables::{Tables, text};
use crate::memory::Memory;

/// The tables say nothing of how frames are made or numbers compressed, so only these have been seen to be read right.
const VERSIONS: [u32; 3] = [17, 21, 25];
const HEAPS: usize = 4;
/// The walker's room for a block's header and the blob's.
const MAX_HEADERS: u64 = 511;
const MAX_CODELETS: usize = 1024;

/// The variable that is set once the JVM has begun to generate code.
pub(super) const CALL_RETURN: &str = "StubRoutines::_call_stub_return_address";

const CODE_OFFSETS: [&str; 23] = [
    "HeapBlock::Header::_used",
    "HeapBlock",
    "CodeBlob::_size",
    "CodeBlob::_name",
    "CodeBlob::_header_size",
    "CodeBlob::_frame_size",
    "CodeBlob::_frame_complete_offset",
    "CodeBlob::_code_begin CodeBlob::_code_offset",
    "nmethod",
    "CompiledMethod::_method nmethod::_method",
    "nmethod::_compile_id",
    "nmethod::_orig_pc_offset",
    "CompiledMethod::_deopt_handler_begin nmethod::_deopt_handler_offset",
    "CompiledMethod::_deopt_mh_handler_begin nmethod::_deopt_mh_handler_offset",
    "nmethod::_scopes_pcs_offset",
    // What follows the places, and where the scopes and the metadata are.
    "nmethod::_dependencies_offset nmethod::_scopes_data_offset",
    "CompiledMethod::_scopes_data_begin nmethod::_scopes_data_offset",
    "nmethod::_metadata_offset CodeBlob::_relocation_size",
    // The walker looks at these two only where the first names exist.
    "nmethod::_immutable_data CodeBlob::_code_begin",
    "CodeBlob::_mutable_data CodeBlob::_code_begin",
    "PcDesc",
    "PcDesc::_pc_offset",
    "PcDesc::_scope_decode_offset",
];

const THREAD_OFFSETS: [&str; 11] = [
    "JavaThread::_anchor",
    "JavaThread::_thread_state",
    "JavaThread::_stack_base Thread::_stack_base",
    "JavaThread::_stack_size Thread::_stack_size",
    "JavaThread::_vframe_array_head",
    "vframeArray::_frames",
    "JavaFrameAnchor::_last_Java_sp",
    "JavaFrameAnchor::_last_Java_pc",
    "JavaFrameAnchor::_last_Java_fp",
    "JavaCallWrapper::_anchor",
    "_thread_in_Java",
];

const UPCALL_OFFSETS: [&str; 4] = [
    "CodeBlob::_kind",
    "CodeBlobKind::Upcall",
    "UpcallStub::_frame_data_offset",
    "UpcallStub::FrameData::jfa",
];

/// Such as `17.0.15+6`.
pub(super) fn release(tables: &Tables, memory: &dyn Memory) -> Option<String> {
    text(memory, memory.u64(tables.get("Abstract_VM_Version::_s_vm_release")?)?)
}

pub(super) struct Layout {
    pub(super) methods: MethodLayout,
    offsets: Vec<u64>,
}

impl Layout {
    /// `None` for a JVM that cannot be read.
    pub(super) fn of(tables: &Tables, release: &str) -> Option<Self> {
        let version = release.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok();
        let version: u32 = version.filter(|it| VERSIONS.contains(it))?;
        let all =
            |names: &[&str]| names.iter().map(|it| tables.get(it)).collect::<Option<Vec<_>>>();
        let methods = MethodLayout::of(tables, (version >= 21).into())?;
        let is_split = tables.get("nmethod::_immutable_data").is_some();
        let offsets = [
            vec![is_split.into(), methods.excess.into()],
            all(&CODE_OFFSETS)?,
            methods.offsets().to_vec(),
            all(&THREAD_OFFSETS)?,
            all(&UPCALL_OFFSETS).unwrap_or(vec![0; UPCALL_OFFSETS.len()]),
        ];
        let offsets = offsets.concat();
        let fits = offsets.iter().all(|&offset| offset < 1 << 16)
            && tables.get("HeapBlock")? + tables.get("nmethod")? <= MAX_HEADERS;
        fits.then_some(Self { methods, offsets })
    }
}

/// A JVM that has made its interpreter.
pub(super) struct Vm {
    pub(super) layout: Layout,
    pub(super) code: Range<u64>,
    addresses: Vec<u64>,
}

impl Vm {
    /// `None` while it starts.
    pub(super) fn of(layout: Layout, tables: &Tables, memory: &dyn Memory) -> Option<Self> {
        let reader = Reader { tables, memory };
        let code =
            reader.word(0, "CodeCache::_low_bound")?..reader.word(0, "CodeCache::_high_bound")?;
        let [interpreter, entries] = reader.interpreter()?;
        let (shift, heaps) = reader.heaps()?;
        let ranges =
            [&code, &interpreter, &entries].map(|it| [it.start, it.end.saturating_sub(it.start)]);
        let rest = [reader.word(0, CALL_RETURN)?, shift];
        let addresses = [ranges.as_flattened(), &rest[..], heaps.as_flattened()].concat();
        Some(Self { layout, code, addresses })
    }

    pub(super) fn settings(&self) -> Vec<u64> {
        let pack = |pair: &[u64]| pair.iter().rfold(0, |word, offset| word << 32 | offset);
        self.addresses.iter().copied().chain(self.layout.offsets.chunks(2).map(pack)).collect()
    }
}

/// Reads fields by their names. A static one belongs to the object at 0.
struct Reader<'a> {
    tables: &'a Tables,
    memory: &'a dyn Memory,
}

impl Reader<'_> {
    fn address(&self, object: u64, field: &str) -> Option<u64> {
        object.checked_add(self.tables.get(field)?)
    }

    fn word(&self, object: u64, field: &str) -> Option<u64> {
        self.memory.u64(self.address(object, field)?)
    }

    fn number(&self, object: u64, field: &str) -> Option<u64> {
        self.memory.u32(self.address(object, field)?).map(u64::from)
    }

    /// All of it, and the pieces by which methods are entered.
    fn interpreter(&self) -> Option<[Range<u64>; 2]> {
        /// It is given ample room, and returns the rest when it is done.
        const MAX_SPARE: u64 = 1024;
        let queue = self.word(0, "AbstractInterpreter::_code")?;
        let room = self.number(queue, "StubQueue::_buffer_limit")?;
        let used = self.number(queue, "StubQueue::_queue_end")?;
        let start = self.word(queue, "StubQueue::_stub_buffer")?;
        let end = start.checked_add(used).filter(|_| room.abs_diff(used) < MAX_SPARE)?;
        let (mut codelet, mut first) = (start, None);
        for _ in 0..MAX_CODELETS {
            let purpose =
                text(self.memory, self.word(codelet, "InterpreterCodelet::_description")?)?;
            match (purpose.starts_with("method entry point"), first) {
                (true, None) => first = Some(codelet),
                (false, Some(first)) => return Some([start..end, first..codelet]),
                _ => {}
            }
            let next = codelet.checked_add(self.number(codelet, "InterpreterCodelet::_size")?);
            codelet = next.filter(|&next| next < end)?;
        }
        None
    }

    /// The logarithm of a segment's size, and the start and the map of segments of each code heap, in order.
    fn heaps(&self) -> Option<(u64, [[u64; 2]; HEAPS])> {
        let list = self.word(0, "CodeCache::_heaps")?;
        let count = self.number(list, "GrowableArrayBase::_len")?;
        let items = self.word(list, "GrowableArray<int>::_data")?;
        let (mut shift, mut heaps) = (None, [[u64::MAX, 0]; HEAPS]);
        for index in 0..count {
            let heap = self.memory.u64(items.checked_add(8 * index)?)?;
            let start = |space| self.word(self.address(heap, space)?, "VirtualSpace::_low");
            *heaps.get_mut(index as usize)? =
                [start("CodeHeap::_memory")?, start("CodeHeap::_segmap")?];
            shift = self.number(heap, "CodeHeap::_log2_segment_size");
        }
        heaps.sort_unstable();
        Some((shift?, heaps))
    }
}
