//! Every command in the two guides is run, and every column that they name is looked for.

use std::collections::HashSet;
use std::path::Path;

use perfscope_testkit::{Run, Value, Workload, require, scratch};

const FOR_PEOPLE: &str = include_str!("../../../../docs/symptoms.md");
const FOR_ASSISTANTS: &str = include_str!("../../../../skills/perfscope/SKILL.md");

/// It computes, leaks, reads and sleeps: twice, or with an argument until it is killed.
const APP: &str = r#"
    #include <fcntl.h>
    #include <stdlib.h>
    #include <string.h>
    #include <unistd.h>
    char *volatile kept;
    int main(int count, char **words) {
        int zero = open("/dev/zero", O_RDONLY);
        if (count > 1 && write(1, "ready\n", 6) != 6) return 1;
        for (int round = 0; count > 1 || round < 2; round++) {
            for (volatile int spin = 0; spin < 5000000; spin++) {}
            kept = malloc(8192);
            if (read(zero, kept, 8192) < 0) return 1;
            usleep(25000);
        }
        return 0;
    }"#;

fn commands(guide: &str) -> impl Iterator<Item = &str> {
    let blocks = guide.split("```sh\n").skip(1);
    blocks.flat_map(|block| block.split_once("```").expect("a closed block").0.lines())
}

#[test]
fn host_the_commands_of_both_guides_work_and_give_the_columns_named() {
    require!(tracepoints(), program("cc"));
    let folder = scratch();
    let app = folder.path().join("app");
    std::os::unix::fs::symlink(Workload::c("guide-app", APP).build(), &app).unwrap();
    let server = Run::new(&app).arg("forever").spawn();
    server.wait_for_stdout("ready");
    let binaries = Path::new(env!("CARGO_BIN_EXE_perfscope")).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());

    let (mut seen, mut rows) = (HashSet::new(), Vec::<Value>::new());
    // A line that both guides have, as text and as JSON, is run once.
    let lines = commands(FOR_ASSISTANTS).chain(commands(FOR_PEOPLE));
    for line in lines.filter(|line| seen.insert(line.replace(" --format json", ""))) {
        let line = line
            .replace("PID", &server.pid().to_string())
            .replace("--duration 10", "--duration 0.2");
        let run = Run::new("sh").arg("-c").arg(&line).env("PATH", &path).current_dir(folder.path());
        let output = run.success();
        assert!(
            !output.stdout.is_empty() || line.contains(" -o ") || line.contains("--than"),
            "{output}"
        );
        rows.extend(output.json());
    }

    let (_, tables) = FOR_ASSISTANTS.split_once("| Table | From |").expect("the list of tables");
    let named: Vec<Vec<&str>> = tables
        .lines()
        .skip(2)
        .take_while(|line| line.starts_with('|'))
        .map(|line| line.split('`').collect())
        .collect();
    assert!(seen.len() > 25 && named.len() > 5);
    for parts in named {
        let row = rows.iter().find(|row| row["table"] == parts[1]);
        let row = row.unwrap_or_else(|| panic!("no command gave the table {}", parts[1]));
        assert!(
            parts[3].split(' ').all(|column| row.get(column).is_some()),
            "{} in {row}",
            parts[3]
        );
    }
}
