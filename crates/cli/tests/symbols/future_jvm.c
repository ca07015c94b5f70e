/* Describes itself as HotSpot does, but as a version that nobody knows. */
#include <stddef.h>
#include <time.h>
#include <unistd.h>

struct field {
	const char *type, *name;
	long is_static, offset;
	const void *address;
};

static const char *release = "99.0.1", *call_return = "set";
static struct field fields[] = {
	{ "Abstract_VM_Version", "_s_vm_release", 1, 0, &release },
	{ "StubRoutines", "_call_stub_return_address", 1, 0, &call_return },
	{ 0 },
};

void *gHotSpotVMStructs = fields, *gHotSpotVMTypes = fields + 2, *gHotSpotVMIntConstants = fields + 2;
long gHotSpotVMStructEntryArrayStride = sizeof *fields, gHotSpotVMStructEntryTypeNameOffset = 0;
long gHotSpotVMStructEntryFieldNameOffset = offsetof(struct field, name);
long gHotSpotVMStructEntryIsStaticOffset = offsetof(struct field, is_static);
long gHotSpotVMStructEntryOffsetOffset = offsetof(struct field, offset);
long gHotSpotVMStructEntryAddressOffset = offsetof(struct field, address);
long gHotSpotVMTypeEntryArrayStride = 16, gHotSpotVMTypeEntryTypeNameOffset = 0, gHotSpotVMTypeEntrySizeOffset = 8;
long gHotSpotVMIntConstantEntryArrayStride = 16, gHotSpotVMIntConstantEntryNameOffset = 0;
long gHotSpotVMIntConstantEntryValueOffset = 8;

__attribute__((noinline)) void interpret(void)
{
	while (clock() < 100000)
		;
}

int main(void)
{
	interpret();
	/* The tables are read from the process, so it stays until its input ends. */
	char byte;
	return read(0, &byte, 1) < 0;
}
