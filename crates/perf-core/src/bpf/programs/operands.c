/* Works out the fields of a uprobe that the kernel's own fetches cannot, such as `(%rdx,%rax,8)`. It keeps every sample. */
#include "uprobe.h"

SETTING u64 is_arm64 = 0;

static void *(*const ring_reserve)(void *ring, u64 size, u64 flags) = (void *)131;
static void (*const ring_submit)(void *record, u64 flags) = (void *)132;
static long (*const copy_user_string)(void *to, u32 size, u64 from) = (void *)114;
static long (*const copy_user_waiting)(void *to, u32 size, u64 from) = (void *)148;

/* A recipe, as the analyzers' `usdt/recipe.rs` makes it. Its low half is the displacement. */
enum { BASE = 32, INDEX = 38, SCALE = 44, INDEX_IS_HALF = 47, INDEX_IS_SIGNED = 48, SIZE = 49, IS_SIGNED = 51 };
enum { IS_MEMORY = 52, IS_HIGH_BYTE = 53, IS_STRING = 54, IS_NARROW = 55, IS_THREAD_LOCAL = 56, IS_FETCHED = 57, MARK = 58 };
enum { NO_REGISTER = 63, MARKED = 0x2d };

/* As in `operands.rs`. */
enum { MAX_RECIPES = 16, MAX_STRING = 1024 };
enum { NUMBER, STRING, FETCHED, UNREADABLE };

struct value {
	u64 time_ns, program_counter;
	u32 tid;
	unsigned short position, kind;
	/* For a string, which follows, its length. */
	u64 number;
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct thread_struct {
	unsigned long fsbase;
};
struct task_struct___local {
	struct thread_struct thread;
};
#pragma clang attribute pop

INLINE u64 register_in(void *registers, u64 index)
{
	return (index & 63) == NO_REGISTER ? 0 : saved_register(registers, index);
}

/* The operand's value if it is a register, and otherwise its address. */
CHECKED_ONCE u64 add_up(u64 recipe, u64 base, u64 index)
{
	struct task_struct___local *task = (void *)task_address();

	if (recipe >> INDEX_IS_HALF & 1)
		index = recipe >> INDEX_IS_SIGNED & 1 ? (s64)(int)index : (u32)index;
	u64 sum = base + (index << (recipe >> SCALE & 7)) + (s64)(int)recipe;

	if (recipe >> IS_NARROW & 1)
		sum = (u32)sum;
	if (recipe >> IS_THREAD_LOCAL & 1 && HAS_FIELD(task->thread.fsbase))
		sum += READ(task->thread.fsbase);
	return sum >> 8 * (recipe >> IS_HIGH_BYTE & 1);
}

INLINE void send_string(struct value *value, int may_wait)
{
	u64 address = value->number, byte;

	/* Its pages are brought in first, as the reader cannot get past a record that is being written. */
	if (may_wait && !copy_user_waiting(&byte, 1, address))
		copy_user_waiting(&byte, 1, address + MAX_STRING - 1);
	struct value *record = ring_reserve(&ring, sizeof *value + MAX_STRING, 0);

	if (!record)
		return add_to_tally(LOST);
	long length = copy_user_string(record + 1, MAX_STRING, address);

	*record = *value;
	record->kind = STRING, record->number = length > 0 ? length - 1 : 0;
	ring_submit(record, NO_WAKEUP);
	add_to_tally(SENT);
}

INLINE void work_out(struct value *value, void *registers, u64 recipe, int may_wait)
{
	u64 number = add_up(recipe, register_in(registers, recipe >> BASE), register_in(registers, recipe >> INDEX));
	u64 bytes = 1 + MASKED((1 << (recipe >> SIZE & 3)) - 1, 7), spare = 64 - 8 * bytes;

	value->kind = recipe >> IS_FETCHED & 1 ? FETCHED : NUMBER, value->number = number;
	if (recipe >> IS_MEMORY & 1 &&
	    (may_wait ? copy_user_waiting(&value->number, bytes, number) : copy_user(&value->number, bytes, number)))
		value->kind = UNREADABLE;
	number = value->number << spare;
	value->number = recipe >> IS_SIGNED & 1 ? (s64)number >> spare : number >> spare;
	if (recipe >> IS_STRING & 1 && value->kind == NUMBER)
		send_string(value, may_wait);
	else if (ring_write(&ring, value, sizeof *value, NO_WAKEUP))
		add_to_tally(LOST);
	else
		add_to_tally(SENT);
}

/* The recipes are the first fields of the place. */
INLINE int work_out_all(void *registers, int may_wait)
{
	enum { X86_IP = 16, ARM_PC = 32 };
	struct value value = { monotonic_ns(), saved_register(registers, is_arm64 ? ARM_PC : X86_IP) };
	struct trace_uprobe *place = current_place(value.program_counter);
	u64 fields = place ? READ(place->tp.nr_args) : 0;

	value.tid = thread_number((void *)task_address());
	for (u64 position = 0; position < MAX_RECIPES && position < fields; position++) {
		u64 recipe = constant_of(place, position);

		if (recipe >> MARK != MARKED)
			break;
		value.position = position;
		work_out(&value, registers, recipe, may_wait);
	}
	return 1;
}

/* From Linux 6.0 a uprobe's program may wait for a page. */
SECTION("uprobe.s") int on_hit_waiting(void *registers)
{
	return work_out_all(registers, 1);
}

SECTION("kprobe") int on_hit(void *registers)
{
	return work_out_all(registers, 0);
}
