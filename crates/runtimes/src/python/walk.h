/* Follows CPython's frames. Each gives a pair of words: the key of its code object's description, and its place in
 * the bytecode. A key of 0 ends the frames of one call of the interpreter's loop, and comes with an address in that
 * call's native frame, or 0. */
#pragma once

/* The fields of `Layout` in `layout.rs`. An offset that a version lacks is ABSENT. */
struct python_layout {
	u64 minor;
	u64 thread_id, thread_frame, c_frame_current, c_frame_previous;
	u64 frame_code, frame_previous, frame_position, frame_entry, frame_copy;
	u64 code_name, code_file, code_lines, code_first_line, code_version, code_bytecode, code_copies;
	u64 object_type, object_size, string_kind_shift, ascii_size, compact_size;
};
#define ABSENT (~0ULL)

struct python_variables {
	u64 frame, c_frame;
	/* Those of the frame before, which often has the same. */
	u64 code, key, file, file_digest;
	/* The last string or bytes object that was opened: its data, their size, and bytes a character. */
	u64 data, size, width;
	u64 buffer[64];
};

/* `code.rs` reads this. Each part's bytes follow, at NAME_AT, FILE_AT and LINES_AT. */
struct python_description {
	u64 code, first_line;
	struct {
		u64 object, size, width;
	} parts[3];
};
enum { PYTHON_NAME_AT = 96, PYTHON_FILE_AT = 96 + 256, PYTHON_LINES_AT = 96 + 256 + 512 };
/* The innermost frames may be ones that are never shown. */
enum { PYTHON_MAX_FRAMES = 1100, PYTHON_LEAF_FRAMES = 3 };

#define PYTHON_WORK(slot)                                               \
	struct work *work = work_in(slot);                              \
	if (!work)                                                      \
		return 0;                                               \
	struct python_layout *layout = (void *)work->process.settings;  \
	struct python_variables *own = (void *)work->variables

/* Sets `data`, `size` and `width`, which is 0 if the object cannot be read. It gives the object's own hash, or ABSENT. */
CHECKED_ONCE u64 python_open(u32 slot, u64 object, u64 is_string)
{
	enum { COMPACT = 8, ASCII = 16 };
	PYTHON_WORK(slot);
	struct {
		u64 length, hash, state;
	} head;

	own->size = own->width = 0;
	if (copy_user(&head, 17 + 3 * !!is_string, object + layout->object_size))
		return ABSENT;
	u64 state = (u32)head.state >> layout->string_kind_shift;

	own->data = object + layout->object_size + 16, own->width = 1;
	if (is_string) {
		own->data = object + (state & ASCII ? layout->ascii_size : layout->compact_size);
		own->width = state & COMPACT ? state & 7 : 0;
	}
	own->size = head.length * own->width;
	return head.hash;
}

/* A hash of the content of a string or bytes object, or of its first 256 bytes. */
CHECKED_ONCE u64 python_digest(u32 slot, u64 object, u64 is_string)
{
	enum { WORDS = 32 };
	PYTHON_WORK(slot);
	u64 hash = python_open(slot, object, is_string), size = own->size;

	(void)layout;
	if (hash != ABSENT)
		return hash;
	hash = size;
	__asm__ volatile("" : "+r"(size));
	if (size > 8 * WORDS)
		size = 8 * WORDS;
	own->buffer[MASKED(size / 8, 63)] = 0;
	copy_user(own->buffer, size, own->data);
	for (u32 word = 0; word < WORDS && 8 * word < size; word++)
		hash = mix(hash, own->buffer[word]);
	return hash;
}

/* It gives how many bytes it copied. A part that is too long or not in memory gets width 0. */
INLINE u64 python_copy(u32 slot, struct work *work, int part, u64 object, u64 at, u64 room)
{
	struct python_variables *own = (void *)work->variables;
	struct python_description *description = (void *)work->description.bytes;

	python_open(slot, object, part < 2);
	u64 size = own->size;

	description->parts[part].object = object;
	description->parts[part].size = size, description->parts[part].width = 0;
	__asm__ volatile("" : "+r"(size));
	if (size > room || copy_user(work->description.bytes + at, size, own->data))
		return 0;
	description->parts[part].width = own->width;
	return size;
}

/* It gives 0 if this is no code object. */
CHECKED_ONCE u64 python_describe(u32 slot, u64 code, u64 key)
{
	enum { CODE = 'c' | 'o' << 8 | 'd' << 16 | 'e' << 24 };
	PYTHON_WORK(slot);
	struct python_description *description = (void *)work->description.bytes;
	u64 type_name = USER(u64, USER(u64, code + layout->object_type) + layout->object_size + 8);
	/* The name is constant data, which a forked child may not have paged in. */
	u32 letters = USER(u32, type_name);

	(void)own;
	if (!type_name || letters && letters != CODE)
		return 0;
	description->code = code, description->first_line = USER(u32, code + layout->code_first_line);
	python_copy(slot, work, 0, USER(u64, code + layout->code_name), PYTHON_NAME_AT, 256);
	python_copy(slot, work, 1, USER(u64, code + layout->code_file), PYTHON_FILE_AT, 512);
	u64 lines = USER(u64, code + layout->code_lines);

	describe(work, key, PYTHON_LINES_AT + python_copy(slot, work, 2, lines, PYTHON_LINES_AT, MAX_DESCRIPTION - PYTHON_LINES_AT));
	return key;
}

/* A code object's address is soon reused, as are those of its strings. From 3.12 each has a serial number, and
 * before that its content has to tell. */
CHECKED_ONCE u64 python_key(u32 slot, u64 code)
{
	PYTHON_WORK(slot);
	u64 version = layout->code_version == ABSENT ? 0 : USER(u32, code + layout->code_version);
	u64 key = mix(mix(work->salt, code), version), name = USER(u64, code + layout->code_name);

	key = mix(key, name);
	if (!version) {
		u64 file = USER(u64, code + layout->code_file);

		if (file != own->file)
			own->file = file, own->file_digest = python_digest(slot, file, 1);
		key = mix(mix(key, own->file_digest), python_digest(slot, name, 1));
		key = mix(key, python_digest(slot, USER(u64, code + layout->code_lines), 0));
		key = mix(key, USER(u32, code + layout->code_first_line));
	}
	key |= 1;
	return is_described(key) ? key : python_describe(slot, code, key);
}

/* Takes one frame. It gives 0 at the end. */
CHECKED_ONCE int python_step(u32 slot)
{
	enum { OWNED_BY_INTERPRETER = 3, TAG_BITS = 7 };
	PYTHON_WORK(slot);
	u64 frame = own->frame, minor = layout->minor;
	u8 *fields = (u8 *)own->buffer;
#define FIELD(type, offset) (*(type *)(fields + MASKED(offset, 128 - sizeof(type))))

	/* A frame can end at the end of its page. */
	if (!frame || copy_user(fields, MASKED(minor < 11 ? layout->frame_position + 4 : layout->frame_entry + 1, 127), frame))
		return 0;
	u64 code = FIELD(u64, layout->frame_code) & ~TAG_BITS, previous = FIELD(u64, layout->frame_previous);
	u64 entry = minor < 11 ? 1 : FIELD(u8, layout->frame_entry), position, anchor = 0;

	if (minor >= 12 && entry >= OWNED_BY_INTERPRETER) {
		own->frame = previous;
		return put_pair(work, 0, frame);
	}
	if (minor < 11) {
		position = (s64)FIELD(int, layout->frame_position) * (minor == 10 ? 2 : 1);
	} else {
		u64 bytecode = code + layout->code_bytecode;

		/* Without a GIL each thread may run its own copy of the bytecode. */
		if (layout->frame_copy != ABSENT && FIELD(u32, layout->frame_copy))
			bytecode = USER(u64, USER(u64, code + layout->code_copies) + 8 + 8 * (u64)FIELD(u32, layout->frame_copy));
		position = FIELD(u64, layout->frame_position) - bytecode;
	}
#undef FIELD
	if (code != own->code)
		own->code = code, own->key = python_key(slot, code);
	if (!own->key || !put_pair(work, own->key, position))
		return 0;
	own->frame = previous;
	if (minor >= 12 || !entry)
		return 1;
	if (minor == 11)
		anchor = own->c_frame, own->c_frame = USER(u64, anchor + layout->c_frame_previous);
	return put_pair(work, 0, anchor);
}

/* A thread's state is among its thread-specific data, and names that thread. Looking for it there takes no address,
 * so it works in any process of a build, and from the start. It gives 0 for a thread that has none. */
CHECKED_ONCE u64 python_thread_state(u32 slot, u64 table, u64 stride)
{
	enum { KEYS = 32, THREAD_SIZE = 4096 };
	PYTHON_WORK(slot);

	if (copy_user(own->buffer, sizeof own->buffer, table))
		return 0;
	for (u32 key = 0; key < KEYS; key++) {
		u64 state = own->buffer[MASKED(key * stride + stride - 1, 63)];

		/* `pthread_t` is the thread pointer on x86-64, and lies below it on arm64. */
		if (state >= THREAD_SIZE &&
		    work->thread_pointer - USER(u64, state + layout->thread_id) <= (is_arm64 ? THREAD_SIZE : 0))
			return state;
	}
	return 0;
}

CHECKED_ONCE int python_walk(u32 slot)
{
	/* glibc keeps pairs in its `struct pthread`, whose size varies a little. musl has a pointer to plain values. */
	enum { GLIBC_X86 = 0x310, GLIBC_ARM = 0x110 - 0x780, MUSL_X86 = 128, MUSL_ARM = -88 };
	PYTHON_WORK(slot);
	u64 thread = work->thread_pointer;

	if (!thread)
		return 0;
	u64 state = python_thread_state(slot, thread + (is_arm64 ? GLIBC_ARM : GLIBC_X86), 2);

	state = state ?: python_thread_state(slot, USER(u64, thread + (is_arm64 ? MUSL_ARM : MUSL_X86)), 1);
	if (!state)
		return 0;
	own->code = own->key = own->file = own->file_digest = 0;
	own->frame = own->c_frame = USER(u64, state + layout->thread_frame);
	if (layout->c_frame_current != ABSENT)
		own->frame = USER(u64, own->c_frame + layout->c_frame_current);
	for (int depth = 0; depth < (wants_leaf ? PYTHON_LEAF_FRAMES : PYTHON_MAX_FRAMES) && python_step(slot); depth++)
		;
	if (own->frame)
		work->capture.flags |= IS_CUT;
	return 0;
}
