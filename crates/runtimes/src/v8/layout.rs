//! Where V8 keeps what the walker reads.
//!
//! A build tells much of it in its `v8dbg_` constants. The rest was found in each version, and is fixed there.

/// The versions of V8 in Node.js 20, 22 and 24.
pub(super) const VERSIONS: [[u32; 2]; 3] = [[11, 3], [12, 4], [13, 6]];

/// Each field has the constant that gives it, or `""`, and its value in each of [`VERSIONS`] where that is missing.
macro_rules! layout {
    ($($(#[$about:meta])* $field:ident: $constant:literal, $values:expr;)*) => {
        /// Offsets in bytes, unless said otherwise. `heap.h` has the same fields.
        #[derive(Clone, Copy, Debug)]
        pub(super) struct Layout {
            /// Of the pointer to a thread's isolate, in V8's thread-local data.
            thread_data: u64,
            /// Of the address and the size of the builtins that an isolate runs.
            builtins: u64,
            $($(#[$about])* pub(super) $field: u64,)*
        }

        impl Layout {
            /// `constant` gives the one whose name after `v8dbg_` begins so: some end in a type that changes.
            pub(super) fn of(
                version: [u32; 2],
                [thread_data, builtins]: [u64; 2],
                constant: impl Fn(&str) -> Option<u32>,
            ) -> Option<Self> {
                let column = VERSIONS.iter().position(|known| *known == version)?;
                // Some builds compress their pointers.
                (constant("TaggedSizeLog2")? == 3).then_some(())?;
                let value = |name: &str, values: [u64; 3]| {
                    Some(name).filter(|name| !name.is_empty()).and_then(&constant).map_or(values[column], u64::from)
                };
                Some(Self { thread_data, builtins, $($field: value($constant, $values),)* })
            }

            pub(super) fn settings(&self) -> Vec<u64> {
                vec![self.thread_data, self.builtins, $(self.$field,)*]
            }
        }
    };
}

layout! {
    /// An isolate's stack guard points back to it.
    isolate_self: "", [8; 3];
    /// The frame that has made a quick call of C, and the address in it.
    fast_frame: "", [0xe8, 0xf0, 0x128];
    fast_address: "", [0xf0, 0xf8, 0x120];
    /// `c_entry_fp_`
    exit_frame: "", [0x180, 0x110, 0x140];
    /// `js_entry_sp_`
    entry_frame: "", [0x1a0, 0x1a8, 0x1d8];
    /// `stack_is_iterable_`
    is_walkable: "", [0x45, 0x4d, 0x4d];
    entry_marker: "frametype_EntryFrame", [1; 3];
    construct_entry_marker: "frametype_ConstructEntryFrame", [2; 3];
    entry_saves_fast_frame: "", [0, 0, 1];
    page_flags: "", [8, 0, 0];
    /// A bit in those.
    page_executable: "", [1 << 21, 1 << 18, 1 << 21];
    /// Of the pointer to the rest of a page's header, or 0 if that is in the page.
    page_metadata: "", [0, 8, 8];
    page_heap: "", [16, 24, 64];
    /// The size of the header before generated instructions.
    stream_size: "class_InstructionStream__instruction_start__", [16, 32, 32];
    code_data: "class_Code__deoptimization_data__", [16, 8, 8];
    code_positions: "class_Code__source_position_table__", [24, 16, 16];
    code_wrapper: "", [0, 24, 24];
    code_start: "class_Code__instruction_start__", [40; 3];
    code_flags: "class_Code__flags__", [48, 48, 52];
    code_size: "class_Code__instruction_size__", [56, 52, 56];
    baseline_kind: "CodeKindBaseline", [11, 10, 10];
    /// This and the next three are indices in a `DeoptimizationData`.
    data_literals: "DeoptimizationDataLiteralArrayIndex", [2, 2, 3];
    data_id: "DeoptimizationDataOptimizationIdIndex", [5, 5, 6];
    data_shared: "DeoptimizationDataSharedFunctionInfo", [6, 6, 7];
    data_inlinings: "DeoptimizationDataInliningPositionsIndex", [7, 7, 8];
    function_shared: "class_JSFunction__shared__", [24, 32, 32];
    shared_name: "class_SharedFunctionInfo__name_or_scope_info__", [16, 16, 24];
    shared_script: "class_SharedFunctionInfo__script_", [32, 32, 40];
    /// The function's number in its script follows.
    shared_flags: "class_SharedFunctionInfo__flags__", [48, 48, 56];
    script_source: "class_Script__source__", [8; 3];
    /// The line at which the script begins follows.
    script_name: "class_Script__name__", [16; 3];
    /// The script's number follows.
    script_line_ends: "class_Script__line_ends__", [56; 3];
    scope_flags: "", [12, 12, 8];
    /// This and the next are indices of the words after a `ScopeInfo`'s map.
    scope_locals: "scopeinfo_idx_ncontextlocals", [2; 3];
    scope_variables: "scopeinfo_idx_first_vars", [3, 3, 5];
    /// 0 if it follows the names.
    scope_start: "", [0, 0, 32];
    /// 0 if generated code is given the data, and not the expression.
    regexp_data: "", [24, 24, 0];
    regexp_source: "", [24, 24, 16];
    map_type: "class_Map__instance_type__", [12; 3];
    shared_type: "type_SharedFunctionInfo__", [262, 274, 282];
    script_type: "type_Script__", [167; 3];
    scope_type: "type_ScopeInfo__", [261, 272, 280];
    string_length: "class_String__length__", [12; 3];
    string_data: "class_SeqOneByteString__chars__", [16; 3];
    cons_first: "class_ConsString__first__", [16; 3];
    cons_second: "class_ConsString__second__", [24; 3];
    sliced_parent: "class_SlicedString__parent__", [16; 3];
    sliced_offset: "class_SlicedString__offset__", [24; 3];
    thin_actual: "class_ThinString__actual__", [16; 3];
    /// The address of the characters follows.
    external_resource: "class_ExternalString__resource__", [16; 3];
}
