//! Recordings that perf makes of a program whose page faults are known.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use perfscope_testkit::{Run, Workload, perfscope, require, scratch};

use crate::report::{folded, write};

/// `heavy` takes 300 faults on line 4, and `light` 100 in code inlined from line 3.
const SOURCE: &str = "#include <sys/mman.h>
volatile char *memory; volatile int heavy_pages = 300, light_pages = 100;
static inline __attribute__((always_inline)) void poke(int page) { memory[page * 65536L] = 2; }
__attribute__((noinline)) void heavy(int *done) { for (int i = 0; i < heavy_pages; i++) memory[i * 65536L] = 1; *done = 1; }
__attribute__((noinline)) void light(int *done) { for (int i = 0; i < light_pages; i++) poke(1000 + i); *done = 1; }
int main(int argc, char **argv) {
    int done;
    memory = mmap(0, 1 << 28, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    madvise((void *)memory, 1 << 28, MADV_NOHUGEPAGE);
    if (argc > 1) light_pages = 300;
    heavy(&done);
    light(&done);
    return !done;
}";

fn record(folder: &Path, name: &str, options: &str, arguments: &str) -> PathBuf {
    let (path, program) = (folder.join(name), Workload::c("faults", SOURCE).flag("-O0").build());
    let perf = Run::new("perf")
        .words("record --no-buildid-cache --no-bpf-event -m 2048 -c 1 -o")
        .arg(&path);
    perf.words(options).arg("--").arg(program).words(arguments).success();
    path
}

#[test]
fn self_and_children_are_those_of_perf_report() {
    require!(root(), program("perf"), program("cc"));
    let folder = scratch();
    let data = record(folder.path(), "fp.data", "-g -e faults:u", "");
    let rows = perfscope!("report", "-i", data, "--format", "json").success().table("function");
    let ours = |row: &serde_json::Value| {
        let share = |column: &str| format!("{:.2}%", 100.0 * row[column].as_f64().unwrap());
        (
            row["symbol"].as_str().unwrap().to_owned(),
            [share("total_share"), share("self_share"), row["self"].to_string()],
        )
    };
    let ours: BTreeMap<_, _> =
        rows.iter().filter(|row| row["module"] == "faults").map(ours).collect();
    let perf =
        Run::new("perf").words("report --stdio -n -q -g none --sort sym -i").arg(&data).success();
    for (name, samples) in [("heavy", "300"), ("light", "100"), ("main", &ours["main"][2])] {
        let line = perf
            .stdout
            .lines()
            .find(|line| line.trim_end().ends_with(&format!("] {name}")))
            .unwrap();
        assert_eq!(line.split_whitespace().take(3).collect::<Vec<_>>(), ours[name]);
        assert_eq!(ours[name][2], samples);
    }

    let hidden = perfscope!("report", "-i", data, "--format", "json", "-S", "light").success();
    let perf = Run::new("perf")
        .words("report --stdio -q -g none --no-children -S light -i")
        .arg(&data)
        .success();
    let share =
        100.0 * hidden.row_where("function", "symbol", "light")["self_share"].as_f64().unwrap();
    assert_eq!(
        perf.stdout.split_whitespace().find(|word| word.ends_with('%')),
        Some(&*format!("{share:.2}%"))
    );

    let text = Run::new("perf").words("script -i").arg(&data).success().stdout;
    let ends = |stacks: String| -> Vec<String> {
        stacks.lines().filter_map(|line| Some(line.split_once(";main;")?.1.into())).collect()
    };
    let from_text = ends(folded(perfscope!("report", "-i", "-").stdin(text)));
    assert!(from_text.contains(&"heavy 300".to_owned()), "{from_text:?}");
    assert_eq!(ends(folded(perfscope!("report", "-i", data))), from_text);

    let header = perfscope!("report", "-i", data, "--header-only").success().stdout;
    assert!(header.contains("# os release : ") && !header.contains("heavy"), "{header}");
    perfscope!("report", "-i", data, "--cpu", "0").exits(1).says("--sample-cpu");
}

#[test]
fn dwarf_stacks_have_inlines_lines_and_instructions() {
    require!(root(), program("perf"), program("cc"));
    let folder = scratch();
    let data = record(
        folder.path(),
        "dwarf.data",
        "--call-graph dwarf,4096 -e faults:u -e minor-faults:u",
        "",
    );
    let report = |options: &str| perfscope!("report", "-i", data, "-e", "faults").words(options);
    assert!(folded(report("")).contains(";main;light;poke 100\n"));
    assert!(folded(report("--no-inline")).contains(";main;light 100\n"));
    let lines = report("--sort srcline --format json").success();
    assert_eq!(lines.row_where("group", "srcline", "faults.c:4")["self"], 300);
    assert_eq!(lines.row_where("group", "srcline", "faults.c:3")["self"], 100);

    let both = perfscope!("report", "-i", data, "--format", "json").success().table("function");
    let heavy: Vec<_> =
        both.iter().filter(|row| row["symbol"] == "heavy").map(|row| &row["self"]).collect();
    assert_eq!(heavy, [300, 300]);

    let annotate = || perfscope!("annotate", "-i", data, "-e", "faults");
    let rows = annotate().words("heavy --format json").success().table("instruction");
    let hot: Vec<_> = rows.iter().filter(|row| row["samples"] != 0).collect();
    assert!(
        rows.len() > 10 && hot.len() == 1 && hot[0]["samples"] == 300 && hot[0]["line"] == 4,
        "{hot:?}"
    );
    let store = hot[0]["instruction"].as_str().unwrap();
    assert!(store.starts_with("mov") || store.starts_with("strb"), "{store}");
    let text = annotate().success().stdout;
    assert!(text.contains("light in faults: 100 samples") && text.contains("faults.c:4"), "{text}");
    annotate().arg("hevy").exits(1).says("heavy");
}

#[test]
fn diff_finds_the_function_that_grew_and_a_cut_file_still_reports() {
    require!(root(), program("perf"), program("cc"));
    let folder = scratch();
    record(folder.path(), "perf.data.old", "-e faults:u", "");
    let after = record(folder.path(), "perf.data", "-e faults:u", "more");
    let rows =
        perfscope!("diff", "--format", "json").current_dir(folder.path()).success().table("diff");
    assert!(
        rows[0]["symbol"] == "light" && rows[0]["before"] == 100 && rows[0]["after"] == 300,
        "{rows:?}"
    );

    let bytes = std::fs::read(after).unwrap();
    let word = |at: usize| u64::from_ne_bytes(bytes[at..at + 8].try_into().unwrap()) as usize;
    let cut = write(folder.path(), "cut.data", &bytes[..word(40) + word(48) - 1003]);
    let output = perfscope!("report", "-i", cut, "--format", "json").exits(1);
    assert_eq!(output.row_where("function", "symbol", "heavy")["self"], 300);
}

#[test]
fn packed_dwarf_that_is_unpacked_ahead_gives_the_inlined_frames() {
    require!(root(), program("cc"));
    let folder = scratch();
    let data = folder.path().join("perf.data");
    let program = Workload::c("faults", SOURCE).flags(["-O0", "-gz=zlib"]).build();
    let record = perfscope!("record", "-o", data).words("--call-graph dwarf -c 1 -e faults:u --");
    record.arg(program).success();
    let stacks = folded(perfscope!("report", "--inline", "-i", data));
    assert!(stacks.lines().any(|line| line.ends_with(";main;light;poke 100")), "{stacks}");
}
