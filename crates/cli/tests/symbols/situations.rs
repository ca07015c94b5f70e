//! Ordinary things that happen to processes and their files, each made for real.

use std::fs;
use std::io::Write;
use std::path::Path;

use perfscope_symbols::{BuildId, DebugSearch, Mapping, Store, Symbolizer, executable_mappings};
use perfscope_testkit::{Run, Workload, require, scratch};

use crate::symbols::programs::{
    address_of_outer, copy_to, live, name_at, nested, nested_as, open, start,
};

#[test]
fn live_names_outlast_the_process_and_its_file() {
    let folder = scratch();
    let app = copy_to(&nested().build(), folder.path(), "app");
    let (running, address) = start(Run::new(&app));
    let (mut symbolizer, pid) = (live(), running.pid());
    symbolizer.scan_process(pid).unwrap();
    let location = symbolizer.locate(pid, address);
    drop((running, folder));
    symbolizer.exit(pid);
    assert_eq!(symbolizer.resolve(location).function().name(), Some("outer"));
    assert_eq!(symbolizer.module(location).unwrap().path(), app);
    assert_eq!(symbolizer.take_notices(), [""; 0]);
}

#[test]
fn host_a_replaced_binary_never_lends_its_names() {
    let folder = scratch();
    let app = copy_to(&nested().build(), folder.path(), "app");
    let (running, address) = start(Run::new(&app));
    let pid = running.pid();
    fs::rename(copy_to(&nested_as("other").build(), folder.path(), "new"), &app).unwrap();
    let mut symbolizer = live();
    symbolizer.scan_process(pid).unwrap();
    assert_eq!(name_at(&mut symbolizer, pid, address), "outer");

    // Records that are read only after the process has gone, with an inode or with a build id.
    let mapping = executable_mappings(pid)
        .unwrap()
        .into_iter()
        .find(|mapping| mapping.path() == app)
        .unwrap();
    assert_eq!(mapping.file_build_id(), BuildId::of_file(nested().build()).unwrap());
    drop(running);
    for mapping in [mapping.clone().build_id(None), mapping] {
        let mut late = live();
        late.map(pid, &mapping);
        assert_eq!(
            [name_at(&mut late, pid, address), name_at(&mut late, pid, address + 1)],
            ["?", "?"]
        );
        assert_eq!(late.take_notices().len(), 1);
    }
}

#[test]
fn a_file_cut_or_overwritten_in_place_costs_its_names_and_one_notice() {
    for replacement in [Path::new("/dev/null"), &nested_as("other").build()] {
        let folder = scratch();
        let app = copy_to(&nested().flag("-Wl,--build-id=none").build(), folder.path(), "app");
        let (running, address) = start(Run::new(&app));
        let (mut symbolizer, pid) = (live(), running.pid());
        symbolizer.scan_process(pid).unwrap();
        drop(running);
        copy_to(replacement, folder.path(), "app");
        assert_eq!(
            [name_at(&mut symbolizer, pid, address), name_at(&mut symbolizer, pid, address + 1)],
            ["?", "?"]
        );
        let notices = symbolizer.take_notices();
        assert!(
            matches!(&notices[..], [notice] if notice.code() == "binary_changed"),
            "{notices:?}"
        );
    }
}

#[test]
fn a_path_in_a_container_means_the_container_s_file() {
    require!(root(), program("unshare"));
    let folder = scratch();
    let app = copy_to(&nested().build(), folder.path(), "app");
    let script = r#"mount --bind "$1" "$2" && exec "$2""#;
    let inside = start(
        Run::new("unshare")
            .args(["-m", "sh", "-c", script, "sh"])
            .arg(nested_as("other").build())
            .arg(&app),
    );
    let outside = start(Run::new(&app));
    let mut symbolizer = live();
    for ((running, address), name) in [(&outside, "outer"), (&inside, "other")] {
        symbolizer.scan_process(running.pid()).unwrap();
        assert_eq!(name_at(&mut symbolizer, running.pid(), *address), name);
    }
}

#[test]
fn a_reused_pid_inherits_no_mapping() {
    let (running, address) = start(Run::new(nested().build()));
    let (mut symbolizer, pid, child) = (live(), running.pid(), u32::MAX - 1);
    symbolizer.scan_process(pid).unwrap();
    symbolizer.scan_process(std::process::id()).unwrap();
    symbolizer.fork(pid, child);
    let earlier = symbolizer.locate(child, address);
    symbolizer.exit(child);
    symbolizer.fork(std::process::id(), child);
    assert_ne!(symbolizer.locate(child, address), earlier);
    assert_eq!(symbolizer.resolve(earlier).function().name(), Some("outer"));
    symbolizer.exec(pid);
    assert!(symbolizer.locate(pid, address).is_unknown());
}

#[test]
fn code_at_an_offset_unlike_its_address_is_named() {
    require!(program("ld.lld"), program("mold"));
    for flags in [["-fuse-ld=lld", "-pie"], ["-fuse-ld=mold", "-pie"], ["-fuse-ld=lld", "-no-pie"]]
    {
        let program = nested().flags(flags).build();
        let outer = open(&program).functions_named("outer").remove(0);
        assert_ne!(outer.file_offset, Some(outer.address));
        let (running, address) = start(Run::new(program));
        let mut symbolizer = live();
        symbolizer.scan_process(running.pid()).unwrap();
        assert_eq!(name_at(&mut symbolizer, running.pid(), address), "outer");
        assert_eq!(
            symbolizer.virtual_address(symbolizer.locate(running.pid(), address)),
            Some(outer.address)
        );
    }
}

#[test]
fn a_jit_in_its_own_namespaces_is_named_as_its_map_grows() {
    require!(root(), program("unshare"));
    let source = r#"#include <stdio.h>
        #include <sys/mman.h>
        #include <sys/mount.h>
        #include <unistd.h>
        int main(void) {
            char path[64], *code = mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            if (mount("none", "/tmp", "tmpfs", 0, 0)) return 1;
            sprintf(path, "/tmp/perf-%d.map", getpid());
            FILE *map = fopen(path, "w");
            for (int count = 0; count == 0 || getchar() > 0; count++) {
                fprintf(map, "%lx 10 compiled %d\n", (long)code + 16 * count, count);
                fflush(map);
                printf("%lx\n", (long)code + 16 * count);
                fflush(stdout);
            }
        }"#;
    let (mut running, address) = start(
        Run::new("unshare").args(["-mpf", "--kill-child"]).arg(Workload::c("jit", source).build()),
    );
    let children =
        fs::read_to_string(format!("/proc/{0}/task/{0}/children", running.pid())).unwrap();
    let (mut symbolizer, pid, mut stdin) =
        (live(), children.trim().parse().unwrap(), running.take_stdin());
    symbolizer.scan_process(pid).unwrap();
    assert_eq!(
        [name_at(&mut symbolizer, pid, address), name_at(&mut symbolizer, pid, address + 16)],
        ["compiled 0", "?"]
    );
    assert_eq!(symbolizer.module(symbolizer.locate(pid, address)).unwrap().name(), "perf-1.map");
    stdin.write_all(b"x").unwrap();
    running.wait_for_stdout(&format!("{:x}", address + 16));
    assert_eq!(name_at(&mut symbolizer, pid, address + 16), "compiled 1");
    stdin.write_all(b"x").unwrap();
    drop(stdin);
    running.wait();
    symbolizer.exit(pid);
    assert_eq!(name_at(&mut symbolizer, pid, address + 32), "compiled 2");
}

#[test]
fn node_s_map_and_jitdump_give_the_same_function() {
    require!(program("node"));
    let folder = scratch();
    let script = "function hot(n) { let s = 0;\nfor (let i = 0; i < n; i++) s += i * i;\nreturn s; }\n%PrepareFunctionForOptimization(hot); hot(9); %OptimizeFunctionOnNextCall(hot); hot(9);
        console.log('0'); process.stdin.resume();";
    fs::write(folder.path().join("hot.js"), script).unwrap();
    let (mut running, _) = start(
        Run::new("node")
            .words("--perf-basic-prof --perf-prof --allow-natives-syntax hot.js")
            .current_dir(folder.path()),
    );
    let (pid, map) = (running.pid(), format!("/tmp/perf-{}.map", running.pid()));
    let mappings = executable_mappings(pid).unwrap();
    drop(running.take_stdin());
    running.wait();
    let text = String::from_utf8_lossy(&fs::read(&map).unwrap()).into_owned();
    let line = text.lines().rfind(|line| line.contains("*hot")).unwrap();
    let [start, size] = [0, 1].map(|field| {
        u64::from_str_radix(line.split(' ').nth(field).unwrap().trim_start_matches("0x"), 16)
            .unwrap()
    });
    let frame = |with_dump: bool| {
        let mut symbolizer = Symbolizer::builder().source_lines(true).build();
        mappings
            .iter()
            .filter(|mapping| with_dump || !mapping.path().starts_with(folder.path()))
            .for_each(|mapping| symbolizer.map(pid, mapping));
        symbolizer.resolve(symbolizer.locate(pid, start + size / 2)).function().clone()
    };
    let from_map = frame(false);
    fs::remove_file(map).unwrap();
    let from_dump = frame(true);
    assert!(from_map.name().unwrap().contains("*hot"));
    assert_eq!((from_dump.name(), from_dump.offset()), (from_map.name(), size / 2));
    // Some versions of V8 write damaged line records, which must not become wrong lines.
    assert!(from_dump.line().is_none_or(|line| line <= 3), "{from_dump:?}");
}

#[test]
fn a_recording_finds_its_binary_by_build_id_or_under_symfs() {
    let (folder, program) = (scratch(), nested().build());
    let path = copy_to(&nested_as("other").build(), folder.path(), "app");
    let path = path.to_str().unwrap();
    let name = |search: DebugSearch| {
        let mut symbolizer = Symbolizer::builder().search(search).build();
        symbolizer.map(7, &Mapping::new(0x10_0000, 0x10_0000, 0, path.as_bytes()));
        symbolizer.expect_build_id(path, BuildId::of_file(&program).unwrap().unwrap());
        (
            name_at(&mut symbolizer, 7, 0x10_0000 + address_of_outer(&program)),
            symbolizer.take_notices().concat(),
        )
    };
    let (unnamed, notice) = name(DebugSearch::beside_binary());
    assert!(unnamed == "?" && notice.contains("but the file that ran had"), "{notice}");
    let store = Store::at(folder.path().join("store"));
    store.add(&program).unwrap();
    assert_eq!(name(DebugSearch::beside_binary().store(store)).0, "outer");
    copy_to(&program, folder.path(), &format!("root{path}"));
    assert_eq!(name(DebugSearch::beside_binary().symfs(folder.path().join("root"))).0, "outer");
}
