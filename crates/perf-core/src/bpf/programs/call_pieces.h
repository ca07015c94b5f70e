/* The record of a system call, and the steps that copy what its arguments point at. `system_calls` in this crate
 * describes the same bytes. */
#pragma once
#include "descriptor.h"

static long (*const copy_user)(void *to, u32 size, u64 from) = (void *)112;
static long (*const copy_user_string)(void *to, u32 size, u64 from) = (void *)114;

enum { VERSION = 1, ARGUMENTS = 6, RESULT = 6, NUMBERS = 512 };
enum { NATIVE, NARROW, SOCKETCALL };
enum { ENTERED = 1, TRIED, RETURNED, RETURNED_APART, BEGUN_EARLIER, REFUSED, NEVER_RETURNED };

struct call {
	u8 version, abi, stage, is_killed;
	/* The bytes of the pieces that follow, and one more than the number of the call that this one resumes. */
	volatile unsigned short size;
	unsigned short resumed;
	int number;
	u32 thread, cpu, pid;
	u64 start_ns, end_ns;
	/* The arguments, then the result. */
	u64 values[ARGUMENTS + 1];
};

enum { AT_EXIT = 1, IS_CUT = 2 };

struct __attribute__((packed)) piece {
	u8 value, flags;
	volatile unsigned short length;
	u8 bytes[2 * LONGEST_PATH];
};

enum { DESCRIPTOR = 1, STRING, STRINGS, BYTES, MESSAGE_ADDRESS, MESSAGE_BYTES };
/* Where a count comes from, if not from one of the values. */
enum { FIXED = 7, BEHIND = 8 };

union step {
	u64 word;
	struct {
		u8 what, value, count, unit;
		/* `commands` has a bit for each number in the second argument's low four bits that the step is for. */
		unsigned short most, commands;
	};
};

/* No piece begins past this. */
enum { ROOM = 1 << 14 };

struct work {
	struct call call;
	u8 pieces[ROOM + sizeof(struct piece)];
	u64 registers[64];
};

/* One for each of the two programs, as some kernels let them preempt each other. */
MAP(PER_CPU_ARRAY, u32, struct work, 2) works SECTION(".maps");

INLINE struct work *work_in(u32 slot)
{
	return map_find(&works, &slot);
}

INLINE struct piece *next_piece(struct work *work)
{
	return (void *)work->pieces + MASKED(work->call.size, ROOM - 1);
}

INLINE void keep_piece(struct work *work, struct piece *piece)
{
	work->call.size += __builtin_offsetof(struct piece, bytes) + piece->length;
}

INLINE u64 value_of(struct work *work, u64 index)
{
	return work->call.values[MASKED(index, 7)];
}

INLINE u32 word_size(struct work *work)
{
	return work->call.abi == NATIVE ? 8 : 4;
}

/* These fill the next piece. They give 0, or 1 if memory could not be read, or 2 if only a part of it could. */
enum { COPIED, UNREAD, PARTLY_READ };

CHECKED_ONCE int copy_strings(u32 slot, u64 address)
{
	enum { MOST = 256 };
	struct work *work = work_in(slot);

	if (!work)
		return UNREAD;
	struct piece *piece = next_piece(work);

	piece->flags |= IS_CUT;
#pragma nounroll
	for (int i = 0; i < MOST && piece->length < LONGEST_PATH; i++, address += word_size(work)) {
		u64 string = 0;

		if (copy_user(&string, word_size(work), address))
			return PARTLY_READ;
		if (!string) {
			piece->flags &= ~IS_CUT;
			break;
		}
		long length = copy_user_string(piece->bytes + MASKED(piece->length, LONGEST_PATH - 1), LONGEST_PATH, string);

		if (length <= 0)
			return PARTLY_READ;
		/* One that may be cut goes without its NUL. */
		piece->length += length == LONGEST_PATH ? length - 1 : length;
		if (length == LONGEST_PATH)
			break;
	}
	return COPIED;
}

/* Adds up `msg_len` in the entries of an array of `mmsghdr` that the call has dealt with. */
CHECKED_ONCE int copy_message_bytes(u32 slot, u64 address)
{
	enum { MOST = 1024 };
	struct work *work = work_in(slot);
	u64 total = 0;

	if (!work)
		return UNREAD;
	u64 word = word_size(work);

#pragma nounroll
	for (u64 i = 0; i < MOST && i < work->call.values[RESULT]; i++) {
		u32 length;

		if (copy_user(&length, sizeof length, address + (8 * i + 7) * word))
			return UNREAD;
		total += length;
	}
	struct piece *piece = next_piece(work);

	piece->value = RESULT, piece->length = sizeof total;
	__builtin_memcpy(piece->bytes, &total, sizeof total);
	return COPIED;
}

INLINE int copy_bytes(struct piece *piece, u64 address, u64 length, u64 most)
{
	if (length > most)
		length = most, piece->flags |= IS_CUT;
	length = MASKED(length, LONGEST_PATH - 1);
	piece->length = length;
	return length && copy_user(piece->bytes, length, address) ? UNREAD : COPIED;
}

INLINE int copy_string(struct piece *piece, u64 address)
{
	long length = copy_user_string(piece->bytes, LONGEST_PATH + 1, address);

	piece->length = length - 1;
	if (length > LONGEST_PATH)
		piece->flags |= IS_CUT;
	return length <= 0 ? UNREAD : COPIED;
}

INLINE int copy_counted(struct work *work, struct piece *piece, union step step, u64 address)
{
	u32 count = step.most;

	if (step.count < FIXED)
		count = value_of(work, step.count);
	else if (step.count >= BEHIND && copy_user(&count, sizeof count, value_of(work, step.count)))
		return UNREAD;
	return copy_bytes(piece, address, (u64)count * step.unit, step.most);
}

INLINE int copy_message_address(struct work *work, struct piece *piece, u64 address)
{
	enum { LONGEST_ADDRESS = 128 };
	u64 name = 0;
	u32 length;

	if (copy_user(&name, word_size(work), address) || copy_user(&length, sizeof length, address + word_size(work)))
		return UNREAD;
	return copy_bytes(piece, name, name ? length : 0, LONGEST_ADDRESS);
}

/* Adds the piece that a step makes. It gives 1 if there is more to be had once the kernel has faulted a page in. */
CHECKED_ONCE int take_step(u32 slot, u64 word, u32 flags)
{
	struct work *work = work_in(slot);
	union step step = { word };
	int outcome = COPIED;

	if (!work || work->call.size >= ROOM || !(step.commands >> (work->call.values[1] & 15) & 1))
		return 0;
	struct piece *piece = next_piece(work);
	u64 value = value_of(work, step.value);

	if (step.what == DESCRIPTOR ? (int)value < 0 : !value)
		return 0;
	piece->value = step.value, piece->flags = flags, piece->length = 0;
	if (step.what == DESCRIPTOR)
		piece->length = describe_descriptor((void *)piece->bytes, value);
	else if (step.what == STRING)
		outcome = copy_string(piece, value);
	else if (step.what == BYTES)
		outcome = copy_counted(work, piece, step, value);
	else if (step.what == STRINGS)
		outcome = copy_strings(slot, value);
	else if (step.what == MESSAGE_ADDRESS)
		outcome = copy_message_address(work, piece, value);
	else
		outcome = copy_message_bytes(slot, value);
	if (outcome != UNREAD)
		keep_piece(work, piece);
	return outcome != COPIED;
}
