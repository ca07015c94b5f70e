//! `symbolize`, `--symbols` and `buildid`.

use std::fs;
use std::io::Write;

use perfscope_testkit::{Run, Workload, perfscope, scratch};

use crate::symbols::programs::{address_of_outer, copy_to, nested, nested_as, shell, start};

#[test]
fn symbolize_prints_what_addr2line_prints() {
    let source = "volatile int sink;\nnamespace geo { inline void inner(int a) { sink = a; } }\nextern \"C\" void outer() { geo::inner(1); sink = 2; }\nint main() {}";
    let program = Workload::cpp("shapes", source)
        .flags(["-O2", "-fomit-frame-pointer", "-fcf-protection=none"])
        .build();
    let address = format!("{:#x}", address_of_outer(&program));
    for options in ["", "-f", "-fC", "-afiC", "-afipsC", "-i"] {
        let ours = perfscope!("symbolize", "-e", &program, &address).words(options).success();
        assert_eq!(
            ours.stdout,
            Run::new("addr2line")
                .arg("-e")
                .arg(&program)
                .arg(&address)
                .words(options)
                .success()
                .stdout,
            "{options}"
        );
    }
    let rows = perfscope!("symbolize", "-iC", "--format", "json", "-e", &program, "outer+0")
        .success()
        .table("frame");
    assert_eq!(
        (&rows[0]["function"], &rows[0]["inlined"], &rows[1]["line"]),
        (&"geo::inner(int)".into(), &true.into(), &3.into())
    );
}

#[test]
fn symbolize_answers_each_line_at_once_and_explains_bad_input() {
    let program = nested().build();
    let mut running = perfscope!("symbolize", "-fse", &program).pipe_stdin().spawn();
    let mut stdin = running.take_stdin();
    write!(stdin, "{:X}\r\n", address_of_outer(&program)).unwrap();
    running.wait_for_stdout("inner\nnested.c:4\n");
    stdin.write_all(b"nonsense").unwrap();
    drop(stdin);
    assert!(running.wait().exits(1).says("\"nonsense\" is neither").stdout.ends_with("??\n??:0\n"));
    assert_eq!(perfscope!("symbolize", "-fpe", &program, "0").success().stdout, "?? ??:0\n");
    perfscope!("symbolize", "-e", &program, "-o", &program, "0").exits(2).says("would overwrite");
    perfscope!("symbolize", "-e", "/no/such", "0").exits(1).says("cannot read /no/such");
    perfscope!("symbolize", "-e", program.with_extension("c"), "0")
        .exits(1)
        .says("not an ELF file");
}

#[test]
fn the_symbols_service_takes_maps_and_then_addresses() {
    let program = nested().build();
    let (running, address) = start(Run::new(&program));
    let maps = fs::read_to_string(format!("/proc/{}/maps", running.pid())).unwrap();
    let ask = |input: String| perfscope!("--symbols", &program).stdin(input).success().stdout;
    assert_eq!(ask(format!("{maps}{address:#018x}\n0x10\n")), "outer\n??\n");
    assert_eq!(ask(format!("{:#x}\n", address_of_outer(&program))), "outer\n");
}

#[test]
fn the_store_keeps_both_kinds_and_holds_its_cap() {
    let (folder, program) = (scratch(), nested().build());
    let root = folder.path();
    let run = |words: &str| {
        perfscope!().words(words).current_dir(root).env("PERFSCOPE_STORE", root.join("store"))
    };
    let list = || run("buildid list --format json").success().table("build_id");
    copy_to(&program, root, "app");
    copy_to(&nested_as("other").build(), root, "other");
    let notes = shell(root, "objcopy --only-keep-debug app app.dbg; strip app; readelf -n app");
    let id = notes.split("Build ID: ").nth(1).unwrap().lines().next().unwrap();

    run("buildid add app missing app.dbg").exits(1).says("cannot read missing");
    let stored = list();
    assert_eq!(
        stored
            .iter()
            .map(|row| (row["build_id"].as_str().unwrap(), row["kind"].as_str().unwrap()))
            .collect::<Vec<_>>(),
        [(id, "executable"), (id, "debuginfo")]
    );
    shell(root, "rm app app.dbg");
    assert_eq!(
        run(&format!("symbolize -fs --build-id {id} outer")).success().stdout,
        "inner\nnested.c:4\n"
    );

    run("buildid add --max-size 1K other").exits(1).says("raise the cap");
    run("buildid add --max-size 1parsec other").exits(2).says("500K");
    run(&format!(
        "buildid add --max-size {} other",
        root.join("other").metadata().unwrap().len() + 1000
    ))
    .success();
    assert_eq!(
        list()
            .iter()
            .map(|row| row["path"].as_str().unwrap().ends_with("/other"))
            .collect::<Vec<_>>(),
        [true, true]
    );
}
