//! Imports among the folders of `src` run one way.

use std::fs;
use std::path::{Path, PathBuf};

/// A room may import only those of a later line. The domains share one, so none imports another.
const FLOORS: [&[&str]; 8] = [
    &["session"],
    &["diagnose", "views"],
    &[
        "ftrace", "hardware", "memory", "profile", "query", "record", "requests", "samples",
        "sched", "stat", "system", "trace",
    ],
    &["in_kernel"],
    &["lock_model", "system_calls"],
    &["machine", "pairing", "probes", "stack_counts"],
    &["descriptors", "task_model"],
    &["engine"],
];

fn files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

#[test]
fn no_room_imports_one_above_or_beside_it() {
    let floor = |room: &str| FLOORS.iter().position(|rooms| rooms.contains(&room));
    let mut imports = 0;
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let room = path.file_stem().unwrap().to_str().unwrap();
        if ["lib", "small_caps"].contains(&room) {
            continue;
        }
        let ours = floor(room).unwrap_or_else(|| panic!("give {room} a floor"));
        for file in files(path.clone()) {
            let text = fs::read_to_string(&file).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests").next().unwrap().lines();
            let code = code.filter(|line| !line.trim_start().starts_with("//"));
            for rest in code.flat_map(|line| line.split("crate::").skip(1)) {
                let other = rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
                if let Some(theirs) = floor(other).filter(|_| other != room) {
                    assert!(theirs > ours, "{} imports {other}", file.display());
                    imports += 1;
                }
            }
        }
    }
    assert!(imports > 50, "only {imports} imports were found");
}
