/* Finds the code that V8 has generated at an address, and describes what it has inlined. */
#pragma once
#include "heap.h"

enum { V8_PAGE = 256 << 10, V8_ALIGNMENT = 64, V8_HINTS = 1 << 14, V8_REGEXP_KIND = 3 };

/* Where the code around an address began the last time. It is only a hint, and is checked at each use. */
MAP(ARRAY, u32, u64, V8_HINTS) v8_starts SECTION(".maps");

/* Whether the instructions that begin at `start` hold `address`. If so, it sets `code`, `start` and `kind`.
 * They follow a header that points to their `Code`, which points back to them. */
CHECKED_ONCE int v8_is_start(u32 slot, u64 start, u64 address)
{
	V8_WORK(slot);
	struct {
		u64 map, code;
	} header;

	if (start > address || copy_user(&header, sizeof header, start - layout->stream_size) ||
	    (header.code & 0xffff800000000007) != 1 || header.map & 0xffff800000000006)
		return 0;
	u64 known = V8_FIELD(u64, header.code, layout->code_start);
	/* While they are being moved, the old header has the address of the new, and the `Code` has either. */
	u64 is_moving = known - layout->stream_size == header.map ||
			known != start && USER(u64, known - layout->stream_size) == start - layout->stream_size;

	if (known != start && !is_moving || address - start > V8_FIELD(u32, header.code, layout->code_size))
		return 0;
	own->code = header.code, own->start = start, own->kind = V8_FIELD(u8, header.code, layout->code_flags) & 15;
	return 1;
}

/* Tries 64 places, from `start` down. */
CHECKED_ONCE int v8_search(u32 slot, u64 start, u64 address)
{
	for (int step = 0; step < 64; step++, start -= V8_ALIGNMENT)
		if (v8_is_start(slot, start, address))
			return 1;
	return 0;
}

/* Whether an address is in generated code. A function's own pointer would not do: its frames go on running the code
 * that it had before, and a loop that was optimized on the stack runs code that it never had. */
CHECKED_ONCE int v8_find_code(u32 slot, u64 address)
{
	enum { ISOLATE_SIZE = 128 << 10 };
	V8_WORK(slot);
	u64 page = address & -V8_PAGE, start = address & -V8_ALIGNMENT;

	if (!page || page >> 47 || page == own->other_page)
		return 0;
	u64 is_code = USER(u64, page + layout->page_flags) & layout->page_executable;
	u64 metadata = is_code && layout->page_metadata ? USER(u64, page + layout->page_metadata) : page;

	/* The heap is a part of its isolate. */
	if (!is_code || USER(u64, metadata + layout->page_heap) - own->isolate >= ISOLATE_SIZE) {
		own->other_page = page;
		return 0;
	}
	u32 index = mix(own->seed, start) % V8_HINTS;
	u64 *hint = map_find(&v8_starts, &index);

	if (!hint)
		return 0;
	if ((*hint & -V8_PAGE) == page && v8_is_start(slot, *hint, address))
		return 1;
	for (int step = 0; step < V8_PAGE / V8_ALIGNMENT / 64 && start > page; step++, start -= 64 * V8_ALIGNMENT)
		if (v8_search(slot, start, address)) {
			*hint = own->start;
			return 1;
		}
	return 0;
}

/* Maglev's and TurboFan's kinds follow that of the baseline compiler. */
#define V8_IS_OPTIMIZED() (own->kind > layout->baseline_kind)

/* The `SharedFunctionInfo` that the optimized `code` was made for. */
CHECKED_ONCE u64 v8_code_function(u32 slot)
{
	V8_WORK(slot);
	u64 shared = V8_ELEMENT(V8_FIELD(u64, own->code, layout->code_data), layout->data_shared);

	/* From Node.js 22 it is in a wrapper. */
	return V8_TYPE(shared) == layout->shared_type ? shared : V8_FIELD(u64, shared, 8);
}

/* That of an inlined function, by its place among the `literals`. A function that was inlined into itself has none. */
CHECKED_ONCE u64 v8_inlined_function(u32 slot, u64 literals, u64 index)
{
	enum { WEAK = 2 };

	return index == (u32)-1 ? v8_code_function(slot) : V8_ELEMENT(literals, index) & ~WEAK;
}

/* `inlines.rs` reads this. For each inlined call there follow its source position and the key of its function.
 * Two tables come in parts of their own, under the keys that follow this one in steps of two. The first is TurboFan's
 * table of positions. Maglev has none, so its `instructions` and what follows them are sent, and then its relocations. */
struct v8_code {
	u64 function, start, exits, instructions, sizes[2];
};
enum { V8_MAX_PARTS = 16, V8_MAX_INLINED = (MAX_DESCRIPTION - V8_MAX_FUNCTION - sizeof(struct v8_code)) / 16 };

/* Sends a table in parts, or as many of them as there may be. It gives 0 if that fails. */
CHECKED_ONCE int v8_describe_table(u32 slot, u64 key, u64 from, u64 size)
{
	V8_WORK(slot);

	for (u64 at = 0; at < V8_MAX_PARTS * MAX_DESCRIPTION && at < size; at += MAX_DESCRIPTION) {
		u64 left = size - at;

		__asm__ volatile("" : "+r"(left));
		if (left > MAX_DESCRIPTION)
			left = MAX_DESCRIPTION;
		if (copy_user(work->description.bytes, left, from + at))
			return 0;
		describe(work, key += 2, left);
		if (!is_described(key))
			return 0;
	}
	return 1;
}

/* Sends the tables of the optimized `code`, and leaves their sizes and that of its instructions in `sizes`. */
CHECKED_ONCE int v8_describe_tables(u32 slot, u64 key)
{
	enum { STREAM_RELOCATIONS = 16 };
	V8_WORK(slot);
	u64 table = V8_FIELD(u64, own->code, layout->code_positions);

	own->sizes[0] = V8_SMALL(table, V8_ARRAY_LENGTH);
	if (own->kind != layout->baseline_kind + 1)
		return v8_describe_table(slot, key, table - 1 + V8_ARRAY_DATA, own->sizes[0]);
	table = USER(u64, own->start - layout->stream_size + STREAM_RELOCATIONS);
	own->sizes[2] = V8_FIELD(u32, own->code, layout->code_size);
	own->sizes[0] = own->sizes[2] + V8_FIELD(u32, own->code, layout->code_size + 4);
	own->sizes[1] = V8_SMALL(table, V8_ARRAY_LENGTH);
	return v8_describe_table(slot, key, own->start, own->sizes[0]) &&
	       v8_describe_table(slot, key + 2 * V8_MAX_PARTS, table - 1 + V8_ARRAY_DATA, own->sizes[1]);
}

/* The key of the description of the optimized `code`. */
CHECKED_ONCE u64 v8_code_key(u32 slot)
{
	V8_WORK(slot);
	u64 data = V8_FIELD(u64, own->code, layout->code_data);
	u64 key = mix(mix(mix(own->seed, own->code), own->start), V8_ELEMENT(data, layout->data_id)) | 1;

	if (is_described(key))
		return key;
	u64 inlinings = V8_ELEMENT(data, layout->data_inlinings), count = V8_SMALL(inlinings, V8_ARRAY_LENGTH) / 16;

	own->sizes[0] = own->sizes[1] = own->sizes[2] = 0;
	if (count && !v8_describe_tables(slot, key))
		return V8_UNNAMED;
	/* The functions are described in the room before it. */
	struct v8_code *code = (void *)work->description.bytes + V8_MAX_FUNCTION;
	u64(*calls)[2] = (void *)(code + 1), literals = V8_ELEMENT(data, layout->data_literals);

	code->function = v8_function_key(slot, v8_code_function(slot)), code->start = own->start;
	code->exits = V8_ELEMENT(data, layout->data_inlinings + 1) >> 32;
	code->instructions = own->sizes[2], code->sizes[0] = own->sizes[0], code->sizes[1] = own->sizes[1];
	__asm__ volatile("" : "+r"(count));
	if (count > V8_MAX_INLINED)
		count = V8_MAX_INLINED;
	if (copy_user(calls, 16 * count, inlinings - 1 + V8_ARRAY_DATA))
		return V8_UNNAMED;
	for (u32 call = 0; call < V8_MAX_INLINED && call < count; call++)
		calls[call][1] = v8_function_key(slot, v8_inlined_function(slot, literals, (u32)calls[call][1]));
	u64 size = sizeof *code + 16 * count;

	__asm__ volatile("" : "+r"(size));
	if (size > MAX_DESCRIPTION - V8_MAX_FUNCTION)
		return V8_UNNAMED;
	copy_kernel(work->description.bytes, size, code);
	describe(work, key, size);
	return key;
}

/* When code is deoptimized, its frames' return addresses are led to exits at its end. This gives the call's own
 * address again, if it is TurboFan's. `maglev.rs` needs none. */
CHECKED_ONCE u64 v8_call_address(u32 slot, u64 address)
{
	enum { EXIT_SIZE = 4, ENTRY_WORDS = 3 };
	V8_WORK(slot);
	u64 data = V8_FIELD(u64, own->code, layout->code_data), offset = address - own->start;
	u64 exits = V8_ELEMENT(data, layout->data_inlinings + 1) >> 32;

	if (offset < exits)
		return address;
	/* The entries follow the start of the exits and two counts, and each ends in its call's offset. */
	u64 index = layout->data_inlinings + 4 + ENTRY_WORDS * ((offset - exits) / EXIT_SIZE) + 2;

	offset = index < V8_SMALL(data, V8_ARRAY_LENGTH) ? V8_ELEMENT(data, index) >> 32 : exits;
	return offset < exits ? own->start + offset : address;
}

/* The key of the pattern whose `code` has made this frame. Its last two arguments are the isolate and the expression. */
CHECKED_ONCE u64 v8_pattern_key(u32 slot, u64 frame)
{
	enum { DATA_WORDS = 10, MAX_PATTERN = 128 };
	V8_WORK(slot);
	u64 data = USER(u64, frame + 32), is_its_code = 0, key = 0;
	u64 code = layout->code_wrapper ? V8_FIELD(u64, own->code, layout->code_wrapper) : own->code;

	if (layout->regexp_data)
		data = V8_FIELD(u64, data, layout->regexp_data);
	/* The collector does not update that argument. */
	copy_user(own->top, 8 * DATA_WORDS, data - 1);
	for (int word = 0; word < DATA_WORDS && !is_its_code; word++)
		is_its_code = own->top[word] == code || own->top[word] == own->code;
	u64 *words = (void *)work->description.bytes;

	__builtin_memset(words, 0, MAX_PATTERN);
	own->at = 0;
	if (!is_its_code || !v8_text(slot, own, V8_FIELD(u64, data, layout->regexp_source), MAX_PATTERN))
		return V8_UNNAMED;
	for (int word = 0; word < MAX_PATTERN / 8; word++)
		key = mix(key, words[word]);
	if (!is_described(key |= 1))
		describe(work, key, own->at);
	return key;
}
