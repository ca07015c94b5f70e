/* Sends the names of HotSpot's methods, and what its compilers inlined, while a thread's frames keep them alive. */
#pragma once
#include "state.h"

/* `method.rs` reads this. The bytes of the class's name, the method's, the file's and the line table follow. */
struct hotspot_method {
	u64 method, body, class;
	u32 sizes[4];
};
#define HOTSPOT_UNREAD (~0U)
/* Stands for a place in the bytecode, or in an nmethod, that is not known. */
#define HOTSPOT_NOWHERE (~0U)

/* A site's scopes are listed above the room that a method's description takes. */
enum { HOTSPOT_SCOPES_AT = 6144, HOTSPOT_MAX_SCOPES = 128 };

/* Appends one part of a method's description, and gives the new size of the whole. */
INLINE u64 hotspot_append(struct work *work, int part, u64 at, u64 from, u64 size, u64 most)
{
	struct hotspot_method *description = (void *)work->description.bytes;
	long failure = copy_user(work->description.bytes + MASKED(at, 4095), MASKED(size, most), from);

	description->sizes[part] = failure || size > most ? HOTSPOT_UNREAD : size;
	return at + (failure || size > most ? 0 : size);
}

INLINE u64 hotspot_append_symbol(struct work *work, int part, u64 at, u64 symbol, u64 most)
{
	struct hotspot_layout *layout = (void *)work->process.settings;

	return hotspot_append(work, part, at, symbol + layout->symbol_text,
			      USER(unsigned short, symbol + layout->symbol_length), most);
}

/* The first three words of the description are in place. */
INLINE void hotspot_describe_method(struct work *work, u64 key, u64 pool, u64 name)
{
	enum { HAS_LINES = 1, MAX_LINES = 2047 };
	struct hotspot_layout *layout = (void *)work->process.settings;
	struct hotspot_variables *own = (void *)work->variables;
	struct hotspot_method *description = (void *)work->description.bytes;
	u64 at = hotspot_append_symbol(work, 0, sizeof *description, description->class, 1023);

	at = hotspot_append_symbol(work, 1, at, name, 511);
	u64 file = USER(unsigned short, pool + layout->pool_file);

	at = hotspot_append_symbol(work, 2, at, file ? USER(u64, pool + layout->pool_size + 8 * file) : 0, 255);
	/* The line table follows the bytecode. Only its end mark tells its size. */
	u64 lines = own->bytecode + own->bytecode_size;
	u64 size = description->body + 8 * (u64)USER(u32, description->body + layout->body_words) - lines;

	size = (size < MAX_LINES ? size : MAX_LINES) * (USER(u8, description->body + layout->body_flags) & HAS_LINES);
	describe(work, key, hotspot_append(work, 3, at, lines, size, MAX_LINES));
}

/* The key of a method's description, or 0 if this is no method.
 *
 * When a class is unloaded, the next one gets all its addresses. But a symbol begins with a count of references, a
 * random number and its length, and the names that a generator makes differ at their ends. */
CHECKED_ONCE u64 hotspot_method(u32 slot, u64 method)
{
	enum { COUNT_BITS = 16 };
	HOTSPOT_WORK(slot);
	struct hotspot_method *description = (void *)work->description.bytes;
	u64 body = USER(u64, method + layout->method_body), pool = USER(u64, body + layout->body_pool);
	u64 class = USER(u64, USER(u64, pool + layout->pool_class) + layout->class_name);

	if (!class)
		return 0;
	u64 name = USER(u64, pool + layout->pool_size + 8 * (u64)USER(unsigned short, body + layout->body_name));
	u64 head = USER(u64, class) >> COUNT_BITS, length = (unsigned short)(head >> 16);
	u64 key = mix(mix(mix(mix(work->salt, method), class), name), head);

	own->bytecode = body + layout->body_size, own->cache = USER(u64, pool + layout->pool_cache);
	own->bytecode_size = USER(unsigned short, body + layout->body_code_size);
	key = mix(mix(key, USER(u64, name) >> COUNT_BITS), USER(u32, class + layout->symbol_text + length - 4));
	key = mix(key, own->bytecode_size) | 1;
	if (!is_described(key)) {
		description->method = method, description->body = body, description->class = class;
		hotspot_describe_method(work, key, pool, name);
	}
	return key;
}

/* The first place at or after `offset` in the code that the nmethod has a record of: its offset in the upper half, and
 * its innermost scope in the lower. It gives 0 if there are no records, as in the wrapper of a native method. */
CHECKED_ONCE u64 hotspot_find_place(u32 slot, u64 offset)
{
	enum { MAX_STEPS = 20 };
	HOTSPOT_WORK(slot);
	u64 first = HOTSPOT_BLOB(u32, nmethod_places), size = layout->place_size;
	u64 count = (HOTSPOT_BLOB(u32, nmethod_places_end) - first) / size;

	if (!count)
		return 0;
	first += layout->is_split ? HOTSPOT_BLOB(u64, nmethod_immutable) : own->blob;
	for (int step = 0; step < MAX_STEPS && count > 1; step++) {
		u64 half = count / 2;
		s64 distance = (s64)USER(int, first + (half - 1) * size + layout->place_pc) - (s64)offset;

		/* Without a branch, the verifier has one path to follow. */
		first += MASKED(distance >> 63, half * size), count -= half;
	}
	return (u64)USER(u32, first + layout->place_pc) << 32 | USER(u32, first + layout->place_scope);
}

/* The compressed number at `at` in `bytes`, with the place after it in the upper half. */
CHECKED_ONCE u64 hotspot_number(u32 slot, u64 at)
{
	enum { MAX_BYTES = 5, MORE_FOLLOWS = 192 };
	HOTSPOT_WORK(slot);
	u32 number = 0, byte = MORE_FOLLOWS;

	for (int index = 0; index < MAX_BYTES && byte >= MORE_FOLLOWS; index++) {
		byte = own->bytes[MASKED(at++, 15)];
		number += (byte - layout->excess) << 6 * index;
	}
	return at << 32 | number;
}

INLINE int hotspot_list_scope(struct work *work, u64 key, u32 position)
{
	struct hotspot_variables *own = (void *)work->variables;
	u64 *pair = (u64 *)(work->description.bytes + HOTSPOT_SCOPES_AT) + 2 * MASKED(own->scopes++, HOTSPOT_MAX_SCOPES - 1);

	pair[0] = key, pair[1] = position;
	/* The ring may have had no room for it. */
	return is_described(key);
}

/* Lists the nmethod's next scope, which is three numbers: its caller's scope, its method and its place there. */
CHECKED_ONCE int hotspot_scope(u32 slot)
{
	HOTSPOT_WORK(slot);
	u64 scopes = own->blob, metadata = own->blob;

	if (layout->is_split)
		scopes = HOTSPOT_BLOB(u64, nmethod_immutable), metadata = HOTSPOT_BLOB(u64, nmethod_mutable);
	scopes += HOTSPOT_OFFSET(nmethod_scopes) + own->scope, metadata += HOTSPOT_BLOB(u32, nmethod_metadata);
	if (!own->budget || copy_user(own->bytes, 16, scopes) && copy_user(own->bytes, MASKED(-scopes, 15), scopes))
		return 0;
	u64 caller = hotspot_number(slot, 0), index = hotspot_number(slot, caller >> 32);
	u32 position = hotspot_number(slot, index >> 32) - 1;

	own->budget--, own->scope = (u32)caller;
	return hotspot_list_scope(work, hotspot_method(slot, USER(u64, metadata + 8 * (u64)(u32)index - 8)), position);
}

/* The key of the description of a site in the nmethod: a method's key and a position for each scope, innermost
 * first. It gives 0 if the nmethod has no record of this offset. No two compilations have the same id. */
CHECKED_ONCE u64 hotspot_site(u32 slot, u64 offset)
{
	HOTSPOT_WORK(slot);
	u64 key = mix(mix(mix(~work->salt, own->blob), HOTSPOT_BLOB(u32, nmethod_id)), offset) | 1;

	if (is_described(key))
		return key;
	u64 place = offset == HOTSPOT_NOWHERE ? 0 : hotspot_find_place(slot, offset);

	if (place && place >> 32 != offset)
		return 0;
	own->scope = (u32)place, own->scopes = 0;
	if (!own->scope &&
	    !hotspot_list_scope(work, hotspot_method(slot, HOTSPOT_BLOB(u64, nmethod_method)), HOTSPOT_NOWHERE))
		return key;
	for (int depth = 0; depth < HOTSPOT_MAX_SCOPES && own->scope; depth++)
		if (!hotspot_scope(slot))
			return key;
	if (own->scope)
		return key;
	copy_kernel(work->description.bytes, 16 * HOTSPOT_MAX_SCOPES, work->description.bytes + HOTSPOT_SCOPES_AT);
	describe(work, key, 16 * own->scopes);
	return key;
}
