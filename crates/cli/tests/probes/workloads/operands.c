/* Static probes with each form of operand that x86-64 has. */
#include <sys/sdt.h>

#define PROBE(name, operands, ...) __asm__ volatile(STAP_PROBE_ASM(forms, name, operands)::__VA_ARGS__ : "memory")

long table[4] = { 100, 101, 102, 103 };
short shorts[4] = { -1, -2, -3, -4 };
const char *words[] = { "zero", "one", "the second" };
double half = 0.5;
__thread int own[2] = { 11, -12 };

int main(void)
{
	for (long i = 0; i < 3; i++) {
		PROBE(indexed, -8@8(%%rdx,%%rax,8) -2@(%%rcx,%%rax,2) 2@(%%rcx,%%rax,2) 8@%%rax 8@(%%rsi,%%rax,8),
		      "a"(i), "d"(table), "c"(shorts), "S"(words));
#ifndef __PIE__
		PROBE(absolute, -8@table(,%%rax,8) -2@shorts+2(%%rdx) -8@table+24, "a"(i), "d"(2 * i));
#endif
	}
	PROBE(symbols, -8@table+16(%%rip) -8@8+table(%%rip) -4@%%fs:4+own@tpoff, "r"(own));
	PROBE(bytes, 1@%%ah -1@%%ah -1@%%al -2@%%ax 1@$-1 -4@$0x10, "a"(0x1fe85));
	PROBE(real, 8f@half(%%rip) 4f@%%eax 8f@%%xmm0, "a"(0xc0200000));
	/* Its sites have different sizes, and other bits lie beside the narrow one. */
	PROBE(mixed, -4@%%eax, "a"(0x7fffffffeL));
	PROBE(mixed, -8@%%rax, "a"(1L << 40));
	PROBE(mixed, -4@$-3, "a"(0));
	return 0;
}
