//! Lists the files in `src/bench` as benchmark rows, so that a new row is one new file.

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src/bench");
    let folder = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("src/bench");
    let mut files = fs::read_dir(folder)?
        .map(|entry| entry.map(|entry| entry.path()))
        .collect::<Result<Vec<_>, _>>()?;
    files.retain(|file| {
        file.extension().is_some_and(|extension| extension == "rs") && !file.ends_with("mod.rs")
    });
    files.sort();

    let (mut modules, mut rows) = (String::new(), String::new());
    for file in files {
        let module = file.file_stem().unwrap_or_default().to_string_lossy();
        let source = fs::read_to_string(&file)?;
        let about =
            source.lines().next().and_then(|line| line.strip_prefix("//! ")).unwrap_or_default();
        writeln!(modules, "#[path = {file:?}] mod {module};")?;
        writeln!(
            rows,
            "Row {{ name: {:?}, about: {about:?}, run: {module}::run }},",
            module.replace('_', "-")
        )?;
    }
    let output = PathBuf::from(env::var("OUT_DIR")?).join("rows.rs");
    Ok(fs::write(output, format!("{modules}const ROWS: &[Row] = &[\n{rows}];\n"))?)
}
