//! A real terminal of 80 by 24, which tmux provides.

use std::cell::RefCell;
use std::path::Path;

use perfscope_testkit::{Run, TempDir, scratch, wait_until};

/// It tells how the command ended, and whether the terminal's modes are as they were.
const SCRIPT: &str = r#"before=$(stty -g); ulimit -c 0
    sh -c 'echo $$ >pid; exec "$@"' - "$@"
    echo "status $?"; test "$before" = "$(stty -g)" && echo restored; read _"#;

/// A tmux server of the test's own, in which perfscope runs.
pub(crate) struct Terminal {
    folder: TempDir,
    /// What was last seen, for a test that fails.
    seen: RefCell<String>,
}

impl Terminal {
    pub(crate) fn run(words: &str, last: impl AsRef<Path>) -> Self {
        let terminal = Self { folder: scratch(), seen: RefCell::default() };
        let session = terminal.tmux("new-session -d -x 80 -y 24 sh -c");
        let session = session.args([SCRIPT, "-", env!("CARGO_BIN_EXE_perfscope")]);
        session.words(words).arg(last.as_ref()).success();
        terminal
    }

    pub(crate) fn tmux(&self, words: &str) -> Run {
        let tmux =
            Run::new("tmux").words("-u -f /dev/null -S").arg(self.folder.path().join("socket"));
        tmux.words(words).env("LC_ALL", "C.UTF-8").current_dir(&self.folder)
    }

    pub(crate) fn file(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(name)).expect("the run has written it")
    }

    pub(crate) fn signal(&self, name: &str) {
        Run::new("sh").arg("-c").arg(format!("kill -{name} {}", self.file("pid"))).success();
    }

    /// Types the keys, and gives the screen once it passes the test.
    #[track_caller]
    pub(crate) fn until(&self, keys: &str, passes: impl Fn(&str) -> bool) -> String {
        if !keys.is_empty() {
            self.tmux("send-keys").words(keys).success();
        }
        wait_until("the screen shows what is expected", || {
            self.seen.replace(self.tmux("capture-pane -p").success().stdout);
            passes(&self.seen.borrow())
        });
        self.seen.borrow().clone()
    }

    /// As `until`, for lines that follow each other. `|` parts them, and runs of spaces count as one.
    #[track_caller]
    pub(crate) fn expect(&self, keys: &str, lines: &str) -> String {
        let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        self.until(keys, |screen| {
            screen.lines().map(words).collect::<Vec<_>>().join("|").contains(lines)
        })
    }

    /// Waits for the command to end so, and gives all that it has left on the terminal.
    #[track_caller]
    pub(crate) fn ends(&self, keys: &str, status: u8) -> String {
        self.expect(keys, &format!("status {status}|restored"));
        let flags = self.tmux("display-message -p #{alternate_on}#{cursor_flag}#{wrap_flag}");
        assert_eq!(flags.success().stdout, "011\n", "the first screen, with a cursor and wrapping");
        self.tmux("capture-pane -p -J -S -").success().stdout
    }
}

impl Drop for Terminal {
    #[allow(clippy::print_stderr)]
    fn drop(&mut self) {
        self.tmux("kill-server").run();
        if std::thread::panicking() {
            eprintln!("{}", self.seen.borrow());
        }
    }
}
