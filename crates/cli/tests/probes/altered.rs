//! A program that copies or patches its own code is neither harmed nor counted as 0.

use std::path::PathBuf;
use std::process::{Child, Command};

use perfscope_testkit::{Output, Workload, perfscope, require, scratch};

use crate::probes::files::{count, start};

fn program() -> PathBuf {
    Workload::c("alters", include_str!("workloads/alters.c")).build()
}

/// Probes `function` in a program that was started with `words`, and gives that program's exit status too.
fn probe(words: &[&str], function: &str) -> (Output, Option<i32>) {
    let (mut child, folder): (Child, _) = (start(Command::new(program()).args(words)), scratch());
    let probe = format!("uprobe:{function}@{}", program().display());
    let running = count(&child, "-p", folder.path(), &[&probe]);
    let status = child.wait().unwrap();
    (running.wait(), status.code())
}

#[test]
fn host_code_that_has_been_moved_opened_or_patched_is_refused() {
    require!(tracepoints(), program("gcc"));
    for (how, cause, result) in
        [("move", "runs a copy", 17), ("open", "writable", 17), ("patch", "has patched", 27)]
    {
        let (output, status) = probe(&[how], "work");
        output.exits(1).says(cause);
        assert_eq!(status, Some(result), "{how}");
    }
    let (output, status) = probe(&["patch"], "neighbour");
    assert_eq!((output.success().row("summary")["events"].as_u64(), status), (Some(1), Some(27)));
}

#[test]
fn host_a_breakpoint_that_is_copied_during_the_run_is_taken_out() {
    require!(tracepoints(), program("gcc"));
    let (output, status) = probe(&["move", "later"], "work");
    output.says("has copied its code");
    assert_eq!(status, Some(17));
}

#[test]
fn host_a_command_that_is_told_to_move_its_code_is_refused() {
    require!(tracepoints(), program("gcc"));
    let node = scratch();
    let path = node.path().join("node");
    std::fs::copy(program(), &path).unwrap();
    let run = || perfscope!("trace", "-e", format!("uprobe:work@{}", path.display()), "--", &path);
    run().arg("--use-largepages=on").exits(1).says("would kill it");
    run().env("NODE_OPTIONS", "--use-largepages=silent").exits(1).says("would kill it");
    run().words("--use_largepages on").exits(1).says("would kill it");
}

#[test]
fn host_php_is_refused_only_while_its_ini_files_move_its_code() {
    require!(tracepoints(), program("gcc"));
    let folder = scratch();
    let path = folder.path().join("php-fpm");
    let php = Workload::c("idle", "int main(void) { return 0; }").build();
    std::fs::copy(php, &path).unwrap();
    let run = |settings: &str| {
        std::fs::write(folder.path().join("opcache.ini"), settings).unwrap();
        let probe = format!("uprobe:main@{}", path.display());
        perfscope!("trace", "--format", "json", "-e", probe, "--", &path)
            .env("PHP_INI_SCAN_DIR", folder.path())
            .env("HUGETLB_ELFMAP", "no")
    };
    run("[opcache]\nopcache.huge_code_pages = \"on\"\n").exits(1).says("would kill it");
    let off = run(";opcache.huge_code_pages=1\nopcache.huge_code_pages = Off\n").success();
    assert_eq!(off.row("summary")["events"], 1);
}
