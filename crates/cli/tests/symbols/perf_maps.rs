//! Perf maps as runtimes and editors leave them.

use std::fs;
use std::path::{Path, PathBuf};

use perfscope_symbols::{DebugSearch, Mapping, Symbolizer, SymbolizerBuilder};
use perfscope_testkit::{Run, require, scratch, wait_until};

use crate::programs::name_at;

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
