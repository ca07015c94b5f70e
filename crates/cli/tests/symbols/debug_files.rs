//! Every place and shape that debug information comes in.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::Path;

use perfscope_symbols::{Binary, BuildId, DebugSearch, Store};
use perfscope_testkit::{Run, TempDir, perfscope, require, scratch, wait_until};

use crate::symbols::programs::{
    CHAIN, address_of_outer, chain_at, copy_to, nested, nested_as, open, shell,
};

/// A folder with `app`, stripped, and `aside/debug`; the address of `outer`; and the build id.
pub(crate) fn stripped() -> (TempDir, u64, String) {
    let (folder, program) = (scratch(), nested().build());
    copy_to(&program, folder.path(), "app");
    shell(folder.path(), "mkdir aside; objcopy --only-keep-debug app aside/debug; strip app");
    (folder, address_of_outer(&program), BuildId::of_file(&program).unwrap().unwrap().to_string())
}

#[test]
fn a_debug_file_is_found_in_each_place() {
    let (folder, address, id) = stripped();
    let (root, fanned) = (folder.path(), format!(".build-id/{}/{}", &id[..2], &id[2..]));
    let chain =
        |search| chain_at(&mut Binary::open_with(root.join("app"), search).unwrap(), address);
    let none = DebugSearch::beside_binary;
    let place = |name: &str| copy_to(&root.join("aside/debug"), root, name);
    assert_eq!(chain(none()), ["?:0"]);

    place(&format!("global/{fanned}.debug"));
    assert_eq!(chain(none().debug_folder(root.join("global"))), CHAIN);
    place(&format!("perf/{fanned}/debug"));
    assert_eq!(chain(none().perf_cache(root.join("perf"))), CHAIN);
    place(&format!("symfs/usr/lib/debug/{fanned}.debug"));
    assert_eq!(chain(none().debug_folder("/usr/lib/debug").symfs(root.join("symfs"))), CHAIN);
    let store = Store::at(root.join("store"));
    store.add(root.join("aside/debug")).unwrap();
    assert_eq!(chain(none().store(store)), CHAIN);
    place(".debug/linked");
    shell(root, "objcopy --add-gnu-debuglink=.debug/linked app");
    assert_eq!(chain(none()), CHAIN);
}

#[test]
fn a_debug_file_of_another_build_is_refused_with_or_without_build_ids() {
    for flag in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let (folder, program) = (scratch(), nested().flag(flag).build());
        let (app, address) = (copy_to(&program, folder.path(), "app"), address_of_outer(&program));
        copy_to(&nested_as("other").flag(flag).build(), folder.path(), "other");
        shell(
            folder.path(),
            "objcopy --only-keep-debug app app.dbg; objcopy -S --add-gnu-debuglink=app.dbg app",
        );
        assert_eq!(chain_at(&mut open(&app), address), CHAIN);
        shell(folder.path(), "objcopy --only-keep-debug other app.dbg");
        let mut binary = open(&app);
        assert_eq!(chain_at(&mut binary, address), ["?:0"]);
        assert!(binary.take_notices()[0].contains("from another build"));
    }
}

#[test]
fn compressed_sections_are_read() {
    let (folder, program) = (scratch(), nested().build());
    for method in ["zlib-gabi", "zlib-gnu", "zstd"] {
        let app = copy_to(&program, folder.path(), method);
        shell(folder.path(), &format!("objcopy --compress-debug-sections={method} {method}"));
        assert!(app.metadata().unwrap().len() < program.metadata().unwrap().len());
        assert_eq!(chain_at(&mut open(app), address_of_outer(&program)), CHAIN, "{method}");
    }
}

#[test]
fn dwz_files_are_followed_and_a_missing_one_is_named() {
    require!(program("dwz"));
    for option in ["", "--dwarf-5"] {
        let (folder, program) = (scratch(), nested().build());
        let (app, address) = (copy_to(&program, folder.path(), "app"), address_of_outer(&program));
        shell(folder.path(), &format!("cp app twin; dwz {option} -m shared.debug app twin"));
        assert_eq!(chain_at(&mut open(&app), address), CHAIN, "{option}");
        fs::remove_file(folder.path().join("shared.debug")).unwrap();
        let mut binary = open(&app);
        assert_ne!(chain_at(&mut binary, address), CHAIN);
        assert!(binary.take_notices()[0].contains("shared.debug"));
    }
}

#[test]
fn split_dwarf_is_read_from_dwo_and_dwp_files() {
    require!(program("clang"), program("llvm-dwp"));
    for (compiler, packer) in [
        ("gcc -gdwarf-4", Some("dwp")),
        ("gcc -gdwarf-5", None),
        ("clang -gdwarf-5", Some("llvm-dwp")),
    ] {
        let folder = scratch();
        copy_to(&nested().build().with_extension("c"), folder.path(), "app.c");
        shell(
            folder.path(),
            &format!(
                "{compiler} -O2 -fcf-protection=none -gsplit-dwarf -DOUTER=outer -c app.c; gcc app.o -o app"
            ),
        );
        let app = folder.path().join("app");
        let address = address_of_outer(&app);
        assert_eq!(chain_at(&mut open(&app), address), CHAIN, "{compiler}");
        if let Some(packer) = packer {
            shell(folder.path(), &format!("{packer} app.dwo -o app.dwp; rm app.dwo"));
            assert_eq!(chain_at(&mut open(&app), address), CHAIN, "{packer}");
        }
        shell(folder.path(), "rm app.dw?");
        let mut binary = open(&app);
        assert_eq!(chain_at(&mut binary, address), ["outer:4"]);
        assert!(binary.take_notices()[0].contains(".dwo"));
    }
}

#[test]
fn mini_debug_info_is_merged_with_the_dynamic_symbols() {
    require!(program("xz"));
    let (folder, program) = (scratch(), nested().flag("-rdynamic").build());
    let app = copy_to(&program, folder.path(), "app");
    shell(
        folder.path(),
        "objcopy --only-keep-debug app mini; objcopy -S --keep-symbol=outer mini; xz mini
         strip app; objcopy --add-section .gnu_debugdata=mini.xz app",
    );
    let (mut binary, main) = (open(app), open(&program).functions_named("main")[0].address);
    assert_eq!(chain_at(&mut binary, address_of_outer(&program)), ["outer:0"]);
    assert_eq!(chain_at(&mut binary, main), ["main:0"]);
}

#[test]
fn debuginfod_is_asked_only_when_set_and_only_once() {
    require!(program("debuginfod"));
    let (folder, address, id) = stripped();
    let root = folder.path();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let symbolize = |urls: &str, store: &str| {
        let run = perfscope!("symbolize", "-fipse", root.join("app"), format!("{address:x}"));
        run.env("DEBUGINFOD_URLS", urls)
            .env("PERFSCOPE_STORE", root.join(store))
            .env("NO_PROXY", "127.0.0.1")
            .success()
    };
    let url = format!("http://127.0.0.1:{port}/");
    let named = "inner at nested.c:4\n (inlined by) middle at nested.c:5\n (inlined by) outer at nested.c:6\n";
    assert_eq!(symbolize(&url, "store").says("cannot be reached").stdout, "?? ??:0\n");

    let server = serve_on_loopback(port, root).spawn();
    wait_until("debuginfod to listen", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    assert_eq!(symbolize("", "store").stdout, "?? ??:0\n");
    wait_until("debuginfod to index the file", || symbolize(&url, "store").stdout == named);
    drop(server);
    assert_eq!(symbolize("", "store").stdout, named);
    assert!(root.join("store/v1").join(id).join("debuginfo").is_file());
}

/// Debian 12's debuginfod has no option for its address, so `bind` is narrowed from outside.
fn serve_on_loopback(port: u16, root: &Path) -> Run {
    const LOOPBACK_ONLY: &str = r#"#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>
int socket(int family, int type, int protocol) { return family == AF_INET6 ? -1 : syscall(SYS_socket, family, type, protocol); }
int bind(int fd, const struct sockaddr *address, socklen_t size) {
    if (address->sa_family == AF_INET) ((struct sockaddr_in *)address)->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return syscall(SYS_bind, fd, address, size);
}
"#;
    let shim = perfscope_testkit::Workload::c("loopback.so", LOOPBACK_ONLY)
        .flags(["-shared", "-fPIC"])
        .build();
    let server =
        Run::new("debuginfod").words(&format!("-d :memory: -p {port} -F")).arg(root.join("aside"));
    server
        .env("LD_PRELOAD", shim)
        .env("DEBUGINFOD_URLS", "")
        .env("DEBUGINFOD_CACHE_PATH", root.join("cache"))
}
