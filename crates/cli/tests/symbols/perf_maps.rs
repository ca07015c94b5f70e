//! Perf maps as runtimes and editors leave them.

use std::fs;
use std::path::{Path, PathBuf};

use perfscope_symbols::{DebugSearch, Mapping, Symbolizer, SymbolizerBuilder};
use perfscope_testkit::{Run, Workload, perfscope, require, scratch, wait_until};

use crate::symbols::programs::name_at;

/// No process has this pid.
const PID: u32 = u32::MAX - 1;

/// One that looks for maps in `root/tmp`.
pub(crate) fn under(root: &Path, live: bool) -> SymbolizerBuilder {
    fs::create_dir_all(root.join("tmp")).unwrap();
    Symbolizer::builder().live(live).search(DebugSearch::beside_binary()).symfs(root)
}

/// Writes a process's map, and has it map code from 0x1000 on.
pub(crate) fn generate(symbolizer: &mut Symbolizer, root: &Path, pid: u32, text: &str) -> PathBuf {
    let path = root.join(format!("tmp/perf-{pid}.map"));
    fs::write(&path, text).unwrap();
    symbolizer.map(pid, &Mapping::new(0x1000, 0x10_0000, 0, b"//anon"));
    path
}

#[test]
fn any_line_end_will_do_and_a_last_line_needs_none_once_its_process_has_ended() {
    for (live, end) in [(true, "\n"), (true, "\r"), (false, "\r\n")] {
        let root = scratch();
        let mut symbolizer = under(root.path(), live).build();
        generate(&mut symbolizer, root.path(), PID, &format!("1000 10 first{end}2000 10 last"));
        assert_eq!(name_at(&mut symbolizer, PID, 0x1000), "first");
        if live {
            assert_eq!(name_at(&mut symbolizer, PID, 0x2000), "?");
        }
        assert_eq!(symbolizer.take_notices(), [""; 0]);
        symbolizer.exit(PID);
        assert_eq!(name_at(&mut symbolizer, PID, 0x2000), "last");
        assert!(symbolizer.take_notices().concat().contains("may be cut short"));
    }
}

#[test]
fn a_map_that_does_not_exist_is_no_module() {
    for live in [true, false] {
        let root = scratch();
        let mut symbolizer = under(root.path(), live).build();
        let [with_map, its_child, with_dump, with_neither] = [PID, PID - 1, PID - 2, PID - 3];
        generate(&mut symbolizer, root.path(), with_map, "1000 10 hot\n");
        symbolizer.fork(with_map, its_child);
        for pid in [with_dump, with_neither] {
            symbolizer.map(pid, &Mapping::new(0x1000, 0x1000, 0, b"//anon"));
        }
        symbolizer.map(with_dump, &Mapping::new(0x8000, 0x1000, 0, b"/tmp/jit-7.dump"));
        let modules = [with_map, its_child, with_dump, with_neither].map(|pid| {
            let location = symbolizer.locate(pid, 0x1000);
            symbolizer.module(location).map_or("none", |module| module.name()).to_owned()
        });
        let map = format!("perf-{PID}.map");
        assert_eq!(modules, [&map, &map, "jit-7.dump", "none"]);
    }
}

#[test]
fn a_map_that_is_written_anew_is_read_from_its_start() {
    let root = scratch();
    let mut symbolizer = under(root.path(), true).build();
    let path = generate(&mut symbolizer, root.path(), PID, "1000 10 old\n");
    assert_eq!(name_at(&mut symbolizer, PID, 0x1000), "old");
    // The old length ends inside the second line, where an address of 0x3000 could be read.
    fs::write(path, "1000 10 up\n13000 10 down\n").unwrap();
    let names = [0x13000, 0x3000, 0x1000].map(|address| name_at(&mut symbolizer, PID, address));
    assert_eq!(names, ["down", "?", "up"]);
}

#[test]
fn a_map_that_another_user_wrote_lends_no_names() {
    require!(root());
    let process = Run::new("cat").unprivileged().pipe_stdin().spawn();
    let (pid, root) = (process.pid(), scratch());
    wait_until("it has started", || {
        fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "cat\n"
    });
    for (owner, name) in [(0, "hot"), (65534, "hot"), (4242, "?")] {
        let mut symbolizer = under(root.path(), true).build();
        let path = generate(&mut symbolizer, root.path(), pid, "1000 10 hot\n");
        std::os::unix::fs::chown(&path, Some(owner), None).unwrap();
        assert_eq!(name_at(&mut symbolizer, pid, 0x1000), name);
        assert_eq!(
            symbolizer.take_notices().concat().contains("belongs to user 4242"),
            name == "?"
        );
    }
}

/// A jitdump whose functions, 16 bytes long, are put at 0x1000 at these times.
fn jitdump(flags: u64, loads: &[(u64, &str)]) -> Vec<u8> {
    let mut words = vec![1 << 32 | 0x4a69_5444, 62 << 32 | 40, 0, 0, flags];
    for &(time_ns, name) in loads {
        let name = name.bytes().rfold(0, |word, byte| word << 8 | u64::from(byte));
        words.extend([64 << 32, time_ns, 0, 0x1000, 0x1000, 16, 0, name]);
    }
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

#[test]
fn a_reused_address_has_the_name_of_its_time_if_the_jitdump_tells_that() {
    let loads = [(100, "first"), (200, "second"), (300, "third")];
    // The first flag says that the times are of another clock.
    for (flags, expected) in [(0, ["first", "second", "second", "third"]), (1, ["third"; 4])] {
        let root = scratch();
        let mut symbolizer = under(root.path(), false).build();
        generate(&mut symbolizer, root.path(), PID, "");
        fs::write(root.path().join("jit-1.dump"), jitdump(flags, &loads)).unwrap();
        symbolizer.map(PID, &Mapping::new(0x20_0000, 0x1000, 0, b"/jit-1.dump"));
        let location = symbolizer.locate(PID, 0x1008);
        let dated = [199, 200, 299, 900].map(|time_ns| symbolizer.as_of(location, time_ns));
        let names = dated.map(|it| symbolizer.resolve(it).function().name().unwrap().to_owned());
        assert_eq!(names, expected);
        assert_eq!(symbolizer.take_notices().len() as u64, flags);
    }
}

/// It runs one loop under two names in turn, for 75 and 25 ms of CPU, and tells a jitdump of each.
const REUSING: &str = r#"
    #include <fcntl.h>
    #include <string.h>
    #include <sys/mman.h>
    #include <time.h>
    #include <unistd.h>
    static unsigned long now(clockid_t clock) {
        struct timespec time;
        clock_gettime(clock, &time);
        return time.tv_sec * 1000000000ul + time.tv_nsec;
    }
    static void run(int dump, void *code, const char *name, unsigned long ms) {
        unsigned long load[8] = {64ul << 32, now(CLOCK_MONOTONIC), 0, (long)code, (long)code, 16};
        strcpy((char *)&load[7], name);
        if (write(dump, load, sizeof load) < 0) _exit(1);
        for (unsigned long end = now(CLOCK_THREAD_CPUTIME_ID) + ms * 1000000; now(CLOCK_THREAD_CPUTIME_ID) < end;)
            ((void (*)(long))code)(300000);
    }
    int main(void) {
        unsigned long head[5] = {1ul << 32 | 0x4a695444, 62ul << 32 | 40};
        int dump = open("jit-1.dump", O_RDWR | O_CREAT, 0600);
        if (write(dump, head, sizeof head) < 0) return 1;
        mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, dump, 0);
        void *code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        memcpy(code, "\x48\xff\xcf\x75\xfb\xc3", 6); /* dec %rdi; jnz; ret */
        run(dump, code, "older", 75);
        run(dump, code, "newer", 25);
    }"#;

#[test]
fn host_samples_keep_the_name_that_generated_code_had_then() {
    require!(perf_events(), program("cc"), that(cfg!(target_arch = "x86_64"), "the code is x86's"));
    let (folder, program) = (scratch(), Workload::c("reusing", REUSING).build());
    let run =
        |line: &str| perfscope!().words(line).words("--format json").current_dir(folder.path());
    let live =
        run("profile -F 3989 --exclude-kernel --record a.data").arg("--").arg(program).success();
    for output in [live, run("report -i a.data").success()] {
        let own = |name| output.row_where("function", "symbol", name)["self"].as_f64().unwrap();
        assert!((own("older") / (own("older") + own("newer")) - 0.75).abs() <= 0.05, "{output}");
    }
}
