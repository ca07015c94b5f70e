/* What HotSpot's walker knows of a JVM, and its variables. */
#pragma once

enum { HOTSPOT_HEAPS = 4 };

/* `Vm::settings` and `Layout::settings` give these in the same order. */
struct hotspot_layout {
	/* Each range is its start and its size. `entries` is the part of the interpreter that makes frames. */
	u64 code[2], interpreter[2], entries[2];
	u64 call_return, segment_shift;
	/* In ascending order. */
	struct {
		u64 start, segments;
	} heaps[HOTSPOT_HEAPS];

	/* 1 where an nmethod has its tables apart from it, and offsets in place of addresses. */
	u32 is_split;
	/* What is added to each byte of a compressed number. */
	u32 excess;
	u32 block_used, block_size;
	u32 blob_size, blob_name, blob_header_size, blob_frame_size, blob_frame_complete, blob_code;
	u32 nmethod_size, nmethod_method, nmethod_id, nmethod_original_pc, nmethod_deopt, nmethod_handle_deopt;
	u32 nmethod_places, nmethod_places_end, nmethod_scopes, nmethod_metadata, nmethod_immutable, nmethod_mutable;
	u32 place_size, place_pc, place_scope;
	u32 method_body, body_size, body_words, body_pool, body_flags, body_code_size, body_name;
	u32 pool_size, pool_cache, pool_class, pool_file, class_name, symbol_length, symbol_text;
	u32 thread_anchor, thread_state, thread_stack_base, thread_stack_size, thread_unpacking, unpacking_frames;
	u32 anchor_sp, anchor_pc, anchor_fp, wrapper_anchor, state_in_java;
	/* `upcall_data` is 0 where the JVM does not describe these stubs. */
	u32 blob_kind, upcall_kind, upcall_data, upcall_anchor;
};

/* How the walk came to a frame, which says how far its registers can be trusted. */
enum {
	/* It was running, and may be half made. */
	HOTSPOT_RUNNING,
	/* It has called a stub or C code without leaving a note of itself. */
	HOTSPOT_IN_LEAF,
	/* It has left such a note, an anchor. */
	HOTSPOT_ANCHORED,
	/* It has called a Java method. */
	HOTSPOT_CALLING,
	HOTSPOT_DONE,
};

struct hotspot_variables {
	u64 pc, sp, fp, state;
	u64 thread, stack_base;
	/* Whether the first frame was found by searching the stack. */
	u64 is_guess;
	/* How many interpreted frames a deoptimization has made but not yet filled in. */
	u64 unfilled;
	/* Of the method that was last looked at. */
	u64 bytecode, bytecode_size, cache;
	/* The next scope of an nmethod, how many have been listed, and how many more this walk may read. */
	u64 scope, scopes, budget;
	u8 bytes[48];
	/* The blob that was last found, and a copy that starts at its block of the code heap. */
	u64 blob;
	u8 block[512];
};

#define HOTSPOT_WORK(slot)                                              \
	struct work *work = work_in(slot);                              \
	if (!work)                                                      \
		return 0;                                               \
	struct hotspot_layout *layout = (void *)work->process.settings; \
	struct hotspot_variables *own = (void *)work->variables;        \
	(void)layout, (void)own

#define HOTSPOT_IN(range, address) ((address) - layout->range[0] < layout->range[1])
#define HOTSPOT_BLOB(type, field) \
	(*(type *)(own->block + MASKED(layout->block_size + layout->field, sizeof own->block - sizeof(type))))
/* A field that some versions have as an address, as an offset. */
#define HOTSPOT_OFFSET(field) (HOTSPOT_BLOB(u32, field) - ((u32)own->blob & (layout->is_split - 1)))
#define HOTSPOT_IS_NMETHOD() (HOTSPOT_BLOB(unsigned short, blob_header_size) == layout->nmethod_size)

/* Finds the blob of the code cache that holds `pc`. Each segment's byte says how far back to go for its start. */
CHECKED_ONCE int hotspot_find_blob(u32 slot, u64 pc)
{
	enum { MAX_HOPS = 96, FREE = 0xff, SMALLEST = 112 };
	HOTSPOT_WORK(slot);
	u64 start = 0, segments = 0, hop = FREE;

	for (int heap = 0; heap < HOTSPOT_HEAPS && pc >= layout->heaps[heap].start; heap++)
		start = layout->heaps[heap].start, segments = layout->heaps[heap].segments;
	u64 segment = (pc - start) >> layout->segment_shift;

	for (int hops = 0; hops < MAX_HOPS && (hop = USER(u8, segments + segment)); hops++)
		segment -= hop;
	u64 block = start + (segment << layout->segment_shift);

	own->blob = block + layout->block_size;
	/* A small blob can end where the memory in use does. */
	if (hop || copy_user(own->block, MASKED(layout->block_size + layout->nmethod_size, 511), block) &&
			   copy_user(own->block, SMALLEST, block))
		return 0;
	return own->block[MASKED(layout->block_used, 15)] && pc - own->blob <= HOTSPOT_BLOB(u32, blob_size);
}
