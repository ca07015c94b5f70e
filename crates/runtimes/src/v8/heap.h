/* Reads V8's functions and strings. The collector moves and frees them, so each is described when first seen. */
#pragma once

/* The fields of `Layout` in `layout.rs`. */
struct v8_layout {
	u64 thread_data, builtins;
	u64 isolate_self, fast_frame, fast_address, exit_frame, entry_frame, is_walkable;
	u64 entry_marker, construct_entry_marker, entry_saves_fast_frame;
	u64 page_flags, page_executable, page_metadata, page_heap;
	u64 stream_size, code_data, code_positions, code_wrapper, code_start, code_flags, code_size, baseline_kind;
	u64 data_literals, data_id, data_shared, data_inlinings;
	u64 function_shared, shared_name, shared_script, shared_flags;
	u64 script_source, script_name, script_line_ends;
	u64 scope_flags, scope_locals, scope_variables, scope_start;
	u64 regexp_data, regexp_source;
	u64 map_type, shared_type, script_type, scope_type;
	u64 string_length, string_data, cons_first, cons_second, sliced_parent, sliced_offset, thin_actual, external_resource;
};

enum { V8_PENDING = 16, V8_TOP_WORDS = 24 };

struct v8_variables {
	/* The thread's isolate, and what sets its keys apart from those of others. */
	u64 isolate, seed;
	/* The next frame, the address in its code or 0, and what it must lie above and may not. */
	u64 frame, address, floor, outermost;
	/* While C++ frames are taken: how many more may be, and the frame that called them with its address. */
	u64 natives_left, exit_frame, exit_address;
	u64 is_whole;
	/* The code that was last found, its first instruction and its kind, and the sizes for its description. */
	u64 code, start, kind, sizes[3];
	/* The last page that held no code. */
	u64 other_page;
	/* The strings that are still to be copied, and where in the description they go. */
	u64 pending[V8_PENDING], depth, at, end;
	u64 top[V8_TOP_WORDS];
};

/* `function.rs` reads this. The name's pieces follow, and then those of the script's name. */
struct v8_function {
	u64 script, script_id, script_key, source_length, start, line_offset, name_end;
};
enum { V8_MAX_NAME = 512, V8_MAX_FUNCTION = 2048, V8_MAX_PIECES = 32 };

#define V8_WORK(slot)                                                                    \
	struct work *work = work_in(slot);                                               \
	if (!work)                                                                       \
		return 0;                                                                \
	__attribute__((unused)) struct v8_layout *layout = (void *)work->process.settings; \
	__attribute__((unused)) struct v8_variables *own = (void *)work->variables

/* A pointer to an object is one more than its address, and a small integer is in the high half of its word. */
#define V8_FIELD(type, object, offset) USER(type, (object) - 1 + (offset))
#define V8_SMALL(object, offset) V8_FIELD(u32, object, (offset) + 4)
enum { V8_ARRAY_LENGTH = 8, V8_ARRAY_DATA = 16 };
#define V8_ELEMENT(array, index) V8_FIELD(u64, array, V8_ARRAY_DATA + 8 * (index))

enum { V8_NO_STRING = 0x80, V8_NO_TYPE = 0xffff };

INLINE u64 v8_type(u64 object, u64 map_type)
{
	unsigned short type;

	if ((object & 7) != 1)
		return V8_NO_TYPE;
	u64 map = V8_FIELD(u64, object, 0);

	/* An object that is being moved has its new address here. The rest of it stays as it was. */
	if (map && !(map & 1))
		map = USER(u64, map);
	return (map & 7) != 1 || copy_user(&type, sizeof type, map - 1 + map_type) ? V8_NO_TYPE : type;
}
#define V8_TYPE(object) v8_type(object, layout->map_type)

/* Takes one pending string. A flat one is appended as a piece: two bytes for twice its size, plus one if its
 * characters are wide, and then those. It gives 0 if the string cannot be read. */
CHECKED_ONCE int v8_piece(u32 slot)
{
	enum { FORM = 7, FLAT = 0, CONS = 1, EXTERNAL = 2, SLICED = 3, THIN = 5, NARROW = 8, UNCACHED = 16 };
	V8_WORK(slot);
	u64 string = own->pending[MASKED(--own->depth, V8_PENDING - 1)], type = V8_TYPE(string), skipped = 0;
	u64 size = V8_FIELD(u32, string, layout->string_length);

	if (type < V8_NO_STRING && (type & FORM) == CONS && own->depth + 2 <= V8_PENDING) {
		own->pending[MASKED(own->depth++, V8_PENDING - 1)] = V8_FIELD(u64, string, layout->cons_second);
		own->pending[MASKED(own->depth++, V8_PENDING - 1)] = V8_FIELD(u64, string, layout->cons_first);
		return 1;
	}
	if ((type & FORM) == SLICED) {
		skipped = V8_SMALL(string, layout->sliced_offset);
		string = V8_FIELD(u64, string, layout->sliced_parent), type = V8_TYPE(string);
	}
	if ((type & FORM) == THIN)
		string = V8_FIELD(u64, string, layout->thin_actual), type = V8_TYPE(string);
	u64 data = string - 1 + layout->string_data, is_wide = !(type & NARROW);

	if (type >= V8_NO_STRING)
		return 0;
	if ((type & (FORM | UNCACHED)) == EXTERNAL)
		data = V8_FIELD(u64, string, layout->external_resource + 8);
	else if ((type & FORM) != FLAT)
		return 0;
	if (own->at + 2 >= own->end)
		return 1;
	size <<= is_wide;
	if (size > own->end - own->at - 2)
		size = own->end - own->at - 2;
	u8 *to = work->description.bytes + MASKED(own->at, V8_MAX_FUNCTION - 1);

	to[0] = size << 1 | is_wide, to[1] = size >> 7;
	own->at += 2 + size;
	return !copy_user(to + 2, MASKED(size, V8_MAX_FUNCTION - 1), data + (skipped << is_wide));
}

/* Appends a string, or as much of it as fits before `end`. If it cannot be read, it appends nothing and gives 0. */
INLINE int v8_text(u32 slot, struct v8_variables *own, u64 string, u64 end)
{
	u64 start = own->at;

	own->pending[0] = string, own->depth = 1, own->end = end;
	for (int piece = 0; piece < V8_MAX_PIECES && own->depth && v8_piece(slot); piece++)
		if (!own->depth)
			return 1;
	own->at = start;
	return 0;
}

/* Gives the name in a compiled function's `ScopeInfo`, or what stands for none, and notes where the function starts. */
CHECKED_ONCE u64 v8_scope_name(u32 slot, u64 scope)
{
	enum { HAS_CLASS_VARIABLE = 1 << 10, HAS_NAME = 3 << 12, HAS_INFERRED_NAME = 1 << 14, MAX_LISTED_NAMES = 75 };
	V8_WORK(slot);
	struct v8_function *function = (void *)work->description.bytes;
	u64 flags = V8_FIELD(u32, scope, layout->scope_flags), locals = V8_SMALL(scope, 8 + 8 * layout->scope_locals);
	u64 index = 1 + layout->scope_variables + locals + (locals < MAX_LISTED_NAMES ? locals : 1), name = 0;

	index += !!(flags & HAS_CLASS_VARIABLE);
	if (flags & HAS_NAME)
		name = V8_FIELD(u64, scope, 8 * index), index += 2;
	if (flags & HAS_INFERRED_NAME) {
		if (!(name & 1) || !V8_FIELD(u32, name, layout->string_length))
			name = V8_FIELD(u64, scope, 8 * index);
		index++;
	}
	function->start = V8_SMALL(scope, layout->scope_start ?: 8 * index);
	return name;
}

/* The script of a `SharedFunctionInfo`, or 0 if it is none or that of a builtin. */
CHECKED_ONCE u64 v8_script(u32 slot, u64 shared)
{
	enum { DEBUG_INFO_SCRIPT = 24 };
	V8_WORK(slot);

	if (V8_TYPE(shared) != layout->shared_type)
		return 0;
	u64 script = V8_FIELD(u64, shared, layout->shared_script);

	if (V8_TYPE(script) == layout->script_type)
		return script;
	/* In Node.js 20 a debugger puts an object of its own between the two. */
	script = V8_FIELD(u64, script, DEBUG_INFO_SCRIPT);
	return V8_TYPE(script) == layout->script_type ? script : 0;
}

/* It stands for a function that could not be described. */
enum { V8_UNNAMED = 2 };

/* The key of a `SharedFunctionInfo`'s description, or 0 if it has no script. Addresses are reused, but an isolate
 * numbers its scripts, and a script its functions. */
CHECKED_ONCE u64 v8_function_key(u32 slot, u64 shared)
{
	V8_WORK(slot);
	struct v8_function *function = (void *)work->description.bytes;
	u64 script = v8_script(slot, shared);

	if (!script)
		return 0;
	u64 id = V8_SMALL(script, layout->script_line_ends + 8), name = V8_FIELD(u64, shared, layout->shared_name);
	u64 key = mix(mix(mix(mix(own->seed, id), V8_FIELD(u32, shared, layout->shared_flags + 4)), shared), name) | 1;

	if (is_described(key))
		return key;
	function->script = script, function->script_id = id, function->script_key = mix(own->seed, id);
	function->source_length = V8_FIELD(u32, V8_FIELD(u64, script, layout->script_source), layout->string_length);
	function->line_offset = V8_SMALL(script, layout->script_name + 8);
	/* A function that runs has been compiled, and so has a scope. */
	if (V8_TYPE(name) != layout->scope_type)
		return V8_UNNAMED;
	name = v8_scope_name(slot, name);
	own->at = sizeof *function;
	if (V8_TYPE(name) < V8_NO_STRING && !v8_text(slot, own, name, V8_MAX_NAME))
		return V8_UNNAMED;
	function->name_end = own->at;
	v8_text(slot, own, V8_FIELD(u64, script, layout->script_name), V8_MAX_FUNCTION);
	describe(work, key, own->at);
	return is_described(key) ? key : V8_UNNAMED;
}
