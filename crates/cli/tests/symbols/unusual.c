/* Spins in code that is not mapped from a plain ELF file, or that has no unwind table. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))
typedef void (*spinner)(long);
static volatile long sink;

/* 1: dec %rdi; jnz 1b; ret */
static const unsigned char bare[] = {0x48, 0xff, 0xcf, 0x75, 0xfb, 0xc3};
/* The same between sub $40, %rsp and add $40, %rsp. */
static const unsigned char roomy[] = {0x48, 0x83, 0xec, 40, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x48, 0x83, 0xc4, 40, 0xc3};

KEEP void own_spin(long rounds) { while (rounds--) sink++; }

/* Neither has a table or a frame pointer, and the outer uses rbp for itself. */
void tableless(long);
__asm__(".text\n.type tableless, @function\ntableless: push %rbp; push %rbx; sub $24, %rsp; mov $1, %ebp\n"
        "call tableless_leaf; add $24, %rsp; pop %rbx; pop %rbp; ret\n.size tableless, . - tableless\n"
        ".type tableless_leaf, @function\ntableless_leaf: 1: dec %rdi; jnz 1b; ret\n"
        ".size tableless_leaf, . - tableless_leaf\n");
/* Its instructions do not say how large its frame is. */
void obscure(long);
__asm__(".type obscure, @function\nobscure: mov $64, %eax; sub %rax, %rsp\n1: dec %rdi; jnz 1b; add %rax, %rsp; ret\n"
        ".size obscure, . - obscure\n");

KEEP void caller(spinner spin) {
    for (clock_t end = clock() + CLOCKS_PER_SEC / 8; clock() < end;) spin(1000000);
}

static void *generate(int file, const unsigned char *code, size_t size) {
    if (file >= 0 && write(file, code, size) < 0) exit(1);
    void *at = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | (file < 0 ? MAP_ANONYMOUS : 0), file, 0);
    return file < 0 ? memcpy(at, code, size) : at;
}

static void *name(void *code) {
    char path[64];
    sprintf(path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "w");
    fprintf(map, "%lx 10 generated\n", (long)code);
    fclose(map);
    fprintf(stderr, "wrote %s\n", path);
    return code;
}

static void *dump(void *code) {
    /* A CIE, and an FDE whose frame is 48 bytes from the fourth byte to the thirteenth. */
    static const unsigned char table[] = {
        20, 0, 0, 0, 0, 0, 0, 0, 1, 'z', 'R', 0, 1, 0x78, 16, 1, 0x1b, 0x0c, 7, 8, 0x90, 1, 0, 0,
        20, 0, 0, 0, 28, 0, 0, 0, 0xd0, 0xff, 0xff, 0xff, sizeof roomy, 0, 0, 0, 0, 0x44, 0x0e, 48, 0x49, 0x0e, 8, 0};
    unsigned header[10] = {0x4a695444, 1, sizeof header, 62, 0, getpid()};
    long unwinding[5] = {4 | (sizeof unwinding + sizeof table) << 32, 0, sizeof table, 0, 0};
    long load[7] = {(sizeof load + sizeof "generated") << 32, 0, 0, (long)code, (long)code, sizeof roomy, 1};
    char path[64];
    sprintf(path, "jit-%d.dump", getpid());
    FILE *file = fopen(path, "w+");
    fwrite(header, sizeof header, 1, file), fwrite(unwinding, sizeof unwinding, 1, file);
    fwrite(table, sizeof table, 1, file), fwrite(load, sizeof load, 1, file), fwrite("generated", 10, 1, file);
    fflush(file);
    mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(file), 0);
    return code;
}

/* Puts a copy of the code around `function` in its place, as a server does for huge pages. */
static int move(struct dl_phdr_info *file, size_t unused, void *function) {
    for (const ElfW(Phdr) *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum; part++) {
        char *start = (char *)file->dlpi_addr + part->p_vaddr, *page = start - part->p_vaddr % 4096;
        size_t size = start + part->p_memsz - page;
        if (part->p_type != PT_LOAD || (size_t)((char *)function - start) >= part->p_memsz) continue;
        void *copy = mmap(0, size, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mremap(memcpy(copy, page, size), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, page);
        if (mprotect(page, size, PROT_READ | PROT_EXEC)) exit(1);
    }
    return 0;
}

int main(int count, char **words) {
    const char *way = words[1];
    spinner spin = count > 2 ? dlsym(dlopen(words[2], RTLD_NOW), "library_spin") : own_spin;
    if (!strcmp(way, "moved")) dl_iterate_phdr(move, spin);
    if (!strcmp(way, "tableless")) spin = tableless;
    if (!strcmp(way, "obscure")) spin = obscure;
    if (!strcmp(way, "bare")) spin = name(generate(-1, bare, sizeof bare));
    if (!strcmp(way, "image")) spin = name(generate(open("image.dll", O_RDWR | O_CREAT, 0600), bare, sizeof bare));
    if (!strcmp(way, "memfd")) spin = name(generate(memfd_create("code", 0), bare, sizeof bare));
    if (!strcmp(way, "jitdump")) spin = dump(generate(-1, roomy, sizeof roomy));
    fputs("ready\n", stderr);
    do caller(spin);
    while (getenv("FOREVER"));
    return 0;
}
