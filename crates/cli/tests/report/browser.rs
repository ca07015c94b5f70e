//! The interactive trees, in a real terminal.

use std::path::PathBuf;

use perfscope_testkit::{Run, require, scratch, wait_until};

use crate::write;

/// A tmux server of the test's own.
struct Terminal(PathBuf);

impl Terminal {
    fn tmux(&self) -> Run {
        Run::new("tmux").words("-f /dev/null -S").arg(&self.0)
    }

    /// Types the keys, and waits for these lines to follow each other on the screen.
    fn expect(&self, keys: &str, lines: &str) {
        if !keys.is_empty() {
            self.tmux().arg("send-keys").words(keys).success();
        }
        wait_until(lines, || {
            let screen = self.tmux().words("capture-pane -p").success().stdout;
            let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
            screen.lines().map(words).collect::<Vec<_>>().join("|").contains(lines)
        });
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.tmux().arg("kill-server").run();
    }
}

#[test]
fn trees_open_turn_and_are_searched() {
    require!(program("tmux"));
    let folder = scratch();
    let stacks = write(folder.path(), "stacks", "main;walk;leaf 60\nmain;leaf 30\nmain 10\n");
    let terminal = Terminal(folder.path().join("socket"));
    let script = "\"$0\" report -i \"$1\"; echo status $?; read _";
    let session = terminal.tmux().words("new-session -d -x 110 -y 20 sh -c");
    let session = session.args([script, env!("CARGO_BIN_EXE_perfscope")]).arg(stacks);
    session.success();
    terminal.expect("", "100.00% 10.00% + main|90.00% 90.00% + leaf|60.00% 0.00% + walk");
    terminal.expect("e", "- main|60.00% - walk|60.00% + leaf|30.00% + leaf|90.00% 90.00% + leaf");
    terminal.expect("Enter Down c r", "90.00% 90.00% - leaf|66.67% + walk|33.33% + main");
    terminal.expect("/ w a Enter", "shares)|60.00% 0.00% + walk||");
    terminal.expect("q", "status 0");
}
