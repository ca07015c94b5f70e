//! `report`, `annotate` and `diff`.

mod browser;
mod corpus;
mod fields;
mod live;
mod pprof;
mod recordings;
mod terminal;
mod text;

use std::path::{Path, PathBuf};

use perfscope_testkit::{Run, scratch};

/// Runs `report` or `diff` with an export of folded stacks, and gives that.
fn folded(run: Run) -> String {
    let folder = scratch();
    let path = folder.path().join("out.folded");
    run.arg("--export").arg(&path).success();
    std::fs::read_to_string(path).expect("the export is there")
}

fn write(folder: &Path, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.join(name);
    std::fs::write(&path, content).expect("the scratch folder is writable");
    path
}
