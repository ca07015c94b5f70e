//! The manual pages and the completions, as `man` and real shells take them.
use std::path::Path;

use perfscope_testkit::{Run, perfscope, require, scratch};

/// Runs a script in a shell that finds `perfscope`, with the completions in the file `script`.
fn in_shell(shell: &str, options: &str, commands: &str) -> String {
    let folder = scratch();
    let script = perfscope!("completions", shell).success().stdout;
    std::fs::write(folder.path().join("_perfscope"), script).unwrap();
    let binaries = Path::new(env!("CARGO_BIN_EXE_perfscope")).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
    let run = Run::new(shell).words(options).arg("-c").arg(commands).env("PATH", path);
    run.env("HOME", folder.path()).current_dir(folder.path()).success().stdout
}

#[test]
fn bash_completes_commands_options_and_events() {
    require!(tracepoint("sched:sched_switch"), program("bash"));
    let commands = r#"
        source ./_perfscope
        try() {
            COMP_LINE=$1 COMP_POINT=${#1}
            read -ra COMP_WORDS <<<"${1//:/ : }"
            COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _perfscope_with_events perfscope "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
            echo "${COMPREPLY[@]}"
        }
        try 'perfscope multi-t'
        try 'perfscope sched latency --form'
        try 'perfscope trace -e task-clock,sched:sched_swit'"#;
    assert_eq!(in_shell("bash", "--norc", commands), "multi-trace\n--format\nsched_switch\n");
}

#[test]
fn fish_completes_commands_and_events() {
    require!(tracepoint("sched:sched_switch"), program("fish"));
    let commands = "source ./_perfscope
        complete -C 'perfscope multi-t' | cut -f1
        complete -C 'perfscope trace -e sched:sched_swit' | cut -f1";
    assert_eq!(in_shell("fish", "--no-config", commands), "multi-trace\nsched:sched_switch\n");
}

#[test]
fn zsh_completes_an_event_at_its_prompt() {
    require!(tracepoint("sched:sched_switch"), program("zsh"));
    // Until the line editor has the terminal, its driver would take Ctrl-D for itself. So the editor says "ready".
    let commands = r#"
        zmodload zsh/zpty
        zpty shell zsh -f -i
        zpty -w shell 'fpath=($PWD $fpath); autoload -U compinit; compinit -u -D; zle-line-init() echo re""ady; zle -N zle-line-init'
        zpty -r -m shell seen '*ready*'
        zpty -w shell $'perfscope trace -e sched:sched_swit\t\C-aecho >line; \C-b\C-b\C-d\C-e; exit'
        while zpty -r shell seen; do :; done
        cat line"#;
    assert_eq!(in_shell("zsh", "-f", commands), "perfscope trace -e sched:sched_switch\n");
}

#[test]
fn man_shows_a_page_for_each_command() {
    require!(program("man"));
    let folder = scratch();
    perfscope!("man-pages", folder.path()).success();
    let help = perfscope!("--help").success().stdout;
    let names = help.lines().take_while(|line| *line != "Options:");
    let names: Vec<_> =
        names.filter_map(|line| line.strip_prefix("  ")?.split([' ', ',']).next()).collect();
    assert!(names.len() > 40, "{help}");
    for name in names.iter().filter(|name| !["", "help"].contains(name)) {
        assert!(folder.path().join(format!("perfscope-{name}.1")).exists(), "{name}");
    }
    let page = Run::new("man").arg("-l").arg(folder.path().join("perfscope-sched-latency.1"));
    let page = page.env("LC_ALL", "C").success().stdout;
    let page = page.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(page.contains("perfscope sched latency") && page.contains("--input"), "{page}");
}
