//! `stat` and `list` on the running kernel.
mod counts;
mod list;
mod options;
mod threads;
mod vendors;

use std::path::PathBuf;

use perfscope_testkit::Workload;

const GETPPID: &str = "syscalls:sys_enter_getppid";

/// Touches 500 fresh pages, and calls getppid 50 times itself and 25 times in a child.
/// With an argument, it first waits for a byte on stdin.
fn planted() -> PathBuf {
    let source = r#"
        #include <sys/mman.h>
        #include <sys/wait.h>
        #include <unistd.h>
        int main(int argc, char **argv) {
            char byte;
            if (argc > 1 && (write(1, "ready\n", 6) != 6 || read(0, &byte, 1) != 1)) return 1;
            long page = sysconf(_SC_PAGESIZE);
            volatile char *memory = mmap(0, 500 * page, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            madvise((void *)memory, 500 * page, MADV_NOHUGEPAGE);
            for (int i = 0; i < 500; i++) memory[i * page] = 1;
            for (int i = 0; i < 50; i++) getppid();
            for (int i = 0; i < 10; i++) close(1000 + i);
            if (fork() == 0) for (int i = 0; i < 25; i++) getppid();
            else wait(0);
        }"#;
    Workload::c("planted", source).build()
}
